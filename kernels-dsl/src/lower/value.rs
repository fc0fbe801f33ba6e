//! The compile-time values of expressions, and the checks that a value is of the expected kind.

use super::Lowering;
use super::marks::Mark;
use crate::Diagnostic;
use crate::ast::Expr;
use crate::diagnostic::{Loc, Result};
use std::rc::Rc;
use tilewright_ir::{BinaryOp, Elem, MAX_TILE_ELEMENTS, Scalar, Type, Value};

/// A scalar or a tile.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Num {
    Const(Scalar),
    Value(Value),
}

/// A number and its source location.
#[derive(Clone, Copy)]
pub struct Operand {
    pub num: Num,
    pub mark: Option<Mark>,
    pub loc: Loc,
}

/// `len` positions from `start`, of which those from `end` on are out of bounds.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: Num,
    pub len: u32,
    pub end: Option<Num>,
}

#[derive(Clone)]
pub enum Val<'a> {
    Num(Num, Option<Mark>),
    Span(Span),
    /// An index into the signature's tensors.
    Tensor(usize),
    Type(Elem),
    Text(&'a str),
    /// Tuples do not nest.
    Tuple(Rc<[Val<'a>]>),
    /// Indices that pick matching positions: `i32`s of one shape.
    Zip(Rc<[Num]>),
    /// What a block with no last expression gives.
    Nothing,
}

impl Num {
    pub fn of(value: impl Into<Scalar>) -> Num {
        Num::Const(value.into())
    }

    pub fn at(self, loc: Loc) -> Operand {
        Operand { num: self, mark: None, loc }
    }
}

impl From<Num> for Val<'_> {
    fn from(num: Num) -> Self {
        Val::Num(num, None)
    }
}

impl From<Operand> for Val<'_> {
    fn from(operand: Operand) -> Self {
        Val::Num(operand.num, operand.mark)
    }
}

impl<'a> Lowering<'a> {
    pub(super) fn ty(&self, num: Num) -> Type {
        match num {
            Num::Const(scalar) => Type::scalar(scalar.elem),
            Num::Value(value) => self.kernel.ty(value).clone(),
        }
    }

    pub(super) fn elem(&self, num: Num) -> Elem {
        match num {
            Num::Const(scalar) => scalar.elem,
            Num::Value(value) => self.kernel.ty(value).elem,
        }
    }

    /// The IR value of a number. A constant is emitted here, at its use.
    pub(super) fn value(&mut self, num: Num) -> Value {
        match num {
            Num::Const(scalar) => self.emit().constant(scalar),
            Num::Value(value) => value,
        }
    }

    pub(super) fn describe(&self, val: &Val) -> String {
        match val {
            Val::Num(Num::Const(scalar), _) => format!("`{scalar}`"),
            Val::Num(num, _) if self.ty(*num).is_scalar() => format!("a run-time `{}`", self.ty(*num)),
            Val::Num(num, _) => format!("a `{}` tile", self.ty(*num)),
            Val::Span(_) => "a span".to_owned(),
            Val::Tensor(index) => format!("the tensor `{}`", self.signature.tensors[*index].name),
            Val::Type(elem) => format!("the type `{elem}`"),
            Val::Text(_) => "a string".to_owned(),
            Val::Tuple(items) => format!("a tuple of {}", items.len()),
            Val::Zip(_) => "a `zip` of indices".to_owned(),
            Val::Nothing => "no value".to_owned(),
        }
    }

    /// As [`Self::describe`], in the notation of the language.
    pub(super) fn annotation(&self, val: &Val) -> String {
        match val {
            Val::Num(Num::Const(scalar), _) => format!("{} = {scalar}", scalar.elem),
            Val::Num(num, _) => self.ty(*num).to_string(),
            Val::Span(span) => format!("span of {}", span.len),
            Val::Tensor(index) => self.signature.tensors[*index].to_string(),
            Val::Type(elem) => format!("type = {elem}"),
            Val::Text(text) => format!("\"{text}\""),
            Val::Tuple(items) => format!("({})", Vec::from_iter(items.iter().map(|it| self.annotation(it))).join(", ")),
            _ => self.describe(val),
        }
    }

    pub(super) fn expected(&self, what: &str, found: &Val, loc: Loc) -> Diagnostic {
        Diagnostic::at(loc, format!("expected {what}, found {}", self.describe(found)))
    }

    pub(super) fn operand_of(&self, val: &Val, loc: Loc) -> Result<Operand> {
        let error = || self.expected("a number or a tile", val, loc);
        match val {
            &Val::Num(num, mark) => Ok(Operand { num, mark, loc }),
            Val::Span(_) => Err(error().help("`positions(s)` is a span's tile of positions, and `s.start` the first")),
            Val::Tensor(_) => Err(error().help("load a tile by indexing it, as in `a[m, k]`")),
            Val::Nothing => Err(error().help("a block gives its last expression; an `if` needs an `else` to give one")),
            _ => Err(error()),
        }
    }

    pub(super) fn operand(&mut self, expr: &'a Expr) -> Result<Operand> {
        let val = self.expr(expr)?;
        self.operand_of(&val, expr.loc)
    }

    /// Reads an integer or a tile of them as `i32`s. An `i64` saturates, and so stays out of bounds.
    pub(super) fn position(&mut self, val: &Val, loc: Loc) -> Result<Num> {
        let num = match *val {
            Val::Num(num, _) if self.elem(num) == Elem::I64 => {
                let above = self.apply(BinaryOp::Max, num, Num::of(i64::from(i32::MIN)));
                self.apply(BinaryOp::Min, above, Num::of(i64::from(i32::MAX)))
            }
            Val::Num(num, _) if self.elem(num).arithmetic() == Elem::I32 => num,
            _ => return Err(self.expected("an index (an integer, a span or a tile of integers)", val, loc)),
        };
        Ok(self.cast(num, Elem::I32))
    }

    /// Reads an integer scalar as an `i32`, which may be a constant or a run-time value.
    pub(super) fn integer(&mut self, val: &Val, loc: Loc) -> Result<Num> {
        match *val {
            Val::Num(num, mark) if self.ty(num).is_scalar() && !self.elem(num).is_float() => {
                Operand { num, mark, loc }.as_signed()?;
                if self.elem(num) == Elem::I64 { self.position(val, loc) } else { Ok(self.cast(num, Elem::I32)) }
            }
            _ => Err(self.expected("an integer", val, loc)),
        }
    }

    pub(super) fn known_integer(&self, val: &Val, loc: Loc) -> Result<i32> {
        match val {
            Val::Num(Num::Const(scalar), _) if scalar.elem == Elem::I32 => Ok(scalar.to_i32()),
            _ => Err(self.expected("an integer that is known at compile time", val, loc)),
        }
    }

    /// Reads the length of one axis of a tile.
    pub(super) fn length(&self, val: &Val, loc: Loc) -> Result<u32> {
        let length = self.known_integer(val, loc)?;
        let fits = u32::try_from(length).ok().filter(|&length| (1..=MAX_TILE_ELEMENTS).contains(&length.into()));
        fits.ok_or_else(|| {
            Diagnostic::at(loc, format!("an axis of a tile is 1 to {MAX_TILE_ELEMENTS} long, but this is {length}"))
        })
    }
}
