//! Finds the loads that a kernel transposes, and a layout in which they are coalesced.
//!
//! The tile then goes through shared memory, so that its store is coalesced too. Each thread loads a small block that is wide
//! both ways, and so writes whole vectors there as well.

use crate::analysis::alignment::COPY_BYTES;
use crate::context::Context;
use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_ir::{Digit, Kernel, Layout, Op, Partition, Type, Value};

/// The most lanes side by side along a row of the loaded tile.
const LANES_ACROSS: u32 = 16;

/// A partition with matrix instructions has none, since those decide its layouts.
pub fn transposed_loads(kernel: &Kernel, cx: Context, partition: &Partition) -> FxHashMap<Value, Layout> {
    let (mut found, mut seen) = (FxHashMap::default(), FxHashSet::default());
    if kernel.ops(partition.body).any(|op| op.matrix_operands().is_some() || matches!(op, Op::BlockScaledMma { .. })) {
        return found;
    }
    let transposed = |op: &Op| if let Op::Transpose { value, .. } = op { Some(*value) } else { None };
    let mut left: Vec<_> = kernel.ops(partition.body).filter_map(transposed).collect();
    while let Some(value) = left.pop() {
        match kernel.op_of(value).filter(|_| seen.insert(value)) {
            Some(Op::Load(_)) => {
                found.extend(layout(kernel.ty(value), cx, partition.warps).map(|layout| (value, layout)))
            }
            Some(op) if op.is_elementwise() => left.extend(op.operands()),
            _ => {}
        }
    }
    found
}

/// `None` unless the tile has two axes and a vector for each thread. A smaller one is loaded in the layout of its user.
fn layout(ty: &Type, cx: Context, warps: u32) -> Option<Layout> {
    let (&[rows, columns], wide) = (&ty.shape[..], COPY_BYTES / ty.elem.bytes()) else { return None };
    if ty.elements() < u64::from(wide * cx.gpu.lanes * warps) || rows.min(columns) < wide {
        return None;
    }
    let across = 1 << ((columns / wide) | LANES_ACROSS).trailing_zeros();
    let mut heights = (1..=wide.ilog2()).rev().map(|bits| 1 << bits);
    let blocked =
        heights.find_map(|high| blocked([rows, columns], [high, wide], [cx.gpu.lanes / across, across], warps));
    Some(blocked.unwrap_or_else(|| cx.default_layout(&ty.shape, warps)))
}

/// Each thread has a `block` of neighbours, and a warp has `lanes` of those down and across. `None` unless all warps get
/// equal numbers of whole blocks.
fn blocked(shape: [u32; 2], block: [u32; 2], lanes: [u32; 2], warps: u32) -> Option<Layout> {
    let count = |axis: usize| {
        Some(block[axis] * lanes[axis]).filter(|&it| shape[axis].is_multiple_of(it)).map(|it| shape[axis] / it)
    };
    let counts = [count(0)?, count(1)?];
    let common = |a: u32, b: u32| (1..=a).rfind(|&part| a.is_multiple_of(part) && b.is_multiple_of(part));
    let warps_across = common(warps, counts[1])?;
    let warps_down = common(warps / warps_across, counts[0]).filter(|down| down * warps_across == warps)?;
    let digits = |axis: usize, lane_stride, warp: Digit| {
        let lane = Digit::lane(lanes[axis], lane_stride);
        vec![Digit::register(block[axis]), lane, warp, Digit::register(counts[axis] / warp.size)]
    };
    let rows = digits(0, lanes[1], Digit::warp(warps_down, warps_across));
    Some(Layout::new(vec![rows, digits(1, 1, Digit::warp(warps_across, 1))]))
}
