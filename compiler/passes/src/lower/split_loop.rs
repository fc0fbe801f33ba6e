//! Shares a tile's accumulating loop among the blocks of a cluster, for when there are too few tiles to go round.
//!
//! ```text
//! acc = for i < n { acc + .. }   =>   part = for i < own { i += first; acc + .. };  acc = cluster_sum(part)
//! ```
//!
//! Each block takes one run of the steps. Only the first has the sums, and it alone stores.

use crate::Refusal;
use crate::analysis::dependence::Dependents;
use crate::context::Context;
use crate::edit::{Renames, define, rebuild_all, types, uses};
use crate::lower::lower_tiles::{clamp_index, rank_in_cluster};
use tilewright_ir::BinaryOp::{Add, Max, Min, Mul, Sub, UDiv};
use tilewright_ir::{Builder, Elem, Inst, Kernel, Op, Scalar, Value};

const ZERO: Scalar = Scalar { elem: Elem::F32, bits: 0 };

pub fn split_loop(kernel: &mut Kernel, cx: Context) -> Result<(), Refusal> {
    let blocks = cx.schedule.split.cast_signed();
    if blocks == 1 {
        return Ok(());
    }
    if cx.schedule.cluster > 1 {
        return Err(Refusal::new("`split` and `cluster` both make clusters, so one of them must be 1"));
    }
    let loops: Vec<Inst> = kernel.walk(kernel.body).into_iter().filter(|&inst| only_adds(kernel, inst)).collect();
    let [chosen] = loops[..] else {
        return Err(Refusal::of_fields(
            &["split"],
            format!("`split` needs one loop that only adds dots to its accumulators, and there are {}", loops.len()),
        ));
    };
    if steers(kernel, chosen) {
        return Err(Refusal::of_fields(&["split"], "`split` must be 1 where a loop or an `if` depends on the sums"));
    }
    rebuild_all(kernel, kernel.body, |b, inst| match b.kernel.insts[inst].op.clone() {
        Op::For { count, init, body } if inst == chosen => {
            let all = b.binary_const(Max, count, 0);
            let rounded = b.binary_const(Add, all, blocks - 1);
            let (each, rank) = (b.binary_const(UDiv, rounded, blocks), rank_in_cluster(b, blocks));
            let first = b.binary(Mul, rank, each);
            let left = b.binary(Sub, all, first);
            let own = b.binary(Min, left, each);

            let steps = std::mem::take(&mut b.kernel.regions[body].insts);
            let (mut inner, mut renames) = (Builder::new(b.kernel, body), Renames::default());
            let step = inner.kernel.regions[body].params[0];
            let moved = inner.binary(Add, first, step);
            renames.add(step, clamp_index(&mut inner, moved, count));
            for inst in steps {
                renames.apply_within(inner.kernel, inst);
                inner.append(inst);
            }
            let (sums, is_zero) = (types(b.kernel, &init), |b: &Builder, start| b.kernel.constant(start) == Some(ZERO));
            if init.iter().all(|&start| is_zero(b, start)) {
                let parts = b.inst(Op::For { count: own, init, body }, &sums);
                b.kernel.insts[inst].op = Op::ClusterSum(parts.to_vec());
                return b.append(inst);
            }
            // What the accumulators start from is added once, at the end.
            let zeros = sums.iter().map(|ty| b.splat(ZERO, &ty.shape)).collect();
            let parts = b.inst(Op::For { count: own, init: zeros, body }, &sums);
            let totals = b.inst(Op::ClusterSum(parts.to_vec()), &sums);
            for ((total, start), result) in totals.into_iter().zip(init).zip(b.kernel.insts[inst].results.clone()) {
                define(b, result, Op::Binary(Add, total, start));
            }
        }
        _ => b.append(inst),
    });
    Ok(())
}

/// Whether the blocks without the sums would go another way than the one with them.
fn steers(kernel: &Kernel, inst: Inst) -> bool {
    let dependents = Dependents::of(kernel, kernel.insts[inst].results.clone());
    kernel.walk(kernel.body).into_iter().any(|inst| dependents.control(inst))
}

fn adds_to(op: &Op, sum: Value) -> bool {
    match *op {
        Op::Dot { acc, .. } | Op::Fma(_, _, acc) => acc == sum,
        Op::Binary(Add, ..) => true,
        _ => false,
    }
}

fn only_adds(kernel: &Kernel, inst: Inst) -> bool {
    let Op::For { body, .. } = &kernel.insts[inst].op else { return false };
    let (uses, region) = (uses(kernel, *body), &kernel.regions[*body]);
    let is_sum = |(&param, &yielded): (&Value, &Value)| {
        let mut value = param;
        while let [Some(user)] = uses[value][..]
            && adds_to(&kernel.insts[user].op, value)
        {
            value = kernel.insts[user].results[0];
        }
        value == yielded
            && *uses[value] == [None]
            && !kernel.ty(value).is_scalar()
            && kernel.ty(value).elem == Elem::F32
    };
    kernel.ops(*body).any(|op| matches!(op, Op::Dot { .. }))
        && !kernel.ops(*body).any(Op::writes_tensor)
        && region.params[1..].iter().zip(&region.yields).all(is_sum)
}
