//! Jinja2's filters and tests, where minijinja lacks them or gives another result.

use super::{bind, integer_of, invalid, margin_of, methods, printing, rendering, string_of};
use minijinja::filters as builtin;
use minijinja::value::{Enumerator, Object, ObjectRepr, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value};
use std::sync::Arc;

/// The Jinja2 filters and tests that we do not implement. Most of them are meant for web pages.
pub const LACKING: [&str; 8] =
    ["callable", "filesizeformat", "random", "striptags", "urlencode", "urlize", "wordwrap", "xmlattr"];

pub fn add_to(environment: &mut Environment) {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    // To Jinja2, a sequence is whatever has a length and can be indexed.
    let is_sequence = |value: &Value| matches!(value.kind(), Undefined | String | Seq | Iterable | Map);
    environment.add_test("sequence", is_sequence);
    environment.add_test("iterable", is_sequence);

    environment.add_filter("tojson", printing::to_json);
    environment.add_filter("string", |state: &State, value: &Value| {
        Ok::<_, Error>(if value.is_safe() { value.clone() } else { Value::from(&*printing::text(state, value)?) })
    });
    environment.add_filter("e", escape);
    environment.add_filter("escape", escape);
    environment.add_filter("forceescape", |state: &State, value: &Value| {
        escape(state, &Value::from(&*printing::text(state, value)?))
    });
    environment.add_filter("trim", |state: &State, value: &Value, arguments: Rest<ValueOrKwargs>| {
        let [letters] = bind(&arguments.into_values(), ["chars"])?;
        let text = methods::strip(&printing::text(state, value)?, string_of(&letters)?, [true; 2]).to_owned();
        Ok::<_, Error>(if value.is_safe() { Value::from_safe_string(text) } else { text.into() })
    });
    environment.add_filter("center", |state: &mut State, value: &Value, arguments: Rest<ValueOrKwargs>| {
        let [width] = bind(&arguments.into_values(), ["width"])?;
        let text = Value::from(&*printing::text(state, value)?);
        methods::call(state, &text, "center", &[width.unwrap_or(80.into())])
    });
    environment.add_filter("wordcount", |text: &str| {
        text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').filter(|word| !word.is_empty()).count()
    });
    environment.add_filter("truncate", truncate);
    environment.add_filter("indent", indent);

    for (name, filter, zero) in [
        ("int", Value::from_function(builtin::int), Value::from(0)),
        ("float", Value::from_function(builtin::float), Value::from(0.0)),
    ] {
        environment.add_filter(name, move |state: &mut State, value: &Value, arguments: Rest<ValueOrKwargs>| {
            let [default] = bind(&arguments.into_values(), ["default"])?;
            Ok::<_, Error>(filter.call(state, std::slice::from_ref(value)).unwrap_or(default.unwrap_or(zero.clone())))
        });
    }
    for (name, filter) in [
        ("map", Value::from_function(builtin::map)),
        ("reject", Value::from_function(builtin::reject)),
        ("rejectattr", Value::from_function(builtin::rejectattr)),
        ("select", Value::from_function(builtin::select)),
        ("selectattr", Value::from_function(builtin::selectattr)),
        ("unique", Value::from_function(builtin::unique)),
    ] {
        environment.add_filter(name, move |state: &mut State, arguments: Rest<ValueOrKwargs>| {
            let items = filter.call(state, &arguments.into_values())?.try_iter()?.collect();
            Ok::<_, Error>(Value::from_object(Generator(items)))
        });
    }
}

/// What Jinja2's lazy filters give. It is true even if it has no items.
#[derive(Debug)]
struct Generator(Vec<Value>);

impl Object for Generator {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Iterable
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.0.clone())
    }

    fn is_true(self: &Arc<Self>) -> bool {
        true
    }
}

fn indent(state: &State, text: &str, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [width, first, blank] = bind(&arguments.into_values(), ["width", "first", "blank"])?;
    let [first, blank] = [first, blank].map(|flag| flag.is_some_and(|flag| flag.is_true()));
    let (margin, text) = (margin_of(state, &width)?.unwrap_or(" ".repeat(4)), format!("{text}\n"));
    let lines = methods::lines(&text, false);
    state.consume_fuel((lines.len() * margin.len() / 64) as u64)?;
    let each = lines.iter().enumerate().map(|(index, line)| {
        let is_indented = if index == 0 { first } else { blank || !line.is_empty() };
        [if is_indented { &margin } else { "" }, line].concat()
    });
    Ok(each.collect::<Vec<_>>().join("\n"))
}

pub fn escape(state: &State, value: &Value) -> Result<Value, Error> {
    if value.is_safe() {
        return Ok(value.clone());
    }
    let (marks, mut escaped) = (&rendering(state).marks, String::new());
    for letter in printing::text(state, value)?.chars() {
        match marks.meaning(letter).unwrap_or(letter) {
            '&' => escaped += "&amp;",
            '<' => escaped += "&lt;",
            '>' => escaped += "&gt;",
            '"' => escaped += "&#34;",
            '\'' => escaped += "&#39;",
            _ => escaped.push(letter),
        }
    }
    Ok(Value::from_safe_string(escaped))
}

fn truncate(text: &str, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [length, cuts_words, end, leeway] = bind(&arguments.into_values(), ["length", "killwords", "end", "leeway"])?;
    let (length, end) = (integer_of(&length)?.unwrap_or(255), string_of(&end)?.unwrap_or("..."));
    let room = usize::try_from(length.saturating_sub(end.chars().count() as i64))
        .map_err(|_| invalid(format!("truncate's length of {length} has no room for `{end}`")))?;
    if text.chars().count() as i64 <= length.saturating_add(integer_of(&leeway)?.unwrap_or(5)) {
        return Ok(text.into());
    }
    let kept: String = text.chars().take(room).collect();
    let words = kept.rsplit_once(' ').filter(|_| !cuts_words.is_some_and(|flag| flag.is_true()));
    Ok(format!("{}{end}", words.map_or(kept.as_str(), |(whole, _)| whole)))
}
