//! Ceiling division and loop trip counts. Both are exact for any `i32`.
//!
//! The short forms add before they divide, so they are used only where range analysis shows that nothing overflows. The
//! long forms use only binary operations, which the host can evaluate to compute a launch's grid.

use super::Lowering;
use super::value::Num;
use crate::Diagnostic;
use crate::diagnostic::{Loc, Result};
use tilewright_ir::BinaryOp::{Add, Div, Max, Min, Mul, Rem, Sub};
use tilewright_ir::{BinaryOp, CompareOp, Elem, Fact, Inst, Op, Region, Value};

/// Stands for this many steps or more, which exceeds the limit of any loop.
const TOO_MANY: i32 = i32::MAX;

fn fits(least: i64, most: i64) -> bool {
    least >= i32::MIN.into() && most < TOO_MANY.into()
}

impl Lowering<'_> {
    fn fact(&mut self, num: Num) -> Fact {
        for index in self.learnt..self.kernel.insts.len() {
            let inst = &self.kernel.insts[Inst::from_u32(index as u32)];
            self.facts.learn(&self.kernel, &inst.op, &inst.results);
        }
        self.learnt = self.kernel.insts.len();
        match num {
            Num::Const(scalar) => Fact::exactly(scalar.to_i32().into()),
            Num::Value(value) => self.facts.get(value),
        }
    }

    /// Makes the ranges of a loop's indices known within its body.
    pub(super) fn learn_loop(&mut self, body: Region, counts: &[Value]) {
        self.fact(Num::of(0));
        self.facts.learn_indices(&self.kernel, body, counts, TOO_MANY.into());
    }

    fn with(&mut self, op: BinaryOp, a: Num, b: i32) -> Num {
        self.apply(op, a, Num::of(b))
    }

    /// `a / b` rounded up, on operands as for [`Self::apply`].
    pub(super) fn cdiv(&mut self, a: Num, b: Num) -> Num {
        let (dividend, divisor) = (self.fact(a), self.fact(b));
        if divisor.min > 0 && fits(0, dividend.max + divisor.max) {
            let less = self.with(Sub, b, 1);
            let padded = self.apply(Add, a, less);
            return self.apply(Div, padded, b);
        }
        let (quotient, mut rest) = (self.apply(Div, a, b), self.apply(Rem, a, b));
        if divisor.min <= 0 {
            // The remainder has the divisor's sign, and a divisor of 0 gives 0.
            let sign = self.with(Min, b, 1);
            let sign = self.with(Max, sign, -1);
            rest = self.apply(Mul, rest, sign);
        }
        let extra = self.with(Min, rest, 1);
        self.apply(Add, quotient, extra)
    }

    /// The trip count from `from` up to `to`. It is below 1 for an empty range, and at most [`TOO_MANY`].
    pub(super) fn count(&mut self, from: Num, to: Num, step: i32) -> Num {
        let (first, last) = (self.fact(from), self.fact(to));
        if from == Num::of(0) || fits(last.min - first.max, last.max - first.min) {
            let distance = self.apply(Sub, to, from);
            return if step == 1 { distance } else { self.cdiv(distance, Num::of(step)) };
        }
        if step == 1 {
            let below_zero = self.with(Min, from, 0);
            let (farthest, end) = (self.with(Add, below_zero, TOO_MANY), self.apply(Max, to, from));
            let end = self.apply(Min, end, farthest);
            return self.apply(Sub, end, from);
        }
        // Divide the bounds first, to avoid overflow. There is one more step if the end's remainder exceeds the
        // start's.
        let [whole, part] = [Div, Rem].map(|op| {
            let (end, start) = (self.with(op, to, step), self.with(op, from, step));
            self.apply(Sub, end, start)
        });
        let (whole, part) = (self.with(Min, whole, TOO_MANY - 1), self.with(Max, part, 0));
        let extra = self.with(Min, part, 1);
        self.apply(Add, whole, extra)
    }

    /// The trip count of a sequential loop, with a run-time check if it may exceed the limit.
    pub(super) fn checked_count(&mut self, [from, to]: [Num; 2], step: i32, loc: Loc) -> Result<Num> {
        let count = self.count(from, to, step);
        let is_exact = self.fact(to).max - self.fact(from).min <= i64::from(TOO_MANY) * i64::from(step);
        match count {
            _ if is_exact => Ok(count),
            Num::Const(_) => Err(Diagnostic::at(loc, format!("this loop has more than {} steps", TOO_MANY - 1))),
            Num::Value(count) => {
                let mut b = self.emit();
                let limit = b.constant(TOO_MANY);
                let holds = b.compare(CompareOp::Lt, count, limit);
                b.effect(Op::CheckCount(holds));
                // The CPU keeps running after a failed check, so give the loop zero steps.
                let factor = b.cast(holds, Elem::I32);
                Ok(Num::Value(b.binary(Mul, count, factor)))
            }
        }
    }
}
