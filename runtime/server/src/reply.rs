//! The answer to a request, as one object or as server-sent events.

use crate::choice::{Choice, Piece, id_text};
use crate::error::{ApiError, json_response};
use crate::params::{Api, Params};
use crate::server::{App, now};
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use serde_json::{Map, Value, json};
use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Instant;
use tilewright_engine::Logprobs;

pub struct Reply {
    app: Arc<App>,
    api: Api,
    params: Params,
    pieces: SelectAll<BoxStream<'static, Result<Piece, ApiError>>>,
    id: String,
    created: u64,
    arrived: Instant,
    prompt_tokens: usize,
    completion_tokens: usize,
    /// For each choice, how many characters its tokens have had so far; `None` until it is first written.
    offsets: Vec<Option<usize>>,
    _open: Arc<()>,
}

impl Reply {
    pub fn new(
        app: Arc<App>,
        api: Api,
        params: Params,
        choices: Vec<Choice>,
        prompt_tokens: usize,
        arrived: Instant,
    ) -> Reply {
        let prefix = if api == Api::Chat { "chatcmpl" } else { "cmpl" };
        Reply {
            id: format!("{prefix}-{:016x}", RandomState::new().hash_one(())),
            created: now(),
            offsets: vec![None; choices.len()],
            pieces: choices.into_iter().map(|choice| choice.pieces().boxed()).collect(),
            completion_tokens: 0,
            _open: app.replies.clone(),
            app,
            api,
            params,
            arrived,
            prompt_tokens,
        }
    }

    pub async fn respond(mut self) -> Result<Response, ApiError> {
        if self.params.stream {
            let events = stream::unfold(Some(self), |reply| async {
                let mut reply = reply?;
                let (data, goes_on) = reply.next_events().await;
                let text: String = data.iter().map(|data| format!("data: {data}\n\n")).collect();
                Some((
                    Ok::<_, Infallible>(if goes_on { text } else { text + "data: [DONE]\n\n" }),
                    goes_on.then_some(reply),
                ))
            });
            let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
            return Ok((headers, Body::from_stream(events)).into_response());
        }
        let mut wholes: Vec<_> = (0..self.offsets.len()).map(|index| Piece { index, ..Piece::default() }).collect();
        while let Some(piece) = self.next().await? {
            wholes[piece.index].append(piece);
        }
        let choices = wholes.iter().map(|whole| self.choice(whole)).collect();
        Ok(json_response(&self.object(choices, true)))
    }

    async fn next(&mut self) -> Result<Option<Piece>, ApiError> {
        while let Some(piece) = self.pieces.next().await.transpose()? {
            if self.completion_tokens == 0 && piece.generated > 0 {
                self.app.metrics.first_token(self.arrived.elapsed());
            }
            self.completion_tokens += piece.generated;
            if !piece.is_empty() {
                return Ok(Some(piece));
            }
        }
        Ok(None)
    }

    /// What to send next, and whether there will be more.
    async fn next_events(&mut self) -> (Option<Value>, bool) {
        match self.next().await {
            Ok(Some(piece)) => {
                let choice = self.choice(&piece);
                (Some(self.object(vec![choice], self.params.running_usage)), true)
            }
            Ok(None) => (self.params.stream_usage.then(|| self.object(Vec::new(), true)), false),
            Err(error) => (Some(error.body()), false),
        }
    }

    fn object(&self, choices: Vec<Value>, has_usage: bool) -> Value {
        let kind = match (self.api, self.params.stream) {
            (Api::Chat, true) => "chat.completion.chunk",
            (Api::Chat, false) => "chat.completion",
            (Api::Completions, _) => "text_completion",
        };
        let (prompt, completion) = (self.prompt_tokens, self.completion_tokens);
        let usage =
            || json!({ "prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion });
        json!({
            "id": self.id, "object": kind, "created": self.created, "model": self.app.settings.name,
            "choices": choices, "usage": has_usage.then(usage),
        })
    }

    fn choice(&mut self, piece: &Piece) -> Value {
        let is_first = self.offsets[piece.index].is_none();
        let mut offset = self.offsets[piece.index].unwrap_or(0);
        let logprobs = self.params.request.logprobs.map(|_| match self.api {
            Api::Chat => self.chat_logprobs(piece),
            Api::Completions => self.completion_logprobs(piece, &mut offset),
        });
        self.offsets[piece.index] = Some(offset);
        let (field, content) = match (self.api, self.params.stream) {
            (Api::Completions, _) => ("text", json!(piece.text)),
            (Api::Chat, false) => ("message", json!({ "role": "assistant", "content": piece.text })),
            (Api::Chat, true) if is_first => ("delta", json!({ "role": "assistant", "content": piece.text })),
            (Api::Chat, true) => ("delta", json!({ "content": piece.text })),
        };
        json!({ "index": piece.index, field: content, "logprobs": logprobs, "finish_reason": piece.finish })
    }

    fn bytes(&self, id: u32) -> Vec<u8> {
        self.app.settings.tokenizer.as_ref().map_or_else(|| id_text(id).into_bytes(), |tokenizer| tokenizer.bytes(id))
    }

    /// The entries for a token and for the top tokens at its position. Different tokens get different names.
    fn entries(&self, id: u32, logprobs: Option<&Logprobs>) -> (Entry, Vec<Entry>) {
        let entry = |id, logprob| {
            let bytes = self.bytes(id);
            Entry { name: token_name(id, &bytes), logprob, bytes }
        };
        let (own, mut top) = (entry(id, logprobs.map(|it| it.chosen)), Vec::<Entry>::new());
        for &(other, logprob) in logprobs.iter().flat_map(|it| &it.top) {
            let mut entry = entry(other, Some(logprob));
            // A vocabulary with byte fallback has two tokens for each ASCII letter.
            if other != id && top.iter().chain([&own]).any(|it| it.name == entry.name) {
                entry.name = token_name(other, &[]);
            }
            top.push(entry);
        }
        (own, top)
    }

    fn chat_logprobs(&self, piece: &Piece) -> Value {
        let object = |it: Entry| json!({ "token": it.name, "logprob": it.logprob, "bytes": it.bytes });
        let each = piece.tokens.iter().map(|(id, logprobs)| {
            let (own, top) = self.entries(*id, logprobs.as_ref());
            let mut own = object(own);
            own["top_logprobs"] = top.into_iter().map(object).collect();
            own
        });
        json!({ "content": each.collect::<Vec<_>>() })
    }

    fn completion_logprobs(&self, piece: &Piece, offset: &mut usize) -> Value {
        let (mut tokens, mut chosen, mut tops, mut offsets) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (id, logprobs) in &piece.tokens {
            let (own, top) = self.entries(*id, logprobs.as_ref());
            offsets.push(*offset);
            // A character is counted in the token that holds its first byte.
            *offset += own.bytes.iter().filter(|&byte| byte & 0xC0 != 0x80).count();
            tokens.push(own.name);
            chosen.push(own.logprob);
            let top = top.into_iter().map(|it| (it.name, json!(it.logprob)));
            tops.push(logprobs.as_ref().map(|_| Map::from_iter(top)));
        }
        json!({ "tokens": tokens, "token_logprobs": chosen, "top_logprobs": tops, "text_offset": offsets })
    }
}

/// A token in a list of log-probabilities.
struct Entry {
    name: String,
    /// The first token of a prompt has none.
    logprob: Option<f32>,
    bytes: Vec<u8>,
}

/// A token's name: its text if that is valid UTF-8, and otherwise its bytes. A token with no bytes is named by its id.
fn token_name(id: u32, bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok("") => format!("token_id:{id}"),
        Ok(text) => text.into(),
        Err(_) => bytes.iter().fold("bytes:".into(), |name, byte| format!("{name}\\x{byte:02x}")),
    }
}
