//! Copies by gfx1250's tensor data mover (TDM), which takes a box from a descriptor in scalar registers.

use super::isa::Amd;
use crate::gpu::PartitionEmitter;
use crate::mlir::{Type, Value};
use tilewright_ir::{Index, Layout, Slot, View};

/// The first word of a descriptor that is to be carried out, and the type in the top bits of its address.
const VALID: u32 = 1;
const IMAGE: u32 = 2 << 30;
const PADS: u32 = 1 << 20;

impl PartitionEmitter<'_, Amd> {
    /// Each warp copies a share of the rows, with one box for each panel. TDM fills what lies past a box's extent with zeros.
    pub fn tdm_copy(&self, from: &View, to: Slot) {
        let (b, buffer) = (self.b, &self.kernel.buffers[to.buffer]);
        let sharers = (1..=self.partition.warps).rfind(|&count| buffer.rows.is_multiple_of(count)).unwrap_or(1);
        let (height, width, bytes) = (buffer.rows / sharers, buffer.panel_columns(), buffer.elem.bytes());
        let row = b.mul_const(b.rem(self.warp, self.int(sharers)), height.into());
        let span = |(axis, index): (usize, &Index)| match *index {
            Index::Span { start, end, .. } => {
                Some((axis, b.sub(self.limit(end, self.kernel.tensors[from.tensor].dims[axis]), self.scalar(start))))
            }
            _ => None,
        };
        let [(axis, rows), (_, columns)] = from.index.iter().enumerate().filter_map(span).collect::<Vec<_>>()[..]
        else {
            unreachable!("a box has two spans")
        };
        let halves = |wide: Value| b.elements(wide, Type::I32);
        let stride = halves(b.shr(self.stride_bytes(from, axis), bytes.ilog2()));
        let format = bytes.ilog2() << 16 | PADS | (buffer.swizzle.ilog2() - 3) << 22 | (buffer.pad / 4 - 1) << 25;
        for column in (0..buffer.columns).step_by(width as usize) {
            let origin = [row, self.int(column)];
            let corner = &self.pieces_from(from, &Layout::new(vec![Vec::new(); 2]), 1, &origin)[0];
            // A box that is wholly out of bounds becomes a single zero.
            let extent = |left: Value, most: u32| {
                let extent = b.min(left, self.int(most));
                corner.in_bounds.map_or(extent, |within| b.select(within, extent, self.int(1)))
            };
            let [down, across] = [extent(b.sub(rows, row), height), extent(b.sub(columns, origin[1]), width)];
            let address = halves(b.value("llvm.ptrtoint", &[self.readable(corner)], Type::I64, &[]));
            let place = b.offset(
                self.slot_start(to),
                b.add_const(b.mul_const(row, buffer.pitch().into()), buffer.plain_offset(0, column).into()),
            );
            let places = [
                self.int(VALID),
                b.value("llvm.ptrtoint", &[place], Type::I32, &[]),
                address[0],
                b.or(address[1], self.int(IMAGE)),
            ];
            let shape = [
                self.int(format),
                b.shl(across, 16),
                b.shl(down, 16),
                self.int(width << 16),
                self.int(height),
                stride[0],
                b.and_const(stride[1], 0xffff),
                self.int(0),
            ];
            self.perform("tensor.load.to.lds.d2", &[b.pack(&places), b.pack(&shape), self.int(0)]);
        }
        self.state.copies.borrow_mut().insert(to.buffer, buffer.columns / width);
    }
}
