//! Keeps a tile's accesses to one tensor in program order. Different threads may touch the same element, so a
//! barrier goes between two accesses of which either writes.
//!
//! One thread signals or waits for all, so a barrier also goes before a signal and after a wait.

use crate::edit::{rebuild, tiles};
use crate::plan::{KernelPlan, Route};
use std::collections::BTreeSet;
use tilewright_ir::{AtomicOp, Inst, Kernel, Op, Region, Tensor};

/// The tensors touched since the last barrier, each with whether it was written.
type Touched = BTreeSet<(Tensor, bool)>;

pub fn order_accesses(kernel: &mut Kernel, plan: &KernelPlan) {
    // A store by TMA never meets its own earlier steps.
    let by_tma: Vec<_> =
        plan.accesses.iter().filter(|it| matches!(it.route, Route::Tma { .. })).map(|it| it.inst).collect();
    if let Some((.., body)) = tiles(kernel) {
        order(kernel, body, &by_tma, &mut Touched::new());
    }
}

fn access(op: &Op) -> Option<(Tensor, bool)> {
    op.view().map(|view| (view.tensor, op.writes_tensor()))
}

fn order(kernel: &mut Kernel, region: Region, by_tma: &[Inst], touched: &mut Touched) {
    rebuild(kernel, region, |b, inst| {
        let op = b.kernel.insts[inst].op.clone();
        if let Some((tensor, writes)) = access(&op) {
            let releases = matches!(op, Op::Atomic(_, _, AtomicOp::Signal));
            if releases || touched.contains(&(tensor, true)) || (writes && touched.contains(&(tensor, false))) {
                b.effect(Op::Barrier);
                touched.clear();
            }
            touched.insert((tensor, writes));
        }
        let before = touched.clone();
        for inner in op.regions() {
            let mut inside = before.clone();
            if matches!(op, Op::For { .. }) {
                let steps = b.kernel.walk(inner).into_iter().filter(|step| !by_tma.contains(step));
                inside.extend(steps.filter_map(|step| access(&b.kernel.insts[step].op)));
            }
            order(b.kernel, inner, by_tma, &mut inside);
            touched.extend(inside);
        }
        b.append(inst);
        if matches!(op, Op::Atomic(_, _, AtomicOp::Wait(_))) {
            b.effect(Op::Barrier);
            touched.clear();
        }
    });
}
