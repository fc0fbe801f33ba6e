//! Keeps the plan's realigned accesses only where their layouts gain by it. The others stay narrow, and coalesce across lanes.

use crate::analysis::alignment::COPY_BYTES;
use crate::context::Context;
use crate::plan::buffers::copy_layout;
use tilewright_ir::{Digit, InstData, Kernel, Layout, Line, Op, Owner, Partition, Tensor};

/// A unit must have at least this many bytes, and replace at least this many narrow accesses.
const LEAST_UNIT_BYTES: u32 = 8;
const LEAST_GAIN: u32 = 4;

/// An access as the source has it: its line, its tensor, and whether it writes.
pub type SourceAccess = (Line, Tensor, bool);

/// Gives the accesses that stay narrow.
pub fn confirm_realignment(kernel: &mut Kernel, cx: Context, partition: &Partition) -> Vec<SourceAccess> {
    let mut narrow = Vec::new();
    for inst in kernel.walk(partition.body) {
        let data = &kernel.insts[inst];
        let Some(view) = data.op.view().filter(|view| view.mode.is_realigned) else { continue };
        if gains(kernel, cx, partition, data) != Some(true) {
            narrow.push((data.line, view.tensor, data.op.writes_tensor()));
            kernel.insts[inst].op.view_mut().expect("it has one").mode.is_realigned = false;
        }
    }
    narrow
}

/// The elements of the aligned accesses that a thread's run along the last axis is made of.
pub fn realigned_unit(layout: &Layout, element_bytes: u32) -> u32 {
    1 << (layout.run(layout.rank() - 1) | (COPY_BYTES / element_bytes)).trailing_zeros()
}

fn gains(kernel: &Kernel, cx: Context, partition: &Partition, inst: &InstData) -> Option<bool> {
    let view = inst.op.view()?;
    let layout = match inst.op {
        Op::Load(_) => kernel.layout(inst.results[0])?.clone(),
        Op::Store(_, value) => kernel.layout(value)?.clone(),
        Op::Copy { to, .. } => {
            copy_layout(&kernel.buffers[to.buffer], kernel.view_type(view).shape.len(), cx.gpu, partition.warps)
        }
        _ => return None,
    };
    let (last, bytes, width) = (layout.rank() - 1, kernel.tensors[view.tensor].elem.bytes(), view.mode.width);
    let (run, unit) = (layout.run(last), realigned_unit(&layout, bytes));
    let suits = match inst.op {
        // It loads one unit more than its run.
        Op::Load(_) => run > 2 * width * (run / unit + 1),
        // It takes words from the next lane.
        Op::Store(..) => matches!(layout.digits(last), [_, Digit { owner: Owner::Lane { .. }, .. }, ..]),
        _ => true,
    };
    Some(suits && unit * bytes >= LEAST_UNIT_BYTES && unit >= LEAST_GAIN * width)
}
