//! Loads, stores, atomics, signals and waits: all that touches a tensor.

use super::Lowering;
use super::shape::check_shape;
use super::value::{Num, Operand, Span, Val};
use crate::Diagnostic;
use crate::ast::{Assign, CallExpr, Expr, Range, Subscript};
use crate::diagnostic::{Loc, Result, counted, quoted};
use tilewright_ir::{AtomicOp, CompareOp, Dim, Elem, Index, Op, ReduceOp, Tensor, Type, Value, View};

/// A view that is written to.
struct Target {
    view: View,
    /// Of its tile, with the element type that the source gives the tensor.
    ty: Type,
    /// The tensor's element type, as the source spells it.
    cast: String,
    loc: Loc,
}

impl<'a> Lowering<'a> {
    pub(super) fn load(&mut self, param: usize, subscripts: &'a [Subscript], loc: Loc) -> Result<Num> {
        let view = self.view(param, subscripts, loc)?;
        let stored = Num::Value(self.at(loc).load(view));
        Ok(self.cast(stored, self.signature.elem(self.bindings, &self.signature.tensors[param].elem)?))
    }

    pub(super) fn store(&mut self, node: &'a Assign) -> Result<()> {
        let target = self.target(&node.target)?;
        let mut operand = self.operand(&node.value)?;
        if let Some(operator) = node.operator {
            let stored = Num::Value(self.at(target.loc).load(target.view.clone()));
            let old = self.cast(stored, target.ty.elem);
            operand = self.binary(operator, old.at(target.loc), operand)?;
        }
        let value = self.fit(operand, &target)?;
        self.emit().effect(Op::Store(target.view, value));
        Ok(())
    }

    /// With no `op` it is a compare-and-swap.
    pub(super) fn atomic(&mut self, op: Option<AtomicOp>, call: &'a CallExpr) -> Result<Num> {
        let (target, values) = self.atomic_operands(op.unwrap_or(AtomicOp::Min), call)?;
        let op = Op::Atomic(target.view, values[values.len() - 1], op.unwrap_or(AtomicOp::CompareSwap(values[0])));
        Ok(Num::Value(self.emit().value(op, target.ty)))
    }

    pub(super) fn signal(&mut self, call: &'a CallExpr) -> Result<()> {
        let (flags, values) = self.atomic_operands(AtomicOp::Signal, call)?;
        self.emit().value(Op::Atomic(flags.view, values[0], AtomicOp::Signal), flags.ty);
        Ok(())
    }

    /// Gives whether all the flags were raised in time.
    pub(super) fn wait(&mut self, call: &'a CallExpr) -> Result<Num> {
        let (flags, values) = self.atomic_operands(AtomicOp::Signal, call)?;
        let (mut b, axes) = (self.emit(), flags.ty.shape.len());
        let late = b.value(Op::Atomic(flags.view, values[0], AtomicOp::Wait(values[1])), flags.ty);
        let any_late = (0..axes).rev().fold(late, |late, axis| b.reduce(ReduceOp::Max, late, axis));
        let zero = b.constant(0);
        Ok(Num::Value(b.compare(CompareOp::Eq, any_late, zero)))
    }

    /// The view and the other arguments of a call that takes the same types as `like`.
    fn atomic_operands(
        &mut self,
        like: AtomicOp,
        CallExpr { callee, args, .. }: &'a CallExpr,
    ) -> Result<(Target, Vec<Value>)> {
        let target = self.target(&args[0])?;
        let accepts = |elem: &Elem| like.accepts(*elem);
        if !accepts(&target.ty.elem) {
            let (name, types) = (&callee.ident.text, quoted(Elem::ALL.into_iter().filter(accepts), "or"));
            return Err(Diagnostic::at(args[0].loc, format!("`{name}` takes {types}, not `{}`", target.ty.elem)));
        }
        let mut values = Vec::new();
        for arg in &args[1..] {
            let operand = self.operand(arg)?;
            values.push(self.fit(operand, &target)?);
        }
        Ok((target, values))
    }

    fn fit(&mut self, operand: Operand, target: &Target) -> Result<Value> {
        self.at(target.loc);
        let num = self.coerce(operand, &target.ty, &target.cast, target.loc).map_err(|error| {
            let (found, wanted) = (self.ty(operand.num).shape, &target.ty.shape);
            let is_square = wanted.len() == 1 && found[..] == [wanted[0]; 2];
            if is_square {
                error.help("two indices pick every pair of positions; `x[zip(a, b)]` picks matching ones")
            } else {
                error
            }
        })?;
        let stored = self.cast(num, target.ty.elem.stored());
        Ok(self.value(stored))
    }

    fn target(&mut self, place: &'a Expr) -> Result<Target> {
        let Some((base, subscripts)) = place.as_index() else {
            return Err(Diagnostic::at(place.loc, "expected a part of a tensor, as in `out[m, n]`"));
        };
        let param = match self.expr(base)? {
            Val::Tensor(param) => param,
            other => {
                let error = self.expected("a tensor", &other, base.loc);
                return Err(error.help("a tile changes only as a whole: `x = where(mask, new, x)`"));
            }
        };
        let declared = &self.signature.tensors[param];
        if !declared.mutable {
            let error = Diagnostic::at(place.loc, format!("`{}` cannot be written", declared.name));
            return Err(
                error.help(format!("declare it as `{}`", crate::TensorParam { mutable: true, ..declared.clone() }))
            );
        }
        let view = self.view(param, subscripts, place.loc)?;
        let ty = self.kernel.view_type(&view).with_elem(self.signature.elem(self.bindings, &declared.elem)?);
        Ok(Target { view, ty, cast: declared.elem.to_string(), loc: place.loc })
    }

    fn tensor(&self, param: usize, loc: Loc) -> Result<Tensor> {
        let declared = &self.signature.tensors[param];
        let name = &declared.name;
        if declared.mutable && self.region == self.kernel.body {
            let error = Diagnostic::at(loc, format!("`{name}` is `mut`, so it cannot be used before `tiles`"));
            return Err(error.help("each iteration may run this code, while others already write"));
        }
        self.tensors[param].ok_or_else(|| {
            let error = Diagnostic::at(loc, format!("the optional tensor `{name}` is not given"));
            error.help(format!("use it inside `if has({name}) {{ ... }}`"))
        })
    }

    fn view(&mut self, param: usize, subscripts: &'a [Subscript], loc: Loc) -> Result<View> {
        let (mut view, declared) = (View::new(self.tensor(param, loc)?, Vec::new()), &self.signature.tensors[param]);
        let mut groups_of_tiles = 0;
        for subscript in subscripts {
            let val = match (subscript, self.kernel.tensors[view.tensor].dims.get(view.index.len())) {
                (Subscript::Expr(expr), _) => self.expr(expr)?,
                (Subscript::NewAxis(loc), _) => {
                    let error = Diagnostic::at(*loc, "`None` adds an axis to a tile, not to a tensor");
                    return Err(error.help("load first, as in `bias[m][:, None]`"));
                }
                (Subscript::Range(range), Some(&Dim::Dynamic(arg))) if range.to.is_none() => {
                    let name = &self.kernel.args[arg].name;
                    let error = Diagnostic::at(range.loc, format!("`:` needs a static axis, but `{name}` is `dyn`"));
                    return Err(error.help(format!("a tile's shape is compiled in; loop with `range({name} by 1024)`")));
                }
                (Subscript::Range(range), Some(&Dim::Static(size))) => {
                    self.subscript_range(range, Num::of(size as i32))?
                }
                (Subscript::Range(range), _) => self.subscript_range(range, Num::of(1))?,
            };
            self.at(subscript.loc());
            let first = view.index.len();
            match val {
                Val::Span(Span { start, len, end }) => {
                    view.index.push(Index::Span { start: self.value(start), len, end: end.map(|end| self.value(end)) });
                }
                Val::Zip(ref all) => view.index.extend(all.iter().map(|&positions| self.index(positions))),
                _ => {
                    let positions = self.position(&val, subscript.loc())?;
                    view.index.push(self.index(positions));
                }
            }
            let is_gather = matches!(view.index[first], Index::Gather(_));
            groups_of_tiles += usize::from(is_gather);
            view.is_paired |= is_gather && matches!(val, Val::Zip(_));
        }
        if view.index.len() != declared.dims.len() {
            let (axes, given) =
                (counted(declared.dims.len(), "axis", "axes"), counted(view.index.len(), "index", "indices"));
            let error = Diagnostic::at(loc, format!("`{}` has {axes}, but {given} here", declared.name));
            return Err(error.help(format!("it is declared as `{declared}`")));
        } else if view.is_paired && groups_of_tiles > 1 {
            return Err(
                Diagnostic::at(loc, "beside a `zip`, no other index can be a tile").help("put them all in the `zip`")
            );
        }
        check_shape(&self.kernel.view_type(&view).shape, loc)?;
        Ok(view)
    }

    /// The span of `from:to` on an axis of this size.
    pub(super) fn subscript_range(&mut self, range: &'a Range, size: Num) -> Result<Val<'a>> {
        let mut bounds = [Num::of(0), size].map(Val::from);
        for (bound, written) in bounds.iter_mut().zip([&range.from, &range.to]) {
            written.iter().try_for_each(|expr| self.expr(expr).map(|val| *bound = val))?;
        }
        let help = "for a run that starts anywhere, write `span(start, LENGTH)`";
        let known = |bound: &Val| self.known_integer(bound, range.loc).map_err(|error| error.help(help));
        let (from, to) = (known(&bounds[0])?, known(&bounds[1])?);
        if from < 0 || to < 0 {
            return Err(Diagnostic::at(range.loc, "positions count from 0, and never from the end"));
        }
        Ok(Val::Span(Span {
            start: Num::of(from),
            len: self.length(&Num::of(to - from).into(), range.loc)?,
            end: None,
        }))
    }

    fn index(&mut self, positions: Num) -> Index {
        let value = self.value(positions);
        if self.ty(positions).is_scalar() { Index::At(value) } else { Index::Gather(value) }
    }
}
