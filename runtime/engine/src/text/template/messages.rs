//! Converts messages from the form that OpenAI clients send to the form that templates expect.

use super::jinja::Program;
use super::marks::Marks;
use super::supplement::Supplement;
use crate::Error;
use regex::Regex;
use serde_json::{Map, Value};
use std::collections::BTreeSet;
use std::sync::LazyLock;

pub const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
/// The names of an assistant's reasoning. transformers takes the first that is there.
pub const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// The most JSON keys and values in tool arguments. A parsed value takes far more memory than its text.
const MOST_LEXEMES: usize = 1 << 17;
/// Finds each key and value of a JSON text.
static LEXEME: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|-?[0-9][-+.0-9eE]*|[\[{]|true|false|null"#).expect("it is valid"));

/// How a template handles the cases on which templates differ.
#[derive(Clone, Default)]
pub struct Habits {
    pub knows_developer: bool,
    /// The content that it needs beside tool calls that have none; `None` if it needs no such field.
    pub no_content: Option<Value>,
    /// Whether it shows the content beside the latest tool calls. gpt-oss does, and later drops it as reasoning.
    pub shows_call_content: bool,
    /// Whether it needs a call's arguments as JSON text, as DeepSeek's does.
    pub takes_json_text: bool,
    pub supplement: Supplement,
}

#[derive(Clone)]
pub struct Chat<'a> {
    pub messages: Vec<Map<String, Value>>,
    /// The client's variables.
    pub options: Map<String, Value>,
    /// The variables that the options may replace.
    pub defaults: &'a Map<String, Value>,
    pub marks: Marks,
    pub supplement: Supplement,
}

impl<'a> Chat<'a> {
    /// Normalises a client's messages. `words` are those that occur in the template.
    pub fn read(
        messages: &[Value],
        options: &Map<String, Value>,
        defaults: &'a Map<String, Value>,
        words: &BTreeSet<String>,
        habits: &Habits,
    ) -> Result<Chat<'a>, Error> {
        if messages.is_empty() {
            return Err(Error::Input("`messages` should have at least one message".into()));
        }
        let calls = messages.iter().filter_map(|message| message["tool_calls"].as_array()).flatten();
        let arguments = calls.filter_map(|call| call["function"]["arguments"].as_str());
        if arguments.flat_map(|json| LEXEME.find_iter(json)).nth(MOST_LEXEMES).is_some() {
            return Err(Error::Input(format!(
                "the `arguments` of a chat's tool calls may have {MOST_LEXEMES} JSON keys and values in all"
            )));
        }
        let each = |(index, message)| {
            read_one(message, habits).map_err(|why| Error::Input(format!("`messages`[{index}] should {why}")))
        };
        let messages: Vec<_> = messages.iter().enumerate().map(each).collect::<Result<_, _>>()?;
        let texts = messages.iter().chain([options, defaults]).flat_map(strings);
        let marks = Marks::avoiding(texts.chain(words.iter().map(String::as_str)));
        Ok(Chat { messages, options: options.clone(), defaults, marks, supplement: habits.supplement })
    }

    pub fn render(mut self, program: &Program) -> Result<String, minijinja::Error> {
        self.supplement.apply(&mut self.messages, &self.options);
        let mut variables = self.defaults.clone();
        variables.extend(self.options);
        variables.insert("messages".into(), self.messages.into());
        program.render(&variables, &self.marks)
    }
}

/// The keys and the strings in an object, at any depth.
fn strings(object: &Map<String, Value>) -> Vec<&str> {
    let (mut strings, mut left): (Vec<_>, Vec<_>) = object.iter().map(|(key, value)| (key.as_str(), value)).unzip();
    while let Some(value) = left.pop() {
        match value {
            Value::String(text) => strings.push(text),
            Value::Array(items) => left.extend(items),
            Value::Object(fields) => {
                strings.extend(fields.keys().map(String::as_str));
                left.extend(fields.values());
            }
            _ => {}
        }
    }
    strings
}

/// Removes null fields, because templates test only whether a key is present.
fn without_nulls(value: &Value) -> Option<Map<String, Value>> {
    let fields = value.as_object()?.iter().filter(|(_, value)| !value.is_null());
    Some(fields.map(|(name, value)| (name.clone(), value.clone())).collect())
}

fn read_one(message: &Value, habits: &Habits) -> Result<Map<String, Value>, &'static str> {
    let mut message = without_nulls(message).ok_or("be an object")?;
    let role = message.get("role").and_then(Value::as_str).filter(|role| !role.trim().is_empty());
    let role = role.ok_or("have a string as its `role`")?.to_owned();
    if role == "developer" && !habits.knows_developer {
        message["role"] = "system".into();
    }

    if let Some(calls) = message.get("tool_calls") {
        let calls: Option<Vec<_>> =
            calls.as_array().and_then(|calls| calls.iter().map(|it| read_call(it, habits)).collect());
        match calls.ok_or("have as its `tool_calls` a list of objects, each with a `function` that has a `name`")? {
            calls if calls.is_empty() => drop(message.shift_remove("tool_calls")),
            calls => message["tool_calls"] = calls.into(),
        }
    }

    const TEXT: &str = "have text as its `content`: a string, or a list of parts of the type `text`";
    let content = match message.get("content") {
        Some(Value::String(_)) => None,
        Some(Value::Array(parts)) => {
            let texts = parts.iter().map(|part| part["text"].as_str().filter(|_| part["type"] == "text"));
            Some(texts.collect::<Option<Vec<_>>>().ok_or(TEXT)?.join("\n").into())
        }
        None if message.contains_key("tool_calls") => habits.no_content.clone(),
        None if role == "assistant" || role == "tool" => Some("".into()),
        _ => return Err(TEXT),
    };
    message.extend(content.map(|content| ("content".into(), content)));

    let given = || REASONING.iter().filter_map(|name| message.get(*name));
    if let Some(reasoning) = given().find(|it| *it != "").or(given().next()).cloned() {
        if !reasoning.is_string() {
            return Err("have a string as its reasoning");
        }
        if message.get("thinking").is_none_or(|thinking| thinking == "") {
            message.insert("thinking".into(), reasoning.clone());
        }
        message.insert("reasoning_content".into(), reasoning);
    }
    Ok(message)
}

/// The API has a call's arguments as a string of JSON, and templates expect the object.
fn read_call(call: &Value, habits: &Habits) -> Option<Value> {
    let mut call = without_nulls(call)?;
    let mut function = without_nulls(call.get("function")?)?;
    function.get("name")?.as_str()?;
    match function.entry("arguments").or_insert("".into()) {
        arguments if arguments.as_str().is_some_and(|text| text.trim().is_empty()) => *arguments = Map::new().into(),
        _ if habits.takes_json_text => {}
        arguments => {
            if let Some(object) = arguments.as_str().and_then(exact_object) {
                *arguments = object.into();
            }
        }
    }
    if habits.takes_json_text && !function["arguments"].is_string() {
        function["arguments"] = function["arguments"].to_string().into();
    }
    call["function"] = function.into();
    Some(call.into())
}

/// Parses a JSON object. Returns `None` for other text, and for an object with an integer of over 64 bits, which
/// parsing would round.
fn exact_object(json: &str) -> Option<Map<String, Value>> {
    let is_exact = |lexeme: &str| {
        lexeme.contains(['"', '.', 'e', 'E', '[', '{', 'n'])
            || lexeme.parse::<i64>().is_ok()
            || lexeme.parse::<u64>().is_ok()
    };
    serde_json::from_str(json).ok().filter(|_| LEXEME.find_iter(json).all(|found| is_exact(found.as_str())))
}
