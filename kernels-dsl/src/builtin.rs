//! The functions that the prelude cannot define.

use std::ops::RangeInclusive;
use tilewright_ir::{BinaryOp, ReduceOp, UnaryOp};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Builtin {
    Unary(UnaryOp),
    Binary(BinaryOp),
    Reduce(ReduceOp),
    AtomicAdd,
    Bitcast,
    Cdiv,
    Cumsum,
    Dequantize,
    Has,
    Iota,
    Positions,
    Reshape,
    Span,
    StaticAssert,
    Transpose,
    Where,
    /// Inserts an axis that is 1 long.
    Expand,
    /// Each element's position along an axis.
    Indices,
    /// The bound of a span, or the largest possible size if it has none.
    End,
    /// A power of two that is known at compile time to divide an integer.
    Alignment,
}

/// Each built-in function's name and parameters; a parameter in brackets is optional. Names that start with `_` are
/// private to the library.
pub const BUILTINS: [(&str, Builtin, &[&str]); 29] = [
    ("abs", Builtin::Unary(UnaryOp::Abs), &["x"]),
    ("floor", Builtin::Unary(UnaryOp::Floor), &["x"]),
    ("round", Builtin::Unary(UnaryOp::Round), &["x"]),
    ("exp2", Builtin::Unary(UnaryOp::Exp2), &["x"]),
    ("log2", Builtin::Unary(UnaryOp::Log2), &["x"]),
    ("sqrt", Builtin::Unary(UnaryOp::Sqrt), &["x"]),
    ("rsqrt", Builtin::Unary(UnaryOp::Rsqrt), &["x"]),
    ("minimum", Builtin::Binary(BinaryOp::Min), &["a", "b"]),
    ("maximum", Builtin::Binary(BinaryOp::Max), &["a", "b"]),
    ("sum", Builtin::Reduce(ReduceOp::Sum), &["x", "axis"]),
    ("min", Builtin::Reduce(ReduceOp::Min), &["x", "axis"]),
    ("max", Builtin::Reduce(ReduceOp::Max), &["x", "axis"]),
    ("atomic_add", Builtin::AtomicAdd, &["view", "value"]),
    ("bitcast", Builtin::Bitcast, &["x", "type"]),
    ("cdiv", Builtin::Cdiv, &["a", "b"]),
    ("cumsum", Builtin::Cumsum, &["x", "axis"]),
    ("dequantize", Builtin::Dequantize, &["codes", "scales"]),
    ("has", Builtin::Has, &["tensor"]),
    ("iota", Builtin::Iota, &["length"]),
    ("positions", Builtin::Positions, &["span"]),
    ("reshape", Builtin::Reshape, &["x", "shape"]),
    ("span", Builtin::Span, &["start", "length", "[end]"]),
    ("static_assert", Builtin::StaticAssert, &["condition", "message"]),
    ("transpose", Builtin::Transpose, &["x", "axes"]),
    ("where", Builtin::Where, &["condition", "a", "b"]),
    ("_expand", Builtin::Expand, &["x", "axis"]),
    ("_indices", Builtin::Indices, &["x", "axis"]),
    ("_end", Builtin::End, &["span"]),
    ("_alignment", Builtin::Alignment, &["x"]),
];

impl Builtin {
    pub fn params(self) -> &'static [&'static str] {
        BUILTINS.iter().find(|(_, builtin, _)| *builtin == self).map_or(&[], |(_, _, params)| params)
    }
}

/// How many arguments a function with these parameters takes.
pub fn arity(params: &[&str]) -> RangeInclusive<usize> {
    params.iter().filter(|param| !param.starts_with('[')).count()..=params.len()
}
