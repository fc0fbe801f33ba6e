//! One choice of a request: turns the engine's events into pieces of text.

use crate::error::ApiError;
use crate::params::{Api, Params};
use crate::prompts::Prompt;
use crate::stops::Stops;
use crate::worker::Events;
use axum::http::StatusCode;
use futures_util::Stream;
use std::collections::VecDeque;
use tilewright_engine::{Event, Finish, Logprobs, TextStream, Tokenizer};

/// One increment of a choice's output.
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
    text: Text,
    /// The prompt, if it is to be echoed, and its tokens whose scores are still to come.
    echo: Option<Piece>,
    unscored: VecDeque<u32>,
}

/// A choice's text, up to its first stop string.
pub struct Text {
    /// Without a tokenizer, a token's text is its id.
    stream: Option<TextStream>,
    stops: Stops,
    special_stops: Vec<u32>,
}

pub fn id_text(id: u32) -> String {
    format!("{id} ")
}

/// The stop strings that are special tokens. They are matched by id, because they produce no text.
fn special_stops(tokenizer: &Tokenizer, stops: &[String]) -> Vec<u32> {
    let lone = |stop: &String| <[u32; 1]>::try_from(tokenizer.encode_rendered(stop).ok()?).ok();
    stops.iter().filter_map(lone).flatten().filter(|&id| tokenizer.is_special(id)).collect()
}

impl Text {
    pub fn new(api: Api, prompt: &Prompt, params: &Params, tokenizer: Option<&Tokenizer>) -> Text {
        let before = if api == Api::Chat { &[][..] } else { &prompt.ids };
        Text {
            stream: tokenizer.map(|it| it.stream(before, params.skips_special)),
            special_stops: tokenizer
                .filter(|_| params.skips_special)
                .map_or_else(Vec::new, |it| special_stops(it, &params.stops)),
            stops: Stops::new(params.stops.clone()),
        }
    }

    /// The text that can be shown after a token, and whether a stop string has ended it.
    pub fn push(&mut self, id: u32) -> Result<(String, bool), ApiError> {
        if self.special_stops.contains(&id) {
            return Ok((self.finish()?.0, true));
        }
        let text = self.stream.as_mut().map_or_else(|| Ok(id_text(id)), |stream| stream.push(id))?;
        Ok(self.stops.push(&text))
    }

    /// The same once no more tokens will come.
    fn finish(&mut self) -> Result<(String, bool), ApiError> {
        let rest = self.stream.take().map(TextStream::finish).transpose()?.unwrap_or_default();
        let (text, is_stopped) = self.stops.push(&rest);
        Ok((text + &self.stops.finish(), is_stopped))
    }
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
        Choice { index, events, text: Text::new(api, prompt, params, tokenizer), echo, unscored }
    }

    /// The stream of its pieces, up to a final one or an error. The engine's request ends with the stream.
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
        let mut is_stopped = false;
        match self.events.next().await? {
            Event::Scored(logprobs) => piece.tokens.extend(self.unscored.pop_front().map(|id| (id, Some(logprobs)))),
            Event::Token { id, is_stop, logprobs, .. } => {
                piece.generated = 1;
                piece.tokens.extend(logprobs.map(|logprobs| (id, Some(logprobs))));
                if !is_stop {
                    (piece.text, is_stopped) = self.text.push(id)?;
                }
            }
            Event::Proposed(_) => {}
            Event::Finished(finish) => {
                piece.finish = Some(if finish == Finish::Stop { "stop" } else { "length" });
                (piece.text, is_stopped) = self.text.finish()?;
            }
            Event::Failed(why) => return Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, why)),
        }
        if is_stopped {
            piece.finish = Some("stop");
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
