//! Tries a template on small chats as it is loaded, to find whether it works and what it expects.

use super::jinja::{Program, is_raised};
use super::messages::{Chat, Habits};
use super::supplement::Supplement;
use super::{failed, losses};
use crate::Error;
use minijinja::ErrorKind::{UnknownFilter, UnknownFunction, UnknownTest};
use serde_json::{Map, Value, json};
use std::collections::BTreeSet;

pub struct Trial<'a> {
    pub program: &'a Program<'a>,
    pub words: &'a BTreeSet<String>,
    pub defaults: &'a Map<String, Value>,
}

fn chat_of(roles: &[&str]) -> Vec<Value> {
    roles.iter().map(|role| json!({ "role": role, "content": "Hello" })).collect()
}

fn chat_with_call(content: Value) -> [Value; 3] {
    // Mistral's templates insist on nine letters or digits.
    let id = "a1b2c3d4e";
    let call = json!({ "id": id, "type": "function", "function": { "name": "add", "arguments": { "to": "one" } } });
    [
        json!({ "role": "user", "content": "Hello" }),
        json!({ "role": "assistant", "content": content, "tool_calls": [call] }),
        json!({ "role": "tool", "content": "two", "tool_call_id": id }),
    ]
}

impl Trial<'_> {
    fn read(&self, messages: &[Value], habits: &Habits) -> Result<Chat<'_>, Error> {
        Chat::read(messages, &Map::new(), self.defaults, self.words, habits)
    }

    fn keeps(&self, messages: &[Value], habits: &Habits) -> Result<(), Error> {
        losses::check(self.program, &self.read(messages, habits)?, self.words, habits)
    }

    /// Renders a few basic chats, and returns their texts. A template may reject some on purpose, but must not fail
    /// otherwise. It must accept a user message, if only after a system message.
    pub fn plain_chats(&self) -> Result<Vec<String>, Error> {
        let habits = Habits { no_content: Some("".into()), ..Habits::default() };
        let chats = [&["user"][..], &["system", "user"], &["user", "assistant", "user"]].map(chat_of);
        let mut texts = Vec::new();
        for messages in &chats {
            match self.read(messages, &habits)?.render(self.program) {
                Err(error) if !is_raised(&error) => return Err(failed(error)),
                text => texts.extend(text),
            }
        }
        // A template without tool support may fail on tool calls, but not because we lack a filter, function or test.
        match self.read(&chat_with_call(Value::Null), &habits)?.render(self.program) {
            Err(error) if [UnknownFilter, UnknownFunction, UnknownTest].contains(&error.kind()) => {
                return Err(failed(error));
            }
            text => texts.extend(text),
        }
        self.keeps(&chats[0], &habits).or_else(|error| self.keeps(&chats[1], &habits).or(Err(error))).map(|()| texts)
    }

    pub fn habits(&self) -> Habits {
        let plain =
            Habits { knows_developer: true, supplement: Supplement::needed_by(self.words), ..Habits::default() };
        let keeps = |messages: &[Value], habits: &Habits| self.keeps(messages, habits).is_ok();
        let ways = [plain.clone(), Habits { takes_json_text: true, ..plain.clone() }];
        // transformers leaves the content out. Older templates need an empty string there, or a null.
        let blanks = [None, Some("".into()), Some(Value::Null)];
        let mut all = ways.iter().flat_map(|way| blanks.clone().map(|no_content| Habits { no_content, ..way.clone() }));
        let found = all.find(|habits| keeps(&chat_with_call(Value::Null), habits));
        let found = found.unwrap_or(Habits { no_content: Some("".into()), ..plain.clone() });
        Habits {
            knows_developer: self.words.contains("developer") && keeps(&chat_of(&["developer", "user"]), &plain),
            shows_call_content: found.supplement != Supplement::Calls && keeps(&chat_with_call("Wait".into()), &found),
            ..found
        }
    }
}
