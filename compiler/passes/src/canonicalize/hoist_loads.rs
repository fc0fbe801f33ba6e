//! Moves the loads of a dot out of an `if` in a loop, so that the same warps can copy them some steps ahead.
//!
//! ```text
//! for k { if c { acc += load a[m, k] @ .. } }    =>    for k { x = load a[where(c, m, FAR), k]; if c { acc += x @ .. } }
//! ```
//!
//! Where the branch is not taken, the load is out of bounds, and so reads no memory.

use crate::analysis::dependence::Dependents;
use crate::analysis::order::Order;
use crate::edit::{rebuild, written_tensors};
use rustc_hash::FxHashSet;
use tilewright_ir::{Builder, Index, Inst, Kernel, MAX_DIM, Op, Region, Value};

pub fn hoist_loads(kernel: &mut Kernel) {
    if !kernel.ops(kernel.body).any(|op| matches!(op, Op::If { .. })) {
        return;
    }
    let (order, written) = (Order::of(kernel), written_tensors(kernel));
    let is_source =
        |op: &Op| matches!(op, Op::Dot { .. }) || op.view().is_some_and(|view| written.contains(&view.tensor));
    let sources = order.insts.iter().map(|&inst| &kernel.insts[inst]).filter(|data| is_source(&data.op));
    let computed = Dependents::of(kernel, sources.flat_map(|data| data.results.clone()));
    for region in kernel.nested_regions(kernel.body).into_iter().rev() {
        rebuild(kernel, region, |b, inst| {
            if let Op::If { condition, then, otherwise } = b.kernel.insts[inst].op
                && order.loops_around(b.kernel, inst).next().is_some()
                && !computed.reach(b.kernel, inst)
            {
                hoist(b, &computed, then, (condition, true));
                hoist(b, &computed, otherwise, (condition, false));
            }
            b.append(inst);
        });
    }
}

/// Appends the loads of a branch's dots, with all that their addresses need of it.
fn hoist(b: &mut Builder, computed: &Dependents, branch: Region, taken: (Value, bool)) {
    let kernel = &*b.kernel;
    if kernel.ops(branch).any(|op| matches!(op, Op::For { .. })) {
        return;
    }
    let is_dot = |op: &&Op| matches!(op, Op::Dot { .. });
    let mut wanted: FxHashSet<Value> =
        kernel.ops(branch).filter(is_dot).flat_map(|op| op.operands().into_iter().take(2)).collect();
    // A scale is multiplied in after its dot.
    let is_product = |value: &Value| matches!(kernel.op_of(*value), Some(Op::Dot { .. }));
    let scaled =
        |op: &Op| if let Op::Fma(x, y, _) = *op { Some([x, y]).filter(|it| it.iter().any(is_product)) } else { None };
    wanted.extend(kernel.ops(branch).filter_map(scaled).flatten());
    let inner =
        kernel.regions[branch].insts.iter().map(|&inst| &kernel.insts[inst]).filter(|it| !it.op.regions().is_empty());
    let branching = Dependents::within(kernel, branch, inner.flat_map(|data| data.results.clone()));
    let (mut addresses, mut moved, mut kept) = (FxHashSet::default(), Vec::<Inst>::new(), Vec::new());
    for &inst in kernel.regions[branch].insts.iter().rev() {
        let data = &kernel.insts[inst];
        let is_among = |values: &FxHashSet<Value>| data.results.iter().any(|result| values.contains(result));
        let can_move = |&result: &Value| !computed.contain(result) && !branching.contain(result);
        if is_among(&addresses)
            || (is_among(&wanted) && matches!(data.op, Op::Load(_)) && data.results.iter().all(can_move))
        {
            addresses.extend(data.op.operands());
            moved.push(inst);
        } else {
            wanted.extend(
                data.op.operands().into_iter().filter(|_| is_among(&wanted) && !is_dot(&&data.op)).collect::<Vec<_>>(),
            );
            kept.push(inst);
        }
    }
    kept.reverse();
    b.kernel.regions[branch].insts = kept;
    for inst in moved.into_iter().rev() {
        mask(b, inst, taken);
        b.append(inst);
    }
}

fn mask(b: &mut Builder, load: Inst, (condition, side): (Value, bool)) {
    let Op::Load(mut view) = b.kernel.insts[load].op.clone() else { return };
    // One position is cheaper to change than a tile of them.
    let Some(index) = view.index.iter_mut().min_by_key(|index| matches!(index, Index::Gather(_))) else { return };
    let (Index::At(first) | Index::Span { start: first, .. } | Index::Gather(first)) = index;
    let shape = b.ty(*first).shape;
    let (condition, far) = (b.broadcast(condition, &[], &shape), b.splat(MAX_DIM.cast_signed(), &shape));
    *first = if side { b.select(condition, *first, far) } else { b.select(condition, far, *first) };
    b.kernel.insts[load].op = Op::Load(view);
}
