//! The config of compressed-tensors: groups, each of which has a scheme and the modules that it targets.

use super::node::Node;
use super::rules::Rules;
use crate::format::{MX_BLOCK, NVFP4_BLOCK, ScaleRule};
use crate::{Error, Format};
use serde_json::json;

/// Adds a rule for each target, and returns the default format.
pub fn read(root: &Node, rules: &mut Rules) -> Result<Format, Error> {
    root.at("sparsity_config").at("format").only(&[json!("dense")])?;
    root.at("moe_sparsity_config").only(&[json!({})])?;
    let (storage, groups) = (root.at("format"), root.at("config_groups").entries()?);
    let stored = match storage.text().as_str() {
        "float-quantized" | "int-quantized" | "naive-quantized" | "pack-quantized" | "mixed-precision" => {
            Format::Widened
        }
        "mxfp4-pack-quantized" => Format::Mxfp4,
        "mxfp8-quantized" => Format::Mxfp8,
        "nvfp4-pack-quantized" => Format::Nvfp4,
        _ => return Err(storage.unsupported()),
    };
    let (mut usual, mut targets) = (if groups.is_empty() { stored } else { Format::Plain }, Vec::new());
    // A group with no weights quantises only attention's inputs.
    for (_, group) in groups.iter().filter(|(_, group)| group.at("weights").is_set()) {
        let own = Some(group.at("format")).filter(Node::is_set).unwrap_or_else(|| storage.clone());
        let format = scheme(group, own.text() == "pack-quantized", rules)?;
        for target in group.at("targets").items() {
            match target.string()? {
                "Linear" => usual = format,
                pattern => targets.push((pattern, target, format)),
            }
        }
    }
    // As in compressed-tensors, an exact name takes priority over a regular expression, and that over a class.
    targets.sort_by_key(|&(pattern, ..)| (pattern.starts_with("re:"), pattern));
    targets.iter().try_for_each(|(pattern, target, format)| rules.add(pattern, target, *format))?;
    Ok(usual)
}

fn scheme(group: &Node, is_packed: bool, rules: &mut Rules) -> Result<Format, Error> {
    let (weights, inputs) = (group.at("weights"), group.at("input_activations"));
    let format = match weights.at("type").text().as_str() {
        "float" => floats(&weights, rules)?,
        "int" => integers(&weights, is_packed)?,
        _ => return Err(weights.at("type").unsupported()),
    };
    let is_dynamic = inputs.at("dynamic").is_true();
    let is_mxfp4 = inputs.at("type").text() == "float"
        && inputs.at("num_bits").is(&json!(4))
        && inputs.at("group_size").is(&json!(MX_BLOCK));
    Ok(match format {
        // These kernels would quantise activations that the checkpoint leaves unquantised.
        Format::Fp8Block | Format::Fp8Channel | Format::Int8 if !inputs.is_set() => Format::Widened,
        Format::Fp8Block | Format::Fp8Channel | Format::Int8 | Format::Widened => format,
        // compressed-tensors has no other rounding rule for the scale.
        Format::Mxfp4 if is_dynamic && is_mxfp4 => Format::Mxfp4Inputs(ScaleRule::Even),
        _ => {
            rules.has_wider_inputs |= is_dynamic;
            format
        }
    })
}

/// Four bits must be packed, and eight must not be.
fn integers(weights: &Node, is_packed: bool) -> Result<Format, Error> {
    weights.at("actorder").only(&[json!(false), json!("weight"), json!("static")])?;
    let (bits, strategy) = (weights.at("num_bits"), weights.at("strategy"));
    let has_zeros = weights.at("symmetric").is(&json!(false));
    match (bits.size()?, is_packed, strategy.text().as_str()) {
        (4, true, "group") => Ok(Format::Int4 { group: weights.at("group_size").size()?, has_zeros }),
        (4, true, "channel") => Ok(Format::Int4 { group: 0, has_zeros }),
        (8, false, "tensor" | "channel" | "") => weights.at("symmetric").only(&[json!(true)]).map(|()| Format::Int8),
        (4, true, _) | (8, false, _) => Err(strategy.unsupported()),
        _ => Err(bits.expected("4 in the format pack-quantized, or 8 in int-quantized")),
    }
}

fn floats(weights: &Node, rules: &mut Rules) -> Result<Format, Error> {
    weights.at("symmetric").only(&[json!(true)])?;
    let (bits, group, block) = (weights.at("num_bits"), weights.at("group_size"), weights.at("block_structure"));
    match (bits.size()?, weights.at("strategy").text().as_str()) {
        (4, _) => match group.size()? {
            MX_BLOCK => Ok(Format::Mxfp4),
            NVFP4_BLOCK => Ok(Format::Nvfp4),
            _ => Err(group.unsupported()),
        },
        (8, "block") => Ok(rules.fp8(block.block()?, false)),
        (8, "group") => {
            let has_e8m0_scales = ["", "torch.uint8"].contains(&weights.at("scale_dtype").text().as_str());
            Ok(rules.fp8([1, group.size()?], has_e8m0_scales))
        }
        (8, "tensor" | "channel" | "") => Ok(Format::Fp8Channel),
        (8, _) => Err(weights.at("strategy").unsupported()),
        _ => Err(bits.unsupported()),
    }
}
