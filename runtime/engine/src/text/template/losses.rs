//! Detects the parts of a chat that a template would drop. Templates silently skip roles and fields that they do not
//! know.
//!
//! The chat is rendered with a different [mark](Marks) around each of its texts, and every mark must appear in the
//! output.

use super::fails;
use super::jinja::Program;
use super::marks::Marks;
use super::messages::{Chat, Habits, REASONING, ROLES};
use crate::Error;
use serde_json::{Map, Value};
use std::collections::{BTreeSet, HashSet};

/// Metadata fields of a message, which mean nothing to a model and may be dropped.
const LABELS: [&str; 4] = ["tool_call_id", "id", "annotations", "cache_control"];
/// The variables that hold text for the model, and not a setting.
const MATERIAL: [&str; 2] = ["tools", "documents"];
const START_OF_REASONING: &str = "<think>";
pub const END_OF_REASONING: &str = "</think>";

struct Probe {
    marks: Marks,
    /// Each mark, with the message and the field that it is in.
    expected: Vec<(char, usize, &'static str)>,
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::String(text) => text.trim().is_empty(),
        Value::Array(items) => items.iter().all(is_empty),
        Value::Object(fields) => fields.values().all(is_empty),
        other => other.is_null() || *other == false,
    }
}

fn is_usual(field: &str) -> bool {
    ["role", "content", "name", "tool_calls"].iter().chain(&REASONING).chain(&LABELS).any(|usual| *usual == field)
}

/// Whether removing this field changes the prompt. A mark cannot test that, because a template may compare the field's
/// value.
fn is_read(program: &Program, chat: &Chat, field: &str) -> bool {
    let mut without = chat.clone();
    without.messages.iter_mut().for_each(|message| drop(message.shift_remove(field)));
    without.render(program).ok() != chat.clone().render(program).ok()
}

/// Fails if the template would drop part of the chat. `words` are those that occur in the template.
pub fn check(program: &Program, chat: &Chat, words: &BTreeSet<String>, habits: &Habits) -> Result<(), Error> {
    let dropped = |index: usize, field: &str| {
        let role = chat.messages[index]["role"].as_str().unwrap_or_default();
        Error::Input(chat.marks.restore(&format!(
            "the chat template would drop the `{field:.100}` of `messages`[{index}], whose role is `{role:.100}`"
        )))
    };

    let mut probe = Probe { marks: chat.marks.clone(), expected: Vec::new() };
    let (mut messages, mut unusual) = (chat.messages.clone(), HashSet::new());
    let last_question = messages.iter().rposition(|message| message["role"] == "user");
    for (index, message) in messages.iter_mut().enumerate() {
        for (name, _) in message.iter().filter(|(name, value)| !is_usual(name) && !is_empty(value)) {
            if unusual.insert(name.clone()) && !(words.contains(name) && is_read(program, chat, name)) {
                return Err(dropped(index, name));
            }
        }
        // Models are trained without the reasoning of earlier turns, so templates drop it on purpose.
        let is_past = message["role"] == "assistant" && last_question.is_some_and(|last| index < last);
        probe.message(index, message, is_past, words, habits)?;
    }

    let (mut options, mut material) = (chat.options.clone(), Vec::new());
    for (name, value) in
        options.iter_mut().filter(|(name, value)| MATERIAL.contains(&name.as_str()) && !is_empty(value))
    {
        let items = match value {
            Value::Array(items) => items,
            one => std::slice::from_mut(one),
        };
        for item in items {
            let mark = probe.marks.add(' ')?;
            material.push((mark, name.clone()));
            wrap_texts(item, mark);
        }
    }

    let text = Chat { messages, options, marks: probe.marks.clone(), ..*chat }.render(program);
    let text = text.map_err(|error| Error::Input(probe.marks.restore(&fails(&error))))?;
    let seen: HashSet<_> = text.chars().filter(|&letter| probe.marks.meaning(letter).is_some()).collect();
    if let Some((_, name)) = material.iter().find(|(mark, _)| !seen.contains(mark)) {
        return Err(Error::Input(format!("the chat template would drop text of the variable `{name}`")));
    }
    let missing = probe.expected.iter().find(|(mark, ..)| !seen.contains(mark));
    missing.map_or(Ok(()), |&(_, index, field)| Err(dropped(index, field)))
}

impl Probe {
    fn message(
        &mut self,
        index: usize,
        message: &mut Map<String, Value>,
        is_past: bool,
        words: &BTreeSet<String>,
        habits: &Habits,
    ) -> Result<(), Error> {
        let role = message["role"].as_str().unwrap_or_default().to_owned();
        if !(is_past && habits.shows_call_content && message.contains_key("tool_calls")) {
            match message.get_mut("content") {
                Some(Value::String(text)) if role == "assistant" && text.contains(END_OF_REASONING) => {
                    *text = self.parts(index, text)?;
                }
                content => self.mark(index, "content", content)?,
            }
        }
        // A role that the template does not mention must be printed, or its message would be taken for another role's.
        // Some templates mention only the first word of a role that ends in an id, and some ignore case.
        let word = role.split(' ').next().unwrap_or_default();
        let is_named = words.contains(word) || (words.contains("lower") && words.contains(&word.to_lowercase()));
        if !ROLES.contains(&role.as_str()) && !is_named {
            let mark = self.expect(index, "role")?;
            message["role"] = format!("{role}{mark}").into();
        }
        // A tool result's name only repeats that of its call, so it may be dropped.
        if role != "tool" {
            self.mark(index, "name", message.get_mut("name"))?;
        }
        if !is_past && message.get("reasoning_content").is_some_and(|reasoning| !is_empty(reasoning)) {
            let mark = self.expect(index, "reasoning_content")?;
            message
                .iter_mut()
                .filter(|(name, _)| REASONING.contains(&name.as_str()))
                .for_each(|(_, it)| wrap(it, mark));
        }
        for call in message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten() {
            self.mark(index, "tool_calls", call["function"].get_mut("name"))?;
            self.mark(index, "tool_calls", call["function"].get_mut("arguments"))?;
        }
        Ok(())
    }

    /// Templates split an answer at its reasoning tags, so each part gets a mark, except for leading reasoning.
    fn parts(&mut self, index: usize, text: &str) -> Result<String, Error> {
        let mut parts: Vec<_> = text.split(END_OF_REASONING).map(str::to_owned).collect();
        let before = parts[0].split_once(START_OF_REASONING).map_or("", |(before, _)| before);
        if !before.trim().is_empty() {
            parts[0].insert(0, self.expect(index, "content")?);
        }
        for part in parts[1..].iter_mut().filter(|part| !part.trim().is_empty()) {
            part.insert(0, self.expect(index, "content")?);
        }
        Ok(parts.join(END_OF_REASONING))
    }

    fn expect(&mut self, index: usize, field: &'static str) -> Result<char, Error> {
        let mark = self.marks.add(' ')?;
        self.expected.push((mark, index, field));
        Ok(mark)
    }

    fn mark(&mut self, index: usize, field: &'static str, value: Option<&mut Value>) -> Result<(), Error> {
        if let Some(value) = value.filter(|value| !is_empty(value)) {
            wrap(value, self.expect(index, field)?);
        }
        Ok(())
    }
}

/// Text gets the mark at both ends, since a template may cut off either.
fn wrap(value: &mut Value, mark: char) {
    match value {
        Value::Object(fields) => drop(fields.insert(mark.into(), mark.to_string().into())),
        Value::String(text) => *text = format!("{mark}{text}{mark}"),
        other => *other = format!("{mark}{other}").into(),
    }
}

/// Marks the strings of a tool or a document, except each `type`, which templates compare with known words.
fn wrap_texts(value: &mut Value, mark: char) {
    match value {
        Value::String(_) => wrap(value, mark),
        Value::Object(fields) => {
            fields.iter_mut().filter(|(name, _)| *name != "type").for_each(|(_, field)| wrap_texts(field, mark));
        }
        _ => {}
    }
}
