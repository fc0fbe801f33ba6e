//! Chat templates. They give the text that transformers gives, with two more rules: nothing in a chat is silently
//! dropped, and only the template writes control tokens.

mod jinja;
mod losses;
mod marks;
mod messages;
mod quoting;
mod source;
mod supplement;
mod trial;

use crate::files::bad_file;
use crate::{Error, ModelFiles, Rendered, Tokenizer};
use jinja::Source;
use messages::{Chat, Habits};
use quoting::{Control, Quoting};
use serde_json::{Map, Value};
pub(crate) use source::FILES;
use std::collections::BTreeSet;
use trial::Trial;

/// The arguments of transformers' `apply_chat_template` that change a prompt but are not template variables.
const RESERVED: [&str; 3] = ["messages", "chat_template", "continue_final_message"];

pub struct ChatTemplate {
    source: Source,
    /// The words that occur in the template: see [`jinja::Program::words`].
    words: BTreeSet<String>,
    /// `bos_token`, `add_generation_prompt` and the like.
    defaults: Map<String, Value>,
    /// Its text for a few trial chats, one of which has the call `add(to="one")`.
    samples: Vec<String>,
    habits: Habits,
    quoting: Quoting,
}

impl ChatTemplate {
    /// `None` if the model has no template, or no tokenizer. One that cannot render a plain chat is an error.
    pub fn load(files: &ModelFiles, tokenizer: Option<&Tokenizer>) -> Result<Option<ChatTemplate>, Error> {
        let (Some(tokenizer), Some((path, text))) = (tokenizer, source::find(files)?) else { return Ok(None) };
        ChatTemplate::new(&text, tokenizer).map(Some).map_err(|error| bad_file(&path, error))
    }

    fn new(text: &str, tokenizer: &Tokenizer) -> Result<ChatTemplate, Error> {
        let source = Source::new(text).map_err(failed)?;
        let program = source.compile().map_err(failed)?;
        if let Some(name) = program.lacking() {
            return Err(Error::Input(format!("the chat template uses `{name}`, which is not supported")));
        }
        let mut defaults = tokenizer.settings().named_tokens();
        defaults.insert("add_generation_prompt".into(), true.into());
        defaults.extend(["tools", "documents"].map(|name| (name.into(), Value::Null)));

        let words = program.words();
        let trial = Trial { program: &program, words: &words, defaults: &defaults };
        let (samples, habits) = (trial.plain_chats()?, trial.habits());
        let quoting = Quoting::new(&controls(tokenizer, words.iter().chain(&samples)), &words)?;
        Ok(ChatTemplate { source, words, defaults, samples, habits, quoting })
    }

    /// Whether this text occurs in the template, or in what it makes of the trial chats.
    pub fn writes(&self, text: &str) -> bool {
        self.words.iter().chain(&self.samples).any(|it| it.contains(text))
    }

    /// The conversation up to the end of its last message's content, which is the assistant's and which the model is to
    /// continue.
    pub fn render_open(&self, messages: &[Value], options: &Map<String, Value>) -> Result<Rendered, Error> {
        let refusal = |why: &str| Error::Input(format!("`continue_final_message` {why}"));
        let (mut messages, mut options) = (messages.to_vec(), options.clone());
        options.insert("add_generation_prompt".into(), false.into());
        let end = format!("END{:032x}", rand::random::<u128>());
        let has_no_calls = |it: &Value| it["tool_calls"].as_array().is_none_or(Vec::is_empty);
        let last = messages.last_mut().filter(|it| it["role"] == "assistant" && has_no_calls(it));
        let content = last.and_then(|it| it.get_mut("content")).and_then(|content| match content {
            Value::Array(parts) => parts.last_mut()?.get_mut("text"),
            text => Some(text),
        });
        let Some(Value::String(content)) = content else {
            return Err(refusal("needs the last message to be the assistant's, with content and no tool calls"));
        };
        *content += &end;
        let mut chat = self.render(&messages, &options)?;
        let length =
            chat.text.rfind(&end).ok_or_else(|| refusal("cannot be used: the template changes the message"))?;
        chat.text.truncate(length);
        chat.quoted.retain(|&place| place < length);
        Ok(chat)
    }

    /// The conversation, up to where the assistant's next turn begins. The messages are as in OpenAI's API, and
    /// `options` are the template's own variables, such as `enable_thinking`. No error names a file.
    pub fn render(&self, messages: &[Value], options: &Map<String, Value>) -> Result<Rendered, Error> {
        if let Some(name) =
            RESERVED.iter().find(|name| options.get(**name).is_some_and(|it| !it.is_null() && *it != false))
        {
            return Err(Error::Input(format!("`{name}` is not supported as a variable of the chat template")));
        }
        let program = self.source.compile().map_err(failed)?;
        let chat = Chat::read(messages, options, &self.defaults, &self.words, &self.habits)?;
        let chat = self.quoting.quote(&chat, &self.words)?;
        losses::check(&program, &chat, &self.words, &self.habits)?;
        self.quoting.render(&program, chat, &self.words)
    }
}

/// The special tokens, and the other added tokens that the template writes or looks for.
fn controls<'a>(tokenizer: &Tokenizer, texts: impl Iterator<Item = &'a String>) -> Vec<Control> {
    let spelled = texts.map(String::as_str).collect::<Vec<_>>().join("\0");
    let (added, listed) = (tokenizer.added_tokens(), tokenizer.settings().chat_control_tokens());
    let names: BTreeSet<_> = added.iter().map(|(_, token)| token.content.as_str()).collect();
    let has_partner = |name: &str| match name.strip_prefix("</") {
        Some(rest) => names.contains(format!("<{rest}").as_str()),
        None => name.strip_prefix('<').is_some_and(|rest| names.contains(format!("</{rest}").as_str())),
    };
    let controls = added.iter().filter_map(|(id, token)| {
        let (name, is_special) = (&token.content, tokenizer.is_special(*id));
        let is_control = is_special || spelled.contains(name) || listed.contains(&name.as_str());
        let control = || Control { id: *id, name: name.clone(), is_tag: !is_special && has_partner(name) };
        (is_control && !name.trim().is_empty()).then(control)
    });
    controls.collect()
}

fn fails(error: &minijinja::Error) -> String {
    format!("the chat template fails: {error}")
}

fn failed(error: minijinja::Error) -> Error {
    Error::Input(fails(&error))
}
