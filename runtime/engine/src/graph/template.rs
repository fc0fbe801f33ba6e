//! Ops without the sizes that change from step to step.

use super::kinds::{Kind, Size};
use crate::Error;
use crate::batch::{Limits, PAGE, Sizes};
use tilewright_device::dense_strides;
use tilewright_ops::{Op, Settings, Source, Storage, TensorSpec};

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

    /// The largest sizes of a step in which an op of this extent has `count` rows.
    pub fn at_most(self, count: usize, limits: Limits) -> Sizes {
        let largest = limits.largest();
        match self {
            Extent::Tokens => Sizes { tokens: count, ..largest },
            Extent::Decode => Sizes { decode_rows: count, ..largest },
            Extent::Prefill => {
                Sizes { tokens: largest.tokens.min(count + limits.rows), most_queries: count, ..largest }
            }
            Extent::Picking | Extent::Answers => Sizes { answers: count, ..largest },
            Extent::Blocks => Sizes { blocks: count, ..largest },
        }
    }
}

#[derive(Debug)]
pub(crate) struct Template {
    pub(super) kind: &'static Kind,
    pub(super) settings: Settings,
    pub extent: Extent,
    /// The pool of pages that its caches are in.
    pub(super) pool: usize,
    /// Its tensors that are some columns of wider rows, each with the length of those.
    pub(super) pitches: Vec<(String, usize)>,
    /// A user's file that runs in the op's place.
    pub(super) replacement: Option<Source>,
}

impl Template {
    pub(super) fn is_like(&self, other: &Template) -> bool {
        (self.kind.name, self.extent, self.pool) == (other.kind.name, other.extent, other.pool)
            && (&self.settings, &self.pitches) == (&other.settings, &other.pitches)
    }

    pub fn is(&self, kind: &Kind) -> bool {
        self.kind.name == kind.name
    }

    pub fn is_replaced(&self) -> bool {
        self.replacement.is_some()
    }

    /// The op at `count` tokens, for tuning and compiling.
    pub fn typical(&self, count: usize) -> Result<Op, Error> {
        self.with((self.kind.typical)(count).into_iter().chain([("tokens", count)]))
    }

    pub fn at(&self, sizes: &Sizes) -> Result<Op, Error> {
        let limits = sizes.limits;
        let tokens = match self.extent {
            Extent::Prefill | Extent::Picking => sizes.tokens,
            extent => extent.count(sizes),
        };
        let size = |size: Size| match size {
            Size::Slots => limits.pool_pages(self.pool) * PAGE,
            Size::States => limits.states,
            Size::Context => limits.context,
            Size::TableWidth => limits.table_width(),
            Size::Sequences => limits.sequences,
            Size::PrefillSequences => sizes.prefill_seqs,
            Size::MostQueries => sizes.most_queries,
            Size::Answers => sizes.answers,
            Size::SlabRows => limits.slab_rows(),
        };
        self.with(self.kind.sizes.iter().map(|&(key, own)| (key, size(own))).chain([("tokens", tokens)]))
    }

    fn with(&self, sizes: impl Iterator<Item = (&'static str, usize)>) -> Result<Op, Error> {
        let op = Op::new(self.kind.name, &sizes.fold(self.settings.clone(), |all, (key, size)| all.with(key, size)))?;
        let op = self.pitches.iter().try_fold(op, |op, (name, pitch)| {
            let strides = [&[*pitch], &dense_strides(&tensor(&op, name).shape)[1..]].concat();
            op.with_storage(name, Storage { strides, starts_aligned: true })
        })?;
        self.replacement.iter().try_fold(op, |op, source| op.replaced_by(source))
    }
}

pub(crate) fn row_bytes(spec: &TensorSpec) -> usize {
    spec.shape.iter().skip(1).product::<usize>() * spec.elem.bytes() as usize
}

pub(crate) fn tensor<'a>(op: &'a Op, name: &str) -> &'a TensorSpec {
    let spec = op.inputs().iter().chain(op.outputs()).find(|spec| spec.name == name);
    spec.unwrap_or_else(|| panic!("the graph gives `{}` a tensor `{name}`, which it lacks", op.name()))
}
