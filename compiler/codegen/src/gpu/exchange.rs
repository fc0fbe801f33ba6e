//! Tiles that pass through shared memory: to change layout, or to be combined across warps.

use super::Isa;
use super::role::{Registers, RoleEmitter};
use super::threads::held_width;
use crate::mlir::{Guard, Type, Value};
use tilewright_ir::{self as ir, Elem, Layout};
use tilewright_passes::COPY_BYTES;
use tilewright_passes::geometry::exchange_pitch;

impl<I: Isa> RoleEmitter<'_, I> {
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
        I::barrier(self);
        let (width, writes) = places(from, self.is_first_holder(&self.layout(from)));
        for ((pointer, guard), values) in writes.into_iter().zip(registers.chunks(width as usize)) {
            let values: Registers = values.iter().map(|&value| self.math.cast(value, elem, stored)).collect();
            I::store_shared(self, guard, &values, pointer);
        }
        I::barrier(self);
        let (width, reads) = places(to, None);
        let read = |(pointer, guard)| I::load_shared(self, guard, self.math.ty(stored), width, pointer);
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

    /// Writes a thread's 32-bit values to scratch, at these offsets from `origin`, for the whole role to read.
    pub fn publish(&self, values: &[Value], origin: Value, offsets: &[u32], guard: Guard) {
        I::barrier(self);
        for (&value, &offset) in values.iter().zip(offsets) {
            I::store_shared(self, guard, &[value], self.scratch(self.b.add_const(origin, offset.into())));
        }
        I::barrier(self);
    }

    pub fn published(&self, ty: Type, origin: Value, offset: u32) -> Value {
        I::load_shared(self, None, ty, 1, self.scratch(self.b.add_const(origin, offset.into())))[0]
    }
}
