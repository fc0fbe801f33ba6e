//! `/tokenize` and `/detokenize`, with vLLM's fields.

use crate::error::ApiError;
use crate::messages;
use crate::params::{Api, Body, expected};
use crate::prompts::{is_far_too_long, too_long};
use crate::server::App;
use serde_json::{Value, json};
use tilewright_engine::Tokenizer;

/// A text may be longer than the context, since a client may be asking whether it is. This bounds the memory it takes.
const MOST_TOKENS: usize = 1 << 18;

fn tokenizer(app: &App) -> Result<&Tokenizer, ApiError> {
    app.settings.tokenizer.as_ref().ok_or_else(|| ApiError::bad("model", "the model has no tokenizer"))
}

pub fn tokenize(app: &App, mut body: Body) -> Result<Value, ApiError> {
    let (tokenizer, most) = (tokenizer(app)?, app.limits.context.max(MOST_TOKENS));
    let (api, ids) = match body.take::<String>("prompt", "a string")? {
        Some(text) if is_far_too_long(&text, &app.settings, most)? => {
            return Err(too_long(Api::Completions, format!("`prompt` is past the limit of {most} tokens")));
        }
        Some(text) if body.take("add_special_tokens", "true or false")? == Some(false) => {
            (Api::Completions, tokenizer.encode_rendered(&text)?)
        }
        Some(text) => (Api::Completions, tokenizer.encode(&text)?),
        None => (Api::Chat, messages::read(&mut body, &app.settings, most, true)?.0),
    };
    let texts = body.flag("return_token_strs")?.then(|| Vec::from_iter(ids.iter().map(|&id| tokenizer.token(id))));
    body.finish(api, 1)?;
    Ok(json!({ "count": ids.len(), "max_model_len": app.limits.context, "tokens": ids, "token_strs": texts }))
}

pub fn detokenize(app: &App, mut body: Body) -> Result<Value, ApiError> {
    let vocabulary = app.settings.vocabulary;
    let what = format!("a list of token ids below {vocabulary}");
    let ids = body.take::<Vec<u32>>("tokens", &what)?.filter(|ids| ids.iter().all(|&id| (id as usize) < vocabulary));
    let ids = ids.ok_or_else(|| expected("tokens", &what))?;
    body.finish(Api::Completions, 1)?;
    Ok(json!({ "prompt": tokenizer(app)?.decode(&ids) }))
}
