//! Resolves the names in one function or kernel, and notes which variables each loop and branch assigns.

use super::exits::{Scope, return_tail};
use super::globals::{Globals, declared_twice};
use crate::Diagnostic;
use crate::ast::{Assign, Block, CallExpr, Expr, ExprKind, For, Function, Ident, If, Let, LoopKind, Meaning, Name};
use crate::ast::{Operator, Stmt, Subscript, SuffixKind};
use crate::builtin::{Builtin, arity};
use crate::diagnostic::{Loc, Result, counted, quoted};
use std::collections::{BTreeMap, BTreeSet};

/// What a body needs from the rest of its file.
#[derive(Default)]
pub struct Uses {
    pub globals: BTreeSet<String>,
    /// For each function called, the nesting depth and location of its deepest call.
    pub calls: BTreeMap<usize, (u32, Loc)>,
    /// Each use of a name that the file declares, and that declaration.
    pub declarations: Vec<[Loc; 2]>,
}

struct Local {
    name: Ident,
    mutable: bool,
    /// The local of the same name that it shadows.
    hides: Option<usize>,
}

pub(super) struct Checker<'g> {
    globals: &'g Globals,
    /// Every local so far. Indices are never reused, so locals declared inside a statement come after all those outside
    /// it.
    locals: Vec<Local>,
    in_scope: Vec<usize>,
    visible: BTreeMap<String, usize>,
    pub assigned: BTreeSet<usize>,
    pub scopes: Vec<Scope>,
    pub returns_values: bool,
    /// How many `if`s on a scope's flag are around the statement, and the most that there have been.
    pub guards: u32,
    pub most_guards: u32,
    /// The location of the kernel's one legal `tiles` loop.
    tiles: Option<Loc>,
    uses: Uses,
}

pub fn check_function(function: &mut Function, globals: &Globals) -> Result<Uses> {
    if function.returns_values {
        return_tail(&mut function.body);
    }
    check(function, globals, None)
}

pub fn check_kernel(kernel: &mut Function, globals: &Globals) -> Result<Uses> {
    kernel.returns_values = false;
    kernel.body.discard_tail();
    let stmts = &kernel.body.stmts;
    let position = stmts.iter().position(|stmt| matches!(stmt, Stmt::For(node) if node.kind == LoopKind::Tiles));
    let Some(position) = position else { return check(kernel, globals, None) };
    let tiles = stmts[position].loc();
    if let Some(after) = stmts.get(position + 1) {
        let error = Diagnostic::at(after.loc(), "nothing can follow a kernel's `tiles` loop");
        return Err(error.also(tiles, "its iterations run in any order").help("put later work in another kernel"));
    }
    let allowed = |stmt: &&Stmt| match stmt {
        Stmt::Let(node) => !node.mutable,
        Stmt::Expr(Expr { kind: ExprKind::Call(call), .. }) => call.callee.ident.text == "static_assert",
        _ => false,
    };
    if let Some(before) = stmts[..position].iter().find(|stmt| !allowed(stmt)) {
        let error = Diagnostic::at(before.loc(), "only `let` and `static_assert` can come before `tiles`");
        return Err(error.also(tiles, "its iterations share nothing that changes").help("move this into the loop"));
    }
    check(kernel, globals, Some(tiles))
}

fn check(function: &mut Function, globals: &Globals, tiles: Option<Loc>) -> Result<Uses> {
    let (locals, in_scope, visible, assigned, scopes, guards, most_guards, uses) = Default::default();
    let returns_values = function.returns_values;
    let mut checker = Checker {
        globals,
        locals,
        in_scope,
        visible,
        assigned,
        scopes,
        returns_values,
        guards,
        most_guards,
        tiles,
        uses,
    };
    checker.declare(&function.params, false)?;
    function.flags = checker.open(None, function.name.loc)?;
    checker.block(&mut function.body, true)?;
    function.depth += checker.most_guards;
    function.locals = checker.locals.len();
    Ok(checker.uses)
}

impl Checker<'_> {
    /// Declares locals, and returns the index of the first.
    pub(super) fn declare(&mut self, names: &[Ident], mutable: bool) -> Result<usize> {
        let first = self.locals.len();
        for name in names {
            let hides = self.visible.insert(name.text.clone(), self.locals.len());
            if let Some(other) = hides.filter(|&other| other >= first && name.text != "_") {
                return Err(declared_twice(name, self.locals[other].name.loc));
            }
            self.in_scope.push(self.locals.len());
            self.locals.push(Local { name: name.clone(), mutable, hides });
        }
        Ok(first)
    }

    fn leave_scope(&mut self, outer: usize) {
        for local in self.in_scope.drain(outer..).rev().map(|local| &self.locals[local]) {
            match local.hides {
                Some(hidden) => self.visible.insert(local.name.text.clone(), hidden),
                None => self.visible.remove(&local.name.text),
            };
        }
    }

    fn block(&mut self, block: &mut Block, value_is_used: bool) -> Result<()> {
        if !value_is_used {
            block.discard_tail();
        }
        let outer = self.in_scope.len();
        for place in 0..block.stmts.len() {
            let exits = self.scope().exits;
            match &mut block.stmts[place] {
                Stmt::Exit(node) => self.exit(node),
                Stmt::Let(node) => self.declaration(node),
                Stmt::Assign(node) => self.assignment(node),
                Stmt::For(node) => self.for_loop(node),
                Stmt::Expr(expr) => self.expr_stmt(expr),
            }?;
            if self.scope().exits > exits {
                self.guard_rest(block, place + 1)?;
                break;
            }
        }
        match block.tail.as_deref_mut() {
            // A function's last `if` may `return` without a value, and then has none itself.
            Some(Expr { kind: ExprKind::If(node), .. }) => self.branch(node, true)?,
            Some(tail) => self.expr(tail)?,
            None => {}
        }
        self.leave_scope(outer);
        Ok(())
    }

    fn declaration(&mut self, node: &mut Let) -> Result<()> {
        if let Some(ty) = &mut node.ty {
            ty.shape.iter_mut().flatten().try_for_each(|size| self.expr(size))?;
            if !matches!(self.resolve(&mut ty.elem), Some(Meaning::Elem(_) | Meaning::TypeParam | Meaning::Local(_))) {
                return Err(self.globals.unknown_type(&ty.elem.ident));
            }
        }
        self.expr(&mut node.value)?;
        node.pattern.first_local = self.declare(&node.pattern.names, node.mutable)?;
        Ok(())
    }

    fn assignment(&mut self, node: &mut Assign) -> Result<()> {
        self.expr(&mut node.value)?;
        self.expr(&mut node.target)?;
        self.assign_to(&node.target)
    }

    fn assign_to(&mut self, target: &Expr) -> Result<()> {
        match &target.kind {
            ExprKind::Name(Name { meaning: Meaning::Local(local), .. }) if self.locals[*local].mutable => {
                self.assigned.insert(*local);
                Ok(())
            }
            ExprKind::Name(Name { meaning: Meaning::Local(local), ident }) => {
                let error = Diagnostic::at(target.loc, format!("`{}` cannot be assigned", ident.text));
                let help = "declare a variable with `var`; write to a tensor through indices, as in `out[m, n] = x`";
                Err(error.also(self.locals[*local].name.loc, "not declared with `var`").help(help))
            }
            _ if target.as_index().is_some() => Ok(()),
            _ => Err(Diagnostic::at(target.loc, "only a `var` or a part of a tensor can be assigned")),
        }
    }

    /// Runs `check`, and gives the variables from outside it that it assigns.
    fn assigned_by(&mut self, check: impl FnOnce(&mut Self) -> Result<()>) -> Result<Vec<usize>> {
        let (first_inner, before) = (self.locals.len(), std::mem::take(&mut self.assigned));
        check(self)?;
        let outer: Vec<_> = std::mem::replace(&mut self.assigned, before).range(..first_inner).copied().collect();
        self.assigned.extend(&outer);
        Ok(outer)
    }

    fn for_loop(&mut self, node: &mut For) -> Result<()> {
        if node.kind == LoopKind::Tiles && self.tiles != Some(node.loc) {
            let error = Diagnostic::at(node.loc, "`tiles` can only be the outermost loop of a kernel");
            return Err(error.help("give that loop more axes, or use `range` here"));
        }
        for axis in &mut node.axes {
            axis.from.iter_mut().chain([&mut axis.to]).chain(&mut axis.step).try_for_each(|expr| self.expr(expr))?;
        }
        let outer = self.in_scope.len();
        node.pattern.first_local = self.declare(&node.pattern.names, false)?;
        node.assigned = self.assigned_by(|checker| {
            node.flags = checker.open(Some(node.kind), node.loc)?;
            checker.block(&mut node.body, false)
        })?;
        self.scopes.pop();
        self.leave_scope(outer);
        Ok(())
    }

    pub(super) fn branch(&mut self, node: &mut If, value_is_used: bool) -> Result<()> {
        let value_is_used = value_is_used && node.otherwise.is_some();
        node.assigned = self.assigned_by(|checker| {
            for (condition, block) in &mut node.arms {
                checker.expr(condition)?;
                checker.block(block, value_is_used)?;
            }
            node.otherwise.as_mut().map_or(Ok(()), |block| checker.block(block, value_is_used))
        })?;
        Ok(())
    }

    fn expr_stmt(&mut self, expr: &mut Expr) -> Result<()> {
        if let ExprKind::If(node) = &mut expr.kind {
            return self.branch(node, false);
        }
        self.expr(expr)?;
        if let ExprKind::Call(call) = &expr.kind
            && let Meaning::Function(_)
            | Meaning::Builtin(
                Builtin::Atomic(_) | Builtin::Signal | Builtin::StaticAssert | Builtin::Assert | Builtin::Print,
            ) = call.callee.meaning
        {
            return Ok(());
        }
        let error = Diagnostic::at(expr.loc, "this value is not used");
        Err(error.help("name it with `let`, or store it"))
    }

    pub(super) fn expr(&mut self, expr: &mut Expr) -> Result<()> {
        match &mut expr.kind {
            ExprKind::Literal(_) | ExprKind::Pattern(_) | ExprKind::Text(_) => Ok(()),
            ExprKind::Name(name) => self.value_name(name),
            ExprKind::Tuple(items) => items.iter_mut().try_for_each(|item| self.expr(item)),
            ExprKind::Negate(operand) | ExprKind::Not(operand) => self.expr(operand),
            ExprKind::Chain(first, links) => {
                self.expr(first)?;
                links.iter_mut().try_for_each(|(_, operand)| self.expr(operand))?;
                self.known_choice(first, &links[0])
            }
            ExprKind::Postfix(base, suffixes) => {
                for suffix in suffixes {
                    let SuffixKind::Index(subscripts) = &mut suffix.kind else { continue };
                    for subscript in subscripts {
                        match subscript {
                            Subscript::Expr(index) => self.expr(index)?,
                            Subscript::Range(it) => {
                                it.from.iter_mut().chain(&mut it.to).try_for_each(|end| self.expr(end))?
                            }
                            Subscript::NewAxis(_) => {}
                        }
                    }
                }
                self.expr(base)
            }
            ExprKind::Call(call) => {
                let CallExpr { callee, args, depth } = &mut **call;
                let count = args.len();
                self.callee(callee, (count, *depth), expr.loc)?;
                let takes_function = matches!(callee.meaning, Meaning::Builtin(Builtin::Combine { .. }));
                let (values, function) = args.split_at_mut(count - usize::from(takes_function));
                values.iter_mut().try_for_each(|arg| self.expr(arg))?;
                function.iter_mut().try_for_each(|arg| match &mut arg.kind {
                    ExprKind::Name(name) => self.combiner(name, *depth, arg.loc),
                    _ => Err(Diagnostic::at(arg.loc, "expected the name of a function")),
                })
            }
            ExprKind::If(node) => {
                self.scope().in_values += 1;
                self.branch(node, true).map(|()| self.scope().in_values -= 1)
            }
        }
    }

    /// Rejects a comparison of a string parameter with a misspelt choice, which would silently be false.
    fn known_choice(&self, left: &Expr, (_, right): &(Operator, Expr)) -> Result<()> {
        for (param, text) in [(left, right), (right, left)] {
            if let (ExprKind::Name(Name { ident, meaning: Meaning::Const }), ExprKind::Text(value)) =
                (&param.kind, &text.kind)
                && let Some(choices) = self.globals.choices.get(&ident.text)
                && !(choices.is_empty() || choices.contains(value))
            {
                let error = Diagnostic::at(text.loc, format!("`{}` is never \"{value}\"", ident.text));
                return Err(error.help(format!("it is {}", quoted(choices, "or"))));
            }
        }
        Ok(())
    }

    fn resolve(&mut self, name: &mut Name) -> Option<Meaning> {
        let text = &name.ident.text;
        let local = self.visible.get(text).map(|&local| Meaning::Local(local));
        name.meaning = local.or_else(|| self.globals.resolve(&name.ident))?;
        let declared = match name.meaning {
            Meaning::Local(local) => Some(self.locals[local].name.loc).filter(|_| !text.starts_with(' ')),
            Meaning::Builtin(_) | Meaning::Prelude(_) | Meaning::Constant(_) | Meaning::Elem(_) => None,
            _ => {
                self.uses.globals.insert(text.clone());
                self.globals.place(text)
            }
        };
        self.uses.declarations.extend(declared.map(|declared| [name.ident.loc, declared]));
        Some(name.meaning)
    }

    fn value_name(&mut self, name: &mut Name) -> Result<()> {
        let meaning = self.resolve(name);
        let Ident { text, loc } = &name.ident;
        match meaning {
            None => {
                let mut error = Diagnostic::at(*loc, format!("unknown name `{text}`"));
                if let Some(local) = self.locals.iter().rfind(|local| local.name.text == *text) {
                    return Err(error.also(local.name.loc, "this one ends with its block"));
                }
                if *text == text.to_uppercase() {
                    error = error.help(format!("declare it as `const {text} = 1` or `tune {text} in [1, 2]`"));
                }
                let globals = self.globals.names(|meaning| !is_function(meaning));
                Err(error
                    .suggest(
                        text,
                        self.visible.keys().map(String::as_str).filter(|it| !it.starts_with(' ')).chain(globals),
                    )
                    .translate(text))
            }
            Some(meaning) if is_function(meaning) => {
                Err(Diagnostic::at(*loc, format!("`{text}` is a function, not a value")))
            }
            Some(Meaning::Kernel) => Err(Diagnostic::at(*loc, format!("`{text}` is a kernel, not a value"))),
            Some(_) => Ok(()),
        }
    }

    /// The function of `reduce` or `scan`.
    fn combiner(&mut self, name: &mut Name, depth: u32, loc: Loc) -> Result<()> {
        self.callee(name, (2, depth), loc)?;
        if matches!(name.meaning, Meaning::Function(_) | Meaning::Prelude(_) | Meaning::Builtin(Builtin::Binary(_))) {
            return Ok(());
        }
        Err(Diagnostic::at(loc, format!("`{}` does not combine two values", name.ident.text)))
    }

    /// `depth` is how deeply the call is nested in its function.
    fn callee(&mut self, callee: &mut Name, (arguments, depth): (usize, u32), loc: Loc) -> Result<()> {
        let (meaning, depth) = (self.resolve(callee), depth + self.guards);
        let name = &callee.ident;
        let refuse = |message: &str| Diagnostic::at(name.loc, message.replace("NAME", &name.text));
        let params = match meaning {
            Some(Meaning::Function(index)) => {
                let deepest = self.uses.calls.entry(index).or_insert((depth, loc));
                *deepest = if depth > deepest.0 { (depth, loc) } else { *deepest };
                self.globals.params(callee)
            }
            Some(Meaning::Prelude(_)) => self.globals.params(callee),
            Some(Meaning::Builtin(builtin)) => builtin.params().to_vec(),
            Some(Meaning::Local(local)) if self.globals.get(&name.text).is_some_and(is_function) => {
                let error = refuse("the function `NAME` is hidden here");
                return Err(error.also(self.locals[local].name.loc, "by this name"));
            }
            // A cast; a local may hold a type.
            Some(Meaning::Elem(_) | Meaning::TypeParam | Meaning::Local(_)) => vec!["x"],
            Some(Meaning::Kernel) => {
                return Err(refuse("the kernel `NAME` cannot be called").help("share code in a `fn`"));
            }
            Some(_) => return Err(refuse("`NAME` is not a function")),
            None => {
                let callable =
                    |meaning| is_function(meaning) || matches!(meaning, Meaning::Elem(_) | Meaning::TypeParam);
                return Err(refuse("unknown function `NAME`")
                    .suggest(&name.text, self.globals.names(callable))
                    .translate(&name.text));
            }
        };
        if arity(&params).contains(&arguments) {
            return Ok(());
        }
        let given = counted(arguments, "argument", "arguments");
        Err(Diagnostic::at(loc, format!("`{}({})` is called with {given}", name.text, params.join(", "))))
    }
}

fn is_function(meaning: Meaning) -> bool {
    matches!(meaning, Meaning::Function(_) | Meaning::Prelude(_) | Meaning::Builtin(_))
}
