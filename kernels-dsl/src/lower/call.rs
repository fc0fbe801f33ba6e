//! Calls: casts, built-in functions and inlining. The checker has already verified the number of arguments.

use super::Lowering;
use super::arithmetic::widened;
use super::value::{Num, Operand, Span, Val};
use crate::ast::{CallExpr, Function, Meaning, Name};
use crate::builtin::Builtin;
use crate::diagnostic::{Loc, Result};
use crate::{Diagnostic, library};
use tilewright_ir::{BinaryOp, Elem, MAX_DIM, Op, ReduceOp, Scalar, Type, UnaryOp};

/// How many operations back an integer's alignment is followed.
const ALIGNMENT_DEPTH: u32 = 10;

/// An argument and its source location.
pub(super) type Argument<'a> = (Val<'a>, Loc);

impl<'a> Lowering<'a> {
    pub(super) fn call(&mut self, call: &'a CallExpr, loc: Loc) -> Result<Val<'a>> {
        match call.callee.meaning {
            Meaning::Builtin(Builtin::Atomic(op)) => return self.atomic(op, call).map(Val::from),
            Meaning::Builtin(Builtin::Signal) => return self.signal(call).map(|()| Val::Nothing),
            Meaning::Builtin(Builtin::Wait) => return self.wait(call).map(Val::from),
            Meaning::Builtin(Builtin::Combine { is_scan }) => return self.combine(call, is_scan, loc),
            _ => {}
        }
        let mut args = Vec::new();
        for arg in &call.args {
            args.push((self.expr(arg)?, arg.loc));
        }
        self.call_with(&call.callee, args, loc)
    }

    pub(super) fn call_with(&mut self, callee: &Name, args: Vec<Argument<'a>>, loc: Loc) -> Result<Val<'a>> {
        self.at(loc);
        match callee.meaning {
            Meaning::Function(index) if self.in_prelude => self.inline(&library::prelude().functions[index], args),
            Meaning::Function(index) if self.program.functions[index].imported => {
                self.inline_unseen(&self.program.functions[index], args, loc)
            }
            Meaning::Function(index) => {
                self.inline(&self.program.functions[index], args).map_err(|error| error.also(loc, "in this call"))
            }
            Meaning::Prelude(index) => self.inline_prelude(&library::prelude().functions[index], args, loc),
            Meaning::Builtin(builtin) => self.builtin(builtin, &args, loc),
            _ => self.cast_call(callee, &args[0]),
        }
    }

    fn inline(&mut self, function: &'a Function, args: Vec<Argument<'a>>) -> Result<Val<'a>> {
        self.spend(function.locals, function.name.loc)?;
        let mut locals: Vec<_> = args.into_iter().map(|(val, _)| val).collect();
        locals.resize(function.locals, Val::Nothing);
        function.params.iter().zip(&locals).for_each(|(param, val)| self.note(param.loc, val));
        let outer = (std::mem::replace(&mut self.locals, locals), std::mem::replace(&mut self.returned, Val::Nothing));
        self.raise(function.flags);
        let result = self.block(&function.body).and_then(|tail| match self.locals[function.flags.running] {
            _ if !function.returns_values => Ok(tail),
            Val::Num(running, _) if running == Num::of(false) => Ok(self.returned.clone()),
            _ if matches!(self.returned, Val::Nothing) => Ok(Val::Nothing),
            _ => Err(Diagnostic::at(function.name.loc, format!("`{}` can end without a value", function.name.text))),
        });
        (self.locals, self.returned) = outer;
        result
    }

    fn inline_prelude(&mut self, function: &'a Function, args: Vec<Argument<'a>>, loc: Loc) -> Result<Val<'a>> {
        args.iter().try_for_each(|arg| self.number(arg).map(drop))?;
        self.in_prelude = true;
        let result = self.inline_unseen(function, args, loc);
        self.in_prelude = false;
        result
    }

    /// Inlines a library function. The user cannot see its source, so its errors are reported at the call.
    fn inline_unseen(&mut self, function: &'a Function, args: Vec<Argument<'a>>, loc: Loc) -> Result<Val<'a>> {
        let outer = std::mem::replace(&mut self.in_library, true);
        let result = self.inline(function, args);
        self.in_library = outer;
        let label = || format!("in this call of `{}`", function.name.text);
        result.map_err(|error| Diagnostic::at(loc, error.message()).label(label()))
    }

    fn cast_call(&mut self, callee: &Name, arg: &Argument) -> Result<Val<'a>> {
        match self.name(callee)? {
            Val::Type(elem) => {
                let number = self.number(arg)?;
                if elem.is_float() {
                    number.as_signed()?;
                }
                Ok(self.cast(number.widened_to(elem), elem).into())
            }
            other => Err(self.expected("a function or a type", &other, callee.ident.loc)),
        }
    }

    pub(super) fn number(&self, (val, loc): &Argument) -> Result<Operand> {
        self.operand_of(val, *loc)
    }

    fn list<T>(&self, (val, loc): &Argument, item: impl Fn(&Val, Loc) -> Result<T>) -> Result<Vec<T>> {
        let Val::Tuple(items) = val else { return Err(self.expected("a list such as `[2, 4]`", val, *loc)) };
        items.iter().map(|val| item(val, *loc)).collect()
    }

    /// Reads a shape in which one length may be -1, to be inferred from the size of `tile`.
    fn shape_for(&self, tile: &Type, shape: &Argument) -> Result<Vec<u32>> {
        let mut lengths = self.list(shape, |val, loc| match val {
            Val::Num(num, _) if *num == Num::of(-1) => Ok(None),
            _ => self.length(val, loc).map(Some),
        })?;
        let known = lengths.iter().flatten().fold(1_u64, |product, &length| product.saturating_mul(length.into()));
        if let Some(open) = lengths.iter_mut().find(|length| length.is_none()) {
            *open = Some((tile.elements() / known).max(1) as u32);
        }
        let lengths = lengths.into_iter().collect::<Option<_>>();
        lengths.ok_or_else(|| Diagnostic::at(shape.1, "only one length can be -1"))
    }

    fn builtin(&mut self, builtin: Builtin, args: &[Argument], loc: Loc) -> Result<Val<'a>> {
        let (first, first_loc) = (&args[0].0, args[0].1);
        let num = match (builtin, first) {
            (Builtin::Span, _) => return self.span(args).map(Val::Span),
            (Builtin::StaticAssert, _) => return self.static_assert(args).map(|()| Val::Nothing),
            (Builtin::Print, _) => return self.print(args, loc).map(|()| Val::Nothing),
            (Builtin::Assert, _) => return self.assert(args, loc).map(|()| Val::Nothing),
            (Builtin::Split, _) => return self.split(args, loc),
            (Builtin::Concat | Builtin::Stack, _) => return self.join_tiles(args, builtin == Builtin::Stack, loc),
            (Builtin::Zip, _) => return self.zip(args, loc),
            (Builtin::Type, _) => return Ok(Val::Type(self.elem(self.number(&args[0])?.num))),
            (Builtin::Has, Val::Tensor(param)) => Num::of(self.tensors[*param].is_some()),
            (Builtin::Has, _) => return Err(self.expected("a tensor", first, first_loc)),
            (Builtin::Positions, Val::Span(span)) => {
                let offsets = Num::Value(self.emit().iota(span.len));
                self.apply(BinaryOp::Add, offsets, span.start)
            }
            (Builtin::End, Val::Span(span)) => span.end.unwrap_or(Num::of(MAX_DIM.cast_signed())),
            (Builtin::Alignment, _) => {
                let integer = self.integer(first, first_loc)?;
                Num::of(1 << self.low_zeros(integer, ALIGNMENT_DEPTH).min(20))
            }
            (Builtin::Positions | Builtin::End, _) => return Err(self.expected("a span", first, first_loc)),
            (Builtin::Iota, _) => {
                let len = self.length(first, first_loc)?;
                Num::Value(self.emit().iota(len))
            }
            _ => self.numeric(builtin, self.number(&args[0])?, &args[1..], loc)?,
        };
        // How many leading arguments pass their marks to the result. `floor` passes none, because an integer quotient
        // and a true one have the same floor.
        let sources = match builtin {
            Builtin::Where | Builtin::Binary(_) => args.len(),
            Builtin::Unary(UnaryOp::Floor) => 0,
            Builtin::Unary(_) | Builtin::Reduce(_) | Builtin::Cumsum => 1,
            Builtin::Reshape | Builtin::Transpose | Builtin::Expand => 1,
            _ => 0,
        };
        let sources = args[..sources].iter().map(|arg| self.number(arg)).collect::<Result<Vec<_>>>()?;
        Ok(Val::Num(num, self.inherit(&sources, num)?))
    }

    /// The built-in functions whose first argument, `x`, is a number or a tile.
    fn numeric(&mut self, builtin: Builtin, x: Operand, rest: &[Argument], loc: Loc) -> Result<Num> {
        let ty = self.ty(x.num);
        let rank = ty.shape.len();
        match builtin {
            Builtin::Unary(op) => self.unary(op, x),
            Builtin::Binary(_) | Builtin::Cdiv => {
                let y = self.number(&rest[0])?;
                let elem = widened(&[ty.elem, self.elem(y.num)]);
                if elem != Elem::I64 {
                    x.as_signed().and(y.as_signed())?;
                }
                let (a, b) = self.align(x, y, elem, loc)?;
                match builtin {
                    Builtin::Binary(op) => Ok(self.apply(op, a, b)),
                    _ if elem == Elem::I32 => Ok(self.cdiv(a, b)),
                    _ if elem == Elem::I64 => {
                        let (quotient, rest) = (self.apply(BinaryOp::Div, a, b), self.apply(BinaryOp::Rem, a, b));
                        let is_inexact = self.cast(rest, Elem::Bool);
                        let extra = self.cast(is_inexact, Elem::I64);
                        Ok(self.apply(BinaryOp::Add, quotient, extra))
                    }
                    _ => Err(Diagnostic::at(loc, "`cdiv` takes integers")),
                }
            }
            Builtin::Where => self.select(x, self.number(&rest[0])?, self.number(&rest[1])?, loc),
            Builtin::Dequantize => {
                let scales = self.number(&rest[0])?.num;
                let result = Type::dequantized(&ty, &self.ty(scales)).map_err(|why| Diagnostic::at(loc, why))?;
                let (codes, scales) = (self.value(x.num), self.value(scales));
                Ok(Num::Value(self.emit().value(Op::Dequantize { codes, scales, zeros: None }, result)))
            }
            Builtin::DequantizeInt4 => {
                let (scales, zeros) = (self.number(&rest[0])?.num, self.number(&rest[1])?);
                let of_scales = self.ty(scales);
                let zeros = match zeros.num {
                    Num::Const(zero) if zero.elem == Elem::I32 && (0..256).contains(&zero.to_i32()) => {
                        self.convert(zeros, &of_scales.with_elem(Elem::U8))
                    }
                    num if self.ty(num).is_scalar() => self.broadcast(num, &of_scales.shape),
                    num => num,
                };
                let result = Type::dequantized_int4(&ty, &of_scales, &self.ty(zeros));
                let result = result.map_err(|why| Diagnostic::at(loc, why))?;
                let [codes, scales, zeros] = [x.num, scales, zeros].map(|num| self.value(num));
                Ok(Num::Value(self.emit().value(Op::Dequantize { codes, scales, zeros: Some(zeros) }, result)))
            }
            Builtin::Bitcast => self.bitcast(x, &rest[0]),
            Builtin::Reshape => self.reshape(x, &self.shape_for(&ty, &rest[0])?, loc),
            Builtin::Transpose => self.transpose(x, &self.list(&rest[0], |val, loc| self.axis(val, rank, loc))?, loc),
            Builtin::Expand => Ok(self.expand(x.num, self.axis(&rest[0].0, rank + 1, rest[0].1)?)),
            Builtin::ReshapeLike => {
                let mut shape = self.ty(self.number(&rest[0])?.num).shape;
                let axis = self.axis(&rest[1].0, shape.len(), rest[1].1)?;
                shape[axis] = self.length(&rest[2].0, rest[2].1)?;
                self.reshape(x, &shape, loc)
            }
            _ => self.along_axis(builtin, x, &rest[0]),
        }
    }

    fn along_axis(&mut self, builtin: Builtin, x: Operand, (axis, loc): &Argument) -> Result<Num> {
        let ty = self.ty(x.num);
        let axis = self.axis(axis, ty.shape.len(), *loc).map_err(|error| match builtin {
            Builtin::Reduce(ReduceOp::Min | ReduceOp::Max) => {
                error.help("`max(x, axis)` and `min` reduce a tile; `maximum(a, b)` and `minimum` compare two values")
            }
            _ => error,
        })?;
        match builtin {
            Builtin::Length => return Ok(Num::of(ty.shape[axis].cast_signed())),
            Builtin::Stride => return Ok(Num::of(ty.shape[axis + 1..].iter().product::<u32>().cast_signed())),
            Builtin::Indices => {
                let positions = Num::Value(self.emit().iota(ty.shape[axis]));
                return Ok(self.spread(positions, vec![axis], &ty.shape));
            }
            _ => {}
        }
        let ty = ty.with_elem(widened(&[ty.elem]));
        let wide = self.cast(x.num, ty.elem);
        let value = self.value(wide);
        Ok(Num::Value(match builtin {
            Builtin::Reduce(op) => self.emit().reduce(op, value, axis),
            _ => self.emit().value(Op::Scan { value, axis }, ty),
        }))
    }

    fn bitcast(&mut self, x: Operand, (to, loc): &Argument) -> Result<Num> {
        let &Val::Type(elem) = to else { return Err(self.expected("a type", to, *loc)) };
        let ty = self.ty(x.num);
        if ty.elem.bytes() != elem.bytes() || [ty.elem, elem].contains(&Elem::Bool) {
            let message = format!("`{}` and `{elem}` do not have the same number of bits", ty.elem);
            return Err(self.with_types(Diagnostic::at(*loc, message), &[x]));
        }
        Ok(match x.num {
            _ if ty.elem == elem => x.num,
            Num::Const(scalar) => Num::Const(Scalar { elem, ..scalar }),
            Num::Value(value) => Num::Value(self.emit().value(Op::Bitcast(value), ty.with_elem(elem))),
        })
    }

    fn span(&mut self, args: &[Argument]) -> Result<Span> {
        let (start, len) = (self.integer(&args[0].0, args[0].1)?, self.length(&args[1].0, args[1].1)?);
        Ok(Span { start, len, end: args.get(2).map(|(end, loc)| self.integer(end, *loc)).transpose()? })
    }

    fn static_assert(&self, args: &[Argument]) -> Result<()> {
        let ((condition, loc), (message, message_loc)) = (&args[0], &args[1]);
        let Val::Text(message) = message else { return Err(self.expected("a string", message, *message_loc)) };
        match condition {
            Val::Num(num, _) if *num == Num::of(true) => Ok(()),
            Val::Num(num, _) if *num == Num::of(false) => {
                let tuning = self.signature.tuning.iter().filter_map(|param| self.params.get_key_value(&param.name));
                let values = tuning.fold(self.bindings.clone(), |values, (name, &value)| values.with(name, value));
                let error = Diagnostic::at(*loc, *message).label("this is false");
                Err(if values.constants.is_empty() { error } else { error.help(format!("here {values}")) })
            }
            _ => Err(self.expected("a `bool` that is known at compile time", condition, *loc)),
        }
    }
}
