//! How an engine is sized.

use crate::batch::Window;
use crate::{AllReduceMode, Error, Limits, Model};
use tilewright_device::Meeting;
use tilewright_ir::MAX_DIM;
use tilewright_passes::Target;

const MOST_SEQUENCES: usize = 4096;
const MOST_STEP_TOKENS: usize = 1 << 16;

/// Proposals grow a decode step to at most this many rows. At that size a row costs as much as a prefill token.
pub(crate) const MOST_DRAFTED_ROWS: usize = 512;

/// In a longer step the device takes longer than the host does to start its launches.
const RECORDED_PREFILL: usize = 1024;

#[derive(Clone, Debug)]
pub struct Options {
    /// The most sequences that run at once.
    pub max_batch: usize,
    /// The most tokens in one step. A longer prompt is prefilled in chunks.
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
    /// Whether a decode step may start before the last has ended. A device that runs on the host gains nothing by it.
    pub overlaps_steps: bool,
    /// A step with a prefill of up to so many tokens is padded, and replays recorded pieces between its attentions.
    pub recorded_prefill: usize,
    /// If the model's ranks are on several machines.
    pub meeting: Option<Meeting>,
    pub all_reduce: AllReduceMode,
}

impl Options {
    pub fn for_target(target: &Target) -> Options {
        let (max_batch, chunk) = if target.gpu().is_some() { (128, 8192) } else { (16, 512) };
        Options {
            max_batch,
            chunk,
            context: None,
            kv_tokens: None,
            memory_share: 0.9,
            batch_invariant: false,
            only_prompt: None,
            overlaps_steps: target.gpu().is_some(),
            recorded_prefill: if target.gpu().is_some() { RECORDED_PREFILL } else { 0 },
            meeting: None,
            all_reduce: AllReduceMode::Auto,
        }
    }

    pub fn check(&self, model: &Model) -> Result<(), Error> {
        for (name, value, most) in [
            ("--max-batch", Some(self.max_batch), MOST_SEQUENCES),
            ("--chunk", Some(self.chunk), MOST_STEP_TOKENS),
            ("--context", self.context, model.config.context),
            ("--kv-tokens", self.kv_tokens, MAX_DIM as usize),
        ] {
            if let Some(value) = value.filter(|value| !(1..=most).contains(value)) {
                let source = if name == "--context" { ", which is what config.json allows" } else { "" };
                return Err(Error::Input(format!("{name} is {value}; expected 1 to {most}{source}")));
            }
        }
        if !(self.memory_share > 0.0 && self.memory_share <= 1.0) {
            return Err(Error::Input(format!("--memory-share is {}; expected above 0, up to 1", self.memory_share)));
        }
        if self.batch_invariant && model.facts.has_states {
            let why = "they take a prompt in chunks and its answer token by token, which round differently";
            return Err(Error::Input(format!("--batch-invariant cannot be used with recurrent layers: {why}")));
        }
        self.all_reduce.check(self, model.ranks)
    }

    /// The limits before memory planning, with a placeholder of one page in each pool, and of one state.
    pub(crate) fn limits(&self, model: &Model) -> Limits {
        let block = model.draft.as_ref().and_then(|draft| Some(draft.network.as_ref()?.block));
        // A state takes in the proposals that were accepted only in the next step, as more rows.
        let (states, depth) = (usize::from(model.facts.has_states), model.draft.as_ref().map_or(0, |it| it.depth()));
        let each = (1 + (1 + states) * depth).max(block.map_or(1, |it| it.queries));
        let rows = (self.max_batch * each).min(MOST_DRAFTED_ROWS).max(self.max_batch);
        // Every running sequence must fit in every step.
        let tokens = self.chunk.min(self.only_prompt.unwrap_or(usize::MAX)).max(rows);
        let context = self.context.unwrap_or(model.config.context);
        let windows =
            std::array::from_fn(|index| model.facts.windows.get(index).map(|&window| Window { window, pages: 1 }));
        // A lone prompt would not repay the recording.
        let pieced = if self.only_prompt.is_some() { 0 } else { self.recorded_prefill.min(tokens) };
        Limits { tokens, sequences: self.max_batch, context, pages: 1, windows, states, rows, block, pieced }
    }

    /// The token counts that kernels are compiled for, in ascending order.
    pub(crate) fn buckets(&self, model: &Model) -> Vec<usize> {
        let Limits { tokens, rows, .. } = self.limits(model);
        let powers = |below: usize| (0..).map(|power| 1 << power).take_while(move |&count| count < below);
        let mut buckets: Vec<_> = match self.only_prompt {
            Some(length) if model.draft.is_some() => powers(rows).chain([rows, (length % tokens).max(1)]).collect(),
            Some(length) => vec![1, (length % tokens).max(1)],
            None => powers(tokens).collect(),
        };
        buckets.push(tokens);
        buckets.sort_unstable();
        buckets.dedup();
        buckets
    }
}
