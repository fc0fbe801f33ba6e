//! Text to tokens. A line end is a token only where it can end a statement: not inside `( )` or `[ ]`.

use crate::Diagnostic;
use crate::diagnostic::{Loc, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Name,
    Number,
    /// A string literal, including its quotes.
    Text,
    /// A keyword, an operator or punctuation.
    Fixed,
    LineEnd,
    FileEnd,
}

#[derive(Clone, Copy, Debug)]
pub struct Token<'s> {
    pub kind: Kind,
    pub text: &'s str,
    pub loc: Loc,
}

/// The longest token in bytes. It is limited because error messages quote whole tokens.
const MAX_TOKEN: usize = 256;

const KEYWORDS: [&str; 17] = [
    "None", "by", "const", "dyn", "else", "false", "fn", "for", "if", "in", "kernel", "let", "mut", "true", "tune",
    "type", "var",
];

/// Longest first.
const SYMBOLS: [&str; 44] = [
    "<<=", ">>=", "..", "==", "!=", "<=", ">=", "&&", "||", "<<", ">>", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=",
    "+", "-", "*", "/", "%", "@", "&", "|", "^", "!", "<", ">", "=", "(", ")", "[", "]", "{", "}", ",", ";", ":", "?",
    ".", "_",
];

/// The last token is `FileEnd`.
pub fn lex(source: &str) -> Result<Vec<Token<'_>>> {
    let mut tokens: Vec<Token> = Vec::new();
    let mut open = Vec::new();
    let (mut start, mut line) = (0, 1);
    while let Some(first) = source[start..].chars().next() {
        let rest = &source[start..];
        let loc = |len: usize| Loc { start: start as u32, end: (start + len) as u32, line };
        let (kind, len) = match first {
            '\n' => (matches!(open.last(), None | Some(&"{")).then_some(Kind::LineEnd), 1),
            _ if first.is_whitespace() => (None, first.len_utf8()),
            _ if rest.starts_with("//") => (None, rest.find('\n').unwrap_or(rest.len())),
            _ if rest.starts_with("/*") || first == '#' => {
                return Err(Diagnostic::at(loc(1), "a comment starts with `//`"));
            }
            '~' => {
                let help = "write `!x` for a `bool`, and `x ^ -1` for the bits of an integer";
                return Err(Diagnostic::at(loc(1), "there is no operator `~`").help(help));
            }
            '"' => match rest[1..].find(['"', '\n']).filter(|&end| rest[1 + end..].starts_with('"')) {
                Some(end) => (Some(Kind::Text), end + 2),
                None => return Err(Diagnostic::at(loc(1), "this string has no closing `\"` on its line")),
            },
            '0'..='9' => (Some(Kind::Number), number_len(rest)),
            _ if word_len(rest) > usize::from(first == '_') => {
                let word = &rest[..word_len(rest)];
                (Some(if KEYWORDS.contains(&word) { Kind::Fixed } else { Kind::Name }), word.len())
            }
            _ => match SYMBOLS.into_iter().find(|symbol| symbol.starts_with(first) && rest.starts_with(symbol)) {
                Some(symbol) => (Some(Kind::Fixed), symbol.len()),
                None => {
                    let message = format!("unexpected character `{}`", first.escape_debug());
                    return Err(Diagnostic::at(loc(first.len_utf8()), message));
                }
            },
        };
        if len > MAX_TOKEN && kind.is_some() {
            let what = match kind {
                Some(Kind::Name) => "name",
                Some(Kind::Number) => "number",
                _ => "string",
            };
            return Err(Diagnostic::at(loc(1), format!("a {what} has at most {MAX_TOKEN} bytes")));
        }
        let text = &rest[..len];
        match text {
            "(" | "[" | "{" => open.push(text),
            ")" | "]" | "}" => drop(open.pop()),
            _ => {}
        }
        let repeated = kind == Some(Kind::LineEnd) && tokens.last().is_none_or(|last| last.kind == Kind::LineEnd);
        tokens.extend(kind.filter(|_| !repeated).map(|kind| Token { kind, text, loc: loc(len) }));
        line += u32::from(first == '\n');
        start += len;
    }
    // Locate the end of the file just after the last token, where a caret helps more than on an empty line.
    let last = tokens.iter().rfind(|token| token.kind != Kind::LineEnd);
    let loc = last.map_or(Loc { line: 1, ..Loc::default() }, |token| Loc { start: token.loc.end, ..token.loc });
    tokens.push(Token { kind: Kind::FileEnd, text: "", loc });
    Ok(tokens)
}

fn word_len(text: &str) -> usize {
    text.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'_').count()
}

/// The length of a number. It includes trailing letters, so that `1f` is one bad number, but not the dots of `0..n`.
fn number_len(text: &str) -> usize {
    let mut len = word_len(text);
    if text.starts_with("0x") {
        return len;
    }
    if text[len..].starts_with('.') && !text[len..].starts_with("..") {
        len += 1 + word_len(&text[len + 1..]);
    }
    if text[..len].ends_with(['e', 'E']) && text[len..].starts_with(['+', '-']) {
        len += 1 + word_len(&text[len + 1..]);
    }
    len
}
