//! Catches Python's `//`, which here starts a comment, so that `let half = D // 2` would silently mean `D`.
//!
//! A comment is treated as a divisor if it follows a value on its line, and parses as an expression of numbers and of
//! names that the file's code could use. Prose does not parse as one.

use super::Parser;
use crate::ast::ExprKind;
use crate::builtin::BUILTINS;
use crate::diagnostic::{Loc, Result};
use crate::lexer::{Kind, Token};
use crate::library::PRELUDE;
use crate::{Diagnostic, TILE_SIZES};
use std::collections::BTreeSet;
use tilewright_ir::Elem;

struct Names<'s> {
    values: BTreeSet<&'s str>,
    functions: BTreeSet<&'s str>,
}

impl<'s> Names<'s> {
    /// The names that a file's code uses, and the built-in ones.
    fn of(tokens: &[Token<'s>]) -> Names<'s> {
        let prelude = |keyword: &'static str| {
            PRELUDE.lines().filter_map(move |line| line.strip_prefix(keyword)?.split([' ', '(']).next())
        };
        let used = |is_call: bool| {
            let named = tokens.windows(2).filter(|pair| pair[0].kind == Kind::Name);
            named.filter(move |pair| (pair[1].text == "(") == is_call).map(|pair| pair[0].text)
        };
        let values = used(false).filter(|name| Elem::from_name(name).is_none());
        let built_in = BUILTINS.map(|(name, ..)| name).into_iter().chain(Elem::ALL.map(Elem::name));
        Names {
            values: values.chain(prelude("const ")).chain(TILE_SIZES).collect(),
            functions: used(true).chain(prelude("fn ")).chain(built_in).collect(),
        }
    }
}

pub fn refuse(source: &str, tokens: &[Token]) -> Result<()> {
    let names = Names::of(tokens);
    let (mut open, mut first_word) = (Vec::new(), None);
    for token in tokens {
        match token.text {
            "(" | "[" | "{" => open.push(token.text),
            ")" | "]" | "}" => drop(open.pop()),
            _ => {}
        }
        first_word = first_word.or(Some(token.text)).filter(|_| token.kind != Kind::LineEnd);
        let ends_value = matches!(token.kind, Kind::Name | Kind::Number) || matches!(token.text, ")" | "]");
        if !ends_value || matches!(first_word, Some("dyn" | "type" | "use" | "tune")) {
            continue;
        }
        let rest = source[token.loc.end as usize..].trim_start_matches([' ', '\t']);
        let Some(comment) = rest.strip_prefix("//").and_then(|text| text.split(['\n', '#']).next()) else { continue };
        if is_divisor(comment, &names, matches!(open.last(), Some(&"(" | &"["))) {
            let start = (source.len() - rest.len()) as u32;
            let loc = Loc { start, end: start + 2, line: token.loc.line };
            return Err(Diagnostic::at(loc, "`//` starts a comment, but this one reads as a division").help(
                "to divide integers and round down, write `a / b`; for floats, `floor(a / b)`. If it is a comment, \
                 put it on a line of its own",
            ));
        }
    }
    Ok(())
}

fn is_divisor(comment: &str, names: &Names, in_brackets: bool) -> bool {
    // `x //= 2` is caught too.
    let Ok(mut parser) = Parser::new(comment.strip_prefix('=').unwrap_or(comment)) else { return false };
    let Ok(expr) = parser.expr() else { return false };
    let is_known = |pair: &[Token]| {
        let known = if pair[1].text == "(" { &names.functions } else { &names.values };
        pair[0].kind != Kind::Name || known.contains(pair[0].text)
    };
    let ends_there = match parser.peek().text {
        "" | ")" | "]" | "{" | "}" | ";" => true,
        "," | ".." | "by" => in_brackets,
        "if" => comment.contains(" else "),
        _ => false,
    };
    let is_number = !matches!(expr.kind, ExprKind::Tuple(_) | ExprKind::Text(_));
    is_number && ends_there && parser.tokens[..=parser.next].windows(2).all(is_known)
}
