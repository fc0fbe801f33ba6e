//! gpt-oss.

use super::base::{Base, Defaults, USUAL, depth, mlp, rope_object, routed, windowed};
use super::{Config, Family, Layer};
use crate::Error;
use crate::config::Fields;
use crate::mixers::{Attention, Experts, Mixer, Router};
use serde_json::json;

pub const GPT_OSS: Family = Family { model_types: &["gpt_oss"], architectures: &["GptOssForCausalLM"], describe };

fn describe(fields: &Fields) -> Result<Config, Error> {
    fields.fixed([("swiglu_limit", json!(7)), ("swiglu_alpha", json!(1.702))])?;
    // If it is omitted, transformers applies the published models' YaRN settings, so it is required here.
    if fields.get(rope_object(fields)).is_none() {
        return Err(fields.expected("rope_scaling", "an object"));
    }
    let defaults =
        Defaults { context: 131_072, epsilon: 1e-5, theta: 15e4, kv_heads: Some(8), head_dim: Some(64), ..USUAL };
    let (base, has_bias) = (Base::rotating(fields, defaults, None)?, fields.flag("attention_bias", true)?);
    let (kinds, window) =
        (windowed(fields, depth(fields)?, |index| index.is_multiple_of(2))?, fields.size("sliding_window", Some(128))?);
    let each = Experts {
        matrices: Experts::JOINED,
        activation: "swiglu_oai",
        has_bias: true,
        interleaved: true,
        ..mlp(fields, "intermediate_size", None)?
    };
    let experts = routed(fields, each, [128, 4], |router| Ok(Router { logit_bias: true, ..router }))?;
    Ok(base.stack(kinds.len(), |index, attention| {
        let window = kinds[index].then_some(window);
        let attention = Attention { window, sinks: true, qkv_bias: has_bias, out_bias: has_bias, ..attention };
        Layer::usual(Mixer::Attention(attention), experts.clone())
    }))
}
