//! Block-sparse attention over a paged KV cache, on the blocks that it is given.
//!
//! The blocks are known only on the device, so the scratch memory of the sort is sized for the worst case.

use super::blocks::{self, BLOCKWISE, Phase, TYPICAL_HEIGHT};
use super::cache::{self, Cache, CacheFormat};
use super::{BYTES, ids, invariance};
use crate::recipe::{Arrangement, Recipe};
use crate::values::Values;
use crate::{Error, HostTensors, Result};
use tilewright_dsl::ConstParam;
use tilewright_jit::{Hardware, PaddedGroups};

/// The bytes of a round's partial results, unless `round` is set. In a short round, few tokens share a block.
const PART_BYTES: u64 = 1 << 30;

/// Sorting by block must leave at most this share of the traffic, and have this many pairs to pay for its launches.
const MOST_TRAFFIC: f64 = 0.75;
const FEWEST_PAIRS: f64 = 4096.0;
/// Each round clears and scans every bucket, used or not.
const MOST_BUCKETS: u64 = 1 << 23;

/// The constant that chooses between the two kernels of prefill.
const ORDER: &str = "ORDER";
const BY_BLOCK: [&str; 5] = ["sparse_clear", "sparse_count", "sparse_allot", "sparse_place", "sparse_by_block"];
const BY_BLOCK_VIEWS: [(&str, &str); 5] =
    [("queries", "q"), ("ids", "blocks"), ("sums", "sum_rows"), ("totals", "total_rows"), ("tops", "top_rows")];

const CACHES: &[Cache] = &[cache::KEYS, cache::VALUES];

const SPARSE: Recipe = Recipe {
    file: "sparse",
    alike: &[("DV", "D")],
    deduce: |request| cache::deduce(request, CACHES),
    admit,
    finish: |values, arranged, shared| {
        let is_sorted = arranged.0.bindings.present.contains("ranks");
        values.set("SPLITS", if is_sorted { values.size("TOP_K") } else { splits(values, arranged.size("SPLITS")) })?;
        let rows = shared.first().filter(|_| is_sorted).map(|&rows| rows.into());
        sizes(values, rows).into_iter().try_for_each(|(name, size)| values.set(name, size))
    },
    cost: |values| {
        let keys = blocks::seen(values).min(values.product(&["TOP_K", "BLOCK"]));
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
    // So that `finish` learns the height of a batch.
    shared: &["BM"],
    interface: |signature, request| {
        let choices = ["auto", "token", "block"].map(Into::into).to_vec();
        signature.consts.push(ConstParam { name: ORDER.into(), default: Some("auto".into()), choices });
        blocks::interface(signature, request, CACHES, Phase::Prefill);
        Ok(())
    },
    complete: |values| complete(values, Phase::Prefill),
    arrange: |values, hardware| arrange(values, hardware, Phase::Prefill),
    ..SPARSE
};

pub const DECODE: Recipe = Recipe {
    name: "sparse_decode",
    kernels: &["sparse_by_token", "sparse_merge"],
    interface: |signature, request| {
        blocks::interface(signature, request, CACHES, Phase::Decode);
        Ok(())
    },
    complete: |values| complete(values, Phase::Decode),
    arrange: |values, hardware| arrange(values, hardware, Phase::Decode),
    ..SPARSE
};

fn complete(values: &mut Values, phase: Phase) -> Result<()> {
    blocks::complete(values, CACHES, phase)?;
    if is_ordered(values, "block") && (values.has("SPLITS") || invariance::is_asked(values)) {
        return Err(Error::Input("`order=block` cannot go with `splits` or `batch_invariant=true`".into()));
    }
    // One tile takes all of a token's blocks, in prefill and decode alike.
    if invariance::is_asked(values) {
        values.set_default("SPLITS", 1)?;
        if values.size("SPLITS") != 1 {
            return Err(Error::Input("`splits` must be 1 with `batch_invariant=true`".into()));
        }
    }
    let scale = values.product(&["D"]).max(1.0).sqrt().recip() as f32;
    values.0.args.entry("scale".into()).or_insert(scale.into());
    Ok(())
}

fn is_ordered(values: &Values, order: &str) -> bool {
    values.0.bindings.constants.get(ORDER) == Some(&order.into())
}

/// The parts of a token's blocks: as many as are set, or else `usual`.
fn splits(values: &Values, usual: u64) -> u64 {
    if values.has("SPLITS") { values.size("SPLITS") } else { usual }.min(values.size("TOP_K"))
}

/// The tokens of a round, with this many partial results for each head.
fn round(values: &Values, parts: u64) -> u64 {
    blocks::round(values, PART_BYTES, 4.0 * values.product(&["KV_HEADS", "GROUP", "DV"]) * parts as f64)
}

fn buckets(values: &Values) -> u64 {
    (values.size("KV_HEADS") * values.size("SEQS")).saturating_mul(blocks::most_blocks(values))
}

/// The dimensions that only the kernels have. If the pairs are sorted, `rows` is the BM of `sparse_by_block`.
fn sizes(values: &Values, rows: Option<u64>) -> Vec<(&'static str, u64)> {
    let [tokens, heads, group, top_k] = ["TOKENS", "KV_HEADS", "GROUP", "TOP_K"].map(|name| values.size(name));
    let (round, buckets) = (round(values, values.size("SPLITS")), buckets(values));
    let pairs = (round * heads).saturating_mul(top_k);
    let mut sizes = vec![("ROUND", round), ("PAIRS", pairs)];
    if let Some(height) = rows.map(|rows| (rows / group).max(1)) {
        // In the worst case each bucket's first pair starts a batch, and every further `height` pairs start another.
        let batches = pairs.min(buckets) + pairs.saturating_sub(buckets) / height;
        sizes.extend([
            ("BLOCKS", blocks::most_blocks(values)),
            ("ROWS", tokens * heads * group),
            ("IDS", tokens * heads * top_k),
            ("PAIR_ROWS", pairs.saturating_mul(group)),
            ("BUCKETS", buckets),
            ("BATCHES", batches),
            ("PLACES", batches.saturating_mul(height)),
            ("height", height),
        ]);
    }
    sizes
}

/// How many of a round's tokens name a typical block of the longest chunk, if they choose uniformly.
fn sharers(values: &Values) -> f64 {
    let tokens = values.size("most_queries").min(round(values, values.size("TOP_K"))) as f64;
    (tokens * (values.product(&["TOP_K", "BLOCK"]) / blocks::seen(values)).min(1.0)).max(1.0)
}

/// By token, each pair reads its block. By block, it reads its queries and a share of its block, and its result is
/// written and read again in `f32`.
fn is_worth_sorting(values: &Values) -> bool {
    let [d, dv, group, block] = ["D", "DV", "GROUP", "BLOCK"].map(|name| values.product(&[name]));
    let by_token = BYTES * block * (d + dv);
    let by_block = group * (BYTES * d + 8.0 * dv) + by_token / sharers(values);
    let pairs = values.product(&["TOKENS", "KV_HEADS", "TOP_K"]);
    by_block <= MOST_TRAFFIC * by_token && pairs >= FEWEST_PAIRS && buckets(values) <= MOST_BUCKETS
}

fn arrange(values: &mut Values, hardware: &Hardware, phase: Phase) -> Arrangement {
    let is_free = is_ordered(values, "auto") && !values.has("SPLITS");
    let is_sorted = is_ordered(values, "block") || (is_free && is_worth_sorting(values));
    let (top_k, tiles) = (values.size("TOP_K"), values.size("TOKENS") * values.size("KV_HEADS"));
    // Runs of equal length, as many as the SMs have room for.
    let run = top_k.div_ceil((u64::from(hardware.processors) / tiles.max(1)).max(1));
    let parts = if is_sorted { top_k } else { splits(values, top_k.div_ceil(run)) };
    values.0.args.insert("SPLITS".into(), (parts as i32).into());

    let sizes = sizes(values, is_sorted.then_some(TYPICAL_HEIGHT));
    let hints = blocks::arrange(values, CACHES, phase, &sizes);
    if !is_sorted {
        let pins = cache::permute(values, hardware, CACHES, values.size("GROUP"));
        return Arrangement { skipped: BY_BLOCK.into(), views: Vec::new(), hints, pins };
    }
    values.0.bindings.present.insert("ranks".into());
    let (pairs, sharers) = (sizes[1].1 as f64, sharers(values));
    let items = pairs * values.product(&["GROUP"]);
    let batches = PaddedGroups { groups: pairs / sharers, items, chance: sharers / pairs, height: "BM".into() };
    Arrangement {
        skipped: vec!["sparse_by_token"],
        views: BY_BLOCK_VIEWS.into(),
        ..Arrangement::new(hints.with_blocks("used", batches))
    }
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
