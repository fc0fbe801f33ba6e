//! Tiles that pass through shared memory: to change layout, or to be combined across warps.

use super::Isa;
use super::partition::{PartitionEmitter, Registers};
use super::threads::held_width;
use crate::mlir::{Guard, Predicate, Type, Value};
use std::ops::Range;
use tilewright_ir::{self as ir, Elem, Layout};
use tilewright_passes::COPY_BYTES;
use tilewright_passes::geometry::exchange_pitch;

/// Where a thread's registers lie among the bytes of a tile.
struct Places {
    /// This thread's first byte, and the largest such of any thread.
    origin: Value,
    last_origin: u32,
    bytes: u32,
    /// The vector width of an access, and each access's offset from the origin and its guard.
    width: u32,
    pieces: Vec<(u32, Guard)>,
}

impl<I: Isa> PartitionEmitter<'_, I> {
    /// Converts `registers` from the shape and layout of `from` to those of `to`. A tile that is larger than the
    /// scratch memory takes several rounds.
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
            let ((origin, offsets), inside) = (self.strided(&layout, &steps), self.inside(&layout, shape, guard));
            let width = held_width(&layout, shape, COPY_BYTES / elem.bytes());
            let last =
                |axis: usize| layout.extent(axis) - 1 - layout.register_offsets(axis).into_iter().max().unwrap_or(0);
            Places {
                origin,
                last_origin: steps.iter().enumerate().map(|(axis, step)| last(axis) * step).sum(),
                bytes: shape.first().map_or(elem.bytes(), |size| size * steps[0]),
                width,
                pieces: offsets.into_iter().zip(inside).step_by(width as usize).collect(),
            }
        };
        let (writes, reads) = (places(from, self.is_first_holder(&self.layout(from))), places(to, None));
        let values: Registers = registers.iter().map(|&value| self.math.cast(value, elem, stored)).collect();
        let mut results: Vec<Option<Registers>> = vec![None; reads.pieces.len()];
        let room = self.scheduled.shared.scratch[self.number].len() as u32;
        let room = if writes.bytes <= room { room } else { room / COPY_BYTES * COPY_BYTES };
        for start in (0..writes.bytes).step_by(room as usize) {
            let part = (writes.bytes > room).then_some(start..start + room);
            I::barrier(self);
            for (piece, pointer, guard) in self.pieces_in(&writes, part.clone()) {
                I::store_shared(
                    self,
                    guard,
                    &values[piece * writes.width as usize..][..writes.width as usize],
                    pointer,
                );
            }
            I::barrier(self);
            for (piece, pointer, guard) in self.pieces_in(&reads, part) {
                let read = I::load_shared(self, guard, self.math.ty(stored), reads.width, pointer);
                results[piece] = Some(match results[piece].take().zip(guard) {
                    Some((old, is_new)) => {
                        read.into_iter().zip(old).map(|(new, old)| b.select(is_new, new, old)).collect()
                    }
                    None => read,
                });
            }
        }
        let padding = || vec![b.zero(self.math.ty(stored)); reads.width as usize];
        results
            .into_iter()
            .flat_map(|read| read.unwrap_or_else(padding))
            .map(|it| self.math.cast(it, stored, elem))
            .collect()
    }

    /// The index, address and guard of each piece that may lie in `part`, the range of the tile's bytes that is in
    /// scratch memory in this round.
    fn pieces_in(&self, places: &Places, part: Option<Range<u32>>) -> Vec<(usize, Value, Guard)> {
        // Worked out before a loop, the guards of all rounds would not fit in the registers.
        let first = if part.is_some() { I::pinned(self, places.origin) } else { places.origin };
        let (b, origin) = (self.b, self.scratch(first));
        let piece = |(number, &(offset, guard)): (usize, &(u32, Guard))| {
            let Some(Range { start, end }) = part else {
                return Some((number, b.offset(origin, self.int(offset)), guard));
            };
            (offset < end && offset + places.last_origin >= start).then(|| {
                let place = b.add_const(first, i64::from(offset) - i64::from(start));
                (
                    number,
                    self.scratch(place),
                    b.both(guard, Some(b.compare(Predicate::Below, place, self.int(end - start)))),
                )
            })
        };
        places.pieces.iter().enumerate().filter_map(piece).collect()
    }

    /// Where this thread's registers lie in an array with strides `steps`: an origin, and each register's offset from
    /// it.
    pub fn strided(&self, layout: &Layout, steps: &[u32]) -> (Value, Vec<u32>) {
        let digits = steps
            .iter()
            .enumerate()
            .flat_map(|(axis, &step)| layout.weighted_digits(axis).map(move |(digit, weight)| (digit, weight * step)));
        let offset = |coordinates: Vec<u32>| coordinates.iter().zip(steps).map(|(at, step)| at * step).sum();
        (self.weigh(digits), layout.register_coordinates().into_iter().map(offset).collect())
    }

    /// Writes a thread's values to scratch, at these offsets from `origin`, for the whole partition to read.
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
