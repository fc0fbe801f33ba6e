//! Expressions.

use super::Lowering;
use super::marks::Mark;
use super::value::{Num, Val};
use crate::ast::{Expr, ExprKind, Meaning, Name, Operator, OperatorKind, Suffix, SuffixKind};
use crate::diagnostic::{Loc, Result};
use crate::{Constant, Diagnostic};
use tilewright_ir::{BinaryOp, CompareOp, MAX_DIM, UnaryOp};

impl<'a> Lowering<'a> {
    pub(super) fn expr(&mut self, expr: &'a Expr) -> Result<Val<'a>> {
        self.spend(1, expr.loc)?;
        let val = match &expr.kind {
            ExprKind::Literal(scalar) => Ok(Num::Const(*scalar).into()),
            ExprKind::Pattern(scalar) => Ok(Val::Num(Num::Const(*scalar), Some(Mark::Pattern(expr.loc)))),
            ExprKind::Text(text) => Ok(Val::Text(text)),
            ExprKind::Name(name) => self.name(name),
            ExprKind::Tuple(items) => self.tuple(items),
            ExprKind::Negate(operand) => self.negate(operand, expr.loc),
            ExprKind::Not(operand) => self.not(operand, expr.loc),
            ExprKind::Chain(first, links) => self.chain(first, links),
            ExprKind::Postfix(base, suffixes) => self.postfix(base, suffixes),
            ExprKind::Call(call) => self.call(call, expr.loc),
            ExprKind::If(node) => self.branch(node, 0),
        }?;
        match &expr.kind {
            ExprKind::Name(name) if !name.ident.text.starts_with(' ') => self.note(expr.loc, &val),
            ExprKind::Call(_) | ExprKind::Postfix(..) | ExprKind::Chain(..) => self.note(expr.loc, &val),
            _ => {}
        }
        Ok(val)
    }

    pub(super) fn name(&mut self, name: &Name) -> Result<Val<'a>> {
        let (text, loc) = (&name.ident.text, name.ident.loc);
        let num = match name.meaning {
            Meaning::Local(local) => return Ok(self.locals[local].clone()),
            Meaning::Elem(elem) => return Ok(Val::Type(elem)),
            Meaning::TypeParam => return Ok(Val::Type(self.bindings.types[text])),
            Meaning::Constant(scalar) => return Ok(Num::Const(scalar).into()),
            Meaning::DynamicDim => {
                let arg = self.dynamic_dim(text);
                Num::Value(self.at(loc).arg(arg))
            }
            Meaning::Tuning => Num::of(self.tuning(text).map_err(|error| error.moved_to(loc))?),
            _ => match self.bindings.constants.get(text) {
                Some(Constant::Int(value)) => Num::of(*value as i32),
                Some(Constant::Float(bits)) => Num::of(f32::from_bits(*bits)),
                Some(Constant::Bool(value)) => Num::of(*value),
                Some(Constant::Text(value)) => return Ok(Val::Text(value)),
                None => return Err(self.signature.unset(text).moved_to(loc)),
            },
        };
        Ok(Val::Num(num, self.program.patterns.contains(text).then_some(Mark::Pattern(loc))))
    }

    fn tuning(&self, name: &str) -> Result<i32> {
        let default = || self.signature.tuning.iter().find(|param| param.name == name)?.candidates.first();
        match self.params.get(name).or_else(default) {
            Some(&value) if value <= MAX_DIM => Ok(value.cast_signed()),
            Some(value) => Err(Diagnostic::new(format!("`{name}` is {value}; the limit is {MAX_DIM}"))),
            None => Err(self.signature.unset(name)),
        }
    }

    fn tuple(&mut self, items: &'a [Expr]) -> Result<Val<'a>> {
        let mut vals = Vec::new();
        for item in items {
            vals.push(match self.expr(item)? {
                Val::Tuple(_) => return Err(Diagnostic::at(item.loc, "a tuple cannot hold another")),
                val => val,
            });
        }
        Ok(Val::Tuple(vals.into()))
    }

    fn negate(&mut self, operand: &'a Expr, loc: Loc) -> Result<Val<'a>> {
        let operand = self.operand(operand)?;
        self.at(loc);
        let num = self.unary(UnaryOp::Neg, operand)?;
        Ok(Val::Num(num, self.inherit(&[operand], num)?))
    }

    fn not(&mut self, operand: &'a Expr, loc: Loc) -> Result<Val<'a>> {
        let operand = self.operand(operand)?;
        self.require_bool(operand)?;
        self.at(loc);
        Ok(self.apply(BinaryOp::Xor, operand.num, Num::of(true)).into())
    }

    fn chain(&mut self, first: &'a Expr, links: &'a [(Operator, Expr)]) -> Result<Val<'a>> {
        let (mut left, mut loc) = (self.expr(first)?, first.loc);
        for (operator, operand) in links {
            let right = self.expr(operand)?;
            left = self.link(*operator, (&left, loc), (&right, operand.loc))?;
            loc = loc.to(operand.loc);
        }
        Ok(left)
    }

    /// Applies one binary operator. Strings and types can only be compared for equality; all else takes numbers.
    fn link(&mut self, operator: Operator, left: (&Val, Loc), right: (&Val, Loc)) -> Result<Val<'a>> {
        let equal = match (left.0, right.0) {
            (Val::Text(a), Val::Text(b)) => Some(a == b),
            (Val::Type(a), Val::Type(b)) => Some(a == b),
            _ => None,
        };
        match (operator.kind, equal) {
            (OperatorKind::Compare(CompareOp::Eq), Some(equal)) => Ok(Num::of(equal).into()),
            (OperatorKind::Compare(CompareOp::Ne), Some(equal)) => Ok(Num::of(!equal).into()),
            _ => self
                .binary(operator, self.operand_of(left.0, left.1)?, self.operand_of(right.0, right.1)?)
                .map(Val::from),
        }
    }

    fn postfix(&mut self, base: &'a Expr, suffixes: &'a [Suffix]) -> Result<Val<'a>> {
        let (mut val, mut loc) = (self.expr(base)?, base.loc);
        for suffix in suffixes {
            let num = match (&suffix.kind, &val) {
                (SuffixKind::Index(subscripts), Val::Tensor(param)) => self.load(*param, subscripts, suffix.loc),
                _ => self.suffix(&val, loc, suffix),
            };
            let mark = if let Val::Num(_, mark) = val { mark } else { None };
            (val, loc) = (Val::Num(num?, mark), suffix.loc);
        }
        Ok(val)
    }

    /// Lowers any suffix except a tensor load.
    fn suffix(&mut self, val: &Val, loc: Loc, suffix: &'a Suffix) -> Result<Num> {
        self.spend(1, suffix.loc)?;
        self.at(suffix.loc);
        match (&suffix.kind, val) {
            (SuffixKind::Start, Val::Span(span)) => Ok(span.start),
            (SuffixKind::Start, _) => Err(self.expected("a span before `.start`", val, loc)),
            (SuffixKind::Index(subscripts), _) => self.subscript(self.operand_of(val, loc)?, subscripts, suffix.loc),
            (SuffixKind::Transpose, _) => {
                let tile = self.operand_of(val, loc)?;
                if self.ty(tile.num).shape.len() != 2 {
                    let error = self.expected("a tile of 2 axes before `.T`", val, loc);
                    return Err(error.help("for other ranks there are `x[:, None]` and `transpose(x, [0, 2, 1])`"));
                }
                self.transpose(tile, &[1, 0], suffix.loc)
            }
        }
    }
}
