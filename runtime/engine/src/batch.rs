//! What a forward step is given: a batch of sequences, each with its page table.
//!
//! The sequences that are *decoders* take the first rows, and the *readers* of prompts follow. A decoder has one row, or
//! one more for each token that a draft proposes. Each of those rows attends on its own, so that a step which verifies
//! proposals is just a step of more decoders, whatever each sequence's share of them.

use crate::Error;
use std::borrow::Cow;
use tilewright_device::{ALIGNMENT, Buffer};

/// The positions in one page of the KV cache.
pub(crate) const PAGE: usize = 16;

pub(crate) const WORD: usize = size_of::<u32>();

/// A view of 32-bit elements starts at a multiple of this many.
pub(crate) const VIEW_STEP: usize = ALIGNMENT / WORD;

/// As an index it is out of bounds, which reads zeros and writes nothing.
pub(crate) const NONE: u32 = u32::MAX;

/// The most that an engine is built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Tokens in one step.
    pub tokens: usize,
    /// Sequences in one step.
    pub sequences: usize,
    /// Positions in one sequence.
    pub context: usize,
    /// Pages in the KV cache.
    pub pages: usize,
    /// Rows of decoders in one step, and rows of logits.
    pub(crate) rows: usize,
    pub(crate) block: Option<Block>,
}

/// What a draft network is given for one sequence: its last token, the *anchor*, and then masks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    /// Its rows.
    pub queries: usize,
    /// The row that proposes the token after the anchor.
    pub offset: usize,
}

impl Block {
    pub fn proposals(self) -> usize {
        self.queries - self.offset
    }
}

/// Rounded up, so that few graphs serve all batches.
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

    pub(crate) fn table_width(&self) -> usize {
        self.context.div_ceil(PAGE).next_multiple_of(VIEW_STEP)
    }

    /// The sequences in one pass of a draft network.
    pub(crate) fn blocks(&self) -> usize {
        self.block.map_or(0, |block| (self.rows / block.queries).min(self.sequences))
    }

    /// What a draft network has for each proposal lies in *slabs* of this many rows: the first proposals of all
    /// sequences, then the second.
    pub(crate) fn slab(&self) -> usize {
        self.blocks().next_multiple_of(VIEW_STEP)
    }

    /// The rows of all slabs.
    pub(crate) fn slab_rows(&self) -> usize {
        self.block.map_or(0, |block| block.proposals() * self.slab())
    }

    /// No less than any step in each of its sizes.
    pub(crate) fn largest(self) -> Sizes {
        let Limits { tokens, sequences: readers, rows, .. } = self;
        let blocks = self.blocks();
        Sizes { tokens, decoders: rows, readers, most_queries: tokens, answers: rows, blocks, limits: self }
    }

    /// A step of decoders alone, with rows of padding.
    pub(crate) fn decoding(self, rows: usize) -> Sizes {
        let rows = padded(rows, self.rows);
        Sizes { tokens: rows, decoders: rows, readers: 0, most_queries: 0, answers: rows, blocks: 0, limits: self }
    }

    /// A pass of the draft network, with blocks of padding.
    pub(crate) fn drafting(self, blocks: usize) -> Sizes {
        let (blocks, block) = (padded(blocks, self.blocks()), self.block.unwrap_or(Block { queries: 0, offset: 0 }));
        let (rows, answers) = (blocks * block.queries, blocks * block.proposals());
        Sizes { tokens: rows, decoders: rows, answers, blocks, ..self.decoding(1) }
    }
}

/// How to draw a token from a row of logits, as the ops `sample` and `verify` take it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Draw {
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub uniform: f32,
    /// For a row that `verify` judges: the token after it, with the row of the draft's logits that gave it.
    pub proposed: Option<(u32, u32)>,
    pub depth: u32,
    pub trial: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Decoder,
    Reader,
    /// A draft's [`Block`], whose rows all see each other.
    Block,
}

/// One sequence's part in a step.
#[derive(Clone, Debug)]
pub(crate) struct Sequence<'a> {
    pub role: Role,
    /// How many of its positions are in the cache already.
    pub past: usize,
    /// The tokens that follow those.
    pub tokens: Cow<'a, [u32]>,
    /// Position `p` lies in page `pages[p / PAGE]`. No page that the step writes may be another sequence's.
    pub pages: &'a [u32],
    /// For each of its last tokens that needs logits.
    pub draws: Vec<Draw>,
}

impl Sequence<'_> {
    pub fn length(&self) -> usize {
        self.past + self.tokens.len()
    }
}

/// The shape of a batch, which decides its kernels and its launches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sizes {
    pub tokens: usize,
    /// In rows. Beside readers, a decoder has only one.
    pub decoders: usize,
    pub readers: usize,
    pub most_queries: usize,
    pub answers: usize,
    /// If there are any, this is a pass of the draft network.
    pub blocks: usize,
    pub limits: Limits,
}

impl Sizes {
    /// Without padding. The batch must have its readers last.
    pub fn exactly(batch: &[Sequence], limits: Limits) -> Sizes {
        let (decoders, readers) = batch.split_at(batch.partition_point(|sequence| sequence.role != Role::Reader));
        let rows = |sequences: &[Sequence]| sequences.iter().map(|sequence| sequence.tokens.len()).sum();
        Sizes {
            tokens: rows(batch),
            decoders: rows(decoders),
            readers: readers.len(),
            most_queries: readers.iter().map(|sequence| sequence.tokens.len()).max().unwrap_or(0),
            answers: batch.iter().map(|sequence| sequence.draws.len()).sum(),
            blocks: batch.iter().filter(|sequence| sequence.role == Role::Block).count(),
            limits,
        }
    }

    /// With padding, unless it has readers: such a step is no graph.
    pub fn of(batch: &[Sequence], limits: Limits) -> Sizes {
        match Sizes::exactly(batch, limits) {
            Sizes { blocks: blocks @ 1.., .. } => limits.drafting(blocks),
            Sizes { readers: 0, tokens, .. } => limits.decoding(tokens),
            sizes => sizes,
        }
    }
}

/// A buffer from one of its words on.
pub(crate) fn tail(buffer: &Buffer, word: usize) -> Result<Buffer, Error> {
    Ok(buffer.slice(word * WORD, buffer.len().saturating_sub(word * WORD))?)
}
