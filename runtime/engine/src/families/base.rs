//! The fields that most families share, read as those of a plain dense decoder.

use super::config::{Names, Scales};
use super::{Config, Layer};
use crate::Error;
use crate::checkpoint::OTHER_MEDIA;
use crate::config::quantization::Rules;
use crate::config::{Fields, MOST_POSITIONS, Rotary};
use crate::graph::Norm;
use crate::mixers::{Attention, Experts, Layout, Router};
use serde_json::{Value, json};
use tilewright_ir::Elem;

pub const MOST_LAYERS: u64 = 1024;

/// The values for fields that a config omits.
pub struct Defaults {
    /// The names of the norms' epsilon, in order of precedence.
    pub epsilon_names: &'static [&'static str],
    pub context: usize,
    pub epsilon: f64,
    pub theta: f64,
    /// Without these, each head has its own KV head and an equal share of the hidden size.
    pub kv_heads: Option<usize>,
    pub head_dim: Option<usize>,
}

pub const USUAL: Defaults = Defaults {
    epsilon_names: &["rms_norm_eps"],
    context: 2048,
    epsilon: 1e-6,
    theta: 1e4,
    kv_heads: None,
    head_dim: None,
};

/// A config with no layers yet, and the attention that they have unless the family changes it.
pub struct Base {
    pub config: Config,
    pub attention: Attention,
}

impl Base {
    pub fn read(fields: &Fields, defaults: Defaults) -> Result<Base, Error> {
        let (hidden, heads) = (fields.size("hidden_size", None)?, fields.size("num_attention_heads", None)?);
        let head_dim = fields.size("head_dim", defaults.head_dim.or(Some(hidden / heads)))?;
        let has_bias = fields.flag("attention_bias", false)?;
        let attention = Attention {
            module: "self_attn",
            heads,
            kv_heads: fields.size("num_key_value_heads", defaults.kv_heads.or(Some(heads)))?,
            head_dim,
            value_dim: head_dim,
            layout: Layout::Split,
            qkv_bias: has_bias,
            out_bias: has_bias,
            rotary: Rotary::plain(head_dim, defaults.theta),
            norm_over: None,
            norms_values: false,
            window: None,
            sinks: false,
            scale: (head_dim as f64).powf(-0.5),
            value_scale: 1.0,
            is_gated: false,
            borrows: None,
            indexer: None,
            is_q8kv4: false,
        };
        let epsilon = fields.spelling(defaults.epsilon_names);
        let config = Config {
            vocabulary: fields.size("vocab_size", None)?,
            context: fields.count("max_position_embeddings", Some(defaults.context), MOST_POSITIONS)?,
            hidden,
            layers: Vec::new(),
            norm: Norm { epsilon: fields.positive(epsilon, defaults.epsilon)?, is_centred: false },
            scales: Scales { embedding: 1.0, residual: 1.0, logits: 1.0 },
            logit_cap: None,
            is_tied: fields.flag("tie_word_embeddings", false)?,
            elem: if stored_type(fields) == Elem::F16 { Elem::F16 } else { Elem::Bf16 },
            names: Names {
                roots: &["model."],
                embeddings: &["embed_tokens"],
                layer_suffix: "",
                norms: &["norm"],
                heads: &["lm_head"],
                spare: Vec::new(),
            },
            rules: Rules::default(),
            stop_tokens: fields.stop_tokens()?.unwrap_or_default(),
        };
        Ok(Base { config, attention })
    }

    /// The same for families whose layers all use one RoPE. It covers `share` of a head's channels, or all of them.
    pub fn rotating(fields: &Fields, defaults: Defaults, share: Option<f64>) -> Result<Base, Error> {
        if share.is_none() {
            fields.only("partial_rotary_factor", &[json!(1)])?;
            fields.only(&format!("{}.partial_rotary_factor", rope_object(fields)), &[json!(1)])?;
        }
        fields.only("attention_chunk_size", &[])?;
        let (theta, mut base) = (defaults.theta, Base::read(fields, defaults)?);
        base.attention.rotary = rotary(fields, base.attention.head_dim, theta, share.unwrap_or(1.0))?;
        Ok(base)
    }

    /// Says that the checkpoint may have encoders of images or sound, whose tensors' names start with these.
    pub fn ignore_media(&mut self, prefixes: &[&str]) {
        self.config.names.spare.extend(prefixes.iter().map(|&prefix| (prefix.into(), OTHER_MEDIA)));
    }

    /// Makes each of `depth` layers from its index and the usual attention.
    pub fn stack(self, depth: usize, mut layer: impl FnMut(usize, Attention) -> Layer) -> Config {
        Config { layers: (0..depth).map(|index| layer(index, self.attention.clone())).collect(), ..self.config }
    }
}

pub fn depth(fields: &Fields) -> Result<usize, Error> {
    fields.count("num_hidden_layers", None, MOST_LAYERS)
}

/// transformers 4 has `rope_theta` and `rope_scaling`; 5 has both in `rope_parameters`.
pub fn rope_object(fields: &Fields) -> &'static str {
    fields.spelling(&["rope_scaling", "rope_parameters"])
}

/// `theta` and `share` are defaults.
pub fn rotary(fields: &Fields, head_dim: usize, theta: f64, share: f64) -> Result<Rotary, Error> {
    let theta = fields.positive(fields.spelling(&["rope_theta", "rope_parameters.rope_theta"]), theta)?;
    Rotary::read(fields, rope_object(fields), head_dim, theta, share)
}

/// The share of a head's channels that rotate, where a config may give their number as `rotary_dim`.
pub fn rotary_share(fields: &Fields, head_dim: usize, default: usize) -> Result<f64, Error> {
    // Add half a channel, so that rounding down gives `rotary_dim` back.
    let share = (fields.size("rotary_dim", Some(default))? as f64 + 0.5) / head_dim as f64;
    fields.positive("partial_rotary_factor", share)
}

/// A SwiGLU MLP whose width is the field `name`.
pub fn mlp(fields: &Fields, name: &str, default: Option<usize>) -> Result<Experts, Error> {
    fields.only("hidden_act", &[json!("silu"), json!("swish")])?;
    fields.size(name, default).map(Experts::dense)
}

/// The type in which the config says that unquantised weights are stored.
fn stored_type(fields: &Fields) -> Elem {
    match fields.get(fields.spelling(&["dtype", "torch_dtype"])).and_then(Value::as_str) {
        Some("float16") => Elem::F16,
        Some("float32") => Elem::F32,
        _ => Elem::Bf16,
    }
}

/// Experts like `each`. They are routed by a renormalised softmax, as `change` leaves that. `count` and `top_k` are
/// defaults.
pub fn routed(
    fields: &Fields,
    each: Experts,
    [count, top_k]: [usize; 2],
    change: impl FnOnce(Router) -> Result<Router, Error>,
) -> Result<Experts, Error> {
    let count = fields.size(fields.spelling(&["num_local_experts", "num_experts", "n_routed_experts"]), Some(count))?;
    let router = Router {
        elem: stored_type(fields),
        top_k: fields.size(fields.spelling(&["num_experts_per_tok", "top_k_experts"]), Some(top_k))?,
        scoring: "softmax",
        renormalize: true,
        groups: 1,
        top_groups: 1,
        scale: 1.0,
        logit_bias: false,
        choice_bias: false,
        scales_experts: false,
    };
    Ok(Experts { modules: &["mlp", "block_sparse_moe"], count, router: Some(change(router)?), ..each })
}

/// DeepSeek's routing: a sigmoid with a bias, among the best groups. The arguments are defaults.
pub fn grouped(fields: &Fields, router: Router, [groups, top_groups]: [usize; 2], scale: f64) -> Result<Router, Error> {
    fields.fixed([("scoring_func", json!("sigmoid")), ("topk_method", json!("noaux_tc"))])?;
    Ok(Router {
        scoring: "sigmoid",
        renormalize: fields.flag("norm_topk_prob", !fields.is_null("norm_topk_prob"))?,
        groups: fields.size("n_group", Some(groups))?,
        top_groups: fields.size("topk_group", Some(top_groups))?,
        scale: fields.positive("routed_scaling_factor", scale)?,
        choice_bias: true,
        ..router
    })
}

/// Which layers have a window: as `layer_types` says, or else as `default` does.
pub fn windowed(fields: &Fields, depth: usize, default: impl Fn(usize) -> bool) -> Result<Vec<bool>, Error> {
    let kinds = [json!("full_attention"), json!("sliding_attention")];
    Ok(fields.pattern("layer_types", depth, kinds)?.unwrap_or_else(|| (0..depth).map(default).collect()))
}

pub fn no_windows(fields: &Fields, depth: usize) -> Result<(), Error> {
    fields.only("sliding_window", &[])?;
    fields.only("layer_types", &[json!(vec!["full_attention"; depth])])
}

/// Which layers have routed experts, if either transformers' list or the published one says.
pub fn sparse_layers(fields: &Fields, depth: usize) -> Result<Option<Vec<bool>>, Error> {
    let published = fields.pattern("moe_layer_freq", depth, [json!(0), json!(1)])?;
    Ok(fields.pattern("mlp_layer_types", depth, [json!("dense"), json!("sparse")])?.or(published))
}
