//! A request under way.

use crate::batch::{Draw, PAGE, Role, Sequence};
use crate::decoder::Decoder;
use crate::draft::Proposal;
use crate::pages::Table;
use crate::{Error, Event, Finish, Logprobs, Request, Ticket};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use std::borrow::Cow;

/// Any bits, so that a draft's seed is not that of a request nearby.
const DRAFT_STREAM: u64 = 0x6a09_e667_f3bc_c908;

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
    /// For the next step.
    pub proposal: Proposal,
    /// Named, since `StdRng` may give other numbers for a seed in its next version.
    random: Xoshiro256PlusPlus,
    /// For the next token. One is drawn for each token, so that a seed gives the same however steps fall.
    uniform: f32,
    /// What a draft takes comes from here, so that it leaves those as they are.
    draft_random: Xoshiro256PlusPlus,
}

/// A token that a step gives a job, from one of its rows of logits.
pub(crate) struct Answer {
    pub row: usize,
    pub id: u32,
    pub logprobs: Option<Logprobs>,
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
            proposal: Proposal::default(),
            draft_random: Xoshiro256PlusPlus::seed_from_u64(request.seed ^ DRAFT_STREAM),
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

    /// Whether it has yet to file the page that `other`, which starts alike, would compute next.
    pub fn will_file_for(&self, other: &Job) -> bool {
        let end = other.past + PAGE;
        end <= other.unanswered && self.past < end && self.tokens.starts_with(&other.tokens[..end])
    }

    pub fn temperature(&self) -> f32 {
        self.request.temperature as f32
    }

    pub fn wants_proposals(&self) -> bool {
        self.request.proposals
    }

    pub fn draft_uniforms(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.draft_random.random()).collect()
    }

    /// How many proposals its pages have room for. Its first token waits for none, and its last has no use for any.
    pub fn room(&self, context: usize) -> usize {
        let made = self.tokens.len() - self.prompt_length;
        if made == 0 || made + 1 >= self.request.max_tokens {
            0
        } else {
            (self.table.pages.len() * PAGE).min(context) - self.tokens.len()
        }
    }

    /// Its next `count` tokens, and then its proposals. The device's logits lack the model's `scale`, so the
    /// temperature takes it up.
    pub fn sequence(&self, count: usize, scale: f64) -> Sequence<'_> {
        let Request { temperature, top_k, top_p, .. } = self.request;
        let (temperature, top_k) = ((temperature / scale) as f32, top_k.min(i32::MAX as usize) as u32);
        let own = Draw { temperature, top_k, top_p: top_p as f32, uniform: self.uniform, ..Draw::default() };
        let mut draws = vec![own; (self.past + count).saturating_sub(self.unanswered)];
        let mut tokens = Cow::from(&self.tokens[self.past..][..count]);
        let proposed = &self.proposal.tokens[..self.proposal.depth];
        if !proposed.is_empty() {
            tokens.to_mut().extend(proposed);
            // Each row draws with the number that its position would have had in a step of its own.
            let mut ahead = self.random.clone();
            draws.extend(proposed.iter().map(|_| Draw { uniform: ahead.random(), ..own }));
        }
        if let Some(sampled) = &self.proposal.sampled {
            for (row, draw) in draws.iter_mut().enumerate() {
                draw.proposed = proposed.get(row).map(|&token| (token, sampled.sources[row]));
                (draw.depth, draw.trial) = (row as u32, sampled.trials[row]);
            }
        }
        let role = if count == 1 { Role::Decoder } else { Role::Reader };
        Sequence { role, past: self.past, tokens, pages: &self.table.pages, draws }
    }

    /// For its answer `ahead` of the next, which is `id`: the token whose log-probability it wants, if it wants one, and
    /// of how many of the likeliest.
    pub fn wants_logprobs(&self, ahead: usize, id: u32) -> Option<(u32, usize)> {
        let scored =
            self.tokens.get(self.unanswered + ahead + 1).map(|&next| (next, self.request.logprobs.unwrap_or(0)));
        scored.or(self.request.logprobs.map(|count| (id, count)))
    }

    /// Takes an answer of the last step. Gives its last event, if that ends it.
    pub fn answer(
        &mut self,
        decoder: &Decoder,
        Answer { row, id, logprobs }: Answer,
        events: &mut Vec<(Ticket, Event)>,
    ) -> Result<Option<Event>, Error> {
        let (request, config) = (&self.request, &decoder.config);
        if id as usize >= config.vocabulary {
            let cure = if config.elem == tilewright_ir::Elem::F16 { ", which `--dtype bf16` avoids" } else { "" };
            let why = format!(
                "a logit is not finite: either a weight is not, or an activation overflows {}{cure}",
                config.elem
            );
            return Ok(Some(Event::Failed(why)));
        }
        self.unanswered += 1;
        if self.unanswered < self.tokens.len() {
            events.extend(logprobs.map(|scored| (self.ticket, Event::Scored(scored))));
            return Ok(None);
        }
        if request.max_tokens == 0 {
            return Ok(Some(Event::Finished(Finish::Length)));
        }
        let logits = request.logits.then(|| decoder.logits()(row)).transpose()?;
        let is_stop = !request.ignore_eos && config.stop_tokens.contains(&id);
        events.push((self.ticket, Event::Token { id, is_stop, logprobs, logits }));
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
