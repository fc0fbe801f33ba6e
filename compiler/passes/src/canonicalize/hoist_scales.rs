//! Takes a dot's scale out of the maximum of a softmax, so that it can be fused with the subtraction. No bit changes here.
//!
//! ```text
//! s = where(mask, dot * c, -inf); m = max(s)    =>    y = where(mask, dot, -inf); s = y * c; m = max(y) * c
//! ```
//!
//! That needs a positive `c`. Otherwise its sign first goes into the dot, under a condition that `split_edges` drops where it can.

use crate::edit::{Uses, define, rebuild_all, uses};
use rustc_hash::FxHashMap;
use tilewright_ir::BinaryOp::{Add, Mul, Sub};
use tilewright_ir::{Builder, CompareOp, Kernel, Op, ReduceOp, UnaryOp, Value};

/// A dot, or a sum of dots, times a scalar, under masks, the outermost first. Each has its condition, and whether that keeps the product.
struct Scaled {
    dot: Value,
    scale: Value,
    masks: Vec<(Value, bool)>,
}

/// Says whether anything changed.
pub fn hoist_scales(kernel: &mut Kernel) -> bool {
    let (uses, mut hoisted) = (uses(kernel, kernel.body), FxHashMap::default());
    rebuild_all(kernel, kernel.body, |b, inst| {
        let (op, result) = (b.kernel.insts[inst].op.clone(), b.kernel.insts[inst].results.first().copied());
        if let Op::Reduce { op: ReduceOp::Max, value, axis } = op
            && let Some((&(unscaled, scale), result)) = hoisted.get(&value).zip(result)
        {
            let top = b.reduce(ReduceOp::Max, unscaled, axis);
            let product = times(b, top, scale);
            define(b, result, product);
        } else if let Some((scaled, result)) = result.and_then(|it| Some((Scaled::of(b.kernel, &uses, it)?, it))) {
            let (unscaled, scale) = scaled.with_positive_scale(b);
            hoisted.insert(result, (unscaled, scale));
            let product = times(b, unscaled, scale);
            define(b, result, product);
        } else {
            b.append(inst);
        }
    });
    !hoisted.is_empty()
}

fn times(b: &mut Builder, tile: Value, scalar: Value) -> Op {
    Op::Binary(Mul, tile, b.broadcast(scalar, &[], &b.ty(tile).shape))
}

fn is_sum_of_dots(kernel: &Kernel, mut value: Value) -> bool {
    let is_dot = |value| matches!(kernel.op_of(value), Some(Op::Dot { .. }));
    while let Some(&Op::Binary(Add, a, b)) = kernel.op_of(value)
        && is_dot(b)
    {
        value = a;
    }
    is_dot(value)
}

impl Scaled {
    /// `score` must have two uses: its maximum, and a subtraction from it that is only exponentiated. Fused, that is no longer
    /// exactly zero at the maximum, which only a softmax does not mind.
    fn of(kernel: &Kernel, uses: &Uses, mut score: Value) -> Option<Scaled> {
        let [Some(first), Some(second)] = uses[score][..] else { return None };
        let only_user =
            |value: Value| if let [Some(user)] = uses[value][..] { Some(&kernel.insts[user]) } else { None };
        let (maximum, difference) = (&kernel.insts[first], &kernel.insts[second]);
        if !matches!((&maximum.op, &difference.op), (Op::Reduce { op: ReduceOp::Max, .. }, &Op::Binary(Sub, from, _)) if from == score)
        {
            return None;
        }
        let user = only_user(difference.results[0])?;
        let is_change_of_base = matches!(user.op, Op::Binary(Mul, _, factor) if kernel.constant(factor).is_some());
        let user = if is_change_of_base { only_user(user.results[0])? } else { user };
        matches!(user.op, Op::Unary(UnaryOp::Exp2, _)).then_some(())?;
        let (mut masks, hides) = (Vec::new(), |value| kernel.constant(value) == Some(f32::NEG_INFINITY.into()));
        while let &Op::Select(condition, a, b) = kernel.op_of(score)? {
            score =
                Some(if hides(b) { a } else { b }).filter(|&kept| (hides(a) || hides(b)) && uses[kept].len() == 1)?;
            masks.push((condition, hides(b)));
        }
        let &Op::Binary(Mul, a, b) = kernel.op_of(score)? else { return None };
        [[a, b], [b, a]].into_iter().find_map(|[dot, factor]| match *kernel.op_of(factor)? {
            Op::Broadcast { value: scale, .. } if kernel.ty(scale).is_scalar() && is_sum_of_dots(kernel, dot) => {
                Some(Scaled { dot, scale, masks: masks.clone() })
            }
            _ => None,
        })
    }

    /// Gives the masked tile and a positive scale, whose product is the score.
    fn with_positive_scale(self, b: &mut Builder) -> (Value, Value) {
        let (shape, [zero, one, minus_one]) = (b.ty(self.dot).shape, [0f32, 1.0, -1.0].map(|it| b.constant(it)));
        let [is_positive, is_negative] =
            [[zero, self.scale], [self.scale, zero]].map(|[x, y]| b.compare(CompareOp::Lt, x, y));
        // A zero or a NaN goes into the dot whole.
        let (sign, size) = (b.select(is_negative, minus_one, self.scale), b.unary(UnaryOp::Abs, self.scale));
        let has_size = b.compare(CompareOp::Lt, zero, size);
        let (signed, condition) = (times(b, self.dot, sign), b.broadcast(is_positive, &[], &shape));
        let signed = b.value(signed, b.ty(self.dot));
        let (tile, hidden) = (b.select(condition, self.dot, signed), b.splat(f32::NEG_INFINITY, &shape));
        let masked = self.masks.iter().rev().fold(tile, |tile, &(condition, keeps)| match keeps {
            true => b.select(condition, tile, hidden),
            false => b.select(condition, hidden, tile),
        });
        (masked, b.select(has_size, size, one))
    }
}
