//! What a plan needs of tensor memory, and whether its blocks multiply in pairs.

use super::tiling::Tiling;
use super::{Budget, KernelPlan, Place, Route, Staged};
use crate::analysis::outline::{Outline, Reader, TmaRows};
use crate::context::Context;
use crate::{NativePath, Refusal};
use tilewright_ir::{Engine, Few, Role};

/// The products that a block can have started and not waited for. Each has a barrier for its end, and one for its pair to meet at.
pub const PRODUCTS_IN_FLIGHT: u32 = 4;
/// The rows of a block's part of a pair's instruction, and the step of its columns.
const PAIRED_ROWS: u32 = 128;
const PAIRED_STEP: u32 = 32;

/// The columns that hold four block scales of each of so many rows.
pub fn scale_columns(rows: u32) -> u32 {
    4 * rows.div_ceil(128)
}

/// The columns of a tile on that side of the instruction. The strips of rows lie side by side.
pub fn columns_of(tiling: &Tiling, role: Role, side: usize) -> u32 {
    let strips = tiling.shape[0] / tiling.rows;
    match (role, tiling.mma.operand.blocks()) {
        (Role::Sums, _) => strips * tiling.shape[1],
        (Role::Scales, Some((_, block))) => scale_columns(tiling.shape[side]) * tiling.depth / block / 4,
        (Role::Scales, None) => 0,
        (Role::Rows, _) => strips * tiling.depth * tiling.mma.operand.bits() / 32,
    }
}

/// Refuses more columns than each of the resident blocks can allocate.
pub fn check(needed: u32, cx: Context) -> Result<Budget, Refusal> {
    let limit = cx.gpu.tensor_columns / cx.schedule.resident.next_power_of_two();
    let reason =
        || format!("the dots need {needed} columns of tensor memory, and a block may have {limit}: use a smaller tile");
    let fields = &["resident", "lag", "swap", "warps", "across"];
    (needed <= limit).then_some(Budget { needed, limit }).ok_or_else(|| Refusal::of_fields(fields, reason()))
}

/// A lower bound, since only the order of the lowered instructions says which tiles are live together.
pub fn budget(plan: &mut KernelPlan, outline: &Outline, cx: Context) -> Result<(), Refusal> {
    let own = |dot: usize| {
        let tiling = plan.dots[dot].tiling.as_ref().ok().filter(|it| it.mma.uses_tensor_memory)?;
        let has_rows = plan.dots[dot].operands[tiling.operand_on(0)] == Place::Registers;
        let operands = columns_of(tiling, Role::Rows, 0) * u32::from(has_rows)
            + (0..2).map(|side| columns_of(tiling, Role::Scales, side)).sum::<u32>();
        Some(operands + columns_of(tiling, Role::Sums, 0) * u32::from(!outline.dots[dot].continues))
    };
    let together = |dots: &Few<usize>| match outline
        .loops
        .iter()
        .any(|site| site.dots == *dots && (site.only_accumulates || cx.schedule.lag == 1))
    {
        true => dots.iter().filter_map(|&dot| own(dot)).sum(),
        false => dots.iter().filter_map(|&dot| own(dot)).max().unwrap_or(0),
    };
    let in_use = outline.dots_by_region.iter().filter(|_| cx.gpu.tensor_columns > 0).map(together).max();
    plan.tensor = check(in_use.unwrap_or(0), cx)?;
    Ok(())
}

/// Where a cluster of two would multicast the operand along the instruction's columns, each block loads only half of it instead. All of a
/// kernel's instructions must be a pair's, or none. Comes after the operands have their places.
pub fn pair_blocks(plan: &mut KernelPlan, outline: &Outline, cx: Context) {
    if cx.schedule.cluster != 2 || !cx.gpu.paths.contains(&NativePath::CtaPairs) {
        return;
    }
    let halved = |(number, tiling): (usize, &Tiling)| {
        let Place::Staged { access, transposed: false } = plan.dots[number].operands[tiling.operand_on(1)] else {
            return None;
        };
        let site = &outline.accesses[access];
        let is_along_columns =
            |&Reader { dot, side }: &Reader| plan.dots[dot].tiling.as_ref().is_ok_and(|it| it.operand_on(side) == 1);
        let fits = tiling.rows == PAIRED_ROWS
            && tiling.columns == tiling.shape[1]
            && tiling.columns.is_multiple_of(PAIRED_STEP)
            && !tiling.reads_codes();
        let is_common = matches!(plan.staged(access).engine, Engine::Tma { .. })
            && site.tma == Some(TmaRows::Span)
            && site.region == outline.dots[number].region
            && site.stageable.iter().flat_map(|it| &it.readers).all(is_along_columns);
        (fits && is_common && outline.is_always_shared(access, cx.schedule.cluster_axis)).then_some(access)
    };
    let tiled = plan.dots.iter().enumerate().filter_map(|(number, dot)| Some((number, dot.tiling.as_ref().ok()?)));
    let Some(loads) = tiled.map(halved).collect::<Option<Few<usize>>>() else { return };
    for load in loads {
        if let Route::Staged(Staged { buffer, is_halved: is_halved @ false, .. }) = &mut plan.accesses[load].route {
            plan.buffers[*buffer].rows /= 2;
            *is_halved = true;
        }
    }
    plan.dots.iter_mut().flat_map(|dot| &mut dot.tiling).for_each(|tiling| tiling.plan.is_paired = true);
}

impl KernelPlan {
    /// Whether its clusters are CTA pairs.
    pub fn is_paired(&self) -> bool {
        self.dots.iter().flat_map(|dot| &dot.tiling).any(|tiling| tiling.is_paired)
    }

    pub fn uses_tensor_memory(&self) -> bool {
        self.dots.iter().flat_map(|dot| &dot.tiling).any(|tiling| tiling.mma.uses_tensor_memory)
    }
}
