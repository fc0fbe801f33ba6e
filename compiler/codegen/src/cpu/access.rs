//! Loads, stores and atomics through views.
//!
//! Bounds are checked in 32 bits, where a position that wraps is out of bounds too, and addresses are made in 64.
//! Checks that the facts prove are left out. Tensors need only be aligned to their elements.

use super::emitter::{Emitter, Reg};
use super::loops::Point;
use super::read::Reader;
use super::{clock, host};
use crate::mlir::{Predicate, Type};
use cranelift_entity::EntityRef;
use tilewright_ir::{AtomicOp, Dim, Index, Op, Value, View};

/// The cache level to prefetch into, as LLVM's locality hint.
#[derive(Clone, Copy)]
pub enum Cache {
    First = 3,
    Second = 2,
}

/// Where a point of a view lies in memory: at `row + along`, for the lanes that pass both checks.
struct Place {
    /// The part of the address that does not move with the lanes' axis, so that it leaves the innermost loop.
    row: Reg,
    row_inside: Option<Reg>,
    /// A byte offset: a scalar if the lanes are contiguous, else a vector.
    along: Option<Reg>,
    lanes_inside: Option<Reg>,
}

impl Reader<'_> {
    fn place(&mut self, view: &View, point: &Point) -> Place {
        let (e, b) = (self.e, self.e.b);
        let tensor = &e.kernel.tensors[view.tensor];
        let mut place =
            Place { row: e.tensors[view.tensor.index()], row_inside: None, along: None, lanes_inside: None };
        for (i, axes) in e.kernel.view_axes(view).into_iter().enumerate() {
            let (index, dim, inner) = (&view.index[i], tensor.dims[i], tensor.stride(i));
            let stride = inner
                .iter()
                .fold(b.i64(tensor.elem.bytes().into()), |n, &dim| b.mul(n, b.zext(e.size(dim), Type::I64)));
            let bytes = |position: Reg| b.mul(b.sext(position, Type::I64), b.splat(stride, position.ty.lanes));
            let position = match *index {
                Index::At(value) | Index::Gather(value) => {
                    let position = self.read(value, &point.project(axes.map(Some), b.i64(0)));
                    match position.ty.lanes {
                        1 => place.row = b.offset(place.row, bytes(position)),
                        _ => place.along = Some(place.along.map_or(bytes(position), |it| b.add(it, bytes(position)))),
                    }
                    position
                }
                Index::Span { start, .. } => {
                    let (start, at, lanes) = (e.scalar(start), point.at[axes.start], point.lanes_along(axes.start));
                    place.row = b.offset(place.row, bytes(start));
                    match lanes {
                        1 => place.row = b.offset(place.row, bytes(at)),
                        _ if inner.iter().all(|&dim| dim == Dim::Static(1)) => place.along = Some(bytes(at)),
                        _ => place.along = Some(bytes(e.counting_from(at, lanes))),
                    }
                    e.counting_from(b.add(start, b.trunc(at, Type::I32)), lanes)
                }
            };
            if !e.facts.in_bounds(index, dim) {
                let limit = match *index {
                    Index::Span { end: Some(end), .. } => b.max(b.min(e.scalar(end), e.size(dim)), b.i32(0)),
                    _ => e.size(dim),
                };
                // Given a constant mask of one lane, LLVM 22 turns a narrowing store into a scalar one of the wide
                // type, which writes past the element. So the mask's limit is hidden from the optimiser.
                let limit =
                    if position.ty.lanes > 1 { b.pure_asm("", "=r,0", &[limit], &[Type::I32])[0] } else { limit };
                let inside = b.compare(Predicate::Below, position, b.splat(limit, position.ty.lanes));
                match position.ty.lanes {
                    1 => place.row_inside = Some(place.row_inside.map_or(inside, |others| b.and(others, inside))),
                    _ => place.lanes_inside = b.both(place.lanes_inside, Some(inside)),
                }
            }
        }
        place
    }

    pub fn load(&mut self, view: &View, point: &Point) -> Reg {
        let (e, b) = (self.e, self.e.b);
        let Place { row, row_inside, along, lanes_inside } = self.place(view, point);
        let element = e.math.ty(e.kernel.tensors[view.tensor].elem);
        let (ty, align) = (element.vector(along.map_or(1, |_| point.lanes)), element.lane_bits() / 8);
        if let Some(offsets) = along.filter(|along| along.ty.lanes > 1) {
            let mask = lanes_inside.unwrap_or_else(|| b.int(Type::I1.vector(ty.lanes), 1));
            let mask = row_inside.map_or(mask, |inside| b.and(mask, b.splat(inside, ty.lanes)));
            return b.masked_load(ty, b.offset(row, offsets), mask);
        }
        // A row that is out of bounds is swapped for a row of zeros, which costs the loop along it nothing.
        let row = row_inside.map_or(row, |inside| b.select(inside, row, e.zeros));
        let address = along.map_or(row, |along| b.offset(row, along));
        match lanes_inside {
            None => b.load(ty, address, align),
            Some(mask) if e.has_masks() => b.masked_load(ty, address, mask),
            Some(mask) => {
                let partial = || {
                    let slot = b.alloca(ty.lanes * align, align);
                    b.store(b.zero(ty), slot, align);
                    e.copy_lanes(element, mask, address, slot);
                    vec![b.load(ty, slot, align)]
                };
                b.if_else(e.all(mask), &[ty], || vec![b.load(ty, address, align)], partial)[0]
            }
        }
    }
}

impl Emitter<'_> {
    fn size(&self, dim: Dim) -> Reg {
        match dim {
            Dim::Static(size) => self.b.i32(size.cast_signed()),
            Dim::Dynamic(arg) => self.args[arg.index()],
        }
    }

    /// `first, first + 1, ...` across the lanes.
    pub fn counting_from(&self, first: Reg, lanes: u32) -> Reg {
        let b = self.b;
        if lanes == 1 { first } else { b.add(b.splat(first, lanes), b.lane_numbers(first.ty.vector(lanes))) }
    }

    /// Whether there are masked accesses for every element size. If not, LLVM would write a branch for each lane.
    fn has_masks(&self) -> bool {
        host::has(self.cpu, "avx512bw")
    }

    fn all(&self, mask: Reg) -> Reg {
        self.b.value("llvm.intr.vector.reduce.and", &[mask], Type::I1, &[])
    }

    /// Copies the elements that `mask` has set, in a loop.
    fn copy_lanes(&self, element: Type, mask: Reg, from: Reg, to: Reg) {
        let (b, bytes) = (self.b, element.lane_bits() / 8);
        self.runs(mask.ty.lanes, 1, |lane, _| {
            let offset = b.mul_const(lane, bytes.into());
            b.when(b.value("llvm.extractelement", &[mask, lane], Type::I1, &[]), || {
                b.store(b.load(element, b.offset(from, offset), bytes), b.offset(to, offset), bytes);
            });
        });
    }

    pub fn store(&self, view: &View, value: Value) {
        let b = self.b;
        self.sweep(&self.kernel.ty(value).shape, self.width, |point| {
            let mut reader = self.reader();
            let Place { row, row_inside, along, lanes_inside } = reader.place(view, point);
            let lanes = point.lanes;
            // If no index varies across the lanes, they all have the same address.
            let along = along.unwrap_or_else(|| b.zero(Type::I64.vector(lanes)));
            // Scatters are slow even when they write nothing, and an idle vector need not be computed.
            let any = lanes_inside.map(|mask| b.value("llvm.intr.vector.reduce.or", &[mask], Type::I1, &[]));
            let wanted = row_inside.into_iter().chain(any).reduce(|row, any| b.and(row, any));
            b.when(wanted.unwrap_or_else(|| b.bool(true)), || {
                self.store_lanes(b.splat(reader.read(value, point), lanes), b.offset(row, along), lanes_inside);
            });
        });
    }

    fn store_lanes(&self, value: Reg, address: Reg, mask: Option<Reg>) {
        let (b, align, scattered) = (self.b, value.ty.lane_bits() / 8, address.ty.lanes > 1);
        match mask {
            None if scattered => b.masked_store(value, address, b.int(Type::I1.vector(value.ty.lanes), 1)),
            None => b.store(value, address, align),
            Some(mask) if scattered || self.has_masks() => b.masked_store(value, address, mask),
            Some(mask) => {
                let whole = self.all(mask);
                let slot = b.alloca(value.ty.lanes * align, align);
                b.store(value, b.select(whole, address, slot), align);
                b.when(b.xor(whole, b.bool(true)), || self.copy_lanes(value.ty.element(), mask, slot, address));
            }
        }
    }

    /// Atomically changes one element, and returns the old value.
    pub fn atomic(&self, op: AtomicOp, view: &View, value: Value, point: &Point) -> Reg {
        let (b, Place { row, row_inside, .. }) = (self.b, self.reader().place(view, point));
        let operands: Vec<_> = [value].into_iter().chain(op.second()).map(|it| self.read(it, point)).collect();
        let (ty, elem) = (operands[0].ty, self.kernel.ty(value).elem);
        let change = || vec![self.math.atomic(op, elem, row, &operands, &[], || clock::pause_and_read(b))];
        b.if_else(row_inside.unwrap_or_else(|| b.bool(true)), &[ty], change, || vec![b.zero(ty)])[0]
    }

    /// The bytes that `value` takes in the form in which it is read.
    pub fn stored_bytes(&self, value: Value) -> u32 {
        match self.fusion.fused_op(value) {
            Some(&(Op::Cast(from) | Op::Transpose { value: from, .. } | Op::Dequantize { codes: from, .. })) => {
                self.stored_bytes(from)
            }
            _ => self.kernel.ty(value).elements() as u32 * self.kernel.ty(value).elem.bytes(),
        }
    }

    /// If `value` is loaded from a part of some rows, the `i64` position at which that part starts.
    pub fn slice_start(&self, value: Value) -> Option<Reg> {
        match self.fusion.fused_op(value)? {
            &(Op::Cast(from) | Op::Transpose { value: from, .. }) => self.slice_start(from),
            Op::Load(view) => match (view.index.last()?, self.kernel.tensors[view.tensor].dims.last()?) {
                (&Index::Span { start, len, .. }, &Dim::Static(whole)) if len < whole => {
                    Some(self.b.sext(self.scalar(start), Type::I64))
                }
                _ => None,
            },
            _ => None,
        }
    }

    /// Prefetches the cache line of `value` at a point, if `value` is loaded from a tensor without a gather. The point
    /// may lie past the tile, and past the tensor.
    pub fn prefetch(&self, value: Value, point: &Point, cache: Cache) {
        let b = self.b;
        match self.fusion.fused_op(value) {
            Some(Op::Cast(value)) => self.prefetch(*value, point, cache),
            Some(&Op::Dequantize { codes, .. }) => {
                let per_code = self.kernel.ty(value).elements() / self.kernel.ty(codes).elements();
                self.prefetch(codes, &point.coarsened(b, per_code as u32), cache);
            }
            Some(Op::Transpose { value, axes }) => {
                self.prefetch(*value, &point.project(axes.iter().copied().map(Some), b.i64(0)), cache);
            }
            Some(Op::Load(view)) if !view.index.iter().any(|index| matches!(index, Index::Gather(_))) => {
                let address = self.reader().place(view, &Point::scalar(point.at.clone())).row;
                b.op(
                    "llvm.intr.prefetch",
                    &[address],
                    &[],
                    &[("rw", "0 : i32"), ("hint", &format!("{} : i32", cache as u32)), ("cache", "1 : i32")],
                );
            }
            _ => {}
        }
    }
}
