//! Puts a barrier between accesses to tensor memory of different kinds, since they are by different warps.

use crate::edit::{ops_within, rebuild};
use tilewright_ir::{Kernel, Op, Region, TmemOp};

/// A set of kinds of access. A product counts once the issuing warp has waited for it.
type Kinds = u8;
const WAIT: Kinds = 1;
const LOAD: Kinds = 2;
const STORE: Kinds = 4;

pub fn order_accesses(kernel: &mut Kernel, region: Region) {
    order(kernel, region, 0);
}

/// An instruction's own kind, and those that a barrier must part it from.
fn kinds(op: &Op) -> (Kinds, Kinds) {
    match op {
        Op::MmaWait { .. } => (WAIT, 0),
        Op::Tmem(TmemOp::Load { .. }) => (LOAD, WAIT | STORE),
        Op::Tmem(TmemOp::Store { .. }) => (STORE, WAIT | LOAD),
        Op::Tmem(TmemOp::Mma { .. } | TmemOp::Free) => (0, LOAD | STORE),
        _ => (0, 0),
    }
}

/// `unordered` are the kinds that there may have been since the last barrier. Gives the same for the region's end.
fn order(kernel: &mut Kernel, region: Region, mut unordered: Kinds) -> Kinds {
    rebuild(kernel, region, |b, inst| {
        let (own, conflicts) =
            ops_within(b.kernel, inst).map(kinds).fold((0, 0), |all, it| (all.0 | it.0, all.1 | it.1));
        if unordered & conflicts != 0 {
            b.effect(Op::Barrier);
            unordered = 0;
        }
        let op = b.kernel.insts[inst].op.clone();
        let before = unordered | if matches!(op, Op::If { .. }) { 0 } else { own };
        let after = op.regions().into_iter().fold(before, |all, inner| all | order(b.kernel, inner, before));
        unordered = if op == Op::Barrier { 0 } else { after };
        b.append(inst);
    });
    unordered
}
