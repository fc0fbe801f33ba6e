//! Addresses in shared buffers, pipeline cursors, and per-thread shared loads and stores.

use super::Isa;
use super::partition::{PartitionEmitter, Registers};
use super::threads::held_width;
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::{self as ir, Buffer, BufferData, Layout, Pipeline, PipelineData, Slot};
use tilewright_passes::COPY_BYTES;

/// The consecutive elements of a row that the swizzle keeps contiguous.
pub fn unit(buffer: &BufferData) -> u32 {
    buffer.swizzle.min(COPY_BYTES) / buffer.elem.bytes()
}

/// A partition keeps two slot indices for each pipeline.
#[derive(Clone, Copy)]
pub enum Cursor {
    /// The next slot to acquire or, in a consumer partition, to wait for.
    Leading,
    /// The next slot to commit or release or, in a partition that is both producer and consumer, to wait for.
    Trailing,
}

impl<I: Isa> PartitionEmitter<'_, I> {
    pub fn slot_at(&self, pipeline: Pipeline, cursor: Cursor) -> Value {
        self.b.load(Type::I32, self.cursors[pipeline.as_u32() as usize][cursor as usize], 4)
    }

    /// Moves a cursor on. Gives the slot that it was at, and whether it has wrapped around.
    pub fn advance(&self, pipeline: Pipeline, cursor: Cursor) -> (Value, Value) {
        let (b, cell) = (self.b, self.cursors[pipeline.as_u32() as usize][cursor as usize]);
        let slot = self.slot_at(pipeline, cursor);
        let PipelineData { slots, local, .. } = self.kernel.pipelines[pipeline];
        let (wraps, next) = (b.compare(Predicate::Eq, slot, self.int(slots - 1)), b.add_const(slot, 1));
        // A pipeline between partitions needs the comparison anyway, to flip its phase.
        let is_masked = local && slots.is_power_of_two();
        b.store(if is_masked { b.and(next, self.int(slots - 1)) } else { b.select(wraps, self.int(0), next) }, cell, 4);
        (slot, wraps)
    }

    /// Where slot `number` of a buffer starts in shared memory.
    pub fn slot_offset(&self, buffer: Buffer, number: Option<Value>) -> Value {
        let buffer = &self.kernel.buffers[buffer];
        let moved = self.b.mul_const(number.unwrap_or_else(|| self.int(0)), buffer.stride.into());
        self.b.add_const(moved, buffer.offset.into())
    }

    pub fn slot_start(&self, Slot { buffer, slot }: Slot) -> Value {
        self.shared_at(self.slot_offset(buffer, slot.map(|slot| self.scalar(slot))))
    }

    /// [`BufferData::byte_offset`] of the element at `offset` from `origin`, where only the origin is unknown.
    /// Whole periods of the swizzle stay outside the XOR, so that they become immediates.
    pub fn swizzled(&self, buffer: &BufferData, origin: [Value; 2], offset: [u32; 2]) -> Value {
        let (b, panel) = (self.b, buffer.panel_columns());
        let outside = buffer.plain_offset(offset[0] / 8 * 8, offset[1] / panel * panel);
        let row = b.add_const(origin[0], (offset[0] % 8).into());
        let column = b.add_const(origin[1], (offset[1] % panel).into());
        let plain = [
            b.mul_const(b.div(column, self.int(panel)), buffer.panel_bytes().into()),
            b.mul_const(row, buffer.pitch().into()),
            b.mul_const(b.rem(column, self.int(panel)), buffer.elem.bytes().into()),
        ];
        let plain = b.add(b.add(plain[0], plain[1]), plain[2]);
        b.add_const(b.xor(plain, b.shr(b.and_const(plain, buffer.swizzle_mask().into()), 3)), outside.into())
    }

    /// For each register of `layout`, its address in a slot. A tile with fewer than two axes is a column.
    pub fn slot_addresses(&self, slot: Slot, layout: &Layout) -> impl Fn(usize) -> Value {
        let start = self.slot_start(slot);
        let origin = [0, 1].map(|axis| if axis < layout.rank() { self.origin(layout, axis) } else { self.int(0) });
        let offsets = layout.register_coordinates();
        move |i| {
            let offset = [0, 1].map(|axis| offsets[i].get(axis).copied().unwrap_or(0));
            self.b.offset(start, self.swizzled(&self.kernel.buffers[slot.buffer], origin, offset))
        }
    }

    /// The vector width, in elements, of an access to a slot. A one-axis tile is a column, which is contiguous too.
    fn slot_width(&self, slot: Slot, tile: ir::Value) -> u32 {
        let (buffer, shape) = (&self.kernel.buffers[slot.buffer], &self.kernel.ty(tile).shape);
        let most = if shape.len() == 1 { COPY_BYTES / buffer.elem.bytes() } else { unit(buffer) };
        held_width(&self.layout(tile), shape, most)
    }

    pub fn shared_store(&self, value: ir::Value, to: Slot) {
        let (layout, width) = (self.layout(value), self.slot_width(to, value) as usize);
        let address = self.slot_addresses(to, &layout);
        // In a pipeline, threads that hold the same elements all write them.
        let writes = to.slot.map_or_else(|| self.is_first_holder(&layout), |_| None);
        let guards = self.inside(&layout, &self.kernel.ty(value).shape, writes);
        for (i, values) in self.registers(value).chunks(width).enumerate() {
            I::store_shared(self, guards[i * width], values, address(i * width));
        }
    }

    pub fn shared_load(&self, from: Slot, result: ir::Value) -> Registers {
        let (layout, ty, width) = (self.layout(result), self.kernel.ty(result), self.slot_width(from, result));
        let (guards, address) = (self.inside(&layout, &ty.shape, None), self.slot_addresses(from, &layout));
        let read = |i| I::load_shared(self, guards[i], self.math.ty(ty.elem), width, address(i));
        (0..guards.len()).step_by(width as usize).flat_map(read).collect()
    }
}
