//! The values that a caller gives to a kernel's parameters.

use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use tilewright_ir::{Elem, Placement, Scalar};

/// The value of a static dimension or of a `const`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Constant {
    Int(i64),
    /// The bits of an `f32`, so that it can be part of a key.
    Float(u32),
    Bool(bool),
    Text(String),
}

/// Everything that is compiled into a kernel, except its tuning parameters. Names are spelled as in the source. Omitted
/// names take their defaults and unused ones are ignored, so one value serves all kernels of a file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Bindings {
    /// Static dimensions and `const`s.
    pub constants: BTreeMap<String, Constant>,
    pub types: BTreeMap<String, Elem>,
    /// The optional tensors that are given.
    pub present: BTreeSet<String>,
    /// Divisibility hints: for each `dyn` dimension that is a row length, a number that the kernel may assume divides
    /// it.
    pub multiples: BTreeMap<String, u32>,
    /// The tensors that are not dense, or not aligned.
    pub placements: BTreeMap<String, Placement>,
}

/// What is known of one use of a kernel. [`crate::Signature::set`] and [`crate::Signature::infer`] fill it in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Call {
    pub bindings: Bindings,
    /// Dynamic dimensions and scalar parameters, by their names in `Kernel::args`.
    pub args: BTreeMap<String, Scalar>,
}

impl Bindings {
    /// Sets a static dimension or a `const`.
    pub fn with(mut self, name: &str, value: impl Into<Constant>) -> Bindings {
        self.constants.insert(name.to_owned(), value.into());
        self
    }

    pub fn with_type(mut self, name: &str, elem: Elem) -> Bindings {
        self.types.insert(name.to_owned(), elem);
        self
    }

    /// Marks an optional tensor as present.
    pub fn with_tensor(mut self, name: &str) -> Bindings {
        self.present.insert(name.to_owned());
        self
    }
}

/// As in `K=64,N=32,T=bf16,bias`.
impl fmt::Display for Bindings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let constants = self.constants.iter().map(|(name, value)| format!("{name}={value}"));
        let types = self.types.iter().map(|(name, elem)| format!("{name}={elem}"));
        f.write_str(&constants.chain(types).chain(self.present.iter().cloned()).collect::<Vec<_>>().join(","))
    }
}

impl fmt::Display for Constant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Constant::Int(value) => value.fmt(f),
            Constant::Float(bits) => write!(f, "{:?}", f32::from_bits(*bits)),
            Constant::Bool(value) => value.fmt(f),
            Constant::Text(text) => text.fmt(f),
        }
    }
}

impl From<i32> for Constant {
    fn from(value: i32) -> Constant {
        Constant::Int(value.into())
    }
}

impl From<u32> for Constant {
    fn from(value: u32) -> Constant {
        Constant::Int(value.into())
    }
}

impl From<usize> for Constant {
    fn from(value: usize) -> Constant {
        Constant::Int(value.try_into().unwrap_or(i64::MAX))
    }
}

impl From<f32> for Constant {
    fn from(value: f32) -> Constant {
        Constant::Float(value.to_bits())
    }
}

impl From<bool> for Constant {
    fn from(value: bool) -> Constant {
        Constant::Bool(value)
    }
}

impl From<&str> for Constant {
    fn from(text: &str) -> Constant {
        Constant::Text(text.to_owned())
    }
}
