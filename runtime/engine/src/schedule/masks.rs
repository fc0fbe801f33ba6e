//! Computes the masks of a step's grammars on all cores, while the device runs that step.

use super::Job;
use crate::Config;
use crate::batch::Sizes;
use rayon::prelude::{IntoParallelIterator, ParallelIterator};

/// The masks of one step, before they are computed.
pub(super) struct Masks<'a> {
    /// Each sequence's job, unless that has ended, and its number of rows of logits.
    rows: Vec<(Option<&'a Job>, usize)>,
    answers: usize,
    width: usize,
    stop_tokens: Vec<u32>,
}

impl<'a> Masks<'a> {
    /// `None` if no job has a grammar.
    pub fn of(rows: impl Iterator<Item = (Option<&'a Job>, usize)>, sizes: &Sizes, config: &Config) -> Option<Self> {
        let (rows, answers, width) = (Vec::from_iter(rows), sizes.answers, config.vocabulary.div_ceil(32));
        let has_grammar = rows.iter().filter_map(|row| row.0).any(Job::has_grammar);
        has_grammar.then(|| Masks { rows, answers, width, stop_tokens: config.stop_tokens.clone() })
    }

    /// Returns a mask for every row of the step, or `None` if the device has none to apply.
    pub fn compute(self) -> Option<Vec<u32>> {
        let mut masks = vec![u32::MAX; self.answers * self.width];
        let (mut rest, mut jobs) = (&mut masks[..], Vec::new());
        for (job, count) in self.rows {
            let own;
            (own, rest) = rest.split_at_mut(count * self.width);
            jobs.extend(job.map(|job| (job, own)));
        }
        let masked = jobs.into_par_iter().map(|(job, own)| job.look_ahead(own, self.width, &self.stop_tokens));
        masked.reduce(|| false, |a, b| a || b).then_some(masks)
    }

    /// Computes any `masks` while this thread starts their step, which with a prefill takes about as long as the step.
    pub fn beside<T>(masks: Option<Self>, start: impl FnOnce() -> T) -> (Option<Vec<u32>>, T) {
        let Some(masks) = masks else { return (None, start()) };
        let mut words = None;
        let started = rayon::in_place_scope(|scope| {
            scope.spawn(|_| words = masks.compute());
            start()
        });
        (words, started)
    }
}
