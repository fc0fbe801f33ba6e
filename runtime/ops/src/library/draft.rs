//! The ops of speculative decoding.

use super::{BYTES, SAMPLE, gathering};
use crate::recipe::Recipe;

const DRAFT: Recipe = Recipe { file: "draft", ..Recipe::FILE };

/// Of a typical page table, which only guides the schedule.
const PAGES: u64 = 128;

pub const GATHER_PAGES: Recipe = Recipe {
    name: "gather_pages",
    kernels: &["gather_pages"],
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
    cost: |values| (0.0, BYTES * values.product(&["TOKENS", "H"])),
    ..DRAFT
};

pub const MARKOV: Recipe = Recipe {
    name: "markov",
    kernels: &["markov"],
    defaults: &[("row", "0")],
    sparse: &["logits", "w1"],
    arrange: |values, _| gathering(values, "previous", "TOKENS"),
    cost: |values| (2.0 * values.product(&["TOKENS", "VOCAB", "RANK"]), 4.0 * values.product(&["TOKENS", "VOCAB"])),
    ..DRAFT
};

pub const CONFIDENCE: Recipe = Recipe {
    name: "confidence",
    kernels: &["confidence"],
    defaults: &[("row", "0")],
    sparse: &["hidden", "w1"],
    cost: |values| (0.0, BYTES * (values.product(&["TOKENS", "H"]) + values.product(&["TOKENS", "RANK"]))),
    ..DRAFT
};

pub const VERIFY: Recipe = Recipe {
    name: "verify",
    kernels: &["weigh", "verify"],
    defaults: &[("scale", "1")],
    interface: |signature, _| {
        signature.tensors.retain(|tensor| !["ratios", "facts"].contains(&tensor.name.as_str()));
        Ok(())
    },
    complete: |values| values.set_default("DRAFTED", values.size("TOKENS")),
    ..SAMPLE
};
