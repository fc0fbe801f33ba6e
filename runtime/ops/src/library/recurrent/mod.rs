//! The layers that carry a state from token to token: the gated delta rule, Mamba-2 and their short convolution.

mod batch;

use super::invariance::Pins;
use crate::recipe::{Arrangement, Recipe, Request};
use crate::values::Values;
use crate::{Error, Result};
use tilewright_dsl::Signature;
use tilewright_jit::Hardware;
use tilewright_passes::Gpu;

/// `chunk_size()` in recurrent.tile.
const CHUNK: u64 = 64;

/// The tensors that a caller sees, in order. All others are scratch.
const TENSORS: &str =
    "qkv xbc x a b dt a_log dt_bias skip weight bias slots lengths runs query_starts query_counts out states";

const RECURRENT: Recipe =
    Recipe { updated: &["states"], sparse: &["states"], interface, admit: batch::check, ..Recipe::FILE };

const GATED_DELTA: Recipe = Recipe {
    file: "gated_delta",
    keys: &[("head_dim", "D"), ("value_dim", "DV")],
    alike: &[("DV", "D")],
    deduce: |request| groups(request, "qkv").map(|count| ("KEY_HEADS", count)).into_iter().collect(),
    complete: |values| {
        let scale = values.product(&["D"]).max(1.0).sqrt().recip() as f32;
        values.0.args.entry("scale".into()).or_insert(scale.into());
        complete_scan(values, "KEY_HEADS")
    },
    cost: |values| scan_cost(values, 3.0),
    ..RECURRENT
};

pub const GATED_DELTA_PREFILL: Recipe = Recipe {
    name: "gated_delta_prefill",
    kernels: &["list_chunks", "gated_delta_gates", "gated_delta_chunks", "gated_delta_scan"],
    arrange,
    pins: scan_pins,
    ..GATED_DELTA
};

pub const GATED_DELTA_DECODE: Recipe =
    Recipe { name: "gated_delta_decode", kernels: &["gated_delta_decode"], pins: step_pins, ..GATED_DELTA };

const MAMBA2: Recipe = Recipe {
    file: "mamba2",
    keys: &[("head_dim", "DV"), ("state_dim", "D")],
    defaults: &[("min_step", "0")],
    deduce: |request| groups(request, "xbc").map(|count| ("GROUPS", count)).into_iter().collect(),
    complete: |values| complete_scan(values, "GROUPS"),
    cost: |values| scan_cost(values, 2.0),
    ..RECURRENT
};

pub const MAMBA2_PREFILL: Recipe = Recipe {
    name: "mamba2_prefill",
    kernels: &["list_chunks", "mamba2_gates", "mamba2_chunks", "mamba2_scan"],
    arrange,
    pins: scan_pins,
    ..MAMBA2
};

pub const MAMBA2_DECODE: Recipe =
    Recipe { name: "mamba2_decode", kernels: &["mamba2_decode"], pins: step_pins, ..MAMBA2 };

const CAUSAL_CONV: Recipe = Recipe {
    file: "causal_conv",
    complete: |values| {
        at_least(values, "WIDTH", "width", 2)?;
        complete_batch(values)
    },
    cost: |values| (0.0, 8.0 * values.product(&["SEQS", "CHANNELS"]) * (values.product(&["WIDTH"]) - 1.0)),
    ..RECURRENT
};

pub const CAUSAL_CONV_PREFILL: Recipe =
    Recipe { name: "causal_conv_prefill", kernels: &["causal_conv_rows", "causal_conv_edges"], ..CAUSAL_CONV };

pub const CAUSAL_CONV_DECODE: Recipe =
    Recipe { name: "causal_conv_decode", kernels: &["causal_conv_decode"], ..CAUSAL_CONV };

fn interface(signature: &mut Signature, _: &Request) -> Result<()> {
    signature.tensors = TENSORS.split(' ').filter_map(|name| signature.tensor(name).cloned()).collect();
    signature.dynamic_dims.retain(|name| name != "CHUNKS");
    Ok(())
}

/// How many pairs of vectors a row of the tensor `packed` has beside its heads' values.
fn groups(request: &Request, packed: &str) -> Option<usize> {
    let &[_, heads, values, keys] = &request.tensor("states")?.shape[..] else { return None };
    let rest = request.tensor(packed)?.shape.last()?.saturating_sub(heads.saturating_mul(values));
    Some((rest / keys.max(1) / 2).max(1))
}

fn at_least(values: &Values, name: &str, key: &str, least: i64) -> Result<()> {
    match values.get(name).filter(|&value| value < least) {
        Some(value) => Err(Error::Input(format!("`{key}` must be at least {least}, not {value}"))),
        None => Ok(()),
    }
}

fn complete_batch(values: &mut Values) -> Result<()> {
    values.set_default("SEQS", 1)?;
    values.set_default("SLOTS", values.size("SEQS"))
}

fn complete_scan(values: &mut Values, groups: &str) -> Result<()> {
    let key = groups.to_lowercase();
    at_least(values, groups, &key, 1)?;
    at_least(values, "HEADS", "heads", 1)?;
    let (heads, groups) = (values.size("HEADS"), values.size(groups));
    if !heads.is_multiple_of(groups) {
        return Err(Error::Input(format!(
            "`heads` is {heads}, but should be a multiple of `{key}`, which is {groups}"
        )));
    }
    if values.product(&["D", "DV"]) == 0.0 {
        return Err(Error::Input("a head's state must have at least one row and one column".into()));
    }
    complete_batch(values)?;
    if values.has("TOKENS") {
        // Each sequence may end in a partial chunk.
        values.set("CHUNKS", values.size("TOKENS") / CHUNK + values.size("SEQS"))?;
    }
    Ok(())
}

fn arrange(values: &mut Values, _: &Hardware) -> Arrangement {
    let count = values.size("TOKENS").div_ceil(values.size("SEQS").max(1));
    let chunks = count.div_ceil(CHUNK) * values.size("SEQS");
    let hints = values.hints().with_loaded("query_counts", count as f64).with_loaded("sound_counts", count as f64);
    Arrangement::new(hints.with_loaded("used", chunks as f64))
}

/// The FLOPs of a recurrence with this many products with the state for each token, and the states' bytes both ways.
fn scan_cost(values: &Values, products: f64) -> (f64, f64) {
    let (state, tokens) = (values.product(&["HEADS", "DV", "D"]), if values.has("TOKENS") { "TOKENS" } else { "SEQS" });
    (2.0 * products * state * values.product(&[tokens]), 8.0 * state * values.product(&["SEQS"]))
}

/// No kernel has a `BM`, so the knobs are pinned in all four.
fn scan_pins(_: &Values, _: Option<&Gpu>) -> Pins {
    vec![("HEIGHT", 64), ("warps", 4), ("across", 1), ("swap", 0)]
}

fn step_pins(_: &Values, _: Option<&Gpu>) -> Pins {
    vec![("ROWS", 32), ("warps", 4)]
}
