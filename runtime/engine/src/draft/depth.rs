//! Chooses how many proposals each step verifies: the number that maximises tokens per second, given the observed
//! acceptance rates and step times. In a large batch that is few or none, because extra rows are no longer cheap.
//!
//! A repeatable request that runs alone must get the same steps each time, so its depth uses only the prior rates.

use super::costs::Costs;
use super::network::NetworkDrafter;
use super::ngram::Ngram;
use super::odds::{Class, Odds};
use super::{Drafter, Proposal};
use crate::batch::padded;
use crate::model::Draft;
use crate::runner::Decoder;
use crate::schedule::Job;
use crate::{Error, Limits, Verification};
use std::time::{Duration, Instant};

/// A network's acceptance rates can only be learnt by verifying. So its first passes are verified in full, and after
/// that one step in every `PROBE_PERIOD`.
const FIRST_PROBES: u64 = 8;
const PROBE_PERIOD: u64 = 128;

/// A sampled proposal whose chance of acceptance is below this is not verified.
const LEAST_CHANCE: f64 = 0.1;

/// The same threshold for any proposal of a repeatable request, judged by the prior rates.
const LEAST_PRIOR_CHANCE: f64 = 0.25;

pub(crate) struct Speculation {
    drafter: Box<dyn Drafter>,
    /// The most proposals per sequence in a step, and whether all are verified regardless of cost.
    depth: usize,
    is_fixed: bool,
    /// Like `is_fixed`, but only while the draft's accept length is being measured.
    pub is_on_trial: bool,
    odds: Odds,
    /// The times of the model's steps by row count, and of the draft's passes by block count.
    steps: Costs,
    passes: Costs,
    turns: u64,
}

/// Each proposal's chance of acceptance and its sequence's index, likeliest first. That keeps each sequence's proposals
/// in order.
type Ranking = Vec<(f64, usize)>;

fn rank<'a>(odds: &Odds, classes: impl Iterator<Item = &'a [Class]>) -> Ranking {
    let each = |(index, classes)| odds.survival(classes).into_iter().map(move |chance| (chance, index));
    let mut ranking: Ranking = classes.enumerate().flat_map(each).collect();
    ranking.sort_by(|a, b| b.0.total_cmp(&a.0));
    ranking
}

impl Speculation {
    pub fn new(draft: &Draft, verification: Verification) -> Speculation {
        let (depth, is_fixed) = (draft.depth(), draft.drafting.depth.is_some());
        let drafter: Box<dyn Drafter> = match &draft.network {
            Some(network) => Box::new(NetworkDrafter::new(network, verification)),
            None => Box::new(Ngram::new(depth)),
        };
        let (odds, steps, passes) = Default::default();
        Speculation { drafter, depth, is_fixed, is_on_trial: false, odds, steps, passes, turns: 0 }
    }

    /// How many positions past its last token a sequence could use.
    pub fn reach(&self, limits: Limits) -> usize {
        limits.block.map_or(self.depth, |block| self.depth.max(block.queries - 1))
    }

    /// Gives each job its proposals for the next step, which must be decode-only.
    pub fn propose(&mut self, decoder: &mut Decoder, jobs: &mut [Job]) -> Result<(), Error> {
        let (limits, count, forecast) = (decoder.limits, jobs.len(), self.drafter.forecast());
        let rows: usize = jobs.iter().map(Job::pending).sum();
        let is_repeatable = jobs.iter().all(|job| job.group.is_some() && job.group == jobs[0].group);
        // A draft pass holds a limited number of blocks, which go to the oldest sequences.
        let jobs = &mut jobs[..if forecast.is_some() { count.min(limits.blocks()) } else { count }];
        let blocks = padded(jobs.len(), limits.blocks());
        let rooms: Vec<_> = jobs.iter().map(|job| job.room(limits.context).min(self.depth)).collect();
        if rooms.iter().all(|&room| room == 0) {
            return Ok(());
        }
        self.turns += 1;
        let is_probe = self.turns <= FIRST_PROBES || self.turns.is_multiple_of(PROBE_PERIOD);
        let is_full = self.is_fixed || self.is_on_trial || (forecast.is_some() && is_probe && !is_repeatable);

        let (mut budget, mut pass) = (limits.rows - rows, 0.0);
        if let Some(classes) = forecast.as_deref().filter(|_| !is_full && !is_repeatable) {
            pass = self.passes.curve()(blocks);
            let ranking = rank(&self.odds, rooms.iter().map(|&room| &classes[..room]));
            budget = self.best(&ranking, [count, rows], limits, [0.0, pass]);
            if budget == 0 {
                return Ok(());
            }
        }
        let start = Instant::now();
        let proposals = self.drafter.propose(decoder, jobs)?;
        if let Some(classes) = &forecast {
            self.passes.record(blocks, start.elapsed());
            // A row that proposed nothing counts as a miss. Otherwise a broken network would keep running in every
            // step.
            let missed = proposals.iter().filter_map(|proposal| classes.get(proposal.tokens.len()));
            missed.for_each(|&class| self.odds.record(class, false));
        }

        let classes = proposals.iter().zip(rooms).map(|(it, room)| &it.classes[..room.min(it.classes.len())]);
        let ranking = if is_repeatable { rank(&Odds::default(), classes) } else { rank(&self.odds, classes) };
        if !is_full && is_repeatable {
            budget = budget.min(ranking.partition_point(|&(chance, _)| chance >= LEAST_PRIOR_CHANCE));
        } else if !is_full && proposals.iter().any(|proposal| proposal.sampled.is_some()) {
            // Whether a sampled token is verified must not depend on the token itself. Maximising throughput would
            // break that, because the classes of later proposals depend on it. A threshold is safe: a token's rank and
            // its own chance depend only on the tokens before it.
            budget = budget.min(ranking.partition_point(|&(chance, _)| chance >= LEAST_CHANCE));
        } else if !is_full {
            budget = self.best(&ranking, [count, rows], limits, [pass; 2]);
        }
        jobs.iter_mut().zip(proposals).for_each(|(job, proposal)| job.proposal = proposal);
        ranking.iter().take(budget).for_each(|&(_, index)| jobs[index].proposal.depth += 1);
        Ok(())
    }

    /// How many of the ranked proposals to verify in a step of `count` sequences that have `rows` rows. `extra` is the step's additional cost
    /// in seconds if it verifies none, and if it verifies some.
    fn best(&self, ranking: &Ranking, [count, rows]: [usize; 2], limits: Limits, extra: [f64; 2]) -> usize {
        let (seconds, mut tokens) = (self.steps.curve(), count as f64);
        let rate = |tokens: f64, more: usize| tokens / (seconds(padded(rows + more, limits.rows)) + extra[more.min(1)]);
        let mut best = (rate(tokens, 0), 0);
        for (more, (chance, _)) in (1..=limits.rows - rows).zip(ranking) {
            tokens += chance;
            best = if rate(tokens, more) > best.0 { (rate(tokens, more), more) } else { best };
        }
        best.1
    }

    /// Records the time of a decode-only step.
    pub fn time(&mut self, rows: usize, limits: Limits, time: Duration) {
        self.steps.record(padded(rows, limits.rows), time);
    }

    /// Updates the acceptance rates from `made`, the tokens that a step gave a sequence. The last of them tests one
    /// more proposal than was verified, at no cost.
    pub fn learn(&mut self, proposal: &Proposal, made: &[u32]) {
        let judged = if proposal.sampled.is_some() { proposal.depth } else { usize::MAX };
        let outcomes = proposal.tokens.iter().zip(made).map(|(token, made)| token == made).take(judged);
        for (row, (is_hit, &class)) in outcomes.zip(&proposal.classes).enumerate() {
            self.odds.record(class, is_hit);
            if matches!(class, Class::Confident(_)) {
                self.odds.record(Class::Row(row), is_hit);
            }
        }
    }
}
