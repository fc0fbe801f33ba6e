//! Operators and conversions. Widening is implicit and narrowing never is; constants are folded as the IR defines.

use super::Lowering;
use super::marks::check_fits;
use super::shape::common_shape;
use super::value::{Num, Operand};
use crate::Diagnostic;
use crate::ast::{Operator, OperatorKind};
use crate::diagnostic::{Loc, Result};
use tilewright_ir::{BinaryOp, Elem, Op, Scalar, Type, UnaryOp};

/// The type that arithmetic on these is done in.
pub(super) fn widened(elems: &[Elem]) -> Elem {
    if elems.iter().any(|elem| elem.is_float()) {
        Elem::F32
    } else if elems.contains(&Elem::I64) {
        Elem::I64
    } else {
        Elem::I32
    }
}

/// Whether a constant is exactly representable as an `elem`.
fn is_exact(num: Num, elem: Elem) -> bool {
    let Num::Const(scalar) = num else { return false };
    let same_kind = elem.is_float() || (matches!(elem, Elem::U8 | Elem::I8) && scalar.elem == Elem::I32);
    let exact = |x: Scalar| if x.elem.is_float() { f64::from(x.to_f32()) } else { f64::from(x.to_i32()) };
    same_kind && matches!(scalar.elem, Elem::I32 | Elem::F32) && exact(scalar.cast(elem)) == exact(scalar)
}

/// Whether a constant can be rounded to an `elem` without overflow.
fn rounds_to(scalar: Scalar, elem: Elem) -> bool {
    // The 8-bit types saturate. Rounding alone changes a number by at most 1/16, so more than that is an overflow.
    let (exact, rounded) = (scalar.cast(Elem::F32).to_f32().abs(), scalar.cast(elem).to_f32().abs());
    let is_saturated = exact > 1.0 && exact > rounded * 1.07;
    elem.is_float() && matches!(scalar.elem, Elem::I32 | Elem::F32) && rounded.is_finite() && !is_saturated
}

impl Lowering<'_> {
    pub(super) fn cast(&mut self, num: Num, elem: Elem) -> Num {
        match num {
            Num::Const(scalar) => Num::Const(scalar.cast(elem)),
            Num::Value(value) => Num::Value(self.emit().cast(value, elem)),
        }
    }

    /// Casts, and then broadcasts.
    pub(super) fn convert(&mut self, from: Operand, ty: &Type) -> Num {
        let num = self.cast(from.widened_to(ty.elem), ty.elem);
        self.broadcast(num, &ty.shape)
    }

    /// Makes `from` fit a variable or a view of type `ty`. `cast` is how the source would spell its element type.
    pub(super) fn coerce(&mut self, from: Operand, ty: &Type, cast: &str, place: Loc) -> Result<Num> {
        let own = self.ty(from.num);
        let widens = own.elem == ty.elem
            || ty.elem == Elem::F32
            || (ty.elem.is_index() && widened(&[own.elem, ty.elem]) == ty.elem);
        let adapts =
            is_exact(from.num, ty.elem) || matches!(from.num, Num::Const(scalar) if rounds_to(scalar, ty.elem));
        let help = if common_shape(&own.shape, &ty.shape).is_none_or(|shape| shape != ty.shape) {
            "shapes line up at their last axes, and only an axis that is missing or 1 long is repeated".to_owned()
        } else if widens || adapts {
            if ty.elem.is_float() {
                from.as_float()?;
            }
            return Ok(self.convert(from, ty));
        } else {
            format!("a conversion that can lose something is written out: `{cast}(...)`")
        };
        let error = Diagnostic::at(from.loc, format!("expected `{ty}`, found `{own}`"));
        Err(error.also(place, format!("this is `{ty}`")).help(help))
    }

    /// The element type that can hold either `a` or `b`. A constant takes the other's type if that leaves it exact.
    pub(super) fn either_elem(&self, a: Num, b: Num) -> Elem {
        let (first, second) = (self.elem(a), self.elem(b));
        if first == second || is_exact(b, first) {
            first
        } else if is_exact(a, second) {
            second
        } else {
            widened(&[first, second])
        }
    }

    pub(super) fn unary(&mut self, op: UnaryOp, operand: Operand) -> Result<Num> {
        let num = operand.num;
        if matches!(op, UnaryOp::Neg | UnaryOp::Abs) && num == Num::of(i32::MIN) {
            check_fits(1 << 31, &[operand], operand.loc)?;
        }
        let elem = match op {
            UnaryOp::Neg | UnaryOp::Abs => widened(&[self.elem(num)]),
            _ => Elem::F32,
        };
        Ok(match self.cast(num, elem) {
            Num::Const(scalar) => Num::Const(scalar.unary(op)),
            Num::Value(value) => Num::Value(self.emit().unary(op, value)),
        })
    }

    /// Emits or folds `op`. The operands must have the same element type, which `op` accepts. `b` broadcasts to `a`.
    pub(super) fn apply(&mut self, op: BinaryOp, a: Num, b: Num) -> Num {
        match (op, a, b) {
            (_, Num::Const(a), Num::Const(b)) => Num::Const(a.binary(op, b)),
            (BinaryOp::Add | BinaryOp::Sub, _, _) if b == Num::of(0) => a,
            (BinaryOp::Add, ..) if a == Num::of(0) => b,
            _ => {
                let b = self.broadcast(b, &self.ty(a).shape);
                let (a, b) = (self.value(a), self.value(b));
                Num::Value(self.emit().binary(op, a, b))
            }
        }
    }

    /// How many of an integer's low bits are known to be zero, looking back through at most `depth` operations.
    pub(super) fn low_zeros(&self, num: Num, depth: u32) -> u32 {
        let op = match num {
            Num::Const(scalar) => return scalar.to_i32().trailing_zeros(),
            Num::Value(value) => self.kernel.op_of(value).filter(|_| depth > 0),
        };
        let of = |value| self.low_zeros(Num::Value(value), depth - 1);
        match op {
            Some(&Op::Const(scalar)) => scalar.to_i32().trailing_zeros(),
            Some(&Op::Binary(BinaryOp::Mul, a, b)) => (of(a) + of(b)).min(i32::BITS),
            Some(&Op::Binary(BinaryOp::And, a, b)) => of(a).max(of(b)),
            Some(
                &(Op::Binary(BinaryOp::Add | BinaryOp::Sub | BinaryOp::Min | BinaryOp::Max, a, b)
                | Op::Select(_, a, b)),
            ) => of(a).min(of(b)),
            _ => 0,
        }
    }

    /// Brings two operands to one shape and the type `elem`.
    pub(super) fn align(&mut self, a: Operand, b: Operand, elem: Elem, loc: Loc) -> Result<(Num, Num)> {
        let ty = Type { elem, shape: self.joint_shape(&[a, b], loc)? };
        Ok((self.convert(a, &ty), self.convert(b, &ty)))
    }

    pub(super) fn binary(&mut self, operator: Operator, a: Operand, b: Operand) -> Result<Operand> {
        let num = self.operate(operator, a, b)?;
        Ok(Operand { num, mark: self.mark_binary(operator, a, b, num)?, loc: b.loc })
    }

    fn operate(&mut self, operator: Operator, a: Operand, b: Operand) -> Result<Num> {
        let Operator { symbol, kind, loc } = operator;
        self.at(loc);
        let elems = [self.elem(a.num), self.elem(b.num)];
        let refuse = |wants: &str| self.with_types(Diagnostic::at(loc, format!("`{symbol}` takes {wants}")), &[a, b]);
        match kind {
            OperatorKind::Dot => self.dot(a, b, loc),
            OperatorKind::Logic(op) | OperatorKind::Arithmetic(op) => {
                let logical = elems == [Elem::Bool; 2] && op.accepts(Elem::Bool);
                let elem = if logical { Elem::Bool } else { widened(&elems) };
                if kind == OperatorKind::Logic(op) && !logical {
                    return Err(refuse("`bool`s").help("compare a number first, as in `x != 0`"));
                }
                if !op.accepts(elem) {
                    return Err(refuse("integers"));
                }
                let (a, b) = self.align(a, b, elem, loc)?;
                Ok(self.apply(op, a, b))
            }
            OperatorKind::Compare(op) | OperatorKind::Reversed(op) => {
                let (a, b) = self.align(a, b, widened(&elems), loc)?;
                Ok(match if kind == OperatorKind::Reversed(op) { (b, a) } else { (a, b) } {
                    (Num::Const(a), Num::Const(b)) => Num::Const(a.compare(op, b)),
                    (a, b) => {
                        let (a, b) = (self.value(a), self.value(b));
                        Num::Value(self.emit().compare(op, a, b))
                    }
                })
            }
        }
    }

    pub(super) fn select(&mut self, condition: Operand, a: Operand, b: Operand, loc: Loc) -> Result<Num> {
        self.require_bool(condition)?;
        let ty = Type { elem: self.either_elem(a.num, b.num), shape: self.joint_shape(&[condition, a, b], loc)? };
        if let Num::Const(known) = condition.num {
            return Ok(self.convert(if known.to_bool() { a } else { b }, &ty));
        }
        let nums = [self.broadcast(condition.num, &ty.shape), self.convert(a, &ty), self.convert(b, &ty)];
        let [condition, a, b] = nums.map(|num| self.value(num));
        Ok(Num::Value(self.emit().select(condition, a, b)))
    }

    pub(super) fn require_bool(&self, operand: Operand) -> Result<()> {
        if self.elem(operand.num) == Elem::Bool {
            return Ok(());
        }
        let error = Diagnostic::at(operand.loc, format!("expected `bool`, found `{}`", self.ty(operand.num)));
        Err(error.help("compare a number first, as in `x != 0`"))
    }
}
