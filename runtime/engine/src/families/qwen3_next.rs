//! Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, and gated attention in the others.

use super::base::{Base, Defaults, USUAL, depth, mlp, routed};
use super::{Config, Family, Layer, qwen};
use crate::Error;
use crate::config::Fields;
use crate::mixers::{Attention, Delta, Experts, FeedForward, Mixer, Router};
use serde_json::json;

pub const QWEN3_NEXT: Family = Family {
    model_types: &["qwen3_next"],
    architectures: &["Qwen3NextForCausalLM"],
    describe: |fields| {
        let (dense, is_sparse) = (mlp(fields, "intermediate_size", Some(5632))?, qwen::is_sparse(fields)?);
        let sparse = sparse(fields, [512, 10], fields.flag("norm_topk_prob", true)?)?;
        describe(fields, 2, true, |index| if is_sparse(index) { sparse.clone() } else { dense.clone().into() })
    },
};

pub const QWEN3_5: Family = Family {
    model_types: &["qwen3_5", "qwen3_5_text"],
    architectures: &["Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"],
    describe: |fields| {
        let dense = mlp(fields, "intermediate_size", None)?;
        describe(fields, 4, false, |_| dense.clone().into())
    },
};

pub const QWEN3_5_MOE: Family = Family {
    model_types: &["qwen3_5_moe", "qwen3_5_moe_text"],
    architectures: &["Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"],
    describe: |fields| {
        fields.fixed([
            ("norm_topk_prob", json!(true)),
            ("mlp_only_layers", json!([])),
            ("decoder_sparse_step", json!(1)),
        ])?;
        let sparse = sparse(fields, [256, 8], true)?;
        describe(fields, 2, false, |_| sparse.clone())
    },
};

fn sparse(fields: &Fields, defaults: [usize; 2], renormalize: bool) -> Result<FeedForward, Error> {
    let each = mlp(fields, "moe_intermediate_size", Some(512))?;
    let experts = routed(fields, each, defaults, |router| Ok(Router { renormalize, ..router }))?;
    let shared =
        Experts { modules: &["mlp.shared_expert"], ..mlp(fields, "shared_expert_intermediate_size", Some(512))? };
    Ok(FeedForward { shared: Some(shared), shared_gate: Some("mlp.shared_expert_gate"), ..experts.into() })
}

/// `kv_heads` is a default, and `is_packed` is that of [`Delta`].
fn describe(
    fields: &Fields,
    kv_heads: usize,
    is_packed: bool,
    network: impl Fn(usize) -> FeedForward,
) -> Result<Config, Error> {
    fields.fixed([("attn_output_gate", json!(true)), ("use_sliding_window", json!(false))])?;
    fields.only("output_gate_type", &[json!("silu"), json!("swish")])?;
    let defaults = Defaults { context: 32_768, kv_heads: Some(kv_heads), head_dim: Some(256), ..USUAL };
    let mut base = Base::rotating(fields, defaults, Some(fields.positive("partial_rotary_factor", 0.25)?))?;
    base.attention = Attention { norm_over: Some("head"), is_gated: true, ..base.attention };
    base.config.norm.is_centred = true;
    base.config.names.roots = if is_packed { &["model."] } else { &["model.language_model.", "model."] };
    base.ignore_media(&["model.visual."]);
    let delta = Delta {
        heads: fields.size("linear_num_value_heads", Some(32))?,
        key_heads: fields.size("linear_num_key_heads", Some(16))?,
        head_dim: fields.size("linear_key_head_dim", Some(128))?,
        value_dim: fields.size("linear_value_head_dim", Some(128))?,
        width: fields.size("linear_conv_kernel_dim", Some(4))?,
        is_packed,
    };
    let (depth, interval) = (depth(fields)?, fields.size("full_attention_interval", Some(4))?);
    let listed = fields.pattern("layer_types", depth, [json!("linear_attention"), json!("full_attention")])?;
    Ok(base.stack(depth, |index, attention| {
        let is_full = listed.as_ref().map_or((index + 1).is_multiple_of(interval), |list| list[index]);
        Layer::usual(if is_full { Mixer::Attention(attention) } else { Mixer::Delta(delta.clone()) }, network(index))
    }))
}
