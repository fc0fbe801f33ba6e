//! Keeps a tile's accesses to one tensor in program order. Different threads may touch the same element, so a
//! barrier goes between two accesses of which either writes.

use crate::edit::{rebuild, tiles};
use std::collections::BTreeSet;
use tilewright_ir::{Kernel, Op, Region, Tensor};

/// The tensors touched since the last barrier, each with whether it was written.
type Touched = BTreeSet<(Tensor, bool)>;

pub fn order_accesses(kernel: &mut Kernel) {
    if let Some((.., body)) = tiles(kernel) {
        order(kernel, body, &mut Touched::new());
    }
}

fn access(op: &Op) -> Option<(Tensor, bool)> {
    op.view().map(|view| (view.tensor, op.writes_tensor()))
}

fn order(kernel: &mut Kernel, region: Region, touched: &mut Touched) {
    rebuild(kernel, region, |b, inst| {
        let op = b.kernel.insts[inst].op.clone();
        if let Some((tensor, writes)) = access(&op) {
            if touched.contains(&(tensor, true)) || (writes && touched.contains(&(tensor, false))) {
                b.effect(Op::Barrier);
                touched.clear();
            }
            touched.insert((tensor, writes));
        }
        let before = touched.clone();
        for inner in op.regions() {
            let mut inside = before.clone();
            if matches!(op, Op::For { .. }) {
                inside.extend(b.kernel.ops(inner).filter_map(access));
            }
            order(b.kernel, inner, &mut inside);
            touched.extend(inside);
        }
        b.append(inst);
    });
}
