//! How an engine is sized.

use crate::Error;
use tilewright_ir::MAX_DIM;
use tilewright_passes::Target;

const MOST_SEQUENCES: usize = 4096;
const MOST_STEP_TOKENS: usize = 1 << 16;

#[derive(Clone, Debug)]
pub struct Options {
    /// The most sequences that run at once.
    pub max_batch: usize,
    /// The most tokens in one step. A longer prompt is read in chunks.
    pub chunk: usize,
    /// The most positions of a sequence. By default the model's, or as many as the KV cache holds.
    pub context: Option<usize>,
    /// The positions of the KV cache. By default as many as can be used and fit.
    pub kv_tokens: Option<usize>,
    /// How much of the device's memory may be used, from 0 to 1.
    pub memory_share: f64,
    /// Gives a position the same logits, bit for bit, whatever else is in its step.
    pub batch_invariant: bool,
    /// The length of the only prompt, if there will be just one. Fewer kernels are then compiled.
    pub only_prompt: Option<usize>,
}

impl Options {
    pub fn for_target(target: &Target) -> Options {
        let (max_batch, chunk) = if target.gpu().is_some() { (128, 4096) } else { (16, 512) };
        Options {
            max_batch,
            chunk,
            context: None,
            kv_tokens: None,
            memory_share: 0.9,
            batch_invariant: false,
            only_prompt: None,
        }
    }

    pub(crate) fn check(&self, model_context: usize) -> Result<(), Error> {
        for (name, value, most) in [
            ("--max-batch", Some(self.max_batch), MOST_SEQUENCES),
            ("--chunk", Some(self.chunk), MOST_STEP_TOKENS),
            ("--context", self.context, model_context),
            ("--kv-tokens", self.kv_tokens, MAX_DIM as usize),
        ] {
            if let Some(value) = value.filter(|value| !(1..=most).contains(value)) {
                return Err(Error::Input(format!("{name} is {value}; expected 1 to {most}")));
            }
        }
        if !(self.memory_share > 0.0 && self.memory_share <= 1.0) {
            return Err(Error::Input(format!("--memory-share is {}; expected above 0, up to 1", self.memory_share)));
        }
        Ok(())
    }

    /// Every running sequence has a place in every step.
    pub(crate) fn step_tokens(&self) -> usize {
        self.chunk.min(self.only_prompt.unwrap_or(usize::MAX)).max(self.max_batch)
    }

    /// The numbers of tokens that kernels are compiled for, rising.
    pub(crate) fn ladder(&self) -> Vec<usize> {
        let most = self.step_tokens();
        let mut ladder: Vec<_> = match self.only_prompt {
            Some(length) => vec![1, (length % most).max(1)],
            None => (0..).map(|power| 1 << power).take_while(|&count| count < most).collect(),
        };
        ladder.push(most);
        ladder.dedup();
        ladder
    }
}
