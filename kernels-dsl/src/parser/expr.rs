//! Expressions, by precedence climbing.

use super::Parser;
use crate::Diagnostic;
use crate::ast::{CallExpr, Expr, ExprKind, If, Operator, OperatorKind, Range, Subscript, Suffix, SuffixKind};
use crate::diagnostic::{Loc, Result};
use crate::foreign::MODULES;
use crate::lexer::Kind;
use tilewright_ir::{BinaryOp, CompareOp, Elem, Scalar};

const COMPARISON: u8 = 3;

/// The binary operators and their precedence, which is Rust's.
const OPERATORS: [(&str, OperatorKind, u8); 19] = [
    ("||", OperatorKind::Logic(BinaryOp::Or), 1),
    ("&&", OperatorKind::Logic(BinaryOp::And), 2),
    ("==", OperatorKind::Compare(CompareOp::Eq), COMPARISON),
    ("!=", OperatorKind::Compare(CompareOp::Ne), COMPARISON),
    ("<", OperatorKind::Compare(CompareOp::Lt), COMPARISON),
    ("<=", OperatorKind::Compare(CompareOp::Le), COMPARISON),
    (">", OperatorKind::Reversed(CompareOp::Lt), COMPARISON),
    (">=", OperatorKind::Reversed(CompareOp::Le), COMPARISON),
    ("|", OperatorKind::Arithmetic(BinaryOp::Or), 4),
    ("^", OperatorKind::Arithmetic(BinaryOp::Xor), 5),
    ("&", OperatorKind::Arithmetic(BinaryOp::And), 6),
    ("<<", OperatorKind::Arithmetic(BinaryOp::Shl), 7),
    (">>", OperatorKind::Arithmetic(BinaryOp::Shr), 7),
    ("+", OperatorKind::Arithmetic(BinaryOp::Add), 8),
    ("-", OperatorKind::Arithmetic(BinaryOp::Sub), 8),
    ("*", OperatorKind::Arithmetic(BinaryOp::Mul), 9),
    ("/", OperatorKind::Arithmetic(BinaryOp::Div), 9),
    ("%", OperatorKind::Arithmetic(BinaryOp::Rem), 9),
    ("@", OperatorKind::Dot, 9),
];

/// The binary operator that is spelled `text`, and its precedence.
pub(super) fn operator(text: &str, loc: Loc) -> Option<(Operator, u8)> {
    let &(symbol, kind, precedence) = OPERATORS.iter().find(|(symbol, ..)| *symbol == text)?;
    Some((Operator { symbol, kind, loc }, precedence))
}

impl Parser<'_> {
    pub(super) fn expr(&mut self) -> Result<Expr> {
        let first = self.prefixed()?;
        self.chain(first, 0)
    }

    fn operator_above(&self, floor: u8) -> Option<(Operator, u8)> {
        operator(self.peek().text, self.peek().loc).filter(|&(_, precedence)| precedence > floor)
    }

    /// Continues `first` with the operators that bind tighter than `floor`.
    fn chain(&mut self, first: Expr, floor: u8) -> Result<Expr> {
        let mut links = Vec::new();
        let mut previous = 0;
        while let Some((operator, precedence)) = self.operator_above(floor) {
            if precedence == COMPARISON && previous == COMPARISON {
                return Err(Diagnostic::at(operator.loc, "comparisons cannot be chained").help("join them with `&&`"));
            }
            previous = precedence;
            self.advance();
            if operator.symbol == "*" && self.at("*") {
                let error = Diagnostic::at(operator.loc.to(self.peek().loc), "there is no operator `**`");
                return Err(error.help("write `pow(x, y)`, or `x * x` for a square"));
            }
            self.eat("\n");
            let mut right = self.prefixed()?;
            if self.operator_above(precedence).is_some() {
                right = self.tighter(right, precedence)?;
            }
            links.push((operator, right));
        }
        if links.is_empty() {
            return Ok(first);
        }
        Ok(Expr { loc: self.since(first.loc), kind: ExprKind::Chain(Box::new(first), links) })
    }

    fn tighter(&mut self, first: Expr, floor: u8) -> Result<Expr> {
        self.descend()?;
        let expr = self.chain(first, floor);
        self.depth -= 1;
        expr
    }

    fn prefixed(&mut self) -> Result<Expr> {
        let negative_number = self.at("-") && self.tokens[self.next + 1].kind == Kind::Number;
        if negative_number || !(self.at("-") || self.at("!")) {
            let base = self.primary()?;
            return if self.at("[") || self.at(".") { self.suffixes(base) } else { Ok(base) };
        }
        self.descend()?;
        let sign = self.advance();
        let operand = Box::new(self.prefixed()?);
        self.depth -= 1;
        let kind = if sign.text == "-" { ExprKind::Negate(operand) } else { ExprKind::Not(operand) };
        Ok(Expr { loc: self.since(sign.loc), kind })
    }

    fn suffixes(&mut self, base: Expr) -> Result<Expr> {
        let mut suffixes = Vec::new();
        while self.at("[") || self.at(".") {
            let kind = if self.eat(".") {
                self.field(&base)?
            } else {
                SuffixKind::Index(self.list("[", "]", Self::subscript)?)
            };
            suffixes.push(Suffix { loc: self.since(base.loc), kind });
        }
        Ok(Expr { loc: self.since(base.loc), kind: ExprKind::Postfix(Box::new(base), suffixes) })
    }

    fn field(&mut self, base: &Expr) -> Result<SuffixKind> {
        if self.eat("T") {
            Ok(SuffixKind::Transpose)
        } else if self.eat("start") {
            Ok(SuffixKind::Start)
        } else {
            let (name, error) = (self.peek().text, self.expected("`T` or `start`"));
            Err(match &base.kind {
                ExprKind::Name(module) if MODULES.contains(&&*module.ident.text) => {
                    error.help(format!("there are no modules: write `{name}` alone"))
                }
                _ => error.help("there are no methods: write `sum(x, 0)` or `f32(x)`"),
            }
            .translate(name))
        }
    }

    fn subscript(&mut self) -> Result<Subscript> {
        let start = self.peek().loc;
        let from = match self.peek().text {
            "None" => return Ok(Subscript::NewAxis(self.advance().loc)),
            ":" => None,
            _ => Some(self.expr()?),
        };
        match from {
            Some(index) if !self.at(":") => Ok(Subscript::Expr(index)),
            _ => {
                self.advance();
                let to = (!matches!(self.peek().text, "," | "]" | ":")).then(|| self.expr()).transpose()?;
                Ok(Subscript::Range(Box::new(Range { loc: self.since(start), from, to })))
            }
        }
    }

    fn primary(&mut self) -> Result<Expr> {
        let token = self.peek();
        let kind = match (token.kind, token.text) {
            (_, "if") => return self.if_expr(),
            (_, "(") => self.parenthesised(),
            (_, "[") => self.list("[", "]", Self::expr).map(ExprKind::Tuple),
            (Kind::Name, _) => self.name_or_call(),
            _ => self.literal(),
        };
        kind.map(|kind| Expr { loc: self.since(token.loc), kind })
    }

    fn parenthesised(&mut self) -> Result<ExprKind> {
        let mut items = self.list("(", ")", Self::expr)?;
        Ok(if items.len() == 1 { items.remove(0).kind } else { ExprKind::Tuple(items) })
    }

    fn name_or_call(&mut self) -> Result<ExprKind> {
        let callee = self.name("a name")?;
        if !self.at("(") {
            return Ok(ExprKind::Name(callee));
        }
        let args = self.list("(", ")", Self::argument)?;
        Ok(ExprKind::Call(Box::new(CallExpr { callee, args, depth: self.depth })))
    }

    fn argument(&mut self) -> Result<Expr> {
        if self.peek().kind == Kind::Name && self.tokens[self.next + 1].text == "=" {
            let error = Diagnostic::at(self.peek().loc, "an argument cannot be given by its name");
            return Err(error.help("give the arguments in order, as in `sum(x, 0)`"));
        }
        self.expr()
    }

    fn literal(&mut self) -> Result<ExprKind> {
        let start = self.peek().loc;
        let negative = self.eat("-");
        match (self.peek().kind, self.peek().text) {
            (Kind::Number, text) => {
                self.advance();
                let scalar = number(text, negative).map_err(|why| Diagnostic::at(self.since(start), why))?;
                let is_pattern = text.starts_with("0x") && !negative && scalar.elem == Elem::I32 && scalar.to_i32() < 0;
                Ok(if is_pattern { ExprKind::Pattern(scalar) } else { ExprKind::Literal(scalar) })
            }
            (Kind::Text, _) => Ok(ExprKind::Text(self.advance().text.trim_matches('"').to_owned())),
            (_, "true" | "false") => Ok(ExprKind::Literal((self.advance().text == "true").into())),
            _ => Err(self.expected("an expression")),
        }
    }

    pub(super) fn if_expr(&mut self) -> Result<Expr> {
        let start = self.advance().loc;
        let mut node = Box::new(If { arms: Vec::new(), otherwise: None, assigned: Vec::new() });
        loop {
            self.descend()?;
            let condition = self.expr()?;
            self.depth -= 1;
            node.arms.push((condition, self.block()?));
            if self.at("\n") && self.tokens[self.next + 1].text == "else" {
                self.advance();
            }
            if !self.eat("else") {
                break;
            }
            if !self.eat("if") {
                node.otherwise = Some(self.block()?);
                break;
            }
        }
        Ok(Expr { loc: self.since(start), kind: ExprKind::If(node) })
    }
}

fn number(text: &str, negative: bool) -> std::result::Result<Scalar, String> {
    let digits = text.replace('_', "");
    let signed = format!("{}{digits}", if negative { "-" } else { "" });
    if let Some(hex) = digits.strip_prefix("0x") {
        let bits = u64::from_str_radix(hex, 16)
            .map_err(|_| format!("`{text}` is not a hexadecimal number of up to 64 bits"))?;
        let number = Scalar::from(if negative { bits.wrapping_neg() } else { bits }.cast_signed());
        return Ok(if bits >> 32 == 0 { number.cast(Elem::I32) } else { number });
    }
    if digits.bytes().all(|byte| byte.is_ascii_digit()) {
        let number = Scalar::parse(Elem::I32, &signed).or_else(|| Scalar::parse(Elem::I64, &signed));
        return number.ok_or_else(|| "this integer does not fit in `i64`".to_owned());
    }
    match signed.parse::<f32>() {
        Ok(value) if value.is_finite() => Ok(value.into()),
        Ok(_) => Err("this number does not fit in `f32`; infinity is `INF`".to_owned()),
        Err(_) => Err(format!("`{text}` is not a number")),
    }
}
