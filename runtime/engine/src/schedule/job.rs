//! The state of a request in flight.

use super::host_draw;
use crate::batch::{Draw, PAGE, Phase, Sequence};
use crate::cache::{Match, Scope, Table};
use crate::draft::Proposal;
use crate::grammar::{Guide, allows};
use crate::runner::Decoder;
use crate::{Config, Error, Event, Finish, Logprobs, Penalties, Request, Ticket};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use std::borrow::Cow;
use std::sync::Mutex;
use tilewright_jit::lock;

/// An arbitrary constant, so that a draft's seed differs from the seeds of neighbouring requests.
const DRAFT_STREAM: u64 = 0x6a09_e667_f3bc_c908;

/// A snapshot of a recurrent state costs a step, so it must save at least this many tokens.
const FEWEST_SAVED: usize = 64;

pub(crate) struct Job {
    pub ticket: Ticket,
    /// Its prompt has moved to `tokens`.
    request: Request,
    /// The prompt, and then what was generated.
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
    /// How many positions are in the KV cache, and the first position whose logits are still needed.
    pub past: usize,
    pub unanswered: usize,
    pub table: Table,
    /// The positions at which a step ends, so that its recurrent state can be cached there.
    pub stops: Vec<usize>,
    /// Whether its pending tokens are proposals that its recurrent state has yet to take in.
    pub is_behind: bool,
    pub scope: Scope,
    /// For a repeatable request, the ticket of the first request that was added together with it.
    pub group: Option<Ticket>,
    /// Whether it has a setting that the device's sampler lacks.
    pub draws_on_host: bool,
    /// It is updated while the step's batch borrows the job.
    guide: Option<Mutex<Guide>>,
    /// The draft's proposal for the next step.
    pub proposal: Proposal,
    /// A specific generator, because `StdRng` may give other numbers for a seed in its next version.
    random: Xoshiro256PlusPlus,
    /// The random number for the next token. Exactly one is drawn per token, so that a seed gives the same text however
    /// the tokens are split into steps.
    uniform: f32,
    /// A separate generator for the draft, so that drafting does not change the job's own random numbers.
    draft_random: Xoshiro256PlusPlus,
}

/// A token that a step gives a job, from one of its rows of logits.
pub(crate) struct Answer {
    pub row: usize,
    pub id: u32,
    pub logprobs: Option<Logprobs>,
}

impl Job {
    /// `first` is the ticket of the first request that was added together with this one.
    pub fn new(ticket: Ticket, first: Ticket, mut request: Request, batch_invariant: bool) -> Job {
        let group = request.repeatable.then_some(first);
        let tokens = std::mem::take(&mut request.prompt);
        let mut random = Xoshiro256PlusPlus::seed_from_u64(request.seed);
        let guide = request.grammar.take().map(|grammar| Mutex::new(Guide::new(&grammar)));
        // The device's mask overwrites the logits.
        let needs_raw_logits = request.logits || request.logprobs.is_some();
        Job {
            ticket,
            prompt_length: tokens.len(),
            past: 0,
            unanswered: if request.score_prompt { 0 } else { tokens.len() - 1 },
            table: Table::default(),
            stops: Vec::new(),
            is_behind: false,
            scope: Scope { salt: request.cache_salt, owner: group.filter(|_| !batch_invariant) },
            group,
            draws_on_host: request.penalties != Penalties::default()
                || !request.logit_bias.is_empty()
                || request.min_tokens > 0
                || (guide.is_some() && needs_raw_logits)
                || (request.min_p > 0.0 && request.temperature > 0.0),
            guide,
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

    /// Starts it after the prefix that the cache has. With `snapshots` it stops at two places that others may well start
    /// from: where it parts from what the cache knows, and at its prompt's last page.
    pub fn resume(&mut self, found: Match, snapshots: bool) {
        (self.past, self.is_behind) = (found.shared, false);
        self.stops.clear();
        for stop in [found.known, (self.prompt_length - 1) / PAGE * PAGE] {
            let is_worth_it = snapshots && stop >= self.stops.last().unwrap_or(&self.past) + FEWEST_SAVED;
            self.stops.extend(is_worth_it.then_some(stop));
        }
    }

    /// The most tokens that it can take in its next step.
    pub fn stride(&self) -> usize {
        self.stops.iter().find(|&&stop| stop > self.past).map_or(self.pending(), |stop| stop - self.past)
    }

    /// Whether this job is about to put in the prefix cache what `other`, which shares its prefix, would compute next:
    /// a page, or a snapshot.
    pub fn will_file_for(&self, other: &Job) -> bool {
        let is_due = |end: usize| other.past < end && end <= other.unanswered && self.past < end;
        let mut ends = self.stops.iter().copied().chain(self.table.state.is_none().then_some(other.past + PAGE));
        self.scope == other.scope && ends.any(|end| is_due(end) && self.tokens.starts_with(&other.tokens[..end]))
    }

    /// The temperature of the device's sampler. It is 0 for a job that samples on the host: the device then only checks
    /// the logits, and a draft proposes greedily.
    pub fn temperature(&self) -> f64 {
        if self.draws_on_host { 0.0 } else { self.request.temperature }
    }

    pub fn has_grammar(&self) -> bool {
        self.guide.is_some()
    }

    /// Computes its grammar's masks for a step. `rows` has `width` words for each of its rows of logits, and gets the
    /// masks if the device is to apply them. Returns whether it is.
    pub fn look_ahead(&self, rows: &mut [u32], width: usize, stop_tokens: &[u32]) -> bool {
        let Some(mut guide) = self.guide.as_ref().filter(|_| self.scoring() * width < rows.len()).map(lock) else {
            return false;
        };
        guide.look_ahead(&self.tokens[self.prompt_length..], &self.proposal.tokens[..self.proposal.depth], stop_tokens);
        if !self.draws_on_host {
            let rows = rows.chunks_mut(width).skip(self.scoring());
            rows.zip(&guide.masks).for_each(|(row, mask)| row.copy_from_slice(&mask[..width]));
        }
        !self.draws_on_host
    }

    /// How many more of its rows of logits only score the prompt.
    fn scoring(&self) -> usize {
        self.tokens.len() - 1 - self.unanswered
    }

    pub fn wants_proposals(&self) -> bool {
        self.request.proposals
    }

    pub fn draft_uniforms(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.draft_random.random()).collect()
    }

    /// How many proposals fit in its pages. It is 0 for the first token, so as not to delay it, and for the last, which
    /// needs none.
    pub fn room(&self, context: usize) -> usize {
        let made = self.tokens.len() - self.prompt_length;
        if made == 0 || made + 1 >= self.request.max_tokens {
            0
        } else {
            self.table.room().min(context) - self.tokens.len()
        }
    }

    /// The job's part of a step: its next `count` tokens, and then its proposals. The device's logits are not
    /// multiplied by the model's `scale`, so that is folded into the temperature.
    pub fn sequence(&self, count: usize, phase: Phase, scale: f64) -> Sequence<'_> {
        let Request { top_k, top_p, .. } = self.request;
        let (temperature, top_k) = ((self.temperature() / scale) as f32, top_k.min(i32::MAX as usize) as u32);
        let (top_p, is_masked) = (top_p as f32, self.has_grammar());
        let own = Draw { temperature, is_masked, top_k, top_p, uniform: self.uniform, ..Draw::default() };
        let mut draws = vec![own; (self.past + count).saturating_sub(self.unanswered)];
        let mut tokens = Cow::from(&self.tokens[self.past..][..count]);
        let proposed = &self.proposal.tokens[..self.proposal.depth];
        if !proposed.is_empty() {
            tokens.to_mut().extend(proposed);
            // Each row samples with the random number that its position would have had without a draft.
            let mut ahead = self.random.clone();
            draws.extend(proposed.iter().map(|_| Draw { uniform: ahead.random(), ..own }));
        }
        if let Some(sampled) = &self.proposal.sampled {
            for (row, draw) in draws.iter_mut().enumerate() {
                draw.proposed = proposed.get(row).map(|&token| (token, sampled.sources[row]));
                (draw.depth, draw.trial) = (row as u32, sampled.trials[row]);
            }
        }
        let Table { pages, state, .. } = &self.table;
        Sequence { phase, past: self.past, tokens, kept: count, pages, state: *state, draws }
    }

    /// Whether its next step is of one token, of which it needs no more than the id that the device samples.
    pub fn needs_only_ids(&self) -> bool {
        let reads_logits = self.draws_on_host || self.request.logits || self.request.logprobs.is_some();
        self.pending() == 1 && self.unanswered == self.past && self.request.max_tokens > 0 && !reads_logits
    }

    /// Whether no limit of length ends it at its next token.
    pub fn has_room_after_next(&self, context: usize) -> bool {
        self.tokens.len() + 1 < context && self.tokens.len() + 1 - self.prompt_length < self.request.max_tokens
    }

    /// Its part of the step after the next, whose token is not known yet.
    pub fn after_next(&self, scale: f64) -> Sequence<'_> {
        let mut sequence = self.sequence(1, Phase::Decode, scale);
        sequence.past += 1;
        sequence.draws[0].uniform = self.random.clone().random();
        sequence
    }

    /// Replaces `ids`, which the device sampled for this job's rows of the last step, by tokens sampled on the host.
    /// `logits` reads one of those rows.
    pub fn redraw(
        &self,
        ids: &mut [u32],
        config: &Config,
        logits: impl Fn(usize) -> Result<Vec<f32>, Error>,
    ) -> Result<(), Error> {
        let (prompt, generated) = self.tokens.split_at(self.prompt_length);
        let (mut generated, mut random, mut uniform) = (generated.to_vec(), self.random.clone(), self.uniform);
        let (mut proposed, scoring) = (self.proposal.tokens.iter(), self.scoring());
        // An id outside the vocabulary marks logits that are not finite.
        for (row, id) in
            ids.iter_mut().enumerate().skip(scoring).take_while(|(_, id)| (**id as usize) < config.vocabulary)
        {
            let mut logits = logits(row)?;
            for end in self.request.ends(&config.stop_tokens).filter(|_| generated.len() < self.request.min_tokens) {
                logits.get_mut(end as usize).into_iter().for_each(|logit| *logit = f32::NEG_INFINITY);
            }
            if let Some(mask) = self.guide.as_ref().map(lock).as_ref().and_then(|it| it.masks.get(row - scoring)) {
                let forbidden = logits.iter_mut().enumerate().filter(|(id, _)| !allows(mask, *id));
                forbidden.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
            }
            *id = host_draw::draw(&self.request, logits, prompt, &generated, uniform);
            if proposed.next() != Some(id) {
                break;
            }
            generated.push(*id);
            uniform = random.random();
        }
        Ok(())
    }

    /// For the job's row `ahead` of this step, which sampled `id`: the token whose log-probability is wanted, if any,
    /// and how many top tokens to report.
    pub fn wants_logprobs(&self, ahead: usize, id: u32) -> Option<(u32, usize)> {
        let scored =
            self.tokens.get(self.unanswered + ahead + 1).map(|&next| (next, self.request.logprobs.unwrap_or(0)));
        scored.or(self.request.logprobs.map(|count| (id, count)))
    }

    /// Consumes one sampled row of the last step. Returns the job's final event, if that row ends it.
    pub fn answer(
        &mut self,
        decoder: &Decoder,
        Answer { row, id, logprobs }: Answer,
        events: &mut Vec<(Ticket, Event)>,
    ) -> Result<Option<Event>, Error> {
        let (request, config) = (&self.request, &decoder.config);
        if let Some(Err(error)) = self.guide.as_ref().map(|guide| lock(guide).check()) {
            return Ok(Some(Event::Failed(error.to_string())));
        }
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
        let is_stop = request.ends(&config.stop_tokens).any(|end| end == id);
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
