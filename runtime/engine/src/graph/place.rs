//! The buffers that calls read and write.

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Weight(String),
    /// Activations, which every layer shares. They start as zeros.
    Work(&'static str),
    /// A tensor that only a user's replacement of an op has.
    Private(String),
    /// The expert 0 and the weight 1 for each token, for a dense MLP that runs as a single expert.
    Zeros,
    Ones,
    /// An index tensor that the host writes for each step.
    Index(Field),
    /// A pool's page tables of the decode sequences, and of the prefill sequences.
    DecodePages(usize),
    PrefillPages(usize),
    /// A pool's page table for each decode row.
    RowPages(usize),
    /// A tensor with a row for each slot of a pool of pages.
    Cache {
        name: String,
        pool: usize,
    },
    /// A tensor with a row for each sequence's recurrent state.
    State(String),
    /// The table of one of the graph's rotaries.
    Rotation(usize),
    /// The experts that one of the graph's routings chose. Each has its own, so that they can be counted after the step.
    Choices(usize),
    /// One [slab](crate::Limits::slab) of a place.
    Slab(Box<Place>, usize),
    /// The columns from `first` on of a work buffer whose rows have `pitch` elements.
    Columns {
        of: Box<Place>,
        first: usize,
        pitch: usize,
    },
}

/// The index tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Field {
    Ids,
    Positions,
    /// Each token's slot in a pool of pages.
    Slots(usize),
    /// For each decode row: its sequence, that sequence's length up to the row, its state's slot, and its `runs`.
    Owners,
    DecodeLengths,
    DecodeStates,
    Runs,
    PrefillLengths,
    PrefillStates,
    QueryStarts,
    QueryCounts,
    /// The rows that need logits.
    Picks,
    Anchors,
    /// The parts of a [`Draw`](crate::batch::Draw).
    Temperature,
    MaskedTemperature,
    TopK,
    TopP,
    Uniform,
    Proposed,
    Sources,
    Depths,
    Trial,
}

impl Place {
    /// The buffer that this place is part of.
    pub fn whole(&self) -> &Place {
        match self {
            Place::Slab(whole, _) | Place::Columns { of: whole, .. } => whole,
            _ => self,
        }
    }
}

pub(crate) const RESIDUAL: Place = Place::Work("residual");
pub(crate) const NORMED: Place = Place::Work("normed");
pub(crate) const BRANCH: Place = Place::Work("branch");
pub(crate) const LOGITS: Place = Place::Work("logits");
/// For each row of logits, a bit for each token that a grammar allows. The host writes it.
pub(crate) const ALLOWED: Place = Place::Work("allowed");
pub(crate) const SAMPLED: Place = Place::Work("sampled");
/// A draft network's logits, its tokens and its confidence in each, in slabs.
pub(crate) const DRAFTED: Place = Place::Work("drafted");
pub(crate) const PROPOSED: Place = Place::Work("proposed");
pub(crate) const CONFIDENCE: Place = Place::Work("confidence");
