//! Builds the index tensors that the kernels read from a batch.
//!
//! They share one buffer, so that a step costs one copy to the device. An [`Order`] holds the data of that copy, and is
//! all that another rank needs to know about the step.

use crate::Error;
use crate::batch::{Draw, Limits, NONE, PAGE, Phase, Sequence, Sizes, VIEW_STEP, WORD, tail};
use tilewright_device::{Buffer, Device};

/// Each index tensor's name, its length rounded up to align the next one, and its padding value.
fn fields(sizes: &Sizes) -> [(&'static str, usize, u32); 18] {
    let &Sizes { tokens, decode_rows, prefill_seqs, answers, blocks, limits, .. } = sizes;
    let draws = if blocks > 0 { answers.max(limits.slab_rows()) } else { answers };
    [
        ("ids", tokens, NONE),
        ("positions", tokens, 0),
        ("slots", tokens, NONE),
        ("owners", decode_rows, NONE),
        ("decode_lengths", decode_rows, 0),
        ("prefill_lengths", prefill_seqs, 0),
        ("query_starts", prefill_seqs, 0),
        ("query_counts", prefill_seqs, 0),
        ("picks", answers, NONE),
        ("anchors", blocks, NONE),
        ("temperature", draws, 0),
        ("top_k", draws, 0),
        ("top_p", draws, 0),
        ("uniform", draws, 0),
        ("proposed", draws, NONE),
        ("sources", draws, NONE),
        ("depths", draws, 0),
        ("trial", draws, 0),
    ]
    .map(|(name, length, filler)| (name, length.next_multiple_of(VIEW_STEP), filler))
}

fn words(sizes: &Sizes) -> usize {
    fields(sizes).iter().map(|(_, length, _)| length).sum()
}

pub(crate) struct Order {
    pub sizes: Sizes,
    /// NCCL needs all ranks to replay a graph if one does.
    pub is_graph: bool,
    fields: Vec<u32>,
    /// The changed runs of the page tables, each with its offset in 32-bit words.
    patches: Vec<(usize, Vec<u32>)>,
}

/// Builds orders. It mirrors the device's page tables, so that only the few entries that change between steps are
/// copied.
pub(crate) struct Orders {
    limits: Limits,
    mirror: Vec<Vec<u32>>,
}

impl Orders {
    pub fn new(limits: Limits) -> Orders {
        Orders { limits, mirror: vec![Vec::new(); limits.sequences] }
    }

    pub fn next(&mut self, batch: &[Sequence]) -> Order {
        let sizes = Sizes::of(batch, self.limits);
        let mut parts = fields(&sizes).map(|(_, length, _)| Vec::with_capacity(length));
        let [ids, positions, slots, owners, lengths, prefill_lengths, starts, counts, picks, anchors, rest @ ..] =
            &mut parts;
        for (row, sequence) in batch.iter().enumerate() {
            // A draft block may reach past the sequence's pages. Attention then ignores those rows.
            let end = sequence.length().min(sequence.pages.len() * PAGE).min(self.limits.context);
            if sequence.phase == Phase::Prefill {
                prefill_lengths.push(end as u32);
                starts.push(ids.len() as u32);
                counts.push(sequence.tokens.len() as u32);
            }
            ids.extend(&*sequence.tokens);
            for position in sequence.past..sequence.length() {
                positions.push(position.min(self.limits.context - 1) as u32);
                let slot = || sequence.pages[position / PAGE] * PAGE as u32 + (position % PAGE) as u32;
                slots.push(if position < end { slot() } else { NONE });
                if sequence.phase != Phase::Prefill {
                    owners.push(row as u32);
                    lengths.push(if sequence.phase == Phase::Block { end } else { position + 1 } as u32);
                }
            }
            picks.extend((ids.len() - sequence.draws.len()..ids.len()).map(|row| row as u32));
            anchors.extend(sequence.tokens.first().filter(|_| sequence.phase == Phase::Block));
        }
        for Draw { temperature, top_k, top_p, uniform, proposed, depth, trial } in self.draws(batch, &sizes) {
            let [temperature, top_p, uniform, trial] = [temperature, top_p, uniform, trial].map(f32::to_bits);
            let (token, source) = proposed.unwrap_or((NONE, NONE));
            let words = [temperature, top_k, top_p, uniform, token, source, depth, trial];
            rest.iter_mut().zip(words).for_each(|(field, word)| field.push(word));
        }
        parts.iter_mut().zip(fields(&sizes)).for_each(|(part, (_, length, filler))| part.resize(length, filler));
        let patches = batch.iter().enumerate().filter_map(|(row, sequence)| self.patch(row, sequence.pages));
        Order { sizes, is_graph: sizes.prefill_seqs == 0, fields: parts.concat(), patches: patches.collect() }
    }

    /// The sampling parameters in the order of the rows of logits, which for a draft network are stored in slabs.
    fn draws(&self, batch: &[Sequence], sizes: &Sizes) -> Vec<Draw> {
        if sizes.blocks == 0 {
            return batch.iter().flat_map(|sequence| &sequence.draws).copied().collect();
        }
        let slab = self.limits.slab();
        let draw = |row: usize| batch.get(row % slab).map_or_else(Draw::default, |it| it.draws[row / slab]);
        (0..self.limits.slab_rows()).map(draw).collect()
    }

    fn patch(&mut self, row: usize, pages: &[u32]) -> Option<(usize, Vec<u32>)> {
        let same = pages.iter().zip(&self.mirror[row]).take_while(|(new, old)| new == old).count();
        (same < pages.len()).then(|| {
            pages.clone_into(&mut self.mirror[row]);
            let first = same / VIEW_STEP * VIEW_STEP;
            (row * self.limits.table_width() + first, pages[first..].to_vec())
        })
    }
}

impl Order {
    pub fn to_bytes(&self) -> Vec<u8> {
        let Sizes { tokens, decode_rows, prefill_seqs, most_queries, answers, blocks, .. } = self.sizes;
        let head = [tokens, decode_rows, prefill_seqs, most_queries, answers, blocks, self.is_graph.into()];
        let mut words = head.map(|size| size as u32).to_vec();
        words.extend(&self.fields);
        for (start, pages) in &self.patches {
            words.extend([start / VIEW_STEP, pages.len()].map(|size| size as u32));
            words.extend(pages);
        }
        words.into_iter().flat_map(u32::to_le_bytes).collect()
    }

    /// Returns `None` if the bytes are not a valid order.
    pub fn from_bytes(bytes: &[u8], limits: Limits) -> Option<Order> {
        let all: Vec<_> = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
        let (head, rest) = all.split_first_chunk::<7>()?;
        let [tokens, decode_rows, prefill_seqs, most_queries, answers, blocks, is_graph] =
            head.map(|size| size as usize);
        let sizes = Sizes { tokens, decode_rows, prefill_seqs, most_queries, answers, blocks, limits };
        let (fields, mut rest) = rest.split_at_checked(words(&sizes))?;
        let mut patches = Vec::new();
        while let Some((&[start, length], body)) = rest.split_first_chunk() {
            let pages;
            (pages, rest) = body.split_at_checked(length as usize)?;
            patches.push((start as usize * VIEW_STEP, pages.to_vec()));
        }
        Some(Order { sizes, is_graph: is_graph != 0, fields: fields.to_vec(), patches })
    }
}

/// The index tensors and the page tables on a device.
pub(crate) struct Indices {
    fields: Buffer,
    tables: Buffer,
    width: usize,
}

impl Indices {
    pub fn bytes(limits: Limits) -> [usize; 2] {
        [words(&limits.largest()), limits.sequences * limits.table_width()].map(|words| words * WORD)
    }

    pub fn new(device: &Device, limits: Limits) -> Result<Indices, Error> {
        let [fields, tables] = Indices::bytes(limits).map(|bytes| device.alloc(bytes));
        Ok(Indices { fields: fields?, tables: tables?, width: limits.table_width() })
    }

    pub fn field(&self, name: &str, sizes: &Sizes) -> Result<Buffer, Error> {
        let before = fields(sizes).into_iter().take_while(|field| field.0 != name);
        tail(&self.fields, before.map(|(_, length, _)| length).sum())
    }

    /// The page tables, starting at `row`.
    pub fn tables(&self, row: usize) -> Result<Buffer, Error> {
        tail(&self.tables, row * self.width)
    }

    pub fn write(&self, order: &Order) -> Result<(), Error> {
        for (start, pages) in &order.patches {
            tail(&self.tables, *start)?.write(bytemuck::cast_slice(pages))?;
        }
        Ok(self.fields.write(bytemuck::cast_slice(&order.fields))?)
    }
}
