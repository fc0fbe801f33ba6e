//! MiMo-V2-Flash and MiMo-V2.5. It reads both the published spelling, with its `swa_` fields, and that of transformers.

use super::base::{Base, Defaults, depth, grouped, mlp, routed, sparse_layers, windowed};
use super::{Config, Family, Layer};
use crate::Error;
use crate::config::{Fields, Rotary};
use crate::mixers::{Attention, Layout, Mixer, Router};
use serde_json::json;
use tilewright_ir::Elem;

pub const MIMO_V2: Family = Family {
    model_types: &["mimo_v2_flash", "mimo_v2"],
    architectures: &["MiMoV2FlashForCausalLM", "MiMoV2ForCausalLM", "MiMoV2ProForCausalLM"],
    describe,
};

fn describe(fields: &Fields) -> Result<Config, Error> {
    let epsilon_names = &["rms_norm_eps", "layernorm_epsilon"];
    let defaults =
        Defaults { epsilon_names, context: 131_072, epsilon: 1e-5, theta: 5e6, kv_heads: Some(4), head_dim: Some(192) };
    let (mut base, depth) = (Base::read(fields, defaults)?, depth(fields)?);
    base.ignore_media(&["visual.", "audio_encoder.", "speech_embeddings."]);
    let [full, sliding] = attentions(fields, &base.attention)?;
    let published = fields.pattern("hybrid_layer_pattern", depth, [json!(0), json!(1)])?;
    let usual = |index: usize| index > 0 && !(index + 1).is_multiple_of(6);
    let kinds = windowed(fields, depth, |index| published.as_ref().map_or(usual(index), |list| list[index]))?;

    fields.only("n_shared_experts", &[json!(0)])?;
    let (dense, each) = (mlp(fields, "intermediate_size", None)?, mlp(fields, "moe_intermediate_size", Some(2048))?);
    let experts =
        routed(fields, each, [256, 8], |router| grouped(fields, Router { elem: Elem::F32, ..router }, [1, 1], 1.0))?;
    let sparse = sparse_layers(fields, depth)?;
    Ok(base.stack(depth, |index, _| {
        let attention = if kinds[index] { &sliding } else { &full };
        let experts = if sparse.as_ref().map_or(index > 0, |list| list[index]) { &experts } else { &dense };
        Layer::usual(Mixer::Attention(attention.clone()), experts.clone())
    }))
}

/// The attention of the full layers, and of those with a window.
fn attentions(fields: &Fields, plain: &Attention) -> Result<[Attention; 2], Error> {
    let value_dim = fields.size("v_head_dim", Some(128))?;
    fields.fixed([
        ("swa_num_attention_heads", json!(plain.heads)),
        ("swa_head_dim", json!(plain.head_dim)),
        ("swa_v_head_dim", json!(value_dim)),
    ])?;
    for object in
        ["rope_scaling", "rope_parameters", "rope_parameters.full_attention", "rope_parameters.sliding_attention"]
    {
        ["rope_type", "type"]
            .iter()
            .try_for_each(|key| fields.only(&format!("{object}.{key}"), &[json!("default")]))?;
    }
    fields.only("attention_projection_layout", &[json!("split"), json!("fused_qkv")])?;
    let is_fused = fields.get("attention_projection_layout").is_some_and(|layout| layout == "fused_qkv");
    let share =
        fields.positive(fields.spelling(&["partial_rotary_factor", "rope_parameters.partial_rotary_factor"]), 0.334)?;
    let rotary = |kind: &str, theta: &[&str], default: f64| {
        let theta = fields.positive(fields.spelling(theta), default)?;
        Rotary::read(fields, &format!("rope_parameters.{kind}"), plain.head_dim, theta, share)
    };
    let usual_scale = if fields.is_null("attention_value_scale") { 1.0 } else { 0.707 };
    let full = Attention {
        value_dim,
        // Every layer has as many chunks as the full ones have KV heads.
        layout: if is_fused { Layout::Chunked(plain.kv_heads) } else { Layout::Split },
        rotary: rotary("full_attention", &["rope_theta", "rope_parameters.rope_theta"], 5e6)?,
        sinks: fields.flag("add_full_attention_sink_bias", false)?,
        value_scale: fields.positive("attention_value_scale", usual_scale)?,
        out_bias: false,
        ..plain.clone()
    };
    // `sliding_window_size` does not count a query's own key.
    let earlier = fields.optional_size("sliding_window_size")?;
    let sliding = Attention {
        kv_heads: fields.size("swa_num_key_value_heads", Some(2 * full.kv_heads))?,
        rotary: rotary("sliding_attention", &["swa_rope_theta"], 1e4)?,
        window: Some(earlier.map_or_else(|| fields.size("sliding_window", Some(129)), |keys| Ok(keys + 1))?),
        sinks: fields.flag("add_swa_attention_sink_bias", true)?,
        ..full.clone()
    };
    Ok([full, sliding])
}
