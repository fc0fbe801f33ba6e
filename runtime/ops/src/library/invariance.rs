//! `batch_invariant=true` pins the schedule fields that affect a token's order of summation, to values that do not
//! depend on the batch. The other fields stay free, because they only change where and when work runs.

use super::formats::{Format, is_native};
use crate::values::Values;
use tilewright_dsl::{ConstParam, Constant, Signature};
use tilewright_ir::Elem;
use tilewright_passes::Gpu;
use tilewright_passes::multiplied_as;

const NAME: &str = "BATCH_INVARIANT";

/// The sums of a wider head do not fit the registers of the warps that own its rows, so several stand side by side.
const WIDEST_FOR_ONE_GROUP: u64 = 256;

pub type Pins = Vec<(&'static str, u32)>;

pub fn declare(signature: &mut Signature) {
    signature.consts.push(ConstParam { name: NAME.into(), default: Some(false.into()), choices: Vec::new() });
}

pub fn is_asked(values: &Values) -> bool {
    values.0.bindings.constants.get(NAME) == Some(&Constant::Bool(true))
}

/// The pins for `gemm` and `moe`. On a CPU, BM and BK select the form of the dot. Matrix instructions accumulate in K
/// order for any tile size, and `swap` guarantees that they are used. FP8 sums are scaled once per K slice, and BK
/// decides whether an instruction can take MXFP4 directly.
pub fn products(values: &Values, gpu: Option<&Gpu>) -> Pins {
    [tiles(values, gpu), unstreamed(gpu)].concat()
}

/// A weight that goes straight to registers is dealt to the lanes in longer runs.
pub fn unstreamed(gpu: Option<&Gpu>) -> Pins {
    gpu.filter(|gpu| !gpu.deals_pairs()).map(|_| ("stream", 0)).into_iter().collect()
}

fn tiles(values: &Values, gpu: Option<&Gpu>) -> Pins {
    if ["K", "H", "I"].iter().any(|depth| values.get(depth) == Some(0)) {
        Vec::new()
    } else if gpu.is_none() {
        vec![("BM", 4), ("BK", 512)]
    } else if Format::of(values).is_some_and(Format::is_fp8) || is_native(values) {
        // Widened to bf16, two 128×128 blocks of weights would fill a small shared memory.
        let is_tight =
            gpu.is_some_and(|gpu| multiplied_as(gpu, Elem::E4m3) == Elem::Bf16 && gpu.shared_bytes <= 64 << 10);
        vec![("swap", 1), ("split", 1), ("BK", if is_tight { 64 } else { 128 })]
    } else {
        vec![("swap", 1), ("split", 1)]
    }
}

/// The pins for both prefill and decode, so that the two agree. BN sets the steps of the online softmax, and the other
/// fields how a row of scores is distributed over threads.
pub fn attention(values: &Values, gpu: Option<&Gpu>) -> Pins {
    let is_wide = values.size("D").max(values.size("DV")) > WIDEST_FOR_ONE_GROUP;
    // A wide head's sums would leave no tensor memory for the scores.
    let by_warps = (is_wide && gpu.is_some_and(|gpu| gpu.tensor_columns > 0)).then_some(("mma_sync", 1));
    let [rows, keys, warps] = match gpu {
        None => [4, 64, 4],
        Some(_) if !is_wide => [64, 64, 4],
        Some(gpu) if gpu.has_async_mma() && by_warps.is_none() => [64, 32, 8],
        Some(_) => [16, 16, 4],
    };
    [("BM", rows), ("BN", keys), ("warps", warps), ("across", 1), ("swap", 0)].into_iter().chain(by_warps).collect()
}

/// The pins for a kernel that reduces along a row.
pub fn rows(_: &Values, _: Option<&Gpu>) -> Pins {
    vec![("ROWS", 4), ("warps", 4)]
}
