//! From a chat request's messages to its prompt.

use crate::Settings;
use crate::error::ApiError;
use crate::params::{Body, expected};
use serde_json::{Map, Value};

pub fn render(body: &mut Body, settings: &Settings) -> Result<String, ApiError> {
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
