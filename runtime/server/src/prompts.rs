//! From a request's messages or prompts to tokens.

use crate::error::ApiError;
use crate::json::Given;
use crate::params::{Api, Body, MOST_CHOICES, Params, expected};
use crate::{Settings, messages};
use tilewright_engine::Tokenizer;

/// Text beyond this many bytes for each position of the context is refused without being tokenised. Prose has about 4.
pub const MOST_BYTES_A_TOKEN: usize = 32;

/// A long text's tokens are first counted in slices of `SLICE_BYTES`. Each cut is assumed to add at most `TOKENS_A_CUT`
/// tokens.
const SLICE_BYTES: usize = 64 << 10;
const TOKENS_A_CUT: usize = 64;

pub struct Prompt {
    pub ids: Vec<u32>,
    /// As it was given, if it was text.
    pub text: Option<String>,
}

pub fn too_long(api: Api, message: String) -> ApiError {
    ApiError::bad(if api == Api::Chat { "messages" } else { "prompt" }, message).with_code("context_length_exceeded")
}

/// Detects most texts that cannot fit the context without tokenising them in one piece, which takes hundreds of bytes
/// per token.
pub fn is_far_too_long(mut text: &str, settings: &Settings, context: usize) -> Result<bool, ApiError> {
    if text.len() / MOST_BYTES_A_TOKEN > context {
        return Ok(true);
    }
    let is_long = text.len() > SLICE_BYTES.max(2 * context);
    let Some(tokenizer) = settings.tokenizer.as_ref().filter(|_| is_long) else { return Ok(false) };
    let mut tokens = 0;
    while !text.is_empty() && tokens <= context {
        let slice;
        (slice, text) = text.split_at(text.floor_char_boundary(SLICE_BYTES));
        tokens += tokenizer.encode(slice)?.len().saturating_sub(TOKENS_A_CUT);
    }
    Ok(tokens > context)
}

/// For a chat, it also sets what the `params` expect of the answer.
pub fn read(
    api: Api,
    body: &mut Body,
    params: &mut Params,
    settings: &Settings,
    context: usize,
) -> Result<Vec<Prompt>, ApiError> {
    let tokenizer = |text: &str| -> Result<&Tokenizer, ApiError> {
        if is_far_too_long(text, settings, context)? {
            return Err(too_long(
                api,
                format!("a prompt of {} bytes is too long for the context of {context} tokens", text.len()),
            ));
        }
        settings.tokenizer.as_ref().ok_or_else(|| expected("prompt", "token ids, since the model has no tokenizer"))
    };
    if api == Api::Chat {
        let ids;
        (ids, params.expected) = messages::read(body, settings, context, params.skips_special)?;
        return Ok(vec![Prompt { ids, text: None }]);
    }
    let what = format!("a string, a list of token ids, or a list of 1 to {MOST_CHOICES} of either");
    let prompts = match std::mem::take(&mut body.prompt) {
        Given::Several(list) => list,
        one => vec![one],
    };
    let each = prompts.into_iter().map(|prompt| {
        let prompt = match prompt {
            Given::Text(text) => Prompt { ids: tokenizer(&text)?.encode(&text)?, text: Some(text) },
            Given::Ids(ids) => Prompt { ids, text: None },
            _ => return Err(expected("prompt", &what)),
        };
        // Check now, so that the remaining prompts are not tokenised in vain.
        match prompt.ids.len() {
            length if length > context => {
                Err(too_long(api, format!("{length} tokens of prompt do not fit the context of {context}")))
            }
            _ => Ok(prompt),
        }
    });
    each.collect()
}
