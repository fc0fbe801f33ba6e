//! Per-thread global loads and stores, branch-free where possible.
//!
//! A buffer instruction takes a descriptor in scalar registers and a 32-bit offset in each lane, and drops what is out
//! of range. The descriptor starts at the view, not the tensor, so a step of a loop costs only scalar arithmetic, and
//! tensors can be of any size. A view that could span 2 GiB, as a gather from a KV cache does, takes whole pointers.

use super::interleave::Kind;
use super::isa::{Amd, bytes_of, carrier, carry, uncarry};
use crate::gpu::{Addresses, PartitionEmitter, Piece, Place, Registers};
use crate::mlir::{Guard, Type, Value};
use tilewright_ir::{self as ir, Layout, View};
use tilewright_passes::geometry::is_near;

const DESCRIPTOR: Type = Type::pointer(8);
const CONSTANT: Type = Type::pointer(4);

/// The instructions that may cross a scheduling barrier with this mask.
const ARITHMETIC_AND_LDS: u32 = 0x2 | 0x4 | 0x80;

/// The size of every descriptor's range. A lane that is masked off uses this offset, which is out of range.
const RANGE: u32 = 1 << 31;

/// The operands of one buffer instruction, whose registers start at `first`.
pub struct BufferAccess {
    pub first: usize,
    pub descriptor: Value,
    pub own_offset: Value,
    pub common_offset: Value,
}

impl PartitionEmitter<'_, Amd> {
    /// `origins` are as for [`PartitionEmitter::addresses`], and `guards` has one for each register.
    pub fn buffer_accesses(
        &self,
        view: &View,
        (layout, width): (&Layout, u32),
        origins: &[Value],
        guards: &[Guard],
    ) -> Vec<BufferAccess> {
        let (b, Addresses { base, common, places }) = (self.b, self.addresses(view, layout, width, origins, true));
        let whole = b.i64((RANGE - 1).into());
        let length = common.map_or(whole, |common| b.select(common, whole, b.i64(0)));
        let fields = [base, b.zero(Type::I16), length, self.int(self.isa.generation.buffer_flags())];
        let descriptor = self.call("make.buffer.rsrc", &fields, DESCRIPTOR);
        let access = |Place { first, offsets, constant, in_bounds }| {
            let offset = offsets.into_iter().reduce(|sum, term| b.add(sum, term)).unwrap_or_else(|| self.int(0));
            let own_offset =
                b.both(in_bounds, guards[first]).map_or(offset, |it| b.select(it, offset, self.int(RANGE)));
            // Padding can reach past the range, and is guarded.
            let common_offset = b.int(Type::I32, if constant < RANGE.into() { constant } else { 0 });
            BufferAccess { first, descriptor, own_offset, common_offset }
        };
        places.into_iter().map(access).collect()
    }

    /// A piece's pointer, or a pointer to zeros if the piece is out of bounds.
    pub fn readable(&self, piece: &Piece) -> Value {
        piece.in_bounds.map_or(piece.pointer, |within| self.b.select(within, piece.pointer, self.isa.zeros))
    }

    pub fn load(&self, view: &View, result: ir::Value) -> Registers {
        let (b, layout, tile) = (self.b, self.layout(result), self.kernel.ty(result));
        let (element, width) = (self.math.ty(tile.elem), self.width(view, &layout));
        let ty = carrier(element, width);
        if tile.is_scalar() && tile.elem.bytes() == 4 && !self.kernel.changing_tensors().contains(&view.tensor) {
            return vec![b.bitcast(self.load_constant(&self.pieces(view, &layout, 1)[0]), element)];
        }
        // A streamed weight's loads stay between the dot that frees its registers and the next one.
        let hold = || view.mode.evicts_first.then(|| self.perform("sched.barrier", &[self.int(ARITHMETIC_AND_LDS)]));
        let policy = self.int(hold().map_or(0, |()| self.isa.generation.non_temporal()));
        let carried: Registers = if is_near(self.kernel, view) {
            let guards = self.inside(&layout, &tile.shape, None);
            let load = |BufferAccess { descriptor, own_offset, common_offset, .. }| {
                self.call("raw.ptr.buffer.load", &[descriptor, own_offset, common_offset, policy], ty)
            };
            self.buffer_accesses(view, (&layout, width), &self.origins(&layout), &guards)
                .into_iter()
                .map(load)
                .collect()
        } else {
            let pieces = self.guarded_pieces(view, &layout, width, None);
            pieces.iter().map(|piece| b.load(ty, self.readable(piece), bytes_of(ty))).collect()
        };
        hold();
        carried.iter().for_each(|_| self.note(Kind::Global));
        carried.into_iter().flat_map(|carried| uncarry(b, carried, element)).collect()
    }

    /// A word that is the same for all lanes and does not change. The scalar unit loads it, so that waiting for it does not wait for
    /// the vector loads in flight.
    fn load_constant(&self, piece: &Piece) -> Value {
        self.b.load(Type::I32, self.b.value("llvm.addrspacecast", &[self.readable(piece)], CONSTANT, &[]), 4)
    }

    pub fn store(&self, view: &View, value: ir::Value) {
        let (b, layout, registers) = (self.b, self.layout(value), self.registers(value));
        let (width, first_holder) = (self.width(view, &layout), self.is_first_holder(&layout));
        let carried = |first: usize| carry(b, &registers[first..][..width as usize]);
        if !is_near(self.kernel, view) {
            for Piece { first, pointer, in_bounds } in self.guarded_pieces(view, &layout, width, first_holder) {
                let value = carried(first);
                b.guarded(in_bounds, || b.store(value, pointer, bytes_of(value.ty)));
            }
            return;
        }
        let guards = self.inside(&layout, &self.kernel.ty(value).shape, first_holder);
        for access in self.buffer_accesses(view, (&layout, width), &self.origins(&layout), &guards) {
            let BufferAccess { first, descriptor, own_offset, common_offset } = access;
            self.perform("raw.ptr.buffer.store", &[carried(first), descriptor, own_offset, common_offset, self.int(0)]);
        }
    }
}
