//! Conversions between `f32` and the floats of eight bits or fewer, in plain integer and float arithmetic. No step
//! has a subnormal operand, which would be slow on some processors.

use super::Elementwise;
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::Elem;

impl Elementwise<'_> {
    /// The `f32` for the low bits of `bits`: a sign above `exponent` and `fraction` bits, with no special values.
    fn widen_finite(&self, bits: Value, exponent: u32, fraction: u32) -> Value {
        let (b, width, bias) = (self.b, exponent + fraction, (1 << (exponent - 1)) - 1);
        let magnitude = b.and_const(bits, (1 << width) - 1);
        let least = b.floats(bits.ty.lanes, 2f32.powi(1 - bias - fraction.cast_signed()));
        let subnormal = b.to_bits(b.mul(b.convert("arith.sitofp", magnitude, Type::F32), least));
        let normal = b.add_const(b.shl(magnitude, 23 - fraction), i64::from(127 - bias) << 23);
        let wide = b.select(b.compare(Predicate::Lt, magnitude, b.int(bits.ty, 1 << fraction)), subnormal, normal);
        self.to_float(b.or(wide, b.shl(b.and_const(bits, 1 << width), 31 - width)))
    }

    /// Converts the E2M1 number in the low nibble of each `i32`.
    pub fn widen_e2m1(&self, bits: Value) -> Value {
        self.widen_finite(bits, 2, 1)
    }

    /// Looks up the two upper bytes of each of 64 numbers, by the seven bits of its magnitude.
    fn look_up_e4m3(&self, a: Value) -> Value {
        let (b, words) = (self.b, Type::I32.vector(64));
        let tables = [0, 64].map(|first| b.to_bits(self.compute_e4m3(b.add_const(b.lane_numbers(a.ty), first))));
        let [low, high] = [16, 24].map(|shift| {
            let [first, second] = tables.map(|table| b.trunc(b.shr(table, shift), Type::I8));
            b.intrinsic("llvm.x86.avx512.vpermi2var.qi.512", &[first, a, second], &[a.ty])[0]
        });
        let high = b.or(high, b.and_const(a, -0x80));
        let bytes = b.shuffle(low, high, (0..256).map(|byte| byte / 4 + byte % 2 * 64));
        self.to_float(b.and_const(b.bitcast(bytes, words), -0x10000))
    }

    pub(super) fn widen_e4m3(&self, a: Value) -> Value {
        let b = self.b;
        if self.hardware.byte_lookups && a.ty.lanes == 64 {
            return self.look_up_e4m3(a);
        }
        if self.hardware.f16_conversions && !self.hardware.half_types {
            // Under an `f16`'s top exponent bit, the code means 2^-8 times its number, subnormals included. That bit is a
            // copy of the sign here. The sum flips it only for a NaN, so the exclusive or leaves it set only then.
            let moved = b.shl(b.sext(a, Type::I16), 7);
            let half = b.xor(moved, b.and_const(b.add_const(moved, 0x80), 0x4000));
            return b.mul(self.widen_f16(half), b.floats(a.ty.lanes, 256.0));
        }
        self.compute_e4m3(a)
    }

    fn compute_e4m3(&self, a: Value) -> Value {
        let (b, bits) = (self.b, self.b.zext(a, Type::I32));
        let is_nan = b.compare(Predicate::Eq, b.and_const(bits, 0x7f), b.int(bits.ty, 0x7f));
        b.select(is_nan, b.floats(a.ty.lanes, f32::NAN), self.widen_finite(bits, 4, 3))
    }

    /// A scale of `Dequantize`.
    pub fn widen_scale(&self, a: Value, elem: Elem) -> Value {
        if elem == Elem::E4m3 {
            return self.widen_e4m3(a);
        }
        let (b, bits) = (self.b, self.b.zext(a, Type::I32));
        // The top bit of the fraction makes 0 the subnormal 2^-127, and 255 a NaN.
        let ordinary = b.compare(Predicate::Below, b.add_const(bits, -1), b.int(bits.ty, 254));
        self.to_float(b.or(b.shl(bits, 23), b.select(ordinary, b.zero(bits.ty), b.int(bits.ty, 1 << 22))))
    }

    /// The low seven bits of the 8-bit float nearest to `magnitude`, which has so many bits of `fraction` and no special values.
    fn float8_bits(&self, magnitude: Value, fraction: u32) -> Value {
        let (b, lanes, dropped, bias) = (self.b, magnitude.ty.lanes, 23 - fraction, (1 << (6 - fraction)) - 1);
        // One ulp of this equals the smallest subnormal number, so the addition does the rounding.
        let big = b.floats(lanes, 2f32.powi(1 - bias + dropped.cast_signed()));
        let subnormal = b.sub(b.to_bits(b.add(magnitude, big)), b.to_bits(big));
        let normal =
            b.shr(self.round_off(b.add_const(b.to_bits(magnitude), -(i64::from(127 - bias) << 23)), dropped), dropped);
        b.select(b.compare(Predicate::Lt, magnitude, b.floats(lanes, 2f32.powi(1 - bias))), subnormal, normal)
    }

    fn with_sign_of(&self, a: Value, bits: Value) -> Value {
        self.b.or(bits, self.b.and_const(self.b.shr(self.b.to_bits(a), 24), 0x80))
    }

    pub(super) fn narrow_e4m3(&self, a: Value) -> Value {
        self.narrow_ocp(a, 3, 448.0)
    }

    /// The `e4m3` nearest to an `f32`, as an `f32`. That takes far less than narrowing it and widening it again.
    pub fn round_to_e4m3(&self, a: Value) -> Value {
        let (b, lanes) = (self.b, a.ty.lanes);
        let magnitude = b.min(b.unary("math.absf", a), b.floats(lanes, 448.0));
        // One ulp of this is a step of `e4m3` at that magnitude, so the addition does the rounding.
        let power = b.and_const(b.to_bits(b.max(magnitude, b.floats(lanes, 2f32.powi(-6)))), 0xff << 23);
        let big = self.to_float(b.add_const(power, 20 << 23));
        let rounded = b.to_bits(b.sub(b.add(magnitude, big), big));
        b.select(self.is_nan(a), a, self.to_float(b.or(rounded, b.and_const(b.to_bits(a), 1 << 31))))
    }

    pub(super) fn narrow_e5m2(&self, a: Value) -> Value {
        self.narrow_ocp(a, 2, 57344.0)
    }

    fn narrow_ocp(&self, a: Value, fraction: u32, largest: f32) -> Value {
        let b = self.b;
        let number = self.float8_bits(b.min(b.unary("math.absf", a), b.floats(a.ty.lanes, largest)), fraction);
        b.trunc(b.select(self.is_nan(a), b.int(number.ty, 0x7f), self.with_sign_of(a, number)), Type::I8)
    }

    pub(super) fn widen_fnuz(&self, a: Value) -> Value {
        let (b, bits, lanes) = (self.b, self.b.zext(a, Type::I32), a.ty.lanes);
        let number = b.mul(self.widen_finite(bits, 4, 3), b.floats(lanes, 0.5));
        b.select(b.compare(Predicate::Eq, bits, b.int(bits.ty, 0x80)), b.floats(lanes, f32::NAN), number)
    }

    pub(super) fn narrow_fnuz(&self, a: Value) -> Value {
        let b = self.b;
        let magnitude = b.min(b.unary("math.absf", a), b.floats(a.ty.lanes, 240.0));
        let number = self.float8_bits(b.add(magnitude, magnitude), 3);
        let is_zero = b.compare(Predicate::Eq, number, b.zero(number.ty));
        let signed = b.select(is_zero, number, self.with_sign_of(a, number));
        b.trunc(b.select(self.is_nan(a), b.int(number.ty, 0x80), signed), Type::I8)
    }

    /// `Halve` of each byte of an integer of any width. No sum carries from one byte into the next.
    pub fn halve(&self, bytes: Value) -> Value {
        let b = self.b;
        let each = |byte: u64| b.bits(bytes.ty, byte * 0x0101_0101_0101_0101);
        let magnitudes = b.and(bytes, each(0x7f));
        let (is_number, is_nan) = (b.add(magnitudes, each(0x7f)), b.and(b.add(magnitudes, each(1)), each(0x80)));
        // A zero loses its sign. A NaN gains one, and adding one to its magnitude clears that.
        let signs = b.and(b.and(bytes, is_number), each(0x80));
        b.or(b.add(magnitudes, b.shr(is_nan, 7)), signs)
    }
}
