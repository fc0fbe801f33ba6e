//! Statements and loops. A variable that a loop assigns is carried through it.

use super::Lowering;
use super::shape::check_shape;
use super::value::{Num, Operand, Span, Val};
use crate::Diagnostic;
use crate::ast::{Assign, Axis, Block, Exit, Expr, ExprKind, Flags, For, Let, LoopKind, Meaning, Name, Stmt, TypeExpr};
use crate::diagnostic::{Loc, Result};
use tilewright_ir::{BinaryOp, CompareOp, Elem, MAX_DIM, Op, Type, Value};

/// One axis of a loop.
#[derive(Clone, Copy)]
struct Range {
    from: Num,
    to: Num,
    step: Option<u32>,
    count: Num,
}

impl<'a> Lowering<'a> {
    pub(super) fn block(&mut self, block: &'a Block) -> Result<Val<'a>> {
        for stmt in &block.stmts {
            match stmt {
                Stmt::Let(node) => self.declaration(node),
                Stmt::Assign(node) => self.assignment(node),
                Stmt::For(node) => self.for_loop(node),
                Stmt::Exit(node) => self.exit(node),
                Stmt::Expr(expr) => self.expr(expr).map(drop),
            }?;
        }
        block.tail.as_ref().map_or(Ok(Val::Nothing), |tail| self.expr(tail))
    }

    /// Starts a function, or a step of a loop.
    pub(super) fn raise(&mut self, Flags { running, goes_on }: Flags) {
        [running, goes_on].into_iter().for_each(|flag| self.locals[flag] = Num::of(true).into());
    }

    fn exit(&mut self, node: &'a Exit) -> Result<()> {
        if let Some(value) = &node.value {
            self.returned = self.expr(value)?;
            if matches!(self.returned, Val::Nothing) {
                self.operand_of(&Val::Nothing, value.loc)?;
            }
        }
        node.clears.iter().for_each(|&flag| self.locals[flag] = Num::of(false).into());
        Ok(())
    }

    fn declaration(&mut self, node: &'a Let) -> Result<()> {
        let mut val = self.expr(&node.value)?;
        if let Some(ty) = &node.ty {
            let operand = self.operand_of(&val, node.value.loc)?;
            val = Operand { num: self.annotate(operand, ty)?, ..operand }.into();
        }
        self.bind(node, &val)
    }

    fn annotate(&mut self, operand: Operand, written: &'a TypeExpr) -> Result<Num> {
        let mut shape = Vec::new();
        for size in written.shape.iter().flatten() {
            let val = self.expr(size)?;
            shape.push(self.length(&val, size.loc)?);
        }
        check_shape(&shape, written.loc)?;
        let ty = match self.name(&written.elem)? {
            Val::Type(elem) => Type::tile(elem, &shape),
            other => return Err(self.expected("a type", &other, written.elem.ident.loc)),
        };
        self.at(written.loc);
        self.coerce(operand, &ty, &written.elem.ident.text, written.loc)
    }

    fn bind(&mut self, node: &Let, val: &Val<'a>) -> Result<()> {
        let (names, loc) = (node.pattern.names.len(), node.value.loc);
        let parts = match val {
            Val::Nothing => return self.operand_of(val, loc).map(drop),
            _ if names == 1 => std::slice::from_ref(val),
            Val::Tuple(parts) if parts.len() == names => parts,
            _ => {
                return Err(self
                    .expected(&format!("a tuple of {names}"), val, loc)
                    .also(node.pattern.loc, "for these"));
            }
        };
        for (i, part) in parts.iter().enumerate() {
            if node.mutable && !matches!(part, Val::Num(..)) {
                return Err(self.expected("a number or a tile for a `var`", part, loc).help("use `let`"));
            }
            self.locals[node.pattern.first_local + i] = part.clone();
            self.note(node.pattern.names[i].loc, part);
        }
        self.spend(names, loc)
    }

    pub(super) fn variable(&self, local: usize, loc: Loc) -> Operand {
        match self.locals[local] {
            Val::Num(num, mark) => Operand { num, mark, loc },
            _ => unreachable!("`bind` gives a `var` a number before anything can assign it"),
        }
    }

    fn assignment(&mut self, node: &'a Assign) -> Result<()> {
        let ExprKind::Name(Name { meaning: Meaning::Local(local), .. }) = node.target.kind else {
            return self.store(node);
        };
        let mut operand = self.operand(&node.value)?;
        let (old, place) = (self.variable(local, node.target.loc), node.target.loc);
        if let Some(operator) = node.operator {
            operand = self.binary(operator, old, operand)?;
        }
        let ty = self.ty(old.num);
        self.at(place);
        let new = self.coerce(operand, &ty, ty.elem.name(), place).map_err(|error| match self.ty(operand.num) {
            // The declaration, such as `var total = 0`, is more likely to be wrong than this line.
            found if ty.is_scalar() => {
                error.help(format!("a variable keeps its first type; to hold this, declare it with `: {found}`"))
            }
            _ => error,
        });
        self.locals[local] = Val::Num(new?, operand.mark);
        Ok(())
    }

    fn bound(&mut self, expr: &'a Expr) -> Result<Num> {
        let val = self.expr(expr)?;
        self.at(expr.loc);
        let bound = self.integer(&val, expr.loc)?;
        match val {
            Val::Num(Num::Const(long), _) if Num::of(long.to_i64()) != self.cast(bound, Elem::I64) => {
                return Err(Diagnostic::at(expr.loc, "a loop's bounds must fit in `i32`"));
            }
            Val::Num(Num::Value(long), _) if self.kernel.ty(long).elem == Elem::I64 => {
                let (short, mut b) = (self.value(bound), self.emit());
                let short = b.cast(short, Elem::I64);
                let fits = b.compare(CompareOp::Eq, short, long);
                b.effect(Op::CheckCount(fits));
                // The CPU keeps running after a failed check, so give the loop a bound that it can reach.
                let factor = Num::Value(b.cast(fits, Elem::I32));
                return Ok(self.apply(BinaryOp::Mul, bound, factor));
            }
            _ => {}
        }
        Ok(bound)
    }

    fn range(&mut self, axis: &'a Axis, node: &For) -> Result<Range> {
        let from = axis.from.as_ref().map_or(Ok(Num::of(0)), |from| self.bound(from))?;
        let to = self.bound(&axis.to)?;
        let step = axis.step.as_ref().map(|step| self.expr(step).and_then(|val| self.length(&val, step.loc)));
        let step = step.transpose()?;
        let stride = step.map_or(1, u32::cast_signed);
        // The launch checks the product of the counts of `tiles`.
        let count = match node.kind {
            LoopKind::Tiles => self.count(from, to, stride),
            _ => self.checked_count([from, to], stride, node.loc)?,
        };
        Ok(Range { from, to, step, count })
    }

    /// Binds the loop variables for the iteration whose indices are `counters`.
    fn enter(&mut self, node: &For, ranges: &[Range], counters: &[Num]) {
        self.at(node.loc);
        for (i, (range, &counter)) in ranges.iter().zip(counters).enumerate() {
            let offset =
                range.step.map_or(counter, |step| self.apply(BinaryOp::Mul, counter, Num::of(step.cast_signed())));
            let start = self.apply(BinaryOp::Add, offset, range.from);
            self.locals[node.pattern.first_local + i] = match range.step {
                Some(len) => Val::Span(Span { start, len, end: Some(range.to) }),
                None => start.into(),
            };
            let name = &node.pattern.names[i];
            self.note(name.loc, &self.locals[node.pattern.first_local + i].clone());
            self.tile.extend((node.kind == LoopKind::Tiles).then(|| (name.text.clone(), start)));
        }
    }

    fn for_loop(&mut self, node: &'a For) -> Result<()> {
        let ranges = node.axes.iter().map(|axis| self.range(axis, node)).collect::<Result<Vec<_>>>()?;
        self.spend(node.assigned.len(), node.loc)?;
        if node.kind == LoopKind::Unroll { self.unroll(node, ranges[0]) } else { self.emit_loop(node, &ranges) }
    }

    fn unroll(&mut self, node: &'a For, range: Range) -> Result<()> {
        let Num::Const(count) = range.count else {
            let error = Diagnostic::at(node.loc, "`unroll` needs bounds that are known at compile time");
            return Err(error.help("use `range`"));
        };
        let assigned = [&node.assigned[..], &[node.flags.goes_on]].concat();
        self.raise(node.flags);
        for counter in 0..count.to_i32() {
            self.spend(1, node.loc)?;
            self.enter(node, &[range], &[Num::of(counter)]);
            self.locals[node.flags.running] = Num::of(true).into();
            match self.variable(node.flags.goes_on, node.loc).num {
                Num::Value(goes_on) => self.guarded(goes_on, &assigned, &node.body)?,
                Num::Const(goes_on) if goes_on.to_bool() => self.block(&node.body).map(drop)?,
                Num::Const(_) => break,
            }
        }
        Ok(())
    }

    fn emit_loop(&mut self, node: &'a For, ranges: &[Range]) -> Result<()> {
        if node.kind == LoopKind::Tiles {
            check_iterations(ranges, node.loc)?;
        }
        let counts: Vec<_> = ranges.iter().map(|range| self.value(range.count)).collect();
        let (before, mut init) = (self.variables(&node.assigned, node.loc), self.variable_values(node));
        // A `while` also carries whether it has ended by itself, and not at the limit of steps.
        let is_while = node.kind == LoopKind::While;
        init.extend(is_while.then(|| self.emit().constant(false)));
        let carried: Vec<_> = init.iter().map(|&value| self.kernel.ty(value).clone()).collect();
        let body = self.kernel.new_region(&[&vec![Type::scalar(Elem::I32); ranges.len()][..], &carried].concat());
        self.learn_loop(body, &counts);
        self.inside(body, node.loc, |this| {
            let params = this.kernel.regions[body].params.clone();
            let (counters, current) = params.split_at(ranges.len());
            this.enter(node, ranges, &counters.iter().copied().map(Num::Value).collect::<Vec<_>>());
            let current = current.iter().zip(&before).map(|(&value, &old)| Operand { num: Num::Value(value), ..old });
            this.set_variables(&node.assigned, current);
            this.raise(node.flags);
            this.block(&node.body)?;
            let mut yields = this.variable_values(node);
            let goes_on = this.variable(node.flags.goes_on, node.loc).num;
            if goes_on != Num::of(true) || is_while {
                this.at(node.loc);
                let is_last = this.apply(BinaryOp::Xor, goes_on, Num::of(true));
                let is_last = this.value(is_last);
                this.emit().effect(Op::BreakIf(is_last));
                yields.extend(is_while.then_some(is_last));
            }
            this.kernel.regions[body].yields = yields;
            Ok(())
        })?;
        let op = if node.kind == LoopKind::Tiles {
            Op::Tiles { counts, body }
        } else {
            Op::For { count: counts[0], init, body }
        };
        let results = self.at(node.loc).inst(op, &carried);
        results.last().filter(|_| is_while).inspect(|&&has_ended| self.emit().effect(Op::CheckCount(has_ended)));
        let after = self.variables(&node.assigned, node.loc).into_iter().zip(before).zip(results);
        let after = after.map(|((new, old), value)| Val::Num(Num::Value(value), new.mark.or(old.mark)));
        node.assigned.iter().zip(after).for_each(|(&local, val)| self.locals[local] = val);
        Ok(())
    }

    pub(super) fn variables(&self, locals: &[usize], loc: Loc) -> Vec<Operand> {
        locals.iter().map(|&local| self.variable(local, loc)).collect()
    }

    fn variable_values(&mut self, node: &For) -> Vec<Value> {
        self.variables(&node.assigned, node.loc).into_iter().map(|operand| self.value(operand.num)).collect()
    }

    pub(super) fn set_variables(&mut self, locals: &[usize], operands: impl IntoIterator<Item = Operand>) {
        locals.iter().zip(operands).for_each(|(&local, operand)| self.locals[local] = operand.into());
    }
}

fn check_iterations(ranges: &[Range], loc: Loc) -> Result<()> {
    let counts = ranges.iter().map(|range| if let Num::Const(count) = range.count { count.to_i32().max(0) } else { 1 });
    if counts.fold(1_i64, |product, count| product.saturating_mul(count.into())) > MAX_DIM.into() {
        return Err(Diagnostic::at(loc, format!("`tiles` has more than {MAX_DIM} iterations")));
    }
    Ok(())
}
