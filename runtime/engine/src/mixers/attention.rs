//! Grouped-query attention over a paged cache: full, in a sliding window, or on the blocks that an indexer picks.

use super::heads::{Fused, Heads, Own};
use super::{Indexer, Modules, divides, rows_of};
use crate::checkpoint::{Fill, Numbers};
use crate::config::Rotary;
use crate::graph::{BRANCH, Branch, Builder, Cache, NORMED, Node, Output, Place, Shard, kinds};
use crate::{Error, KvFormat};
use std::ops::Range;
use tilewright_ir::Elem;

const QUERIES: Place = Place::Work("q");
const ATTENDED: Place = Place::Work("attended");

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Attention {
    pub module: &'static str,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub value_dim: usize,
    pub layout: Layout,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub rotary: Rotary,
    /// What the QK norm reduces over: the `norm_over` setting of the op `rope`.
    pub norm_over: Option<&'static str>,
    /// Whether each head of values is normalised too, with no weight.
    pub norms_values: bool,
    /// How many keys a query sees, its own included.
    pub window: Option<usize>,
    pub sinks: bool,
    /// The multipliers of the attention scores and of the values.
    pub scale: f64,
    pub value_scale: f64,
    /// Whether each head of `q_proj` is followed by a gate, whose sigmoid multiplies that head's result.
    pub is_gated: bool,
    /// An earlier layer whose keys and values it attends to, having none of its own.
    pub borrows: Option<usize>,
    pub indexer: Option<Indexer>,
    /// Whether the model was trained with Q8KV4's roundings over an NVFP4 cache.
    pub is_q8kv4: bool,
}

/// How a checkpoint has the projections of queries, keys and values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Layout {
    Split,
    /// There is no `v_proj`, and `k_proj` gives the values too.
    KeysAsValues,
    /// `qkv_proj` is this many chunks, each with its queries, its keys and its values.
    Chunked(usize),
}

/// What the projection of a layer's input gives, besides the queries.
struct Projected {
    cache: Cache,
    gate: Option<Place>,
    index: Option<Place>,
}

pub(super) fn check_rotary(rotary: &Rotary, head_dim: usize) -> Result<(), String> {
    match rotary.channels {
        rotating if rotating == 0 || rotating > head_dim || !rotating.is_multiple_of(2) => Err(format!(
            "{rotating} channels of head_dim ({head_dim}) would rotate; expected a positive, even number of them"
        )),
        _ => Ok(()),
    }
}

impl Attention {
    pub(super) fn check(&self) -> Result<(), String> {
        divides(("num_key_value_heads", self.kv_heads), ("num_attention_heads", self.heads))?;
        if let Layout::Chunked(count) = self.layout {
            divides(("num_key_value_heads", count), ("swa_num_key_value_heads", self.kv_heads))?;
        }
        check_rotary(&self.rotary, self.head_dim)?;
        self.indexer.iter().try_for_each(|indexer| indexer.check(self))
    }

    fn own(&self, shard: Shard) -> Result<Own, Error> {
        Ok([
            shard.share("num_attention_heads", self.heads)?,
            shard.share_or_copy("num_key_value_heads", self.kv_heads)?,
        ])
    }

    pub(super) fn emit(&self, builder: &mut Builder, modules: &Modules) -> Result<Branch, Error> {
        let ([heads, kv_heads], module) = (self.own(builder.shard)?, modules.of(self.module));
        let Projected { cache, gate, index } = self.project(builder, modules, true)?;
        let names = ["sinks", "attention_sink_bias"].map(|name| format!("{module}.{name}"));
        let sinks =
            self.sinks.then(|| builder.source.numbers(&names, &[self.heads], Fill::Constant(0.0))).transpose()?;

        let is_q8kv4 = self.is_q8kv4 && builder.stage.kv_format == KvFormat::Nvfp4;
        let node = builder.node().set("kv_heads", kv_heads.len()).set("group", heads.len() / kv_heads.len());
        let node = node.set("head_dim", self.head_dim).set("value_dim", self.value_dim).set("scale", self.scale);
        let node = node.set("q8kv4", is_q8kv4).with("q", QUERIES).with("out", ATTENDED);
        if let Some((indexer, projected)) = self.indexer.as_ref().zip(index) {
            let blocks = indexer.choose(builder, &module, self, projected)?;
            let node = node.set("top_k", indexer.top_k).set("block", indexer.block).with("blocks", blocks);
            builder.read_cache("attention", &kinds::SPARSE, node.seeing(Some(indexer.top_k * indexer.block)), &cache);
        } else {
            let node =
                node.set("window", self.window.unwrap_or(0)).maybe("sinks", sinks.map(|all| all.slice(heads.clone())));
            builder.read_cache("attention", &kinds::ATTENTION, node.seeing(self.window), &cache);
        }

        let mut attended = ATTENDED;
        if gate.is_some() {
            let node = builder.grouped(attended, [heads.len(), self.value_dim], None).set("activation", "sigmoid");
            attended = builder.gated_norm("gated", node.set("side", Elem::F32).maybe("gate", gate));
        }
        let sides = [builder.stage.hidden, self.heads * self.value_dim];
        let out = builder.source.linear(&format!("{module}.o_proj"), sides, self.out_bias)?;
        let branch = builder.project_out(attended, out, rows_of(&heads, self.value_dim, 0), BRANCH)?;
        // Everything after the values is linear, so their scale can be applied here instead.
        Ok(Branch { scale: self.value_scale, ..branch.into() })
    }

    /// Emits only the keys and values of `NORMED`, and writes them to the cache.
    pub fn remember(&self, builder: &mut Builder, modules: &Modules) -> Result<(), Error> {
        self.project(builder, modules, false).map(drop)
    }

    /// Emits the projection, and then RoPE with the write to the cache. The projection is f32, so that queries and keys
    /// are rounded once.
    fn project(&self, builder: &mut Builder, modules: &Modules, has_queries: bool) -> Result<Projected, Error> {
        let module = modules.of(self.module);
        let (name, rope) = if has_queries { ("qkv", "rope") } else { ("kv", "kv_rope") };
        let computed = |shard| {
            let [heads, kv_heads] = self.own(shard)?;
            Ok([if has_queries { heads } else { 0..0 }, if self.borrows.is_none() { kv_heads } else { 0..0 }])
        };
        let ranks = builder.shard.all().map(computed).collect::<Result<Vec<Own>, Error>>()?;
        let own @ [heads, kv_heads] = &ranks[builder.shard.rank];
        // The mean of the ranks' means is the global mean, also when KV heads are replicated.
        let sums_squares = self.norm_over == Some("token") && builder.has_collectives;

        let stored = Heads::find(builder, &module, self)?;
        let Fused { parts, starts } = stored.fuse(builder, &ranks, !sums_squares);
        let width: usize = parts.iter().map(|part| part.matrix.rows + part.matrix.padding).sum();
        let mut outputs = vec![Output::new(name, parts)];
        outputs.extend(self.is_gated.then(|| Output::new("gate", stored.gates(heads.clone()))));
        outputs.extend(self.indexer.as_ref().map(|indexer| indexer.output(builder, &module, self)).transpose()?);
        let mut places = builder.project(&NORMED, Elem::F32, &outputs).into_iter();
        let qkv = places.next().expect("each output has a place");

        let mut node = if self.norm_over.is_some() { builder.norming() } else { builder.node() };
        node = node.set("heads", heads.len()).set("kv_heads", kv_heads.len()).set("norm_values", self.norms_values);
        node = node.set("head_dim", self.head_dim).set("value_dim", self.value_dim).set("projected", Elem::F32);
        node =
            node.set("spare", width - heads.len() * self.head_dim - kv_heads.len() * (self.head_dim + self.value_dim));
        let listed =
            |starts: Vec<usize>| Numbers::computed(starts.len(), move || starts.iter().map(|&it| it as f32).collect());
        node = node.maybe("starts", starts.map(listed));
        if let Some(over) = self.norm_over {
            node = node.set("norm_over", over).maybe("gain", Some(self.gains(builder, &module, own)?));
        }
        if sums_squares {
            let sums = Node::default().set("n", width).set("scale", 1.0 / builder.shard.ranks as f64);
            let sums = sums.set("queries", heads.len() * self.head_dim).set("keys", kv_heads.len() * self.head_dim);
            let squares = builder.emit_summed(
                "squares",
                &kinds::MEAN_SQUARES,
                sums.with("qkv", qkv.clone()),
                Place::Work("squares"),
            );
            node = node.maybe("squares", Some(squares));
        }

        let owner = self.borrows.unwrap_or(modules.layer);
        let (cache_name, owner) = (format!("{}{owner}", builder.stage.prefix), modules.of_layer(owner, self.module));
        let cache = builder.cache(cache_name, 2, self.window, Some(&owner))?;
        builder.write_cache(rope, &kinds::ROPE, node.with("qkv", qkv).with("q", QUERIES), &cache, &self.rotary);
        Ok(Projected { cache, gate: self.is_gated.then(|| places.next()).flatten(), index: places.next() })
    }

    /// The op takes a row of gains for each head, whether the norm is per head or across heads.
    fn gains(&self, builder: &mut Builder, module: &str, own: &Own) -> Result<Numbers, Error> {
        let sides = [("q_norm", self.heads), ("k_norm", self.kv_heads)].into_iter().zip(own);
        let gain = |((name, count), own): ((&str, usize), &Range<usize>)| {
            Ok(if self.norm_over == Some("head") {
                builder.gain(&format!("{module}.{name}"), self.head_dim)?.repeat(own.len())
            } else {
                builder.gain(&format!("{module}.{name}"), count * self.head_dim)?.slice(rows_of(own, self.head_dim, 0))
            })
        };
        sides.filter(|(_, own)| !own.is_empty()).map(gain).collect::<Result<_, _>>().map(Numbers::concat)
    }
}
