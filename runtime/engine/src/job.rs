//! A request under way.

use crate::batch::{Draw, Sequence};
use crate::decoder::Decoder;
use crate::pages::Table;
use crate::{Error, Event, Finish, Logprobs, Request, Ticket};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

pub(crate) struct Job {
    pub ticket: Ticket,
    /// Its prompt has moved to `tokens`.
    request: Request,
    /// The prompt, and then what was generated.
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
    /// How many positions are in the cache, and the first whose logits are still needed.
    pub past: usize,
    pub unanswered: usize,
    pub table: Table,
    /// Named, since `StdRng` may give other numbers for a seed in its next version.
    random: Xoshiro256PlusPlus,
    /// For the next token. One is drawn for each token, so that a seed gives the same however steps fall.
    uniform: f32,
}

impl Job {
    pub fn new(ticket: Ticket, mut request: Request) -> Job {
        let tokens = std::mem::take(&mut request.prompt);
        let mut random = Xoshiro256PlusPlus::seed_from_u64(request.seed);
        Job {
            ticket,
            prompt_length: tokens.len(),
            past: 0,
            unanswered: if request.score_prompt { 0 } else { tokens.len() - 1 },
            table: Table::default(),
            uniform: random.random(),
            random,
            tokens,
            request,
        }
    }

    /// How many of its tokens are not in the cache.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.past
    }

    /// Its next `count` tokens. The device's logits lack the model's `scale`, so the temperature takes it up.
    pub fn sequence(&self, count: usize, scale: f64) -> Sequence<'_> {
        let Request { temperature, top_k, top_p, .. } = self.request;
        let top_k = top_k.min(i32::MAX as usize) as u32;
        Sequence {
            past: self.past,
            tokens: &self.tokens[self.past..][..count],
            pages: &self.table.pages,
            answers: (self.past + count).saturating_sub(self.unanswered),
            draw: Draw { temperature: (temperature / scale) as f32, top_k, top_p: top_p as f32, uniform: self.uniform },
        }
    }

    /// Takes the answer in row `row` of the last step. Gives its last event, if that ends it.
    pub fn answer(
        &mut self,
        decoder: &Decoder,
        row: usize,
        drawn: Option<u32>,
        events: &mut Vec<(Ticket, Event)>,
    ) -> Result<Option<Event>, Error> {
        let (request, config) = (&self.request, &decoder.config);
        let Some(id) = drawn else {
            let cure = if config.elem == tilewright_ir::Elem::F16 { ", which `--dtype bf16` avoids" } else { "" };
            let why = format!(
                "a logit is not finite: either a weight is not, or an activation overflows {}{cure}",
                config.elem
            );
            return Ok(Some(Event::Failed(why)));
        };
        self.unanswered += 1;
        if let Some(&next) = self.tokens.get(self.unanswered) {
            let scored = Logprobs::new(&decoder.logits(row)?, next, request.logprobs.unwrap_or(0));
            events.push((self.ticket, Event::Scored(scored)));
            return Ok(None);
        }
        if request.max_tokens == 0 {
            return Ok(Some(Event::Finished(Finish::Length)));
        }
        let logits = (request.logits || request.logprobs.is_some()).then(|| decoder.logits(row)).transpose()?;
        let logprobs = logits.as_ref().zip(request.logprobs).map(|(logits, count)| Logprobs::new(logits, id, count));
        let is_stop = !request.ignore_eos && config.stop_tokens.contains(&id);
        events.push((self.ticket, Event::Token { id, is_stop, logprobs, logits: logits.filter(|_| request.logits) }));
        self.tokens.push(id);
        self.uniform = self.random.random();
        let ends = [
            (is_stop, Finish::Stop),
            (self.tokens.len() - self.prompt_length == request.max_tokens, Finish::Length),
            (self.tokens.len() == decoder.limits.context, Finish::Context),
        ];
        Ok(ends.into_iter().find(|(holds, _)| *holds).map(|(_, finish)| Event::Finished(finish)))
    }
}
