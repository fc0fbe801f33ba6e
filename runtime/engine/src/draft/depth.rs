//! How many proposals each step verifies: as many as give the most tokens a second, by the odds and the costs that have
//! been seen. In a large batch that is few or none, since rows are no longer cheap there.
//!
//! A repeatable request that runs alone must get the same steps each time, so its depth follows the prior odds only.

use super::costs::Costs;
use super::network::NetworkDrafter;
use super::ngram::Ngram;
use super::odds::{Class, Odds};
use super::{Drafter, Proposal};
use crate::batch::padded;
use crate::decoder::Decoder;
use crate::job::Job;
use crate::model::Draft;
use crate::{Error, Limits, Verification};
use std::time::{Duration, Instant};

/// A network's odds are learnt only by verifying. So its first passes are verified in full, and so is one in this many
/// steps after that.
const FIRST_PROBES: u64 = 8;
const PROBE_PERIOD: u64 = 128;

/// A sampled proposal that is less likely than this to stand is not verified.
const LEAST_CHANCE: f64 = 0.1;

/// The same for any proposal of a repeatable request, by the prior odds.
const LEAST_PRIOR_CHANCE: f64 = 0.25;

pub(crate) struct Speculation {
    drafter: Box<dyn Drafter>,
    /// The most proposals of a sequence in a step, and whether all are verified whatever it costs.
    depth: usize,
    is_fixed: bool,
    /// Has the same effect, for as long as the draft is being measured.
    pub is_on_trial: bool,
    odds: Odds,
    /// Of the model's steps by their rows, and of the draft's passes by their blocks.
    steps: Costs,
    passes: Costs,
    turns: u64,
}

/// Each proposal's chance to stand, with its sequence: the likeliest first, and so each sequence's in their order.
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

    /// Gives jobs their proposals for the next step, in which all only decode.
    pub fn propose(&mut self, decoder: &mut Decoder, jobs: &mut [Job]) -> Result<(), Error> {
        let (limits, count, forecast) = (decoder.limits, jobs.len(), self.drafter.forecast());
        let is_repeatable = jobs.iter().all(|job| job.group.is_some() && job.group == jobs[0].group);
        // A pass holds only so many blocks, and those are the oldest sequences'.
        let jobs = &mut jobs[..if forecast.is_some() { count.min(limits.blocks()) } else { count }];
        let blocks = padded(jobs.len(), limits.blocks());
        let rooms: Vec<_> = jobs.iter().map(|job| job.room(limits.context).min(self.depth)).collect();
        if rooms.iter().all(|&room| room == 0) {
            return Ok(());
        }
        self.turns += 1;
        let is_probe = self.turns <= FIRST_PROBES || self.turns.is_multiple_of(PROBE_PERIOD);
        let is_full = self.is_fixed || self.is_on_trial || (forecast.is_some() && is_probe && !is_repeatable);

        let (mut budget, mut pass) = (limits.rows - count, 0.0);
        if let Some(classes) = forecast.as_deref().filter(|_| !is_full && !is_repeatable) {
            pass = self.passes.curve()(blocks);
            let ranking = rank(&self.odds, rooms.iter().map(|&room| &classes[..room]));
            budget = self.best(&ranking, count, limits, [0.0, pass]);
            if budget == 0 {
                return Ok(());
            }
        }
        let start = Instant::now();
        let proposals = self.drafter.propose(decoder, jobs)?;
        if let Some(classes) = &forecast {
            self.passes.record(blocks, start.elapsed());
            // A row that could propose nothing is a miss, or a broken network would be paid for in every step.
            let missed = proposals.iter().filter_map(|proposal| classes.get(proposal.tokens.len()));
            missed.for_each(|&class| self.odds.record(class, false));
        }

        let classes = proposals.iter().zip(rooms).map(|(it, room)| &it.classes[..room.min(it.classes.len())]);
        let ranking = if is_repeatable { rank(&Odds::default(), classes) } else { rank(&self.odds, classes) };
        if !is_full && is_repeatable {
            budget = budget.min(ranking.partition_point(|&(chance, _)| chance >= LEAST_PRIOR_CHANCE));
        } else if !is_full && proposals.iter().any(|proposal| proposal.sampled.is_some()) {
            // Whether a sampled token is verified must not depend on that token, as the best total would: its
            // successors' classes do. Its rank and its own chance depend only on the tokens before it.
            budget = budget.min(ranking.partition_point(|&(chance, _)| chance >= LEAST_CHANCE));
        } else if !is_full {
            budget = self.best(&ranking, count, limits, [pass; 2]);
        }
        jobs.iter_mut().zip(proposals).for_each(|(job, proposal)| job.proposal = proposal);
        ranking.iter().take(budget).for_each(|&(_, index)| jobs[index].proposal.depth += 1);
        Ok(())
    }

    /// How many of a ranking to verify beside `count` sequences. `extra` is the seconds that a step costs besides, with
    /// none and with some.
    fn best(&self, ranking: &Ranking, count: usize, limits: Limits, extra: [f64; 2]) -> usize {
        let (seconds, mut tokens) = (self.steps.curve(), count as f64);
        let rate =
            |tokens: f64, more: usize| tokens / (seconds(padded(count + more, limits.rows)) + extra[more.min(1)]);
        let mut best = (rate(tokens, 0), 0);
        for (more, (chance, _)) in (1..=limits.rows - count).zip(ranking) {
            tokens += chance;
            best = if rate(tokens, more) > best.0 { (rate(tokens, more), more) } else { best };
        }
        best.1
    }

    /// Of a step of decoders alone.
    pub fn time(&mut self, rows: usize, limits: Limits, time: Duration) {
        self.steps.record(padded(rows, limits.rows), time);
    }

    /// `made` is what the step gave a sequence. Its last token tests one more proposal than was verified, for nothing.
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
