//! The most that a tile-level kernel must hold in registers at once.
//!
//! An assembler interleaves elementwise operations, so their temporaries take few registers. Whole tiles must exist only
//! where the threads meet or a value leaves them: at reductions, dots, stores and the edges of regions.

use crate::analysis::order::Order;
use cranelift_entity::SecondaryMap;
use tilewright_ir::{Def, Elem, Inst, Kernel, Op, Value};

#[derive(Clone, Copy, Debug, Default)]
pub struct Peak {
    /// 32-bit words, in all threads together.
    pub words: u64,
    /// The line of the largest tile that a thread holds.
    pub line: u32,
}

/// `is_elsewhere` says which tiles never are in registers as a whole.
pub fn peak(kernel: &Kernel, order: &Order, is_elsewhere: impl Fn(Value) -> bool) -> Peak {
    let home = |value| match kernel.def(value) {
        Def::Result(inst, _) => order.region(inst),
        Def::Param(region, _) => region,
    };
    // A broadcast or a transpose is only another name for its operand's registers.
    let root = |mut value| {
        while let Some(&(Op::Broadcast { value: source, .. } | Op::Transpose { value: source, .. })) =
            kernel.op_of(value)
        {
            value = source;
        }
        value
    };
    let words = |value| {
        let ty = kernel.ty(value);
        let is_free = is_elsewhere(value) || matches!(kernel.op_of(value), Some(Op::Iota));
        if is_free {
            0
        } else {
            ty.elements() * u64::from(if ty.elem == Elem::Bool { 1 } else { 2 * ty.elem.bytes() }) / 8
        }
    };
    // A value counts at the places from its start up to its end. One that an instruction only consumes does not count there.
    let mut ends = SecondaryMap::<Value, u32>::new();
    let mut note = |value, user: Inst, lasts: bool| {
        let value = root(value);
        let around = order.outermost_loop(kernel, user, home(value));
        let end = around.map_or(order.span(user).start + u32::from(lasts), |around| order.span(around).end);
        ends[value] = ends[value].max(end);
    };
    for &inst in &order.insts {
        let op = &kernel.insts[inst].op;
        op.operands().into_iter().for_each(|value| note(value, inst, op.writes_tensor()));
        for region in op.regions() {
            let Some(&last) = kernel.regions[region].insts.last() else { continue };
            kernel.regions[region].yields.iter().for_each(|&value| note(value, last, true));
        }
    }
    let (mut changes, mut largest) = (vec![0i64; order.insts.len() + 1], (0, 0));
    for (value, &end) in ends.iter().filter(|(_, end)| **end > 0) {
        let (start, owner) = match kernel.def(value) {
            Def::Result(inst, _) => {
                (order.span(inst).end - 1 + u32::from(!kernel.insts[inst].op.regions().is_empty()), inst)
            }
            Def::Param(region, _) => {
                order.owner(region).map(|owner| (order.span(owner).start, owner)).expect("it has one")
            }
        };
        changes[start.min(end) as usize] += words(value).cast_signed();
        changes[end as usize] -= words(value).cast_signed();
        largest = largest.max((words(value), u32::MAX - kernel.insts[owner].line.0));
    }
    let counts = |op: &Op| {
        matches!(op, Op::Reduce { .. } | Op::Scan { .. } | Op::Dot { .. } | Op::For { .. } | Op::If { .. })
            || op.writes_tensor()
    };
    let live = changes.iter().scan(0, |live, change| {
        *live += change;
        Some(*live)
    });
    let most = live.zip(&order.insts).filter(|&(_, &inst)| counts(&kernel.insts[inst].op)).map(|(live, _)| live).max();
    Peak { words: most.unwrap_or(0).cast_unsigned(), line: if largest.0 > 0 { u32::MAX - largest.1 } else { 0 } }
}
