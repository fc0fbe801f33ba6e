//! MiniMax-M2.

use super::base::{Base, Defaults, USUAL, depth, mlp, no_windows, rotary_share, routed};
use super::{Config, Family, Layer};
use crate::Error;
use crate::config::Fields;
use crate::mixers::{Experts, Mixer, Router};
use serde_json::json;
use tilewright_ir::Elem;

pub const MINIMAX_M2: Family =
    Family { model_types: &["minimax_m2"], architectures: &["MiniMaxM2ForCausalLM"], describe };

fn describe(fields: &Fields) -> Result<Config, Error> {
    let (head_dim, depth) = (fields.size("head_dim", Some(128))?, depth(fields)?);
    let defaults = Defaults { context: 196_608, theta: 5e6, kv_heads: Some(8), head_dim: Some(128), ..USUAL };
    let mut base = Base::rotating(fields, defaults, Some(rotary_share(fields, head_dim, head_dim)?))?;
    fields.fixed([
        ("attn_type_list", json!(vec![1; depth])),
        ("attention_bias", json!(false)),
        ("use_qk_norm", json!(true)),
        ("qk_norm_type", json!("per_layer")),
        ("scoring_func", json!("sigmoid")),
        ("use_routing_bias", json!(true)),
        ("shared_intermediate_size", json!(0)),
    ])?;
    no_windows(fields, depth)?;
    base.attention.norm_over = Some("token");
    let experts = experts(fields, mlp(fields, "intermediate_size", None)?, [256, 8], 1.0)?;
    Ok(base.stack(depth, |_, attention| Layer::usual(Mixer::Attention(attention), experts.clone())))
}

/// MiniMax's routed experts, whose weights are multiplied by `scale`.
pub fn experts(fields: &Fields, each: Experts, defaults: [usize; 2], scale: f64) -> Result<Experts, Error> {
    let sigmoid = |router| Ok(Router { elem: Elem::F32, scoring: "sigmoid", choice_bias: true, scale, ..router });
    Ok(Experts {
        modules: &["block_sparse_moe", "mlp"],
        matrices: Experts::NUMBERED,
        ..routed(fields, each, defaults, sigmoid)?
    })
}
