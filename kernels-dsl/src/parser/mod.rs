//! Tokens to a syntax tree, by recursive descent. It stops at the first error. This file holds the cursor.

mod expr;
mod floor_division;
mod item;
mod stmt;

use crate::ast::{File, Ident, Meaning, Name};
use crate::diagnostic::{Loc, Result};
use crate::lexer::{Kind, Token, lex};
use crate::{Diagnostic, MAX_NESTING};

/// The most parameters, arguments, candidates or parts of a tuple.
pub const MAX_LIST: usize = 256;

pub fn parse(source: &str) -> Result<File> {
    let parser = Parser::new(source)?;
    floor_division::refuse(source, &parser.tokens)?;
    parser.file()
}

struct Parser<'s> {
    source: &'s str,
    tokens: Vec<Token<'s>>,
    next: usize,
    depth: u32,
    /// The greatest nesting depth in the current function.
    deepest: u32,
    /// Whether that function has had a `return` with a value.
    returns_values: bool,
}

impl<'s> Parser<'s> {
    fn new(source: &'s str) -> Result<Parser<'s>> {
        Ok(Parser { source, tokens: lex(source)?, next: 0, depth: 0, deepest: 0, returns_values: false })
    }

    fn peek(&self) -> Token<'s> {
        self.tokens[self.next]
    }

    fn advance(&mut self) -> Token<'s> {
        let token = self.peek();
        self.next += usize::from(token.kind != Kind::FileEnd);
        token
    }

    /// From `start` to the end of the last token taken.
    fn since(&self, start: Loc) -> Loc {
        start.to(self.tokens[self.next - 1].loc)
    }

    fn at(&self, text: &str) -> bool {
        self.peek().text == text
    }

    fn eat(&mut self, text: &str) -> bool {
        let found = self.at(text);
        self.next += usize::from(found);
        found
    }

    fn expect(&mut self, text: &str) -> Result<Loc> {
        if self.at(text) { Ok(self.advance().loc) } else { Err(self.expected(&format!("`{text}`"))) }
    }

    fn expected(&self, what: &str) -> Diagnostic {
        let token = self.peek();
        let found = match token.kind {
            Kind::LineEnd => "the end of the line".to_owned(),
            Kind::FileEnd => "the end of the file".to_owned(),
            Kind::Fixed if token.text.starts_with(char::is_alphabetic) => format!("the keyword `{}`", token.text),
            _ => format!("`{}`", token.text),
        };
        Diagnostic::at(token.loc, format!("expected {what}, found {found}")).label(format!("expected {what}"))
    }

    fn ident(&mut self, what: &str) -> Result<Ident> {
        if self.peek().kind != Kind::Name {
            return Err(self.expected(what));
        }
        let token = self.advance();
        Ok(Ident { text: token.text.to_owned(), loc: token.loc })
    }

    fn name(&mut self, what: &str) -> Result<Name> {
        Ok(Name { ident: self.ident(what)?, meaning: Meaning::Unknown })
    }

    fn skip_separators(&mut self) {
        while self.eat("\n") || self.eat(";") {}
    }

    /// Enters one more level of nesting, and checks the limit. Every recursion in the grammar goes through here.
    fn descend(&mut self) -> Result<()> {
        self.depth += 1;
        self.deepest = self.deepest.max(self.depth);
        if self.depth > MAX_NESTING {
            return Err(Diagnostic::at(self.peek().loc, format!("more than {MAX_NESTING} levels of nesting")));
        }
        Ok(())
    }

    /// Items between brackets, with commas between them and perhaps after the last.
    fn list<T>(&mut self, open: &str, close: &str, item: fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.descend()?;
        let start = self.expect(open)?;
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if items.len() > MAX_LIST || !(self.eat(",") || self.at(close)) {
                return Err(self.unclosed(start, close, items.len()));
            }
        }
        self.depth -= 1;
        Ok(items)
    }

    fn unclosed(&self, start: Loc, close: &str, items: usize) -> Diagnostic {
        if items > MAX_LIST {
            return Diagnostic::at(start, format!("this list has more than {MAX_LIST} items"));
        }
        let error = self.expected(&format!("`,` or `{close}`"));
        match (self.peek().text, close) {
            (":" | "..", "]") => {
                error.help("a run of positions is written `0:64` or `span(start, LENGTH)`, and has no step")
            }
            _ => error.also(start, "opened here"),
        }
    }
}
