//! Ops without the sizes that change from step to step.

use crate::Error;
use crate::batch::{PAGE, Sizes};
use tilewright_ops::{Op, Settings};

/// Which of a step's sizes an op runs over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extent {
    Tokens,
    /// The decode rows, or the rows of a draft's blocks.
    Decode,
    /// The rows of the prefill sequences.
    Prefill,
    /// Gathers the rows that need logits.
    Picking,
    /// The rows that need logits.
    Answers,
    /// The sequences in a pass of a draft network.
    Blocks,
}

impl Extent {
    /// The size that decides which kernels are fast. If it is 0, there is nothing to do.
    pub fn count(self, sizes: &Sizes) -> usize {
        match self {
            Extent::Tokens => sizes.tokens,
            Extent::Decode => sizes.decode_rows,
            Extent::Prefill => sizes.tokens - sizes.decode_rows,
            Extent::Picking | Extent::Answers => sizes.answers,
            Extent::Blocks => sizes.blocks,
        }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Template {
    name: &'static str,
    settings: Settings,
    pub extent: Extent,
}

/// The context length that attention's schedules are chosen for, unless a chunk is longer. It is a constant, so that
/// the engine's limits change neither the kernels nor the bits of their results.
const TYPICAL_ROOM: usize = 2048;

impl Template {
    pub fn new(name: &'static str, settings: Settings, extent: Extent) -> Template {
        Template { name, settings, extent }
    }

    /// The op at `count` tokens, for tuning and compiling.
    pub fn typical(&self, count: usize) -> Result<Op, Error> {
        let room = match self.name {
            "attention_decode" => Some(TYPICAL_ROOM),
            "attention_prefill" => Some(count.max(TYPICAL_ROOM)),
            _ => None,
        };
        self.with([("tokens", count)].into_iter().chain(room.map(|room| ("max_pages", room.div_ceil(PAGE)))))
    }

    pub fn at(&self, sizes: &Sizes) -> Result<Op, Error> {
        let limits = sizes.limits;
        let tokens = match self.extent {
            Extent::Prefill | Extent::Picking => sizes.tokens,
            extent => extent.count(sizes),
        };
        let (slots, width) = (("slots", limits.slots()), ("max_pages", limits.table_width()));
        let own: &[_] = match self.name {
            "rope" => &[slots, ("positions", limits.context)],
            "attention_decode" => &[slots, width],
            "attention_prefill" => &[slots, width, ("seqs", sizes.prefill_seqs), ("most_queries", sizes.most_queries)],
            "gather_rows" => &[("picks", sizes.answers)],
            "gather_pages" => &[width, ("seqs", limits.sequences)],
            "verify" => &[("drafted", limits.slab_rows())],
            _ => &[],
        };
        self.with(own.iter().copied().chain([("tokens", tokens)]))
    }

    fn with(&self, sizes: impl Iterator<Item = (&'static str, usize)>) -> Result<Op, Error> {
        Op::new(self.name, &sizes.fold(self.settings.clone(), |settings, (key, size)| settings.with(key, size)))
    }
}
