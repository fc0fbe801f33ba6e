//! The library's ops as the engine calls them: which of a step's sizes each takes.

use super::Extent;
use crate::batch::PAGE;

#[derive(Debug)]
pub(crate) struct Kind {
    pub name: &'static str,
    /// `None` for an op over all the rows of its layers.
    pub extent: Option<Extent>,
    /// Its run-time sizes, other than its tokens.
    pub sizes: &'static [(&'static str, Size)],
    /// For an op that reads a page table: the context that its schedule is chosen for at a number of tokens. That does
    /// not depend on the engine's limits, so they change neither the kernels nor the bits of their results.
    pub typical: fn(usize) -> Vec<(&'static str, usize)>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Size {
    /// The slots of the pool that the op's cache is in.
    Slots,
    States,
    Context,
    TableWidth,
    Sequences,
    PrefillSequences,
    MostQueries,
    Answers,
    SlabRows,
}

const SLOTS: (&str, Size) = ("slots", Size::Slots);
const WIDTH: (&str, Size) = ("max_pages", Size::TableWidth);
const PREFILLS: (&str, Size) = ("seqs", Size::PrefillSequences);

const TYPICAL_CONTEXT: usize = 2048;
/// Sparse attention is for long contexts. Its indexer's decode is tuned for about this many positions in all.
const LONG_CONTEXT: usize = 1 << 15;
const INDEXED_POSITIONS: usize = 1 << 19;

fn room(positions: usize) -> (&'static str, usize) {
    ("max_pages", positions.div_ceil(PAGE))
}

const fn plain(name: &'static str) -> Kind {
    Kind { name, extent: None, sizes: &[], typical: |_| Vec::new() }
}

const fn over(name: &'static str, extent: Extent, sizes: &'static [(&'static str, Size)]) -> Kind {
    Kind { extent: Some(extent), sizes, ..plain(name) }
}

const fn rotating(name: &'static str) -> Kind {
    Kind { sizes: &[SLOTS, ("positions", Size::Context)], ..plain(name) }
}

/// A decode op and its prefill op.
const fn paged([decode, prefill]: [&'static str; 2]) -> [Kind; 2] {
    let queries = &[SLOTS, WIDTH, PREFILLS, ("most_queries", Size::MostQueries)];
    [
        Kind { typical: |_| vec![room(TYPICAL_CONTEXT)], ..over(decode, Extent::Decode, &[SLOTS, WIDTH]) },
        Kind { typical: |count| vec![room(count.max(TYPICAL_CONTEXT))], ..over(prefill, Extent::Prefill, queries) },
    ]
}

const fn blockwise(names: [&'static str; 2], typical: fn(usize) -> Vec<(&'static str, usize)>) -> [Kind; 2] {
    let [decode, prefill] = paged(names);
    [Kind { typical, ..decode }, Kind { typical: |count| vec![("context", count.max(LONG_CONTEXT))], ..prefill }]
}

const fn recurrent([decode, prefill]: [&'static str; 2]) -> [Kind; 2] {
    const STATES: (&str, Size) = ("slots", Size::States);
    [over(decode, Extent::Decode, &[STATES]), over(prefill, Extent::Prefill, &[STATES, PREFILLS])]
}

pub(crate) static EMBEDDING: Kind = plain("embedding");
pub(crate) static RMS_NORM: Kind = plain("rms_norm");
pub(crate) static GATED_NORM: Kind = plain("gated_norm");
pub(crate) static GEMM: Kind = plain("gemm");
pub(crate) static HEAD_GEMM: Kind = plain("head_gemm");
pub(crate) static MEAN_SQUARES: Kind = plain("mean_squares");
pub(crate) static ROUTER: Kind = plain("router");
pub(crate) static ROUTE: Kind = plain("route");
pub(crate) static MOE: Kind = plain("moe");

pub(crate) static ROPE: Kind = rotating("rope");
pub(crate) static MLA_ROPE: Kind = rotating("mla_rope");
pub(crate) static INDEX_ROPE: Kind = rotating("index_rope");
pub(crate) static GATHER_PAGES: Kind = over("gather_pages", Extent::Decode, &[WIDTH, ("seqs", Size::Sequences)]);
pub(crate) static ATTENTION: [Kind; 2] = paged(["attention_decode", "attention_prefill"]);
pub(crate) static MLA: [Kind; 2] = paged(["mla_decode", "mla_prefill"]);
pub(crate) static SPARSE: [Kind; 2] =
    blockwise(["sparse_decode", "sparse_prefill"], |_| vec![room(2 * TYPICAL_CONTEXT)]);
pub(crate) static INDEX: [Kind; 2] = blockwise(["index_decode", "index_prefill"], |count| {
    vec![room((INDEXED_POSITIONS / count.next_power_of_two()).clamp(2 * TYPICAL_CONTEXT, 4 * LONG_CONTEXT))]
});

pub(crate) static CAUSAL_CONV: [Kind; 2] = recurrent(["causal_conv_decode", "causal_conv_prefill"]);
pub(crate) static GATED_DELTA: [Kind; 2] = recurrent(["gated_delta_decode", "gated_delta_prefill"]);
pub(crate) static MAMBA2: [Kind; 2] = recurrent(["mamba2_decode", "mamba2_prefill"]);

pub(crate) static GATHER_ROWS: Kind = over("gather_rows", Extent::Picking, &[("picks", Size::Answers)]);
pub(crate) static SOFT_CAP: Kind = over("soft_cap", Extent::Answers, &[]);
pub(crate) static MASK_LOGITS: Kind = over("mask_logits", Extent::Answers, &[]);
pub(crate) static SAMPLE: Kind = over("sample", Extent::Answers, &[]);
pub(crate) static VERIFY: Kind = over("verify", Extent::Answers, &[("drafted", Size::SlabRows)]);
pub(crate) static TAP: Kind = plain("tap");
pub(crate) static MARKOV: Kind = over("markov", Extent::Blocks, &[]);
pub(crate) static CONFIDENCE: Kind = over("confidence", Extent::Blocks, &[]);
