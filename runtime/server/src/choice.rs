//! One of a request's answers, from the engine's events to pieces of text.

use crate::error::ApiError;
use crate::params::{Api, Params};
use crate::prompts::Prompt;
use crate::stops::Stops;
use crate::worker::Events;
use axum::http::StatusCode;
use futures_util::Stream;
use std::collections::VecDeque;
use tilewright_engine::{Event, Finish, Logprobs, TextStream, Tokenizer};

/// What a choice adds to its answer.
#[derive(Default)]
pub struct Piece {
    pub index: usize,
    pub text: String,
    /// If log-probabilities were asked for. The first token of a prompt has none.
    pub tokens: Vec<(u32, Option<Logprobs>)>,
    pub generated: usize,
    pub finish: Option<&'static str>,
}

pub struct Choice {
    index: usize,
    events: Events,
    /// Without a tokenizer, a token's text is its id.
    text: Option<TextStream>,
    stops: Stops,
    special_stops: Vec<u32>,
    /// The prompt, if it is to be echoed, and its tokens whose scores are still to come.
    echo: Option<Piece>,
    unscored: VecDeque<u32>,
}

pub fn id_text(id: u32) -> String {
    format!("{id} ")
}

/// The special tokens that are among the stop strings, and have no text to be matched.
fn special_stops(tokenizer: &Tokenizer, stops: &[String]) -> Vec<u32> {
    let lone = |stop: &String| <[u32; 1]>::try_from(tokenizer.encode_rendered(stop).ok()?).ok();
    stops.iter().filter_map(lone).flatten().filter(|&id| tokenizer.is_special(id)).collect()
}

impl Choice {
    pub fn new(
        index: usize,
        events: Events,
        api: Api,
        prompt: &Prompt,
        params: &Params,
        tokenizer: Option<&Tokenizer>,
    ) -> Choice {
        let mut unscored: VecDeque<_> = prompt.ids.iter().copied().filter(|_| params.request.score_prompt).collect();
        let spelled = || prompt.ids.iter().map(|&id| id_text(id)).collect();
        let echo = params.echo.then(|| Piece {
            index,
            text: prompt.text.clone().unwrap_or_else(|| tokenizer.map_or_else(spelled, |it| it.decode(&prompt.ids))),
            tokens: Vec::from_iter(unscored.pop_front().map(|first| (first, None))),
            ..Piece::default()
        });
        Choice {
            index,
            events,
            text: tokenizer.map(|it| it.stream(if api == Api::Chat { &[] } else { &prompt.ids }, params.skips_special)),
            special_stops: tokenizer
                .filter(|_| params.skips_special)
                .map_or_else(Vec::new, |it| special_stops(it, &params.stops)),
            stops: Stops::new(params.stops.clone()),
            echo,
            unscored,
        }
    }

    /// Its pieces, up to one that finishes it or an error. The engine's request ends with them.
    pub fn pieces(self) -> impl Stream<Item = Result<Piece, ApiError>> {
        futures_util::stream::unfold(Some(self), |choice| async {
            let mut choice = choice?;
            let piece = choice.next().await;
            let goes_on = piece.as_ref().is_ok_and(|piece| piece.finish.is_none());
            Some((piece, goes_on.then_some(choice)))
        })
    }

    async fn next(&mut self) -> Result<Piece, ApiError> {
        if let Some(echo) = self.echo.take() {
            return Ok(echo);
        }
        let mut piece = Piece { index: self.index, ..Piece::default() };
        let text = match self.events.next().await? {
            Event::Scored(logprobs) => {
                piece.tokens.extend(self.unscored.pop_front().map(|id| (id, Some(logprobs))));
                String::new()
            }
            Event::Token { id, is_stop, logprobs, .. } => {
                piece.generated = 1;
                piece.tokens.extend(logprobs.map(|logprobs| (id, Some(logprobs))));
                match &mut self.text {
                    _ if is_stop => String::new(),
                    _ if self.special_stops.contains(&id) => {
                        piece.finish = Some("stop");
                        self.text.take().map(TextStream::finish).transpose()?.unwrap_or_default()
                    }
                    Some(stream) => stream.push(id)?,
                    None => id_text(id),
                }
            }
            Event::Proposed(_) => String::new(),
            Event::Finished(finish) => {
                piece.finish = Some(if finish == Finish::Stop { "stop" } else { "length" });
                self.text.take().map(TextStream::finish).transpose()?.unwrap_or_default()
            }
            Event::Failed(why) => return Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, why)),
        };
        let is_stopped;
        (piece.text, is_stopped) = self.stops.push(&text);
        if is_stopped {
            piece.finish = Some("stop");
        } else if piece.finish.is_some() {
            piece.text += &self.stops.finish();
        }
        Ok(piece)
    }
}

impl Piece {
    /// Whether a client would learn nothing from it.
    pub fn is_empty(&self) -> bool {
        self.text.is_empty() && self.tokens.is_empty() && self.finish.is_none()
    }

    pub fn append(&mut self, next: Piece) {
        self.text += &next.text;
        self.tokens.extend(next.tokens);
        self.finish = next.finish;
    }
}
