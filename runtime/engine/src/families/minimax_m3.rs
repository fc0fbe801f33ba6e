//! MiniMax-M3 and M3.1, with block-sparse attention. It reads both the published spelling and that of transformers.

use super::base::{Base, Defaults, USUAL, depth, rotary_share, sparse_layers};
use super::{Config, Family, Layer, minimax_m2};
use crate::Error;
use crate::checkpoint::PREDICTION;
use crate::config::Fields;
use crate::mixers::{Attention, Experts, FeedForward, Indexer, Mixer};
use serde_json::json;

pub const MINIMAX_M3: Family = Family {
    model_types: &["minimax_m3_vl", "minimax_m3_vl_text", "minimax_m3"],
    architectures: &["MiniMaxM3SparseForConditionalGeneration", "MiniMaxM3SparseForCausalLM", "MiniMaxM3VLForCausalLM"],
    describe,
};

/// What the model's layers and its draft's have in common.
pub fn base(fields: &Fields) -> Result<Base, Error> {
    // transformers saves `silu`, and means the clamped activation.
    fields.only("hidden_act", &[json!("swigluoai"), json!("silu")])?;
    fields.fixed([
        ("swiglu_alpha", json!(1.702)),
        ("swiglu_limit", json!(7)),
        ("use_gemma_norm", json!(true)),
        ("use_qk_norm", json!(true)),
        ("qk_norm_type", json!("per_head")),
        ("attention_bias", json!(false)),
        ("attention_output_gate", json!(false)),
    ])?;
    let defaults = Defaults { context: 524_288, theta: 5e6, kv_heads: Some(4), head_dim: Some(128), ..USUAL };
    let share = rotary_share(fields, fields.size("head_dim", defaults.head_dim)?, 64)?;
    let mut base = Base::rotating(fields, defaults, Some(share))?;
    base.attention = Attention { norm_over: Some("head"), is_q8kv4: true, ..base.attention };
    base.config.norm.is_centred = true;
    Ok(base)
}

pub fn mlp(fields: &Fields, name: &str, default: usize) -> Result<Experts, Error> {
    Ok(Experts { activation: "swiglu_oai", ..Experts::dense(fields.size(name, Some(default))?) })
}

fn describe(fields: &Fields) -> Result<Config, Error> {
    fields.fixed([
        ("scoring_func", json!("sigmoid")),
        ("use_routing_bias", json!(true)),
        ("n_shared_experts", json!(1)),
    ])?;
    fields.only("sliding_window", &[])?;
    let (mut base, depth) = (base(fields)?, depth(fields)?);
    base.config.names.roots = &["language_model.model.", "model.language_model.", "model."];
    base.config.names.heads = &["language_model.lm_head", "lm_head"];
    base.config.names.spare =
        vec![("language_model.model.mtp.".into(), PREDICTION), ("language_model.model.dspark.".into(), None)];
    base.ignore_media(&["vision_tower.", "multi_modal_projector.", "patch_merge_mlp."]);
    base.ignore_media(&["model.vision_tower.", "model.multi_modal_projector."]);

    let scale = fields.positive("routed_scaling_factor", 2.0)?;
    let experts = minimax_m2::experts(fields, mlp(fields, "intermediate_size", 3072)?, [128, 4], scale)?;
    let modules = &["block_sparse_moe.shared_experts", "mlp.shared_experts"];
    let sparse = FeedForward {
        shared: Some(Experts { modules, ..mlp(fields, "shared_intermediate_size", 3072)? }),
        ..experts.into()
    };
    let dense = FeedForward::from(mlp(fields, "dense_intermediate_size", 12_288)?);
    let (has_experts, is_indexed, indexer) =
        (sparse_layers(fields, depth)?, indexed_layers(fields, depth)?, indexer(fields)?);
    Ok(base.stack(depth, |index, attention| {
        let attention = Attention { indexer: is_indexed[index].then(|| indexer.clone()), ..attention };
        let network = if has_experts.as_ref().is_none_or(|list| list[index]) { &sparse } else { &dense };
        Layer::usual(Mixer::Attention(attention), network.clone())
    }))
}

fn published(name: &str) -> String {
    format!("sparse_attention_config.{name}")
}

fn indexed_layers(fields: &Fields, depth: usize) -> Result<Vec<bool>, Error> {
    let bits = |name: &str| fields.pattern(&published(name), depth, [json!(0), json!(1)]);
    let kinds = fields.kinds(
        "layer_types",
        depth,
        &["full_attention", "indexed_attention", "minimax_m3_sparse"].map(Into::into),
    )?;
    let kinds = kinds.map(|kinds| kinds.into_iter().map(|kind| kind > 0).collect());
    let is_indexed = kinds.or(bits("sparse_attention_freq")?).unwrap_or_else(|| vec![false; depth]);
    // Otherwise the indexer would have values of its own, and add to the layer's result.
    let name = "sparse_disable_index_value";
    if bits(name)?
        .is_some_and(|has_none| is_indexed.iter().zip(has_none).any(|(&is_indexed, has_none)| is_indexed && !has_none))
    {
        return Err(fields.unsupported(&published(name)));
    }
    Ok(is_indexed)
}

fn indexer(fields: &Fields) -> Result<Indexer, Error> {
    fields.only(&published("use_sparse_attention"), &[json!(true)])?;
    fields.only(&published("sparse_score_type"), &[json!("max")])?;
    let size =
        |first: &str, second: &str, default| fields.size(fields.spelling(&[&published(first), second]), Some(default));
    Ok(Indexer {
        heads: size("sparse_num_index_heads", "index_n_heads", 4)?,
        head_dim: size("sparse_index_dim", "index_head_dim", 128)?,
        block: size("sparse_block_size", "index_block_size", 128)?,
        top_k: size("sparse_topk_blocks", "index_topk_blocks", 16)?,
        local: size("sparse_local_block", "index_local_blocks", 1)?,
        initial: fields.natural(&published("sparse_init_block"), 0)?,
    })
}
