//! From a chat request's messages to its prompt, and to the way in which its answer is read.

use crate::Settings;
use crate::answer::{Opening, Parsers, Reader};
use crate::error::ApiError;
use crate::params::{Api, Body};
use crate::prompts::{MOST_BYTES_A_TOKEN, is_far_too_long, too_long};
use crate::tools::Tools;
use serde_json::{Map, Value};
use std::sync::Arc;

/// What a chat's answer is expected to hold. The default is plain text.
#[derive(Clone, Default)]
pub struct Expected {
    pub parsers: Parsers,
    pub tools: Arc<Tools>,
    pub opening: Opening,
    /// Whether the prompt ends within the assistant's message.
    pub continues: bool,
    pub hides_reasoning: bool,
}

impl Expected {
    pub fn reader(&self) -> Option<Reader> {
        let is_plain = self.parsers.calls.is_none() && self.parsers.reasoning.is_none();
        (!is_plain).then(|| Reader::new(self.parsers, self.tools.clone(), self.opening, self.continues))
    }
}

pub fn read(
    body: &mut Body,
    settings: &Settings,
    context: usize,
    skips_special: bool,
) -> Result<(Vec<u32>, Expected), ApiError> {
    let mut messages: Vec<Value> = body.take("messages", "a list of messages")?.unwrap_or_default();
    let mut options: Map<_, _> = body.take("chat_template_kwargs", "an object")?.unwrap_or_default();
    let effort: Option<String> = body.take("reasoning_effort", "a string")?;
    options.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
    let (Some(template), Some(tokenizer)) = (&settings.template, &settings.tokenizer) else {
        return Err(ApiError::bad("messages", "the model has no chat template or no tokenizer; use /v1/completions"));
    };

    let (mut tools, mut parsers) = (Tools::read(body)?, settings.parsers);
    if tools.callable.is_empty() {
        parsers.calls = None;
    } else if parsers.calls.is_none() {
        let why = "`tools` needs a parser for this model's calls, and the server has none; see --tool-parser";
        return Err(ApiError::bad("tools", why));
    }
    if settings.parsers.has_channels() {
        suit_channels(&mut messages, &mut tools.offered);
    }
    if !tools.offered.is_empty() && options.insert("tools".into(), std::mem::take(&mut tools.offered).into()).is_some()
    {
        return Err(ApiError::bad("tools", "`tools` is also in `chat_template_kwargs`"));
    }
    // A client that asks for the special tokens wants the text as the model wrote it.
    if !body.take("separate_reasoning", "true or false")?.unwrap_or(skips_special || parsers.calls.is_some()) {
        parsers.reasoning = None;
    }
    let hides_reasoning = body.take("include_reasoning", "true or false")? == Some(false);
    let continues = body.flag("continue_final_message")?;
    match body.take::<bool>("add_generation_prompt", "true or false")? {
        Some(true) if continues => {
            let why = "`continue_final_message` needs `add_generation_prompt` to be false or absent";
            return Err(ApiError::bad("continue_final_message", why));
        }
        given => options.extend(given.map(|adds| ("add_generation_prompt".into(), adds.into()))),
    }

    let overflow = |bytes: usize| {
        too_long(Api::Chat, format!("a chat of {bytes} bytes is too long for the context of {context} tokens"))
    };
    // Check the size before rendering too, because rendering makes several copies.
    let bytes: usize = messages.iter().chain(options.values()).map(size).sum();
    if bytes / MOST_BYTES_A_TOKEN > context {
        return Err(overflow(bytes));
    }
    let chat = if continues { template.render_open(&messages, &options) } else { template.render(&messages, &options) };
    let chat = chat.map_err(|error| ApiError::bad("messages", error))?;
    if is_far_too_long(&chat.text, settings, context)? {
        return Err(overflow(chat.text.len()));
    }

    let begun = messages.last().filter(|_| continues).and_then(|it| it["content"].as_str()).unwrap_or_default();
    let opening = match parsers.thinking() {
        Some(it) if chat.ends_with(it.open) || (begun.contains(it.open) && !begun.contains(it.close)) => {
            Opening::Reasoning
        }
        Some(it) if chat.ends_with(it.close) && !parsers.has_channels() => Opening::Content,
        _ if continues => Opening::Content,
        _ => Opening::Turn,
    };
    let expected = Expected { parsers, tools: Arc::new(tools), opening, continues, hides_reasoning };
    Ok((tokenizer.encode_chat(&chat)?, expected))
}

/// gpt-oss's template fails on a tool with no description, and on a call that has both content and reasoning, which
/// the model does write. It shows either of the two as reasoning.
fn suit_channels(messages: &mut [Value], tools: &mut [Value]) {
    for tool in tools.iter_mut().filter(|tool| tool["function"]["description"].is_null()) {
        tool["function"]["description"] = "".into();
    }
    for message in messages.iter_mut().filter(|it| it["tool_calls"].as_array().is_some_and(|it| !it.is_empty())) {
        let Some(content) = message["content"].as_str().filter(|it| !it.is_empty()).map(str::to_owned) else {
            continue;
        };
        for name in ["reasoning_content", "thinking", "reasoning"] {
            if let Some(reasoning) = message[name].as_str().filter(|it| !it.is_empty()) {
                (message[name], message["content"]) = (format!("{reasoning}\n{content}").into(), Value::Null);
            }
        }
    }
}

/// The bytes of a value's strings and keys, and one for each value.
fn size(value: &Value) -> usize {
    1 + match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(size).sum(),
        Value::Object(fields) => fields.iter().map(|(key, value)| key.len() + size(value)).sum(),
        _ => 0,
    }
}
