//! What a forward step is given: a batch of sequences, each with its page table.
//!
//! A batch is checked, and becomes the index tensors that the kernels read. These lie in one buffer, so that a step
//! costs one copy to the device.

use crate::Error;
use tilewright_device::{ALIGNMENT, Device, Tensor};
use tilewright_ir::Elem;

/// The positions in one page of the KV cache.
pub const PAGE: usize = 16;

/// The fewest positions that a page table has room for. Attention divides its work by that room, up to about this
/// much, and a lower limit on a text's length should change neither its kernels nor its bits.
pub(crate) const NARROWEST_TABLE: usize = 2048;

/// The most that a decoder is built for.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Tokens in one step.
    pub tokens: usize,
    /// Sequences in one step.
    pub sequences: usize,
    /// Positions in one sequence.
    pub context: usize,
    /// Pages in the KV cache.
    pub pages: usize,
}

impl Limits {
    /// For one sequence, which has all the pages.
    pub fn single(tokens: usize, context: usize) -> Limits {
        Limits { tokens, sequences: 1, context, pages: context.div_ceil(PAGE) }
    }

    pub(crate) fn slots(&self) -> usize {
        self.pages.saturating_mul(PAGE)
    }

    pub(crate) fn table_width(&self) -> usize {
        self.context.max(NARROWEST_TABLE).div_ceil(PAGE)
    }
}

/// One sequence's part in a step.
#[derive(Clone, Copy, Debug)]
pub struct Sequence<'a> {
    /// How many of its positions are in the cache already.
    pub past: usize,
    /// The tokens that follow those.
    pub tokens: &'a [u32],
    /// Position `p` lies in page `pages[p / PAGE]`. The caller hands out pages, and none that a step writes may be
    /// another sequence's.
    pub pages: &'a [u32],
}

impl Sequence<'_> {
    fn length(&self) -> usize {
        self.past.saturating_add(self.tokens.len())
    }
}

/// The shape of a batch, which decides its kernels and its launches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Step {
    pub tokens: usize,
    pub sequences: usize,
    pub most_queries: usize,
}

impl Step {
    pub fn single(tokens: usize) -> Step {
        Step { tokens, sequences: 1, most_queries: tokens }
    }

    pub fn is_decode(self) -> bool {
        self.most_queries == 1
    }

    /// Refuses a batch that the kernels would answer with zeros, by reading out of bounds.
    pub fn of(batch: &[Sequence], limits: &Limits, vocabulary: usize) -> Result<Step, Error> {
        let refuse = |why: String| Err(Error::Input(why));
        for (index, sequence) in batch.iter().enumerate() {
            let length = sequence.length();
            if sequence.tokens.is_empty() {
                return refuse(format!("sequence {index} has no tokens"));
            }
            check_tokens(sequence.tokens, vocabulary)?;
            if length > limits.context {
                return refuse(format!("sequence {index} has {length} positions; the limit is {}", limits.context));
            }
            let needed = length.div_ceil(PAGE);
            if !sequence.pages.get(..needed).is_some_and(|used| used.iter().all(|&page| (page as usize) < limits.pages))
            {
                return refuse(format!("sequence {index} needs {needed} pages, each of them below {}", limits.pages));
            }
        }
        let counts = batch.iter().map(|sequence| sequence.tokens.len());
        let step =
            Step { tokens: counts.clone().sum(), sequences: batch.len(), most_queries: counts.max().unwrap_or(0) };
        if batch.is_empty() || step.sequences > limits.sequences || step.tokens > limits.tokens {
            return refuse(format!(
                "a step has {} tokens in {} sequences; expected 1 to {} in at most {}",
                step.tokens, step.sequences, limits.tokens, limits.sequences
            ));
        }
        Ok(step)
    }
}

pub(crate) fn check_tokens(tokens: &[u32], vocabulary: usize) -> Result<(), Error> {
    match tokens.iter().find(|&&id| id as usize >= vocabulary) {
        Some(id) => Err(Error::Input(format!("token id {id} is outside the model's vocabulary of {vocabulary}"))),
        None => Ok(()),
    }
}

/// The index tensors of the steps of one shape.
pub(crate) struct Indices {
    all: Tensor,
    pub ids: Tensor,
    pub positions: Tensor,
    pub slots: Tensor,
    pub lengths: Tensor,
    pub query_starts: Tensor,
    pub query_counts: Tensor,
    pub last_rows: Tensor,
    pub pages: Tensor,
}

/// A view of 32-bit elements starts at a multiple of this many.
pub(crate) const VIEW_STEP: usize = ALIGNMENT / size_of::<i32>();

impl Indices {
    pub fn new(device: &Device, limits: &Limits, Step { tokens, sequences, .. }: Step) -> Result<Indices, Error> {
        let padded = |count: usize| count.next_multiple_of(VIEW_STEP);
        let table = [sequences, limits.table_width()];
        let all =
            device.zeros(Elem::I32, &[3 * padded(tokens) + 4 * padded(sequences) + padded(table[0] * table[1])])?;
        let (buffer, mut offset) = (all.buffer().clone(), 0);
        let mut next = |shape: &[usize]| {
            let bytes = padded(shape.iter().product()) * size_of::<i32>();
            offset += bytes;
            buffer.slice(offset - bytes, bytes)?.tensor(Elem::I32, shape)
        };
        Ok(Indices {
            all,
            ids: next(&[tokens])?,
            positions: next(&[tokens])?,
            slots: next(&[tokens])?,
            lengths: next(&[sequences])?,
            query_starts: next(&[sequences])?,
            query_counts: next(&[sequences])?,
            last_rows: next(&[sequences])?,
            pages: next(&table)?,
        })
    }

    /// The batch must have passed [`Step::of`], and have this shape.
    pub fn write(&self, batch: &[Sequence]) -> Result<(), Error> {
        let mut parts: [Vec<i32>; 8] = Default::default();
        let [ids, positions, slots, lengths, query_starts, query_counts, last_rows, pages] = &mut parts;
        for sequence in batch {
            query_starts.push(ids.len() as i32);
            for (position, &id) in (sequence.past..).zip(sequence.tokens) {
                ids.push(id as i32);
                positions.push(position as i32);
                slots.push((sequence.pages[position / PAGE] as usize * PAGE + position % PAGE) as i32);
            }
            lengths.push(sequence.length() as i32);
            query_counts.push(sequence.tokens.len() as i32);
            last_rows.push(ids.len() as i32 - 1);
            let end = pages.len() + self.pages.shape()[1];
            pages.extend(sequence.pages[..sequence.length().div_ceil(PAGE)].iter().map(|&page| page as i32));
            pages.resize(end, -1);
        }
        for part in &mut parts {
            part.resize(part.len().next_multiple_of(VIEW_STEP), 0);
        }
        Ok(self.all.write(&parts.concat())?)
    }
}
