//! A mixture-of-experts layer: count, sort, up, down and combine.
//!
//! The routing is only ever on the device, so scratch memory is sized for the worst, and a graph replays for any.

use super::BYTES;
use crate::Result;
use crate::recipe::{Arrangement, Recipe};
use crate::values::Values;
use tilewright_dsl::{ElemRef, Signature, Size, TensorParam};
use tilewright_ir::{Elem, MAX_DIM};
use tilewright_jit::PaddedGroups;

/// Up to here, it is quicker for every tile of the sort to count all the pairs than to wait for another launch.
const FEW_PAIRS: u64 = 256;

/// Stands for the height of a block in the hints, which are given before it is chosen.
const TYPICAL_HEIGHT: f64 = 64.0;

pub const MOE: Recipe = Recipe {
    name: "moe",
    file: "moe",
    kernels: &["moe_count", "moe_sort", "moe_up", "moe_down", "moe_combine"],
    shared: &["BM"],
    keys: &[("experts", "E"), ("hidden", "H"), ("intermediate", "I")],
    views: &[("ids", "topk_ids"), ("weights", "topk_weights")],
    sparse: &["w13", "w2"],
    interface,
    complete: |values| values.set("PAIRS", values.size("TOKENS") * values.size("TOP_K")),
    arrange,
    finish,
    cost: |values| {
        let weights = 3.0 * values.product(&["H", "I"]);
        (2.0 * weights * values.product(&["PAIRS"]), BYTES * weights * routing(values).occupied())
    },
    ..Recipe::FILE
};

fn interface(signature: &mut Signature) {
    let [e, h, i, k] = ["E", "H", "I", "TOP_K"].map(|name| Size::Static(name.into()));
    let (tokens, format) = (Size::Dynamic("TOKENS".into()), ElemRef::Param("T".into()));
    let tensor = |name: &str, dims: &[&Size], elem: &ElemRef| TensorParam {
        name: name.into(),
        dims: dims.iter().copied().cloned().collect(),
        elem: elem.clone(),
        mutable: name == "out",
        optional: false,
    };
    signature.tensors = vec![
        tensor("x", &[&tokens, &h], &format),
        tensor("w13", &[&e, &Size::Binary('*', Box::new([Size::Fixed(2), i.clone()])), &h], &format),
        tensor("w2", &[&e, &h, &i], &format),
        tensor("topk_ids", &[&tokens, &k], &ElemRef::Fixed(Elem::I32)),
        tensor("topk_weights", &[&tokens, &k], &ElemRef::Fixed(Elem::F32)),
        tensor("out", &[&tokens, &h], &format),
    ];
    signature.dynamic_dims = vec!["TOKENS".into()];
    signature.scalars.clear();
}

/// Tokens that choose their experts evenly.
fn routing(values: &Values) -> PaddedGroups {
    let (groups, items) = (values.product(&["E"]), values.product(&["TOKENS"]));
    PaddedGroups { groups, items, chance: values.product(&["TOP_K"]) / groups.max(1.0), height: "BM".into() }
}

fn arrange(values: &mut Values, _: u32) -> Arrangement {
    let pairs = (values.size("TOKENS") * values.size("TOP_K")).min(MAX_DIM.into());
    let skipped: &[&str] = if pairs == 0 || values.size("E") == 0 {
        // No id is valid, so the sums are all empty.
        &["moe_count", "moe_sort", "moe_up", "moe_down"]
    } else if pairs <= FEW_PAIRS {
        &["moe_count"]
    } else {
        values.0.bindings.present.insert("counts".into());
        &[]
    };
    let (pairs, routing) = (pairs as f64, routing(values));
    let rows = pairs + routing.occupied() * TYPICAL_HEIGHT;
    let args = [("PAIRS", pairs), ("ROWS", rows), ("BLOCKS", rows / TYPICAL_HEIGHT), ("height", TYPICAL_HEIGHT)];
    let hints = args.into_iter().fold(values.hints(), |hints, (name, value)| hints.with_arg(name, value.ceil()));
    let hints = hints.with_distinct("block_expert", routing.occupied()).with_distinct("row_token", routing.items);
    Arrangement { skipped, hints: hints.with_distinct("pair_row", pairs).with_blocks("used", routing) }
}

fn finish(values: &mut Values, _: &Values, shared: &[u32]) -> Result<()> {
    let height = shared.first().map_or(1, |&height| u64::from(height.max(1)));
    // At worst, an expert's first pair opens a block, and after that every `height` pairs open another.
    let (pairs, experts) = (values.size("PAIRS"), values.size("E"));
    let blocks = pairs.min(experts) + pairs.saturating_sub(experts) / height;
    values.set("height", height)?;
    values.set("BLOCKS", blocks)?;
    values.set("ROWS", blocks * height)
}
