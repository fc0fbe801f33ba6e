//! TMA loads of a tile that hangs over the last row of its tensor.
//!
//! TMA fills a row that is out of bounds about five times as slowly as it copies one, so such a tile would hold up its whole
//! wave. Its real rows are therefore loaded in a box that the host has cut to fit, and the rest are copied from a buffer of zeros. After one lap
//! of the pipeline every slot has those zeros, and they are only counted. In a multicast the CTAs share only the real rows.

use super::Nvidia;
use super::tma::{TmaBox, share, tensor_map};
use crate::gpu::{GLOBAL, PartitionEmitter};
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::{Dim, Engine, Index, Kernel, Op, Slot, View};
use tilewright_passes::{Gpu, Param, TensorMap};

pub const ZEROS: &str = "zeros";
pub const ZERO_BYTES: u32 = 32 << 10;

/// With fewer rows in a block's share of a tile, too few can be out of bounds to matter.
const FEWEST_ROWS: u32 = 32;

/// For a load that may hang over: the tensor's axis of rows, and the map of its last box.
pub fn edge_map(kernel: &Kernel, gpu: &Gpu, op: &Op) -> Option<(usize, TensorMap)> {
    let Op::Copy { from, to, engine: Engine::Tma { multicast } } = op else { return None };
    let (data, rows) = (&kernel.buffers[to.buffer], share(kernel, to.buffer, *multicast));
    let axis = from.index.iter().position(|index| matches!(index, Index::Span { .. }))?;
    let is_even =
        matches!(kernel.tensors[from.tensor].dims[axis], Dim::Static(size) if size % (data.rows * kernel.cluster) == 0);
    let is_plain = from.ragged_axis().is_none() && kernel.view_type(from).shape.len() == 2;
    if is_even || !is_plain || rows < FEWEST_ROWS || data.rows * data.swizzle > ZERO_BYTES {
        return None;
    }
    tensor_map(kernel, gpu, op)
        .filter(|map| map.box_shape[axis] == rows)
        .map(|map| (axis, TensorMap { tail: Some(axis), ..map }))
}

impl PartitionEmitter<'_, Nvidia> {
    /// Runs `whole` if this block's rows lie before the tensor's last box. Only one thread may run this.
    pub fn load_or_edge(&self, op: &Op, from: &View, to: Slot, multicast: bool, whole: impl Fn()) {
        let Some((axis, map)) = edge_map(self.kernel, self.gpu, op) else { return whole() };
        let (b, data) = (self.b, &self.kernel.buffers[to.buffer]);
        let (rows, first_row) = (share(self.kernel, to.buffer, multicast), self.first_row(to.buffer, multicast));
        let start = self.corner(from, [self.int(0); 2])[from.index.len() - 1 - axis];
        let size = self.size(self.kernel.tensors[from.tensor].dims[axis]);
        let loaded = b.max(b.sub(size, start), self.int(0));
        let [in_last_box, in_map] = [loaded, size].map(|count| b.rem(count, self.int(rows)));
        let fits = b.or(b.compare(Predicate::Eq, in_last_box, in_map), b.compare(Predicate::Eq, loaded, self.int(0)));
        let hangs =
            b.and(b.compare(Predicate::Lt, loaded, self.int(data.rows)), b.compare(Predicate::Le, self.int(0), start));
        let hangs = b.and(hangs, fits);
        let columns = || (0..data.columns).step_by(data.panel_columns() as usize);
        let offset =
            |row, column| b.add_const(b.mul_const(row, data.swizzle.into()), data.plain_offset(0, column).into());
        let has_zeros = self.has_zeros(op, to, b.select(hangs, loaded, self.int(data.rows)));
        let edge = || {
            let own = b.sub(loaded, first_row);
            if multicast {
                b.when(b.compare(Predicate::Le, self.int(rows), own), &whole);
            }
            b.when(b.compare(Predicate::Below, b.add_const(own, -1), self.int(rows - 1)), || {
                let boxes = columns().map(|column| TmaBox {
                    offset: offset(first_row, column),
                    corner: self.corner(from, [first_row, self.int(column)]),
                });
                self.start_boxes(self.param(&Param::Map(map.clone())), from, to, multicast, boxes.collect());
            });
            let (bytes, full) =
                (b.mul_const(b.sub(self.int(data.rows), loaded), data.swizzle.into()), self.full_barrier_of(to));
            let count = || {
                let bytes = b.mul_const(bytes, columns().count() as i64);
                self.ptx().run("mbarrier.complete_tx.relaxed.cta.shared::cta.b64 [$0], $1;", &[full, bytes]);
                Vec::new()
            };
            let copy = || {
                let text = format!(
                    "cp.async.bulk.{}.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];",
                    self.destination()
                );
                let slot = self.slot_offset(to.buffer, to.slot.map(|slot| self.scalar(slot)));
                for column in columns() {
                    let place = self.shared_at(b.add(slot, offset(loaded, column)));
                    self.ptx().run(&text, &[place, b.address_of(ZEROS, GLOBAL), bytes, full]);
                }
                Vec::new()
            };
            b.if_else(has_zeros, &[], count, copy)
        };
        b.if_else(hangs, &[], edge, || {
            whole();
            Vec::new()
        });
    }

    /// Whether each of the last lap's copies into the buffer had as many `loaded` rows as this one. Call it at every copy.
    fn has_zeros(&self, op: &Op, to: Slot, loaded: Value) -> Value {
        let way = |op: &Op| match *op {
            Op::Copy { to: other, engine, .. } if other.buffer == to.buffer => {
                Some((engine, edge_map(self.kernel, self.gpu, op)))
            }
            _ => None,
        };
        if self.kernel.ops(self.partition.body).filter_map(way).any(|other| Some(other) != way(op)) {
            return self.b.bool(false);
        }
        let (b, [last, repeats]) = (self.b, self.state.edges[to.buffer.as_u32() as usize]);
        let (is_same, slots) = (
            b.compare(Predicate::Eq, b.load(Type::I32, last, 4), loaded),
            self.int(self.kernel.buffers[to.buffer].slots),
        );
        let earlier = b.select(is_same, b.load(Type::I32, repeats, 4), self.int(0));
        b.store(loaded, last, 4);
        b.store(b.min(b.add_const(earlier, 1), slots), repeats, 4);
        b.compare(Predicate::Eq, earlier, slots)
    }
}
