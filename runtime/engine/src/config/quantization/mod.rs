//! Reads each matrix's format from a model's quantisation config.
//!
//! Commands that read no weights rely on this alone. With a checkpoint, the tensors determine the weights' format, and the
//! config decides only how activations are quantised and how integers are packed. A method whose tensors the loader
//! would misread is refused.

mod compressed;
mod integer;
mod modelopt;
mod node;
mod quark;
mod rules;

use super::Fields;
use crate::{Error, Format, ModelFiles};
use node::Node;
pub use rules::{Packing, Rules};
use serde_json::json;

/// Early versions of compressed-tensors wrote the second.
pub const ROOTS: [&str; 2] = ["quantization_config", "compression_config"];
/// ModelOpt's own file, which its early versions wrote in place of that field.
const MODELOPT_FILE: &str = "hf_quant_config.json";

/// Each quantisation tool's name for the list of modules that stay unquantised.
const EXCLUSIONS: [&str; 5] = ["modules_to_not_convert", "ignored_layers", "exclude", "exclude_modules", "ignore"];

pub fn rules(files: &ModelFiles, fields: &Fields) -> Result<Rules, Error> {
    let root = Node::of(fields, fields.spelling(&ROOTS));
    if !root.is_set() || (modelopt::is_method(&root) && !modelopt::settings(&root).at("quant_algo").is_set()) {
        // The hub is asked only about a model that may need the file.
        files.require(&["config.json"], &[MODELOPT_FILE])?;
        if let Some(path) = files.present(MODELOPT_FILE) {
            return read(&Node::of(&Fields::read(&path)?, "quantization"), "modelopt");
        }
    }
    match &root {
        root if modelopt::is_method(root) => read(&modelopt::settings(root), "modelopt"),
        root if root.is_set() => read(root, &root.at("quant_method").text()),
        _ => Ok(Rules::default()),
    }
}

/// MiniMax and MiMo each have a key for routed experts whose format differs from that of the other layers.
fn read_experts(root: &Node, rules: &mut Rules) -> Result<(), Error> {
    for own in ["moe_quant_algo", "store_dtype"].map(|name| root.at(name)).iter().filter(|own| own.is_set()) {
        match own.text().as_str() {
            "nvfp4" => rules.add("experts", own, Format::Nvfp4)?,
            "mxfp4" => rules.add("experts", own, Format::Mxfp4)?,
            "fp8" | "mxfp8" => {}
            _ => return Err(own.unsupported()),
        }
    }
    Ok(())
}

fn read(root: &Node, method: &str) -> Result<Rules, Error> {
    let mut rules = Rules::default();
    for list in EXCLUSIONS.map(|name| root.at(name)) {
        list.items().iter().try_for_each(|pattern| rules.add(pattern.string()?, pattern, Format::Plain))?;
    }
    // These tools quantise the output head like any other linear layer, unless it is in their exclusion list.
    rules.reaches_head = ["modelopt", "compressed-tensors", "quark"].contains(&method)
        && EXCLUSIONS.iter().any(|name| root.at(name).is_set());
    // A transform rotates weights and activations, which is not supported.
    root.at("transform_config").only(&[json!({})])?;
    rules.usual = Some(match method {
        "fp8" | "mxfp8" => {
            root.at("fmt").only(&[json!("e4m3"), json!("float8_e4m3fn")])?;
            read_experts(root, &mut rules)?;
            match root.at("weight_block_size") {
                block if block.is_set() => rules.fp8(block.block()?, method == "mxfp8" || block.is(&json!([1, 32]))),
                _ if method == "mxfp8" => Format::Mxfp8,
                _ => Format::Fp8Channel,
            }
        }
        "fbgemm_fp8" => Format::Fp8Channel,
        "awq" => integer::awq(root, &mut rules)?,
        "gptq" => integer::gptq(root, &mut rules)?,
        "mxfp4" => Format::Mxfp4,
        "modelopt" => modelopt::read(root, &mut rules)?,
        "compressed-tensors" => compressed::read(root, &mut rules)?,
        "quark" => quark::read(root, &mut rules)?,
        _ => return Err(root.at("quant_method").unsupported()),
    });
    Ok(rules)
}
