//! Element and tile types.

use crate::Shape;
use serde::{Deserialize, Serialize};
use std::fmt;

/// The type of one element. Arithmetic is defined on `Bool`, `I32`, `I64` and `F32` alone; the others are storage
/// types, which can be loaded, stored, cast, selected, rearranged and fed to a dot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Elem {
    /// A kernel sees a tensor of these as one of `U8`.
    Bool,
    U8,
    I8,
    I32,
    I64,
    /// The OCP 8-bit float: up to ±448, with NaN and no infinity.
    E4m3,
    /// The 8-bit float of gfx942: up to ±240, with one zero, and the byte 0x80 for NaN.
    E4m3Fnuz,
    /// The OCP 8-bit float that is the upper byte of an `F16`: up to ±57344, with infinities.
    E5m2,
    F16,
    Bf16,
    F32,
}

impl Elem {
    pub const ALL: [Elem; 11] = {
        use Elem::{Bf16, Bool, E4m3, E4m3Fnuz, E5m2, F16, F32, I8, I32, I64, U8};
        [Bool, U8, I8, I32, I64, E4m3, E4m3Fnuz, E5m2, F16, Bf16, F32]
    };

    pub fn name(self) -> &'static str {
        match self {
            Elem::Bool => "bool",
            Elem::U8 => "u8",
            Elem::I8 => "i8",
            Elem::I32 => "i32",
            Elem::I64 => "i64",
            Elem::E4m3 => "e4m3",
            Elem::E4m3Fnuz => "e4m3fnuz",
            Elem::E5m2 => "e5m2",
            Elem::F16 => "f16",
            Elem::Bf16 => "bf16",
            Elem::F32 => "f32",
        }
    }

    pub fn from_name(name: &str) -> Option<Elem> {
        Elem::ALL.into_iter().find(|elem| elem.name() == name)
    }

    /// The type of the sums of a dot of these.
    pub const fn sums(self) -> Elem {
        if matches!(self, Elem::I8) { Elem::I32 } else { Elem::F32 }
    }

    pub const fn bytes(self) -> u32 {
        match self {
            Elem::Bool | Elem::U8 | Elem::I8 | Elem::E4m3 | Elem::E4m3Fnuz | Elem::E5m2 => 1,
            Elem::F16 | Elem::Bf16 => 2,
            Elem::I32 | Elem::F32 => 4,
            Elem::I64 => 8,
        }
    }

    pub fn is_float(self) -> bool {
        self.arithmetic() == Elem::F32
    }

    /// Whether it is `I32` or `I64`, the types of positions and lengths.
    pub fn is_index(self) -> bool {
        matches!(self, Elem::I32 | Elem::I64)
    }

    /// The type that holds it in memory.
    pub fn stored(self) -> Elem {
        if self == Elem::Bool { Elem::U8 } else { self }
    }

    /// The type that arithmetic on this one is done in.
    pub fn arithmetic(self) -> Elem {
        match self {
            Elem::Bool => Elem::Bool,
            Elem::U8 | Elem::I8 | Elem::I32 => Elem::I32,
            Elem::I64 => Elem::I64,
            Elem::E4m3 | Elem::E4m3Fnuz | Elem::E5m2 | Elem::F16 | Elem::Bf16 | Elem::F32 => Elem::F32,
        }
    }
}

impl fmt::Display for Elem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A tile of static shape, every axis at least 1 long. A scalar is a tile with no axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub elem: Elem,
    pub shape: Shape,
}

impl Type {
    pub const fn scalar(elem: Elem) -> Type {
        Type { elem, shape: Shape::SCALAR }
    }

    pub fn tile(elem: Elem, shape: &[u32]) -> Type {
        Type { elem, shape: shape.into() }
    }

    pub fn is_scalar(&self) -> bool {
        self.shape.is_empty()
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().fold(1, |product, &size| product.saturating_mul(size.into()))
    }

    /// The result of [`Op::Dequantize`](crate::Op::Dequantize), or what is wrong with its operands.
    pub fn dequantized(codes: &Type, scales: &Type) -> Result<Type, String> {
        if let Some(ty) = [codes, scales].into_iter().find(|ty| !matches!(ty.elem, Elem::U8 | Elem::E4m3)) {
            return Err(format!("codes and scales are `u8` or `e4m3`, not `{}`", ty.elem));
        }
        let (rows, columns, groups) = Type::groups_of(codes, scales)?;
        let numbers = if codes.elem == Elem::U8 { 2 * columns } else { columns };
        if numbers != 16 * groups && numbers != 32 * groups {
            return Err(format!("a row has {numbers} numbers and {groups} scales, but a scale serves 16 or 32"));
        }
        Ok(Type::tile(Elem::Bf16, &[rows, &[numbers]].concat()))
    }

    /// The same for one with zero points.
    pub fn dequantized_int4(codes: &Type, scales: &Type, zeros: &Type) -> Result<Type, String> {
        if codes.elem != Elem::U8 || !matches!(scales.elem, Elem::Bf16 | Elem::F16) {
            return Err(format!(
                "codes are `u8` and scales `bf16` or `f16`, not `{}` and `{}`",
                codes.elem, scales.elem
            ));
        } else if *zeros != scales.with_elem(Elem::U8) {
            return Err(format!("the zero points should be `{}`, not `{zeros}`", scales.with_elem(Elem::U8)));
        }
        let (rows, columns, groups) = Type::groups_of(codes, scales)?;
        if ![16, 32, 64, 128, 256].map(|group| group * groups).contains(&(2 * columns)) {
            return Err(format!(
                "a row has {} numbers and {groups} scales, but a scale serves 16, 32, 64, 128 or 256",
                2 * columns
            ));
        }
        Ok(Type::tile(scales.elem, &[rows, &[2 * columns]].concat()))
    }

    /// The axes that codes and scales share, and the last axis of each.
    fn groups_of<'t>(codes: &'t Type, scales: &Type) -> Result<(&'t [u32], u32, u32), String> {
        match (codes.shape.split_last(), scales.shape.split_last()) {
            (Some((&columns, rows)), Some((&groups, same))) if rows == same => Ok((rows, columns, groups)),
            _ => Err(format!("`{codes}` and `{scales}` must be tiles that differ in their last axis alone")),
        }
    }

    pub fn with_elem(&self, elem: Elem) -> Type {
        Type { elem, shape: self.shape.clone() }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.is_scalar() {
            write!(f, "{:?} ", self.shape)?;
        }
        write!(f, "{}", self.elem)
    }
}
