//! Selects each dot's matrix instruction, and where that finds its operands.

use super::buffers::{buffer, swizzle_for};
use super::tiling::Tiling;
use super::{DotPlan, KernelPlan, Place};
use crate::Refusal;
use crate::analysis::outline::{DotSite, Outline, Reader, Stageable};
use crate::context::Context;
use tilewright_ir::Elem;

/// The most products that one thread takes on in a dot without matrix instructions.
const MAX_PRODUCTS: u64 = 512;

pub fn select_instructions(outline: &Outline, cx: Context) -> Result<Vec<DotPlan>, Refusal> {
    let large = large_tilings(outline, cx);
    let select = |(number, site): (usize, &DotSite)| {
        let tiling = |numbers| cx.tiling(numbers, site.shape, site.depth, site.scaling.is_some());
        let tiling = match site.narrower.filter(|&numbers| cx.gpu.instruction(numbers).is_some()).map(tiling) {
            _ if let Some(large) = &large => Ok(large[number].clone()),
            // Decoded codes may still fit the instruction for `bf16`.
            Some(narrow) if narrow.is_ok() || site.elem == Elem::F32 => narrow,
            _ => tiling(site.elem.into()),
        };
        let (&DotSite { inst, elem, shape: [m, n], depth, .. }, warps) = (site, cx.schedule.warps);
        let (products, most) = (site.products(), MAX_PRODUCTS * u64::from(warps * cx.gpu.lanes));
        if let (Err(why), true) = (&tiling, products > most) {
            let reason = format!(
                "cannot multiply [{m}, {depth}] {elem} by [{depth}, {n}] {elem}: {why}, and without it {warps} warps take at \
                 most {most} products, not {products}"
            );
            return Err(Refusal {
                fields: &["warps", "swap", "across"],
                ..Refusal::at(outline.kernel.insts[inst].line, reason)
            });
        }
        let scaling = site.scaling.filter(|_| tiling.is_ok());
        let is_scaled = tiling.as_ref().is_ok_and(|tiling| scaling.is_some() || tiling.mma.short_sums);
        Ok(DotPlan {
            inst,
            tiling,
            operands: [Place::Registers; 2],
            scaling,
            is_scaled,
            takes_sums: site.takes_sums,
            is_reduced: site.is_reduced,
            is_late: false,
        })
    };
    outline.dots.iter().enumerate().map(select).collect()
}

/// Where one dot feeds another, the arithmetic between them bounds the speed, and a larger instruction leaves more of the issue slots
/// to that. The dots must agree, so all take it, if each warp then has whole rows of its own.
fn large_tilings(outline: &Outline, cx: Context) -> Option<Vec<Tiling>> {
    let large = |site: &DotSite| {
        let second = cx.gpu.forms(site.elem.into()).nth(1);
        let (instruction, _) = second.filter(|(_, mma)| site.narrower.is_none() && !mma.is_async())?;
        let tiling = cx.tiling_with(instruction, site.shape, site.depth, site.scaling.is_some()).ok()?;
        (!tiling.swap && tiling.shape == site.shape && tiling.groups[1] == 1).then_some(tiling)
    };
    outline.dots.iter().any(|site| site.takes_sums[0]).then(|| outline.dots.iter().map(large).collect())?
}

/// The dots whose instructions could read a load where it lands: as it is, or as the codes of their operand.
pub fn direct_readers<'s>(load: &'s Stageable, dots: &[DotPlan]) -> &'s [Reader] {
    let reads_codes = |reader: &Reader| dots[reader.dot].tiling.as_ref().is_ok_and(Tiling::reads_codes);
    load.codes.as_ref().map(|codes| &codes.readers).filter(|all| all.iter().all(reads_codes)).unwrap_or(&load.readers)
}

/// The type and the number of the elements in a row of an operand, as an instruction reads it from shared memory.
pub fn stored_row(tiling: &Tiling, site: &DotSite, side: usize) -> (Elem, u32) {
    match tiling.mma.operand.blocks().filter(|_| tiling.reads_codes()).map(|(bits, _)| bits[side]) {
        Some(4) => (Elem::U8, site.depth / 2),
        Some(_) => (Elem::E4m3, site.depth),
        None => (site.elem, site.depth),
    }
}

/// Comes after the loads have their routes.
pub fn place_operands(plan: &mut KernelPlan, outline: &Outline) {
    for (access, site) in outline.accesses.iter().enumerate() {
        let Some((staged, load)) = plan.accesses[access].staged().zip(site.stageable.as_ref()) else { continue };
        for &Reader { dot, side } in direct_readers(load, &plan.dots).iter().filter(|_| !staged.is_read_back) {
            let transposed = outline.dots[dot].operands[side].1 != staged.is_transposed;
            plan.dots[dot].operands[side] = Place::Staged { access, transposed };
        }
    }
    for (number, site) in outline.dots.iter().enumerate() {
        let Some(tiling) = plan.dots[number].tiling.clone().ok().filter(|tiling| tiling.mma.is_async()) else {
            continue;
        };
        // Only the operand along the instruction's rows can come from registers, and not in every type.
        for side in (0..2).filter(|&side| !(tiling.mma.flexible && tiling.operand_on(side) == 0)) {
            if plan.dots[number].operands[side] == Place::Registers {
                // A thread's neighbours lie along the tile's last axis, or along its first in a swapped accumulator.
                let runs_along_rows = site.operands[side].1 != (tiling.swap && site.takes_sums[side]);
                let turned = swizzle_for(site.elem, [tiling.rows, tiling.columns][tiling.operand_on(side)]);
                let turned = turned.filter(|_| runs_along_rows && tiling.mma.flexible);
                let data = turned
                    .map(|swizzle| buffer(site.elem, site.depth, site.shape[side], swizzle))
                    .unwrap_or_else(|| {
                        let (elem, depth) = stored_row(&tiling, site, side);
                        let swizzle = swizzle_for(elem, depth).expect("an instruction's depth is whole panels");
                        buffer(elem, site.shape[side], depth, swizzle)
                    });
                let before = site.invariant_in[side];
                let buffer = plan.add_buffer(data, outline.order.span(before.unwrap_or(site.runs_at())));
                plan.dots[number].operands[side] = Place::Stored { buffer, transposed: turned.is_some(), before };
            }
        }
    }
}
