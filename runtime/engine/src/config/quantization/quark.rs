//! AMD Quark's config: a global scheme for all linear layers, and overrides for the modules that match some patterns.

use super::node::Node;
use super::rules::Rules;
use crate::format::{MX_BLOCK, NVFP4_BLOCK, ScaleRule};
use crate::{Error, Format};
use serde_json::json;

/// Algorithms that only change the weights' values, or move a scale from a linear layer into the weights before it. The
/// saved model needs nothing extra at run time.
const FOLDED: [&str; 7] = ["autoround", "autosmoothquant", "awq", "gptaq", "gptq", "qronos", "smooth"];

/// Adds a rule for each pattern, and returns the default format.
pub fn read(root: &Node, rules: &mut Rules) -> Result<Format, Error> {
    root.at("export").at("weight_format").only(&[json!("real_quantized")])?;
    root.at("algo_config").items().iter().try_for_each(check_algorithm)?;
    for (pattern, own) in root.at("layer_quant_config").entries()? {
        let format = scheme(&own, rules)?;
        rules.add(pattern, &own, format)?;
    }
    let schemes = [root.at("layer_type_quant_config").at("Linear"), root.at("global_quant_config")];
    scheme(schemes.iter().find(|it| it.is_set()).ok_or_else(|| schemes[1].unsupported())?, rules)
}

fn check_algorithm(algorithm: &Node) -> Result<(), Error> {
    match algorithm.at("name").text().as_str() {
        // The other rotations are folded into the weights, and these are applied to activations at run time.
        "rotation" => {
            ["online_r1_rotation", "r3", "r4"].iter().try_for_each(|name| algorithm.at(name).only(&[json!(false)]))
        }
        name if FOLDED.contains(&name) => Ok(()),
        _ => Err(algorithm.at("name").unsupported()),
    }
}

fn scheme(scheme: &Node, rules: &mut Rules) -> Result<Format, Error> {
    scheme.at("bias").only(&[])?;
    let (format, inputs) = (weights(&scheme.at("weight"), rules)?, scheme.at("input_tensors").items());
    Ok(match (format, &inputs[..]) {
        // The FP8 kernels would quantise activations that the checkpoint leaves unquantised.
        (Format::Fp8Block | Format::Fp8Channel, []) => Format::Widened,
        (Format::Fp8Block | Format::Fp8Channel | Format::Widened, _) => format,
        (Format::Mxfp4, [input]) if is_mxfp4(input) && !input.at("is_dynamic").is(&json!(false)) => {
            input.at("round_method").only(&[json!("half_even")])?;
            let mode = input.at("scale_calculation_mode");
            Format::Mxfp4Inputs(match mode.text().as_str() {
                "floor" => ScaleRule::Floor,
                "ceil" => ScaleRule::Ceil,
                // It is also Quark's default.
                _ => mode.only(&[json!("even")]).map(|()| ScaleRule::Even)?,
            })
        }
        _ => {
            rules.has_wider_inputs |= inputs.iter().any(|input| input.at("is_dynamic").is_true());
            format
        }
    })
}

fn has_e8m0_scales(tensor: &Node) -> bool {
    ["", "e8m0"].contains(&tensor.at("scale_format").text().as_str())
}

fn is_fp4_in_groups(tensor: &Node, size: usize) -> bool {
    tensor.at("dtype").text() == "fp4"
        && tensor.at("qscheme").text() == "per_group"
        && tensor.at("group_size").is(&json!(size))
}

fn is_mxfp4(tensor: &Node) -> bool {
    is_fp4_in_groups(tensor, MX_BLOCK) && has_e8m0_scales(tensor)
}

/// `stages` is one quantiser, or a list of two.
fn weights(stages: &Node, rules: &mut Rules) -> Result<Format, Error> {
    match &stages.items()[..] {
        [] => Ok(Format::Plain),
        [weight] if is_mxfp4(weight) => Ok(Format::Mxfp4),
        [weight] if weight.at("dtype").text() == "fp8_e4m3" => match weight.at("qscheme").text().as_str() {
            "per_tensor" => Ok(Format::Fp8Channel),
            // Refuse per-column scales, which in a square matrix could be mistaken for per-row ones.
            "per_channel" => weight.at("ch_axis").only(&[json!(0), json!(-2)]).map(|()| Format::Fp8Channel),
            "per_group" => Ok(rules.fp8([1, weight.at("group_size").size()?], has_e8m0_scales(weight))),
            "per_block" if weight.at("block_size").is_set() => {
                let is_e8m0 = ["scale_type", "scale_format"].iter().any(|name| weight.at(name).text().contains("e8m0"));
                Ok(rules.fp8(weight.at("block_size").block()?, is_e8m0))
            }
            "per_block" => Ok(Format::Fp8Block),
            _ => Err(weight.at("qscheme").unsupported()),
        },
        [weight] if weight.at("dtype").text() != "fp4" => Err(weight.at("dtype").unsupported()),
        [weight, scales]
            if is_fp4_in_groups(weight, NVFP4_BLOCK)
                && scales.at("dtype").text() == "fp8_e4m3"
                && scales.at("is_scale_quant").is_true() =>
        {
            Ok(Format::Nvfp4)
        }
        _ => Err(stages.expected("FP8, MXFP4 or NVFP4")),
    }
}
