//! Mistral, and Mixtral, which has experts.

use super::base::{Base, Defaults, USUAL, depth, mlp, routed, windowed};
use super::{Config, Family, Layer};
use crate::Error;
use crate::config::Fields;
use crate::mixers::{Attention, Experts, Mixer};
use serde_json::json;

pub const MISTRAL: Family = Family {
    model_types: &["mistral"],
    architectures: &["MistralForCausalLM"],
    describe: |fields| {
        let window =
            (!fields.is_null("sliding_window")).then(|| fields.size("sliding_window", Some(4096))).transpose()?;
        describe(fields, USUAL, window, mlp(fields, "intermediate_size", None)?)
    },
};

pub const MIXTRAL: Family = Family {
    model_types: &["mixtral"],
    architectures: &["MixtralForCausalLM"],
    describe: |fields| {
        let experts = routed(fields, mlp(fields, "intermediate_size", None)?, [8, 2], Ok)?;
        let experts = Experts { modules: &["block_sparse_moe", "mlp"], matrices: Experts::NUMBERED, ..experts };
        describe(
            fields,
            Defaults { epsilon: 1e-5, theta: 1e6, ..USUAL },
            fields.optional_size("sliding_window")?,
            experts,
        )
    },
};

fn describe(fields: &Fields, defaults: Defaults, window: Option<usize>, experts: Experts) -> Result<Config, Error> {
    fields.fixed([("attention_bias", json!(false)), ("mlp_bias", json!(false))])?;
    let base = Base::rotating(fields, Defaults { context: 131_072, kv_heads: Some(8), ..defaults }, None)?;
    let kinds = windowed(fields, depth(fields)?, |_| true)?;
    Ok(base.stack(kinds.len(), |index, attention| {
        Layer::usual(
            Mixer::Attention(Attention { window: window.filter(|_| kinds[index]), ..attention }),
            experts.clone(),
        )
    }))
}
