//! Builds the index tensors that the kernels read from a batch.
//!
//! They share one buffer, so that a step costs one copy to the device. An [`Order`] holds the data of that copy, and is
//! all that another rank needs to know about the step.

use crate::Error;
use crate::batch::{Draw, Limits, NONE, PAGE, Phase, Sequence, Sizes, VIEW_STEP, WORD, tail};
use crate::graph::Field;
use std::iter::{once, repeat_n};
use tilewright_device::{Buffer, Device};

/// Each index tensor, its length rounded up to align the next one, and its padding value. Those of all tokens come first,
/// so that their places depend on no other size.
fn fields(sizes: &Sizes) -> Vec<(Field, usize, u32)> {
    let &Sizes { tokens, decode_rows, prefill_seqs, answers, blocks, limits, .. } = sizes;
    let draws = if blocks > 0 { answers.max(limits.slab_rows()) } else { answers };
    let states = usize::from(limits.states > 0);
    let slots = (0..limits.pools()).map(|pool| (Field::Slots(pool), tokens, NONE));
    let others = [
        (Field::Owners, decode_rows, NONE),
        (Field::DecodeLengths, decode_rows, 0),
        (Field::DecodeStates, states * decode_rows, NONE),
        (Field::Runs, states * 2 * decode_rows, 1),
        (Field::PrefillLengths, prefill_seqs, 0),
        (Field::PrefillStates, states * prefill_seqs, NONE),
        (Field::QueryStarts, prefill_seqs, 0),
        (Field::QueryCounts, prefill_seqs, 0),
        (Field::Picks, answers, NONE),
        (Field::Anchors, blocks, NONE),
        (Field::Temperature, draws, 0),
        (Field::MaskedTemperature, draws, 0),
        (Field::TopK, draws, 0),
        (Field::TopP, draws, 0),
        (Field::Uniform, draws, 0),
        (Field::Proposed, draws, NONE),
        (Field::Sources, draws, NONE),
        (Field::Depths, draws, 0),
        (Field::Trial, draws, 0),
    ];
    let all = [(Field::Ids, tokens, NONE), (Field::Positions, tokens, 0)].into_iter().chain(slots).chain(others);
    all.map(|(field, length, filler)| (field, length.next_multiple_of(VIEW_STEP), filler)).collect()
}

/// Appends the words that one of a batch's sequences has in a field. Its tokens are the rows from `start`.
fn append(words: &mut Vec<u32>, field: Field, (index, start): (usize, usize), sequence: &Sequence, context: usize) {
    let &Sequence { phase, past, kept, state, .. } = sequence;
    let (count, positions) = (sequence.tokens.len(), past..sequence.length());
    // A draft block may reach past the sequence's pages. Attention then ignores those rows.
    let end = sequence.pages.iter().map(|pages| pages.len() * PAGE).fold(positions.end.min(context), usize::min);
    let (is_prefill, state) = (phase == Phase::Prefill, state.unwrap_or(NONE) as usize);
    let mut add = |own: &mut dyn Iterator<Item = usize>| words.extend(own.map(|word| word as u32));
    match field {
        Field::Ids => words.extend(&*sequence.tokens),
        Field::Positions => add(&mut positions.map(|position| position.min(context - 1))),
        Field::Slots(pool) => {
            add(&mut positions.map(|it| if it < end { sequence.slot(pool, it) } else { NONE as usize }))
        }
        Field::Picks => add(&mut (start + count - sequence.draws.len()..start + count)),
        Field::Anchors if phase == Phase::Block => words.push(sequence.tokens[0]),
        Field::Owners if !is_prefill => add(&mut repeat_n(index, count)),
        Field::DecodeLengths if !is_prefill => {
            add(&mut positions.map(|it| if phase == Phase::Block { end } else { it + 1 }))
        }
        Field::DecodeStates if !is_prefill => add(&mut once(state).chain(repeat_n(NONE as usize, count - 1))),
        Field::Runs if !is_prefill => add(&mut [count, kept].into_iter().chain(repeat_n(0, 2 * (count - 1)))),
        Field::PrefillLengths if is_prefill => add(&mut once(end)),
        Field::PrefillStates if is_prefill => add(&mut once(state)),
        Field::QueryStarts if is_prefill => add(&mut once(start)),
        Field::QueryCounts if is_prefill => add(&mut once(count)),
        _ => {}
    }
}

/// A draw's word in a field, if that is one of the sampling parameters.
fn word_of(draw: &Draw, field: Field) -> Option<u32> {
    Some(match field {
        Field::Temperature if draw.is_masked => 0,
        Field::Temperature | Field::MaskedTemperature => draw.temperature.to_bits(),
        Field::TopK => draw.top_k,
        Field::TopP => draw.top_p.to_bits(),
        Field::Uniform => draw.uniform.to_bits(),
        Field::Proposed => draw.proposed.map_or(NONE, |(token, _)| token),
        Field::Sources => draw.proposed.map_or(NONE, |(_, source)| source),
        Field::Depths => draw.depth,
        Field::Trial => draw.trial.to_bits(),
        _ => return None,
    })
}

fn words(sizes: &Sizes) -> usize {
    fields(sizes).iter().map(|(_, length, _)| length).sum()
}

pub(crate) struct Order {
    pub sizes: Sizes,
    /// NCCL needs all ranks to replay a graph if one does.
    pub is_graph: bool,
    /// The states to copy from one slot to another first, in this order.
    pub copies: Vec<[u32; 2]>,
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
        Orders { limits, mirror: vec![Vec::new(); limits.pools() * limits.sequences] }
    }

    pub fn next(&mut self, batch: &[Sequence], copies: Vec<[u32; 2]>) -> Order {
        let (limits, sizes) = (self.limits, Sizes::of(batch, self.limits));
        let (mut all, draws) = (Vec::with_capacity(words(&sizes)), self.draws(batch, &sizes));
        for (field, length, filler) in fields(&sizes) {
            let (end, mut start) = (all.len() + length, 0);
            all.extend(draws.iter().map_while(|draw| word_of(draw, field)));
            for (index, sequence) in batch.iter().enumerate() {
                append(&mut all, field, (index, start), sequence, limits.context);
                start += sequence.tokens.len();
            }
            all.resize(end, filler);
        }
        let tables = batch.iter().enumerate().flat_map(|(row, it)| (row..).step_by(limits.sequences).zip(it.pages));
        let patches = tables.filter_map(|(row, pages)| self.patch(row, pages)).collect();
        Order {
            sizes,
            is_graph: sizes.prefill_seqs == 0 || sizes.tokens <= limits.pieced,
            copies,
            fields: all,
            patches,
        }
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
        let head =
            [tokens, decode_rows, prefill_seqs, most_queries, answers, blocks, self.is_graph.into(), self.copies.len()];
        let mut words = head.map(|size| size as u32).to_vec();
        words.extend(self.copies.as_flattened().iter().chain(&self.fields));
        for (start, pages) in &self.patches {
            words.extend([start / VIEW_STEP, pages.len()].map(|size| size as u32));
            words.extend(pages);
        }
        words.into_iter().flat_map(u32::to_le_bytes).collect()
    }

    /// Returns `None` if the bytes are not a valid order.
    pub fn from_bytes(bytes: &[u8], limits: Limits) -> Option<Order> {
        let all: Vec<_> = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
        let (head, rest) = all.split_first_chunk::<8>()?;
        let [tokens, decode_rows, prefill_seqs, most_queries, answers, blocks, is_graph, copies] =
            head.map(|size| size as usize);
        let sizes = Sizes { tokens, decode_rows, prefill_seqs, most_queries, answers, blocks, limits };
        let (copies, rest) = rest.split_at_checked(2 * copies)?;
        let (fields, mut rest) = rest.split_at_checked(words(&sizes))?;
        let mut patches = Vec::new();
        while let Some((&[start, length], body)) = rest.split_first_chunk() {
            let pages;
            (pages, rest) = body.split_at_checked(length as usize)?;
            patches.push((start as usize * VIEW_STEP, pages.to_vec()));
        }
        Some(Order {
            sizes,
            is_graph: is_graph != 0,
            copies: copies.as_chunks().0.to_vec(),
            fields: fields.to_vec(),
            patches,
        })
    }
}

pub(crate) type Written = Result<(), tilewright_device::Error>;

/// The index tensors and the page tables on a device.
pub(crate) struct Indices {
    fields: Buffer,
    tables: Buffer,
    limits: Limits,
}

impl Indices {
    pub fn bytes(limits: Limits) -> [usize; 2] {
        [words(&limits.largest()), limits.pools() * limits.sequences * limits.table_width()].map(|words| words * WORD)
    }

    pub fn new(device: &Device, limits: Limits) -> Result<Indices, Error> {
        let [fields, tables] = Indices::bytes(limits).map(|bytes| device.alloc(bytes));
        Ok(Indices { fields: fields?, tables: tables?, limits })
    }

    pub fn field(&self, field: Field, sizes: &Sizes) -> Result<Buffer, Error> {
        let before = fields(sizes).into_iter().take_while(|other| other.0 != field);
        tail(&self.fields, before.map(|(_, length, _)| length).sum())
    }

    /// A pool's page tables, starting at `row`.
    pub fn tables(&self, pool: usize, row: usize) -> Result<Buffer, Error> {
        tail(&self.tables, (pool * self.limits.sequences + row) * self.limits.table_width())
    }

    pub fn write(&self, order: &Order, mut write: impl FnMut(&Buffer, &[u8]) -> Written) -> Result<(), Error> {
        for (start, pages) in &order.patches {
            write(&tail(&self.tables, *start)?, bytemuck::cast_slice(pages))?;
        }
        Ok(write(&self.fields, bytemuck::cast_slice(&order.fields))?)
    }
}
