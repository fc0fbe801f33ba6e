//! Keeps a client's text from becoming a control token.
//!
//! Before rendering, a [mark](Marks) replaces one character of each control token in the client's strings. The
//! tokenizer gets the original characters and their offsets, and matches no control token over them.
//!
//! A template can also assemble a token from pieces that each look harmless: it joins two strings, deletes a word or
//! changes the case. So the chat is rendered again, with a mark for every character that could start or end a control
//! token. If that gives the same text, the second rendering's marks are used.

use super::fails;
use super::jinja::Program;
use super::losses::END_OF_REASONING;
use super::marks::Marks;
use super::messages::{Chat, ROLES};
use crate::{Error, Rendered};
use aho_corasick::AhoCorasick;
use serde_json::{Map, Value};
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

pub struct Quoting {
    names: Vec<String>,
    ids: Arc<HashSet<u32>>,
    tokens: AhoCorasick,
    /// For each token, whether it is a non-special paired tag, such as `<think>` or `</think>`. A model writes those in
    /// its answers, and templates look for them there, so an assistant's message keeps them.
    is_tag: Vec<bool>,
    /// The first and the last characters of the tokens, except letters and digits.
    ends: BTreeSet<char>,
    /// Strings that a template could turn into a token by adding brackets, such as `im_end`.
    cores: HashSet<String>,
    /// The tags that occur in the template but are not tokens. The template must find them in both renderings.
    plain_tags: AhoCorasick,
}

/// An added token that gives a chat its structure.
pub struct Control {
    pub id: u32,
    pub name: String,
    pub is_tag: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Reach {
    WholeTokens,
    Pieces,
}

fn core(text: &str) -> String {
    text.trim_matches(|letter: char| !letter.is_alphanumeric()).to_lowercase()
}

impl Quoting {
    pub fn new(controls: &[Control], words: &BTreeSet<String>) -> Result<Quoting, Error> {
        let names: Vec<_> = controls.iter().map(|control| control.name.clone()).collect();
        let search = |patterns: &[String]| {
            AhoCorasick::new(patterns).map_err(|error| Error::Input(format!("too many added tokens: {error}")))
        };
        let tokens = search(&names)?;
        let ends =
            names.iter().flat_map(|name| [name.trim().chars().next(), name.trim().chars().next_back()]).flatten();
        let ends: BTreeSet<_> = ends.filter(|letter| !letter.is_alphanumeric()).collect();
        let is_plain_tag = |word: &&String| {
            let inside = word.strip_prefix('<').and_then(|rest| rest.strip_suffix('>')).unwrap_or_default();
            inside.contains(char::is_alphabetic)
                && !inside.contains(['<', '>'])
                && !tokens.is_match(word)
                && !names.iter().any(|name| name.contains(*word))
        };
        Ok(Quoting {
            ids: Arc::new(controls.iter().map(|control| control.id).collect()),
            is_tag: controls.iter().map(|control| control.is_tag).collect(),
            cores: names.iter().map(|name| core(name)).filter(|core| !core.is_empty()).collect(),
            plain_tags: search(&words.iter().filter(is_plain_tag).cloned().collect::<Vec<_>>())?,
            names,
            tokens,
            ends,
        })
    }

    /// Marks the complete control tokens in the chat's text. `words` are those that occur in the template.
    pub fn quote<'a>(&self, chat: &Chat<'a>, words: &BTreeSet<String>) -> Result<Chat<'a>, Error> {
        self.quote_to(Reach::WholeTokens, chat, words)
    }

    fn quote_to<'a>(&self, reach: Reach, chat: &Chat<'a>, words: &BTreeSet<String>) -> Result<Chat<'a>, Error> {
        let mut marks = chat.marks.clone();
        let mut quoter = Quoter { quoting: self, words, reach, marks: &mut marks };
        let (messages, options) = (quoter.messages(&chat.messages)?, quoter.options(&chat.options)?);
        Ok(Chat { messages, options, marks, ..*chat })
    }

    /// Renders a chat that has been through [`Quoting::quote`].
    pub fn render(&self, program: &Program, chat: Chat, words: &BTreeSet<String>) -> Result<Rendered, Error> {
        let finer = self.quote_to(Reach::Pieces, &chat, words)?;
        let marks = finer.marks.clone();
        let render = |chat: Chat| chat.render(program).map_err(|error| Error::Input(marks.restore(&fails(&error))));
        let (whole, pieces) = (render(chat)?, render(finer)?);
        let text = marks.restore(&whole);
        let tokens = |text| self.tokens.find_overlapping_iter(text).map(|found| found.pattern());
        let marked = if marks.restore(&pieces) == text {
            &pieces
        } else if tokens(&whole).eq(tokens(&pieces)) {
            &whole
        } else {
            let mut pairs = tokens(&whole).zip(tokens(&pieces).map(Some).chain([None]));
            let extra = pairs.find(|(found, expected)| Some(*found) != *expected);
            let name = extra.map_or("", |(found, _)| &self.names[found.as_usize()]);
            return Err(Error::Input(format!(
                "the chat template would turn a message's text into a control token {name}"
            )));
        };
        let places = text.char_indices().zip(marked.chars()).filter(|((_, own), marked)| own != marked);
        let quoted = places.map(|((place, _), _)| place).collect();
        Ok(Rendered { text, quoted, controls: self.ids.clone() })
    }
}

struct Quoter<'a> {
    quoting: &'a Quoting,
    words: &'a BTreeSet<String>,
    reach: Reach,
    marks: &'a mut Marks,
}

impl Quoter<'_> {
    fn messages(&mut self, messages: &[Map<String, Value>]) -> Result<Vec<Map<String, Value>>, Error> {
        let mut all = Vec::new();
        for message in messages {
            let mut quoted = Map::new();
            for (name, value) in message {
                let is_answer = message["role"] == "assistant" && !["name", "tool_calls"].contains(&name.as_str());
                let is_usual_role = name == "role" && ROLES.iter().any(|role| value == role);
                let value = if is_usual_role { value.clone() } else { self.value(value, is_answer)? };
                quoted.insert(self.text(name, false)?, value);
            }
            all.push(quoted);
        }
        Ok(all)
    }

    fn options(&mut self, options: &Map<String, Value>) -> Result<Map<String, Value>, Error> {
        options.iter().map(|(name, value)| Ok((name.clone(), self.value(value, false)?))).collect()
    }

    fn value(&mut self, value: &Value, is_answer: bool) -> Result<Value, Error> {
        match value {
            Value::String(text) => self.text(text, is_answer).map(Value::from),
            Value::Array(items) => items.iter().map(|item| self.value(item, is_answer)).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(key, it)| Ok((self.text(key, is_answer)?, self.value(it, is_answer)?))).collect()
            }
            other => Ok(other.clone()),
        }
    }

    fn text(&mut self, text: &str, is_answer: bool) -> Result<String, Error> {
        let Quoting { tokens, is_tag, ends, cores, plain_tags, .. } = self.quoting;
        let mut is_quoted = vec![false; text.len()];
        let (tags, controls): (Vec<_>, Vec<_>) =
            tokens.find_overlapping_iter(text).partition(|found| is_answer && is_tag[found.pattern().as_usize()]);
        if self.reach == Reach::Pieces {
            let has_end = text.contains(|letter| ends.contains(&letter));
            let is_core = !has_end && !self.words.contains(text) && cores.contains(&core(text));
            for (place, letter) in text.char_indices() {
                is_quoted[place] = ends.contains(&letter) || (is_core && !letter.is_whitespace());
            }
            tags.into_iter().chain(plain_tags.find_iter(text)).for_each(|tag| is_quoted[tag.range()].fill(false));
        }
        // Quote every `</think>` of an answer but the first. A template would drop everything before a later one.
        for (place, _) in text.match_indices(END_OF_REASONING).skip(1).filter(|_| is_answer) {
            is_quoted[place] = true;
        }
        for found in controls {
            is_quoted[found.end() - text[found.range()].trim_start().len()] = true;
        }
        let each =
            |(place, letter): (usize, char)| if is_quoted[place] { self.marks.stand_in(letter) } else { Ok(letter) };
        text.char_indices().map(each).collect()
    }
}
