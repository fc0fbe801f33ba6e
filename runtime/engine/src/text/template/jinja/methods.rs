//! The methods of Python's strings, lists and dictionaries, where minijinja's own set lacks them or differs.

use super::{bind, integer_of, invalid, string_of, width_of};
use minijinja::value::{Tuple, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat::unknown_method_callback;

pub const LACKING: [&str; 12] = [
    "casefold",
    "encode",
    "expandtabs",
    "format_map",
    "fromkeys",
    "isdecimal",
    "isidentifier",
    "isprintable",
    "istitle",
    "maketrans",
    "swapcase",
    "translate",
];

pub fn call(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    if let Some(text) = value.as_str()
        && let Some(result) = of_string(state, text, method, arguments)?
    {
        return Ok(result);
    }
    match (value.kind(), method, arguments) {
        (ValueKind::Seq | ValueKind::Iterable | ValueKind::Map, "copy", []) => Ok(value.clone()),
        (ValueKind::Seq | ValueKind::Iterable, "index", [wanted]) => {
            let index = value.try_iter()?.position(|item| item == *wanted);
            index.map(Value::from).ok_or_else(|| invalid("the value is not in the list"))
        }
        _ => unknown_method_callback(state, value, method, arguments),
    }
}

fn of_string(state: &mut State, text: &str, method: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    Ok(Some(match method {
        "strip" | "lstrip" | "rstrip" => {
            let [letters] = bind(arguments, ["chars"])?;
            strip(text, string_of(&letters)?, [method != "rstrip", method != "lstrip"]).into()
        }
        "split" | "rsplit" => {
            let [separator, most] = bind(arguments, ["sep", "maxsplit"])?;
            let most = integer_of(&most)?.and_then(|most| usize::try_from(most).ok());
            let pieces = most.map_or(usize::MAX, |most| most + 1);
            split(text, string_of(&separator)?, pieces, method == "rsplit")?.into_iter().map(Value::from).collect()
        }
        "splitlines" => {
            let [keeps_ends] = bind(arguments, ["keepends"])?;
            lines(text, keeps_ends.is_some_and(|flag| flag.is_true())).into_iter().map(Value::from).collect()
        }
        "partition" | "rpartition" => {
            let separator = required(&arguments.first().cloned())?.to_owned();
            let (found, absent) = match method {
                "partition" => (text.split_once(&separator), [text, "", ""]),
                _ => (text.rsplit_once(&separator), ["", "", text]),
            };
            Tuple::from(found.map_or(absent, |(before, after)| [before, &separator, after]).map(Value::from)).into()
        }
        "removeprefix" => text.strip_prefix(required(&arguments.first().cloned())?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(required(&arguments.first().cloned())?).unwrap_or(text).into(),
        "find" | "rfind" | "index" | "rindex" => {
            let [wanted, start, end] = bind(arguments, ["sub", "start", "end"])?;
            let (wanted, (skipped, part)) = (required(&wanted)?, window(text, &start, &end)?);
            match if method.starts_with('r') { part.rfind(wanted) } else { part.find(wanted) } {
                Some(at) => (skipped + part[..at].chars().count()).into(),
                None if method.ends_with("find") => (-1).into(),
                None => return Err(invalid("the substring is not in the string")),
            }
        }
        "startswith" | "endswith" | "count" if arguments.len() > 1 => {
            let [_, start, end] = bind(arguments, ["sub", "start", "end"])?;
            unknown_method_callback(state, &window(text, &start, &end)?.1.into(), method, &arguments[..1])?
        }
        "ljust" | "rjust" | "center" | "zfill" => {
            let [width, fill] = bind(arguments, ["width", "fillchar"])?;
            let width = width_of(state, &width)?.ok_or(ErrorKind::MissingArgument)?;
            let room = width.saturating_sub(text.chars().count());
            let fill = string_of(&fill)?.unwrap_or(if method == "zfill" { "0" } else { " " });
            let before = match method {
                "ljust" => 0,
                "center" => room / 2 + (room & width & 1),
                _ => room,
            };
            let (sign, rest) = text.split_at(usize::from(method == "zfill" && text.starts_with(['+', '-'])));
            [sign, &fill.repeat(before), rest, &fill.repeat(room - before)].concat().into()
        }
        // Unlike in the filter of this name, a word starts after anything that is not a letter.
        "title" => {
            let (mut title, mut is_in_word) = (String::new(), false);
            for letter in text.chars() {
                if is_in_word {
                    title.extend(letter.to_lowercase());
                } else {
                    title.extend(letter.to_uppercase());
                }
                is_in_word = letter.is_lowercase() || letter.is_uppercase();
            }
            title.into()
        }
        _ => return Ok(None),
    }))
}

/// Python counts the four separators below the space as white space, and Rust does not.
fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter)
}

pub fn strip<'a>(text: &'a str, letters: Option<&str>, [start, end]: [bool; 2]) -> &'a str {
    let goes = |letter| letters.map_or(is_space(letter), |letters| letters.contains(letter));
    let text = if start { text.trim_start_matches(goes) } else { text };
    if end { text.trim_end_matches(goes) } else { text }
}

fn split<'a>(text: &'a str, separator: Option<&str>, most: usize, from_end: bool) -> Result<Vec<&'a str>, Error> {
    let mut pieces = match separator {
        Some("") => return Err(invalid("cannot split at an empty separator")),
        Some(separator) if from_end => text.rsplitn(most, separator).collect(),
        Some(separator) => text.splitn(most, separator).collect(),
        None => {
            let sides = [!from_end, from_end];
            let (mut pieces, mut rest) = (Vec::new(), strip(text, None, sides));
            while !rest.is_empty() {
                let cut =
                    if from_end { rest.rsplit_once(is_space).map(|(a, b)| (b, a)) } else { rest.split_once(is_space) };
                let (piece, more) = cut.filter(|_| pieces.len() + 1 < most).unwrap_or((rest, ""));
                pieces.push(piece);
                rest = strip(more, None, sides);
            }
            pieces
        }
    };
    if from_end {
        pieces.reverse();
    }
    Ok(pieces)
}

pub fn lines(mut text: &str, keeps_ends: bool) -> Vec<&str> {
    let is_end = |letter| matches!(letter, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut lines = Vec::new();
    while !text.is_empty() {
        let (at, end) = text.match_indices(is_end).next().unwrap_or((text.len(), ""));
        let next = at + end.len() + usize::from(text[at..].starts_with("\r\n"));
        lines.push(&text[..if keeps_ends { next } else { at }]);
        text = &text[next..];
    }
    lines
}

/// `text[start:end]`, and how many characters come before it.
fn window<'a>(text: &'a str, start: &Option<Value>, end: &Option<Value>) -> Result<(usize, &'a str), Error> {
    let length = text.chars().count() as i64;
    let place = |index: i64| (if index < 0 { index + length } else { index }).clamp(0, length) as usize;
    let (start, end) = (place(integer_of(start)?.unwrap_or(0)), place(integer_of(end)?.unwrap_or(length)));
    let offset = |index| text.char_indices().nth(index).map_or(text.len(), |(offset, _)| offset);
    Ok((start, &text[offset(start)..offset(end.max(start))]))
}

fn required(argument: &Option<Value>) -> Result<&str, Error> {
    string_of(argument)?.ok_or_else(|| ErrorKind::MissingArgument.into())
}
