//! Attention over a paged KV cache.
//!
//! Lengths are read on the device. The `context` setting, a typical length, only guides the choice of a schedule and
//! the default size of the cache.

use super::cache::{self, Cache, CacheFormat};
use super::{ids, invariance};
use crate::recipe::{Arrangement, Recipe, Request};
use crate::values::Values;
use crate::{Error, Result};
use tilewright_dsl::{ScalarParam, Signature};
use tilewright_ir::Elem;

const DECODE_CONTEXT: u64 = 1024;

/// Split-KV limits: a shorter split, or more splits, cost more to merge than they save.
const SHORTEST_RUN: u64 = 64;
const MOST_SPLITS: u64 = 32;

const CACHES: &[Cache] = &[cache::KEYS, cache::VALUES];

const ATTENTION: Recipe = Recipe {
    file: "attention",
    keys: &[("head_dim", "D"), ("value_dim", "DV")],
    alike: &[("DV", "D")],
    defaults: &[("PAGE", "16")],
    sparse: &["keys", "values", "key_scales", "value_scales"],
    deduce: |request| cache::deduce(request, CACHES),
    interface,
    admit: ids::sequences,
    pins: invariance::attention,
    ..Recipe::FILE
};

pub const PREFILL: Recipe = Recipe {
    name: "attention_prefill",
    kernels: &["attention_prefill"],
    complete: |values| {
        values.set_default("SEQS", 1)?;
        values.set_default("most_queries", values.size("TOKENS"))?;
        complete(values, queries(values))
    },
    arrange: |values, _| {
        let mut arrangement = arrange(values);
        arrangement.hints = arrangement.hints.with_loaded("query_counts", queries(values) as f64);
        arrangement
    },
    // The causal mask hides half of the query-to-query scores.
    cost: |values| cost(values, "TOKENS", (queries(values).saturating_sub(1)) as f64 / 2.0),
    ..ATTENTION
};

pub const DECODE: Recipe = Recipe {
    name: "attention_decode",
    kernels: &["attention_decode", "attention_merge"],
    complete: |values| {
        // Prefill does not split the keys, so decode must not either, if the two are to agree bit for bit.
        if invariance::is_asked(values) {
            values.set_default("SPLITS", 1)?;
            if values.get("SPLITS") != Some(1) {
                return Err(Error::Input("`splits` must be 1 with `batch_invariant=true`".into()));
            }
        }
        complete(values, DECODE_CONTEXT)
    },
    arrange: |values, hardware| {
        let tiles = (values.size("SEQS") * values.size("KV_HEADS")).max(1);
        let most = (seen(values, capacity(values)) / SHORTEST_RUN).clamp(1, MOST_SPLITS);
        let splits = (u64::from(hardware.processors) / tiles).clamp(1, most) as i32;
        values.0.args.entry("SPLITS".into()).or_insert(splits.into());
        arrange(values)
    },
    finish: |values, arranged, _| values.set_default("SPLITS", arranged.size("SPLITS")),
    cost: |values| cost(values, "SEQS", 0.0),
    ..ATTENTION
};

fn interface(signature: &mut Signature, request: &Request) -> Result<()> {
    cache::declare(signature, request, CACHES);
    signature.tensors.retain(|tensor| !["sums", "totals", "tops"].contains(&tensor.name.as_str()));
    signature.scalars.push(ScalarParam { name: "context".into(), elem: Elem::I32 });
    Ok(())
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

fn complete(values: &mut Values, context: u64) -> Result<()> {
    cache::check(values, CACHES)?;
    for (name, least) in [("PAGE", 1), ("SPLITS", 1), ("WINDOW", 0), ("context", 0), ("most_queries", 0)] {
        if let Some(value) = values.get(name).filter(|&value| value < least) {
            return Err(Error::Input(format!("`{}` must be at least {least}, not {value}", name.to_lowercase())));
        }
    }
    values.set_default("context", if values.has("MAX_PAGES") { context.min(capacity(values)) } else { context })?;
    values.set_default("MAX_PAGES", values.size("context").div_ceil(values.size("PAGE")))?;
    values.set_default("SLOTS", values.size("SEQS").saturating_mul(capacity(values)))?;
    let scale = values.product(&["D"]).max(1.0).sqrt().recip() as f32;
    values.0.args.entry("scale".into()).or_insert(scale.into());
    Ok(())
}

fn arrange(values: &mut Values) -> Arrangement {
    cache::arrange(values, CACHES);
    Arrangement::new(values.hints().with_loaded("lengths", values.product(&["context"])))
}

/// Attention's FLOPs and KV bytes. `hidden` is how many of its sequence's keys are masked for a query, on average.
fn cost(values: &Values, queries: &str, hidden: f64) -> (f64, f64) {
    let keys = (values.product(&["context"]) - hidden).clamp(0.0, seen(values, u64::MAX) as f64);
    let channels = values.product(&["KV_HEADS", "D"]) + values.product(&["KV_HEADS", "DV"]);
    let read = seen(values, values.size("context")).max(values.size("most_queries").min(values.size("context")));
    (
        2.0 * keys * channels * values.product(&[queries, "GROUP"]),
        CacheFormat::of(values).bytes() * channels * values.product(&["SEQS"]) * read as f64,
    )
}
