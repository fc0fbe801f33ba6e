//! What `quantization_config` says of each matrix's format.
//!
//! Where there is a checkpoint its tensors have the last word. This serves the commands that have only the config,
//! and refuses the methods whose tensors the loader would misread.

use super::fields::Fields;
use super::{Config, Layer};
use crate::{Error, Format};
use regex::Regex;
use serde_json::{Value, json};

const ROOT: &str = "quantization_config";

/// Each maker's name for the list of modules that stay unquantised.
const EXCLUSIONS: [&str; 5] = ["modules_to_not_convert", "ignored_layers", "exclude", "exclude_modules", "ignore"];

pub fn apply(fields: &Fields, config: &mut Config) -> Result<(), Error> {
    if fields.get(ROOT).is_none() {
        return Ok(());
    }
    let key = |name: &str| format!("{ROOT}.{name}");
    let text = |name: &str| fields.get(&key(name)).and_then(Value::as_str).map(str::to_lowercase).unwrap_or_default();
    let refuse = |name: &str| fields.unsupported(&key(name));
    // The first rule that matches a module gives its format.
    let mut rules = Vec::new();
    let mut add = |name: &str, pattern: Option<&str>, format| {
        let matcher = pattern.and_then(matcher).ok_or_else(|| fields.expected(&key(name), "patterns of modules"))?;
        rules.push((matcher, format));
        Ok::<_, Error>(())
    };
    for name in EXCLUSIONS {
        let patterns = fields.get(&key(name)).and_then(Value::as_array).into_iter().flatten();
        patterns.into_iter().try_for_each(|pattern| add(name, pattern.as_str(), Format::Plain))?;
    }
    let usual = match text("quant_method").as_str() {
        "fp8" | "mxfp8" => match fields.get(&key("weight_block_size")) {
            Some(block) if *block == json!([128, 128]) => Format::Fp8Block,
            Some(block) if *block == json!([1, 32]) => Format::Mxfp8,
            None if text("quant_method") == "mxfp8" => Format::Mxfp8,
            _ => return Err(fields.expected(&key("weight_block_size"), "[128, 128] or [1, 32]")),
        },
        "mxfp4" => Format::Mxfp4,
        "modelopt" | "modelopt_fp4" => text("quant_algo").parse().map_err(|_| refuse("quant_algo"))?,
        "compressed-tensors" => match text("format").split_once('-') {
            Some((name, "pack-quantized" | "quantized")) => name.parse().map_err(|_| refuse("format"))?,
            _ => return Err(refuse("format")),
        },
        "quark" => {
            fields.only(&key("algo_config"), &[json!([])])?;
            for (pattern, own) in
                fields.get(&key("layer_quant_config")).and_then(Value::as_object).into_iter().flatten()
            {
                add("layer_quant_config", Some(pattern), quark(own).ok_or_else(|| refuse("layer_quant_config"))?)?;
            }
            config.mx_activations = text("global_quant_config.input_tensors.dtype") == "fp4";
            fields.get(&key("global_quant_config")).and_then(quark).ok_or_else(|| refuse("global_quant_config"))?
        }
        _ => return Err(refuse("quant_method")),
    };
    // It rotates weights and activations.
    fields.only(&key("transform_config"), &[json!({})])?;

    for (index, Layer { attention, experts, shared }) in config.layers.iter_mut().enumerate() {
        let format = |modules: &[&str]| {
            let names: Vec<_> = modules.iter().map(|module| format!("model.layers.{index}.{module}")).collect();
            let rule = rules.iter().find(|(matcher, _)| names.iter().any(|name| matcher.is_match(name)));
            rule.map_or(usual, |&(_, format)| format)
        };
        attention.qkv.format = format(&["self_attn.q_proj"]);
        attention.out.format = format(&["self_attn.o_proj"]);
        experts.projections.format = match experts.router {
            Some(_) => format(&["mlp.experts.0.down_proj", "block_sparse_moe.experts.0.w2"]),
            None => format(&["mlp.down_proj"]),
        };
        shared.iter_mut().for_each(|shared| shared.projections.format = format(&["shared_mlp.output_linear"]));
    }
    Ok(())
}

/// FP8 with a scale for each row or for the whole tensor has no kernel of its own, and is widened.
fn quark(scheme: &Value) -> Option<Format> {
    let weight = &scheme["weight"];
    match (weight["dtype"].as_str()?, weight["qscheme"].as_str()?) {
        ("fp4", "per_group") if weight["group_size"] == 32 => Some(Format::Mxfp4),
        ("fp8_e4m3", "per_group") if weight["group_size"] == 32 => Some(Format::Mxfp8),
        ("fp8_e4m3", "per_block") => Some(Format::Fp8Block),
        ("fp8_e4m3", "per_channel" | "per_tensor") => Some(Format::Plain),
        _ => None,
    }
}

/// A regular expression after `re:`, or else whole parts of a module's name, with `*` for any text.
fn matcher(pattern: &str) -> Option<Regex> {
    let expression = match pattern.strip_prefix("re:") {
        Some(expression) => format!("^(?:{expression})"),
        None => format!(r"(^|\.){}($|\.)", regex::escape(pattern).replace(r"\*", ".*")),
    };
    Regex::new(&expression).ok()
}
