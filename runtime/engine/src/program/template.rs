//! Ops without the sizes that change from step to step.

use crate::Error;
use crate::batch::{PAGE, Sizes};
use tilewright_ops::{Op, Settings};

/// Which of a step's sizes an op has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extent {
    Tokens,
    /// The rows of the decoders, or of a draft's blocks.
    Decoders,
    /// The sequences that read a prompt.
    Readers,
    /// From the tokens to the answers.
    Picking,
    /// The rows whose logits are wanted.
    Answers,
    /// The sequences in a pass of a draft network.
    Blocks,
}

impl Extent {
    /// The size that decides which kernels are fast. If it is 0, there is nothing to do.
    pub fn count(self, sizes: &Sizes) -> usize {
        match self {
            Extent::Tokens => sizes.tokens,
            Extent::Decoders => sizes.decoders,
            Extent::Readers => sizes.tokens - sizes.decoders,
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

/// The positions that attention's kernels are chosen for, unless a chunk is longer. It does not follow a run's limits,
/// so that those change neither kernels nor bits.
const TYPICAL_ROOM: usize = 2048;

impl Template {
    pub fn new(name: &'static str, settings: Settings, extent: Extent) -> Template {
        Template { name, settings, extent }
    }

    /// At the size `count`, for tuning and compiling.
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
            Extent::Readers | Extent::Picking => sizes.tokens,
            extent => extent.count(sizes),
        };
        let (slots, width) = (("slots", limits.slots()), ("max_pages", limits.table_width()));
        let own: &[_] = match self.name {
            "rope" => &[slots, ("positions", limits.context)],
            "attention_decode" => &[slots, width],
            "attention_prefill" => &[slots, width, ("seqs", sizes.readers), ("most_queries", sizes.most_queries)],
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
