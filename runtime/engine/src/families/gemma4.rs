//! Gemma 4.

use super::base::{Base, Defaults, USUAL, depth, routed, windowed};
use super::{Block, Config, Family, Layer};
use crate::Error;
use crate::config::{Fields, Rotary};
use crate::mixers::{Attention, Experts, LayerInputs, Layout, Mixer, Parallel, Router};
use serde_json::{Value, json};

pub const GEMMA4: Family = Family {
    model_types: &["gemma4", "gemma4_text"],
    architectures: &["Gemma4ForConditionalGeneration", "Gemma4ForCausalLM"],
    describe,
};

fn describe(fields: &Fields) -> Result<Config, Error> {
    fields
        .fixed([("hidden_activation", json!("gelu_pytorch_tanh")), ("use_bidirectional_attention", json!("vision"))])?;
    fields.only("attn_logit_softcapping", &[])?;
    fields.only("rope_scaling", &[])?;
    fields.only("partial_rotary_factor", &[])?;
    let mut base = Base::read(fields, Defaults { context: 131_072, kv_heads: Some(4), head_dim: Some(256), ..USUAL })?;
    base.attention = Attention { norm_over: Some("head"), norms_values: true, scale: 1.0, ..base.attention };
    base.config.names.roots = &["model.language_model.", "model."];
    base.ignore_media(&["model.vision_tower.", "model.embed_vision.", "model.audio_tower.", "model.embed_audio."]);
    base.config.is_tied = fields.flag("tie_word_embeddings", true)?;
    base.config.scales.embedding = (base.config.hidden as f64).sqrt();
    let cap = "final_logit_softcapping";
    base.config.logit_cap = fields.get(cap).map(|_| fields.positive(cap, None)).transpose()?;

    let attentions = attentions(fields, &base.attention)?;
    // The published checkpoints have keys and values for the layers that do not use theirs.
    for (layer, _) in attentions.iter().enumerate().filter(|(_, attention)| attention.borrows.is_some()) {
        let unused =
            |root| ["k_proj", "v_proj", "k_norm"].map(|name| (format!("{root}layers.{layer}.self_attn.{name}."), None));
        base.config.names.spare.extend(base.config.names.roots.iter().flat_map(unused));
    }
    let (inputs, experts) = (layer_inputs(fields, base.config.vocabulary, attentions.len())?, experts(fields)?);
    let (width, is_doubled) = (fields.size("intermediate_size", None)?, fields.flag("use_double_wide_mlp", false)?);
    Ok(base.stack(attentions.len(), |index, _| {
        let attention = attentions[index].clone();
        let dense = mlp(if is_doubled && attention.borrows.is_some() { 2 * width } else { width });
        let network = match experts.clone() {
            Some(experts) => Mixer::Parallel(Parallel { dense, experts }),
            None => Mixer::FeedForward(dense.into()),
        };
        let block = |norm, mixer, post_norm| Block { norm, mixer, post_norm: Some(post_norm) };
        let mut blocks = vec![
            block(Some("input_layernorm"), Mixer::Attention(attention), "post_attention_layernorm"),
            block(Some("pre_feedforward_layernorm"), network, "post_feedforward_layernorm"),
        ];
        blocks
            .extend(inputs.clone().map(|inputs| block(None, Mixer::LayerInputs(inputs), "post_per_layer_input_norm")));
        Layer { blocks, scalar: Some("layer_scalar") }
    }))
}

fn mlp(intermediate: usize) -> Experts {
    Experts { activation: "gelu_tanh", ..Experts::dense(intermediate) }
}

fn experts(fields: &Fields) -> Result<Option<Experts>, Error> {
    if !fields.flag("enable_moe_block", false)? {
        return Ok(None);
    }
    let each = mlp(fields.size(fields.spelling(&["moe_intermediate_size", "expert_intermediate_size"]), None)?);
    let experts = routed(fields, each, [128, 8], |router| Ok(Router { scales_experts: true, ..router }))?;
    Ok(Some(Experts { modules: &[""], matrices: Experts::STACKED, ..experts }))
}

fn layer_inputs(fields: &Fields, vocabulary: usize, layers: usize) -> Result<Option<LayerInputs>, Error> {
    let name = "hidden_size_per_layer_input";
    match if fields.is_null(name) { 0 } else { fields.natural(name, 256)? } {
        0 => Ok(None),
        // Each layer reads its own columns of one tensor, and those must start at a multiple of 16 bytes.
        width if !width.is_multiple_of(8) => Err(fields.expected(name, "a multiple of 8")),
        width => fields
            .only("vocab_size_per_layer_input", &[json!(vocabulary)])
            .map(|()| Some(LayerInputs { width, layers, vocabulary })),
    }
}

/// Each layer's attention.
fn attentions(fields: &Fields, plain: &Attention) -> Result<Vec<Attention>, Error> {
    let depth = depth(fields)?;
    let mut kinds = windowed(fields, depth, |index| !(index + 1).is_multiple_of(6))?;
    // As in transformers.
    kinds[depth - 1] = false;
    let (window, shares_keys) = (fields.size("sliding_window", Some(512))?, fields.flag("attention_k_eq_v", false)?);
    let first_borrower = depth.saturating_sub(fields.natural("num_kv_shared_layers", 0)?);
    let attention = |index: usize| {
        let (is_sliding, [head_dim, kv_heads]) = (kinds[index], heads(fields, plain, index, kinds[index])?);
        let lender = || kinds[..first_borrower].iter().rposition(|&kind| kind == is_sliding);
        let too_many =
            || fields.expected("num_kv_shared_layers", "few enough that each kind of layer has one with keys");
        let (outer, theta) = if is_sliding { ("sliding_attention", 1e4) } else { ("full_attention", 1e6) };
        let outer = format!("rope_parameters.{outer}");
        // transformers rotates all channels of a Gemma head, unless the type is this one.
        if fields.get(&format!("{outer}.rope_type")).is_none_or(|kind| kind != "proportional") {
            fields.only(&format!("{outer}.partial_rotary_factor"), &[json!(1)])?;
        }
        Ok(Attention {
            head_dim,
            value_dim: head_dim,
            kv_heads,
            layout: if shares_keys && !is_sliding { Layout::KeysAsValues } else { Layout::Split },
            rotary: match fields.get(&outer) {
                None if !is_sliding => return Err(fields.expected(&outer, "an object")),
                _ => Rotary::read(fields, &outer, head_dim, theta, 1.0)?,
            },
            window: is_sliding.then_some(window),
            borrows: (index >= first_borrower).then(|| lender().ok_or_else(too_many)).transpose()?,
            ..plain.clone()
        })
    };
    let all = (0..depth).map(attention).collect::<Result<Vec<_>, Error>>()?;
    let sizes = |it: &Attention| [it.head_dim, it.kv_heads];
    if all.iter().any(|it| it.borrows.is_some_and(|lender| sizes(&all[lender]) != sizes(it))) {
        return Err(fields.expected("per_layer_config", "the same heads in layers that share keys and values"));
    }
    Ok(all)
}

/// A layer's `head_dim` and KV heads: from transformers' list of exceptions, or else from the published fields.
fn heads(fields: &Fields, plain: &Attention, index: usize, is_sliding: bool) -> Result<[usize; 2], Error> {
    let usual = [plain.head_dim, plain.kv_heads];
    let Some(exceptions) = fields.get("per_layer_config") else {
        let has_fewer = fields.flag("attention_k_eq_v", false)?;
        let kv_heads = if has_fewer { fields.size("num_global_key_value_heads", Some(usual[1]))? } else { usual[1] };
        return Ok(if is_sliding { usual } else { [fields.size("global_head_dim", Some(512))?, kv_heads] });
    };
    let exceptions = exceptions.as_object().ok_or_else(|| fields.expected("per_layer_config", "an object"))?;
    let Some((key, own)) = exceptions.iter().find(|(key, _)| key.parse() == Ok(index)) else { return Ok(usual) };
    let (known, name) = (["head_dim", "num_key_value_heads"], |field: &str| format!("per_layer_config.{key}.{field}"));
    let mut others =
        Value::as_object(own).into_iter().flat_map(|own| own.keys()).filter(|it| !known.contains(&it.as_str()));
    others.try_for_each(|field| fields.only(&name(field), &[json!([])]))?;
    Ok([fields.size(&name(known[0]), Some(usual[0]))?, fields.size(&name(known[1]), Some(usual[1]))?])
}
