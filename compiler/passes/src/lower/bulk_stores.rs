//! Sends stores of accumulators through shared memory and bulk copies.
//!
//! A lane holds only two neighbours of an accumulator's row, so direct stores write fragments of sectors. Instead
//! each warp writes its own part piece by piece into its own slots, and a bulk copy takes each piece away while the
//! warp goes on: no warp waits for another, and the next tile starts before the stores have landed.

use crate::context::Context;
use crate::plan::copies::{buffer, engine_for, swizzle_for};
use crate::plan::tiling::Tiling;
use tilewright_ir::{BufferData, Engine, Facts, Index, Inst, Kernel, Op, Region, Role, Value, View};

pub fn use_bulk_stores(kernel: &mut Kernel, cx: Context, role: &Role) {
    let facts = Facts::of(kernel);
    let mut stores = Vec::new();
    stores_once_per_tile(kernel, role.body, 0, &mut stores);
    for inst in stores {
        let Op::Store(to, value) = kernel.insts[inst].op.clone() else { continue };
        // Nothing orders a bulk copy against other accesses.
        let accesses = kernel.ops(role.body).filter_map(Op::view).filter(|view| view.tensor == to.tensor).count();
        if accesses == 1
            && let Some(staging) = staging_for(kernel, &facts, cx, &to, value)
        {
            let staging = kernel.buffers.push(BufferData { slots: role.warps, ..staging });
            kernel.insts[inst].op = Op::BulkStore { to, value, staging };
        }
    }
}

/// Spends `spare` bytes on more than one slot for each warp, up to one for each piece. All blocks store at about the same time, so a piece
/// can wait long for the cache to take it, and a warp without a free slot waits with it.
pub fn deepen_staging(kernel: &mut Kernel, cx: Context, mut spare: u32) {
    for inst in kernel.walk(kernel.body) {
        let Op::BulkStore { value, staging, .. } = kernel.insts[inst].op else { continue };
        let elements = kernel.ty(value).elements() as u32;
        let (buffer, warps) = (&mut kernel.buffers[staging], cx.schedule.warps);
        let (pieces, each) = (elements / (buffer.rows * buffer.columns * warps), buffer.stride * warps);
        // Slots that cut the pieces evenly take turns from one tile to the next.
        let fits = |slots: &u32| (*slots == 2 || pieces.is_multiple_of(*slots)) && (slots - 1) * each <= spare;
        if let Some(slots) = (2..=pieces).rfind(fits) {
            (buffer.slots, spare) = (slots * warps, spare - (slots - 1) * each);
        }
    }
}

/// Collects the stores that are in no loop but the one over tiles.
fn stores_once_per_tile(kernel: &Kernel, region: Region, loops: u32, found: &mut Vec<Inst>) {
    for &inst in &kernel.regions[region].insts {
        let op = &kernel.insts[inst].op;
        let loops = loops + u32::from(matches!(op, Op::For { .. } | Op::Claim { .. }));
        found.extend(matches!(op, Op::Store(..)).then_some(inst));
        for inner in op.regions().into_iter().filter(|_| loops <= 1) {
            stores_once_per_tile(kernel, inner, loops, found);
        }
    }
}

/// The tiling whose accumulator has the layout of `value`, a 16-bit tile.
pub fn store_tiling(kernel: &Kernel, cx: Context, value: Value) -> Option<Tiling> {
    let (ty, depth) = (kernel.ty(value), cx.gpu.mma.first().filter(|_| cx.gpu.bulk_box > 0)?.depth);
    let tiling = cx.tiling(ty.elem.into(), ty.shape[..].try_into().ok()?, depth).ok()?;
    (ty.elem.bytes() == 2 && kernel.layout(value) == Some(&tiling.accumulator())).then_some(tiling)
}

fn staging_for(kernel: &Kernel, facts: &Facts, cx: Context, to: &View, value: Value) -> Option<BufferData> {
    let (tiling, elem) = (store_tiling(kernel, cx, value)?, kernel.ty(value).elem);
    let own = tiling.mma.rows / tiling.mma.warps;
    let along = swizzle_for(elem, tiling.group_columns())? / elem.bytes();
    // Threads store the piece in which the rows end.
    let mut to = to.clone();
    if let Some(Index::Span { end, .. }) = to.index.iter_mut().find(|index| !matches!(index, Index::At(_))) {
        *end = None;
    }
    let piece = if tiling.swap { [along, own] } else { [own, along] };
    // A bulk store cannot start at a negative index, so such a piece must lie wholly outside and be skipped.
    let starts = to.index.iter().filter_map(|index| match index {
        Index::Span { start, .. } => Some(facts.get(*start)),
        _ => None,
    });
    let skippable = starts.zip(piece).all(|(start, size)| start.min >= 0 || start.is_multiple_of(size));
    let staging = buffer(elem, piece[0], piece[1], piece[1] * elem.bytes());
    (skippable && matches!(engine_for(kernel, facts, cx.gpu, &to, &staging), Engine::Bulk { .. })).then_some(staging)
}
