//! The model families. Each is one file that reads `config.json`, picks the mixers of every layer, and names the
//! checkpoint's modules. No later code knows the family. Defaults are those of transformers, and an option that would
//! change the model's output and that the decoder lacks is refused by name.

mod base;
mod config;
mod deepseek;
mod gemma4;
mod gpt_oss;
mod granite;
mod llama;
mod mimo;
mod minimax_m2;
mod minimax_m3;
mod mistral;
mod nemotron_h;
mod network;
mod qwen;
mod qwen3_next;

use crate::config::{Fields, quantization};
use crate::{Error, ModelFiles};
pub use config::Config;
pub(crate) use config::{Block, Layer};
pub(crate) use network::Network;
use serde_json::{Value, json};

struct Family {
    model_types: &'static [&'static str],
    architectures: &'static [&'static str],
    describe: fn(&Fields) -> Result<Config, Error>,
}

const FAMILIES: [Family; 17] = [
    granite::GRANITE_MOE,
    llama::LLAMA,
    mistral::MISTRAL,
    mistral::MIXTRAL,
    qwen::QWEN2,
    qwen::QWEN3,
    qwen::QWEN3_MOE,
    qwen3_next::QWEN3_NEXT,
    qwen3_next::QWEN3_5,
    qwen3_next::QWEN3_5_MOE,
    gpt_oss::GPT_OSS,
    minimax_m2::MINIMAX_M2,
    minimax_m3::MINIMAX_M3,
    mimo::MIMO_V2,
    deepseek::DEEPSEEK_V3,
    gemma4::GEMMA4,
    nemotron_h::NEMOTRON_H,
];

/// Whether a field of a multimodal config holds for its language model.
fn is_shared(name: &str, value: &Value) -> bool {
    let is_tied = name == "tie_word_embeddings" && value == true;
    is_tied || quantization::ROOTS.contains(&name) || ["dtype", "torch_dtype", "eos_token_id"].contains(&name)
}

impl Config {
    pub fn load(files: &ModelFiles) -> Result<Config, Error> {
        let path = files.require(&["config.json"], &[])?;
        let outer = Fields::read(&path)?;
        let model_type = outer.get("model_type").and_then(Value::as_str).unwrap_or_default();
        let Some(family) = FAMILIES.iter().find(|family| family.model_types.contains(&model_type)) else {
            let known = FAMILIES.map(|family| family.model_types.join(", ")).join(", ");
            return Err(outer.expected("model_type", &format!("a supported family: {known}")));
        };
        outer.only("architectures", &Vec::from_iter(family.architectures.iter().map(|name| json!([name]))))?;
        let fields = outer.text(is_shared);
        fields.only("is_causal", &[true.into()])?;
        (family.describe)(&fields)?.finish(files, &fields)
    }
}
