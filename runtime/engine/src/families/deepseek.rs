//! DeepSeek-V3 and Kimi K2, with multi-head latent attention.

use super::base::{Base, Defaults, USUAL, depth, grouped, mlp, no_windows, rope_object, rotary, routed};
use super::{Config, Family, Layer};
use crate::Error;
use crate::checkpoint::PREDICTION;
use crate::config::Fields;
use crate::mixers::{Experts, FeedForward, Latent, Mixer};
use serde_json::json;

pub const DEEPSEEK_V3: Family =
    Family { model_types: &["deepseek_v3", "kimi_k2"], architectures: &["DeepseekV3ForCausalLM"], describe };

/// Layers for multi-token prediction are numbered after the model's, and no model has more than this many.
const MOST_PREDICTORS: usize = 8;

fn describe(fields: &Fields) -> Result<Config, Error> {
    let (mut base, depth) = (Base::read(fields, Defaults { context: 4096, ..USUAL })?, depth(fields)?);
    let (heads, outer) = (base.attention.heads, rope_object(fields));
    fields.fixed([
        ("num_key_value_heads", json!(heads)),
        ("rope_interleave", json!(true)),
        ("partial_rotary_factor", json!(1)),
        (&format!("{outer}.partial_rotary_factor"), json!(1)),
        ("moe_layer_freq", json!(1)),
    ])?;
    if fields.is_null("rope_interleave") {
        return Err(fields.unsupported("rope_interleave"));
    }
    fields.only("index_topk", &[])?;
    no_windows(fields, depth)?;
    let predictors = fields.natural("num_nextn_predict_layers", 1)?.min(MOST_PREDICTORS);
    base.config
        .names
        .spare
        .extend((depth..depth + predictors).map(|layer| (format!("model.layers.{layer}."), PREDICTION)));

    let (still_dim, turning) =
        (fields.size("qk_nope_head_dim", Some(128))?, fields.size("qk_rope_head_dim", Some(64))?);
    let rotary = rotary(fields, turning, USUAL.theta, 1.0)?;
    let latent = Latent {
        heads,
        query_rank: (!fields.is_null("q_lora_rank")).then(|| fields.size("q_lora_rank", Some(1536))).transpose()?,
        rank: fields.size("kv_lora_rank", Some(512))?,
        still_dim,
        value_dim: fields.size("v_head_dim", Some(128))?,
        scale: ((still_dim + turning) as f64).powf(-0.5) * rotary.score_gain(fields, outer)?,
        rotary,
        has_bias: base.attention.qkv_bias,
    };

    let (dense, each) = (mlp(fields, "intermediate_size", None)?, mlp(fields, "moe_intermediate_size", Some(2048))?);
    let count = if fields.is_null("n_shared_experts") { 0 } else { fields.natural("n_shared_experts", 1)? };
    let shared =
        (count > 0).then(|| Experts { modules: &["mlp.shared_experts"], ..Experts::dense(count * each.intermediate) });
    let experts = routed(fields, each, [256, 8], |router| grouped(fields, router, [8, 4], 2.5))?;
    let (sparse, first_sparse) =
        (FeedForward { shared, ..experts.into() }, fields.natural("first_k_dense_replace", 3)?);
    Ok(base.stack(depth, |index, _| {
        Layer::usual(
            Mixer::Latent(latent.clone()),
            if index < first_sparse { dense.clone().into() } else { sparse.clone() },
        )
    }))
}
