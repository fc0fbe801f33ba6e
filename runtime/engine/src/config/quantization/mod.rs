//! Reads each matrix's format from a model's quantisation config.
//!
//! Commands that read no weights rely on this alone, so it must predict the format that the loader will choose for each
//! matrix. With a checkpoint, the tensors determine the weights' format, and the config decides only how activations
//! are quantised. A method whose tensors the loader would misread is refused.

mod compressed;
mod modelopt;
mod node;
mod quark;
mod rules;

use super::fields::Fields;
use super::{Attention, Config, Experts, Layer};
use crate::format::FP8_BLOCK;
use crate::{Error, Format, ModelFiles};
use node::Node;
use rules::Rules;
use serde_json::{Value, json};

/// Early versions of compressed-tensors wrote the second.
const ROOTS: [&str; 2] = ["quantization_config", "compression_config"];
/// ModelOpt's own file, which its early versions wrote in place of that field.
const MODELOPT_FILE: &str = "hf_quant_config.json";

/// Each quantisation tool's name for the list of modules that stay unquantised.
const EXCLUSIONS: [&str; 5] = ["modules_to_not_convert", "ignored_layers", "exclude", "exclude_modules", "ignore"];

pub fn apply(files: &ModelFiles, fields: &Fields, config: &mut Config) -> Result<(), Error> {
    let (root, family) = (Node::of(fields, fields.spelling(&ROOTS)), fields.get("model_type").and_then(Value::as_str));
    if !root.is_set() || (modelopt::is_method(&root) && !modelopt::settings(&root).at("quant_algo").is_set()) {
        // The hub is asked only about a model that may need the file.
        files.require(&["config.json"], &[MODELOPT_FILE])?;
        if let Some(path) = files.present(MODELOPT_FILE) {
            let own = Fields::read(&path)?;
            let settings = Node::of(&own, "quantization");
            return read(&settings, "modelopt").map(|rules| assign(&rules, family, config));
        }
    }
    if modelopt::is_method(&root) {
        assign(&read(&modelopt::settings(&root), "modelopt")?, family, config);
    } else if root.is_set() {
        assign(&read(&root, &root.at("quant_method").text())?, family, config);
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
            match root.at("weight_block_size") {
                block if block.is_set() => rules.fp8(block.block()?, method == "mxfp8" || block.is(&json!([1, 32]))),
                _ if method == "mxfp8" => Format::Mxfp8,
                _ => Format::Widened,
            }
        }
        "fbgemm_fp8" => Format::Widened,
        "mxfp4" => Format::Mxfp4,
        "modelopt" => modelopt::read(root, &mut rules)?,
        "compressed-tensors" => compressed::read(root, &mut rules)?,
        "quark" => quark::read(root, &mut rules)?,
        _ => return Err(root.at("quant_method").unsupported()),
    });
    Ok(rules)
}

fn assign(rules: &Rules, family: Option<&str>, config: &mut Config) {
    for (index, Layer { attention, experts, shared }) in config.layers.iter_mut().enumerate() {
        let named =
            |names: &[&str]| names.iter().map(|name| format!("model.layers.{index}.{name}")).collect::<Vec<_>>();
        let qkv = rules.common(&named(&["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]), &[]);
        attention.qkv.format = widened_if(cuts_blocks(attention), qkv);
        attention.out.format = rules.common(&named(&["self_attn.o_proj"]), &[]);

        let (module, parts) = expert_modules(family, experts);
        // If no rule names an expert by its index, one expert stands for all.
        let count = if rules.numbers_experts && module.contains('#') { experts.count } else { 1 };
        let each = (0..count).map(|expert| module.replace('#', &expert.to_string()));
        let names =
            each.flat_map(|module| parts.iter().map(move |part| format!("model.layers.{index}.{module}.{part}")));
        let aliases = if experts.router.is_some() { named(&EXPERT_ALIASES) } else { Vec::new() };
        let format = rules.common(&names.collect::<Vec<_>>(), &aliases);
        let joins_within_a_block = parts.len() == 3 && !experts.intermediate.is_multiple_of(FP8_BLOCK);
        experts.projections.format = widened_if(experts.interleaved || joins_within_a_block, format);

        if let Some(shared) = shared {
            let names = named(&["shared_mlp.input_linear", "shared_mlp.output_linear"]);
            shared.projections.format = rules.common(&names, &[]);
        }
    }
    config.head = config.head.map(|_| rules.head());
    config.scale_blocks.clone_from(&rules.blocks);
    config.has_wider_inputs = rules.has_wider_inputs;
}

/// What transformers 5 calls any family's experts while a tool quantises them.
const EXPERT_ALIASES: [&str; 2] = ["mlp.experts", "mlp.experts.down_proj"];

/// The module name of a family's experts, with `#` for the expert's index, and the names of its linear layers.
fn expert_modules(family: Option<&str>, experts: &Experts) -> (&'static str, &'static [&'static str]) {
    const APART: &[&str] = &["gate_proj", "up_proj", "down_proj"];
    match family {
        _ if experts.router.is_none() => ("mlp", APART),
        Some("granitemoe" | "granitemoeshared") => ("block_sparse_moe", &["input_linear", "output_linear"]),
        Some("mixtral" | "minimax_m2") => ("block_sparse_moe.experts.#", &["w1", "w3", "w2"]),
        Some("gpt_oss") => ("mlp.experts.#", &["gate_up_proj", "down_proj"]),
        _ => ("mlp.experts.#", APART),
    }
}

/// Whether the FP8 scale blocks of the query, key and value projections would be misaligned in the fused QKV matrix.
fn cuts_blocks(attention: &Attention) -> bool {
    let [queries, keys, _] = attention.rows();
    [queries, keys].iter().any(|rows| !rows.is_multiple_of(FP8_BLOCK))
        || (attention.window.is_none() && attention.may_be_headwise())
}

fn widened_if(has_no_kernel: bool, format: Format) -> Format {
    if has_no_kernel && format == Format::Fp8Block { Format::Widened } else { format }
}
