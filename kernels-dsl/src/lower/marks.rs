//! Integers that may not be the number that their author meant.
//!
//! `1 / N` is 0 here and a fraction in Python, and `1 << 31` is negative here and positive there. Such an integer is
//! marked, the mark follows it through integer arithmetic, and it enters float arithmetic only through a cast. Any
//! other constant that does not fit in `i32` is an error at once.

use super::Lowering;
use super::value::{Num, Operand};
use crate::Diagnostic;
use crate::ast::{Operator, OperatorKind};
use crate::diagnostic::{Loc, Result};
use tilewright_ir::{BinaryOp, CompareOp, Elem};

/// Why an integer is suspect, and the source location where it arose.
#[derive(Clone, Copy)]
pub enum Mark {
    /// It comes from `/` on integers.
    Quotient(Loc),
    /// A bit pattern: a constant written as 32 bits with the top one set, or derived from one. It may wrap, as in a
    /// hash.
    Pattern(Loc),
    /// A constant derived from a bit pattern that has overflowed.
    Wrapped(Loc),
}

impl Operand {
    /// Checks that it may become a float with no cast.
    pub fn as_float(self) -> Result<()> {
        match self.mark {
            Some(Mark::Quotient(origin)) => Err(Diagnostic::at(
                origin,
                "this `/` divides integers and rounds down, but its result is used as a float: write `f32(a) / b` for \
                 the fraction, or `f32(a / b)` for the rounded quotient",
            )
            .also(self.loc, "used as a float here")),
            _ => self.as_signed(),
        }
    }

    /// Checks that it may be used where its sign matters.
    pub fn as_signed(self) -> Result<()> {
        match (self.mark, self.num) {
            (Some(Mark::Pattern(origin)), Num::Const(scalar)) if scalar.to_i32() < 0 => {
                let (unsigned, signed) = (scalar.word(), scalar.to_i32());
                let message = format!(
                    "{unsigned} does not fit in `i32`, where its bits mean {signed}: write `{unsigned}.0` for the \
                     float, or `{signed}` for the integer"
                );
                Err(Diagnostic::at(origin, message).also(self.loc, "used as a number here"))
            }
            (Some(Mark::Wrapped(origin)), Num::Const(scalar)) => {
                let message = format!("this constant does not fit in `i32`, and wraps around to {}", scalar.to_i32());
                Err(Diagnostic::at(origin, message).also(self.loc, "used as a number here"))
            }
            _ => Ok(()),
        }
    }

    /// Its number, on the way to type `elem`. As an `i64`, a bit pattern has zeros above it.
    pub fn widened_to(self, elem: Elem) -> Num {
        self.constant().filter(|_| self.is_bits() && elem == Elem::I64).map_or(self.num, Num::of)
    }

    fn is_bits(self) -> bool {
        matches!(self.mark, Some(Mark::Pattern(_) | Mark::Wrapped(_)))
    }

    /// The constant's value. A bit pattern counts as unsigned.
    fn constant(self) -> Option<i64> {
        let Num::Const(scalar) = self.num else { return None };
        Some(if self.is_bits() { scalar.word().into() } else { scalar.to_i64() })
    }
}

/// Checks that the exact result of arithmetic on constants is an `i32`, unless one of them is a bit pattern.
pub(super) fn check_fits(exact: i64, operands: &[Operand], loc: Loc) -> Result<()> {
    if i32::try_from(exact).is_ok() || operands.iter().any(|it| it.is_bits()) {
        return Ok(());
    }
    let help = format!(
        "for a float, cast an operand with `f32(...)`, and for a long integer with `i64(...)`; for the low 32 bits, write {:#010x}",
        exact as u32
    );
    Err(Diagnostic::at(loc, format!("this constant is {exact}, which does not fit in `i32`")).help(help))
}

impl Lowering<'_> {
    /// The mark that `result` inherits from `operands`. If the result is a float, they must be valid as floats.
    pub(super) fn inherit(&self, operands: &[Operand], result: Num) -> Result<Option<Mark>> {
        if self.elem(result).is_float() {
            return operands.iter().try_for_each(|operand| operand.as_float()).map(|()| None);
        }
        let is_word = matches!(result, Num::Const(scalar) if scalar.elem != Elem::I64);
        let lasts = |mark: &Mark| is_word || matches!(mark, Mark::Quotient(_));
        Ok(operands.iter().filter_map(|operand| operand.mark).find(lasts))
    }

    /// The mark of the `result` of `a operator b`.
    pub(super) fn mark_binary(&self, operator: Operator, a: Operand, b: Operand, result: Num) -> Result<Option<Mark>> {
        let (operands, loc) = ([a, b], a.loc.to(b.loc));
        if operands.iter().any(|operand| self.elem(operand.num).is_float()) {
            return operands.iter().try_for_each(|operand| operand.as_float()).map(|()| None);
        }
        let is_long = operands.iter().any(|operand| self.elem(operand.num) == Elem::I64);
        let op = match operator.kind {
            OperatorKind::Arithmetic(op) => op,
            _ if is_long => return Ok(None),
            OperatorKind::Compare(CompareOp::Lt | CompareOp::Le) | OperatorKind::Reversed(_) => {
                return a.as_signed().and(b.as_signed()).map(|()| None);
            }
            _ => return Ok(None),
        };
        if matches!(op, BinaryOp::Div | BinaryOp::Rem) && !is_long {
            a.as_signed().and(b.as_signed())?;
        }
        let bits = if is_long { 64 } else { 32 };
        if let Some(count) =
            b.constant().filter(|it| matches!(op, BinaryOp::Shl | BinaryOp::Shr) && !(0..bits).contains(it))
        {
            let message = format!("an `i{bits}` is shifted by 0 to {} bits, and this is {count}", bits - 1);
            return Err(Diagnostic::at(b.loc, message));
        }
        let exact = a.constant().zip(b.constant()).filter(|_| !is_long).and_then(|(a, b)| match op {
            BinaryOp::Add => Some(a + b),
            BinaryOp::Sub => Some(a - b),
            BinaryOp::Mul => Some(a.saturating_mul(b)),
            BinaryOp::Div => a.checked_div(b),
            BinaryOp::Shl => Some(a << b),
            _ => None,
        });
        match exact {
            Some(0x8000_0000..=0xffff_ffff) if op == BinaryOp::Shl => return Ok(Some(Mark::Pattern(loc))),
            Some(..-0x8000_0000 | 0x1_0000_0000..) if a.is_bits() || b.is_bits() => {
                return Ok(Some(Mark::Wrapped(loc)));
            }
            Some(exact) => check_fits(exact, &operands, loc)?,
            None => {}
        }
        let inherited = self.inherit(&operands, result)?.filter(|_| self.elem(result).is_index());
        Ok(match op {
            BinaryOp::Div => Some(Mark::Quotient(operator.loc)),
            BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul => inherited,
            // The other operators take only integers, so the author knew that a quotient is an integer.
            _ => inherited.and_then(|mark| match mark {
                Mark::Quotient(_) => None,
                Mark::Pattern(origin) | Mark::Wrapped(origin) => Some(Mark::Pattern(origin)),
            }),
        })
    }
}
