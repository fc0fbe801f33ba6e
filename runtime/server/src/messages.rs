//! From a chat request's messages to its prompt.

use crate::Settings;
use crate::error::ApiError;
use crate::params::{Api, Body};
use crate::prompts::{MOST_BYTES_A_TOKEN, is_far_too_long, too_long};
use serde_json::{Map, Value};

pub fn read(body: &mut Body, settings: &Settings, context: usize) -> Result<Vec<u32>, ApiError> {
    let messages: Vec<Value> = body.take("messages", "a list of messages")?.unwrap_or_default();
    let mut options: Map<_, _> = body.take("chat_template_kwargs", "an object")?.unwrap_or_default();
    let effort: Option<String> = body.take("reasoning_effort", "a string")?;
    options.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
    let (Some(template), Some(tokenizer)) = (&settings.template, &settings.tokenizer) else {
        return Err(ApiError::bad("messages", "the model has no chat template or no tokenizer; use /v1/completions"));
    };
    let overflow = |bytes: usize| {
        too_long(Api::Chat, format!("a chat of {bytes} bytes is too long for the context of {context} tokens"))
    };
    // Check the size before rendering too, because rendering makes several copies.
    let bytes: usize = messages.iter().chain(options.values()).map(size).sum();
    if bytes / MOST_BYTES_A_TOKEN > context {
        return Err(overflow(bytes));
    }
    let chat = template.render(&messages, &options).map_err(|error| ApiError::bad("messages", error))?;
    if is_far_too_long(&chat.text, settings, context)? {
        return Err(overflow(chat.text.len()));
    }
    Ok(tokenizer.encode_chat(&chat)?)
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
