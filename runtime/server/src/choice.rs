//! One choice of a request: turns the engine's events into pieces of text.

use crate::answer::{Parsers, Reader, Said};
use crate::error::ApiError;
use crate::messages::Expected;
use crate::params::{Api, Params};
use crate::prompts::Prompt;
use crate::stops::Stops;
use crate::worker::{Admission, Events};
use axum::http::StatusCode;
use futures_util::Stream;
use std::collections::VecDeque;
use tilewright_engine::{Event, Finish, Logprobs, TextStream, Tokenizer};

/// One increment of a choice's output.
#[derive(Default)]
pub struct Piece {
    pub index: usize,
    pub said: Said,
    /// In the first piece after the choice has joined the batch.
    pub admission: Option<Admission>,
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
    /// How many more tokens must come before a stop string counts.
    unstoppable: usize,
    reader: Option<Reader>,
    /// If the stream keeps special tokens only for the reader: what tells its markers from the others.
    sieve: Option<(Tokenizer, Parsers)>,
    hides_reasoning: bool,
}

pub fn id_text(id: u32) -> String {
    format!("{id} ")
}

fn plain(content: String) -> Said {
    Said { content, ..Said::default() }
}

/// The stop strings that are special tokens. They are matched by id, because they produce no text.
fn special_stops(tokenizer: &Tokenizer, stops: &[String]) -> Vec<u32> {
    let lone = |stop: &String| <[u32; 1]>::try_from(tokenizer.encode_rendered(stop).ok()?).ok();
    stops.iter().filter_map(lone).flatten().filter(|&id| tokenizer.is_special(id)).collect()
}

impl Text {
    pub fn new(api: Api, prompt: &Prompt, params: &Params, tokenizer: Option<&Tokenizer>) -> Text {
        let (reader, Expected { parsers, continues, hides_reasoning, .. }) =
            (params.expected.reader(), &params.expected);
        let before = if api == Api::Chat && !continues { &[][..] } else { &prompt.ids };
        let sieve = tokenizer.filter(|_| params.skips_special && reader.is_some()).map(|it| (it.clone(), *parsers));
        Text {
            stream: tokenizer.map(|it| it.stream(before, params.skips_special && sieve.is_none())),
            unstoppable: params.request.min_tokens,
            hides_reasoning: *hides_reasoning,
            reader,
            sieve,
            special_stops: tokenizer
                .filter(|_| params.skips_special)
                .map_or_else(Vec::new, |it| special_stops(it, &params.stops)),
            stops: Stops::new(params.stops.clone()),
        }
    }

    /// What can be shown after a token, and whether a stop string or the last allowed call has ended the text.
    pub fn push(&mut self, id: u32) -> Result<(Said, bool), ApiError> {
        let may_stop = self.unstoppable == 0;
        self.unstoppable = self.unstoppable.saturating_sub(1);
        if may_stop && self.special_stops.contains(&id) {
            return Ok((self.finish()?.0, true));
        }
        if self.sieve.as_ref().is_some_and(|(it, parsers)| it.is_special(id) && !parsers.needs(&it.decode(&[id]))) {
            return Ok(Default::default());
        }
        let text = self.stream.as_mut().map_or_else(|| Ok(id_text(id)), |stream| stream.push(id))?;
        let (text, is_stopped) = if may_stop { self.stops.push(&text) } else { (text, false) };
        Ok((self.read(text, is_stopped), is_stopped || self.reader.as_ref().is_some_and(Reader::is_done)))
    }

    /// The same once no more tokens will come.
    fn finish(&mut self) -> Result<(Said, bool), ApiError> {
        let rest = self.stream.take().map(TextStream::finish).transpose()?.unwrap_or_default();
        let (text, is_stopped) = self.stops.push(&rest);
        let text = text + &self.stops.finish();
        Ok((self.read(text, true), is_stopped))
    }

    fn read(&mut self, text: String, is_last: bool) -> Said {
        let Some(reader) = &mut self.reader else { return plain(text) };
        let mut said = reader.push(&text);
        if is_last {
            said.append(reader.finish());
        }
        if self.hides_reasoning {
            said.reasoning.clear();
        }
        said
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
            said: plain(
                prompt.text.clone().unwrap_or_else(|| tokenizer.map_or_else(spelled, |it| it.decode(&prompt.ids))),
            ),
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
        let event = self.events.next().await?;
        piece.admission = self.events.take_admission();
        match event {
            Event::Scored(logprobs) => piece.tokens.extend(self.unscored.pop_front().map(|id| (id, Some(logprobs)))),
            Event::Token { id, is_stop, logprobs, .. } => {
                piece.generated = 1;
                piece.tokens.extend(logprobs.map(|logprobs| (id, Some(logprobs))));
                if !is_stop {
                    (piece.said, is_stopped) = self.text.push(id)?;
                }
            }
            Event::Proposed(_) => {}
            Event::Finished(finish) => {
                piece.finish = Some(if finish == Finish::Stop { "stop" } else { "length" });
                (piece.said, is_stopped) = self.text.finish()?;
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
        self.said == Said::default() && self.tokens.is_empty() && self.finish.is_none()
    }

    pub fn append(&mut self, next: Piece) {
        self.said.append(next.said);
        self.tokens.extend(next.tokens);
        self.finish = next.finish;
    }
}
