//! A draft network's `config.json`: DSpark or DFlash as DeepSpec saves them, DFlash as its authors do, or the DSpark
//! draft of MiniMax-M3.1. The first three are a few dense Qwen3 layers, whatever the family of the model that they
//! draft for.

use super::base::{MOST_LAYERS, windowed};
use super::{Layer, is_shared, minimax_m3, qwen};
use crate::batch::Block;
use crate::config::Fields;
use crate::files::bad_file;
use crate::mixers::{Attention, Experts, Mixer};
use crate::{Config, Drafting, Error, ModelFiles};
use serde_json::{Value, json};

type Describe = fn(&Fields) -> Result<Config, Error>;

/// Each architecture, whether the anchor's row proposes a token, and its layers.
const ARCHITECTURES: [(&str, bool, Describe); 3] = [
    ("Qwen3DSparkModel", true, of_qwen),
    ("DFlashDraftModel", false, of_qwen),
    ("DSparkMiniMaxDraftModel", true, of_minimax),
];

/// What other trainers put before the names of a draft's fields.
const HOMES: [&str; 4] = ["dspark_", "", "dflash_config.", "dspark_config."];

#[derive(Clone, Debug)]
pub(crate) struct Network {
    pub config: Config,
    /// Whether it has embeddings and an output head of its own. Otherwise it uses the model's.
    pub has_embedding: bool,
    pub has_head: bool,
    /// The layer counts after which the draft reads the model's residual stream.
    pub taps: Vec<usize>,
    pub block: Block,
    pub mask: u32,
    /// The rank of the Markov head, or 0 if there is none.
    pub rank: usize,
    /// If there is a confidence head, how many of the Markov head's channels it reads.
    pub confidence: Option<usize>,
}

fn key(fields: &Fields, name: &str) -> String {
    let names = HOMES.map(|home| format!("{home}{name}"));
    names.into_iter().find(|name| fields.get(name).is_some()).unwrap_or_else(|| name.into())
}

fn of_qwen(fields: &Fields) -> Result<Config, Error> {
    let mut config = qwen::qwen3(fields)?;
    config.names.roots = &[""];
    fields.only("layer_types", &[json!(vec!["full_attention"; config.layers.len()])])?;
    fields.only("use_sliding_window", &[json!(false)]).map(|()| config)
}

/// Its config is a copy of the model's, with the draft's own fields added.
fn of_minimax(fields: &Fields) -> Result<Config, Error> {
    fields
        .fixed([(&key(fields, "use_dense_ffn"), json!(true)), (&key(fields, "hybrid_context_fusion"), json!(false))])?;
    let mut base = minimax_m3::base(fields)?;
    let names = &mut base.config.names;
    names.roots = &["language_model.model.dspark.", "model.dspark.", "dspark."];
    (names.layer_suffix, names.norms) = ("decoder_layer.", &["final_norm", "norm"]);
    names.spare = ["language_model.model.embed_tokens.", "language_model.lm_head."].map(|it| (it.into(), None)).into();

    let depth =
        fields.count(fields.spelling(&["dflash_config.num_hidden_layers", "num_hidden_layers"]), None, MOST_LAYERS)?;
    let own =
        fields.pattern("dflash_config.layer_types", depth, [json!("full_attention"), json!("sliding_attention")])?;
    let kinds = own.map_or_else(|| windowed(fields, depth, |_| false), Ok)?;
    let window = kinds.contains(&true).then(|| fields.size(&key(fields, "sliding_window"), None)).transpose()?;
    let dense = Experts {
        modules: &["mlp", "block_sparse_moe"],
        ..minimax_m3::mlp(fields, &key(fields, "ffn_hidden_size"), 12_288)?
    };
    Ok(base.stack(depth, |index, attention| {
        Layer::usual(
            Mixer::Attention(Attention { window: window.filter(|_| kinds[index]), ..attention }),
            dense.clone(),
        )
    }))
}

impl Network {
    pub fn load(files: &ModelFiles, model: &Config, drafting: &Drafting) -> Result<Network, Error> {
        let path = files.require(&["config.json"], &[])?;
        let outer = Fields::read(&path)?;
        let known = ARCHITECTURES.iter().find(|(name, ..)| outer.get("architectures") == Some(&json!([name])));
        let names = ARCHITECTURES.map(|(name, ..)| name).join(" or ");
        let (_, from_anchor, describe) =
            known.ok_or_else(|| outer.expected("architectures", &format!("a draft: {names}")))?;
        let is_own =
            |name: &str| name.starts_with("dspark_") || name.contains("confidence_head") || name == "dflash_config";
        let fields = outer.text(|name, value| is_own(name) || is_shared(name, value));
        let (config, key) = (describe(&fields)?.finish(files, &fields)?, |name| key(&fields, name));

        fields.only(&key("causal"), &[json!(false)])?;
        let (layers, depth) = (key("num_target_layers"), model.layers.len());
        for (name, own, models) in [
            ("hidden_size", config.hidden, model.hidden),
            ("vocab_size", config.vocabulary, model.vocabulary),
            (&layers, fields.size(&layers, Some(depth))?, depth),
        ] {
            if own != models {
                return Err(fields.expected(name, &format!("{models}: this is the draft of another model")));
            }
        }

        let (name, last) = (key("target_layer_ids"), depth - 1);
        let tap = |id: &Value| usize::try_from(id.as_i64()?.checked_add(1)?).ok().filter(|&tap| tap <= depth);
        let taps = fields.get(&name).and_then(Value::as_array).and_then(|ids| ids.iter().map(tap).collect());
        let taps = taps.filter(|taps: &Vec<usize>| !taps.is_empty() && taps.is_sorted_by(|a, b| a < b));
        let taps = taps.ok_or_else(|| fields.expected(&name, &format!("a rising list of layers from -1 to {last}")))?;

        let names = [key("mask_token_id"), key("noise_token_id")];
        let name = fields.spelling(&names.each_ref().map(String::as_str));
        let mask = fields.get(name).and_then(Value::as_u64).filter(|&id| id < model.vocabulary as u64);
        let mask = mask.ok_or_else(|| fields.expected(name, "a token id"))? as u32;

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
        Ok(Network { config, has_embedding: false, has_head: false, taps, block, mask, rank, confidence })
    }
}
