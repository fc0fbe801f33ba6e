//! Attention over a paged KV cache.
//!
//! Lengths are read on the device. The `context` setting, a typical length, only guides the choice of a schedule and
//! the default size of the cache.

use super::cache::{self, Cache, CacheFormat};
use super::{cache_layout, ids, invariance};
use crate::recipe::{Arrangement, Recipe, Request};
use crate::values::Values;
use crate::{Error, Result};
use tilewright_dsl::{Constant, ScalarParam, Signature};
use tilewright_ir::Elem;
use tilewright_jit::Hardware;

const DECODE_CONTEXT: u64 = 1024;

/// Split-KV limits: a shorter split, or more splits, cost more to merge than they save.
const SHORTEST_RUN: u64 = 64;
const MOST_SPLITS: u64 = 32;
/// About the most partial sums that a tile of the merge holds at once.
const MERGED_ELEMENTS: u64 = 4096;
/// The query heads of a KV head that one tile of decode usually takes.
const TILE_HEADS: u64 = 64;

const CACHES: &[Cache] = &[cache::KEYS, cache::VALUES];
const LATENTS: &[Cache] = &[cache::KEYS];

const ATTENTION: Recipe = Recipe {
    file: "attention",
    keys: &[("head_dim", "D"), ("value_dim", "DV")],
    alike: &[("DV", "D")],
    defaults: &[("PAGE", "16")],
    sparse: &["keys", "values", "key_scales", "value_scales"],
    deduce: |request| cache_layout::deduce(request).into_iter().chain(cache::deduce(request, CACHES)).collect(),
    admit: ids::sequences,
    pins: invariance::attention,
    ..Recipe::FILE
};

pub const PREFILL: Recipe = Recipe {
    name: "attention_prefill",
    kernels: &["attention_queries", "attention_prefill"],
    interface: |signature, request| {
        declare(signature, request, CACHES);
        declare_queries(signature, request);
        Ok(())
    },
    complete: |values| complete_prefill(values, CACHES),
    arrange: |values, _| arrange_prefill(values, CACHES),
    cost: |values| prefill_cost(values, CACHES),
    ..ATTENTION
};

pub const DECODE: Recipe = Recipe {
    name: "attention_decode",
    kernels: &["attention_decode", "attention_merge"],
    interface: |signature, request| {
        declare(signature, request, CACHES);
        Ok(())
    },
    complete: |values| complete_decode(values, CACHES),
    arrange: |values, hardware| {
        let pins = cache::permute(values, hardware, CACHES, values.size("GROUP"));
        Arrangement { pins, ..arrange_decode(values, hardware, CACHES) }
    },
    finish: finish_decode,
    cost: |values| cost(values, "SEQS", 0.0, CACHES),
    ..ATTENTION
};

pub const MLA_DECODE: Recipe = Recipe {
    name: "mla_decode",
    kernels: &["mla_decode", "attention_merge"],
    keys: &[("heads", "GROUP"), ("head_dim", "D"), ("value_dim", "DV")],
    alike: &[],
    defaults: &[("PAGE", "16"), ("KV_HEADS", "1"), ("D", "576"), ("DV", "512")],
    interface: |signature, request| {
        declare_latents(signature, request);
        Ok(())
    },
    deduce: |request| cache::deduce(request, LATENTS),
    complete: |values| check_latents(values).and_then(|()| complete_decode(values, LATENTS)),
    arrange: |values, hardware| arrange_decode(values, hardware, LATENTS),
    finish: finish_decode,
    cost: |values| cost(values, "SEQS", 0.0, LATENTS),
    ..ATTENTION
};

pub const MLA_PREFILL: Recipe = Recipe {
    name: "mla_prefill",
    kernels: &["attention_queries", "mla_prefill"],
    interface: |signature, request| {
        declare_latents(signature, request);
        declare_queries(signature, request);
        Ok(())
    },
    complete: |values| check_latents(values).and_then(|()| complete_prefill(values, LATENTS)),
    arrange: |values, _| arrange_prefill(values, LATENTS),
    finish: Recipe::FILE.finish,
    cost: |values| prefill_cost(values, LATENTS),
    ..MLA_DECODE
};

fn declare_latents(signature: &mut Signature, request: &Request) {
    signature.tensors.retain(|tensor| tensor.name != "sinks");
    signature.consts.retain(|param| param.name != "JOINED");
    declare(signature, request, LATENTS);
}

fn check_latents(values: &Values) -> Result<()> {
    let [keys, shared] = ["D", "DV"].map(|name| values.size(name));
    if !(1..keys).contains(&shared) {
        return Err(Error::Input(format!("`value_dim` is {shared}, but should be some of a key's {keys} channels")));
    }
    if CacheFormat::of(values) == CacheFormat::Nvfp4 && !shared.is_multiple_of(16) {
        return Err(Error::Input(format!("`value_dim` is {shared}, but nvfp4 needs a multiple of 16")));
    }
    Ok(())
}

fn declare(signature: &mut Signature, request: &Request, caches: &[Cache]) {
    cache::declare(signature, request, caches);
    cache_layout::declare(signature, request, caches);
    signature.tensors.retain(|tensor| !["sums", "totals", "tops"].contains(&tensor.name.as_str()));
    signature.consts.retain(|param| param.name != "RUNS");
    signature.scalars.push(ScalarParam { name: "context".into(), elem: Elem::I32 });
}

/// Prefill takes either `query_starts` and `query_counts`, or `query_bounds`. They share a table's rows.
fn declare_queries(signature: &mut Signature, request: &Request) {
    let bounds = signature.tensors.remove(0);
    signature.tensors.retain(|tensor| !["starts", "counts"].contains(&tensor.name.as_str()));
    if request.tensor(&bounds.name).is_some() || request.settings.get("bounds").is_some() {
        signature.tensors.retain(|tensor| !["query_starts", "query_counts"].contains(&tensor.name.as_str()));
        signature.tensors.push(bounds);
    } else {
        signature.dynamic_dims.retain(|name| name != "BOUNDS");
    }
}

pub fn is_causal(values: &Values) -> bool {
    values.0.bindings.constants.get("CAUSAL") != Some(&Constant::Bool(false))
}

/// The number of queries in a typical sequence.
fn queries(values: &Values) -> u64 {
    values.size("TOKENS").div_ceil(values.size("SEQS").max(1))
}

/// The longest sequence that the page table can hold.
fn capacity(values: &Values) -> u64 {
    values.size("MAX_PAGES") * values.size("PAGE")
}

/// How many of this many keys lie in a query's window.
fn seen(values: &Values, keys: u64) -> u64 {
    if values.size("WINDOW") > 0 { keys.min(values.size("WINDOW")) } else { keys }
}

fn complete_prefill(values: &mut Values, caches: &[Cache]) -> Result<()> {
    values.set_default("SEQS", if values.has("BOUNDS") { values.size("BOUNDS").saturating_sub(1) } else { 1 })?;
    if let Some(bounds) = values.get("BOUNDS").filter(|&bounds| bounds != values.size("SEQS") as i64 + 1) {
        let wanted = format!("one more than the {} sequences", values.size("SEQS"));
        return Err(Error::Input(format!("tensor `query_bounds` has {bounds} elements, but should have {wanted}")));
    }
    if !is_causal(values) && values.size("WINDOW") > 0 {
        return Err(Error::Input("a `window` needs `causal=true`".into()));
    }
    values.set_default("most_queries", values.size("TOKENS"))?;
    complete(values, queries(values), caches)
}

fn complete_decode(values: &mut Values, caches: &[Cache]) -> Result<()> {
    // Prefill does not split the keys, so decode must not either, if the two are to agree bit for bit.
    if invariance::is_asked(values) {
        values.set_default("SPLITS", 1)?;
        if values.get("SPLITS") != Some(1) {
            return Err(Error::Input("`splits` must be 1 with `batch_invariant=true`".into()));
        }
    }
    complete(values, DECODE_CONTEXT, caches)
}

fn complete(values: &mut Values, context: u64, caches: &[Cache]) -> Result<()> {
    for (name, least) in [("PAGE", 1), ("SPLITS", 1), ("WINDOW", 0), ("context", 0), ("most_queries", 0)] {
        if let Some(value) = values.get(name).filter(|&value| value < least) {
            return Err(Error::Input(format!("`{}` must be at least {least}, not {value}", name.to_lowercase())));
        }
    }
    let cap = values.0.bindings.constants.get("SOFT_CAP").map(ToString::to_string);
    if let Some(cap) = cap.filter(|cap| cap.parse::<f32>().is_ok_and(|cap| !(0.0..=1e30).contains(&cap))) {
        return Err(Error::Input(format!("`soft_cap` must be a positive number, or 0 for none, not {cap}")));
    }
    cache::check(values, caches)?;
    cache_layout::check(values)?;
    values.set_default("context", if values.has("MAX_PAGES") { context.min(capacity(values)) } else { context })?;
    values.set_default("MAX_PAGES", values.size("context").div_ceil(values.size("PAGE")))?;
    let pages = values.size("SEQS") * values.size("MAX_PAGES");
    values.set_default("SLOTS", pages.saturating_mul(cache_layout::pitch(values)))?;
    let scale = values.product(&["D"]).max(1.0).sqrt().recip() as f32;
    values.0.args.entry("scale".into()).or_insert(scale.into());
    Ok(())
}

fn arrange_prefill(values: &mut Values, caches: &[Cache]) -> Arrangement {
    let mut arrangement = arrange(values, caches);
    // The tiles past a sequence's queries take almost no time.
    let typical = queries(values) as f64;
    arrangement.hints = arrangement.hints.with_loaded("query_counts", typical).with_arg("most_queries", typical);
    if values.has("BOUNDS") {
        arrangement.views.extend([("query_starts", "starts"), ("query_counts", "counts")]);
    } else {
        arrangement.skipped.push("attention_queries");
    }
    arrangement
}

fn arrange_decode(values: &mut Values, hardware: &Hardware, caches: &[Cache]) -> Arrangement {
    let tiles = (values.size("SEQS") * values.size("KV_HEADS") * values.size("GROUP").div_ceil(TILE_HEADS)).max(1);
    let most = (seen(values, capacity(values)) / SHORTEST_RUN).clamp(1, MOST_SPLITS);
    let splits = (u64::from(hardware.processors) / tiles).clamp(1, most) as i32;
    values.0.args.entry("SPLITS".into()).or_insert(splits.into());
    let (splits, mut arrangement) = (values.size("SPLITS"), arrange(values, caches));
    if splits == 1 {
        values.0.bindings.present.insert("out".into());
        arrangement.skipped.push("attention_merge");
    } else {
        let runs = splits.min(MOST_SPLITS).min(MERGED_ELEMENTS / values.size("DV").max(1)).next_power_of_two();
        values.0.bindings.constants.insert("RUNS".into(), (runs as u32).into());
    }
    arrangement
}

/// Kernels that were compiled with no merge have one run.
fn finish_decode(values: &mut Values, arranged: &Values, _: &[u32]) -> Result<()> {
    match arranged.size("SPLITS") {
        1 => values.set("SPLITS", 1),
        splits => values.set_default("SPLITS", splits),
    }
}

fn arrange(values: &mut Values, caches: &[Cache]) -> Arrangement {
    let mut arrangement = Arrangement::new(values.hints().with_loaded("lengths", values.product(&["context"])));
    cache::arrange(values, caches);
    cache_layout::arrange(values, &mut arrangement);
    arrangement
}

/// The causal mask hides half of the query-to-query scores.
fn prefill_cost(values: &Values, caches: &[Cache]) -> (f64, f64) {
    let hidden = if is_causal(values) { queries(values).saturating_sub(1) as f64 / 2.0 } else { 0.0 };
    cost(values, "TOKENS", hidden, caches)
}

/// Attention's FLOPs and KV bytes. `hidden` is how many of its sequence's keys are masked for a query, on average.
fn cost(values: &Values, queries: &str, hidden: f64, caches: &[Cache]) -> (f64, f64) {
    let keys = (values.product(&["context"]) - hidden).clamp(0.0, seen(values, u64::MAX) as f64);
    let channels = values.product(&["KV_HEADS", "D"]) + values.product(&["KV_HEADS", "DV"]);
    let stored: f64 = caches.iter().map(|cache| values.product(&["KV_HEADS", cache.channels])).sum();
    let read = seen(values, values.size("context")).max(values.size("most_queries").min(values.size("context")));
    (
        2.0 * keys * channels * values.product(&[queries, "GROUP"]),
        CacheFormat::of(values).bytes() * stored * values.product(&["SEQS"]) * read as f64,
    )
}
