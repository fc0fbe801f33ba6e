//! A thread's own loads, stores and atomics. Positions are 32 bits wide and offsets 64.

use super::ptx::Guard;
use super::role::{Registers, RoleEmitter};
use super::threads::{held_width, register_sources};
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::{self as ir, Dim, Elem, Index, Layout, View};
use tilewright_passes::decisions::access_width;

/// One access of a thread: `width` registers from `first`.
pub struct Piece {
    pub first: usize,
    pub pointer: Value,
    pub in_bounds: Guard,
}

/// What one index adds to the address of an element, in bytes, and what it asks of it.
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

impl RoleEmitter<'_> {
    /// How many neighbours of `view` each of this thread's accesses takes.
    pub fn width(&self, view: &View, layout: &Layout) -> u32 {
        held_width(layout, &self.kernel.view_type(view).shape, access_width(self.kernel, &self.facts, view))
    }

    pub fn pieces(&self, view: &View, layout: &Layout, width: u32) -> Vec<Piece> {
        let (b, tensor, registers) = (self.b, &self.kernel.tensors[view.tensor], layout.register_shape());
        let mut stride = Stride { dynamic: None, constant: tensor.elem.bytes().into() };
        let (mut base, mut common) = (self.pointer(view.tensor), None);
        let mut terms: Vec<Vec<Term>> = Vec::new();
        let mut next_axis = layout.rank();
        for (index, &dim) in view.index.iter().zip(&tensor.dims).rev() {
            let size = match dim {
                Dim::Static(size) => self.int(size),
                Dim::Dynamic(arg) => self.arg(arg),
            };
            let checked = !self.facts.in_bounds(index, dim);
            let below = |position, limit| checked.then(|| b.compare(Predicate::Below, position, limit));
            let bytes = |position| {
                let scaled = b.mul_const(b.sext(position, Type::I64), stride.constant);
                stride.dynamic.map_or(scaled, |dynamic| b.mul(scaled, dynamic))
            };
            let (rank, own): (usize, Vec<Term>) = match *index {
                Index::At(position) => {
                    base = b.offset(base, bytes(self.scalar(position)));
                    common = self.ptx.both(common, below(self.scalar(position), size));
                    (0, vec![Term { offset: None, constant: 0, in_bounds: None }])
                }
                Index::Span { start, end, .. } => {
                    let origin = b.add(self.scalar(start), self.origin(layout, next_axis - 1));
                    let limit = end.map_or(size, |end| b.max(b.min(self.scalar(end), size), self.int(0)));
                    base = b.offset(base, bytes(origin));
                    let term = |step: u32| Term {
                        offset: stride.dynamic.map(|_| bytes(self.int(step))),
                        constant: if stride.dynamic.is_some() { 0 } else { stride.constant.wrapping_mul(step.into()) },
                        in_bounds: below(b.add_const(origin, step.into()), limit),
                    };
                    (1, layout.register_offsets(next_axis - 1).into_iter().map(term).collect())
                }
                Index::Gather(positions) => {
                    let term = |at| Term { offset: Some(bytes(at)), constant: 0, in_bounds: below(at, size) };
                    (self.kernel.ty(positions).shape.len(), self.registers(positions).into_iter().map(term).collect())
                }
            };
            let axes: Vec<usize> = (next_axis - rank..next_axis).collect();
            // An index that is 1 long is replicated, even where the tile's layout pads that axis.
            let own_shape = match *index {
                Index::Gather(positions) => self.layout(positions).register_shape(),
                _ => axes.iter().map(|&axis| registers[axis]).collect(),
            };
            terms.push(register_sources(layout, &axes, &own_shape).map(|i| own[i]).collect());
            next_axis -= rank;
            match dim {
                Dim::Static(size) => stride.constant = stride.constant.wrapping_mul(size.into()),
                Dim::Dynamic(_) => {
                    let size = b.zext(size, Type::I64);
                    stride.dynamic = Some(stride.dynamic.map_or(size, |inner| b.mul(inner, size)));
                }
            }
        }
        let piece = |first: usize| {
            let own = || terms.iter().rev().map(|each| each[first]);
            let pointer = own().filter_map(|term| term.offset).fold(base, |pointer, offset| b.offset(pointer, offset));
            let constant = own().fold(0i64, |sum, term| sum.wrapping_add(term.constant));
            let in_bounds = own().fold(common, |all, term| self.ptx.both(all, term.in_bounds));
            Piece { first, pointer: b.offset_const(pointer, constant), in_bounds }
        };
        (0..layout.registers() as usize).step_by(width as usize).map(piece).collect()
    }

    /// The pieces of a view, each guarded also by `guard` and against padding.
    fn guarded_pieces(&self, view: &View, layout: &Layout, width: u32, guard: Guard) -> Vec<Piece> {
        let inside = self.inside(layout, &self.kernel.view_type(view).shape, guard);
        let guarded = |piece: Piece| Piece { in_bounds: self.ptx.both(piece.in_bounds, inside[piece.first]), ..piece };
        self.pieces(view, layout, width).into_iter().map(guarded).collect()
    }

    pub fn load(&self, view: &View, result: ir::Value) -> Registers {
        let (layout, element) = (self.layout(result), self.math.ty(self.kernel.ty(result).elem));
        let width = self.width(view, &layout);
        let pieces = self.guarded_pieces(view, &layout, width, None);
        let load = |Piece { in_bounds, pointer, .. }| match self.early.get() {
            // A stale line must not stay in the L1 cache for later loads to find.
            true => self.ptx.load_as(
                "ld.global.cg",
                in_bounds.unwrap_or_else(|| self.b.bool(true)),
                element,
                width,
                pointer,
            ),
            false => self.ptx.load(in_bounds, element, width, pointer),
        };
        pieces.into_iter().flat_map(load).collect()
    }

    pub fn store(&self, view: &View, value: ir::Value) {
        let (layout, registers) = (self.layout(value), self.registers(value));
        let width = self.width(view, &layout);
        for piece in self.guarded_pieces(view, &layout, width, self.is_first_holder(&layout)) {
            self.ptx.store(piece.in_bounds, &registers[piece.first..][..width as usize], piece.pointer);
        }
    }

    pub fn atomic_add(&self, view: &View, value: ir::Value) -> Registers {
        let (b, layout, registers) = (self.b, self.layout(value), self.registers(value));
        let kind = if self.kernel.ty(value).elem == Elem::F32 { "f32" } else { "s32" };
        let text = format!("@$4 atom.relaxed.gpu.global.add.{kind} $0, [$2], $3;");
        let add = |piece: Piece| {
            let addend = registers[piece.first];
            let operands = [b.zero(addend.ty), piece.pointer, addend, piece.in_bounds.unwrap_or_else(|| b.bool(true))];
            self.ptx.asm(&text, &[addend.ty], 1, &operands)[0]
        };
        let first_holder = self.is_first_holder(&layout);
        let old: Registers = self.guarded_pieces(view, &layout, 1, first_holder).into_iter().map(add).collect();
        if first_holder.is_some() { self.exchange(&old, value, value) } else { old }
    }
}
