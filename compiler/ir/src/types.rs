//! Element and tile types.

use serde::{Deserialize, Serialize};
use std::fmt;

/// The type of one element. Arithmetic is defined on `Bool`, `I32` and `F32` alone; the others are storage
/// types, which can be loaded, stored, cast, selected, rearranged and fed to a dot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Elem {
    /// Never the element of a tensor.
    Bool,
    U8,
    I32,
    F16,
    Bf16,
    F32,
}

impl Elem {
    pub const ALL: [Elem; 6] = [Elem::Bool, Elem::U8, Elem::I32, Elem::F16, Elem::Bf16, Elem::F32];

    pub fn name(self) -> &'static str {
        match self {
            Elem::Bool => "bool",
            Elem::U8 => "u8",
            Elem::I32 => "i32",
            Elem::F16 => "f16",
            Elem::Bf16 => "bf16",
            Elem::F32 => "f32",
        }
    }

    pub fn from_name(name: &str) -> Option<Elem> {
        Elem::ALL.into_iter().find(|elem| elem.name() == name)
    }

    pub fn bytes(self) -> u32 {
        match self {
            Elem::Bool | Elem::U8 => 1,
            Elem::F16 | Elem::Bf16 => 2,
            Elem::I32 | Elem::F32 => 4,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Elem::F16 | Elem::Bf16 | Elem::F32)
    }

    /// The type that arithmetic on this one is done in.
    pub fn arithmetic(self) -> Elem {
        match self {
            Elem::Bool => Elem::Bool,
            Elem::U8 | Elem::I32 => Elem::I32,
            Elem::F16 | Elem::Bf16 | Elem::F32 => Elem::F32,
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
    pub shape: Vec<u32>,
}

impl Type {
    pub fn scalar(elem: Elem) -> Type {
        Type { elem, shape: Vec::new() }
    }

    pub fn tile(elem: Elem, shape: &[u32]) -> Type {
        Type { elem, shape: shape.to_vec() }
    }

    pub fn is_scalar(&self) -> bool {
        self.shape.is_empty()
    }

    pub fn elements(&self) -> u64 {
        self.shape.iter().fold(1, |product, &size| product.saturating_mul(size.into()))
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
