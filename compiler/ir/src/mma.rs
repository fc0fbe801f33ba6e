//! How a dot is divided among matrix instructions.

use crate::{Elem, Type};
use std::ops::Range;

/// Which of the target's matrix instructions a dot uses, and how the warps share it. It changes no result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct MmaPlan {
    /// An index into the target's table of matrix instructions.
    pub instruction: u32,
    /// Whether the operands are swapped, so that the instruction's M is the dot's N.
    pub swap: bool,
    /// The accumulator's M and N, as the instruction sees them, and (`depth`) K, all including any padding.
    pub shape: [u32; 2],
    pub depth: u32,
    /// The number of warps, or warpgroups, along M and along N.
    pub groups: [u32; 2],
    /// The M and N of one instruction.
    pub rows: u32,
    pub columns: u32,
    /// The neighbours along K that a lane holds of each operand, where that is not the instruction's usual number.
    pub run: Option<u32>,
    /// Whether the two blocks of a cluster run one instruction together, as a CTA pair. Each has its own rows and sums, and holds one half
    /// of the operand along the columns, in the order of their ranks.
    pub is_paired: bool,
}

/// The part of an accumulator that is covered when each warpgroup issues one instruction. Rows and columns are the
/// instruction's M and N.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Strip {
    /// The index of its *band*: the rows that one instruction from each warpgroup along M covers.
    pub band: u32,
    /// The first column, counted within each warpgroup's own columns.
    pub column: u32,
    /// Which of two sets of registers receives its products.
    pub set: u32,
}

impl MmaPlan {
    /// The columns of one warp or warpgroup.
    pub fn group_columns(&self) -> u32 {
        self.shape[1] / self.groups[1]
    }

    pub fn band_rows(&self) -> u32 {
        self.rows * self.groups[0]
    }

    /// The strips that cover the accumulator, band by band.
    pub fn strips(self) -> impl Iterator<Item = Strip> {
        let columns = (0..self.group_columns()).step_by(self.columns as usize);
        let across = move |band| columns.clone().map(move |column| Strip { band, column, set: 0 });
        (0..self.shape[0] / self.band_rows()).flat_map(across)
    }

    /// The type of one strip's products.
    pub fn strip_type(&self) -> Type {
        Type::tile(Elem::F32, &[self.band_rows(), self.columns * self.groups[1]])
    }

    pub fn rows_of(&self, band: u32) -> Range<u32> {
        band * self.band_rows()..(band + 1) * self.band_rows()
    }

    pub fn columns_of(self, strip: Strip) -> impl Iterator<Item = u32> {
        let firsts = (0..self.groups[1]).map(move |group| group * self.group_columns() + strip.column);
        firsts.flat_map(move |first| first..first + self.columns)
    }

    /// Whether a strip lies within the accumulator.
    pub(crate) fn has(&self, strip: Strip) -> bool {
        self.groups[1] > 0
            && self.rows_of(strip.band).end <= self.shape[0]
            && strip.column + self.columns <= self.group_columns()
            && strip.set < 2
    }
}
