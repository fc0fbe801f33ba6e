//! Sends weights straight from memory to the registers of the matrix instructions, for `stream=1`.
//!
//! With few rows, each row of a weight is multiplied by one warp, once. Shared memory would only add a write and a read, and
//! limit the bytes in flight. K may be permuted if A and B agree, so a lane loads 16 neighbouring bytes, and weights need no repacking.

use super::{KernelPlan, LoopPlan, Overlap, Route};
use crate::analysis::alignment::COPY_BYTES;
use crate::analysis::outline::{AccessSite, Codes, Outline, Reader, StreamSite};
use crate::context::Context;
use tilewright_ir::{Few, Inst, Op};

/// Chooses the loads, and lengthens the runs along K of the dots that decode them. Comes before the other loads have their routes.
pub fn stream_weights(plan: &mut KernelPlan, outline: &Outline, cx: Context) -> Few<Inst> {
    let mut streamed = Few::new();
    for site in outline.accesses.iter().filter(|_| cx.schedule.stream == 1 && !cx.gpu.deals_pairs()) {
        let Some((readers, run)) = readers_of(outline, site) else { continue };
        let is_own = |&Reader { dot, side }: &Reader| {
            let (Ok(tiling), user) = (&plan.dots[dot].tiling, &outline.dots[dot]) else { return false };
            let (own, sharers) = (tiling.operand_on(side), tiling.mma.fragments.map_or(1, |it| it.sharers.size));
            let fits = tiling.shape[own] == user.shape[side] && user.depth.is_multiple_of(run * sharers);
            fits && tiling.groups[1 - own] == 1
                && user.region == site.region
                && !user.operands[side].1
                && user.takes_sums == [false; 2]
        };
        if readers.is_empty() || !readers.iter().all(is_own) {
            continue;
        }
        for reader in readers {
            let tiling = plan.dots[reader.dot].tiling.iter_mut();
            for tiling in tiling.filter(|it| it.mma.operand.blocks().is_none()) {
                tiling.plan.run = tiling.plan.run.max(Some(run));
            }
        }
        streamed.push(site.inst);
    }
    streamed
}

/// For a weight that could be loaded a step ahead, or needs no such thing: the dots that take it, and the numbers in 16 of its bytes.
fn readers_of<'a>(outline: &Outline, site: &'a AccessSite) -> Option<(&'a [Reader], u32)> {
    let is_wide = site.width * site.ty.elem.bytes() == COPY_BYTES && site.ty.shape.len() == 2;
    let (kernel, owner) = (outline.kernel, outline.order.owner(site.region));
    let has_steps =
        |inst: Inst| matches!(kernel.insts[inst].op, Op::For { count, .. } if kernel.constant(count) != Some(1.into()));
    let can_move =
        !owner.is_some_and(has_steps) || outline.streams.iter().any(|stream| stream.movable.contains(&site.inst));
    let load = site.stageable.as_ref().filter(|_| site.is_weight && site.is_near && is_wide && can_move)?;
    Some(match &load.codes {
        Some(Codes { readers, pack }) => (readers, site.width * pack),
        None => (&load.readers, site.width),
    })
}

/// Has each streamed weight loaded again as soon as its dots are done with it.
pub fn reload_ahead(plan: &mut KernelPlan, outline: &Outline) {
    let streamed = plan.accesses.iter().filter(|access| matches!(access.route, Route::Streamed));
    let streamed: Few<Inst> = streamed.map(|access| access.inst).collect();
    for StreamSite { inst, movable, .. } in &outline.streams {
        let loads: Few<Inst> = movable.iter().copied().filter(|load| streamed.contains(load)).collect();
        if !loads.is_empty() {
            plan.loops.retain(|it| it.inst != *inst || !matches!(it.overlap, Overlap::LoadsAhead(_)));
            plan.loops.push(LoopPlan { inst: *inst, overlap: Overlap::LoadsAhead(loads) });
        }
    }
}
