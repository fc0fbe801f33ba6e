//! Per-thread global loads and stores.

use super::Nvidia;
use crate::gpu::{PartitionEmitter, Piece, Registers};
use tilewright_ir::{self as ir, View};

impl PartitionEmitter<'_, Nvidia> {
    pub fn load(&self, view: &View, result: ir::Value) -> Registers {
        let (layout, element) = (self.layout(result), self.math.ty(self.kernel.ty(result).elem));
        let width = self.width(view, &layout);
        let pieces = self.guarded_pieces(view, &layout, width, None);
        let load = |Piece { in_bounds, pointer, .. }| match self.state.early.get() {
            // The previous kernel may still be writing, so bypass L1, where later loads would hit a stale line.
            true => self.ptx().load_as(
                "ld.global.cg",
                in_bounds.unwrap_or_else(|| self.b.bool(true)),
                element,
                width,
                pointer,
            ),
            false => self.ptx().load(in_bounds, element, width, pointer),
        };
        pieces.into_iter().flat_map(load).collect()
    }

    pub fn store(&self, view: &View, value: ir::Value) {
        let (layout, registers) = (self.layout(value), self.registers(value));
        let width = self.width(view, &layout);
        for piece in self.guarded_pieces(view, &layout, width, self.is_first_holder(&layout)) {
            self.ptx().store(piece.in_bounds, &registers[piece.first..][..width as usize], piece.pointer);
        }
    }
}
