//! From `config.json` to the description that drives the decoder.
//!
//! A family is a function that fills in a [`Config`]; nothing after it knows the family. An option that would change
//! the model's output and that the decoder lacks is refused by name.

use crate::files::{bad_file, read_object};
use crate::{Error, ModelFiles};
use serde_json::{Map, Value, json};
use std::path::Path;
use tilewright_ir::Elem;

/// A pre-norm decoder with rotary grouped-query attention and SwiGLU experts.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub vocabulary: usize,
    pub hidden: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub experts: usize,
    pub top_k: usize,
    pub intermediate: usize,
    /// The most positions that a sequence may have.
    pub context: usize,
    pub norm_epsilon: f64,
    pub rope_theta: f64,
    pub scales: Scales,
    /// Whether the output projection is the embedding table.
    pub tied_head: bool,
    /// The type of the weights, if the config names one that the kernels take.
    pub elem: Option<Elem>,
    /// The tokens that end a text, unless `generation_config.json` names others.
    pub stop_tokens: Vec<u32>,
    pub(crate) names: &'static Names,
}

/// The factors on the embeddings, the attention scores, each branch that joins the residual stream, and the logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scales {
    pub embedding: f64,
    pub attention: f64,
    pub residual: f64,
    pub logits: f64,
}

/// The names that a family gives to a layer's expert tensors: as published, then as transformers 5 can save them.
#[derive(Debug, PartialEq)]
pub(crate) struct Names {
    pub router: &'static [&'static str],
    pub gate_up: &'static [&'static str],
    pub down: &'static [&'static str],
}

type Family = fn(&Fields) -> Result<Config, Error>;

/// By `model_type`.
const FAMILIES: [(&str, Family); 1] = [("granitemoe", granite_moe)];

/// Far past any model, and small enough that no product of three sizes overflows.
const LARGEST_SIZE: u64 = 1 << 20;

impl Config {
    pub fn load(files: &ModelFiles) -> Result<Config, Error> {
        let path = files.require(&["config.json"], &[])?;
        let fields = Fields { path: &path, object: read_object(&path)? };
        let model_type = fields.get("model_type").and_then(Value::as_str);
        let Some((_, family)) = FAMILIES.iter().find(|(name, _)| model_type == Some(name)) else {
            let known = FAMILIES.map(|(name, _)| name).join(", ");
            return Err(fields.expected("model_type", &format!("a supported family: {known}")));
        };
        let config = family(&fields)?;
        let broken = if !config.heads.is_multiple_of(config.kv_heads) {
            format!("num_key_value_heads ({}) must divide num_attention_heads ({})", config.kv_heads, config.heads)
        } else if config.head_dim == 0 || !config.head_dim.is_multiple_of(2) {
            format!("head_dim is {}; rotary embeddings need a positive, even size", config.head_dim)
        } else if config.top_k > config.experts {
            format!("num_experts_per_tok ({}) is more than the number of experts ({})", config.top_k, config.experts)
        } else {
            return Ok(config);
        };
        Err(bad_file(&path, broken))
    }
}

fn granite_moe(fields: &Fields) -> Result<Config, Error> {
    fields.only("architectures", &[json!(["GraniteMoeForCausalLM"])])?;
    fields.only("hidden_act", &[json!("silu"), json!("swish")])?;
    fields.only("attention_bias", &[json!(false)])?;
    fields.only("position_embedding_type", &[json!("rope")])?;
    fields.only("shared_intermediate_size", &[json!(0)])?;
    for option in ["quantization_config", "sliding_window", "attention_chunk_size"] {
        fields.only(option, &[])?;
    }
    let (hidden, heads) = (fields.size("hidden_size", None)?, fields.size("num_attention_heads", None)?);
    let layers = fields.size("num_hidden_layers", None)?;
    fields.only("layer_types", &[json!(vec!["full_attention"; layers])])?;
    // The defaults are those of transformers.
    Ok(Config {
        vocabulary: fields.size("vocab_size", None)?,
        hidden,
        layers,
        heads,
        kv_heads: fields.size("num_key_value_heads", Some(heads))?,
        head_dim: fields.size("head_dim", Some(hidden / heads))?,
        experts: fields.size("num_local_experts", Some(8))?,
        top_k: fields.size("num_experts_per_tok", Some(2))?,
        intermediate: fields.size("intermediate_size", None)?,
        context: fields.count("max_position_embeddings", Some(2048), i32::MAX as u64)?,
        norm_epsilon: fields.positive("rms_norm_eps", 1e-6)?,
        rope_theta: fields.plain_rope_theta()?,
        scales: Scales {
            embedding: fields.positive("embedding_multiplier", 1.0)?,
            attention: fields.positive("attention_multiplier", 1.0)?,
            residual: fields.positive("residual_multiplier", 1.0)?,
            logits: 1.0 / fields.positive("logits_scaling", 1.0)?,
        },
        tied_head: fields.flag("tie_word_embeddings", false)?,
        elem: match fields.get("dtype").or(fields.get("torch_dtype")).and_then(Value::as_str) {
            Some("bfloat16") => Some(Elem::Bf16),
            Some("float16") => Some(Elem::F16),
            _ => None,
        },
        stop_tokens: fields.stop_tokens()?.unwrap_or_default(),
        names: &Names {
            router: &["block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"],
            gate_up: &["block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"],
            down: &["block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"],
        },
    })
}

/// The tokens that `generation_config.json` says end a text.
pub(crate) fn generation_stop_tokens(path: &Path) -> Result<Option<Vec<u32>>, Error> {
    Fields { path, object: read_object(path)? }.stop_tokens()
}

/// Typed reads whose errors name the file and the field. Null is the same as absent, and `a.b` looks inside `a`.
struct Fields<'a> {
    path: &'a Path,
    object: Map<String, Value>,
}

impl Fields<'_> {
    fn get(&self, name: &str) -> Option<&Value> {
        match name.split_once('.') {
            Some((outer, inner)) => self.object.get(outer)?.get(inner),
            None => self.object.get(name),
        }
        .filter(|value| !value.is_null())
    }

    fn expected(&self, name: &str, what: &str) -> Error {
        let found = self.get(name).map_or("missing".into(), |value| format!("{:.200}", value.to_string()));
        bad_file(self.path, format!("{name} is {found}; expected {what}"))
    }

    /// Refuses an option unless it is absent or has one of the supported values.
    fn only(&self, name: &str, supported: &[Value]) -> Result<(), Error> {
        match self.get(name) {
            Some(value) if !supported.contains(value) => {
                Err(bad_file(self.path, format!("{name} = {:.200} is not supported", value.to_string())))
            }
            _ => Ok(()),
        }
    }

    fn size(&self, name: &str, default: Option<usize>) -> Result<usize, Error> {
        self.count(name, default, LARGEST_SIZE)
    }

    fn count(&self, name: &str, default: Option<usize>, most: u64) -> Result<usize, Error> {
        let read = |value: &Value| value.as_u64().filter(|n| (1..=most).contains(n)).map(|n| n as usize);
        self.get(name)
            .map_or(default, read)
            .ok_or_else(|| self.expected(name, &format!("a whole number from 1 to {most}")))
    }

    fn positive(&self, name: &str, default: f64) -> Result<f64, Error> {
        let read = |value: &Value| value.as_f64().filter(|&x| x > 0.0 && (x as f32).is_normal());
        self.get(name).map_or(Some(default), read).ok_or_else(|| self.expected(name, "a positive number"))
    }

    fn flag(&self, name: &str, default: bool) -> Result<bool, Error> {
        self.get(name).map_or(Some(default), Value::as_bool).ok_or_else(|| self.expected(name, "true or false"))
    }

    fn stop_tokens(&self) -> Result<Option<Vec<u32>>, Error> {
        let Some(value) = self.get("eos_token_id") else { return Ok(None) };
        let ids = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let ids: Option<Vec<u32>> = ids.iter().map(|id| id.as_u64()?.try_into().ok()).collect();
        ids.map(Some).ok_or_else(|| self.expected("eos_token_id", "a token id or a list of them"))
    }

    /// transformers 4 has `rope_theta` and `rope_scaling`; 5 has both in `rope_parameters`.
    fn plain_rope_theta(&self) -> Result<f64, Error> {
        let whole = [json!(1), json!(1.0)];
        self.only("partial_rotary_factor", &whole)?;
        let mut theta = self.positive("rope_theta", 10_000.0)?;
        for outer in ["rope_parameters", "rope_scaling"] {
            let Some(value) = self.get(outer) else { continue };
            let object = value.as_object().ok_or_else(|| self.expected(outer, "an object"))?;
            // The type first, as the best name for what is refused.
            for key in ["rope_type", "type"].into_iter().chain(object.keys().map(String::as_str)) {
                let name = format!("{outer}.{key}");
                match key {
                    "rope_type" | "type" => self.only(&name, &[json!("default")])?,
                    "rope_theta" => theta = self.positive(&name, theta)?,
                    "partial_rotary_factor" => self.only(&name, &whole)?,
                    _ => self.only(&name, &[])?,
                }
            }
        }
        Ok(theta)
    }
}
