//! A draft network's `config.json`: DSpark or DFlash as DeepSpec saves them, or DFlash as its authors do.
//!
//! Either is a few dense Qwen3 layers, whatever the family of the model that it drafts for.

use super::fields::Fields;
use super::{families, quantization};
use crate::batch::Block;
use crate::files::bad_file;
use crate::{Config, Drafting, Error, Format, ModelFiles};
use serde_json::{Value, json};

/// Each architecture, and whether the anchor's row proposes a token.
const ARCHITECTURES: [(&str, bool); 2] = [("Qwen3DSparkModel", true), ("DFlashDraftModel", false)];

/// Other trainers keep their fields in one of these objects.
const HOMES: [&str; 3] = ["", "dflash_config.", "dspark_config."];

#[derive(Clone, Debug)]
pub(crate) struct Network {
    /// If its `head` is `None`, the draft uses the model's output head.
    pub config: Config,
    pub has_embedding: bool,
    /// The layer counts after which the draft reads the model's residual stream, and the format of the matrix that
    /// combines those hidden states.
    pub taps: Vec<usize>,
    pub fusion: Format,
    pub block: Block,
    pub mask: u32,
    /// The rank of the Markov head, or 0 if there is none.
    pub rank: usize,
    /// If there is a confidence head, how many of the Markov head's channels it reads.
    pub confidence: Option<usize>,
}

impl Network {
    pub fn load(files: &ModelFiles, model: &Config, drafting: &Drafting) -> Result<Network, Error> {
        let path = files.require(&["config.json"], &[])?;
        let fields = Fields::read(&path)?;
        let key = |name: &str| {
            let names = HOMES.map(|home| format!("{home}{name}"));
            fields.spelling(&names.each_ref().map(String::as_str)).to_owned()
        };
        let known = ARCHITECTURES.iter().find(|(name, _)| fields.get("architectures") == Some(&json!([name])));
        let names = ARCHITECTURES.map(|(name, _)| name).join(" or ");
        let (_, from_anchor) = known.ok_or_else(|| fields.expected("architectures", &format!("a draft: {names}")))?;

        let mut config = Config { head: None, elem: model.elem, ..families::qwen3(&fields)? };
        quantization::apply(files, &fields, &mut config)?;
        config.check(&path)?;
        fields.only("layer_types", &[json!(vec!["full_attention"; config.layers.len()])])?;
        fields.only("use_sliding_window", &[json!(false)])?;
        fields.only(&key("causal"), &[json!(false)])?;
        for (name, own, models) in [
            ("hidden_size", config.hidden, model.hidden),
            ("vocab_size", config.vocabulary, model.vocabulary),
            ("num_target_layers", fields.size("num_target_layers", Some(model.layers.len()))?, model.layers.len()),
        ] {
            if own != models {
                return Err(fields.expected(name, &format!("{models}: this is the draft of another model")));
            }
        }

        let (name, last) = (key("target_layer_ids"), model.layers.len() - 1);
        let tap = |id: &Value| usize::try_from(id.as_i64()?.checked_add(1)?).ok().filter(|&tap| tap <= last + 1);
        let taps = fields.get(&name).and_then(Value::as_array).and_then(|ids| ids.iter().map(tap).collect());
        let taps = taps.filter(|taps: &Vec<usize>| !taps.is_empty() && taps.is_sorted_by(|a, b| a < b));
        let taps = taps.ok_or_else(|| fields.expected(&name, &format!("a rising list of layers from -1 to {last}")))?;

        let name = key("mask_token_id");
        let mask = fields.get(&name).and_then(Value::as_u64).filter(|&id| id < model.vocabulary as u64);
        let mask = mask.ok_or_else(|| fields.expected(&name, "a token id"))? as u32;

        let queries = fields.count(&key("block_size"), None, Drafting::MOST_ROWS as u64)?;
        let offset = usize::from(!fields.flag(&key("sample_from_anchor"), *from_anchor)?);
        let block = Block { queries: drafting.queries.unwrap_or(queries), offset: drafting.offset.unwrap_or(offset) };
        if block.offset >= block.queries {
            let Block { queries, offset } = block;
            return Err(bad_file(&path, format!("a block of {queries} queries has no row at an offset of {offset}")));
        }

        let rank = fields.optional_size(&key("markov_rank"))?.unwrap_or(0);
        if rank > 0 {
            fields.only(&key("markov_head_type"), &["vanilla", "Vanilla", "VANILLA"].map(Value::from))?;
        }
        let channels = if fields.flag(&key("confidence_head_with_markov"), false)? { rank } else { 0 };
        let confidence = fields.flag(&key("enable_confidence_head"), false)?.then_some(channels);
        Ok(Network { config, has_embedding: false, taps, fusion: Format::Plain, block, mask, rank, confidence })
    }
}
