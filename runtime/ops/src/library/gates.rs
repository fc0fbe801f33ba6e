//! Norms of a branch's heads, gates, and the cap on logits.

use super::invariance;
use crate::Error;
use crate::recipe::Recipe;

/// A group is held in registers.
const WIDEST_GROUP: u64 = 16384;

pub const GATED_NORM: Recipe = Recipe {
    name: "gated_norm",
    file: "gates",
    kernels: &["gated_norm"],
    keys: &[("group_size", "D")],
    defaults: &[("scale", "1"), ("eps", "1e-6")],
    complete: |values| match values.size("D") {
        ..=WIDEST_GROUP => Ok(()),
        size => Err(Error::Input(format!("`group_size` is {size}, and the limit is {WIDEST_GROUP}"))),
    },
    pins: invariance::rows,
    ..Recipe::FILE
};

pub const SOFT_CAP: Recipe = Recipe {
    name: "soft_cap",
    file: "gates",
    kernels: &["soft_cap"],
    defaults: &[("cap", "30")],
    updated: &["logits"],
    complete: |values| match values.0.args.get("cap").map(|cap| cap.to_f32()) {
        Some(cap) if !(cap > 0.0 && cap.is_normal()) => {
            Err(Error::Input(format!("`cap` must be a positive number, not {cap}")))
        }
        _ => Ok(()),
    },
    ..Recipe::FILE
};

pub const MASK_LOGITS: Recipe =
    Recipe { name: "mask_logits", file: "gates", kernels: &["mask_logits"], updated: &["logits"], ..Recipe::FILE };
