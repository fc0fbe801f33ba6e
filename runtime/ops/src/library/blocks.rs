//! What the recipes of block-sparse attention and of its indexer share.
//!
//! As in dense attention, lengths are read on the device, and `context` is only a guide. Scratch memory has room for
//! one round of tokens, and the kernels are launched again for each round.

use super::cache::{self, Cache};
use super::invariance;
use crate::recipe::{Recipe, Request};
use crate::values::Values;
use crate::{Error, Result};
use tilewright_dsl::{ScalarParam, Signature};
use tilewright_ir::{Elem, MAX_DIM};
use tilewright_jit::Hints;

const DECODE_CONTEXT: u64 = 4096;

/// The rows of a tile that is assumed by what must be decided before BM is chosen.
pub const TYPICAL_HEIGHT: u64 = 128;

/// The tensors that are the caller's, in the order of an op's signature. The others are scratch memory or views.
const TENSORS: &str =
    "q keys values key_scales value_scales k_scale v_scale pages lengths query_starts query_counts blocks out";

pub const BLOCKWISE: Recipe = Recipe {
    keys: &[("head_dim", "D"), ("value_dim", "DV")],
    defaults: &[("PAGE", "16"), ("BLOCK", "128")],
    sparse: &["keys", "values", "key_scales", "value_scales"],
    runs_in_rounds: true,
    pins: invariance::attention,
    ..Recipe::FILE
};

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Prefill,
    Decode,
}

/// Keeps the tensors and settings that are the caller's.
pub fn interface(signature: &mut Signature, request: &Request, caches: &[Cache], phase: Phase) {
    cache::declare(signature, request, caches);
    let names = TENSORS.split(' ').filter(|name| phase == Phase::Prefill || !name.starts_with("query_"));
    signature.tensors = names.filter_map(|name| signature.tensor(name).cloned()).collect();
    signature.dynamic_dims = ["TOKENS", "SLOTS", "SEQS", "MAX_PAGES", "SPLITS", "ROUND"].map(str::to_owned).into();
    signature.scalars.retain(|scalar| scalar.name == "scale");
    let guides = ["context"].into_iter().chain((phase == Phase::Prefill).then_some("most_queries"));
    signature.scalars.extend(guides.map(|name| ScalarParam { name: name.into(), elem: Elem::I32 }));
}

pub fn at_least(values: &Values, least: i64, names: &[&str]) -> Result<()> {
    let small = names.iter().find_map(|name| Some((name.to_lowercase(), values.get(name).filter(|&it| it < least)?)));
    small.map_or(Ok(()), |(name, value)| Err(Error::Input(format!("`{name}` must be at least {least}, not {value}"))))
}

pub fn complete(values: &mut Values, caches: &[Cache], phase: Phase) -> Result<()> {
    cache::check(values, caches)?;
    at_least(values, 1, &["PAGE", "BLOCK", "TOP_K", "SPLITS", "ROUND", "HEADS", "KV_HEADS", "GROUP"])?;
    at_least(values, 0, &["context", "most_queries"])?;
    let (tokens, is_prefill) = (values.size("TOKENS"), phase == Phase::Prefill);
    values.set_default("SEQS", if is_prefill { 1 } else { tokens })?;
    values.set_default("most_queries", if is_prefill { tokens } else { 1 })?;
    if let Some(seqs) = Some(values.size("SEQS")).filter(|&seqs| !is_prefill && seqs != tokens) {
        return Err(Error::Input(format!("decode takes one token for each sequence, not {tokens} for {seqs}")));
    }
    let context = match (is_prefill, values.has("MAX_PAGES")) {
        (true, true) => queries(values).min(capacity(values)),
        (true, false) => queries(values),
        (false, true) => capacity(values),
        (false, false) => DECODE_CONTEXT,
    };
    values.set_default("context", context)?;
    values.set_default("MAX_PAGES", values.size("context").div_ceil(values.size("PAGE")))?;
    values.set_default("SLOTS", values.size("SEQS").saturating_mul(capacity(values)))
}

/// The number of queries in a typical sequence.
pub fn queries(values: &Values) -> u64 {
    values.size("TOKENS").div_ceil(values.size("SEQS").max(1))
}

/// The number of positions that a typical query sees.
pub fn seen(values: &Values) -> f64 {
    (values.product(&["context"]) - queries(values).saturating_sub(1) as f64 / 2.0).max(0.0)
}

/// The longest sequence that the page table can hold.
fn capacity(values: &Values) -> u64 {
    (values.size("MAX_PAGES") * values.size("PAGE")).min(MAX_DIM.into())
}

/// The blocks of that sequence.
pub fn most_blocks(values: &Values) -> u64 {
    capacity(values).div_ceil(values.size("BLOCK")).max(1)
}

/// The tokens of a round: as many as are set, or else as fit in `bytes`.
pub fn round(values: &Values, bytes: u64, bytes_per_token: f64) -> u64 {
    let most = if values.has("ROUND") { values.size("ROUND") } else { (bytes as f64 / bytes_per_token) as u64 };
    most.min(values.size("TOKENS")).max(1)
}

/// Binds what the kernels of both files take, and gives the hints for the middle round. `sizes` has ROUND first.
pub fn arrange(values: &mut Values, caches: &[Cache], phase: Phase, sizes: &[(&str, u64)]) -> Hints {
    cache::arrange(values, caches);
    if phase == Phase::Prefill {
        values.0.bindings.present.extend(["query_starts", "query_counts", "located"].map(str::to_owned));
    }
    let first_token = values.size("TOKENS").saturating_sub(sizes[0].1) / 2;
    let hints = sizes.iter().fold(values.hints(), |hints, &(name, size)| hints.with_arg(name, size as f64));
    let hints = hints.with_arg("first_token", first_token as f64).with_loaded("located", seen(values));
    let hints = hints.with_loaded("query_starts", values.size("TOKENS").saturating_sub(queries(values)) as f64 / 2.0);
    hints.with_loaded("query_counts", queries(values) as f64).with_loaded("lengths", values.product(&["context"]))
}
