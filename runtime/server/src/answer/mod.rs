//! Splits a chat's answer into reasoning, content and tool calls, as it arrives.
//!
//! The result does not depend on how the text is cut into pieces. A call counts only once it is complete, well formed
//! and of a tool that the request offers. Any other text stays content.

mod cursor;
mod formats;
mod json_calls;
mod prose;
mod tagged_calls;
#[cfg(test)]
mod tests;
mod typing;

use crate::tools::Tools;
use cursor::{Cursor, Miss, Read};
pub use formats::Parsers;
use prose::Prose;
use std::sync::Arc;

/// The tokens that end a message in a channel.
const MESSAGE_ENDS: [&str; 3] = ["<|end|>", "<|call|>", "<|return|>"];
/// An unfinished call of more bytes than this is read again only after a character that could end it.
const LONG_CALL: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    /// The id that the model gave it, in a format that needs it back.
    pub id: Option<String>,
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

impl Call {
    fn new(name: &str, arguments: String) -> Call {
        Call { id: None, name: name.into(), arguments }
    }
}

/// Part of an answer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Said {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<Call>,
}

impl Said {
    pub fn append(&mut self, next: Said) {
        self.reasoning += &next.reasoning;
        self.content += &next.content;
        self.calls.extend(next.calls);
    }
}

/// Where the prompt leaves off.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Opening {
    /// The model may begin by reasoning.
    #[default]
    Turn,
    Reasoning,
    Content,
}

#[derive(Clone, PartialEq)]
enum State {
    Start,
    Reasoning,
    /// At the start of the content, where some formats have a call with no opener.
    Bare,
    Content,
    /// At an opener.
    FirstCall,
    NextCall,
    Header,
    /// In a channel's message to this function.
    Arguments(String),
    /// The one call that the request allows has been made.
    Done,
}

#[derive(Clone)]
pub struct Reader {
    parsers: Parsers,
    tools: Arc<Tools>,
    state: State,
    /// The text that is not yet decided.
    held: String,
    reasoning: Prose,
    content: Prose,
}

impl Reader {
    /// If the answer `continues` a message, its leading white space matters.
    pub fn new(parsers: Parsers, tools: Arc<Tools>, opening: Opening, continues: bool) -> Reader {
        let (held, mut reasoning, content): (_, Prose, _) = Default::default();
        let state = match opening {
            Opening::Turn if parsers.has_channels() => State::Header,
            Opening::Turn => State::Start,
            Opening::Reasoning => State::Reasoning,
            Opening::Content => State::Bare,
        };
        if !continues {
            reasoning.mark();
        }
        Reader { parsers, tools, state, held, reasoning, content }
    }

    pub fn is_done(&self) -> bool {
        self.state == State::Done
    }

    pub fn push(&mut self, text: &str) -> Said {
        self.held += text;
        let is_in_call = matches!(self.state, State::Bare | State::FirstCall | State::NextCall | State::Arguments(_));
        if is_in_call && self.held.len() > LONG_CALL && !text.contains(['>', '}', ']']) {
            return Said::default();
        }
        self.read()
    }

    /// Gives up what was held back, now that no more will come. A call that is cut off becomes content.
    pub fn finish(&mut self) -> Said {
        let (mut said, rest) = (self.read(), std::mem::take(&mut self.held));
        let list_end = self.parsers.calls.and_then(|it| it.list).map_or("", |[.., end]| end);
        match self.state {
            State::Reasoning => self.reasoning.push(&rest, &mut said.reasoning),
            State::NextCall if list_end.starts_with(rest.trim()) => {}
            State::Header | State::Done => {}
            _ => self.content.push(&rest, &mut said.content),
        }
        self.reasoning.finish(&mut said.reasoning);
        self.content.finish(&mut said.content);
        said
    }

    fn read(&mut self) -> Said {
        let (mut said, mut held) = (Said::default(), std::mem::take(&mut self.held));
        let mut text = Cursor(&held);
        while let Ok(state) = self.step(&mut text, &mut said) {
            self.state = state;
        }
        held.drain(..held.len() - text.0.len());
        self.held = held;
        said
    }

    /// Takes what can be decided in this state, and returns the next. It fails when it needs more text.
    fn step(&mut self, text: &mut Cursor, said: &mut Said) -> Read<State> {
        let (thinking, has_channels) = (self.parsers.thinking(), self.parsers.has_channels());
        match self.state.clone() {
            State::Start => {
                let Some(format) = thinking else { return Ok(State::Bare) };
                if text.accept(format.open)? {
                    return Ok(State::Reasoning);
                }
                if text.accept(format.close)? {
                    self.content.mark();
                }
                Ok(State::Bare)
            }
            State::Reasoning => {
                let own = thinking.map(|it| it.close);
                let ends = if has_channels { &MESSAGE_ENDS } else { own.as_slice() };
                let end = pass(text, ends, |prose| self.reasoning.push(prose, &mut said.reasoning))?;
                text.expect(end)?;
                self.reasoning.mark();
                self.content.mark();
                Ok(if has_channels { State::Header } else { State::Bare })
            }
            State::Content if has_channels => {
                let end = pass(text, &MESSAGE_ENDS, |prose| self.content.push(prose, &mut said.content))?;
                text.expect(end).map(|()| State::Header)
            }
            State::Content => {
                let openers = self.parsers.calls.map_or(&[][..], |it| it.openers);
                pass(text, openers, |prose| self.content.push(prose, &mut said.content)).map(|_| State::FirstCall)
            }
            State::Header => self.header(text),
            State::Done => Err(Miss::Short),
            State::Bare | State::FirstCall | State::NextCall | State::Arguments(_) => self.call(text, said),
        }
    }

    fn call(&mut self, text: &mut Cursor, said: &mut Said) -> Read<State> {
        let Some(format) = self.parsers.calls else { return Ok(State::Content) };
        let (mut ahead, [first, between, last]) = (*text, format.list.unwrap_or_default());
        let opener = format.openers.iter().find(|it| text.0.starts_with(**it)).copied().unwrap_or_default();
        let mut read_after = |lead: [&str; 2]| {
            lead.iter().filter(|it| !it.is_empty()).try_for_each(|word| ahead.expect(word))?;
            (format.read)(&mut ahead, &self.tools)
        };
        let call = match &self.state {
            State::Bare if !format.may_be_bare => return Ok(State::Content),
            State::Bare => read_after(["", first]),
            State::FirstCall => read_after([opener, first]),
            State::Arguments(name) => ahead.json_object().map(|json| Call::new(name, json.into())),
            _ if text.accept(last)? => return Ok(State::Content),
            _ => read_after(["", between]),
        };
        match call {
            Ok(call) if self.tools.admits(&call) => {
                *text = ahead;
                said.calls.push(call);
                self.content.mark();
                Ok(match format.list {
                    _ if !(self.tools.is_parallel && format.is_parallel) => State::Done,
                    Some(_) => State::NextCall,
                    None => State::Content,
                })
            }
            Err(Miss::Short) => Err(Miss::Short),
            // A whole call that is refused is passed over, so that no call is found within its strings.
            refused if self.state == State::FirstCall => {
                let length = if refused.is_ok() { text.0.len() - ahead.0.len() } else { opener.len() };
                self.content.push(&text.0[..length], &mut said.content);
                text.0 = &text.0[length..];
                Ok(State::Content)
            }
            _ => Ok(State::Content),
        }
    }

    /// Reads a header such as `<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>`.
    /// The recipient may also come before the channel.
    fn header(&mut self, text: &mut Cursor) -> Read<State> {
        let starts = |word| Cursor(text.0).accept(word);
        if !(starts("<|start|>")? || starts("<|channel|>")? || starts("to=")?) {
            return Ok(State::Content);
        }
        let header = text.until("<|message|>")?;
        let word_after = |label| header.split_once(label)?.1.split([' ', '\n', '<']).next();
        Ok(match word_after("to=functions.") {
            Some(name) => State::Arguments(name.into()),
            None if word_after("<|channel|>") == Some("analysis") => {
                self.reasoning.resume();
                State::Reasoning
            }
            None => {
                self.content.resume();
                State::Content
            }
        })
    }
}

/// Gives `show` the text before the first of the markers, and returns that marker. If there is none yet, it leaves
/// what may be the start of one.
fn pass(text: &mut Cursor, markers: &[&'static str], show: impl FnOnce(&str)) -> Read<&'static str> {
    let fits = |place: usize| {
        let rest = &text.0[place..];
        markers.iter().find(|marker| rest.starts_with(**marker) || marker.starts_with(rest)).map(|it| (place, *it))
    };
    let found = text.0.char_indices().find_map(|(place, _)| fits(place));
    let before;
    (before, text.0) = text.0.split_at(found.map_or(text.0.len(), |(place, _)| place));
    show(before);
    found.map(|(_, marker)| marker).filter(|marker| text.0.starts_with(marker)).ok_or(Miss::Short)
}
