//! From a request's messages or prompts to tokens.

use crate::Settings;
use crate::error::ApiError;
use crate::params::{Api, Body, MOST_CHOICES, expected};
use serde_json::{Map, Value};
use tilewright_engine::Tokenizer;

/// Text beyond this many bytes for each position of the context is refused without being tokenised. Prose has about 4.
const MOST_BYTES_A_TOKEN: usize = 32;

pub struct Prompt {
    pub ids: Vec<u32>,
    /// As it was given, if it was text.
    pub text: Option<String>,
}

pub fn too_long(api: Api, message: String) -> ApiError {
    ApiError::bad(if api == Api::Chat { "messages" } else { "prompt" }, message).with_code("context_length_exceeded")
}

pub fn read(api: Api, body: &mut Body, settings: &Settings, context: usize) -> Result<Vec<Prompt>, ApiError> {
    let tokenizer = |text: &str| -> Result<&Tokenizer, ApiError> {
        if text.len() / MOST_BYTES_A_TOKEN > context {
            return Err(too_long(
                api,
                format!("a prompt of {} bytes is too long for the context of {context} tokens", text.len()),
            ));
        }
        settings.tokenizer.as_ref().ok_or_else(|| expected("prompt", "token ids, since the model has no tokenizer"))
    };
    if api == Api::Chat {
        let text = render(body, settings)?;
        return Ok(vec![Prompt { ids: tokenizer(&text)?.encode_rendered(&text)?, text: None }]);
    }
    let what = format!("a string, a list of token ids, or a list of 1 to {MOST_CHOICES} of either");
    let prompts = match body.take("prompt", &what)? {
        Some(Value::Array(list)) if !list.first().is_none_or(Value::is_number) => list,
        one => vec![one.unwrap_or_default()],
    };
    if prompts.len() > MOST_CHOICES {
        return Err(expected("prompt", &what));
    }
    let each = prompts.into_iter().map(|prompt| match prompt {
        Value::String(text) => Ok(Prompt { ids: tokenizer(&text)?.encode(&text)?, text: Some(text) }),
        ids => Ok(Prompt { ids: serde_json::from_value(ids).map_err(|_| expected("prompt", &what))?, text: None }),
    });
    each.collect()
}

fn render(body: &mut Body, settings: &Settings) -> Result<String, ApiError> {
    const MESSAGES: &str = "a list of one or more objects, each with a `role`, and text as its `content`";
    let messages: Vec<Map<String, Value>> = body.take("messages", MESSAGES)?.unwrap_or_default();
    let messages: Option<Vec<_>> = messages.into_iter().map(plain).collect();
    let messages = messages.filter(|list| !list.is_empty()).ok_or_else(|| expected("messages", MESSAGES))?;
    let mut variables: Map<_, _> = body.take("chat_template_kwargs", "an object")?.unwrap_or_default();
    let effort: Option<String> = body.take("reasoning_effort", "a string")?;
    variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
    let none = || ApiError::bad("messages", "the model has no chat template; use /v1/completions");
    let rendered = settings.template.as_ref().ok_or_else(none)?.render(&messages, &variables);
    // Without the file's name, which is not the client's business.
    let why = |error: String| error.find("the chat template").map(|start| error[start..].to_owned()).unwrap_or(error);
    rendered.map_err(|error| ApiError::bad("messages", why(error.to_string())))
}

/// A message with its content as one string, as templates expect.
fn plain(mut message: Map<String, Value>) -> Option<Value> {
    message.get("role")?.as_str()?;
    if let Value::Array(parts) = message.get("content")? {
        let texts = parts.iter().map(|part| part["text"].as_str().filter(|_| part["type"] == "text"));
        message.insert("content".into(), texts.collect::<Option<Vec<_>>>()?.join("\n").into());
    }
    message["content"].is_string().then(|| message.into())
}
