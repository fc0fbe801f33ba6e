//! The ops of speculative decoding.

use super::{BYTES, gathering, ids};
use crate::recipe::Recipe;

const DRAFT: Recipe = Recipe { file: "draft", ..Recipe::FILE };

/// The width of a typical page table, which only guides the schedule.
const PAGES: u64 = 128;

pub const GATHER_PAGES: Recipe = Recipe {
    name: "gather_pages",
    kernels: &["gather_pages"],
    admit: |values, inputs| ids::within_or_padding(values, inputs, "owners", "SEQS"),
    complete: |values| {
        values.set_default("SEQS", values.size("TOKENS"))?;
        values.set_default("MAX_PAGES", PAGES)
    },
    ..DRAFT
};

pub const TAP: Recipe = Recipe {
    name: "tap",
    kernels: &["tap"],
    defaults: &[("index", "0")],
    sparse: &["out"],
    complete: |values| ids::scalar_within(values, "index", "TAPS"),
    cost: |values| (0.0, BYTES * values.product(&["TOKENS", "H"])),
    ..DRAFT
};

/// An op on one `row` of each block, and on the token before it.
const HEAD: Recipe = Recipe {
    defaults: &[("row", "0")],
    complete: |values| ids::scalar_within(values, "row", "BLOCK"),
    admit: |values, inputs| ids::within_or_padding(values, inputs, "previous", "VOCAB"),
    ..DRAFT
};

pub const MARKOV: Recipe = Recipe {
    name: "markov",
    kernels: &["markov"],
    sparse: &["logits", "w1"],
    pins: super::invariance::products,
    arrange: |values, _| gathering(values, "previous", "TOKENS"),
    cost: |values| (2.0 * values.product(&["TOKENS", "VOCAB", "RANK"]), 4.0 * values.product(&["TOKENS", "VOCAB"])),
    ..HEAD
};

pub const CONFIDENCE: Recipe = Recipe {
    name: "confidence",
    kernels: &["confidence"],
    sparse: &["hidden", "w1"],
    cost: |values| (0.0, BYTES * (values.product(&["TOKENS", "H"]) + values.product(&["TOKENS", "RANK"]))),
    ..HEAD
};

pub const VERIFY: Recipe = Recipe {
    name: "verify",
    file: "verify",
    kernels: &["weigh", "verify"],
    defaults: &[("scale", "1")],
    interface: |signature, _| {
        signature.tensors.retain(|tensor| !["ratios", "facts"].contains(&tensor.name.as_str()));
        Ok(())
    },
    complete: |values| values.set_default("DRAFTED", values.size("TOKENS")),
    pins: |_, gpu| vec![("CHUNK", 2048), ("warps", if gpu.is_some() { 8 } else { 4 })],
    ..Recipe::FILE
};
