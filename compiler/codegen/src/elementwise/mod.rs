//! The IR's elementwise operations on MLIR scalars and vectors, with the meaning that [`Scalar`] gives them.
//!
//! Nothing here traps, is contracted by fast math, or calls a library: what the hardware lacks is emulated inline.

mod atomic;
mod half;
mod math;
mod narrow;
mod signal;

use crate::mlir::{Builder, Predicate, Type, Value};
use tilewright_ir::{BinaryOp, CompareOp, Elem, Op, Scalar, UnaryOp};

/// What the target has instructions for.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    /// Whether `f16` and `bf16` keep their own types. If not they are held as `i16`, because LLVM may emit a library
    /// call even for a select on them.
    pub half_types: bool,
    /// Conversions between `f16` and `f32`.
    pub f16_conversions: bool,
    pub fma: bool,
    /// Rounding a float to a whole number.
    pub rounding: bool,
    /// AVX-512's look-up of 64 bytes in a table of 128.
    pub byte_lookups: bool,
}

impl Hardware {
    pub const GPU: Hardware =
        Hardware { half_types: true, f16_conversions: true, fma: true, rounding: true, byte_lookups: false };
}

#[derive(Clone, Copy)]
pub struct Elementwise<'b> {
    b: &'b Builder,
    hardware: Hardware,
}

impl<'b> Elementwise<'b> {
    pub fn new(b: &'b Builder, hardware: Hardware) -> Elementwise<'b> {
        Elementwise { b, hardware }
    }

    /// The type that holds one element in a register.
    pub fn ty(&self, elem: Elem) -> Type {
        match elem {
            Elem::Bool => Type::I1,
            Elem::U8 | Elem::I8 | Elem::E4m3 | Elem::E4m3Fnuz | Elem::E5m2 => Type::I8,
            Elem::I32 => Type::I32,
            Elem::I64 => Type::I64,
            Elem::F16 | Elem::Bf16 if !self.hardware.half_types => Type::I16,
            Elem::F16 => Type::F16,
            Elem::Bf16 => Type::BF16,
            Elem::F32 => Type::F32,
        }
    }

    pub fn constant(&self, scalar: Scalar, lanes: u32) -> Value {
        self.b.bits(self.ty(scalar.elem).vector(lanes), scalar.bits)
    }

    /// Any operation that [`Op::is_elementwise`], on operands in the order of [`Op::operands`]. The first of them has
    /// elements of type `from`, and the result of type `to`.
    pub fn apply(&self, op: &Op, operands: &[Value], from: Elem, to: Elem) -> Value {
        match (op, operands) {
            (Op::Unary(op, _), &[a]) => self.unary(*op, a),
            (Op::Binary(op, ..), &[a, b]) => self.binary(*op, a, b),
            (Op::Fma(..), &[a, b, c]) => self.fma(a, b, c),
            (Op::Compare(op, ..), &[a, b]) => self.compare(*op, a, b),
            (Op::Select(..), &[condition, a, b]) => self.b.select(condition, a, b),
            (Op::Cast(_), &[a]) => self.cast(a, from, to),
            (Op::Halve(_), &[a]) => self.halve(a),
            (Op::Bitcast(_), &[a]) => self.bitcast(a, to),
            _ => unreachable!("{op:?} is not elementwise"),
        }
    }

    pub fn unary(&self, op: UnaryOp, a: Value) -> Value {
        let b = self.b;
        match op {
            UnaryOp::Neg if a.ty.is_float() => b.unary("arith.negf", a),
            UnaryOp::Neg => b.sub(b.zero(a.ty), a),
            UnaryOp::Abs => b.unary(if a.ty.is_float() { "math.absf" } else { "math.absi" }, a),
            UnaryOp::Floor => self.floor(a),
            UnaryOp::Round => self.round(a),
            UnaryOp::Exp2 => self.exp2(a),
            UnaryOp::Log2 => self.log2(a),
            UnaryOp::Tf32 => b.bitcast(b.and_const(b.to_bits(a), UnaryOp::TF32_BITS.into()), a.ty),
            UnaryOp::Sqrt => b.unary("math.sqrt", a),
            UnaryOp::Rsqrt => b.div(b.floats(a.ty.lanes, 1.0), b.unary("math.sqrt", a)),
        }
    }

    pub fn binary(&self, op: BinaryOp, x: Value, y: Value) -> Value {
        let b = self.b;
        // The promise that a divisor is positive does not cover idle lanes, or code hoisted out of its condition.
        let positive = || b.binary("arith.maxui", y, b.int(y.ty, 1));
        match op {
            BinaryOp::Add => b.add(x, y),
            BinaryOp::Sub => b.sub(x, y),
            BinaryOp::Mul => b.mul(x, y),
            BinaryOp::Div if x.ty.is_float() => b.div(x, y),
            BinaryOp::Div => self.floor_divide(x, y),
            BinaryOp::Rem => b.sub(x, b.mul(self.floor_divide(x, y), y)),
            BinaryOp::UDiv => b.div(x, positive()),
            BinaryOp::URem => b.rem(x, positive()),
            BinaryOp::Min => b.min(x, y),
            BinaryOp::Max => b.max(x, y),
            BinaryOp::And => b.and(x, y),
            BinaryOp::Or => b.or(x, y),
            BinaryOp::Xor => b.xor(x, y),
            BinaryOp::Shl => b.binary("arith.shli", x, b.and_const(y, (y.ty.lane_bits() - 1).into())),
            BinaryOp::Shr => b.binary("arith.shrsi", x, b.and_const(y, (y.ty.lane_bits() - 1).into())),
        }
    }

    fn floor_divide(&self, x: Value, y: Value) -> Value {
        let b = self.b;
        let zero = b.zero(x.ty);
        // The hardware traps on a divisor of 0, and on `i32::MIN / -1`. For both divisors the answer is `x * y`.
        let special = b.compare(Predicate::Below, b.add_const(y, 1), b.int(y.ty, 2));
        let divisor = b.select(special, b.int(y.ty, 1), y);
        let truncated = b.binary("arith.divsi", x, divisor);
        let inexact = b.compare(Predicate::Ne, b.mul(truncated, divisor), x);
        let negative = b.compare(Predicate::Lt, b.xor(x, y), zero);
        b.select(special, b.mul(x, y), b.sub(truncated, b.zext(b.and(inexact, negative), x.ty)))
    }

    pub fn fma(&self, x: Value, y: Value, z: Value) -> Value {
        let b = self.b;
        if self.hardware.fma { b.value("math.fma", &[x, y, z], x.ty, &[]) } else { b.add(b.mul(x, y), z) }
    }

    pub fn compare(&self, op: CompareOp, a: Value, b: Value) -> Value {
        let predicate = match op {
            CompareOp::Eq => Predicate::Eq,
            CompareOp::Ne => Predicate::Ne,
            CompareOp::Lt => Predicate::Lt,
            CompareOp::Le => Predicate::Le,
        };
        self.b.compare(predicate, a, b)
    }

    pub fn cast(&self, a: Value, from: Elem, to: Elem) -> Value {
        if from == to {
            return a;
        }
        let b = self.b;
        let wide = match from {
            Elem::Bool | Elem::U8 => b.zext(a, Type::I32),
            Elem::I8 => b.sext(a, Type::I32),
            Elem::E5m2 => self.widen_f16(b.shl(b.zext(a, Type::I16), 8)),
            Elem::E4m3 => self.widen_e4m3(a),
            Elem::E4m3Fnuz => self.widen_fnuz(a),
            Elem::F16 => self.widen_f16(a),
            Elem::Bf16 => self.widen_bf16(a),
            Elem::I32 | Elem::I64 | Elem::F32 => a,
        };
        let int = |ty: Type| match wide.ty.lane_bits() {
            _ if from.is_float() => self.saturate(wide, ty),
            bits if bits > ty.lane_bits() => b.trunc(wide, ty),
            _ => b.sext(wide, ty),
        };
        let float = || b.convert("arith.sitofp", wide, Type::F32);
        match to {
            Elem::Bool => b.compare(Predicate::Ne, wide, b.zero(wide.ty)),
            Elem::U8 => b.trunc(int(Type::I32), Type::I8),
            Elem::I8 | Elem::I32 | Elem::I64 => int(self.ty(to)),
            Elem::E5m2 => self.narrow_e5m2(float()),
            Elem::E4m3 => self.narrow_e4m3(float()),
            Elem::E4m3Fnuz => self.narrow_fnuz(float()),
            Elem::F16 => self.narrow_f16(float()),
            Elem::Bf16 => self.narrow_bf16(float()),
            Elem::F32 => float(),
        }
    }

    /// `llvm.fptosi.sat` means the same, but LLVM scalarises it on x86.
    fn saturate(&self, a: Value, to: Type) -> Value {
        let (b, ty, min) = (self.b, to.vector(a.ty.lanes), i64::MIN >> (64 - to.lane_bits()));
        let least = min as f32;
        let inside = b.convert("arith.fptosi", a, ty);
        let above = b.compare(Predicate::Le, b.floats(ty.lanes, -least), a);
        let below = b.compare(Predicate::Le, a, b.floats(ty.lanes, least));
        let number = b.select(below, b.int(ty, min), b.select(above, b.int(ty, !min), inside));
        b.select(self.is_nan(a), b.zero(ty), number)
    }

    pub fn bitcast(&self, a: Value, to: Elem) -> Value {
        match to {
            Elem::Bool if a.ty.lane_bits() > 1 => self.b.compare(Predicate::Ne, a, self.b.zero(a.ty)),
            Elem::U8 => self.b.zext(a, Type::I8),
            _ => self.b.bitcast(a, self.ty(to).vector(a.ty.lanes)),
        }
    }

    fn is_nan(&self, a: Value) -> Value {
        self.b.compare(Predicate::Ne, a, a)
    }

    fn to_float(self, bits: Value) -> Value {
        self.b.bitcast(bits, Type::F32.vector(bits.ty.lanes))
    }
}
