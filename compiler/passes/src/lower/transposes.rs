//! Finds the loads that a kernel transposes, and a layout in which both they and the stores of the result are coalesced.
//!
//! Each thread takes a small block of the tile, wide both ways, and transposes that in its registers. A warp's load and
//! its store then both cover runs of 64 bytes, with no trip through shared memory.

use crate::analysis::alignment::COPY_BYTES;
use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_ir::{Digit, Kernel, Layout, Op, Role, Type, Value};

/// The lanes side by side along a row of the loaded tile.
const LANES_ACROSS: u32 = 4;

/// A role with matrix instructions has none, since those decide its layouts.
pub fn transposed_loads(kernel: &Kernel, role: &Role, lanes: u32) -> FxHashMap<Value, Layout> {
    let (mut found, mut seen) = (FxHashMap::default(), FxHashSet::default());
    if kernel.ops(role.body).any(|op| op.matrix_operands().is_some()) {
        return found;
    }
    let transposed = |op: &Op| if let Op::Transpose { value, .. } = op { Some(*value) } else { None };
    let mut left: Vec<_> = kernel.ops(role.body).filter_map(transposed).collect();
    while let Some(value) = left.pop() {
        match kernel.op_of(value).filter(|_| seen.insert(value)) {
            Some(Op::Load(_)) => {
                found.extend(blocked(kernel.ty(value), lanes, role.warps).map(|layout| (value, layout)))
            }
            Some(op) if op.is_elementwise() => left.extend(op.operands()),
            _ => {}
        }
    }
    found
}

/// `None` unless the tile has two axes, and whole blocks of a warp.
fn blocked(Type { elem, shape }: &Type, lanes: u32, warps: u32) -> Option<Layout> {
    let (&[rows, columns], wide, down) = (&shape[..], COPY_BYTES / elem.bytes(), lanes / LANES_ACROSS) else {
        return None;
    };
    let high = wide / 2;
    if !rows.is_multiple_of(high * down) || !columns.is_multiple_of(wide * LANES_ACROSS) {
        return None;
    }
    let blocks = [rows / (high * down), columns / (wide * LANES_ACROSS)];
    let common = |a: u32, b: u32| (1..=a).rfind(|&part| a.is_multiple_of(part) && b.is_multiple_of(part));
    let warps_across = common(warps, blocks[1])?;
    let warps_down = common(warps / warps_across, blocks[0])?;
    let digits = |each, lane, warp: Digit, blocks: u32| {
        vec![Digit::register(each), lane, warp, Digit::register(blocks / warp.size)]
    };
    // Warps that would only repeat the others' work are better off in the default layout.
    (warps_down * warps_across == warps).then(|| {
        Layout::new(vec![
            digits(high, Digit::lane(down, LANES_ACROSS), Digit::warp(warps_down, warps_across), blocks[0]),
            digits(wide, Digit::lane(LANES_ACROSS, 1), Digit::warp(warps_across, 1), blocks[1]),
        ])
    })
}
