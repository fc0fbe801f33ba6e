//! Holds an answer to a form: JSON, a schema, a pattern, a choice or a tool call. It writes the grammar for that, in
//! llguidance's dialect of Lark, and leaves room in it for the model's reasoning.

use crate::answer::Opening;
use crate::error::ApiError;
use crate::messages::Expected;
use crate::params::{Body, Params, expected};
use crate::server::App;
use serde_json::{Map, Value, json};
use tilewright_engine::{Error, Grammars, Schema};

/// vLLM's older fields and SGLang's, each with its key in `structured_outputs`.
const SHORTHANDS: [(&str, &str); 5] = [
    ("guided_json", "json"),
    ("guided_regex", "regex"),
    ("guided_choice", "choice"),
    ("json_schema", "json"),
    ("regex", "regex"),
];

/// The field that asks for a form, and the body of the rule for it.
type Form = (&'static str, String);

fn read(body: &mut Body) -> Result<Option<Form>, ApiError> {
    let mut asked = Vec::new();
    let what = "of the `type` `text`, `json_object`, or `json_schema` with a `json_schema` that has a `schema`";
    if let Some(format) = body.take::<Value>("response_format", what)? {
        match (format["type"].as_str(), &format["json_schema"]["schema"]) {
            (Some("text"), Value::Null) => {}
            (Some("json_object"), Value::Null) if format["schema"].is_null() => {
                asked.push(("response_format", "json_object".into(), true.into()));
            }
            (Some("json_schema"), schema @ Value::Object(_)) => {
                asked.push(("response_format", "json".into(), schema.clone()));
            }
            _ => return Err(expected("response_format", what)),
        }
    }
    let options: Map<_, _> = body.take("structured_outputs", "an object")?.unwrap_or_default();
    let options = options.into_iter().filter(|(_, value)| !value.is_null() && *value != false);
    asked.extend(options.map(|(key, value)| ("structured_outputs", key, value)));
    for (field, key) in SHORTHANDS {
        asked.extend(body.take::<Value>(field, "a value")?.map(|value| (field, key.into(), value)));
    }
    let each = |(field, key, value): (_, String, _)| Ok((field, rule(&key, value).map_err(|why| refusal(field, why))?));
    let mut forms = asked.into_iter().map(each).collect::<Result<Vec<Form>, ApiError>>()?;
    if let [(first, _), (second, _), ..] = forms[..] {
        return Err(refusal(second, format!("`{first}` already asks for a form, and an answer can have only one")));
    }
    Ok(forms.pop())
}

fn refusal(field: &str, why: impl std::fmt::Display) -> ApiError {
    ApiError::bad(field, format!("`{field}`: {why}"))
}

fn rule(key: &str, value: Value) -> Result<String, Error> {
    let is_word = |choice: &Value| choice.as_str().is_some_and(|text| !text.is_empty());
    match (key, &value) {
        ("json_object", Value::Bool(true)) => Schema::rule(&json!({ "type": "object" })),
        ("json", Value::String(text)) => Schema::rule(
            &serde_json::from_str(text).map_err(|error| Error::Input(format!("the schema is not JSON: {error}")))?,
        ),
        ("json", schema) => Schema::rule(schema),
        ("regex", Value::String(regex)) if !regex.is_empty() => Ok(Grammars::pattern(regex)),
        ("choice", Value::Array(all)) if !all.is_empty() && all.iter().all(is_word) => {
            Ok(format!("CHOICE\nCHOICE: {}", Vec::from_iter(all.iter().map(Value::to_string)).join(" | ")))
        }
        ("regex", _) => Err(Error::Input("a pattern should be a string that is not empty".into())),
        ("choice", _) => Err(Error::Input("the choices should be a list of strings, none of them empty".into())),
        _ => Err(Error::Input(format!("`{key:.100}` is not supported"))),
    }
}

/// Reads the form that a request asks for, if any, and gives the request its grammar.
pub fn impose(app: &App, body: &mut Body, params: &mut Params) -> Result<(), ApiError> {
    let (form, Params { request, expected, .. }) = (read(body)?, params);
    // A required call leaves no content to have a form.
    let (field, content) = match form {
        _ if expected.tools.is_required => ("tool_choice", None),
        Some((field, rule)) => (field, Some(rule)),
        None => return Ok(()),
    };
    let conflicts = [
        ("ignore_eos", request.ignore_eos),
        ("min_tokens", request.min_tokens > 0),
        ("continue_final_message", expected.continues),
    ];
    if let Some((other, _)) = conflicts.iter().find(|(_, is_set)| *is_set) {
        return Err(refusal(field, format!("it cannot be combined with `{other}`")));
    }
    let grammars = app.grammars().map_err(|why| refusal(field, why))?;
    let grammar = lark(grammars, expected, content).and_then(|lark| grammars.compile(lark));
    request.grammar = Some(grammar.map_err(|why| refusal(field, why))?);
    expected.parsers.calls = expected.parsers.calls.map(|format| format.listed());
    Ok(())
}

fn lark(grammars: &Grammars, expected: &Expected, content: Option<String>) -> Result<String, Error> {
    let (Expected { parsers, tools, opening, .. }, spell) = (expected, |text: &str| grammars.spell(text));
    let (has_channels, mut rules, mut answers) = (parsers.has_channels(), Vec::new(), Vec::new());
    if let Some(content) = content {
        rules.push(format!("content: {content}"));
        answers.push(format!("{} content", spell(if has_channels { "<|channel|>final<|message|>" } else { "" })));
    }
    if let Some(format) = parsers.calls {
        let mut calls = Vec::new();
        for (index, tool) in tools.callable.iter().enumerate() {
            let (name, arguments) = (&tool.name, format!("arguments_{index}"));
            rules.push(format!("{arguments}: {}", Schema::rule(&tool.parameters)?));
            calls.push(if has_channels {
                format!("{} {arguments}", spell(&format!("{name} <|constrain|>json<|message|>")))
            } else {
                format!("{} {arguments} \"}}\"", Value::from(format!(r#"{{"name": "{name}", "arguments": "#)))
            });
        }
        rules.push(format!("call: {}", calls.join(" | ")));
        let more = if tools.is_parallel && format.is_parallel { r#"(", " call)*"# } else { "" };
        answers.push(match format.openers {
            [] => format!("{} call", spell("<|channel|>commentary to=functions.")),
            all => format!(r#"({})? "[" call {more} "]""#, Vec::from_iter(all.iter().map(|it| spell(it))).join(" | ")),
        });
    }

    let mut lead = String::new();
    if let Some(format) = parsers.thinking().filter(|_| *opening != Opening::Content) {
        let (open, close) = (spell(format.open), spell(format.close));
        // The reader also takes a closer that is spelled in pieces, so the grammar must see that one too.
        let closer = Value::from(format.close).to_string();
        rules.push(format!("spelled[lazy]: /(?s:.*)/ {closer}"));
        rules.push(if close == closer {
            "thought: spelled".into()
        } else {
            format!("thought: spelled | /(?s:.+)/? {close}")
        });
        lead = match opening {
            _ if has_channels => format!("({open} thought {})?", spell("<|start|>assistant")),
            Opening::Reasoning => r"thought /\n{1,2}/?".into(),
            _ => format!(r"(({open} thought | {close}) /\n{{1,2}}/?)?"),
        };
    }
    Ok(format!("start: {lead} ({})\n{}", answers.join(" | "), rules.join("\n")))
}
