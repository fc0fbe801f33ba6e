//! TMA loads of a tile that hangs over the last row of its tensor.
//!
//! TMA fills a row that is out of bounds about five times as slowly as it copies one, so such a tile would hold up its whole
//! wave. Its real rows are therefore loaded in short boxes, and the rest are copied from a buffer of zeros.

use super::Nvidia;
use super::tma::{TmaBox, share, tensor_map};
use crate::gpu::{GLOBAL, PartitionEmitter};
use crate::mlir::Predicate;
use tilewright_ir::{Dim, Engine, Index, Kernel, Op, Slot, View};
use tilewright_passes::{Gpu, Param, TensorMap};

pub const ZEROS: &str = "zeros";
pub const ZERO_BYTES: u32 = 32 << 10;

/// With fewer rows in a block's share of a tile, too few can be out of bounds to matter.
const FEWEST_ROWS: u32 = 32;
/// Each box costs the producer time, so a share is cut into at most this many.
const MOST_BOXES: u32 = 8;

/// For a load that may hang over: the tensor's axis of rows, and the map of its short boxes.
pub fn edge_map(kernel: &Kernel, gpu: &Gpu, op: &Op) -> Option<(usize, TensorMap)> {
    let Op::Copy { from, to, engine: Engine::Tma { multicast } } = op else { return None };
    let (data, rows) = (&kernel.buffers[to.buffer], share(kernel, to.buffer, *multicast));
    let axis = from.index.iter().position(|index| matches!(index, Index::Span { .. }))?;
    let is_even =
        matches!(kernel.tensors[from.tensor].dims[axis], Dim::Static(size) if size % (data.rows * kernel.cluster) == 0);
    let is_plain = from.ragged_axis().is_none() && kernel.view_type(from).shape.len() == 2;
    if is_even || !is_plain || rows < FEWEST_ROWS || rows * data.swizzle > ZERO_BYTES {
        return None;
    }
    let mut map = tensor_map(kernel, gpu, op)?;
    map.box_shape[axis] = rows.div_ceil(MOST_BOXES).next_multiple_of(8);
    Some((axis, map))
}

impl PartitionEmitter<'_, Nvidia> {
    /// Runs `whole` unless the tile hangs far over. Only one thread may run this.
    pub fn load_or_edge(&self, op: &Op, from: &View, to: Slot, multicast: bool, whole: impl FnOnce()) {
        let Some((axis, map)) = edge_map(self.kernel, self.gpu, op) else { return whole() };
        let (b, data, height) = (self.b, &self.kernel.buffers[to.buffer], map.box_shape[axis]);
        let (rows, first_row) = (share(self.kernel, to.buffer, multicast), self.first_row(to.buffer, multicast));
        let start = self.corner(from, [first_row, self.int(0)])[from.index.len() - 1 - axis];
        let inside = b.sub(self.size(self.kernel.tensors[from.tensor].dims[axis]), start);
        let hangs = b.compare(Predicate::Le, inside, self.int(rows - 2 * height));
        let hangs = b.and(hangs, b.compare(Predicate::Le, self.int(0), start));
        let columns = || (0..data.columns).step_by(data.panel_columns() as usize);
        let offset =
            |row, column| b.add_const(b.mul_const(row, data.swizzle.into()), data.plain_offset(0, column).into());
        let edge = || {
            let boxes = b.div(b.add_const(b.max(inside, self.int(0)), i64::from(height) - 1), self.int(height));
            let loaded = b.mul_const(boxes, height.into());
            b.for_loop(self.int(0), loaded, self.int(height), &[], |row, _| {
                let row = b.add(first_row, row);
                let boxes = columns().map(|column| TmaBox {
                    offset: offset(row, column),
                    corner: self.corner(from, [row, self.int(column)]),
                });
                self.start_boxes(self.param(&Param::Map(map.clone())), from, to, multicast, boxes.collect());
                Vec::new()
            });
            let bytes = b.mul_const(b.sub(self.int(rows), loaded), data.swizzle.into());
            let (suffix, mask) = self.multicasting(multicast);
            let text = format!(
                "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes{suffix} [$0], [$1], $2, [$3]{mask};"
            );
            let slot = self.slot_offset(to.buffer, to.slot.map(|slot| self.scalar(slot)));
            for column in columns() {
                let place = self.shared_at(b.add(slot, offset(b.add(first_row, loaded), column)));
                self.ptx().run(&text, &[place, b.address_of(ZEROS, GLOBAL), bytes, self.full_barrier_of(to)]);
            }
            Vec::new()
        };
        b.if_else(hangs, &[], edge, || {
            whole();
            Vec::new()
        });
    }
}
