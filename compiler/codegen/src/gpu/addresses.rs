//! Where a thread's part of a view lies in its tensor, and whether it is in bounds. Positions are 32 bits wide.

use super::Isa;
use super::partition::PartitionEmitter;
use super::threads::{held_width, register_sources};
use crate::mlir::{Guard, Predicate, Type, Value};
use tilewright_ir::{self as ir, Dim, Index, Layout, View};

/// One access of a thread: `width` registers from `first`.
pub struct Piece {
    pub first: usize,
    pub pointer: Value,
    pub in_bounds: Guard,
}

/// A thread's accesses to a view, as a part that all threads have in common and a part for each.
pub struct Addresses {
    pub base: Value,
    /// The part of the bounds check that is the same for all of them.
    pub common: Guard,
    pub places: Vec<Place>,
}

/// One access: its registers start at `first`, and its bytes at the base plus `offsets` plus `constant`.
pub struct Place {
    pub first: usize,
    pub offsets: Vec<Value>,
    pub constant: i64,
    pub in_bounds: Guard,
}

/// One index's contribution to an element's byte address, and its bounds check.
#[derive(Clone, Copy)]
struct Term {
    offset: Option<Value>,
    constant: i64,
    in_bounds: Guard,
}

/// The bytes from one position of an axis to the next. A static one gives addresses with immediate offsets.
#[derive(Clone, Copy)]
struct Stride {
    dynamic: Option<Value>,
    constant: i64,
}

impl<I: Isa> PartitionEmitter<'_, I> {
    /// The vector width, in elements, of this thread's accesses to `view`.
    pub fn width(&self, view: &View, layout: &Layout) -> u32 {
        held_width(layout, &self.kernel.view_type(view).shape, view.mode.width)
    }

    /// `origins` are the coordinates of the thread's first register. For a view that `is_near`, the base is the same in
    /// all threads and offsets are 32 bits wide; else they are 64.
    pub fn addresses(&self, view: &View, layout: &Layout, width: u32, origins: &[Value], is_near: bool) -> Addresses {
        self.addresses_within(view, layout, width, origins, (is_near, view.index.len()))
    }

    /// Where a span's positions end on an axis.
    pub fn limit(&self, end: Option<ir::Value>, dim: Dim) -> Value {
        let size = self.size(dim);
        end.map_or(size, |end| self.b.max(self.b.min(self.scalar(end), size), self.int(0)))
    }

    pub fn size(&self, dim: Dim) -> Value {
        match dim {
            Dim::Static(size) => self.int(size),
            Dim::Dynamic(arg) => self.arg(arg),
        }
    }

    fn stride(&self, view: &View, axis: usize) -> Stride {
        let (b, tensor) = (self.b, &self.kernel.tensors[view.tensor]);
        let mut stride = Stride { dynamic: None, constant: tensor.elem.bytes().into() };
        for &factor in tensor.stride(axis).iter().rev() {
            match factor {
                Dim::Static(size) => stride.constant = stride.constant.wrapping_mul(size.into()),
                Dim::Dynamic(arg) => {
                    // This shows LLVM the low bits of the addresses, so that a shift by a constant costs nothing.
                    let (size, multiple) = (self.arg(arg), i64::from(self.kernel.args[arg].multiple));
                    let size = if view.mode.is_realigned { b.and_const(size, -(multiple & -multiple)) } else { size };
                    let size = b.zext(size, Type::I64);
                    stride.dynamic = Some(stride.dynamic.map_or(size, |inner| b.mul(inner, size)));
                }
            }
        }
        stride
    }

    /// The bytes from one position of an axis to the next, as an `i64`.
    pub fn stride_bytes(&self, view: &View, axis: usize) -> Value {
        let Stride { dynamic, constant } = self.stride(view, axis);
        dynamic.map_or_else(|| self.b.i64(constant), |dynamic| self.b.mul_const(dynamic, constant))
    }

    /// Only the first `checked` indices are tested against their bounds.
    fn addresses_within(
        &self,
        view: &View,
        layout: &Layout,
        width: u32,
        origins: &[Value],
        (is_near, checked): (bool, usize),
    ) -> Addresses {
        let (b, tensor, registers) = (self.b, &self.kernel.tensors[view.tensor], layout.register_shape());
        let (mut base, mut common) = (self.pointer(view.tensor), view.only_if.map(|condition| self.scalar(condition)));
        let mut terms: Vec<Vec<Term>> = Vec::new();
        for (place, axes) in self.kernel.view_axes(view).into_iter().enumerate().rev() {
            let (index, dim, stride) = (&view.index[place], tensor.dims[place], self.stride(view, place));
            let (size, checked) = (self.size(dim), place < checked && !self.facts.in_bounds(index, dim));
            let below = |position, limit| checked.then(|| b.compare(Predicate::Below, position, limit));
            let bytes = |position| {
                let scaled = b.mul_const(b.sext(position, Type::I64), stride.constant);
                stride.dynamic.map_or(scaled, |dynamic| b.mul(scaled, dynamic))
            };
            let own_bytes = |position| if is_near { b.mul_const(position, stride.constant) } else { bytes(position) };
            let own: Vec<Term> = match *index {
                Index::At(position) => {
                    base = b.offset(base, bytes(self.scalar(position)));
                    common = self.b.both(common, below(self.scalar(position), size));
                    vec![Term { offset: None, constant: 0, in_bounds: None }]
                }
                Index::Span { start, end, .. } => {
                    let origin = b.add(self.scalar(start), origins[axes.start]);
                    let limit = self.limit(end, dim);
                    base = b.offset(base, bytes(if is_near { self.scalar(start) } else { origin }));
                    let near = is_near.then(|| own_bytes(origins[axes.start]));
                    let term = |step: u32| Term {
                        offset: stride.dynamic.map(|_| bytes(self.int(step))).or(near),
                        constant: if stride.dynamic.is_some() { 0 } else { stride.constant.wrapping_mul(step.into()) },
                        in_bounds: below(b.add_const(origin, step.into()), limit),
                    };
                    layout.register_offsets(axes.start).into_iter().map(term).collect()
                }
                Index::Gather(positions) => {
                    let term = |at| Term { offset: Some(own_bytes(at)), constant: 0, in_bounds: below(at, size) };
                    self.registers(positions).into_iter().map(term).collect()
                }
            };
            let axes: Vec<usize> = axes.collect();
            // An index that is 1 long is replicated, even where the tile's layout pads that axis.
            let own_shape = match *index {
                Index::Gather(positions) => self.layout(positions).register_shape(),
                _ => axes.iter().map(|&axis| registers[axis]).collect(),
            };
            terms.push(register_sources(layout, &axes, &own_shape).map(|i| own[i]).collect());
        }
        let place = |first: usize| {
            let own = || terms.iter().rev().map(|each| each[first]);
            Place {
                first,
                offsets: own().filter_map(|term| term.offset).collect(),
                constant: own().fold(0i64, |sum, term| sum.wrapping_add(term.constant)),
                in_bounds: own().fold(None, |all, term| b.both(all, term.in_bounds)),
            }
        };
        let places = (0..layout.registers() as usize).step_by(width as usize).map(place).collect();
        Addresses { base, common, places }
    }

    /// A whole pointer for each access.
    pub fn pieces(&self, view: &View, layout: &Layout, width: u32) -> Vec<Piece> {
        self.pieces_from(view, layout, width, &self.origins(layout))
    }

    /// The same for a part of the view, in which this thread's first register is at `origins`.
    pub fn pieces_from(&self, view: &View, layout: &Layout, width: u32, origins: &[Value]) -> Vec<Piece> {
        self.with_pointers(self.addresses(view, layout, width, origins, false))
    }

    /// A piece for each run of `run` consecutive elements. The caller checks the bounds of the last axis.
    pub fn unbounded_runs(&self, view: &View, layout: &Layout, run: u32) -> Vec<Piece> {
        self.with_pointers(self.addresses_within(
            view,
            layout,
            run,
            &self.origins(layout),
            (false, view.index.len() - 1),
        ))
    }

    fn with_pointers(&self, Addresses { base, common, places }: Addresses) -> Vec<Piece> {
        let b = self.b;
        let piece = |Place { first, offsets, constant, in_bounds }| {
            let pointer = offsets.into_iter().fold(base, |pointer, offset| b.offset(pointer, offset));
            Piece { first, pointer: b.offset_const(pointer, constant), in_bounds: b.both(common, in_bounds) }
        };
        places.into_iter().map(piece).collect()
    }

    /// The pieces of a view, each guarded also by `guard` and against padding.
    pub fn guarded_pieces(&self, view: &View, layout: &Layout, width: u32, guard: Guard) -> Vec<Piece> {
        let inside = self.inside(layout, &self.kernel.view_type(view).shape, guard);
        let guarded = |piece: Piece| Piece { in_bounds: self.b.both(piece.in_bounds, inside[piece.first]), ..piece };
        self.pieces(view, layout, width).into_iter().map(guarded).collect()
    }
}
