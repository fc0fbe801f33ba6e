//! Shares a tile's accumulating loop among several blocks, for when there are too few tiles to go round.
//!
//! ```text
//! acc = for i < n { acc + .. }   =>   part = for i < own { i += first; acc + .. };  acc = cluster_sum(part)
//! ```
//!
//! Each block takes one run of the steps. Only one has the sums, and it alone stores. Where the parts are a cluster, that is the first.
//! Otherwise the parts are one more axis of `tiles`, and the sums go to whichever block ends last, so that none waits for another.

use crate::edit::{Renames, define, rebuild, rebuild_all, tiles, types};
use crate::lower::lower_tiles::{clamp_index, rank_in_cluster};
use crate::plan::KernelPlan;
use tilewright_ir::BinaryOp::{Add, Max, Min, Mul, Sub, UDiv};
use tilewright_ir::{Builder, Elem, Kernel, Op, Scalar, Type, Value};

pub fn split_loop(kernel: &mut Kernel, plan: &KernelPlan) {
    let (Some(chosen), blocks) = (plan.split_loop, plan.schedule.split.cast_signed()) else { return };
    let part = plan.has_workspace.then(|| add_axis(kernel, blocks));
    rebuild_all(kernel, kernel.body, |b, inst| match b.kernel.insts[inst].op.clone() {
        Op::For { count, init, body } if inst == chosen => {
            let all = b.binary_const(Max, count, 0);
            let rounded = b.binary_const(Add, all, blocks - 1);
            let (each, rank) =
                (b.binary_const(UDiv, rounded, blocks), part.unwrap_or_else(|| rank_in_cluster(b, blocks)));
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
            let (sums, has_start) = (types(b.kernel, &init), !init.iter().all(|&start| b.kernel.is_zero(start)));
            // What the accumulators start from is added once, at the end.
            let zeros = if has_start {
                sums.iter().map(|ty| b.splat(Scalar::zero(ty.elem), &ty.shape)).collect()
            } else {
                init.clone()
            };
            let parts: Vec<_> =
                sums.iter().enumerate().map(|(i, ty)| b.kernel.new_result(inst, i, ty.clone())).collect();
            let results = b.kernel.insts[inst].results.to_vec();
            b.kernel.insts[inst].op = Op::For { count: own, init: zeros, body };
            b.kernel.set_results(inst, parts.clone());
            b.append(inst);
            // `lower_tiles` gives the slot.
            let (op, flag) = match part {
                Some(part) => {
                    let op = Op::WorkspaceSum { values: parts, slot: part, part, parts: plan.schedule.split };
                    (op, &[Type::scalar(Elem::Bool)][..])
                }
                None => (Op::ClusterSum(parts), &[][..]),
            };
            let sum = b.kernel.new_inst(op, &[&sums, flag].concat(), b.line);
            b.append(sum);
            if !has_start {
                return b.kernel.set_results(sum, [&results, &b.kernel.insts[sum].results[results.len()..]].concat());
            }
            for ((total, start), result) in b.kernel.insts[sum].results.clone().into_iter().zip(init).zip(results) {
                define(b, result, Op::Binary(Add, total, start));
            }
        }
        _ => b.append(inst),
    });
}

/// Gives `tiles` a last axis of that size, and returns its index.
fn add_axis(kernel: &mut Kernel, size: i32) -> Value {
    let (inst, mut counts, body) = tiles(kernel).expect("a tile-level kernel has a `Tiles`");
    rebuild(kernel, kernel.body, |b, other| {
        counts.extend((other == inst).then(|| b.constant(size)));
        b.append(other);
    });
    let donor = kernel.new_region(&[Type::scalar(Elem::I32)]);
    let index = kernel.regions[donor].params[0];
    kernel.set_params(body, [&kernel.regions[body].params[..], &[index]].concat());
    kernel.insts[inst].op = Op::Tiles { counts, body };
    index
}
