//! The syntax tree. The parser builds it, and the checker fills in what each name means.
//!
//! Runs of operators, suffixes and `else if` are lists, so the tree is only as deep as the source is nested.

use crate::builtin::Builtin;
use crate::diagnostic::Loc;
use crate::{ConstParam, TuneParam};
use tilewright_ir::{BinaryOp, CompareOp, Elem, Scalar};

#[derive(Clone)]
pub struct Ident {
    pub text: String,
    pub loc: Loc,
}

#[derive(Default)]
pub struct File {
    /// The text of each library file that it imports with `use`. Their items are merged into this file's.
    pub imports: Vec<&'static str>,
    /// The location of each `use`, which all the tokens of its library file have too.
    pub uses: Vec<Loc>,
    /// The type parameters, each with its default.
    pub types: Vec<(Ident, Ident)>,
    pub dynamic_dims: Vec<Ident>,
    pub consts: Vec<(Ident, ConstParam)>,
    /// The `const`s whose default is an [`ExprKind::Pattern`].
    pub patterns: Vec<String>,
    pub tuning: Vec<(Ident, TuneParam)>,
    pub functions: Vec<Function>,
    /// Each with the types of its parameters.
    pub kernels: Vec<(Function, Vec<ParamType>)>,
}

/// A `fn` or a `kernel`.
pub struct Function {
    pub name: Ident,
    /// The parameters are its first locals.
    pub params: Vec<Ident>,
    pub body: Block,
    /// Its deepest nesting, not counting the functions that it calls.
    pub depth: u32,
    /// How many locals it has. Set by the checker.
    pub locals: usize,
    /// Whether it has a `return` with a value.
    pub returns_values: bool,
    /// Set by the checker.
    pub flags: Flags,
    /// Whether it was imported by a `use`. If so, all its source locations point at that `use`.
    pub imported: bool,
}

pub struct ParamType {
    pub optional: bool,
    pub mutable: bool,
    pub ty: TypeExpr,
}

pub struct TypeExpr {
    pub loc: Loc,
    pub shape: Option<Vec<Expr>>,
    pub elem: Name,
}

pub struct Block {
    pub loc: Loc,
    pub stmts: Vec<Stmt>,
    /// The final expression, which gives the block its value.
    pub tail: Option<Box<Expr>>,
}

pub enum Stmt {
    Let(Box<Let>),
    Assign(Box<Assign>),
    For(Box<For>),
    Exit(Box<Exit>),
    Expr(Expr),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExitKind {
    Break,
    Continue,
    Return,
}

pub struct Exit {
    pub loc: Loc,
    pub kind: ExitKind,
    pub value: Option<Expr>,
    /// The [`Flags`] that it makes false. Set by the checker.
    pub clears: Vec<usize>,
}

/// The hidden `bool` locals of a function or a loop.
#[derive(Clone, Copy, Default)]
pub struct Flags {
    /// Whether the rest of the function, or of the loop's step, is to run.
    pub running: usize,
    /// Whether the loop is to take further steps.
    pub goes_on: usize,
}

pub struct Let {
    pub mutable: bool,
    pub pattern: Pattern,
    pub ty: Option<TypeExpr>,
    pub value: Expr,
}

/// One name, or several in parentheses. `_` is a name that nothing can refer to.
pub struct Pattern {
    pub loc: Loc,
    pub names: Vec<Ident>,
    /// The local of the first name; the others follow. Set by the checker.
    pub first_local: usize,
}

pub struct Assign {
    pub target: Expr,
    /// The `+` of `+=`.
    pub operator: Option<Operator>,
    pub value: Expr,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LoopKind {
    Tiles,
    Range,
    Unroll,
    /// The longest `range`, whose body is an `if` that breaks when the condition fails.
    While,
}

pub struct For {
    /// The location of `tiles(..)`.
    pub loc: Loc,
    pub kind: LoopKind,
    pub pattern: Pattern,
    pub axes: Vec<Axis>,
    pub body: Block,
    /// The outer variables that the body assigns, and its flags. Set by the checker.
    pub assigned: Vec<usize>,
    pub flags: Flags,
}

/// `from..to by step`.
pub struct Axis {
    pub from: Option<Expr>,
    pub to: Expr,
    pub step: Option<Expr>,
}

pub struct Expr {
    pub loc: Loc,
    pub kind: ExprKind,
}

pub enum ExprKind {
    Literal(Scalar),
    /// A hexadecimal number that has the sign bit set.
    Pattern(Scalar),
    Text(String),
    Name(Name),
    /// `(a, b)` or `[a, b]`.
    Tuple(Vec<Expr>),
    Negate(Box<Expr>),
    Not(Box<Expr>),
    /// Operators that apply from left to right.
    Chain(Box<Expr>, Vec<(Operator, Expr)>),
    Postfix(Box<Expr>, Vec<Suffix>),
    Call(Box<CallExpr>),
    If(Box<If>),
}

pub struct Name {
    pub ident: Ident,
    pub meaning: Meaning,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Meaning {
    /// Until the checker has run.
    Unknown,
    Local(usize),
    Constant(Scalar),
    Elem(Elem),
    TypeParam,
    DynamicDim,
    StaticDim,
    Const,
    Tuning,
    Function(usize),
    Prelude(usize),
    Builtin(Builtin),
    Kernel,
}

#[derive(Clone, Copy)]
pub struct Operator {
    pub symbol: &'static str,
    pub kind: OperatorKind,
    pub loc: Loc,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OperatorKind {
    Arithmetic(BinaryOp),
    /// `&&` and `||`.
    Logic(BinaryOp),
    Compare(CompareOp),
    /// `>` and `>=`, represented as `<` and `<=` with swapped operands.
    Reversed(CompareOp),
    Dot,
}

pub struct Suffix {
    /// The location of the suffix together with the expression that it applies to.
    pub loc: Loc,
    pub kind: SuffixKind,
}

pub enum SuffixKind {
    Index(Vec<Subscript>),
    Transpose,
    Start,
}

pub enum Subscript {
    Range(Box<Range>),
    /// `None`
    NewAxis(Loc),
    Expr(Expr),
}

/// `from:to`, where either may be left out.
pub struct Range {
    pub loc: Loc,
    pub from: Option<Expr>,
    pub to: Option<Expr>,
}

pub struct CallExpr {
    pub callee: Name,
    pub args: Vec<Expr>,
    /// How deeply it is nested in its function.
    pub depth: u32,
}

pub struct If {
    /// Conditions and their blocks.
    pub arms: Vec<(Expr, Block)>,
    pub otherwise: Option<Block>,
    /// The outer variables that it assigns. Set by the checker.
    pub assigned: Vec<usize>,
}

impl Stmt {
    pub fn loc(&self) -> Loc {
        match self {
            Stmt::Let(node) => node.pattern.loc,
            Stmt::Assign(node) => node.target.loc.to(node.value.loc),
            Stmt::For(node) => node.loc,
            Stmt::Exit(node) => node.loc,
            Stmt::Expr(expr) => expr.loc,
        }
    }
}

impl ExitKind {
    pub fn word(self) -> &'static str {
        match self {
            ExitKind::Break => "break",
            ExitKind::Continue => "continue",
            ExitKind::Return => "return",
        }
    }
}

impl Block {
    /// Turns the final expression into an ordinary statement.
    pub fn discard_tail(&mut self) {
        self.stmts.extend(self.tail.take().map(|tail| Stmt::Expr(*tail)));
    }

    pub fn has_tiles(&self) -> bool {
        self.stmts.iter().any(|stmt| matches!(stmt, Stmt::For(node) if node.kind == LoopKind::Tiles))
    }
}

impl Subscript {
    pub fn loc(&self) -> Loc {
        match self {
            Subscript::Range(range) => range.loc,
            Subscript::NewAxis(loc) | Subscript::Expr(Expr { loc, .. }) => *loc,
        }
    }
}

impl Expr {
    /// The `x` and the subscripts of `x[..]`.
    pub fn as_index(&self) -> Option<(&Expr, &[Subscript])> {
        let ExprKind::Postfix(base, suffixes) = &self.kind else { return None };
        let [Suffix { kind: SuffixKind::Index(subscripts), .. }] = &suffixes[..] else { return None };
        Some((base, subscripts))
    }
}
