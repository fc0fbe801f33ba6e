//! What a forward step is given: a batch of sequences, each with its page table.
//!
//! A batch becomes the index tensors that the kernels read. These lie in one buffer, so that a step costs one copy to
//! the device. Sequences with one token, the *decoders*, take the first rows, and the others, the *readers*, follow.

use crate::Error;
use tilewright_device::{ALIGNMENT, Buffer, Device};

/// The positions in one page of the KV cache.
pub(crate) const PAGE: usize = 16;

pub(crate) const WORD: usize = size_of::<u32>();

/// A view of 32-bit elements starts at a multiple of this many.
pub(crate) const VIEW_STEP: usize = ALIGNMENT / WORD;

/// The most that an engine is built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Tokens in one step.
    pub tokens: usize,
    /// Sequences in one step, and rows of logits.
    pub sequences: usize,
    /// Positions in one sequence.
    pub context: usize,
    /// Pages in the KV cache.
    pub pages: usize,
}

impl Limits {
    /// Positions in the KV cache.
    pub fn slots(&self) -> usize {
        self.pages * PAGE
    }

    pub(crate) fn table_width(&self) -> usize {
        self.context.div_ceil(PAGE).next_multiple_of(VIEW_STEP)
    }

    /// No less than any step in each of its sizes.
    pub(crate) fn largest(self) -> Sizes {
        let Limits { tokens, sequences, .. } = self;
        Sizes {
            tokens,
            decoders: sequences,
            readers: sequences,
            most_queries: tokens,
            answers: sequences,
            limits: self,
        }
    }

    /// A step of decoders alone, with rows of padding so that few graphs serve all batches.
    pub(crate) fn decoding(self, count: usize) -> Sizes {
        let rows = if count <= 8 { count } else { count.next_multiple_of(8).min(self.sequences) };
        Sizes { tokens: rows, decoders: rows, readers: 0, most_queries: 0, answers: rows, limits: self }
    }
}

/// How to draw a token from a row of logits, as the op `sample` takes it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Draw {
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub uniform: f32,
}

/// One sequence's part in a step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sequence<'a> {
    /// How many of its positions are in the cache already.
    pub past: usize,
    /// The tokens that follow those.
    pub tokens: &'a [u32],
    /// Position `p` lies in page `pages[p / PAGE]`. No page that the step writes may be another sequence's.
    pub pages: &'a [u32],
    /// How many of its last tokens need logits.
    pub answers: usize,
    pub draw: Draw,
}

impl Sequence<'_> {
    pub fn length(&self) -> usize {
        self.past + self.tokens.len()
    }

    pub fn is_decoder(&self) -> bool {
        self.tokens.len() == 1
    }
}

/// The shape of a batch, which decides its kernels and its launches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sizes {
    pub tokens: usize,
    pub decoders: usize,
    pub readers: usize,
    pub most_queries: usize,
    pub answers: usize,
    pub limits: Limits,
}

impl Sizes {
    /// The batch must have its decoders first.
    pub fn of(batch: &[Sequence], limits: Limits) -> Sizes {
        let readers = &batch[batch.partition_point(Sequence::is_decoder)..];
        if readers.is_empty() {
            return limits.decoding(batch.len());
        }
        Sizes {
            tokens: batch.iter().map(|sequence| sequence.tokens.len()).sum(),
            decoders: batch.len() - readers.len(),
            readers: readers.len(),
            most_queries: readers.iter().map(|sequence| sequence.tokens.len()).max().unwrap_or(0),
            answers: batch.iter().map(|sequence| sequence.answers).sum(),
            limits,
        }
    }

    /// Each index tensor's name, its length with room to align the next, and what fills its rows of padding.
    fn fields(&self) -> [(&'static str, usize, u32); 12] {
        let &Sizes { tokens, decoders, readers, answers, .. } = self;
        // Out of bounds, which reads zeros and writes nothing.
        const NONE: u32 = u32::MAX;
        [
            ("ids", tokens, NONE),
            ("positions", tokens, 0),
            ("slots", tokens, NONE),
            ("decoder_lengths", decoders, 0),
            ("reader_lengths", readers, 0),
            ("query_starts", readers, 0),
            ("query_counts", readers, 0),
            ("picks", answers, NONE),
            ("temperature", answers, 0),
            ("top_k", answers, 0),
            ("top_p", answers, 0),
            ("uniform", answers, 0),
        ]
        .map(|(name, length, filler)| (name, length.next_multiple_of(VIEW_STEP), filler))
    }
}

/// The index tensors and the page tables on the device.
pub(crate) struct Indices {
    fields: Buffer,
    tables: Buffer,
    width: usize,
    /// What each row of `tables` holds. Between two steps few entries change, and only those are copied.
    mirror: Vec<Vec<u32>>,
}

impl Indices {
    pub fn bytes(limits: Limits) -> [usize; 2] {
        let fields = limits.largest().fields().iter().map(|(_, length, _)| length).sum();
        [fields, limits.sequences * limits.table_width()].map(|words: usize| words * WORD)
    }

    pub fn new(device: &Device, limits: Limits) -> Result<Indices, Error> {
        let [fields, tables] = Indices::bytes(limits).map(|bytes| device.alloc(bytes));
        Ok(Indices {
            fields: fields?,
            tables: tables?,
            width: limits.table_width(),
            mirror: vec![Vec::new(); limits.sequences],
        })
    }

    pub fn field(&self, name: &str, sizes: &Sizes) -> Result<Buffer, Error> {
        let before = sizes.fields().into_iter().take_while(|field| field.0 != name);
        tail(&self.fields, before.map(|(_, length, _)| length).sum())
    }

    /// The page tables from one row on.
    pub fn tables(&self, row: usize) -> Result<Buffer, Error> {
        tail(&self.tables, row * self.width)
    }

    pub fn write(&mut self, batch: &[Sequence], sizes: &Sizes) -> Result<(), Error> {
        let mut parts: [Vec<u32>; 12] = Default::default();
        let [ids, positions, slots, decoder_lengths, reader_lengths, starts, counts, picks, draws @ ..] = &mut parts;
        for (row, sequence) in batch.iter().enumerate() {
            if sequence.is_decoder() {
                decoder_lengths.push(sequence.length() as u32);
            } else {
                reader_lengths.push(sequence.length() as u32);
                starts.push(ids.len() as u32);
                counts.push(sequence.tokens.len() as u32);
            }
            ids.extend(sequence.tokens);
            for position in sequence.past..sequence.length() {
                positions.push(position as u32);
                slots.push(sequence.pages[position / PAGE] * PAGE as u32 + (position % PAGE) as u32);
            }
            picks.extend((ids.len() - sequence.answers..ids.len()).map(|row| row as u32));
            let Draw { temperature, top_k, top_p, uniform } = sequence.draw;
            for (field, word) in
                draws.iter_mut().zip([temperature.to_bits(), top_k, top_p.to_bits(), uniform.to_bits()])
            {
                field.resize(picks.len(), word);
            }
            self.write_table(row, &sequence.pages[..sequence.length().div_ceil(PAGE)])?;
        }
        parts.iter_mut().zip(sizes.fields()).for_each(|(part, (_, length, filler))| part.resize(length, filler));
        Ok(self.fields.write(bytemuck::cast_slice(&parts.concat()))?)
    }

    fn write_table(&mut self, row: usize, pages: &[u32]) -> Result<(), Error> {
        let same = pages.iter().zip(&self.mirror[row]).take_while(|(new, old)| new == old).count();
        if same < pages.len() {
            let first = same / VIEW_STEP * VIEW_STEP;
            tail(&self.tables, row * self.width + first)?.write(bytemuck::cast_slice(&pages[first..]))?;
            pages.clone_into(&mut self.mirror[row]);
        }
        Ok(())
    }
}

/// A buffer from one of its words on.
pub(crate) fn tail(buffer: &Buffer, word: usize) -> Result<Buffer, Error> {
    Ok(buffer.slice(word * WORD, buffer.len().saturating_sub(word * WORD))?)
}
