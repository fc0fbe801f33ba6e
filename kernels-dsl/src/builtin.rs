//! The functions that the prelude cannot define.

use std::ops::RangeInclusive;
use tilewright_ir::{AtomicOp, BinaryOp, ReduceOp, UnaryOp};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Builtin {
    Unary(UnaryOp),
    Binary(BinaryOp),
    Reduce(ReduceOp),
    /// The operation, or `None` for a compare-and-swap.
    Atomic(Option<AtomicOp>),
    Signal,
    Wait,
    Assert,
    /// `reduce` or `scan`, with a function of the user's.
    Combine {
        is_scan: bool,
    },
    Concat,
    Print,
    Split,
    Stack,
    Zip,
    Bitcast,
    Cdiv,
    Cumsum,
    Dequantize,
    DequantizeInt4,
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
    /// A tile's element type, the length of one of its axes, and the product of the lengths after that.
    Type,
    Length,
    Stride,
    /// Gives a tile the shape of another, but for the length of one axis.
    ReshapeLike,
}

/// Each built-in function's name and parameters; a parameter in brackets is optional, and `...` is any number more. Names that start with `_` are
/// private to the library.
pub const BUILTINS: [(&str, Builtin, &[&str]); 48] = [
    ("abs", Builtin::Unary(UnaryOp::Abs), &["x"]),
    ("floor", Builtin::Unary(UnaryOp::Floor), &["x"]),
    ("round", Builtin::Unary(UnaryOp::Round), &["x"]),
    ("exp2", Builtin::Unary(UnaryOp::Exp2), &["x"]),
    ("log2", Builtin::Unary(UnaryOp::Log2), &["x"]),
    ("sqrt", Builtin::Unary(UnaryOp::Sqrt), &["x"]),
    ("rsqrt", Builtin::Unary(UnaryOp::Rsqrt), &["x"]),
    ("tf32", Builtin::Unary(UnaryOp::Tf32), &["x"]),
    ("minimum", Builtin::Binary(BinaryOp::Min), &["a", "b"]),
    ("maximum", Builtin::Binary(BinaryOp::Max), &["a", "b"]),
    ("sum", Builtin::Reduce(ReduceOp::Sum), &["x", "axis"]),
    ("min", Builtin::Reduce(ReduceOp::Min), &["x", "axis"]),
    ("max", Builtin::Reduce(ReduceOp::Max), &["x", "axis"]),
    ("atomic_add", Builtin::Atomic(Some(AtomicOp::Add)), &["view", "value"]),
    ("atomic_min", Builtin::Atomic(Some(AtomicOp::Min)), &["view", "value"]),
    ("atomic_max", Builtin::Atomic(Some(AtomicOp::Max)), &["view", "value"]),
    ("atomic_cas", Builtin::Atomic(None), &["view", "expected", "value"]),
    ("signal", Builtin::Signal, &["flags", "value"]),
    ("wait", Builtin::Wait, &["flags", "value", "milliseconds"]),
    ("assert", Builtin::Assert, &["condition", "[message]"]),
    ("print", Builtin::Print, &["value", "..."]),
    ("reduce", Builtin::Combine { is_scan: false }, &["x", "axis", "function"]),
    ("scan", Builtin::Combine { is_scan: true }, &["x", "axis", "function"]),
    ("concat", Builtin::Concat, &["tiles", "axis"]),
    ("stack", Builtin::Stack, &["tiles", "axis"]),
    ("split", Builtin::Split, &["x", "count", "axis"]),
    ("zip", Builtin::Zip, &["a", "b", "..."]),
    ("bitcast", Builtin::Bitcast, &["x", "type"]),
    ("cdiv", Builtin::Cdiv, &["a", "b"]),
    ("cumsum", Builtin::Cumsum, &["x", "axis"]),
    ("dequantize", Builtin::Dequantize, &["codes", "scales"]),
    ("dequantize_int4", Builtin::DequantizeInt4, &["codes", "scales", "zeros"]),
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
    ("_type", Builtin::Type, &["x"]),
    ("_length", Builtin::Length, &["x", "axis"]),
    ("_stride", Builtin::Stride, &["x", "axis"]),
    ("_reshape_like", Builtin::ReshapeLike, &["x", "like", "axis", "length"]),
];

impl Builtin {
    pub fn params(self) -> &'static [&'static str] {
        BUILTINS.iter().find(|(_, builtin, _)| *builtin == self).map_or(&[], |(_, _, params)| params)
    }
}

/// How many arguments a function with these parameters takes.
pub fn arity(params: &[&str]) -> RangeInclusive<usize> {
    let most = if params.last() == Some(&"...") { usize::MAX } else { params.len() };
    params.iter().filter(|param| !param.starts_with(['[', '.'])).count()..=most
}
