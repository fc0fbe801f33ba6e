//! The indexer of block-sparse attention. It has one query head for each KV head, and one key head that all ranks keep.

use super::attention::check_rotary;
use super::{Attention, rows_of};
use crate::checkpoint::Numbers;
use crate::graph::{Builder, Output, Place, kinds};
use crate::{Error, KvFormat};
use tilewright_ir::Elem;

const QUERIES: Place = Place::Work("index_q");
const BLOCKS: Place = Place::Work("blocks");

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Indexer {
    pub heads: usize,
    pub head_dim: usize,
    /// The positions in a block.
    pub block: usize,
    /// How many blocks a token attends to. They include its `local` last ones, and the sequence's `initial` first ones.
    pub top_k: usize,
    pub local: usize,
    pub initial: usize,
}

/// The published checkpoints have the first spelling, and transformers' text model the second.
fn part(builder: &Builder, module: &str, name: &str) -> String {
    builder.source.module(module, &[&format!(".index_{name}"), &format!(".indexer.{name}")])
}

impl Indexer {
    pub(super) fn check(&self, attention: &Attention) -> Result<(), String> {
        let (&Indexer { heads, top_k, local, initial, .. }, kv_heads) = (self, attention.kv_heads);
        if heads != kv_heads {
            return Err(format!("the indexer has {heads} heads; expected one for each of the {kv_heads} KV heads"));
        }
        if local + initial > top_k {
            return Err(format!("{local} local and {initial} initial blocks are more than the {top_k} to choose"));
        }
        check_rotary(&attention.rotary, self.head_dim)
    }

    /// Its part of the layer's projection.
    pub(super) fn output(&self, builder: &mut Builder, module: &str, attention: &Attention) -> Result<Output, Error> {
        let (heads, hidden) =
            (builder.shard.share_or_copy("num_key_value_heads", attention.kv_heads)?, builder.stage.hidden);
        let [queries, keys] = ["q_proj", "k_proj"].map(|name| part(builder, module, name));
        let queries = builder.source.linear(&queries, [self.heads * self.head_dim, hidden], false)?;
        let keys = builder.source.linear(&keys, [self.head_dim, hidden], false)?;
        Ok(Output::new("index_qk", vec![queries.rows(rows_of(&heads, self.head_dim, 0)), keys]))
    }

    /// Emits the choice of each token's blocks, from that `projected` output.
    pub(super) fn choose(
        &self,
        builder: &mut Builder,
        module: &str,
        attention: &Attention,
        projected: Place,
    ) -> Result<Place, Error> {
        let heads = builder.shard.share_or_copy("num_key_value_heads", attention.kv_heads)?.len();
        let gains = ["q_norm", "k_norm"].map(|name| builder.gain(&part(builder, module, name), self.head_dim));
        let gain = Numbers::concat(gains.into_iter().collect::<Result<_, _>>()?);
        let cache = builder.cache(builder.label("index"), 1, None, None)?;
        let node = builder.norming().set("heads", heads).set("head_dim", self.head_dim).set("projected", Elem::F32);
        let node = node.with("qk", projected).with("gain", gain).with("q", QUERIES);
        builder.write_cache("index_rope", &kinds::INDEX_ROPE, node, &cache, &attention.rotary);

        let node = builder.node().set("heads", heads).set("head_dim", self.head_dim).set("block", self.block);
        let node = node.set("top_k", self.top_k).set("local_blocks", self.local).set("init_blocks", self.initial);
        let node = node.set("q8kv4", attention.is_q8kv4 && builder.stage.kv_format == KvFormat::Nvfp4);
        builder.read_cache("index", &kinds::INDEX, node.with("q", QUERIES).with("blocks", BLOCKS), &cache);
        Ok(BLOCKS)
    }
}
