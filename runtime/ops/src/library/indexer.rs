//! The indexer of block-sparse attention, which chooses each token's blocks, and the op that fills its cache.

use super::blocks::{self, BLOCKWISE, Phase, TYPICAL_HEIGHT};
use super::cache::{self, Cache, CacheFormat};
use super::formats::{dynamic, fixed, tensor};
use super::{ids, invariance};
use crate::recipe::{Arrangement, Recipe, Request};
use crate::values::Values;
use crate::{Error, Result};
use tilewright_dsl::Signature;
use tilewright_jit::Hardware;

/// The bytes of a round's scores, unless `round` is set.
const SCORE_BYTES: u64 = 256 << 20;

/// A sequence's blocks are cut into runs until each SM has this many tiles, which evens out the sequences' lengths.
const TILES_PER_PROCESSOR: u64 = 8;
const SHORTEST_RUN: u64 = 4;

const CACHES: &[Cache] = &[cache::KEYS];

const INDEX: Recipe = Recipe {
    file: "indexer",
    deduce: |request| cache::deduce(request, CACHES),
    admit: ids::sequences,
    finish: |values, arranged, _| {
        values.set_default("SPLITS", arranged.size("SPLITS"))?;
        sizes(values).into_iter().try_for_each(|(name, size)| values.set(name, size))
    },
    cost: |values| {
        let bytes = CacheFormat::of(values).bytes() * values.product(&["SEQS", "context", "D"]);
        (2.0 * values.product(&["TOKENS", "HEADS", "D"]) * blocks::seen(values), bytes)
    },
    ..BLOCKWISE
};

pub const PREFILL: Recipe = Recipe {
    name: "index_prefill",
    kernels: &["index_locate", "index_score", "index_choose"],
    interface: |signature, request| {
        interface(signature, request, Phase::Prefill);
        Ok(())
    },
    complete: |values| complete(values, Phase::Prefill),
    arrange: |values, hardware| arrange(values, hardware, Phase::Prefill),
    ..INDEX
};

pub const DECODE: Recipe = Recipe {
    name: "index_decode",
    kernels: &["index_score", "index_choose"],
    interface: |signature, request| {
        interface(signature, request, Phase::Decode);
        Ok(())
    },
    complete: |values| complete(values, Phase::Decode),
    arrange: |values, hardware| arrange(values, hardware, Phase::Decode),
    ..INDEX
};

pub const ROPE: Recipe = Recipe {
    name: "index_rope",
    file: "indexer",
    kernels: &["index_rope"],
    keys: &[("head_dim", "D"), ("rotary_dim", "R")],
    defaults: &[("eps", "1e-6")],
    alike: &[("R", "D")],
    input_types: super::NORM_TYPES,
    sparse: &["rotation", "keys", "key_scales"],
    interface: |signature, request| {
        cache::declare(signature, request, CACHES);
        Ok(())
    },
    deduce: |request| {
        let rotated = request.tensor("rotation").and_then(|rotation| Some(("R", 2 * rotation.shape.last()?)));
        let heads = request.tensor("qk").and_then(|qk| Some(("HEADS", qk.shape.get(1)?.checked_sub(1)?)));
        rotated.into_iter().chain(heads).collect()
    },
    complete: |values| {
        cache::check(values, CACHES)?;
        blocks::at_least(values, 1, &["HEADS"])?;
        ["SLOTS", "POSITIONS"].iter().try_for_each(|name| values.set_default(name, values.size("TOKENS")))
    },
    admit: super::rope::ROPE.admit,
    arrange: |values, _| {
        cache::arrange(values, CACHES);
        Arrangement::new(values.hints())
    },
    pins: invariance::rows,
    cost: |values| {
        (
            0.0,
            4.0 * values.product(&["TOKENS", "R"]) + CacheFormat::of(values).bytes() * values.product(&["TOKENS", "D"]),
        )
    },
    ..Recipe::FILE
};

fn interface(signature: &mut Signature, request: &Request, phase: Phase) {
    signature.tensors.push(tensor("q", &[dynamic("TOKENS"), fixed("HEADS"), fixed("D")], None));
    blocks::interface(signature, request, CACHES, phase);
}

fn complete(values: &mut Values, phase: Phase) -> Result<()> {
    blocks::complete(values, CACHES, phase)?;
    blocks::at_least(values, 1, &["LOCAL_BLOCKS"])?;
    blocks::at_least(values, 0, &["INIT_BLOCKS"])?;
    let (forced, all) = (values.size("INIT_BLOCKS") + values.size("LOCAL_BLOCKS").max(1), values.size("TOP_K"));
    if forced > all {
        return Err(Error::Input(format!("`init_blocks` and `local_blocks` come to {forced}, but `top_k` is {all}")));
    }
    Ok(())
}

/// The dimensions that only the kernels have.
fn sizes(values: &Values) -> [(&'static str, u64); 4] {
    let (heads, blocks) = (values.size("HEADS"), blocks::most_blocks(values));
    let round = blocks::round(values, SCORE_BYTES, 4.0 * (heads * blocks) as f64);
    [("ROUND", round), ("BLOCKS", blocks), ("ROWS", values.size("TOKENS") * heads), ("SCORE_ROWS", round * heads)]
}

fn arrange(values: &mut Values, hardware: &Hardware, phase: Phase) -> Arrangement {
    let sizes @ [(_, round), (_, blocks), _, (_, rows)] = sizes(values);
    let processors = u64::from(hardware.processors);
    let tiles = rows.div_ceil(TYPICAL_HEIGHT).max(round.div_ceil(blocks::queries(values).max(1)));
    let splits = (TILES_PER_PROCESSOR * processors / tiles).min(processors).min(blocks / SHORTEST_RUN).max(1);
    values.0.args.entry("SPLITS".into()).or_insert((splits as i32).into());
    let own_rows = blocks::queries(values) * values.size("HEADS");
    let pins = cache::permute(values, hardware, CACHES, own_rows);
    let hints = blocks::arrange(values, CACHES, phase, &sizes);
    Arrangement { skipped: Vec::new(), views: vec![("queries", "q")], hints, pins }
}
