//! Gives each load and store its route, its copy engine and its width.
//!
//! A load is staged if matrix instructions can read it where it lands, or if a dot of the same region needs it in registers,
//! where waiting for it would stall them. Without a producer, what passes through registers can be converted or transposed on
//! its way. That is done once for the block, and not by each warp that reads it.

use super::buffers::{buffer, buffer_for_threads, swizzle_for};
use super::dots::{direct_readers, stored_row};
use super::shared_memory::ALWAYS;
use super::{AccessPlan, DotPlan, KernelPlan, Route, Staged};
use crate::analysis::alignment::COPY_BYTES;
use crate::analysis::outline::{AccessSite, Outline, Reader, Stageable, TmaRows, is_tf32};
use crate::context::Context;
use crate::{Gpu, NativePath};
use std::borrow::Cow;
use tilewright_ir::{AccessMode, BufferData, Engine, Inst, Op};

/// Accesses of this many bytes or fewer are worth realigning, in rows of at least this many.
const NARROW_BYTES: u32 = 4;
const LEAST_ROW_BYTES: u32 = 64;

/// A shorter row would be mostly padding.
const LEAST_TDM_ROW: u32 = 64;

/// A box must cover whole periods of the swizzle.
const LEAST_RUN: u32 = 8;
/// The rows that one `gather4` takes from a matrix.
const GATHERED_ROWS: u32 = 4;
/// The rows of one `stmatrix`.
const PIECE_ROWS: u32 = 16;

/// Gives every access its mode, and stages the loads that gain by it, but for the `streamed` ones.
pub fn route_loads(plan: &mut KernelPlan, outline: &Outline, cx: Context, streamed: &[Inst]) {
    // The wait for an asynchronous copy would also wait for the weights that are in flight.
    let gpu = &*match streamed {
        [] => Cow::Borrowed(cx.gpu),
        _ => Cow::Owned(Gpu { async_bytes: &[], has_tdm: false, ..cx.gpu.clone() }),
    };
    let mut largest: Vec<_> =
        outline.accesses.iter().filter(|site| plan.unstaged > 0 && site.stageable.is_some()).collect();
    largest.sort_by_key(|site| std::cmp::Reverse(site.ty.elements() * u64::from(site.ty.elem.bytes())));
    largest.truncate(plan.unstaged);
    for site in &outline.accesses {
        let is_streamed = streamed.contains(&site.inst);
        let has_room = !is_streamed && largest.iter().all(|other| other.inst != site.inst);
        let staged =
            site.stageable.as_ref().filter(|_| has_room).and_then(|load| stage(plan, outline, gpu, site, load));
        let (engine, bytes) = (staged.map(|staged| staged.engine), site.ty.elem.bytes());
        let is_realigned = site.misalignment.is_some()
            && site.width * bytes <= NARROW_BYTES
            && site.ty.shape.last().is_some_and(|&len| len * bytes >= LEAST_ROW_BYTES)
            && engine.is_none_or(|engine| engine == Engine::Threads)
            && !matches!(outline.kernel.insts[site.inst].op, Op::Atomic(..));
        let evicts_first =
            is_streamed || (cx.schedule.stream == 1 && site.is_weight && matches!(engine, Some(Engine::Tma { .. })));
        let (run, is_scattered) = match (site.tma, engine) {
            (Some(TmaRows::Runs(..LEAST_RUN)), Some(Engine::Tma { .. })) => (GATHERED_ROWS, true),
            (Some(TmaRows::Runs(run)), Some(Engine::Tma { .. })) => (run.min(cx.gpu.lanes), false),
            _ => (1, false),
        };
        let mode = AccessMode { width: site.width, is_realigned, evicts_first, run, is_scattered };
        let route = staged.map_or(if is_streamed { Route::Streamed } else { Route::Direct }, Route::Staged);
        plan.accesses.push(AccessPlan { inst: site.inst, mode, route });
    }
}

fn stage(plan: &mut KernelPlan, outline: &Outline, gpu: &Gpu, site: &AccessSite, load: &Stageable) -> Option<Staged> {
    let (value, elem) = (outline.kernel.insts[site.inst].results[0], outline.kernel.ty(load.tile).elem);
    let is_folded = site.ty.shape.len() > 2;
    let for_instructions = |is_transposed: bool| {
        let swizzle = direct_readers(load, &plan.dots)
            .iter()
            .map(|&reader| swizzle_for_reader(&plan.dots, outline, reader, is_transposed))
            .min()??;
        let [rows, columns] =
            [is_transposed, !is_transposed].map(|axis| outline.kernel.ty(load.tile).shape[usize::from(axis)]);
        Some((buffer(elem, rows, columns, swizzle), load.tile, is_transposed, false))
    };
    let for_threads = || {
        let is_wanted = plan.dots[load.wanted_by?].tiling.is_ok() && !is_folded;
        is_wanted.then(|| (buffer_for_threads(&site.ty), value, false, true))
    };
    let turned = || (!gpu.specializes_warps).then(|| for_instructions(true))?;
    let (data, tile, is_transposed, is_read_back) = for_instructions(false).or_else(turned).or_else(for_threads)?;
    // The instruction truncates to TF32 itself.
    let is_converted = tile != value && !is_folded && !is_tf32(outline.kernel, tile);
    let engine = if is_transposed || is_converted { Engine::Threads } else { engine_for(site, gpu, &data) };
    if is_folded && engine != (Engine::Tma { multicast: false }) {
        return None;
    }
    // TDM cannot swizzle, so padding moves each row to other banks.
    let data = BufferData { pad: if engine == Engine::Tdm { COPY_BYTES } else { 0 }, ..data };
    Some(Staged {
        buffer: plan.add_buffer(data, ALWAYS),
        engine,
        is_read_back,
        tile,
        is_converted,
        is_transposed,
        is_halved: false,
    })
}

/// The widest swizzle with which a dot can read its operand from shared memory, if it can. `is_transposed` says that the buffer
/// holds the transpose of what is loaded.
fn swizzle_for_reader(
    dots: &[DotPlan],
    outline: &Outline,
    Reader { dot, side }: Reader,
    is_transposed: bool,
) -> Option<u32> {
    let (tiling, site) = (dots[dot].tiling.as_ref().ok()?, &outline.dots[dot]);
    let (swizzle, own_side) = (|columns| swizzle_for(site.elem, columns), tiling.operand_on(side));
    // No instruction may start in the middle of a panel that runs along its rows or columns.
    match site.operands[side].1 != is_transposed {
        // Padding would lie outside the buffer.
        _ if tiling.shape[own_side] != site.shape[side] || tiling.depth != site.depth => None,
        false => {
            let (elem, depth) = stored_row(tiling, site, side);
            swizzle_for(elem, depth)
        }
        true if !tiling.mma.flexible => None,
        true if !tiling.mma.is_async() => swizzle(site.shape[side]),
        true => swizzle([tiling.rows, tiling.columns][own_side]),
    }
}

/// The fastest engine that can copy between a view and a buffer.
fn engine_for(site: &AccessSite, gpu: &Gpu, buffer: &BufferData) -> Engine {
    let (widest, unit) = (site.width * site.ty.elem.bytes(), buffer.swizzle.min(COPY_BYTES));
    let in_order = || widest >= unit && buffer.panel_bytes() >= unit * gpu.lanes;
    let suits_tma = site.tma.is_some_and(|rows| match rows {
        TmaRows::Span | TmaRows::Ragged => true,
        TmaRows::Runs(run) => {
            run >= LEAST_RUN || (site.tensor_rank == 2 && gpu.paths.contains(&NativePath::GatheredRows))
        }
        TmaRows::Folded(_) => buffer.rows <= gpu.tma_box,
    });
    if !gpu.async_bytes.contains(&widest.min(unit)) || (gpu.async_in_lane_order && !in_order()) {
        Engine::Threads
    } else if gpu.has_tdm && widest == COPY_BYTES && buffer.swizzle >= LEAST_TDM_ROW && site.is_box {
        Engine::Tdm
    } else if gpu.tma_box > 0 && widest == COPY_BYTES && buffer.swizzle > COPY_BYTES && suits_tma {
        Engine::Tma { multicast: false }
    } else {
        Engine::Async
    }
}

/// Sends stores of 16-bit accumulators through shared memory and TMA.
///
/// A lane holds only two neighbours of an accumulator's row, so direct stores write fragments of sectors. Instead each warp
/// writes its own part piece by piece into its own slots, and TMA takes each piece away while the warp goes on. No warp waits
/// for another, and the next tile starts before the stores have landed.
pub fn route_stores(plan: &mut KernelPlan, outline: &Outline, cx: Context) {
    let has_room = !plan.is_tight;
    for (number, site) in outline.accesses.iter().enumerate().filter(|_| cx.gpu.tma_box > 0 && has_room) {
        let Some((dot, starts)) = site.accumulator.as_ref().filter(|_| site.ty.elem.bytes() == 2) else { continue };
        let (Ok(tiling), elem) = (plan.dots[*dot].tiling.clone(), site.ty.elem) else { continue };
        // Padding would be stored too.
        let is_whole = (0..2).all(|side| tiling.shape[side] == outline.dots[*dot].shape[tiling.operand_on(side)]);
        let Some(swizzle) = swizzle_for(elem, tiling.group_columns()).filter(|_| is_whole) else { continue };
        let (own, along) = (PIECE_ROWS, swizzle / elem.bytes());
        let piece = if tiling.swap { [along, own] } else { [own, along] };
        // A TMA store cannot start at a negative index, so such a piece must lie wholly outside and be skipped. Only along the
        // first span can threads store a piece that is cut.
        let sides = match site.tma {
            Some(TmaRows::Folded(inner)) if piece[0].is_multiple_of(inner) => vec![piece[0] / inner, inner, piece[1]],
            Some(TmaRows::Folded(inner)) if inner.is_multiple_of(piece[0]) => vec![1, piece[0], piece[1]],
            Some(TmaRows::Span) => piece.to_vec(),
            _ => continue,
        };
        let is_skippable =
            starts.iter().zip(sides).skip(1).all(|(start, size)| start.min >= 0 || start.is_multiple_of(size));
        let data = BufferData { slots: cx.schedule.warps, ..buffer(elem, piece[0], piece[1], piece[1] * elem.bytes()) };
        if is_skippable && matches!(engine_for(site, cx.gpu, &data), Engine::Tma { .. }) {
            plan.accesses[number].route = Route::Tma { staging: plan.add_buffer(data, ALWAYS), plan: tiling.plan };
        }
    }
}
