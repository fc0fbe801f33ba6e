//! Describes each model family by how it differs from a plain dense decoder. Defaults are those of transformers.

use super::fields::Fields;
use super::rotary::MOST_POSITIONS;
use super::{Attention, Config, Experts, Layer, Projection, Rotary, Router, Scales};
use crate::{Error, Format};
use serde_json::{Value, json};
use tilewright_ir::Elem;

pub struct Family {
    pub model_type: &'static str,
    pub architecture: &'static str,
    pub describe: fn(&Fields) -> Result<Config, Error>,
}

pub const FAMILIES: [Family; 9] = [
    Family { model_type: "granitemoe", architecture: "GraniteMoeForCausalLM", describe: granite_moe },
    Family { model_type: "granitemoeshared", architecture: "GraniteMoeSharedForCausalLM", describe: granite_moe },
    Family { model_type: "llama", architecture: "LlamaForCausalLM", describe: llama },
    Family { model_type: "mixtral", architecture: "MixtralForCausalLM", describe: mixtral },
    Family { model_type: "qwen3", architecture: "Qwen3ForCausalLM", describe: qwen3 },
    Family { model_type: "qwen3_moe", architecture: "Qwen3MoeForCausalLM", describe: qwen3_moe },
    Family { model_type: "gpt_oss", architecture: "GptOssForCausalLM", describe: gpt_oss },
    Family { model_type: "minimax_m2", architecture: "MiniMaxM2ForCausalLM", describe: minimax_m2 },
    Family { model_type: "mimo_v2_flash", architecture: "MiMoV2FlashForCausalLM", describe: mimo_v2 },
];

const MOST_LAYERS: u64 = 1024;
const PLAIN: Projection = Projection { format: Format::Plain, bias: false };

/// The values for fields that a config omits.
struct Defaults {
    context: usize,
    epsilon: f64,
    theta: f64,
    /// Without these, each head has its own KV head and an equal share of the hidden size.
    kv_heads: Option<usize>,
    head_dim: Option<usize>,
}

const LLAMA: Defaults = Defaults { context: 2048, epsilon: 1e-6, theta: 1e4, kv_heads: None, head_dim: None };

fn dense(fields: &Fields, defaults: Defaults) -> Result<Config, Error> {
    fields.only("hidden_act", &[json!("silu"), json!("swish")])?;
    let (hidden, heads) = (fields.size("hidden_size", None)?, fields.size("num_attention_heads", None)?);
    let head_dim = fields.size("head_dim", defaults.head_dim.or(Some(hidden / heads)))?;
    let projection = Projection { bias: fields.flag("attention_bias", false)?, ..PLAIN };
    let attention = Attention {
        heads,
        kv_heads: fields.size("num_key_value_heads", defaults.kv_heads.or(Some(heads)))?,
        head_dim,
        value_dim: head_dim,
        rotary: Rotary::plain(head_dim, defaults.theta),
        window: None,
        sinks: false,
        norm_over: None,
        scale: (head_dim as f64).powf(-0.5),
        value_scale: 1.0,
        qkv: projection,
        out: projection,
    };
    let layer = Layer { attention, experts: mlp(fields.size("intermediate_size", None)?), shared: None };
    Ok(Config {
        vocabulary: fields.size("vocab_size", None)?,
        context: fields.count("max_position_embeddings", Some(defaults.context), MOST_POSITIONS)?,
        hidden,
        layers: vec![layer; fields.count("num_hidden_layers", None, MOST_LAYERS)?],
        norm_epsilon: fields.positive(fields.spelling(&["rms_norm_eps", "layernorm_epsilon"]), defaults.epsilon)?,
        scales: Scales { embedding: 1.0, residual: 1.0, logits: 1.0 },
        head: (!fields.flag("tie_word_embeddings", false)?).then_some(Format::Plain),
        elem: match fields.get(fields.spelling(&["dtype", "torch_dtype"])).and_then(Value::as_str) {
            Some("float16") => Elem::F16,
            _ => Elem::Bf16,
        },
        scale_blocks: Vec::new(),
        has_wider_inputs: false,
        stop_tokens: fields.stop_tokens()?.unwrap_or_default(),
    })
}

/// Like `dense`, for families whose layers all use the same RoPE. It covers `share` of a head's channels, or all of
/// them.
fn rotating(fields: &Fields, defaults: Defaults, share: Option<f64>) -> Result<Config, Error> {
    // transformers 4 has `rope_theta` and `rope_scaling`; 5 has both in `rope_parameters`.
    let outer = fields.spelling(&["rope_scaling", "rope_parameters"]);
    if share.is_none() {
        fields.only("partial_rotary_factor", &[json!(1)])?;
        fields.only(&format!("{outer}.partial_rotary_factor"), &[json!(1)])?;
    }
    fields.only("attention_chunk_size", &[])?;
    let theta = fields.positive(fields.spelling(&["rope_theta", "rope_parameters.rope_theta"]), defaults.theta)?;
    let mut config = dense(fields, defaults)?;
    let rotary = Rotary::read(fields, outer, config.layers[0].attention.head_dim, theta, share.unwrap_or(1.0))?;
    config.layers.iter_mut().for_each(|layer| layer.attention.rotary = rotary.clone());
    Ok(config)
}

fn mlp(intermediate: usize) -> Experts {
    Experts { count: 1, intermediate, activation: "swiglu", projections: PLAIN, interleaved: false, router: None }
}

/// The type in which the config says that unquantised weights are stored.
fn stored_type(fields: &Fields) -> Elem {
    match fields.get(fields.spelling(&["dtype", "torch_dtype"])).and_then(|name| name.as_str()) {
        Some("float16") => Elem::F16,
        Some("float32") => Elem::F32,
        _ => Elem::Bf16,
    }
}

/// Experts routed by a renormalised softmax. `count` and `top_k` are defaults.
fn routed(fields: &Fields, intermediate: usize, [count, top_k]: [usize; 2]) -> Result<(Experts, Router), Error> {
    let count = fields.size(fields.spelling(&["num_local_experts", "num_experts", "n_routed_experts"]), Some(count))?;
    let router = Router {
        elem: stored_type(fields),
        top_k: fields.size("num_experts_per_tok", Some(top_k))?,
        scoring: "softmax",
        renormalize: true,
        groups: 1,
        top_groups: 1,
        scale: 1.0,
        logit_bias: false,
        choice_bias: false,
    };
    Ok((Experts { count, router: Some(router), ..mlp(intermediate) }, router))
}

/// Which layers have a window: as `layer_types` says, or else as `default` does.
fn windowed(fields: &Fields, config: &Config, default: impl Fn(usize) -> bool) -> Result<Vec<bool>, Error> {
    let (layers, kinds) = (config.layers.len(), [json!("full_attention"), json!("sliding_attention")]);
    Ok(fields.pattern("layer_types", layers, kinds)?.unwrap_or_else(|| (0..layers).map(default).collect()))
}

fn no_windows(fields: &Fields, config: &Config) -> Result<(), Error> {
    fields.only("sliding_window", &[])?;
    fields.only("layer_types", &[json!(vec!["full_attention"; config.layers.len()])])
}

fn llama(fields: &Fields) -> Result<Config, Error> {
    let (mut config, bias) = (rotating(fields, LLAMA, None)?, fields.flag("mlp_bias", false)?);
    config.layers.iter_mut().for_each(|layer| layer.experts.projections.bias = bias);
    no_windows(fields, &config).map(|()| config)
}

fn granite_moe(fields: &Fields) -> Result<Config, Error> {
    fields.only("position_embedding_type", &[json!("rope")])?;
    let mut config = rotating(fields, LLAMA, None)?;
    config.scales = Scales {
        embedding: fields.positive("embedding_multiplier", 1.0)?,
        residual: fields.positive("residual_multiplier", 1.0)?,
        logits: 1.0 / fields.positive("logits_scaling", 1.0)?,
    };
    for layer in &mut config.layers {
        layer.attention.scale = fields.positive("attention_multiplier", 1.0)?;
        layer.experts = routed(fields, layer.experts.intermediate, [8, 2])?.0;
        layer.shared = fields.optional_size("shared_intermediate_size")?.map(mlp);
    }
    no_windows(fields, &config).map(|()| config)
}

fn mixtral(fields: &Fields) -> Result<Config, Error> {
    fields.only("attention_bias", &[json!(false)])?;
    let defaults = Defaults { context: 131_072, epsilon: 1e-5, theta: 1e6, kv_heads: Some(8), head_dim: None };
    let mut config = rotating(fields, defaults, None)?;
    for layer in &mut config.layers {
        layer.attention.window = fields.optional_size("sliding_window")?;
        layer.experts = routed(fields, layer.experts.intermediate, [8, 2])?.0;
    }
    Ok(config)
}

/// The layers from `first_window` on have a window, if the config uses one.
fn qwen(fields: &Fields, defaults: Defaults, first_window: usize) -> Result<Config, Error> {
    let mut config = rotating(fields, Defaults { context: 32_768, ..defaults }, None)?;
    let is_used = fields.flag("use_sliding_window", false)? && !fields.is_null("sliding_window");
    let window = if is_used { Some(fields.size("sliding_window", Some(4096))?) } else { None };
    let kinds = windowed(fields, &config, |index| index >= first_window)?;
    for (layer, is_windowed) in config.layers.iter_mut().zip(kinds) {
        layer.attention.norm_over = Some("head");
        layer.attention.window = window.filter(|_| is_windowed);
    }
    Ok(config)
}

pub fn qwen3(fields: &Fields) -> Result<Config, Error> {
    let first_window = fields.get("max_window_layers").and_then(Value::as_u64).unwrap_or(28);
    qwen(fields, Defaults { kv_heads: Some(32), head_dim: Some(128), ..LLAMA }, first_window as usize)
}

fn qwen3_moe(fields: &Fields) -> Result<Config, Error> {
    let mut config = qwen(fields, Defaults { kv_heads: Some(4), ..LLAMA }, 0)?;
    // transformers gives the window to all layers, whatever the list says.
    if fields.flag("use_sliding_window", false)? && config.layers.iter().any(|layer| layer.attention.window.is_none()) {
        fields.only("layer_types", &[])?;
    }
    let (experts, router) = routed(fields, fields.size("moe_intermediate_size", Some(768))?, [128, 8])?;
    let router = Some(Router { renormalize: fields.flag("norm_topk_prob", false)?, ..router });
    let step = fields.size("decoder_sparse_step", Some(1))?;
    let listed = fields.get("mlp_only_layers").map_or(Ok(Vec::new()), |list| serde_json::from_value(list.clone()));
    let dense: Vec<usize> = listed.map_err(|_| fields.expected("mlp_only_layers", "a list of layers"))?;
    for (index, layer) in config.layers.iter_mut().enumerate() {
        if (index + 1).is_multiple_of(step) && !dense.contains(&index) {
            layer.experts = Experts { router, ..experts };
        }
    }
    Ok(config)
}

fn gpt_oss(fields: &Fields) -> Result<Config, Error> {
    fields.only("swiglu_limit", &[json!(7)])?;
    fields.only("swiglu_alpha", &[json!(1.702)])?;
    // If it is omitted, transformers applies the published models' YaRN settings, so it is required here.
    if fields.get(fields.spelling(&["rope_scaling", "rope_parameters"])).is_none() {
        return Err(fields.expected("rope_scaling", "an object"));
    }
    let defaults = Defaults { context: 131_072, epsilon: 1e-5, theta: 15e4, kv_heads: Some(8), head_dim: Some(64) };
    let mut config = rotating(fields, defaults, None)?;
    let kinds = windowed(fields, &config, |index| index.is_multiple_of(2))?;
    let projection = Projection { bias: fields.flag("attention_bias", true)?, ..PLAIN };
    for (Layer { attention, experts, .. }, is_windowed) in config.layers.iter_mut().zip(kinds) {
        attention.window = Some(fields.size("sliding_window", Some(128))?).filter(|_| is_windowed);
        (attention.sinks, attention.qkv, attention.out) = (true, projection, projection);
        let (plain, router) = routed(fields, experts.intermediate, [128, 4])?;
        *experts = Experts {
            activation: "swiglu_oai",
            projections: Projection { bias: true, ..PLAIN },
            interleaved: true,
            router: Some(Router { logit_bias: true, ..router }),
            ..plain
        };
    }
    Ok(config)
}

fn minimax_m2(fields: &Fields) -> Result<Config, Error> {
    let head_dim = fields.size("head_dim", Some(128))?;
    // Add half a channel, so that rounding down gives `rotary_dim` back.
    let share = (fields.size("rotary_dim", Some(head_dim))? as f64 + 0.5) / head_dim as f64;
    let defaults = Defaults { context: 196_608, theta: 5e6, kv_heads: Some(8), head_dim: Some(128), ..LLAMA };
    let mut config = rotating(fields, defaults, Some(fields.positive("partial_rotary_factor", share)?))?;
    for (option, value) in [
        ("attn_type_list", json!(vec![1; config.layers.len()])),
        ("attention_bias", json!(false)),
        ("use_qk_norm", json!(true)),
        ("qk_norm_type", json!("per_layer")),
        ("scoring_func", json!("sigmoid")),
        ("use_routing_bias", json!(true)),
        ("shared_intermediate_size", json!(0)),
    ] {
        fields.only(option, &[value])?;
    }
    for layer in &mut config.layers {
        layer.attention.norm_over = Some("token");
        let (experts, router) = routed(fields, layer.experts.intermediate, [256, 8])?;
        layer.experts = Experts {
            router: Some(Router { elem: Elem::F32, scoring: "sigmoid", choice_bias: true, ..router }),
            ..experts
        };
    }
    no_windows(fields, &config).map(|()| config)
}

/// Reads both the published spelling, with its `swa_` fields, and that of transformers.
fn mimo_v2(fields: &Fields) -> Result<Config, Error> {
    let defaults = Defaults { context: 131_072, epsilon: 1e-5, theta: 5e6, kv_heads: Some(4), head_dim: Some(192) };
    let mut config = dense(fields, defaults)?;
    let (layers, plain) = (config.layers.len(), config.layers[0].attention.clone());
    let value_dim = fields.size("v_head_dim", Some(128))?;
    for (option, value) in [
        ("swa_num_attention_heads", json!(plain.heads)),
        ("swa_head_dim", json!(plain.head_dim)),
        ("swa_v_head_dim", json!(value_dim)),
        ("attention_projection_layout", json!("split")),
        ("scoring_func", json!("sigmoid")),
        ("topk_method", json!("noaux_tc")),
        ("n_shared_experts", json!(0)),
        ("rope_scaling", Value::Null),
    ] {
        fields.only(option, &[value])?;
    }
    let share = fields.positive("partial_rotary_factor", 0.334)?;
    let rotary = |kind: &str, theta: &str, default: f64| {
        Rotary::read(
            fields,
            &format!("rope_parameters.{kind}"),
            plain.head_dim,
            fields.positive(theta, default)?,
            share,
        )
    };
    let full = Attention {
        value_dim,
        rotary: rotary("full_attention", "rope_theta", 5e6)?,
        sinks: fields.flag("add_full_attention_sink_bias", false)?,
        value_scale: fields
            .positive("attention_value_scale", if fields.is_null("attention_value_scale") { 1.0 } else { 0.707 })?,
        out: PLAIN,
        ..plain.clone()
    };
    // `sliding_window_size` does not count a query's own key.
    let earlier = fields.optional_size("sliding_window_size")?;
    let sliding = Attention {
        kv_heads: fields.size("swa_num_key_value_heads", Some(2 * full.kv_heads))?,
        rotary: rotary("sliding_attention", "swa_rope_theta", 1e4)?,
        window: Some(earlier.map_or_else(|| fields.size("sliding_window", Some(129)), |keys| Ok(keys + 1))?),
        sinks: fields.flag("add_swa_attention_sink_bias", true)?,
        ..full.clone()
    };
    let (experts, router) = routed(fields, fields.size("moe_intermediate_size", Some(2048))?, [256, 8])?;
    let router = Router {
        scoring: "sigmoid",
        renormalize: fields.flag("norm_topk_prob", true)?,
        groups: fields.size("n_group", Some(1))?,
        top_groups: fields.size("topk_group", Some(1))?,
        scale: fields.positive("routed_scaling_factor", 1.0)?,
        choice_bias: true,
        elem: Elem::F32,
        ..router
    };

    let bits = |name| fields.pattern(name, layers, [json!(0), json!(1)]);
    let published = bits("hybrid_layer_pattern")?;
    let usual = |index: usize| index > 0 && !(index + 1).is_multiple_of(6);
    let kinds = windowed(fields, &config, |index| published.as_ref().map_or(usual(index), |list| list[index]))?;
    let sparse =
        fields.pattern("mlp_layer_types", layers, [json!("dense"), json!("sparse")])?.or(bits("moe_layer_freq")?);
    for (index, layer) in config.layers.iter_mut().enumerate() {
        layer.attention = if kinds[index] { &sliding } else { &full }.clone();
        if sparse.as_ref().map_or(index > 0, |list| list[index]) {
            layer.experts = Experts { router: Some(router), ..experts };
        }
    }
    Ok(config)
}
