//! The routing logits of a mixture of experts, in `f32` throughout.

use super::invariance::{self, Pins};
use crate::recipe::{Arrangement, Recipe};
use crate::values::Values;
use tilewright_passes::Gpu;

/// Up to this many logits, a GPU is faster without matrix instructions, whose tiles would be mostly padding.
const FEW_LOGITS: u64 = 2048;

pub const ROUTER: Recipe = Recipe {
    name: "router",
    file: "router",
    kernels: &["router_rows", "router_tiles"],
    keys: &[("experts", "E"), ("hidden", "H"), ("weights", "W")],
    defaults: &[("eps", "1e-6")],
    input_types: super::NORM_TYPES,
    interface: |signature, _| {
        signature.tensors.retain(|tensor| tensor.name != "gains");
        Ok(())
    },
    arrange: |values, hardware| {
        let is_few = values.size("TOKENS") * values.size("E") <= FEW_LOGITS && !invariance::is_asked(values);
        let skipped = if is_few || hardware.target.gpu().is_none() { "router_tiles" } else { "router_rows" };
        Arrangement { skipped: vec![skipped], views: vec![("gains", "gain")], ..Arrangement::new(values.hints()) }
    },
    pins,
    cost: |values| (2.0 * values.product(&["TOKENS", "E", "H"]), 0.0),
    ..Recipe::FILE
};

/// The tile shape decides how a row's sum of squares is split over threads, so batch invariance pins all of it.
fn pins(_: &Values, gpu: Option<&Gpu>) -> Pins {
    let Some(gpu) = gpu else { return vec![("EXPERTS", 2)] };
    let tile = [("BM", 64), ("BN", 32), ("BK", 32), ("warps", 4), ("across", 1), ("swap", 0)];
    [&tile[..], &[("split", gpu.max_cluster.min(4)), ("cluster", 1)], &invariance::unstreamed(Some(gpu))].concat()
}
