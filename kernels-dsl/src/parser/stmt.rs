//! Blocks and statements.

use super::Parser;
use super::expr::operator;
use crate::Diagnostic;
use crate::ast::{Assign, Axis, Block, Expr, ExprKind, For, Ident, Let, LoopKind, OperatorKind, Pattern, Stmt};
use crate::ast::{Exit, ExitKind, Flags, If};
use crate::diagnostic::{Loc, Result, counted};
use crate::lexer::Kind;

const MAX_TILES_AXES: usize = 6;

impl Parser<'_> {
    pub(super) fn block(&mut self) -> Result<Block> {
        self.eat("\n");
        self.descend()?;
        let start = self.expect("{")?;
        let mut block = Block { loc: start, stmts: Vec::new(), tail: None };
        self.skip_separators();
        while !self.eat("}") {
            block.discard_tail();
            self.refuse_continuation(block.stmts.last())?;
            match self.stmt(start)? {
                Stmt::Expr(expr) if !self.at(";") => block.tail = Some(Box::new(expr)),
                stmt => block.stmts.push(stmt),
            }
            self.end_of_stmt(&block)?;
        }
        self.depth -= 1;
        block.loc = self.since(start);
        Ok(block)
    }

    /// A line that starts with an operator does not continue the previous one. With `-` it would still parse and
    /// silently drop a term, so there the spacing decides whether it is an error.
    fn refuse_continuation(&self, previous: Option<&Stmt>) -> Result<()> {
        let token = self.peek();
        let indent = |loc: Loc| {
            let line = self.source[..loc.start as usize].rsplit('\n').next().unwrap_or("");
            line.len() - line.trim_start().len()
        };
        if let Some(previous) = previous
            && self.tokens[self.next - 1].kind == Kind::LineEnd
            && operator(token.text, token.loc).is_some()
            && (token.text != "-"
                || self.source[token.loc.start as usize..].starts_with("- ")
                || indent(token.loc) > indent(previous.loc()))
        {
            let error = Diagnostic::at(token.loc, format!("this `{}` does not continue the line before", token.text));
            return Err(error.help("end that line with the operator, or put the whole expression in parentheses"));
        }
        Ok(())
    }

    fn end_of_stmt(&mut self, block: &Block) -> Result<()> {
        if matches!(self.peek().text, "\n" | ";" | "}" | "") || self.tokens[self.next - 1].text == "}" {
            self.skip_separators();
            return Ok(());
        }
        let error = self.expected("the end of the statement");
        let Some(Expr { kind: ExprKind::Name(name), .. }) = block.tail.as_deref() else { return Err(error) };
        Err(error.suggest(&name.ident.text, ["let", "var", "for", "if", "while", "return"]))
    }

    fn stmt(&mut self, block: Loc) -> Result<Stmt> {
        match self.peek().text {
            "" | "kernel" | "fn" => Err(self.expected("`}`").also(block, "this block is not closed")),
            "let" | "var" => self.declaration(),
            "for" => self.for_loop(),
            // These four are not keywords, and can be variables.
            _ if self.is_assigned() => self.assignment_or_expr(),
            "while" => self.while_loop(),
            "break" => self.exit(ExitKind::Break),
            "continue" => self.exit(ExitKind::Continue),
            "return" => self.exit(ExitKind::Return),
            _ => self.assignment_or_expr(),
        }
    }

    /// Whether the token after the next is `=`, `+=` or the like.
    fn is_assigned(&self) -> bool {
        self.tokens[self.next + 1].text.ends_with('=')
    }

    fn exit(&mut self, kind: ExitKind) -> Result<Stmt> {
        let loc = self.advance().loc;
        let has_value = kind == ExitKind::Return && !matches!(self.peek().text, "\n" | ";" | "}" | "");
        self.returns_values |= has_value;
        Ok(Stmt::Exit(Box::new(Exit {
            loc,
            kind,
            value: has_value.then(|| self.expr()).transpose()?,
            clears: Vec::new(),
        })))
    }

    fn while_loop(&mut self) -> Result<Stmt> {
        let loc = self.advance().loc;
        self.descend()?;
        let arms = vec![(self.expr()?, self.block()?)];
        self.depth -= 1;
        let only = |stmt| Block { loc, stmts: vec![stmt], tail: None };
        let stop = Stmt::Exit(Box::new(Exit { loc, kind: ExitKind::Break, value: None, clears: Vec::new() }));
        let step = If { arms, otherwise: Some(only(stop)), assigned: Vec::new() };
        Ok(Stmt::For(Box::new(For {
            loc,
            kind: LoopKind::While,
            pattern: Pattern { loc, names: vec![Ident { text: "_".to_owned(), loc }], first_local: 0 },
            axes: vec![Axis {
                from: None,
                to: Expr { loc, kind: ExprKind::Literal((i32::MAX - 1).into()) },
                step: None,
            }],
            body: only(Stmt::Expr(Expr { loc, kind: ExprKind::If(Box::new(step)) })),
            assigned: Vec::new(),
            flags: Flags::default(),
        })))
    }

    fn assignment_or_expr(&mut self) -> Result<Stmt> {
        let target = if self.at("if") { self.if_expr()? } else { self.expr()? };
        let token = self.peek();
        let operator = match token.text.strip_suffix('=').map(|symbol| (symbol, operator(symbol, token.loc))) {
            Some(("", _)) => None,
            Some((_, Some((operator, _)))) if matches!(operator.kind, OperatorKind::Arithmetic(_)) => Some(operator),
            _ => return Ok(Stmt::Expr(target)),
        };
        self.advance();
        self.eat("\n");
        Ok(Stmt::Assign(Box::new(Assign { target, operator, value: self.expr()? })))
    }

    fn declaration(&mut self) -> Result<Stmt> {
        let mutable = self.advance().text == "var";
        if self.at("mut") {
            return Err(self.expected("a name").help("declare a variable with `var`"));
        }
        let pattern = self.pattern()?;
        let ty = if pattern.names.len() == 1 && self.eat(":") { Some(self.type_expr()?) } else { None };
        self.expect("=")?;
        self.eat("\n");
        Ok(Stmt::Let(Box::new(Let { mutable, pattern, ty, value: self.expr()? })))
    }

    fn pattern(&mut self) -> Result<Pattern> {
        let start = self.peek().loc;
        let names = if self.at("(") { self.list("(", ")", Self::binder)? } else { vec![self.binder()?] };
        if names.is_empty() {
            return Err(Diagnostic::at(self.since(start), "expected a name, found `()`"));
        }
        Ok(Pattern { loc: self.since(start), names, first_local: 0 })
    }

    fn binder(&mut self) -> Result<Ident> {
        if self.at("_") { Ok(Ident { text: "_".to_owned(), loc: self.advance().loc }) } else { self.ident("a name") }
    }

    fn for_loop(&mut self) -> Result<Stmt> {
        self.advance();
        let pattern = self.pattern()?;
        self.expect("in")?;
        let start = self.peek().loc;
        let kind = self.loop_kind()?;
        let axes = self.list("(", ")", Self::axis)?;
        let loc = self.since(start);
        check_axes(kind, &pattern, axes.len(), loc)?;
        Ok(Stmt::For(Box::new(For {
            loc,
            kind,
            pattern,
            axes,
            body: self.block()?,
            assigned: Vec::new(),
            flags: Flags::default(),
        })))
    }

    fn loop_kind(&mut self) -> Result<LoopKind> {
        let kinds = [("tiles", LoopKind::Tiles), ("range", LoopKind::Range), ("unroll", LoopKind::Unroll)];
        kinds.into_iter().find(|(word, _)| self.eat(word)).map(|(_, kind)| kind).ok_or_else(|| {
            let error = self.expected("`tiles`, `range` or `unroll`");
            match self.peek().kind {
                Kind::Name => error.suggest(self.peek().text, kinds.map(|(word, _)| word)).translate(self.peek().text),
                _ => error.help("a loop looks like `for i in range(0..n)`"),
            }
        })
    }

    fn axis(&mut self) -> Result<Axis> {
        let first = self.expr()?;
        let (from, to) = if self.eat("..") { (Some(first), self.expr()?) } else { (None, first) };
        let step = if self.eat("by") { Some(self.expr()?) } else { None };
        Ok(Axis { from, to, step })
    }
}

fn check_axes(kind: LoopKind, pattern: &Pattern, axes: usize, loc: Loc) -> Result<()> {
    let has = counted(axes, "axis", "axes");
    if kind == LoopKind::Tiles && !(1..=MAX_TILES_AXES).contains(&axes) {
        return Err(Diagnostic::at(loc, format!("`tiles` takes 1 to {MAX_TILES_AXES} axes, but this has {axes}")));
    }
    if kind != LoopKind::Tiles && axes != 1 {
        let error = Diagnostic::at(loc, format!("this loop takes 1 axis, but has {axes}"));
        return Err(error.help("an axis is `n`, `a..b`, `n by STEP` or `a..b by STEP`"));
    }
    if pattern.names.len() != axes {
        let names = counted(pattern.names.len(), "name", "names");
        return Err(Diagnostic::at(pattern.loc, format!("{names} for a loop of {has}")).also(loc, has));
    }
    Ok(())
}
