//! Tensor memory (TMEM): where Blackwell's `tcgen05` instructions keep their accumulators, and find some operands.
//!
//! One thread of a partition starts a product, and only its warp waits for it. So the others learn of that through a `Barrier`, and one
//! must also come between their own loads or stores and a product on the same columns.

use crate::{MmaPlan, Slot, Value};

/// A run of columns. A column has a word in each of 128 lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Columns {
    pub first: u32,
    pub count: u32,
}

impl Columns {
    pub fn end(self) -> u32 {
        self.first.saturating_add(self.count)
    }

    pub fn overlaps(self, other: Columns) -> bool {
        self.first < other.end() && other.first < self.end()
    }
}

/// What a tile is to the instructions of a plan, which decides how it lies in its columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Sums,
    /// The operand along the instruction's rows.
    Rows,
    /// The block scales of either operand.
    Scales,
}

/// An operand of a product, seen as `[rows, K]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TmemOperand {
    Shared { slot: Slot, transposed: bool },
    Held(Columns),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TmemOp {
    /// Takes so many columns, a power of two from 32 on, which are then numbered from 0.
    Allocate(u32),
    /// Gives them back. A block must do that before it ends, since the next could not start otherwise.
    Free,
    Store {
        value: Value,
        to: Columns,
        role: Role,
        plan: MmaPlan,
    },
    /// Reads sums.
    Load {
        from: Columns,
        plan: MmaPlan,
    },
    /// Starts `a @ bᵀ`, which replaces `sums` unless it `adds` to them. It completes as an `Mma` does. With `scales` the operands
    /// are codes, as for `BlockScaledMma`. If the plan `is_paired`, both blocks of the cluster must come to it.
    Mma {
        operands: [TmemOperand; 2],
        scales: Option<[Columns; 2]>,
        sums: Columns,
        adds: bool,
        plan: MmaPlan,
    },
}
