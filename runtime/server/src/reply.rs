//! The answer to a request, as one object or as server-sent events.

use crate::answer::Said;
use crate::choice::{Choice, Piece, id_text};
use crate::error::{ApiError, json_response};
use crate::journal::{Record, random_id};
use crate::params::{Api, Params};
use crate::server::{App, now};
use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use serde_json::{Map, Value, json};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tilewright_engine::Logprobs;

/// While a long call is held back, a stream sends an empty event this often, so that no proxy closes it.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);

/// How far a choice has got.
#[derive(Clone, Default)]
struct Progress {
    /// How many characters its tokens have had; `None` until it is first written.
    offset: Option<usize>,
    last_token: Option<Instant>,
    /// How many calls it has made, and how many of them have been written.
    calls: usize,
    written_calls: usize,
    finish: Option<&'static str>,
}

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
    cached_tokens: usize,
    progress: Vec<Progress>,
    record: Arc<Record>,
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
        record: Arc<Record>,
    ) -> Reply {
        let prefix = if api == Api::Chat { "chatcmpl" } else { "cmpl" };
        Reply {
            id: format!("{prefix}-{}", record.id),
            created: now(),
            progress: vec![Progress::default(); choices.len()],
            cached_tokens: 0,
            record,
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
        let mut wholes: Vec<_> = (0..self.progress.len()).map(|index| Piece { index, ..Piece::default() }).collect();
        while let Some(piece) = self.next().await? {
            wholes[piece.index].append(piece);
        }
        let choices = wholes.iter().map(|whole| self.choice(whole)).collect();
        Ok(json_response(&self.object(choices, true)))
    }

    async fn next(&mut self) -> Result<Option<Piece>, ApiError> {
        let start = Instant::now();
        while let Some(mut piece) = self.pieces.next().await.transpose()? {
            self.count(&mut piece);
            if !piece.is_empty() || start.elapsed() > LONGEST_SILENCE {
                return Ok(Some(piece));
            }
        }
        Ok(None)
    }

    /// Adds a piece to the usage and the metrics, and settles its reason to finish.
    fn count(&mut self, piece: &mut Piece) {
        let (metrics, progress, now) = (&self.app.metrics, &mut self.progress[piece.index], Instant::now());
        if let Some(admission) = piece.admission.take() {
            metrics.waited(admission.waited);
            // A prompt counts once, however many choices it has.
            if piece.index.is_multiple_of(self.params.n) {
                self.cached_tokens += admission.cached_tokens;
            }
            if piece.index == 0 {
                self.record.note("queue_seconds", admission.waited.as_secs_f64());
            }
        }
        if piece.generated > 0 {
            if self.completion_tokens == 0 {
                metrics.first_token(now - self.arrived);
                self.record.note("first_token_seconds", (now - self.arrived).as_secs_f64());
            }
            progress.last_token.replace(now).into_iter().for_each(|last| metrics.next_token(now - last));
            self.completion_tokens += piece.generated;
        }
        progress.calls += piece.said.calls.len();
        if piece.finish == Some("stop") && progress.calls > 0 {
            piece.finish = Some("tool_calls");
        }
        progress.finish = piece.finish;
    }

    /// What to send next, and whether there will be more.
    async fn next_events(&mut self) -> (Option<Value>, bool) {
        match self.next().await {
            Ok(Some(piece)) => {
                let choice = self.choice(&piece);
                (Some(self.object(vec![choice], self.params.running_usage)), true)
            }
            Ok(None) => (self.params.stream_usage.then(|| self.object(Vec::new(), true)), false),
            Err(error) => {
                self.record.note("status", error.status().as_u16());
                (Some(error.body()), false)
            }
        }
    }

    fn object(&self, choices: Vec<Value>, has_usage: bool) -> Value {
        let kind = match (self.api, self.params.stream) {
            (Api::Chat, true) => "chat.completion.chunk",
            (Api::Chat, false) => "chat.completion",
            (Api::Completions, _) => "text_completion",
        };
        let (prompt, completion) = (self.prompt_tokens, self.completion_tokens);
        let usage = || {
            json!({
                "prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion,
                "prompt_tokens_details": { "cached_tokens": self.cached_tokens },
            })
        };
        json!({
            "id": self.id, "object": kind, "created": self.created, "model": self.app.settings.name,
            "choices": choices, "usage": has_usage.then(usage),
        })
    }

    fn choice(&mut self, piece: &Piece) -> Value {
        let is_first = self.progress[piece.index].offset.is_none();
        let mut offset = self.progress[piece.index].offset.unwrap_or(0);
        let logprobs = self.params.request.logprobs.map(|_| match self.api {
            Api::Chat => self.chat_logprobs(piece),
            Api::Completions => self.completion_logprobs(piece, &mut offset),
        });
        self.progress[piece.index].offset = Some(offset);
        let (field, content) = match (self.api, self.params.stream) {
            (Api::Completions, _) => ("text", json!(piece.said.content)),
            (Api::Chat, false) => ("message", self.message(piece, true)),
            (Api::Chat, true) => ("delta", self.message(piece, is_first)),
        };
        json!({ "index": piece.index, field: content, "logprobs": logprobs, "finish_reason": piece.finish })
    }

    fn message(&mut self, piece: &Piece, has_role: bool) -> Value {
        let Said { reasoning, content, calls } = &piece.said;
        let mut message = if has_role { json!({ "role": "assistant" }) } else { json!({}) };
        message["content"] = json!((calls.is_empty() || !content.is_empty()).then_some(content));
        if !reasoning.is_empty() {
            // Clients know it by one name or the other.
            (message["reasoning_content"], message["reasoning"]) = (json!(reasoning), json!(reasoning));
        }
        let is_short = self.params.expected.parsers.calls.is_some_and(|it| it.has_short_ids);
        let new_id = || if is_short { random_id(9) } else { format!("call_{}", random_id(24)) };
        let written = &mut self.progress[piece.index].written_calls;
        let each = (*written..).zip(calls).map(|(index, call)| {
            let function = json!({ "name": call.name, "arguments": call.arguments });
            let mut call =
                json!({ "id": call.id.clone().unwrap_or_else(new_id), "type": "function", "function": function });
            if self.params.stream {
                call["index"] = index.into();
            }
            call
        });
        if !calls.is_empty() {
            message["tool_calls"] = each.collect();
        }
        *written += calls.len();
        message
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

impl Drop for Reply {
    fn drop(&mut self) {
        self.record.note("prompt_tokens", self.prompt_tokens);
        self.record.note("cached_tokens", self.cached_tokens);
        self.record.note("completion_tokens", self.completion_tokens);
        self.record.note("finish_reasons", Value::from_iter(self.progress.iter().map(|it| it.finish)));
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
