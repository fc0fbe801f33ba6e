//! What a kernel takes: its tensors and scalars, and those parameters of its file that it uses.

use crate::Constant;
use std::fmt;
use tilewright_ir::Elem;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Signature {
    pub name: String,
    pub tensors: Vec<TensorParam>,
    pub scalars: Vec<ScalarParam>,
    /// Dimensions that are run-time arguments.
    pub dynamic_dims: Vec<String>,
    /// Dimensions that are compiled in. Some may be in none of this kernel's tensors.
    pub static_dims: Vec<String>,
    pub consts: Vec<ConstParam>,
    pub types: Vec<TypeParam>,
    pub tuning: Vec<TuneParam>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorParam {
    pub name: String,
    pub dims: Vec<Size>,
    pub elem: ElemRef,
    pub mutable: bool,
    pub optional: bool,
}

/// A run-time `i32`, `i64` or `f32`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScalarParam {
    pub name: String,
    pub elem: Elem,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConstParam {
    pub name: String,
    /// The default also determines the type. A parameter with no default is an integer.
    pub default: Option<Constant>,
    /// The allowed values of a string parameter; empty for other types.
    pub choices: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TypeParam {
    pub name: String,
    pub default: ElemRef,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TuneParam {
    pub name: String,
    /// The first is the default. Empty for an undeclared `BM`, `BN` or `BK`, which has no default.
    pub candidates: Vec<u32>,
}

/// An element type as the source gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ElemRef {
    Fixed(Elem),
    Param(String),
}

/// The size of a tensor's axis as the source gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Size {
    Fixed(u32),
    Dynamic(String),
    /// A static dimension or an integer `const`.
    Static(String),
    /// One of `+ - * / %`.
    Binary(char, Box<[Size; 2]>),
    /// `cdiv(a, b)`.
    Cdiv(Box<[Size; 2]>),
}

impl Signature {
    pub fn tensor(&self, name: &str) -> Option<&TensorParam> {
        self.tensors.iter().find(|tensor| tensor.name == name)
    }

    /// Every name that [`Signature::set`] takes. No two differ in letter case alone.
    pub fn settable(&self) -> impl Iterator<Item = &str> {
        let dims = self.dynamic_dims.iter().chain(&self.static_dims);
        let consts = self.consts.iter().map(|param| &param.name);
        let types = self.types.iter().map(|param| &param.name);
        let scalars = self.scalars.iter().map(|param| &param.name);
        dims.chain(consts).chain(types).chain(scalars).map(String::as_str)
    }
}

impl Size {
    /// The `dyn` dimensions that it is made of.
    pub fn dynamic_dims(&self) -> Vec<&String> {
        match self {
            Size::Dynamic(name) => vec![name],
            Size::Binary(_, sizes) | Size::Cdiv(sizes) => sizes.iter().flat_map(Size::dynamic_dims).collect(),
            _ => Vec::new(),
        }
    }
}

impl fmt::Display for ElemRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            ElemRef::Fixed(elem) => elem.fmt(f),
            ElemRef::Param(name) => name.fmt(f),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operand = |size: &Size| if let Size::Binary(..) = size { format!("({size})") } else { size.to_string() };
        match self {
            Size::Fixed(size) => size.fmt(f),
            Size::Dynamic(name) | Size::Static(name) => name.fmt(f),
            Size::Binary(op, sizes) => write!(f, "{} {op} {}", operand(&sizes[0]), operand(&sizes[1])),
            Size::Cdiv(sizes) => write!(f, "cdiv({}, {})", sizes[0], sizes[1]),
        }
    }
}

/// Prints the parameter as it is written in the source.
impl fmt::Display for TensorParam {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims: Vec<_> = self.dims.iter().map(Size::to_string).collect();
        let (optional, mutable) = (if self.optional { "?" } else { "" }, if self.mutable { "mut " } else { "" });
        write!(f, "{}{optional}: {mutable}[{}] {}", self.name, dims.join(", "), self.elem)
    }
}
