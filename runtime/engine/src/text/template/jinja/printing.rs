//! Values as Python's `str` and `json.dumps` write them.

use super::{bind, invalid, margin_of, rendering};
use crate::text::template::marks::Marks;
use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Error, State, Value};
use regex::{Captures, Regex};
use std::borrow::Cow;
use std::sync::LazyLock;

/// How deeply the lists and maps that a template prints may nest. A request's JSON stops at 128.
const MOST_DEPTH: usize = 200;

pub fn text<'a>(state: &State, value: &'a Value) -> Result<Cow<'a, str>, Error> {
    Ok(match value.as_str() {
        Some(text) => text.into(),
        None if value.is_undefined() => "".into(),
        None => repr(&rendering(state).marks, value, 0)?.into(),
    })
}

fn deeper(depth: usize) -> Result<usize, Error> {
    (depth < MOST_DEPTH).then_some(depth + 1).ok_or_else(|| invalid(format!("a value nests over {MOST_DEPTH} deep")))
}

fn repr(marks: &Marks, value: &Value, depth: usize) -> Result<String, Error> {
    let inner = |value: &Value| repr(marks, value, deeper(depth)?);
    Ok(match value.kind() {
        ValueKind::String => quoted(marks, value.as_str().unwrap_or_default()),
        ValueKind::Number if !value.is_integer() => float(f64::try_from(value.clone())?),
        ValueKind::Seq | ValueKind::Iterable => {
            let items: Vec<_> = value.try_iter()?.map(|item| inner(&item)).collect::<Result<_, _>>()?;
            match (value.is_tuple(), items.as_slice()) {
                (true, [only]) => format!("({only},)"),
                (true, _) => format!("({})", items.join(", ")),
                (false, _) => format!("[{}]", items.join(", ")),
            }
        }
        ValueKind::Map => {
            let field = |key| Ok(format!("{}: {}", inner(&key)?, inner(&value.get_item(&key)?)?));
            format!("{{{}}}", value.try_iter()?.map(field).collect::<Result<Vec<_>, Error>>()?.join(", "))
        }
        _ => value.to_string(),
    })
}

fn quoted(marks: &Marks, text: &str) -> String {
    static ESCAPED: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[\p{C}\p{Z}'\\&&[^ ]]").expect("it is valid"));
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escaped = ESCAPED.replace_all(text, |found: &Captures| match found[0].chars().next().unwrap_or_default() {
        letter if marks.meaning(letter).is_some() || (letter == '\'' && quote == '"') => letter.to_string(),
        letter @ ('\'' | '\\' | '\n' | '\r' | '\t') => letter.escape_default().to_string(),
        letter @ ..='\u{ff}' => format!("\\x{:02x}", u32::from(letter)),
        letter @ ..='\u{ffff}' => format!("\\u{:04x}", u32::from(letter)),
        letter => format!("\\U{:08x}", u32::from(letter)),
    });
    format!("{quote}{escaped}{quote}")
}

/// Formats a float as Python does. Rust's `{:?}` switches to an exponent at the same magnitudes, but omits its plus
/// sign and leading zero.
fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}

struct Json<'a> {
    marks: &'a Marks,
    is_ascii: bool,
    sorts_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
}

/// transformers has `json.dumps` in place of Jinja2's filter, so no HTML is escaped and keys keep their order.
pub fn to_json(state: &State, value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [ascii, indent, separators, sorts] =
        bind(&arguments.into_values(), ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = margin_of(state, &indent)?;
    let [comma, colon] = match separators {
        Some(pair) => [pair.get_item_by_index(0)?, pair.get_item_by_index(1)?].map(|it| it.to_string()),
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned),
    };
    let [is_ascii, sorts_keys] = [ascii, sorts].map(|flag| flag.is_some_and(|flag| flag.is_true()));
    Json { marks: &rendering(state).marks, is_ascii, sorts_keys, indent, comma, colon }.dump(value, 0)
}

impl Json<'_> {
    fn dump(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let inner = |value: &Value| self.dump(value, deeper(depth)?);
        let (open, items, close): (_, Result<Vec<_>, Error>, _) = match value.kind() {
            ValueKind::None => return Ok("null".into()),
            ValueKind::Bool => return Ok(value.is_true().to_string()),
            ValueKind::Number => return repr(self.marks, value, depth),
            ValueKind::String => return Ok(self.string(value.as_str().unwrap_or_default())),
            ValueKind::Seq | ValueKind::Iterable => ('[', value.try_iter()?.map(|item| inner(&item)).collect(), ']'),
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sorts_keys {
                    keys.sort_by_cached_key(|key| key.as_str().map_or(key.clone(), |it| self.marks.restore(it).into()));
                }
                let field = |key: &Value| {
                    let name = if key.as_str().is_some() { inner(key)? } else { self.string(&inner(key)?) };
                    Ok(format!("{name}{}{}", self.colon, inner(&value.get_item(key)?)?))
                };
                ('{', keys.iter().map(field).collect(), '}')
            }
            kind => return Err(invalid(format!("cannot write {kind} as JSON"))),
        };
        let items = items?;
        let indent = self.indent.as_ref().filter(|_| !items.is_empty());
        let [own, next] =
            [depth, depth + 1].map(|depth| indent.map_or(String::new(), |it| format!("\n{}", it.repeat(depth))));
        Ok(format!("{open}{next}{}{own}{close}", items.join(&format!("{}{next}", self.comma))))
    }

    fn string(&self, text: &str) -> String {
        let json = serde_json::Value::from(text).to_string();
        if !self.is_ascii {
            return json;
        }
        let mut ascii = String::new();
        for letter in json.chars() {
            match self.marks.meaning(letter).unwrap_or(letter) {
                ..='~' => ascii.push(letter),
                meant => ascii.extend(meant.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}"))),
            }
        }
        ascii
    }
}
