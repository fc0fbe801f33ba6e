//! `batch_invariant=true`: the fields of a schedule that decide the order of a token's sums are pinned, to values
//! that do not depend on the batch. The other fields stay free, since they only move work about.

use super::formats::{Format, is_native};
use crate::values::Values;
use tilewright_dsl::{ConstParam, Constant, Signature};
use tilewright_ir::Elem;
use tilewright_passes::Gpu;
use tilewright_passes::decisions::multiplied_as;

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
pub fn products(values: &Values, gpu: Option<&Gpu>) -> Pins {
    if ["K", "H", "I"].iter().any(|depth| values.get(depth) == Some(0)) {
        Vec::new()
    } else if gpu.is_none() {
        vec![("BM", 4), ("BK", 512)]
    } else if Format::of(values).is_some_and(Format::has_fp8_inputs) || is_native(values) {
        // Widened, two blocks of 128 by 128 weights would fill a small shared memory.
        let is_tight =
            gpu.is_some_and(|gpu| multiplied_as(gpu, Elem::E4m3) == Elem::Bf16 && gpu.shared_bytes <= 64 << 10);
        vec![("swap", 1), ("split", 1), ("BK", if is_tight { 64 } else { 128 })]
    } else {
        vec![("swap", 1), ("split", 1)]
    }
}

/// The same for prefill and decode, so that the two agree. BN sets the steps of the softmax, and the rest how a row
/// of scores is shared among threads.
pub fn attention(_: &Values, gpu: Option<&Gpu>) -> Pins {
    vec![("BM", if gpu.is_some() { 64 } else { 4 }), ("BN", 64), ("warps", 4), ("swap", 0)]
}

/// For a kernel that sums along a row.
pub fn rows(_: &Values, _: Option<&Gpu>) -> Pins {
    vec![("ROWS", 4), ("warps", 4)]
}
