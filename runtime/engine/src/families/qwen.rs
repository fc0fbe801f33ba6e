//! Qwen2 and Qwen2.5, and Qwen3 with or without experts.

use super::base::{Base, Defaults, USUAL, depth, mlp, routed, windowed};
use super::{Config, Family, Layer};
use crate::Error;
use crate::config::Fields;
use crate::mixers::{Attention, Experts, Mixer, Router};
use serde_json::json;

pub const QWEN2: Family = Family {
    model_types: &["qwen2"],
    architectures: &["Qwen2ForCausalLM"],
    describe: |fields| {
        fields.fixed([("use_mrope", json!(false)), ("attention_bias", json!(true))])?;
        let mut base = base(fields, Defaults { kv_heads: Some(32), ..USUAL })?;
        base.attention = Attention { qkv_bias: true, out_bias: false, norm_over: None, ..base.attention };
        dense(fields, base)
    },
};

pub const QWEN3: Family = Family { model_types: &["qwen3"], architectures: &["Qwen3ForCausalLM"], describe: qwen3 };

pub const QWEN3_MOE: Family =
    Family { model_types: &["qwen3_moe"], architectures: &["Qwen3MoeForCausalLM"], describe: qwen3_moe };

fn base(fields: &Fields, defaults: Defaults) -> Result<Base, Error> {
    fields.only("dual_chunk_attention_config", &[])?;
    let mut base = Base::rotating(fields, Defaults { context: 32_768, ..defaults }, None)?;
    base.attention.norm_over = Some("head");
    Ok(base)
}

/// Each layer's window. The layers from `first` on have one, if the config uses any.
fn windows(fields: &Fields, first: usize) -> Result<Vec<Option<usize>>, Error> {
    let is_used = fields.flag("use_sliding_window", false)? && !fields.is_null("sliding_window");
    let window = is_used.then(|| fields.size("sliding_window", Some(4096))).transpose()?;
    Ok(windowed(fields, depth(fields)?, |index| index >= first)?
        .into_iter()
        .map(|has| window.filter(|_| has))
        .collect())
}

fn stack(base: Base, windows: &[Option<usize>], experts: impl Fn(usize) -> Experts) -> Config {
    base.stack(windows.len(), |index, attention| {
        Layer::usual(Mixer::Attention(Attention { window: windows[index], ..attention }), experts(index))
    })
}

fn dense(fields: &Fields, base: Base) -> Result<Config, Error> {
    let dense = mlp(fields, "intermediate_size", None)?;
    Ok(stack(base, &windows(fields, fields.natural("max_window_layers", 28)?)?, |_| dense.clone()))
}

pub fn qwen3(fields: &Fields) -> Result<Config, Error> {
    dense(fields, base(fields, Defaults { kv_heads: Some(32), head_dim: Some(128), ..USUAL })?)
}

/// Tells whether a layer has routed experts.
pub fn is_sparse(fields: &Fields) -> Result<impl Fn(usize) -> bool, Error> {
    let step = fields.size("decoder_sparse_step", Some(1))?;
    let listed = fields.get("mlp_only_layers").map_or(Ok(Vec::new()), |list| serde_json::from_value(list.clone()));
    let dense: Vec<usize> = listed.map_err(|_| fields.expected("mlp_only_layers", "a list of layers"))?;
    Ok(move |index: usize| (index + 1).is_multiple_of(step) && !dense.contains(&index))
}

fn qwen3_moe(fields: &Fields) -> Result<Config, Error> {
    let (base, windows) = (base(fields, Defaults { kv_heads: Some(4), ..USUAL })?, windows(fields, 0)?);
    // transformers gives the window to all layers, whatever the list says.
    if fields.flag("use_sliding_window", false)? && windows.contains(&None) {
        fields.only("layer_types", &[])?;
    }
    let (dense, each) = (mlp(fields, "intermediate_size", None)?, mlp(fields, "moe_intermediate_size", Some(768))?);
    let experts =
        routed(fields, each, [128, 8], |it| Ok(Router { renormalize: fields.flag("norm_topk_prob", false)?, ..it }))?;
    let is_sparse = is_sparse(fields)?;
    Ok(stack(base, &windows, |index| if is_sparse(index) { &experts } else { &dense }.clone()))
}
