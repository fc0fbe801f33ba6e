//! A fused MoE layer. Its kernels are quantise, count, sort, up, down and combine. The first three may be skipped, and
//! the last two fused.
//!
//! The routing exists only on the device, so scratch memory is sized for the worst case, and one graph serves any
//! routing.

use super::formats::{self, Format, dynamic, fixed, optional, tensor};
use super::invariance;
use crate::recipe::{Arrangement, Recipe, Request};
use crate::values::Values;
use crate::{Error, Result};
use tilewright_dsl::{ElemRef, Signature, Size, TensorParam};
use tilewright_ir::Elem::{Bf16, F16, F32, I32, I64, U8};
use tilewright_ir::MAX_DIM;
use tilewright_jit::{Hardware, PaddedGroups};

/// The sort splits the (token, expert) pairs into runs, one for each tile. Every tile reads the counts of all runs, so
/// their number is capped.
const RUN_PAIRS: u64 = 1024;
const MOST_RUNS: u64 = 64;

/// Without a sort, an expert's weights are read once for each of its pairs. Up to this factor of extra reading, that is
/// cheaper than sorting.
const MOST_REREADING: f64 = 1.04;
const MOST_UNSORTED_TOKENS: u64 = 2;

/// `moe_down_sum` needs at least this many output columns per SM to keep most SMs busy.
const FUSED_COLUMNS: u64 = 40;

/// The block height (BM) that the cost model's hints assume, because they are computed before it is chosen.
const TYPICAL_HEIGHT: f64 = 64.0;

/// The types of `topk_ids` and `topk_weights`.
const ID: &str = "ExpertId";
const WEIGHT: &str = "RoutingWeight";

pub const MOE: Recipe = Recipe {
    name: "moe",
    file: "moe",
    kernels: &[
        "quantize",
        "quantize_rows",
        "moe_count",
        "moe_sort",
        "moe_up",
        "quantize_hidden",
        "moe_down",
        "moe_combine",
        "moe_down_sum",
    ],
    shared: &["BM"],
    keys: &[("experts", "E"), ("hidden", "H"), ("intermediate", "I")],
    input_types: &[(ID, &[I32, I64]), (WEIGHT, &[F32, Bf16, F16])],
    sparse: &["w13", "w13_scale", "w13_zero", "w13_bias", "w2", "w2_scale", "w2_zero", "w2_bias"],
    interface,
    // With packed 4-bit weights, no axis has the length of the intermediate size.
    deduce: |request| {
        let w13 = request.tensor("w13").filter(|w13| w13.elem == U8);
        w13.and_then(|w13| Some(("I", w13.shape.get(1)? / halves(request.settings.get("activation")) as usize)))
            .into_iter()
            .chain(formats::deduce(request, "w13"))
            .collect()
    },
    admit: |values, inputs| match inputs.contains_key("expert_map") {
        true => super::ids::within_or_padding(values, inputs, "expert_map", "E"),
        false => Ok(()),
    },
    complete,
    arrange,
    finish,
    pins: invariance::products,
    cost: |values| {
        let weights = f64::from(1 + halves_of(values)) * values.product(&["H", "I"]);
        (2.0 * weights * pairs(values) as f64, formats::bytes_per_weight(values) * weights * routing(values).occupied())
    },
    ..Recipe::FILE
};

/// The matrices in `w13`. An activation with no gate has only the up projection.
fn halves(activation: Option<&str>) -> u32 {
    if activation.is_some_and(|name| name.trim().eq_ignore_ascii_case("relu2")) { 1 } else { 2 }
}

fn halves_of(values: &Values) -> u32 {
    halves(values.0.bindings.constants.get("ACTIVATION").map(ToString::to_string).as_deref())
}

fn interface(signature: &mut Signature, request: &Request) -> Result<()> {
    let format = Format::requested(request, "w13")?;
    let (tokens, e, h, i) = (|| dynamic("TOKENS"), || fixed("E"), || fixed("H"), || fixed("I"));
    let both = || match halves(request.settings.get("activation")) {
        1 => i(),
        count => Size::Binary('*', Box::new([Size::Fixed(count), i()])),
    };
    let mut tensors = vec![tensor("x", &[tokens(), h()], None)];
    tensors.extend(formats::weights(format, "w13", &[e()], both(), h()));
    tensors.extend(formats::weights(format, "w2", &[e()], h(), i()));
    signature.dynamic_dims = vec!["TOKENS".into(), "GLOBAL_EXPERTS".into()];
    if format.is_some_and(Format::has_second_scale) {
        let is_flat = request.tensor("w13_scale_2").is_some_and(|scales| scales.shape.len() == 1);
        let dims = &["W13_SCALES", "W13_HALVES"].map(dynamic)[..if is_flat { 1 } else { 2 }];
        tensors
            .extend([tensor("w13_scale_2", dims, Some(F32)), tensor("w2_scale_2", &[dynamic("W2_SCALES")], Some(F32))]);
        signature.dynamic_dims.extend(["W13_SCALES", "W13_HALVES", "W2_SCALES"].map(str::to_owned));
    }
    let routing = |name, elem: &str| TensorParam {
        elem: ElemRef::Param(elem.into()),
        ..tensor(name, &[tokens(), fixed("TOP_K")], None)
    };
    tensors.extend([
        routing("topk_ids", ID),
        routing("topk_weights", WEIGHT),
        optional(tensor("w13_bias", &[e(), both()], None)),
        optional(tensor("w2_bias", &[e(), h()], None)),
        optional(tensor("expert_map", &[dynamic("GLOBAL_EXPERTS")], Some(I32))),
        TensorParam { mutable: true, ..tensor("out", &[tokens(), h()], None) },
    ]);
    signature.tensors = tensors;
    signature.scalars.clear();
    signature.consts.retain(|param| param.name != "HALVES");
    formats::declare(signature, format);
    Ok(())
}

fn complete(values: &mut Values) -> Result<()> {
    formats::complete(values, "x", &[("w13", "H"), ("w2", "I")])?;
    let experts = values.size("E");
    if let Some(shared) = values.get("SHARED_EXPERTS").filter(|shared| !(0..=experts.cast_signed()).contains(shared)) {
        return Err(Error::Input(format!("`shared_experts` must be from 0 to the {experts} experts, not {shared}")));
    }
    values.set_default("GLOBAL_EXPERTS", experts)?;
    let halves = halves_of(values).into();
    values.set_default("W13_HALVES", if values.has("W13_SCALES") { 1 } else { halves })?;
    for (tensor, axis, dim, full) in [
        ("w13_scale_2", 0, "W13_SCALES", experts),
        ("w13_scale_2", 1, "W13_HALVES", halves),
        ("w2_scale_2", 0, "W2_SCALES", experts),
    ] {
        values.set_default(dim, full)?;
        if let Some(size) = Some(values.size(dim)).filter(|&size| size != 1 && size != full) {
            return Err(Error::Input(format!(
                "axis {axis} of tensor `{tensor}` is {size} long, but should be 1 or {full}"
            )));
        }
    }
    values.set("IDS", values.size("TOKENS") * values.size("TOP_K"))?;
    values.set("PAIRS", pairs(values))
}

fn pairs(values: &Values) -> u64 {
    values.size("TOKENS") * (values.size("TOP_K") + values.size("SHARED_EXPERTS"))
}

/// The expected routing: tokens choose uniformly among the experts of all devices. A shared expert counts as one more
/// choice.
fn routing(values: &Values) -> PaddedGroups {
    let (groups, items) = (values.product(&["E"]), values.product(&["TOKENS"]));
    let is_mapped = values.0.bindings.present.contains("expert_map");
    let all = if is_mapped { values.product(&["GLOBAL_EXPERTS"]).max(groups) } else { groups };
    let chance = values.product(&["TOP_K"]) / all.max(1.0) + values.product(&["SHARED_EXPERTS"]) / groups.max(1.0);
    PaddedGroups { groups, items, chance, height: "BM".into() }
}

fn runs(values: &Values) -> u64 {
    pairs(values).div_ceil(RUN_PAIRS).clamp(1, MOST_RUNS)
}

fn arrange(values: &mut Values, hardware: &Hardware) -> Arrangement {
    let (tokens, pairs, routing) = (values.size("TOKENS"), pairs(values).min(MAX_DIM.into()) as f64, routing(values));
    let halves = halves_of(values);
    values.0.bindings.constants.insert("HALVES".into(), halves.into());
    // With no valid id, the sums are all empty.
    let is_empty = pairs == 0.0 || values.size("E") == 0;
    let is_few = tokens == 1 || (tokens <= MOST_UNSORTED_TOKENS && pairs <= MOST_REREADING * routing.occupied());
    let (rows, blocks) = if is_empty || is_few {
        values.0.bindings.present.insert("ids".into());
        (pairs, pairs)
    } else {
        let rows = pairs + routing.occupied() * TYPICAL_HEIGHT;
        (rows, rows / TYPICAL_HEIGHT)
    };
    let sizes = [("IDS", pairs), ("PAIRS", pairs), ("ROWS", rows), ("BLOCKS", blocks), ("RUNS", runs(values) as f64)];
    let hints = sizes.into_iter().fold(values.hints(), |hints, (name, value)| hints.with_arg(name, value.ceil()));
    let hints = hints.with_distinct("block_expert", routing.occupied()).with_distinct("row_token", routing.items);
    let hints = hints.with_arg("height", TYPICAL_HEIGHT).with_distinct("pair_row", pairs).with_blocks("used", routing);

    let mut arrangement = Arrangement::new(hints);
    arrangement.views.extend([("ids", "topk_ids"), ("weights", "topk_weights")]);
    // The fused down-and-combine kernel changes the order of summation, and is parallel only over the columns.
    let is_wide = values.size("H") >= FUSED_COLUMNS * u64::from(hardware.processors);
    let scales_rows = formats::scales_input_rows(values);
    let is_fused = is_few
        && !is_empty
        && is_wide
        && hardware.target.gpu().is_some()
        && !invariance::is_asked(values)
        && !scales_rows;
    let skips = [
        ("moe_count", is_empty || is_few || runs(values) == 1),
        ("moe_sort", is_empty || is_few),
        ("moe_up", is_empty),
        ("quantize_hidden", is_empty || !scales_rows),
        ("moe_down", is_empty || is_fused),
        ("moe_combine", is_fused),
        ("moe_down_sum", !is_fused),
    ];
    arrangement.skipped.extend(skips.iter().filter(|(_, skips)| *skips).map(|(kernel, _)| kernel));
    let weights = [["w13", "w13_scale", "w13_row_scale"], ["w2", "w2_scale", "w2_row_scale"]];
    formats::arrange(values, hardware, &mut arrangement, ["x", "x_scale", "x_row_scale"], &weights);
    arrangement
}

fn finish(values: &mut Values, arranged: &Values, shared: &[u32]) -> Result<()> {
    let (pairs, experts) = (values.size("PAIRS"), values.size("E"));
    let is_sorted = !arranged.0.bindings.present.contains("ids");
    let height = shared.first().filter(|_| is_sorted).map_or(1, |&height| u64::from(height.max(1)));
    // In the worst case each expert's first pair starts a block, and every further `height` pairs start another.
    let blocks = pairs.min(experts) + pairs.saturating_sub(experts) / height;
    values.set("RUNS", runs(arranged))?;
    values.set("height", height)?;
    values.set("BLOCKS", blocks)?;
    values.set("ROWS", blocks * height)
}
