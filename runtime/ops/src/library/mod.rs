//! The library's ops. An op with a single kernel needs little more than that kernel's name.

mod attention;
mod blocks;
pub mod cache;
mod cache_layout;
mod draft;
pub mod formats;
mod gates;
mod gemm;
mod ids;
mod indexer;
pub mod invariance;
mod moe;
mod recurrent;
mod rope;
mod router;
mod sparse;

use crate::Error;
use crate::interface::NORM;
use crate::recipe::{Arrangement, Recipe};
use crate::values::Values;
use tilewright_ir::Elem;

pub const RECIPES: &[Recipe] = &[
    gemm::GEMM,
    moe::MOE,
    ROUTE,
    EMBEDDING,
    RMS_NORM,
    rope::ROPE,
    GATHER_ROWS,
    ARGMAX,
    SAMPLE,
    attention::PREFILL,
    attention::DECODE,
    MEAN_SQUARES,
    draft::GATHER_PAGES,
    draft::TAP,
    draft::MARKOV,
    draft::CONFIDENCE,
    draft::VERIFY,
    router::ROUTER,
    attention::MLA_DECODE,
    rope::MLA_ROPE,
    indexer::ROPE,
    indexer::PREFILL,
    indexer::DECODE,
    sparse::PREFILL,
    sparse::DECODE,
    recurrent::GATED_DELTA_PREFILL,
    recurrent::GATED_DELTA_DECODE,
    recurrent::MAMBA2_PREFILL,
    recurrent::MAMBA2_DECODE,
    recurrent::CAUSAL_CONV_PREFILL,
    recurrent::CAUSAL_CONV_DECODE,
    attention::MLA_PREFILL,
    gemm::HEAD_GEMM,
    gates::GATED_NORM,
    gates::SOFT_CAP,
    gates::MASK_LOGITS,
];

/// The size of an element of any unquantised format.
const BYTES: f64 = 2.0;

/// The `input_types` of an op that has a norm's weights.
const NORM_TYPES: &[(&str, &[Elem])] = &[(NORM, &[Elem::Bf16, Elem::F16, Elem::F32])];

/// For a kernel that reads one row through each element of the tensor `indices`.
fn gathering(values: &Values, indices: &str, count: &str) -> Arrangement {
    Arrangement::new(values.hints().with_distinct(indices, values.product(&[count])))
}

const ROUTE: Recipe = Recipe {
    name: "route",
    file: "route",
    kernels: &["route"],
    keys: &[("experts", "E")],
    defaults: &[("scale", "1")],
    pins: invariance::rows,
    // If `groups` is set without `top_groups`, keep all groups. The kernel's own default would keep one.
    complete: |values| {
        let constants = &mut values.0.bindings.constants;
        if let Some(groups) = constants.get("GROUPS").cloned() {
            constants.entry("TOP_GROUPS".into()).or_insert(groups);
        }
        Ok(())
    },
    ..Recipe::FILE
};

const LAYER: Recipe = Recipe { file: "layers", keys: &[("hidden", "H"), ("head_dim", "D")], ..Recipe::FILE };

const EMBEDDING: Recipe = Recipe {
    name: "embedding",
    kernels: &["embedding"],
    defaults: &[("scale", "1")],
    sparse: &["table"],
    admit: |values, inputs| ids::within_or_padding(values, inputs, "ids", "VOCAB"),
    arrange: |values, _| gathering(values, "ids", "TOKENS"),
    cost: |values| (0.0, BYTES * values.product(&["TOKENS", "H"])),
    ..LAYER
};

const RMS_NORM: Recipe = Recipe {
    name: "rms_norm",
    kernels: &["rms_norm"],
    defaults: &[("scale", "1"), ("eps", "1e-6")],
    updated: &["residual"],
    input_types: NORM_TYPES,
    pins: invariance::rows,
    ..LAYER
};

const GATHER_ROWS: Recipe = Recipe {
    name: "gather_rows",
    kernels: &["gather_rows"],
    sparse: &["x"],
    admit: |values, inputs| ids::within_or_padding(values, inputs, "rows", "TOKENS"),
    complete: |values| values.set_default("PICKS", values.size("TOKENS")),
    arrange: |values, _| gathering(values, "rows", "PICKS"),
    cost: |values| (0.0, BYTES * values.product(&["PICKS", "H"])),
    ..LAYER
};

const MEAN_SQUARES: Recipe = Recipe {
    name: "mean_squares",
    kernels: &["mean_squares"],
    defaults: &[("scale", "1")],
    complete: |values| match ["QUERIES", "KEYS", "N"].map(|name| values.get(name).unwrap_or(0)) {
        [queries, keys, columns] if queries.min(keys) >= 0 && queries + keys <= columns => Ok(()),
        [queries, keys, columns] => {
            Err(Error::Input(format!("`queries` and `keys` are {queries} and {keys}, but `qkv` has {columns} columns")))
        }
    },
    pins: |_, _| vec![("WIDTH", 1024), ("warps", 4)],
    ..LAYER
};

const ARGMAX: Recipe = Recipe { name: "argmax", kernels: &["argmax_rows"], ..LAYER };

const SAMPLE: Recipe = Recipe {
    name: "sample",
    file: "sample",
    kernels: &["sample_survey", "sample_bin", "sample_list", "sample"],
    interface: |signature, _| {
        let scratch = ["tops", "firsts", "bottoms", "bins", "counts", "sure", "listed"];
        signature.tensors.retain(|tensor| !scratch.contains(&tensor.name.as_str()));
        signature.consts.retain(|it| !["PART", "BINS", "BITS", "HELD"].contains(&it.name.as_str()));
        Ok(())
    },
    ..Recipe::FILE
};
