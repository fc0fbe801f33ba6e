//! Rounding, `exp2` and `log2` from plain arithmetic, so that they vectorise and need no maths library.

use super::Elementwise;
use crate::mlir::{Predicate, Type, Value};
use std::f64::consts::LN_2;

/// Every `f32` of at least this magnitude is an integer, so adding this rounds to an integer.
const WHOLE: f32 = (1 << 23) as f32;

impl Elementwise<'_> {
    pub(super) fn round(&self, x: Value) -> Value {
        let b = self.b;
        if self.hardware.rounding {
            return b.unary("math.roundeven", x);
        }
        let (magnitude, whole) = (b.unary("math.absf", x), b.floats(x.ty.lanes, WHOLE));
        let rounded = b.binary("math.copysign", b.sub(b.add(magnitude, whole), whole), x);
        b.select(b.compare(Predicate::Lt, magnitude, whole), rounded, x)
    }

    pub(super) fn floor(&self, x: Value) -> Value {
        let b = self.b;
        if self.hardware.rounding {
            return b.unary("math.floor", x);
        }
        let nearest = self.round(x);
        b.select(b.compare(Predicate::Lt, x, nearest), b.sub(nearest, b.floats(x.ty.lanes, 1.0)), nearest)
    }

    /// The polynomial with these coefficients, the constant one first.
    fn polynomial(&self, x: Value, coefficients: impl DoubleEndedIterator<Item = f64>) -> Value {
        let terms = coefficients.rev().map(|coefficient| self.b.floats(x.ty.lanes, coefficient as f32));
        terms.reduce(|sum, term| self.fma(sum, x, term)).expect("a polynomial has a term")
    }

    /// `2^n * 2^f` for the nearest whole `n`. With `|f| <= 1/2`, eight terms of the series leave a tenth of a unit in
    /// the last place. Subnormal results are zero.
    pub(super) fn exp2(&self, x: Value) -> Value {
        let b = self.b;
        let number = |value| b.floats(x.ty.lanes, value);
        // 128 gives exactly the bits of infinity.
        let capped = b.select(b.compare(Predicate::Lt, x, number(128.0)), x, number(128.0));
        // This leaves `n` in the low bits, in two's complement.
        let shifted = b.add(capped, number(1.5 * WHOLE));
        let fraction = b.sub(capped, b.sub(shifted, number(1.5 * WHOLE)));
        let series = (0..8).map(|k| LN_2.powi(k) / f64::from((1..=k).product::<i32>()));
        let scaled = b.add(b.to_bits(self.polynomial(fraction, series)), b.shl(b.to_bits(shifted), 23));
        let result = b.select(b.compare(Predicate::Lt, x, number(-126.0)), number(0.0), self.to_float(scaled));
        b.select(self.is_nan(x), x, result)
    }

    /// `e + log2(m)` with `m` between the square roots of 1/2 and 2, by the series of `2 atanh((m - 1) / (m + 1))`.
    pub(super) fn log2(&self, x: Value) -> Value {
        let b = self.b;
        let number = |value| b.floats(x.ty.lanes, value);
        let tiny = b.compare(Predicate::Lt, x, number(f32::MIN_POSITIVE));
        let bits = b.to_bits(b.select(tiny, b.mul(x, number(WHOLE)), x));
        let above_root = b.sub(bits, b.to_bits(number(std::f32::consts::FRAC_1_SQRT_2)));
        let exponent = b.binary("arith.shrsi", above_root, b.int(bits.ty, 23));
        let mantissa = self.to_float(b.sub(bits, b.shl(exponent, 23)));
        let ratio = b.div(b.sub(mantissa, number(1.0)), b.add(mantissa, number(1.0)));
        let series = self.polynomial(b.mul(ratio, ratio), (0..5).map(|k| 2.0 / LN_2 / f64::from(2 * k + 1)));
        let whole = b.sub(b.convert("arith.sitofp", exponent, Type::F32), b.select(tiny, number(23.0), number(0.0)));
        let finite = b.compare(Predicate::Lt, x, number(f32::INFINITY));
        let positive = b.select(finite, self.fma(ratio, series, whole), x);
        let edge = b.select(b.compare(Predicate::Eq, x, number(0.0)), number(f32::NEG_INFINITY), number(f32::NAN));
        b.select(b.compare(Predicate::Le, x, number(0.0)), edge, positive)
    }
}
