//! Shared memory at the scheduled level: buffers, and the multistage pipelines that synchronise their use.

use crate::Elem;
use cranelift_entity::entity_impl;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Buffer(u32);
entity_impl!(Buffer, "buffer");

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Pipeline(u32);
entity_impl!(Pipeline, "pipeline");

/// A pipeline in CUTLASS's sense: a multistage shared-memory buffer with its full and empty barriers. A *slot* is one
/// stage, and spans every [`BufferData`] that names the pipeline. The producer and the consumer each go through the
/// slots in circular order, and keep their position across loops and output tiles.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PipelineData {
    pub slots: u32,
    /// Whether the blocks of a cluster multicast into each other's slots, and so move through the pipeline together.
    pub clustered: bool,
    /// Whether one partition is both producer and consumer. `Acquire` and `Wait` then do not block, and an earlier
    /// `PipelineBarrier` must do the waiting.
    pub local: bool,
}

/// A shared-memory buffer of `slots` tiles of `[rows, columns]` elements. The columns are cut into panels of `swizzle`
/// bytes, stored one after another. Inside a panel the 16-byte units of a row are XOR-swizzled by the row index, so
/// that a column's units fall in different banks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BufferData {
    pub elem: Elem,
    pub rows: u32,
    pub columns: u32,
    /// A power of two up to 128. At 16 or less there is nothing to permute.
    pub swizzle: u32,
    /// Unused bytes after each row of a panel. If there are any, they take the place of the swizzle.
    pub pad: u32,
    pub slots: u32,
    pub pipeline: Option<Pipeline>,
    /// Where slot 0 starts in the block's shared memory.
    pub offset: u32,
    /// The bytes from one slot to the next.
    pub stride: u32,
}

impl BufferData {
    pub fn slot_bytes(&self) -> u32 {
        self.rows * (self.columns * self.elem.bytes() + self.columns / self.panel_columns() * self.pad)
    }

    /// Whether the two buffers overlap in shared memory.
    pub fn overlaps(&self, other: &BufferData) -> bool {
        let end = |it: &BufferData| {
            u64::from(it.offset) + u64::from(it.slots - 1) * u64::from(it.stride) + u64::from(it.slot_bytes())
        };
        u64::from(self.offset) < end(other) && u64::from(other.offset) < end(self)
    }

    pub fn panel_columns(&self) -> u32 {
        self.swizzle / self.elem.bytes()
    }

    /// The bytes from one row of a panel to the next.
    pub fn pitch(&self) -> u32 {
        self.swizzle + self.pad
    }

    pub fn panel_bytes(&self) -> u32 {
        self.rows * self.pitch()
    }

    /// The swizzle pattern repeats every eight rows, and a slot must be aligned to that period.
    pub fn alignment(&self) -> u32 {
        if self.pad > 0 { 16 } else { (8 * self.swizzle).max(16) }
    }

    /// The bits of an offset that the swizzle shifts down by three and XORs into it.
    pub fn swizzle_mask(&self) -> u32 {
        if self.pad > 0 { 0 } else { (self.swizzle.div_ceil(16) - 1) << 7 }
    }

    /// An element's byte offset in its slot before the swizzle.
    pub fn plain_offset(&self, row: u32, column: u32) -> u32 {
        let byte = column * self.elem.bytes();
        byte / self.swizzle * self.panel_bytes() + row * self.pitch() + byte % self.swizzle
    }

    /// An element's byte offset in its slot.
    pub fn byte_offset(&self, row: u32, column: u32) -> u32 {
        let plain = self.plain_offset(row, column);
        plain ^ ((plain & self.swizzle_mask()) >> 3)
    }
}
