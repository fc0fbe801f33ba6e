//! One element's value, and the meaning of the elementwise operations. Constant folding and the interpreter
//! both evaluate through here.

use crate::{BinaryOp, CompareOp, Elem, UnaryOp};
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use std::fmt;

/// An element, held as its bits so that it can be compared and hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scalar {
    pub elem: Elem,
    pub bits: u64,
}

impl From<bool> for Scalar {
    fn from(value: bool) -> Scalar {
        Scalar { elem: Elem::Bool, bits: value.into() }
    }
}

impl From<i32> for Scalar {
    fn from(value: i32) -> Scalar {
        Scalar { elem: Elem::I32, bits: value.cast_unsigned().into() }
    }
}

impl From<i64> for Scalar {
    fn from(value: i64) -> Scalar {
        Scalar { elem: Elem::I64, bits: value.cast_unsigned() }
    }
}

impl From<f32> for Scalar {
    fn from(value: f32) -> Scalar {
        Scalar { elem: Elem::F32, bits: value.to_bits().into() }
    }
}

impl Scalar {
    pub fn zero(elem: Elem) -> Scalar {
        Scalar { elem, bits: 0 }
    }

    /// An element from its little-endian bytes.
    pub fn from_bytes(elem: Elem, bytes: &[u8]) -> Scalar {
        Scalar { elem, bits: bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte)) }
    }

    /// Reads a kernel's argument of type `I32`, `I64` or `F32`.
    pub fn parse(elem: Elem, text: &str) -> Option<Scalar> {
        match elem {
            Elem::F32 => text.parse::<f32>().ok().map(Scalar::from),
            Elem::I64 => text.parse::<i64>().ok().map(Scalar::from),
            _ => text.parse::<i32>().ok().map(Scalar::from),
        }
    }

    /// The low 32 bits, which are all of them but for an `i64`.
    #[inline(always)]
    pub fn word(self) -> u32 {
        self.bits as u32
    }

    /// Floats round towards zero and saturate, with NaN as 0. An `i64` wraps.
    #[inline(always)]
    pub fn to_i32(self) -> i32 {
        match self.elem {
            Elem::I8 => (self.bits as i8).into(),
            elem if elem.is_float() => self.to_f32() as i32,
            _ => self.bits as i32,
        }
    }

    #[inline(always)]
    pub fn to_i64(self) -> i64 {
        match self.elem {
            Elem::I64 => self.bits.cast_signed(),
            elem if elem.is_float() => self.to_f32() as i64,
            _ => self.to_i32().into(),
        }
    }

    #[inline(always)]
    pub fn to_f32(self) -> f32 {
        match self.elem {
            Elem::F32 => f32::from_bits(self.word()),
            Elem::E4m3 => F8E4M3::from_bits(self.bits as u8).to_f32(),
            Elem::E4m3Fnuz => widen_fnuz(self.bits as u8),
            Elem::E5m2 => f16::from_bits((self.bits as u16) << 8).to_f32(),
            Elem::F16 => f16::from_bits(self.bits as u16).to_f32(),
            Elem::Bf16 => bf16::from_bits(self.bits as u16).to_f32(),
            Elem::I8 => (self.bits as i8).into(),
            Elem::I64 => self.bits.cast_signed() as f32,
            Elem::Bool | Elem::U8 | Elem::I32 => self.bits as i32 as f32,
        }
    }

    pub fn to_bool(self) -> bool {
        if self.elem.is_float() { self.to_f32() != 0.0 } else { self.bits != 0 }
    }

    /// Floats go through `f32` and round to nearest even, and 8-bit ones saturate. A narrower integer keeps the low bits of an
    /// integer. From a float, a signed integer saturates, and `u8` is the low byte of the `i32`.
    #[inline(always)]
    pub fn cast(self, elem: Elem) -> Scalar {
        let bits = match elem {
            Elem::Bool => self.to_bool().into(),
            Elem::I8 if self.elem.is_float() => (self.to_f32() as i8).cast_unsigned().into(),
            Elem::U8 | Elem::I8 => (self.to_i32() as u8).into(),
            Elem::I32 => self.to_i32().cast_unsigned().into(),
            Elem::I64 => self.to_i64().cast_unsigned(),
            Elem::E4m3 => F8E4M3::from_f32(self.to_f32()).to_bits().into(),
            Elem::E4m3Fnuz => narrow_fnuz(self.to_f32()).into(),
            Elem::E5m2 if self.to_f32().is_nan() => 0x7f,
            Elem::E5m2 => F8E5M2::from_f32(self.to_f32().clamp(-57344.0, 57344.0)).to_bits().into(),
            Elem::F16 => f16::from_f32(self.to_f32()).to_bits().into(),
            Elem::Bf16 => bf16::from_f32(self.to_f32()).to_bits().into(),
            Elem::F32 => self.to_f32().to_bits().into(),
        };
        Scalar { elem, bits }
    }

    /// The little-endian bytes of numbers that are [cast](Scalar::cast) to `elem`.
    pub fn encode(elem: Elem, values: &[f32]) -> Vec<u8> {
        let bits = values.iter().map(|&value| Scalar::from(value).cast(elem).bits);
        match elem.bytes() {
            1 => bits.map(|bits| bits as u8).collect(),
            2 => bits.flat_map(|bits| (bits as u16).to_le_bytes()).collect(),
            4 => bits.flat_map(|bits| (bits as u32).to_le_bytes()).collect(),
            _ => bits.flat_map(u64::to_le_bytes).collect(),
        }
    }

    /// Half of an `e4m3`, as an `e4m3fnuz`.
    pub fn halve(self) -> Scalar {
        Scalar::from(self.to_f32() / 2.0).cast(Elem::E4m3Fnuz)
    }

    /// The numbers that a code of [`Op::Dequantize`](crate::Op::Dequantize) stands for, in order.
    pub fn decode(self) -> impl Iterator<Item = f32> {
        const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
        let nibble = |bits: u64| E2M1[bits as usize & 7] * if bits & 8 == 0 { 1.0 } else { -1.0 };
        let values = match self.elem {
            Elem::U8 => [Some(nibble(self.bits)), Some(nibble(self.bits >> 4))],
            _ => [Some(self.to_f32()), None],
        };
        values.into_iter().flatten()
    }

    /// The number that a scale of [`Op::Dequantize`](crate::Op::Dequantize) stands for.
    pub fn decode_scale(self) -> f32 {
        match (self.elem, self.word()) {
            (Elem::U8, 0) => f32::MIN_POSITIVE / 2.0,
            (Elem::U8, 255) => f32::NAN,
            (Elem::U8, exponent) => f32::from_bits(exponent << 23),
            _ => self.to_f32(),
        }
    }

    pub fn unary(self, op: UnaryOp) -> Scalar {
        let (int, float) = (self.elem.is_index(), self.to_f32());
        match op {
            UnaryOp::Neg if int => self.wrapped(self.to_i64().wrapping_neg()),
            UnaryOp::Abs if int => self.wrapped(self.to_i64().wrapping_abs()),
            UnaryOp::Neg => (-float).into(),
            UnaryOp::Abs => float.abs().into(),
            UnaryOp::Floor => float.floor().into(),
            UnaryOp::Round => float.round_ties_even().into(),
            UnaryOp::Exp2 => float.exp2().into(),
            UnaryOp::Log2 => float.log2().into(),
            UnaryOp::Sqrt => float.sqrt().into(),
            UnaryOp::Rsqrt => float.sqrt().recip().into(),
            UnaryOp::Tf32 => f32::from_bits(float.to_bits() & UnaryOp::TF32_BITS).into(),
        }
    }

    /// The low bits of an integer, as this one's type.
    #[inline(always)]
    fn wrapped(self, value: i64) -> Scalar {
        Scalar { bits: if self.elem == Elem::I64 { value.cast_unsigned() } else { (value as u32).into() }, ..self }
    }

    /// The operands' type must be one that `op` [accepts](BinaryOp::accepts).
    #[inline(always)]
    pub fn binary(self, op: BinaryOp, other: Scalar) -> Scalar {
        if self.elem == Elem::F32 {
            let (a, b) = (self.to_f32(), other.to_f32());
            return Scalar::from(match op {
                BinaryOp::Add => a + b,
                BinaryOp::Sub => a - b,
                BinaryOp::Mul => a * b,
                BinaryOp::Div => a / b,
                BinaryOp::Min => a.min(b),
                BinaryOp::Max => a.max(b),
                _ => unreachable!("{op:?} is not defined on f32"),
            });
        }
        let (a, b, shifts) = (self.to_i64(), other.to_i64(), i64::from(8 * self.elem.bytes() - 1));
        let quotient = || match b {
            0 => 0,
            _ => a.wrapping_div(b) - i64::from(a.wrapping_rem(b) != 0 && (a < 0) != (b < 0)),
        };
        let result = match op {
            BinaryOp::Add => a.wrapping_add(b),
            BinaryOp::Sub => a.wrapping_sub(b),
            BinaryOp::Mul => a.wrapping_mul(b),
            BinaryOp::Div | BinaryOp::UDiv => quotient(),
            BinaryOp::Rem | BinaryOp::URem => a.wrapping_sub(quotient().wrapping_mul(b)),
            BinaryOp::Min => a.min(b),
            BinaryOp::Max => a.max(b),
            BinaryOp::And => a & b,
            BinaryOp::Or => a | b,
            BinaryOp::Xor => a ^ b,
            BinaryOp::Shl => a << (b & shifts),
            BinaryOp::Shr => a >> (b & shifts),
        };
        self.wrapped(result)
    }

    #[inline(always)]
    pub fn compare(self, op: CompareOp, other: Scalar) -> Scalar {
        let order = match self.elem {
            Elem::F32 => self.to_f32().partial_cmp(&other.to_f32()),
            _ => Some(self.to_i64().cmp(&other.to_i64())),
        };
        Scalar::from(match (op, order) {
            (_, None) => op == CompareOp::Ne,
            (CompareOp::Eq, Some(order)) => order.is_eq(),
            (CompareOp::Ne, Some(order)) => order.is_ne(),
            (CompareOp::Lt, Some(order)) => order.is_lt(),
            (CompareOp::Le, Some(order)) => order.is_le(),
        })
    }
}

/// A byte has half the value that it has as `e4m3`, except for the bytes of that type's NaNs and negative zero.
fn widen_fnuz(byte: u8) -> f32 {
    match byte {
        0x80 => f32::NAN,
        0x7f => 240.0,
        0xff => -240.0,
        _ => F8E4M3::from_bits(byte).to_f32() / 2.0,
    }
}

fn narrow_fnuz(x: f32) -> u8 {
    let magnitude = if x.abs() > 232.0 { 0x7f } else { F8E4M3::from_f32(2.0 * x.abs()).to_bits() };
    match magnitude {
        _ if x.is_nan() => 0x80,
        1.. if x < 0.0 => magnitude | 0x80,
        _ => magnitude,
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.elem {
            Elem::Bool => write!(f, "{}", self.to_bool()),
            Elem::U8 | Elem::I8 | Elem::I32 | Elem::I64 => write!(f, "{}", self.to_i64()),
            _ => write!(f, "{:?}", self.to_f32()),
        }
    }
}
