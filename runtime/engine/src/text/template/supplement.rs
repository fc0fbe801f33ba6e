//! Writes the part of a tool conversation that a model was trained on, but that its template leaves to the caller.
//!
//! This happens after all quoting, so the markers here become control tokens, and the client's text does not.

use serde_json::{Map, Value, json};
use std::collections::BTreeSet;

const GRANITE_MARKER: &str = "<|tool_call|>";
const DEEPSEEK_MARKER: &str = "<｜tool▁calls▁begin｜>";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Supplement {
    #[default]
    None,
    /// Granite 3's template offers tools, and has no place for a call.
    Calls,
    /// DeepSeek's shows calls, and offers no tools. Before V3.1, a call's arguments are a block of code.
    Tools { has_code_blocks: bool },
}

impl Supplement {
    /// `words` are those that occur in the template.
    pub fn needed_by(words: &BTreeSet<String>) -> Supplement {
        let writes = |text: &str| words.iter().any(|word| word.contains(text));
        if writes(GRANITE_MARKER) && !words.contains("tool_calls") {
            Supplement::Calls
        } else if writes(DEEPSEEK_MARKER) && !words.contains("tools") {
            Supplement::Tools { has_code_blocks: writes("```json") }
        } else {
            Supplement::None
        }
    }

    pub fn apply(self, messages: &mut Vec<Map<String, Value>>, options: &Map<String, Value>) {
        match (self, options.get("tools").and_then(Value::as_array)) {
            (Supplement::Calls, _) => messages.iter_mut().for_each(fold_calls),
            (Supplement::Tools { has_code_blocks }, Some(tools)) if !tools.is_empty() => {
                if messages[0]["role"] != "system" {
                    messages.insert(0, Map::from_iter([("role".into(), "system".into())]));
                }
                append(&mut messages[0], &offer(tools, has_code_blocks));
            }
            _ => {}
        }
    }
}

/// JSON with a space after each comma and colon, as models write it.
fn one_line(value: &Value) -> String {
    let pretty = format!("{value:#}");
    pretty.lines().flat_map(|line| [line.trim_start(), if line.ends_with(',') { " " } else { "" }]).collect()
}

fn append(message: &mut Map<String, Value>, text: &str) {
    let content = message.get("content").and_then(Value::as_str).unwrap_or_default();
    message.insert("content".into(), format!("{content}{text}").into());
}

fn fold_calls(message: &mut Map<String, Value>) {
    let Some(Value::Array(calls)) = message.shift_remove("tool_calls") else { return };
    let each = |call: &Value| json!({ "name": call["function"]["name"], "arguments": call["function"]["arguments"] });
    append(message, &format!("{GRANITE_MARKER}{}", one_line(&calls.iter().map(each).collect())));
}

fn offer(tools: &[Value], has_code_blocks: bool) -> String {
    let list: Vec<_> = tools.iter().map(|tool| one_line(tool.get("function").unwrap_or(tool))).collect();
    let call = match has_code_blocks {
        true => "function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```",
        false => "NAME<｜tool▁sep｜>ARGUMENTS",
    };
    format!(
        "\n\n## Tools\nYou can call these functions:\n\n{}\n\nWrite calls in exactly this form, where ARGUMENTS is a JSON \
         object that fits the function's parameters. Several calls may follow each other within the outer markers.\n\
         {DEEPSEEK_MARKER}<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        list.join("\n")
    )
}
