//! Splits a masked loop, so that only the steps at its edges pay for the masks.
//!
//! ```text
//! for i < n { s = where(key(i) <= last, s, -inf) .. }    =>    for i < interior { .. }; for i in interior..n { s = where(..) .. }
//! ```
//!
//! It comes after the other stages have their places, and changes only the computing warps. So the parts share their buffers,
//! and whatever runs ahead or behind carries on from one part into the next.

use crate::analysis::masks::{Bound, Linear, Mask, masks};
use crate::canonicalize::dead_code::remove_dead_code;
use crate::context::Context;
use crate::edit::{Renames, copy_region, rebuild_all, types};
use crate::lower::allocate::MAX_OPERATIONS;
use crate::lower::lower_tiles::clamp_index;
use tilewright_ir::BinaryOp::{Add, And, Div, Max, Min, Mul, Sub};
use tilewright_ir::{Builder, CompareOp, Elem, Facts, Kernel, Op, Partition, Region, Type, Value};

/// While its scalars' sum and its index's part each stay within this, a [`Linear`] does not wrap around.
const SAFE: i32 = 1 << 29;
/// A partition is left alone if so many copies of it would be too long.
const HEADROOM: u64 = 8;

pub fn split_edges(kernel: &mut Kernel, cx: Context, partition: &Partition) {
    let results = kernel.walk(partition.body).into_iter().flat_map(|inst| kernel.insts[inst].results.clone());
    let elements: u64 = results.map(|value| kernel.ty(value).elements()).sum();
    if HEADROOM * elements / u64::from(partition.warps * cx.gpu.lanes) > MAX_OPERATIONS.into() {
        return;
    }
    let (facts, mut is_split) = (Facts::of(kernel), false);
    rebuild_all(kernel, partition.body, |b, inst| {
        let Op::For { count, mut init, body } = b.kernel.insts[inst].op.clone() else { return b.append(inst) };
        let masks = masks(b.kernel, &facts, body);
        if masks.is_empty() {
            return b.append(inst);
        }
        let (end, zero) = (b.binary_const(Max, count, 0), b.constant(0));
        let (from, to) = interior(b, &masks, end);
        for (steps, dropped) in [(from.map(|from| [zero, from]), &[][..]), (Some([from.unwrap_or(zero), to]), &masks)] {
            if let Some(steps) = steps {
                let (op, all) = (part(b, body, steps, count, dropped, init.clone()), types(b.kernel, &init));
                init = b.inst(op, &all).to_vec();
            }
        }
        b.kernel.insts[inst].op = part(b, body, [to, end], count, &[], init);
        b.append(inst);
        is_split = true;
    });
    if is_split {
        remove_dead_code(kernel, partition.body, Op::has_effect);
    }
}

/// The first step in which no mask hides anything, unless that is always the first of all, and the end of such steps.
fn interior(b: &mut Builder, masks: &[Mask], end: Value) -> (Option<Value>, Value) {
    let (mut from, mut to, zero) = (None, end, b.constant(0));
    for bound in masks.iter().flat_map(|mask| &mask.bounds) {
        let (below, above, gap) = match *bound {
            Bound::Ordered { ref below, ref above, gap } => (below, above, gap),
            Bound::Flag(flag, truth) => {
                to = if truth { b.select(flag, to, zero) } else { b.select(flag, zero, to) };
                continue;
            }
        };
        let ([low, high], mut holds) = ([below, above].map(|side| sum_of_scalars(b, side)), b.constant(true));
        for sum in [low, high] {
            let [least, most] = [-SAFE, SAFE].map(|limit| b.constant(limit));
            for within in [b.compare(CompareOp::Le, least, sum), b.compare(CompareOp::Le, sum, most)] {
                holds = b.binary(And, holds, within);
            }
        }
        let steepest = below.step.abs().max(above.step.abs()).max(1) as i32;
        to = b.binary_const(Min, to, SAFE / steepest);
        // The bound holds in step `i` if `i * closing <= slack`.
        let (distance, closing) = (b.binary(Sub, high, low), (below.step - above.step) as i32);
        let slack = b.binary_const(Add, distance, (above.offsets[0] - below.offsets[1] - gap) as i32);
        let steps = b.binary_const(Div, slack, closing.abs().max(1));
        match closing {
            1.. => {
                let past = b.binary_const(Add, steps, 1);
                to = b.binary(Min, to, past);
            }
            0 => {
                let has_slack = b.compare(CompareOp::Le, zero, slack);
                holds = b.binary(And, holds, has_slack);
            }
            _ => {
                let first = b.binary(Sub, zero, steps);
                from = Some(b.binary(Max, from.unwrap_or(zero), first));
            }
        }
        to = b.select(holds, to, zero);
    }
    let to = b.binary(Max, to, zero);
    (from.map(|from| b.binary(Min, from, to)), to)
}

fn sum_of_scalars(b: &mut Builder, linear: &Linear) -> Value {
    linear.scalars.iter().fold(b.constant(0), |sum, &(scalar, factor)| {
        let term = b.binary_const(Mul, scalar, factor);
        b.binary(Add, sum, term)
    })
}

/// A loop over some of the `count` steps of `body`, without the masks that are `dropped`.
fn part(b: &mut Builder, body: Region, [from, to]: [Value; 2], count: Value, dropped: &[Mask], init: Vec<Value>) -> Op {
    let mut copies = Renames::default();
    let copy = copy_region(b.kernel, body, &mut copies);
    let (source, mut renames) = (b.kernel.regions[copy].clone(), Renames::default());
    let params = [&[Type::scalar(Elem::I32)], &types(b.kernel, &init)[..]].concat();
    let body = b.nest(&params, |b, params| {
        let index = b.binary(Add, from, params[0]);
        renames.add_all(&source.params, &[&[clamp_index(b, index, count)], &params[1..]].concat());
        for mask in dropped {
            let kept = renames.get(copies.get(mask.kept));
            renames.add(copies.get(b.kernel.insts[mask.inst].results[0]), kept);
        }
        for &inst in &source.insts {
            renames.apply_within(b.kernel, inst);
            b.append(inst);
        }
        source.yields.iter().map(|&value| renames.get(value)).collect()
    });
    Op::For { count: b.binary(Sub, to, from), init, body }
}
