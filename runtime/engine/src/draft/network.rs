//! The drafter that is a network: DSpark or DFlash. Its calls are in the [graph](crate::forward).

use super::{Class, Drafter, Proposal, Sampled};
use crate::batch::{Block, Draw, NONE, Phase, Sequence};
use crate::families::Network;
use crate::graph::{CONFIDENCE, DRAFTED, PROPOSED};
use crate::runner::Decoder;
use crate::schedule::Job;
use crate::{Error, Proposed, Verification};

pub struct NetworkDrafter {
    block: Block,
    mask: u32,
    has_confidence: bool,
    verification: Verification,
}

impl NetworkDrafter {
    pub fn new(network: &Network, verification: Verification) -> NetworkDrafter {
        let &Network { block, mask, confidence, .. } = network;
        NetworkDrafter { block, mask, has_confidence: confidence.is_some(), verification }
    }

    fn temperature(&self, job: &Job) -> f32 {
        // A grammar masks only the model's logits, and not those that the draft would sample from.
        if self.verification == Verification::Match || job.has_grammar() { 0.0 } else { job.temperature() as f32 }
    }
}

impl Drafter for NetworkDrafter {
    fn forecast(&self) -> Option<Vec<Class>> {
        Some((0..self.block.proposals()).map(Class::Row).collect())
    }

    fn propose(&mut self, decoder: &mut Decoder, jobs: &mut [Job]) -> Result<Vec<Proposal>, Error> {
        let (count, slab, rows) = (self.block.proposals(), decoder.limits.slab(), decoder.limits.slab_rows());
        let uniforms: Vec<_> = jobs.iter_mut().map(|job| job.draft_uniforms(count)).collect();
        let block = jobs.iter().zip(uniforms).map(|(job, uniforms)| {
            let draw = Draw { temperature: self.temperature(job), top_p: 1.0, ..Draw::default() };
            let mut tokens = vec![self.mask; self.block.queries];
            let past = job.tokens.len() - 1;
            tokens[0] = job.tokens[past];
            let draws = uniforms.into_iter().map(|uniform| Draw { uniform, ..draw }).collect();
            Sequence {
                phase: Phase::Block,
                past,
                tokens: tokens.into(),
                kept: 0,
                pages: &job.table.pages,
                state: None,
                draws,
            }
        });
        decoder.step(&block.collect::<Vec<_>>(), Vec::new())?;
        let ids = decoder.read(&PROPOSED, rows)?;
        let confidence = self.has_confidence.then(|| decoder.read(&CONFIDENCE, rows)).transpose()?;

        let propose = |(index, job): (usize, &mut Job)| {
            // Logits that are not finite propose nothing.
            let own: Vec<_> = (index..rows).step_by(slab).take_while(|&row| ids[row] != NONE).collect();
            let class = |&row: &usize| match &confidence {
                Some(bits) => Class::confident(f32::from_bits(bits[row])),
                None => Class::Row(row / slab),
            };
            let sampled = (self.temperature(job) > 0.0).then(|| Sampled {
                verification: self.verification,
                sources: own.iter().map(|&row| row as u32).collect(),
                trials: job.draft_uniforms(count + 1),
            });
            let tokens: Vec<_> = own.iter().map(|&row| ids[row]).collect();
            let report = job.wants_proposals().then(|| {
                let logits = own.iter().map(|&row| decoder.row(&DRAFTED, row)).collect::<Result<_, _>>()?;
                let confidence =
                    confidence.as_ref().map(|bits| own.iter().map(|&it| f32::from_bits(bits[it])).collect());
                Ok::<_, Error>(Proposed { anchor: job.tokens.len() - 1, tokens: tokens.clone(), logits, confidence })
            });
            Ok(Proposal {
                report: report.transpose()?,
                tokens,
                classes: own.iter().map(class).collect(),
                depth: 0,
                sampled,
            })
        };
        jobs.iter_mut().enumerate().map(propose).collect()
    }
}
