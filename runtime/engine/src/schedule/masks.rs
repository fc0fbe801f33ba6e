//! Computes the masks of a step's grammars on all cores, while the device runs that step.

use super::{Engine, Job};
use crate::batch::Sizes;
use rayon::prelude::{IntoParallelIterator, ParallelIterator};

impl Engine {
    /// `rows` has each sequence's job, unless that has ended, and its number of rows of logits. Returns a mask for every
    /// row of the step, or `None` if the device has none to apply.
    pub(super) fn masks<'a>(
        &self,
        rows: impl Iterator<Item = (Option<&'a Job>, usize)>,
        sizes: &Sizes,
    ) -> Option<Vec<u32>> {
        if !self.running.iter().any(Job::has_grammar) {
            return None;
        }
        let (width, stop_tokens) = (self.decoder.config.vocabulary.div_ceil(32), self.stop_tokens());
        let mut masks = vec![u32::MAX; sizes.answers * width];
        let (mut rest, mut jobs) = (&mut masks[..], Vec::new());
        for (job, count) in rows {
            let own;
            (own, rest) = rest.split_at_mut(count * width);
            jobs.extend(job.map(|job| (job, own)));
        }
        let masked = jobs.into_par_iter().map(|(job, own)| job.look_ahead(own, width, stop_tokens));
        masked.reduce(|| false, |a, b| a || b).then_some(masks)
    }
}
