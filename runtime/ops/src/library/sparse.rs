//! Block-sparse attention over a paged KV cache, and the indexer that chooses its blocks.
//!
//! As in dense attention, lengths are read on the device, and `context` is only a guide. Scratch memory has room for one
//! round of tokens, and the kernels are launched again for each round.

use super::cache::{self, Cache, CacheFormat};
use super::formats::{dynamic, fixed, tensor};
use super::{BYTES, ids, invariance};
use crate::recipe::{Arrangement, Recipe, Request};
use crate::values::Values;
use crate::{Error, HostTensors, Result};
use tilewright_dsl::{ConstParam, ScalarParam, Signature};
use tilewright_ir::{Elem, MAX_DIM};
use tilewright_jit::{Hardware, Hints, PaddedGroups};

const DECODE_CONTEXT: u64 = 4096;

/// The bytes of scores, and of partial results, that a round has by default. Sorting by block needs long rounds, or few
/// of a round's tokens share a block.
const SCORE_BYTES: u64 = 256 << 20;
const PART_BYTES: u64 = 1 << 30;

/// The indexer cuts the blocks into runs until each SM has this many tiles, which evens out sequences' lengths.
const TILES_PER_PROCESSOR: u64 = 8;
const SHORTEST_RUN: u64 = 4;
/// The rows of a tile that the number of runs assumes, because it is decided before BM is chosen.
const TYPICAL_HEIGHT: u64 = 128;

/// Sorting by block must leave at most this share of the traffic, and have this many pairs to pay for its launches.
const MOST_TRAFFIC: f64 = 0.75;
const FEWEST_PAIRS: u64 = 4096;
/// Each round clears and scans every bucket, used or not.
const MOST_BUCKETS: u64 = 1 << 22;

/// The constant that chooses between the two kernels of `sparse_prefill`.
const ORDER: &str = "ORDER";
const SORTING: [&str; 5] = ["sparse_clear", "sparse_count", "sparse_allot", "sparse_place", "sparse_by_block"];

const INDEX_CACHES: &[Cache] = &[cache::KEYS];
const CACHES: &[Cache] = &[cache::KEYS, cache::VALUES];

const BLOCKWISE: Recipe = Recipe {
    keys: &[("head_dim", "D"), ("value_dim", "DV")],
    defaults: &[("PAGE", "16"), ("BLOCK", "128")],
    sparse: &["keys", "values", "key_scales", "value_scales"],
    runs_in_rounds: true,
    pins: invariance::attention,
    ..Recipe::FILE
};

const INDEX: Recipe = Recipe {
    file: "indexer",
    deduce: |request| cache::deduce(request, INDEX_CACHES),
    admit: ids::sequences,
    arrange: arrange_index,
    finish: |values, arranged, _| {
        values.set_default("SPLITS", arranged.size("SPLITS"))?;
        index_sizes(values).into_iter().try_for_each(|(name, size)| values.set(name, size))
    },
    cost: |values| {
        let keys = values.product(&["SEQS", "context", "D"]);
        (2.0 * values.product(&["TOKENS", "HEADS", "D"]) * seen(values), CacheFormat::of(values).bytes() * keys)
    },
    ..BLOCKWISE
};

pub const INDEX_PREFILL: Recipe = Recipe {
    name: "index_prefill",
    kernels: &["index_locate", "index_score", "index_choose"],
    interface: |signature, request| index_interface(signature, request, true),
    complete: |values| complete_prefill(values).and_then(|()| complete_index(values)),
    ..INDEX
};

pub const INDEX_DECODE: Recipe = Recipe {
    name: "index_decode",
    kernels: &["index_score", "index_choose"],
    interface: |signature, request| index_interface(signature, request, false),
    complete: |values| complete_decode(values).and_then(|()| complete_index(values)),
    ..INDEX
};

const SPARSE: Recipe = Recipe {
    file: "sparse",
    alike: &[("DV", "D")],
    deduce: |request| cache::deduce(request, CACHES),
    admit,
    arrange,
    finish: |values, arranged, shared| {
        let height = shared.first().map_or(1, |&rows| u64::from(rows) / values.size("GROUP").max(1));
        let is_sorted = arranged.0.bindings.present.contains("ranks");
        values.set("SPLITS", if is_sorted { values.size("TOP_K") } else { splits(values, arranged.size("SPLITS")) })?;
        sizes(values, is_sorted, height.max(1)).into_iter().try_for_each(|(name, size)| values.set(name, size))
    },
    cost: |values| {
        let keys = seen(values).min(values.product(&["TOP_K", "BLOCK"]));
        let channels = values.product(&["KV_HEADS", "D"]) + values.product(&["KV_HEADS", "DV"]);
        let read = (keys * values.product(&["TOKENS"])).min(values.product(&["SEQS", "context"]));
        (
            2.0 * keys * channels * values.product(&["TOKENS", "GROUP"]),
            CacheFormat::of(values).bytes() * channels * read,
        )
    },
    ..BLOCKWISE
};

pub const PREFILL: Recipe = Recipe {
    name: "sparse_prefill",
    kernels: &[
        "sparse_locate",
        "sparse_by_token",
        "sparse_clear",
        "sparse_count",
        "sparse_allot",
        "sparse_place",
        "sparse_by_block",
        "sparse_merge",
    ],
    shared: &["BM"],
    interface: |signature, request| {
        let choices = ["auto", "token", "block"].map(Into::into).to_vec();
        signature.consts.push(ConstParam { name: ORDER.into(), default: Some("auto".into()), choices });
        interface(signature, request, CACHES, true);
        Ok(())
    },
    complete: |values| complete_prefill(values).and_then(|()| complete_sparse(values)),
    ..SPARSE
};

pub const DECODE: Recipe = Recipe {
    name: "sparse_decode",
    kernels: &["sparse_by_token", "sparse_merge"],
    interface: |signature, request| {
        interface(signature, request, CACHES, false);
        Ok(())
    },
    complete: |values| complete_decode(values).and_then(|()| complete_sparse(values)),
    ..SPARSE
};

/// Keeps the tensors and settings that are the caller's, in a fixed order.
fn interface(signature: &mut Signature, request: &Request, caches: &[Cache], is_prefill: bool) {
    const TENSORS: [&str; 13] = [
        "q",
        "keys",
        "values",
        "key_scales",
        "value_scales",
        "k_scale",
        "v_scale",
        "pages",
        "lengths",
        "query_starts",
        "query_counts",
        "blocks",
        "out",
    ];
    cache::declare(signature, request, caches);
    let names = TENSORS.into_iter().filter(|name| is_prefill || !name.starts_with("query_"));
    signature.tensors = names.filter_map(|name| signature.tensor(name).cloned()).collect();
    signature.dynamic_dims = ["TOKENS", "SLOTS", "SEQS", "MAX_PAGES", "SPLITS", "ROUND"].map(str::to_owned).into();
    signature.scalars.retain(|scalar| scalar.name == "scale");
    let guides = ["context"].into_iter().chain(is_prefill.then_some("most_queries"));
    signature.scalars.extend(guides.map(|name| ScalarParam { name: name.into(), elem: Elem::I32 }));
}

fn index_interface(signature: &mut Signature, request: &Request, is_prefill: bool) -> Result<()> {
    signature.tensors.push(tensor("q", &[dynamic("TOKENS"), fixed("HEADS"), fixed("D")], None));
    interface(signature, request, INDEX_CACHES, is_prefill);
    Ok(())
}

fn complete_prefill(values: &mut Values) -> Result<()> {
    values.0.bindings.present.extend(["query_starts", "query_counts"].map(str::to_owned));
    values.set_default("SEQS", 1)?;
    values.set_default("most_queries", values.size("TOKENS"))?;
    complete(values, queries(values))
}

fn complete_decode(values: &mut Values) -> Result<()> {
    let tokens = values.size("TOKENS");
    values.set_default("SEQS", tokens)?;
    if values.size("SEQS") != tokens {
        let seqs = values.size("SEQS");
        return Err(Error::Input(format!("decode takes one token for each sequence, not {tokens} for {seqs}")));
    }
    values.set("most_queries", 1)?;
    complete(values, if values.has("MAX_PAGES") { capacity(values) } else { DECODE_CONTEXT })
}

fn at_least(values: &Values, least: i64, names: &[&str]) -> Result<()> {
    match names.iter().find_map(|name| Some((name, values.get(name).filter(|&value| value < least)?))) {
        Some((name, value)) => {
            Err(Error::Input(format!("`{}` must be at least {least}, not {value}", name.to_lowercase())))
        }
        None => Ok(()),
    }
}

fn complete(values: &mut Values, context: u64) -> Result<()> {
    at_least(values, 1, &["PAGE", "BLOCK", "TOP_K", "SPLITS", "ROUND", "HEADS", "KV_HEADS", "GROUP"])?;
    at_least(values, 0, &["context", "most_queries"])?;
    values.set_default("context", if values.has("MAX_PAGES") { context.min(capacity(values)) } else { context })?;
    values.set_default("MAX_PAGES", values.size("context").div_ceil(values.size("PAGE")))?;
    values.set_default("SLOTS", values.size("SEQS").saturating_mul(capacity(values)))
}

fn complete_index(values: &mut Values) -> Result<()> {
    cache::check(values, INDEX_CACHES)?;
    at_least(values, 1, &["LOCAL_BLOCKS"])?;
    at_least(values, 0, &["INIT_BLOCKS"])?;
    let (forced, all) =
        (values.size("INIT_BLOCKS") + values.get("LOCAL_BLOCKS").unwrap_or(1) as u64, values.size("TOP_K"));
    if forced > all {
        return Err(Error::Input(format!("`init_blocks` and `local_blocks` come to {forced}, but `top_k` is {all}")));
    }
    Ok(())
}

fn complete_sparse(values: &mut Values) -> Result<()> {
    cache::check(values, CACHES)?;
    if invariance::is_asked(values) {
        values.set_default("SPLITS", 1)?;
        if values.size("SPLITS") != 1 || is_ordered(values, "block") {
            return Err(Error::Input("`batch_invariant=true` needs `splits=1`, and cannot have `order=block`".into()));
        }
    }
    let scale = values.product(&["D"]).max(1.0).sqrt().recip() as f32;
    values.0.args.entry("scale".into()).or_insert(scale.into());
    Ok(())
}

fn is_ordered(values: &Values, order: &str) -> bool {
    values.0.bindings.constants.get(ORDER) == Some(&order.into())
}

fn is_prefill(values: &Values) -> bool {
    values.0.bindings.present.contains("query_starts")
}

/// The number of queries in a typical sequence.
fn queries(values: &Values) -> u64 {
    values.size("TOKENS").div_ceil(values.size("SEQS").max(1))
}

/// The number of positions that a typical query has behind it.
fn seen(values: &Values) -> f64 {
    (values.product(&["context"]) - queries(values).saturating_sub(1) as f64 / 2.0).max(0.0)
}

/// The longest sequence that the page table can hold.
fn capacity(values: &Values) -> u64 {
    (values.size("MAX_PAGES") * values.size("PAGE")).min(MAX_DIM.into())
}

fn blocks_in(values: &Values, positions: u64) -> u64 {
    positions.div_ceil(values.size("BLOCK")).max(1)
}

/// The tokens of a round: as many as are set, or else as fit in `bytes`.
fn round(values: &Values, bytes: u64, bytes_per_token: u64) -> u64 {
    let most = if values.has("ROUND") { values.size("ROUND") } else { bytes / bytes_per_token.max(1) };
    most.min(values.size("TOKENS")).max(1)
}

/// Binds what the kernels of both files take, and gives the hints for these `sizes`.
fn arrange_blockwise(values: &mut Values, caches: &[Cache], sizes: &[(&str, u64)]) -> Hints {
    cache::arrange(values, caches);
    if is_prefill(values) {
        values.0.bindings.present.insert("located".into());
    }
    let hints = sizes.iter().fold(values.hints(), |hints, &(name, size)| hints.with_arg(name, size as f64));
    let hints = hints.with_arg("first_token", 0.0).with_loaded("query_starts", 0.0);
    hints.with_loaded("query_counts", queries(values) as f64).with_loaded("lengths", values.product(&["context"]))
}

/// The dimensions that only the indexer's kernels have.
fn index_sizes(values: &Values) -> [(&'static str, u64); 4] {
    let (heads, blocks) = (values.size("HEADS"), blocks_in(values, capacity(values)));
    let round = round(values, SCORE_BYTES, 4 * heads * blocks);
    [("ROUND", round), ("BLOCKS", blocks), ("ROWS", values.size("TOKENS") * heads), ("SCORE_ROWS", round * heads)]
}

fn arrange_index(values: &mut Values, hardware: &Hardware) -> Arrangement {
    let sizes @ [(_, round), (_, blocks), _, (_, rows)] = index_sizes(values);
    let processors = u64::from(hardware.processors);
    let tiles = rows.div_ceil(TYPICAL_HEIGHT).max(round.div_ceil(queries(values).max(1)));
    let splits = (TILES_PER_PROCESSOR * processors / tiles).min(processors).min(blocks / SHORTEST_RUN).max(1);
    values.0.args.entry("SPLITS".into()).or_insert((splits as i32).into());
    let hints = arrange_blockwise(values, INDEX_CACHES, &sizes);
    Arrangement { skipped: Vec::new(), views: vec![("queries", "q")], hints }
}

/// The parts of a token's blocks: as many as are set, or else `usual`.
fn splits(values: &Values, usual: u64) -> u64 {
    if values.has("SPLITS") { values.size("SPLITS") } else { usual }.min(values.size("TOP_K"))
}

/// The tokens of a round of attention, with this many partial results for each head.
fn attention_round(values: &Values, parts: u64) -> u64 {
    round(values, PART_BYTES, (4.0 * values.product(&["KV_HEADS", "GROUP", "DV"])) as u64 * parts)
}

fn buckets(values: &Values) -> u64 {
    (values.size("KV_HEADS") * values.size("SEQS")).saturating_mul(blocks_in(values, capacity(values)))
}

/// The dimensions that only attention's kernels have. A batch has up to `height` pairs.
fn sizes(values: &Values, is_sorted: bool, height: u64) -> Vec<(&'static str, u64)> {
    let round = attention_round(values, values.size("SPLITS"));
    let (heads, group, top_k) = (values.size("KV_HEADS"), values.size("GROUP"), values.size("TOP_K"));
    let (tokens, pairs, buckets) = (values.size("TOKENS"), round * heads * top_k, buckets(values));
    // In the worst case each bucket's first pair starts a batch, and every further `height` pairs start another.
    let batches = pairs.min(buckets) + pairs.saturating_sub(buckets) / height;
    let sorting = [
        ("BLOCKS", blocks_in(values, capacity(values))),
        ("ROWS", tokens * heads * group),
        ("IDS", tokens * heads * top_k),
        ("PAIR_ROWS", pairs * group),
        ("BUCKETS", buckets),
        ("BATCHES", batches),
        ("PLACES", batches * height),
        ("height", height),
    ];
    [("ROUND", round), ("PAIRS", pairs)].into_iter().chain(sorting.into_iter().filter(|_| is_sorted)).collect()
}

/// How many of a round's tokens name a typical block, if they choose uniformly.
fn sharers(values: &Values) -> f64 {
    let tokens = queries(values).min(attention_round(values, values.size("TOP_K"))) as f64;
    tokens * (values.product(&["TOP_K"]) / blocks_in(values, seen(values) as u64) as f64).min(1.0)
}

/// By token, each pair reads its block. By block, it reads its queries and a share of its block, and its result is
/// written and read again in `f32`.
fn is_worth_sorting(values: &Values) -> bool {
    let [d, dv, group, block] = ["D", "DV", "GROUP", "BLOCK"].map(|name| values.product(&[name]));
    let by_token = BYTES * block * (d + dv);
    let by_block = group * (BYTES * d + 8.0 * dv) + by_token / sharers(values);
    let pairs = values.product(&["TOKENS", "KV_HEADS", "TOP_K"]);
    by_block <= MOST_TRAFFIC * by_token && pairs >= FEWEST_PAIRS as f64 && buckets(values) <= MOST_BUCKETS
}

fn arrange(values: &mut Values, hardware: &Hardware) -> Arrangement {
    let is_free = is_ordered(values, "auto") && !values.has("SPLITS");
    let is_sorted = is_ordered(values, "block") || (is_free && is_worth_sorting(values));
    let (top_k, tiles) = (values.size("TOP_K"), values.size("TOKENS") * values.size("KV_HEADS"));
    // Runs of equal length, as many as the SMs have room for.
    let run = top_k.div_ceil((u64::from(hardware.processors) / tiles.max(1)).max(1));
    let parts = if is_sorted { top_k } else { splits(values, top_k.div_ceil(run)) };
    values.0.args.insert("SPLITS".into(), (parts as i32).into());
    values.0.bindings.present.extend(is_sorted.then(|| "ranks".into()));

    let sizes = sizes(values, is_sorted, (TYPICAL_HEIGHT / values.size("GROUP")).max(1));
    let (pairs, sharers) = (sizes[1].1 as f64, sharers(values).max(1.0));
    let hints = arrange_blockwise(values, CACHES, &sizes).with_loaded("located", seen(values));
    let group = values.product(&["GROUP"]);
    let batches =
        PaddedGroups { groups: pairs / sharers, items: pairs * group, chance: sharers / pairs, height: "BM".into() };
    let views =
        [("queries", "q"), ("ids", "blocks"), ("sums", "sum_rows"), ("totals", "total_rows"), ("tops", "top_rows")];
    let (skipped, views) =
        if is_sorted { (vec!["sparse_by_token"], views.into()) } else { (SORTING.into(), Vec::new()) };
    Arrangement { skipped, views, hints: hints.with_blocks("used", batches) }
}

/// Checks the sequences, and that each of their queries names at least one block, none twice, and none after its own.
fn admit(values: &Values, inputs: &HostTensors) -> Result<()> {
    ids::sequences(values, inputs)?;
    let [heads, top_k, block] = ["KV_HEADS", "TOP_K", "BLOCK"].map(|name| values.size(name) as usize);
    let [starts, counts] = ["query_starts", "query_counts"].map(|name| inputs.get(name).map(|it| it.to_i32()));
    let blocks = inputs["blocks"].to_i32();
    for (sequence, length) in inputs["lengths"].to_i32().into_iter().enumerate() {
        let start = starts.as_ref().map_or(sequence, |starts| starts[sequence] as usize);
        let count = counts.as_ref().map_or(length.min(1), |counts| counts[sequence]) as usize;
        for (query, head) in (0..count).flat_map(|query| (0..heads).map(move |head| (query, head))) {
            let (token, own) = (start + query, ((length as usize - count + query) / block) as i32);
            let named = &blocks[(token * heads + head) * top_k..][..top_k];
            let is_wrong =
                |(j, id): &(usize, &i32)| !(-1..=own).contains(*id) || (**id >= 0 && named[..*j].contains(id));
            if let Some((j, id)) = named.iter().enumerate().find(is_wrong) {
                let allowed = format!("-1, or a block from 0 to the token's own, {own}, that it names only once");
                return Err(Error::Input(format!("`blocks[{token}, {head}, {j}]` is {id}, but should be {allowed}")));
            }
            if named.iter().all(|&id| id < 0) {
                return Err(Error::Input(format!("`blocks[{token}, {head}]` is all -1, but should name a block")));
            }
        }
    }
    Ok(())
}
