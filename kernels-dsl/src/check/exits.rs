//! `break`, `continue` and `return`, as flags.
//!
//! Each function and each loop has a hidden variable that says whether it is still *running*. An exit clears those of all that it
//! leaves, and whatever follows a statement that may exit is put under an `if` on that variable.

use super::body::Checker;
use crate::ast::{Assign, Block, Exit, ExitKind, Expr, ExprKind, Flags, Ident, If, LoopKind, Meaning, Name, Stmt};
use crate::diagnostic::{Loc, Result};
use crate::{Diagnostic, MAX_NESTING};

/// No name in the source has a space.
const RUNNING: &str = " running";
const GOES_ON: &str = " goes on";

/// A function or a loop around the statement that is being checked.
pub(super) struct Scope {
    /// `None` for a function, or for a kernel with no `tiles`.
    kind: Option<LoopKind>,
    flags: Flags,
    /// How many `if`s whose values are used lie between it and the statement.
    pub in_values: u32,
    /// How many exits from it there have been.
    pub exits: usize,
}

fn running(loc: Loc) -> Expr {
    Expr { loc, kind: ExprKind::Name(Name { ident: Ident { text: RUNNING.into(), loc }, meaning: Meaning::Unknown }) }
}

/// Makes a block return its last expression, for a function that returns values in other places too.
pub(super) fn return_tail(block: &mut Block) {
    match block.tail.take().map(|tail| *tail) {
        Some(Expr { loc, kind: ExprKind::If(mut node) }) => {
            node.arms.iter_mut().map(|(_, block)| block).chain(&mut node.otherwise).for_each(return_tail);
            block.stmts.push(Stmt::Expr(Expr { loc, kind: ExprKind::If(node) }));
        }
        Some(value) => {
            let exit = Exit { loc: value.loc, kind: ExitKind::Return, value: Some(value), clears: Vec::new() };
            block.stmts.push(Stmt::Exit(Box::new(exit)));
        }
        None => {}
    }
}

impl Checker<'_> {
    /// Declares the flags of a function or a loop, which the caller pops from `scopes` at its end.
    pub(super) fn open(&mut self, kind: Option<LoopKind>, loc: Loc) -> Result<Flags> {
        let first = self.declare(&[RUNNING, GOES_ON].map(|text| Ident { text: text.into(), loc }), true)?;
        let flags = Flags { running: first, goes_on: first + 1 };
        self.scopes.push(Scope { kind, flags, in_values: 0, exits: 0 });
        Ok(flags)
    }

    pub(super) fn scope(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("every statement is in a function")
    }

    pub(super) fn exit(&mut self, node: &mut Exit) -> Result<()> {
        node.value.iter_mut().try_for_each(|value| self.expr(value))?;
        let (word, is_return) = (node.kind.word(), node.kind == ExitKind::Return);
        let refuse = |message: String, help: &str| Err(Diagnostic::at(node.loc, message).help(help));
        let is_loop = |scope: &Scope| !matches!(scope.kind, None | Some(LoopKind::Tiles));
        let outermost = self.scopes.iter().rposition(|scope| !(is_return && is_loop(scope))).unwrap_or(0);
        let left = &mut self.scopes[outermost..];
        if !is_return && !is_loop(&left[0]) {
            return refuse(
                format!("this `{word}` is in no sequential loop"),
                "`return` ends a function, or an iteration of `tiles`",
            );
        } else if left.iter().any(|scope| scope.in_values > 0) {
            return refuse(
                format!("`{word}` cannot leave an `if` whose value is used"),
                "put it in an `if` of its own",
            );
        } else if is_return && node.value.is_some() != self.returns_values {
            let message = if self.returns_values { "this `return` needs a value" } else { "a kernel returns no value" };
            return refuse(
                message.to_owned(),
                "a kernel stores its results; all the `return`s of a function have values, or none do",
            );
        } else if node.value.is_some()
            && left.iter().any(|it| matches!(it.kind, Some(LoopKind::Range | LoopKind::While)))
        {
            return refuse(
                "a value cannot be returned from inside this loop".to_owned(),
                "assign it to a `var`, and `break`",
            );
        }
        for scope in left {
            scope.exits += 1;
            node.clears.push(scope.flags.running);
            node.clears
                .extend((node.kind != ExitKind::Continue).then_some(scope.flags.goes_on).filter(|_| is_loop(scope)));
        }
        self.assigned.extend(&node.clears);
        Ok(())
    }

    /// Puts a block's statements from `first` on under an `if`, which becomes its last statement.
    pub(super) fn guard_rest(&mut self, block: &mut Block, first: usize) -> Result<()> {
        block.discard_tail();
        let Some(loc) = block.stmts.get(first).map(Stmt::loc) else { return Ok(()) };
        if self.guards == MAX_NESTING / 2 {
            let message =
                format!("more than {} statements before this one can `return`, `break` or `continue`", self.guards);
            return Err(Diagnostic::at(loc, message));
        }
        let rest = Block { loc, stmts: block.stmts.split_off(first), tail: None };
        // This changes nothing, but shows that the flag is a constant after an `if` whose other side exits too.
        let value = Expr { loc, kind: ExprKind::Literal(false.into()) };
        let clear = Stmt::Assign(Box::new(Assign { target: running(loc), operator: None, value }));
        let otherwise = Some(Block { loc, stmts: vec![clear], tail: None });
        let mut node = Box::new(If { arms: vec![(running(loc), rest)], otherwise, assigned: Vec::new() });
        self.guards += 1;
        self.most_guards = self.most_guards.max(self.guards);
        self.branch(&mut node, false)?;
        self.guards -= 1;
        block.stmts.push(Stmt::Expr(Expr { loc, kind: ExprKind::If(node) }));
        Ok(())
    }
}
