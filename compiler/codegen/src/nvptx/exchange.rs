//! Tiles that pass through shared memory: to change layout, or to become a matrix instruction's operand.

use super::ptx::Guard;
use super::role::{Registers, RoleEmitter};
use super::threads::held_width;
use crate::mlir::{Type, Value};
use tilewright_ir::{self as ir, Buffer, BufferData, Elem, Layout};
use tilewright_passes::decisions::{COPY_BYTES, exchange_pitch};

impl RoleEmitter<'_> {
    /// Gives `registers`, which have the shape and layout of `from`, in the shape and layout of `to`.
    pub fn exchange(&self, registers: &[Value], from: ir::Value, to: ir::Value) -> Registers {
        let (b, elem) = (self.b, self.kernel.ty(from).elem);
        let stored = if elem == Elem::Bool { Elem::U8 } else { elem };
        let same_shape = self.kernel.ty(from).shape == self.kernel.ty(to).shape;
        let places = |value: ir::Value, guard: Guard| {
            let (shape, layout) = (&self.kernel.ty(value).shape, self.layout(value));
            let mut steps = vec![elem.bytes(); shape.len()];
            for axis in (1..shape.len()).rev() {
                let pitched = same_shape && axis == shape.len() - 1;
                steps[axis - 1] = steps[axis] * if pitched { exchange_pitch(shape, elem.bytes()) } else { shape[axis] };
            }
            let (origin, offsets) = self.strided(&layout, &steps);
            let (origin, width) = (self.scratch(origin), held_width(&layout, shape, COPY_BYTES / elem.bytes()));
            let each = offsets.into_iter().zip(self.inside(&layout, shape, guard)).step_by(width as usize);
            (width, each.map(|(offset, guard)| (b.offset(origin, self.int(offset)), guard)).collect::<Vec<_>>())
        };
        self.barrier();
        let (width, writes) = places(from, self.is_first_holder(&self.layout(from)));
        for ((pointer, guard), values) in writes.into_iter().zip(registers.chunks(width as usize)) {
            let values: Registers = values.iter().map(|&value| self.math.cast(value, elem, stored)).collect();
            self.ptx.store(guard, &values, pointer);
        }
        self.barrier();
        let (width, reads) = places(to, None);
        let read = |(pointer, guard)| self.ptx.load(guard, self.math.ty(stored), width, pointer);
        reads.into_iter().flat_map(read).map(|value| self.math.cast(value, stored, elem)).collect()
    }

    /// Where this thread's registers lie in an array with these steps along its axes: an origin, and each one's
    /// offset from that.
    pub fn strided(&self, layout: &Layout, steps: &[u32]) -> (Value, Vec<u32>) {
        let digits = steps
            .iter()
            .enumerate()
            .flat_map(|(axis, &step)| layout.weighted_digits(axis).map(move |(digit, weight)| (digit, weight * step)));
        let offset = |coordinates: Vec<u32>| coordinates.iter().zip(steps).map(|(at, step)| at * step).sum();
        (self.weigh(digits), layout.register_coordinates().into_iter().map(offset).collect())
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
            b.mul_const(row, buffer.swizzle.into()),
            b.mul_const(b.rem(column, self.int(panel)), buffer.elem.bytes().into()),
        ];
        let plain = b.add(b.add(plain[0], plain[1]), plain[2]);
        b.add_const(b.xor(plain, b.shr(b.and_const(plain, buffer.swizzle_mask().into()), 3)), outside.into())
    }

    /// For each register of `layout`, its address in the slot of `buffer` that starts at `slot`.
    pub fn slot_addresses(&self, buffer: &BufferData, slot: Value, layout: &Layout) -> impl Fn(usize) -> Value {
        let (origin, offsets) = ([0, 1].map(|axis| self.origin(layout, axis)), layout.register_coordinates());
        move |i| self.b.offset(slot, self.swizzled(buffer, origin, [offsets[i][0], offsets[i][1]]))
    }

    pub fn stash(&self, value: ir::Value, to: Buffer) {
        let (buffer, layout, shape) = (&self.kernel.buffers[to], self.layout(value), &self.kernel.ty(value).shape);
        let width = held_width(&layout, shape, COPY_BYTES / buffer.elem.bytes()) as usize;
        let address = self.slot_addresses(buffer, self.shared_at(self.int(buffer.offset)), &layout);
        let guards = self.inside(&layout, shape, self.is_first_holder(&layout));
        for (i, values) in self.registers(value).chunks(width).enumerate() {
            self.ptx.store(guards[i * width], values, address(i * width));
        }
        self.ptx.fence_async_proxy();
    }

    /// Writes a thread's 32-bit values to scratch, at these offsets from `origin`, for the whole role to read.
    pub fn publish(&self, values: &[Value], origin: Value, offsets: &[u32], guard: Guard) {
        self.barrier();
        for (&value, &offset) in values.iter().zip(offsets) {
            self.ptx.store(guard, &[value], self.scratch(self.b.add_const(origin, offset.into())));
        }
        self.barrier();
    }

    pub fn published(&self, ty: Type, origin: Value, offset: u32) -> Value {
        self.b.load(ty, self.scratch(self.b.add_const(origin, offset.into())), 4)
    }
}
