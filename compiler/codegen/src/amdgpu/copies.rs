//! Asynchronous copies from global memory straight into shared memory (LDS).

use super::access::BufferAccess;
use super::interleave::Kind;
use super::isa::Amd;
use crate::gpu::{PartitionEmitter, unit};
use crate::mlir::Guard;
use tilewright_ir::{Layout, Slot, View};
use tilewright_passes::geometry::{copy_layout, is_near};

const SCOPE: &str = r#"[#llvm.alias_scope<id = "copies", domain = <id = "pipelines">>]"#;

/// Marks an LDS access as not aliasing the copies, since the pipeline already orders it against them. Otherwise LLVM
/// would make each access wait for all copies in flight.
pub const APART_FROM_COPIES: (&str, &str) = ("noalias_scopes", SCOPE);

impl PartitionEmitter<'_, Amd> {
    pub fn copy(&self, from: &View, to: Slot) {
        let (buffer, shape) = (&self.kernel.buffers[to.buffer], self.kernel.view_type(from).shape);
        let layout = copy_layout(buffer, shape.len(), self.gpu, self.partition.warps);
        let width = self.width(from, &layout).min(unit(buffer));
        let inside = self.inside(&layout, &shape, None);
        // A warp skips a copy that none of its lanes takes part in.
        let certain = inside.iter().step_by(width as usize).filter(|guard| guard.is_none()).count();
        self.state.copies.borrow_mut().insert(to.buffer, certain as u32);
        (0..certain).filter(|_| is_near(self.kernel, from)).for_each(|_| self.note(Kind::Global));
        if self.gpu.async_in_lane_order {
            return self.copy_in_lane_order(from, to, (&layout, width), &inside);
        }
        let (address, name) = (
            self.slot_addresses(to, &layout),
            format!("global.load.async.to.lds.b{}", 8 * width * buffer.elem.bytes()),
        );
        for piece in self.pieces(from, &layout, width) {
            let operands = [self.readable(&piece), address(piece.first), self.int(0), self.int(0)];
            self.b.guarded(inside[piece.first], || self.perform(&name, &operands));
        }
    }

    /// The hardware writes consecutive lanes to consecutive LDS addresses, so the swizzle is applied to the global
    /// address that each lane reads.
    fn copy_in_lane_order(&self, from: &View, to: Slot, (layout, width): (&Layout, u32), inside: &[Guard]) {
        let (b, buffer) = (self.b, &self.kernel.buffers[to.buffer]);
        let mut origins = self.origins(layout);
        if let [row, column] = &mut origins[..] {
            let flips = b.and_const(b.mul_const(*row, buffer.swizzle.into()), buffer.swizzle_mask().into());
            *column = b.xor(*column, b.shr(flips, 3 + buffer.elem.bytes().ilog2()));
        }
        let first_row = if layout.rank() > 0 { self.warp_origin(layout, 0) } else { self.int(0) };
        let start = b.offset(self.slot_start(to), b.mul_const(first_row, buffer.swizzle.into()));
        let (coordinates, bytes) = (layout.register_coordinates(), width * buffer.elem.bytes());
        let place = |first: usize| {
            let [row, column] = [0, 1].map(|axis| coordinates[first].get(axis).copied().unwrap_or(0));
            b.offset(start, self.int(buffer.plain_offset(row, column)))
        };
        if !is_near(self.kernel, from) {
            let attributes = [
                ("size", &*format!("{bytes} : i32")),
                ("offset", "0 : i32"),
                ("aux", "0 : i32"),
                ("alias_scopes", SCOPE),
            ];
            // LLVM 22 counts these loads in `lgkmcnt`, and the manual does not. So no read of the LDS may be in flight across one,
            // or the wait for that read could end too soon.
            let pieces = self.pieces_from(from, layout, width, &origins);
            self.hold_accesses();
            self.await_shared();
            for piece in pieces {
                let operands = [self.readable(&piece), place(piece.first)];
                b.guarded(inside[piece.first], || drop(b.op("rocdl.global.load.lds", &operands, &[], &attributes)));
            }
            return self.hold_accesses();
        }
        for access in self.buffer_accesses(from, (layout, width), &origins, &vec![None; inside.len()]) {
            let BufferAccess { first, descriptor, own_offset, common_offset } = access;
            let operands =
                [descriptor, place(first), self.int(bytes), own_offset, common_offset, self.int(0), self.int(0)];
            let copy = || drop(b.op("rocdl.raw.ptr.buffer.load.lds", &operands, &[], &[("alias_scopes", SCOPE)]));
            b.guarded(inside[first], copy);
        }
    }
}
