//! `batch_invariant=true`: the fields of a schedule that decide the order of a token's sums are pinned, to values
//! that do not depend on the batch. The other fields stay free, since they only move work about.

use super::formats::{Format, is_native};
use crate::values::Values;
use tilewright_dsl::{ConstParam, Constant, Signature};

const NAME: &str = "BATCH_INVARIANT";

pub type Pins = Vec<(&'static str, u32)>;

pub fn declare(signature: &mut Signature) {
    signature.consts.push(ConstParam { name: NAME.into(), default: Some(false.into()), choices: Vec::new() });
}

pub fn is_asked(values: &Values) -> bool {
    values.0.bindings.constants.get(NAME) == Some(&Constant::Bool(true))
}

/// For `gemm` and `moe`. A CPU's way to multiply follows from BM and BK. Matrix instructions add in the order of K
/// whatever the tile, and a kernel with `swap` is sure to use them. FP8 sums are scaled once for each slice, and BK decides
/// whether an instruction can take MXFP4 as it is.
pub fn products(values: &Values, is_gpu: bool) -> Pins {
    if ["K", "H", "I"].iter().any(|depth| values.get(depth) == Some(0)) {
        Vec::new()
    } else if !is_gpu {
        vec![("BM", 4), ("BK", 512)]
    } else if Format::of(values).is_some_and(Format::has_fp8_inputs) || is_native(values) {
        vec![("swap", 1), ("split", 1), ("BK", 128)]
    } else {
        vec![("swap", 1), ("split", 1)]
    }
}

/// The same for prefill and decode, so that the two agree. BN sets the steps of the softmax, and the rest how a row
/// of scores is shared among threads.
pub fn attention(_: &Values, is_gpu: bool) -> Pins {
    vec![("BM", if is_gpu { 64 } else { 4 }), ("BN", 64), ("warps", 4), ("swap", 0)]
}

/// For a kernel that sums along a row.
pub fn rows(_: &Values, _: bool) -> Pins {
    vec![("ROWS", 4), ("warps", 4)]
}
