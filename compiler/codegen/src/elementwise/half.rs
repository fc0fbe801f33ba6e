//! Conversions between `f32` and the 16-bit floats. Narrowing rounds to nearest even, and a NaN stays one.

use super::Elementwise;
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::Elem;

/// The difference between the exponent biases of `f32` and `f16`, in place in an `f32`.
const REBIAS: i64 = (127 - 15) << 23;

impl Elementwise<'_> {
    pub(super) fn widen_bf16(&self, a: Value) -> Value {
        let b = self.b;
        self.to_float(b.shl(b.zext(b.to_bits(a), Type::I32), 16))
    }

    pub(super) fn narrow_bf16(&self, a: Value) -> Value {
        let b = self.b;
        if self.hardware.half_types {
            return b.convert("arith.truncf", a, Type::BF16);
        }
        let bits = b.to_bits(a);
        let quiet = b.or(bits, b.int(bits.ty, 1 << 22));
        b.trunc(b.shr(b.select(self.is_nan(a), quiet, self.round_off(bits, 16)), 16), Type::I16)
    }

    /// Adds what makes dropping the `low` bits round to nearest even.
    pub(super) fn round_off(&self, bits: Value, low: u32) -> Value {
        let b = self.b;
        b.add(b.add_const(bits, (1 << (low - 1)) - 1), b.and_const(b.shr(bits, low), 1))
    }

    pub(super) fn widen_f16(&self, a: Value) -> Value {
        let (b, lanes) = (self.b, a.ty.lanes);
        if self.hardware.f16_conversions {
            return b.convert("arith.extf", b.bitcast(a, Type::F16.vector(lanes)), Type::F32);
        }
        let bits = b.zext(a, Type::I32);
        let magnitude = b.and_const(bits, 0x7fff);
        let under = |limit| b.compare(Predicate::Lt, magnitude, b.int(bits.ty, limit));
        let subnormal = b.mul(b.convert("arith.sitofp", magnitude, Type::F32), b.floats(lanes, 2f32.powi(-24)));
        // Rebiasing twice takes the exponent of infinities and NaNs from 31 to 255.
        let rebias = b.select(under(0x7c00), b.int(bits.ty, REBIAS), b.int(bits.ty, 2 * REBIAS));
        let wide = b.select(under(0x400), b.to_bits(subnormal), b.add(b.shl(magnitude, 13), rebias));
        self.to_float(b.or(wide, b.shl(b.and_const(bits, 0x8000), 16)))
    }

    pub(super) fn narrow_f16(&self, a: Value) -> Value {
        let (b, lanes) = (self.b, a.ty.lanes);
        if self.hardware.f16_conversions {
            return b.bitcast(b.convert("arith.truncf", a, Type::F16), self.ty(Elem::F16).vector(lanes));
        }
        let bits = b.to_bits(a);
        let magnitude = b.and_const(bits, 0x7fff_ffff);
        // One ulp of 0.5 equals the smallest subnormal `f16`, so the addition does the rounding.
        let half = b.floats(lanes, 0.5);
        let subnormal = b.sub(b.to_bits(b.add(self.to_float(magnitude), half)), b.to_bits(half));
        let normal = b.shr(self.round_off(b.add_const(magnitude, -REBIAS), 13), 13);
        let tiny = b.compare(Predicate::Lt, magnitude, b.to_bits(b.floats(lanes, 2f32.powi(-14))));
        let number = b.select(tiny, subnormal, b.min(normal, b.int(bits.ty, 0x7c00)));
        let nan = b.or(b.and_const(b.shr(magnitude, 13), 0x3ff), b.int(bits.ty, 0x7e00));
        b.trunc(b.or(b.select(self.is_nan(a), nan, number), b.and_const(b.shr(bits, 16), 0x8000)), Type::I16)
    }
}
