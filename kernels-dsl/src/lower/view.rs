//! Loads, stores and atomics: all that touches a tensor.

use super::Lowering;
use super::shape::check_shape;
use super::value::{Num, Operand, Span, Val};
use crate::Diagnostic;
use crate::ast::{Assign, Expr, Subscript};
use crate::diagnostic::{Loc, Result, counted};
use tilewright_ir::{Dim, Elem, Index, Op, Tensor, View};

/// A view that is written to.
struct Target {
    view: View,
    /// The tensor's element type, as the source spells it.
    cast: String,
    loc: Loc,
}

impl<'a> Lowering<'a> {
    pub(super) fn load(&mut self, param: usize, subscripts: &'a [Subscript], loc: Loc) -> Result<Num> {
        let view = self.view(param, subscripts, loc)?;
        Ok(Num::Value(self.at(loc).load(view)))
    }

    pub(super) fn store(&mut self, node: &'a Assign) -> Result<()> {
        let target = self.target(&node.target)?;
        let mut operand = self.operand(&node.value)?;
        if let Some(operator) = node.operator {
            let old = Num::Value(self.at(target.loc).load(target.view.clone()));
            operand = self.binary(operator, old.at(target.loc), operand)?;
        }
        let value = self.fit(operand, &target)?;
        self.emit().effect(Op::Store(target.view, value));
        Ok(())
    }

    pub(super) fn atomic_add(&mut self, place: &'a Expr, addend: &'a Expr) -> Result<Num> {
        let target = self.target(place)?;
        let ty = self.kernel.view_type(&target.view);
        if !matches!(ty.elem, Elem::I32 | Elem::F32) {
            return Err(Diagnostic::at(place.loc, format!("`atomic_add` takes `i32` or `f32`, not `{}`", ty.elem)));
        }
        let addend = self.operand(addend)?;
        let value = self.fit(addend, &target)?;
        Ok(Num::Value(self.emit().value(Op::AtomicAdd(target.view, value), ty)))
    }

    fn fit(&mut self, operand: Operand, target: &Target) -> Result<tilewright_ir::Value> {
        self.at(target.loc);
        let num = self.coerce(operand, &self.kernel.view_type(&target.view), &target.cast, target.loc)?;
        Ok(self.value(num))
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
        Ok(Target { view: self.view(param, subscripts, place.loc)?, cast: declared.elem.to_string(), loc: place.loc })
    }

    fn tensor(&self, param: usize, subscripts: usize, loc: Loc) -> Result<Tensor> {
        let declared = &self.signature.tensors[param];
        let name = &declared.name;
        if subscripts != declared.dims.len() {
            let (axes, given) = (counted(declared.dims.len(), "axis", "axes"), counted(subscripts, "index", "indices"));
            let error = Diagnostic::at(loc, format!("`{name}` has {axes}, but {given} here"));
            return Err(error.help(format!("it is declared as `{declared}`")));
        }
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
        let mut view = View::new(self.tensor(param, subscripts.len(), loc)?, Vec::new());
        for (axis, subscript) in subscripts.iter().enumerate() {
            let val = match subscript {
                Subscript::Expr(expr) => self.expr(expr),
                _ => self.whole_axis(view.tensor, axis, subscript),
            }?;
            view.index.push(self.index(&val, subscript.loc())?);
        }
        check_shape(&self.kernel.view_type(&view).shape, loc)?;
        Ok(view)
    }

    fn whole_axis(&self, tensor: Tensor, axis: usize, subscript: &Subscript) -> Result<Val<'a>> {
        let loc = subscript.loc();
        match (subscript, self.kernel.tensors[tensor].dims[axis]) {
            (Subscript::NewAxis(_), _) => {
                let error = Diagnostic::at(loc, "`None` adds an axis to a tile, not to a tensor");
                Err(error.help("load first, as in `bias[m][:, None]`"))
            }
            (_, Dim::Static(size)) => {
                let len = self.length(&Num::of(size.cast_signed()).into(), loc)?;
                Ok(Val::Span(Span { start: Num::of(0), len, end: None }))
            }
            (_, Dim::Dynamic(arg)) => {
                let name = &self.kernel.args[arg].name;
                let error = Diagnostic::at(loc, format!("`:` needs a static axis, but `{name}` is `dyn`"));
                Err(error.help(format!("a tile's shape is compiled in; loop with `range({name} by 1024)`")))
            }
        }
    }

    fn index(&mut self, val: &Val, loc: Loc) -> Result<Index> {
        self.at(loc);
        match *val {
            Val::Span(Span { start, len, end }) => {
                Ok(Index::Span { start: self.value(start), len, end: end.map(|end| self.value(end)) })
            }
            Val::Num(num, _) if self.elem(num).arithmetic() == Elem::I32 => {
                let num = self.cast(num, Elem::I32);
                let value = self.value(num);
                Ok(if self.ty(num).is_scalar() { Index::At(value) } else { Index::Gather(value) })
            }
            _ => Err(self.expected("an index (an integer, a span or a tile of integers)", val, loc)),
        }
    }
}
