//! NVIDIA ModelOpt's settings: one algorithm for all linear layers, or one for each quantised layer.

use super::node::Node;
use super::rules::Rules;
use crate::format::{FP8_BLOCK, MX_BLOCK, NVFP4_BLOCK};
use crate::{Error, Format};
use serde_json::json;

/// Whether ModelOpt wrote this config. Some of its versions write no `quant_method`.
pub fn is_method(root: &Node) -> bool {
    let method = root.at("quant_method");
    method.text().starts_with("modelopt") || (!method.is_set() && settings(root).at("quant_algo").is_set())
}

/// Finds the settings. `config.json` has them at the root, or one level down as `hf_quant_config.json` does.
pub fn settings<'a>(root: &Node<'a>) -> Node<'a> {
    Some(root.at("quantization")).filter(Node::is_set).unwrap_or_else(|| root.clone())
}

/// Adds the per-module rules, and returns the default format.
pub fn read(settings: &Node, rules: &mut Rules) -> Result<Format, Error> {
    let only_the_cache = ["kv_cache_quant_algo", "kv_cache_scheme"].iter().any(|name| settings.at(name).is_set());
    match settings.at("quant_algo").text().as_str() {
        "" if only_the_cache => Ok(Format::Plain),
        "mixed_precision" => {
            for (module, own) in settings.at("quantized_layers").entries()? {
                let format = algorithm(&own, rules)?;
                rules.add(module, &own, format)?;
            }
            Ok(Format::Plain)
        }
        _ => algorithm(settings, rules),
    }
}

/// The format of an algorithm. Those that first scale each input channel, such as `NVFP4_AWQ`, are refused.
fn algorithm(settings: &Node, rules: &mut Rules) -> Result<Format, Error> {
    let name = settings.at("quant_algo").text();
    let (format, group) = match name.as_str() {
        "fp8" | "fp8_per_channel_per_token" => return Ok(Format::Fp8Channel),
        "w8a16_fp8" => return Ok(Format::Widened),
        // The first is named "weight only", but vLLM also quantises its activations.
        "fp8_pb_wo" | "fp8_block_scales" => (Format::Fp8Block, FP8_BLOCK),
        "nvfp4" | "w4a16_nvfp4" => (Format::Nvfp4, NVFP4_BLOCK),
        "mxfp4" | "w4a16_mxfp4" | "w4a8_mxfp4_fp8" => (Format::Mxfp4, MX_BLOCK),
        "mxfp8" => (Format::Mxfp8, MX_BLOCK),
        _ => return Err(settings.at("quant_algo").unsupported()),
    };
    rules.has_wider_inputs |= name.starts_with("mx");
    settings.at("group_size").only(&[json!(group)]).map(|()| format)
}
