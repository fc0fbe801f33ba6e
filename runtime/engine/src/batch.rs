//! The input of a forward step: a batch of sequences, each with its page table.
//!
//! Decode sequences take the first rows, and prefill sequences follow. A decode sequence has one row, plus one for each
//! token that a draft proposes. Each of those rows attends on its own, so a step that verifies proposals is just a
//! decode step with more rows, however many each sequence has.

use crate::Error;
use std::borrow::Cow;
use tilewright_device::{ALIGNMENT, Buffer};

/// The positions in one page of the KV cache.
pub(crate) const PAGE: usize = 16;

/// The most sizes of sliding windows: one of a model, and one of its draft. Each has its own pool of pages.
pub(crate) const WINDOWS: usize = 2;

pub(crate) const WORD: usize = size_of::<u32>();

/// A view of 32-bit elements must start at a multiple of this many elements, to be aligned.
pub(crate) const VIEW_STEP: usize = ALIGNMENT / WORD;

/// An out-of-bounds index, through which loads read zeros and stores write nothing.
pub(crate) const NONE: u32 = u32::MAX;

/// The largest sizes that an engine is built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Tokens in one step.
    pub tokens: usize,
    /// Sequences in one step.
    pub sequences: usize,
    /// Positions in one sequence.
    pub context: usize,
    /// Pages in the KV cache of the layers that keep every position.
    pub pages: usize,
    pub(crate) windows: [Option<Window>; WINDOWS],
    /// The states of recurrent layers that the cache has room for.
    pub(crate) states: usize,
    /// Decode rows in one step, and also rows of logits.
    pub(crate) rows: usize,
    pub(crate) block: Option<Block>,
    /// Tokens in a step with a prefill that is recorded in pieces.
    pub(crate) pieced: usize,
}

/// The pool of pages of the layers that see only their last `window` positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    pub window: usize,
    pub pages: usize,
}

/// A draft network's input for one sequence: the sequence's last token, called the *anchor*, followed by mask tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    /// The number of rows.
    pub queries: usize,
    /// The row that proposes the token after the anchor.
    pub offset: usize,
}

impl Block {
    pub fn proposals(self) -> usize {
        self.queries - self.offset
    }
}

/// Rounds a batch size up, so that a few graphs serve all batches.
pub(crate) fn padded(count: usize, most: usize) -> usize {
    let step = match count {
        ..=8 => 1,
        9..=128 => 8,
        _ => 32,
    };
    count.next_multiple_of(step).min(most)
}

impl Limits {
    /// Positions in the KV cache.
    pub fn slots(&self) -> usize {
        self.pages * PAGE
    }

    pub(crate) fn pools(&self) -> usize {
        1 + self.windows.iter().flatten().count()
    }

    pub(crate) fn pool_pages(&self, pool: usize) -> usize {
        pool.checked_sub(1).and_then(|index| self.windows[index]).map_or(self.pages, |it| it.pages)
    }

    /// The sizes of all pools: the states, and then the pages of each.
    pub(crate) fn capacity(&self) -> Vec<usize> {
        [self.states].into_iter().chain((0..self.pools()).map(|pool| self.pool_pages(pool))).collect()
    }

    /// The same with no pool larger than in that [`Limits::capacity`], and a context that fits.
    pub(crate) fn within(mut self, capacity: &[usize]) -> Limits {
        let windows = self.windows.iter_mut().flatten().map(|it| &mut it.pages);
        for (own, other) in [&mut self.states, &mut self.pages].into_iter().chain(windows).zip(capacity) {
            *own = (*own).min(*other);
        }
        Limits { context: self.context.min(self.slots()), ..self }
    }

    pub(crate) fn table_width(&self) -> usize {
        self.context.div_ceil(PAGE).next_multiple_of(VIEW_STEP)
    }

    /// The sequences in one pass of a draft network.
    pub(crate) fn blocks(&self) -> usize {
        self.block.map_or(0, |block| (self.rows / block.queries).min(self.sequences))
    }

    /// A draft network's outputs are stored in *slabs* of this many rows. The first slab holds every sequence's first
    /// proposal, the second slab every sequence's second, and so on.
    pub(crate) fn slab(&self) -> usize {
        self.blocks().next_multiple_of(VIEW_STEP)
    }

    /// The rows of all slabs.
    pub(crate) fn slab_rows(&self) -> usize {
        self.block.map_or(0, |block| block.proposals() * self.slab())
    }

    /// An upper bound on each size of any step.
    pub(crate) fn largest(self) -> Sizes {
        let Limits { tokens, sequences: prefill_seqs, rows, .. } = self;
        let blocks = self.blocks();
        Sizes { tokens, decode_rows: rows, prefill_seqs, most_queries: tokens, answers: rows, blocks, limits: self }
    }

    /// The sizes of a decode-only step, padded to a graph's size.
    pub(crate) fn decoding(self, rows: usize) -> Sizes {
        let rows = padded(rows, self.rows);
        Sizes {
            tokens: rows,
            decode_rows: rows,
            prefill_seqs: 0,
            most_queries: 0,
            answers: rows,
            blocks: 0,
            limits: self,
        }
    }

    /// The tokens that a step with a prefill is padded to, if it is recorded in pieces. There are four sizes between two
    /// powers of two, so that most of the padding lies in tiles that the step needs anyway.
    pub(crate) fn piece_size(&self, tokens: usize) -> Option<usize> {
        let step = (tokens.next_power_of_two() / 8).max(16);
        (tokens <= self.pieced).then(|| tokens.next_multiple_of(step).min(self.pieced))
    }

    /// The sizes of a pass of the draft network, padded to a graph's size.
    pub(crate) fn drafting(self, blocks: usize) -> Sizes {
        let (blocks, block) = (padded(blocks, self.blocks()), self.block.unwrap_or(Block { queries: 0, offset: 0 }));
        let (rows, answers) = (blocks * block.queries, blocks * block.proposals());
        Sizes { tokens: rows, decode_rows: rows, answers, blocks, ..self.decoding(1) }
    }
}

/// The sampling parameters for one row of logits, as the ops `sample` and `verify` take them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Draw {
    pub temperature: f32,
    /// Whether it is sampled again under a grammar's mask. The step's own sampling is then greedy, which costs the least.
    pub is_masked: bool,
    pub top_k: u32,
    pub top_p: f32,
    pub uniform: f32,
    /// For a row that `verify` checks: the proposed next token, and the row of the draft's logits that it was sampled
    /// from.
    pub proposed: Option<(u32, u32)>,
    pub depth: u32,
    pub trial: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Decode,
    Prefill,
    /// A draft's [`Block`], whose rows all attend to each other.
    Block,
}

/// One sequence's part in a step.
#[derive(Clone, Debug)]
pub(crate) struct Sequence<'a> {
    pub phase: Phase,
    /// How many of its positions are in the KV cache already.
    pub past: usize,
    /// The tokens that follow those.
    pub tokens: Cow<'a, [u32]>,
    /// How many of those are the sequence's own, and not a draft's proposals. Its state advances by that many.
    pub kept: usize,
    /// In each pool, position `p` lies in the page at `p / PAGE`. No page that the step writes may be another sequence's.
    pub pages: &'a [Vec<u32>],
    /// The slot of its state, if the model has recurrent layers.
    pub state: Option<u32>,
    /// Sampling parameters for each trailing token that needs logits.
    pub draws: Vec<Draw>,
}

impl Sequence<'_> {
    pub fn length(&self) -> usize {
        self.past + self.tokens.len()
    }

    pub fn slot(&self, pool: usize, position: usize) -> usize {
        self.pages[pool][position / PAGE] as usize * PAGE + position % PAGE
    }
}

/// The shape of a batch, which decides its kernels and its launches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sizes {
    pub tokens: usize,
    /// If the step also has a prefill, each decode sequence has only one row.
    pub decode_rows: usize,
    pub prefill_seqs: usize,
    pub most_queries: usize,
    pub answers: usize,
    /// The number of draft blocks. If it is not 0, this is a pass of the draft network.
    pub blocks: usize,
    pub limits: Limits,
}

impl Sizes {
    /// The sizes without padding. Prefill sequences must come last in the batch.
    pub fn exactly(batch: &[Sequence], limits: Limits) -> Sizes {
        let (decode, prefill) = batch.split_at(batch.partition_point(|sequence| sequence.phase != Phase::Prefill));
        let rows = |sequences: &[Sequence]| sequences.iter().map(|sequence| sequence.tokens.len()).sum();
        Sizes {
            tokens: rows(batch),
            decode_rows: rows(decode),
            prefill_seqs: prefill.len(),
            most_queries: prefill.iter().map(|sequence| sequence.tokens.len()).max().unwrap_or(0),
            answers: batch.iter().map(|sequence| sequence.draws.len()).sum(),
            blocks: batch.iter().filter(|sequence| sequence.phase == Phase::Block).count(),
            limits,
        }
    }

    /// The sizes with padding.
    pub fn of(batch: &[Sequence], limits: Limits) -> Sizes {
        match Sizes::exactly(batch, limits) {
            Sizes { blocks: blocks @ 1.., .. } => limits.drafting(blocks),
            Sizes { prefill_seqs: 0, tokens, .. } => limits.decoding(tokens),
            sizes => Sizes { tokens: limits.piece_size(sizes.tokens).unwrap_or(sizes.tokens), ..sizes },
        }
    }
}

/// The rest of a buffer, starting at the 32-bit word `word`.
pub(crate) fn tail(buffer: &Buffer, word: usize) -> Result<Buffer, Error> {
    Ok(buffer.slice(word * WORD, buffer.len().saturating_sub(word * WORD))?)
}
