//! TMA loads of rows that end before their tensor does: spans with an end, and gathered runs such as a cache's pages.
//!
//! TMA clips only to its tensor map. A [ragged](tilewright_passes::TensorMap::ragged) map has an axis of rows
//! that is one box long. A box that starts part of the way along that axis is clipped, and so has zeros
//! in its last rows, or its first. Another coordinate moves it back to where it belongs. Rows that no box describes are copied
//! by threads, so the result is right for any positions.

use super::Nvidia;
use super::tma::{TmaBox, box_height};
use crate::gpu::{PartitionEmitter, unit};
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::{self as ir, Buffer, Digit, Index, Layout, Op, Slot, View};
use tilewright_passes::TensorMap;
use tilewright_passes::geometry::run_layout;

impl PartitionEmitter<'_, Nvidia> {
    /// Rows from `start` up to `end` on the view's axis `axis`.
    pub fn tma_load_span(&self, op: &Op, from: &View, to: Slot, axis: usize, [start, end]: [ir::Value; 2]) {
        let (b, buffer) = (self.b, &self.kernel.buffers[to.buffer]);
        let (height, first) = (box_height(self.kernel, self.gpu, from, to.buffer, false), self.scalar(start));
        let limit = self.row_limit(from, axis, Some(end));
        let by_boxes = || {
            let place = |row: u32| {
                let position = b.add_const(first, row.into());
                let left = b.min(b.sub(limit, position), self.int(height));
                let count = b.select(b.compare(Predicate::Below, position, limit), left, self.int(0));
                let inner = b.sub(self.int(height), count);
                self.run_boxes(from, to, axis, self.int(row), [inner, b.sub(position, inner)])
            };
            let boxes = || (0..buffer.rows).step_by(height as usize).flat_map(place).collect();
            b.when(self.ptx().elect(), || self.start_boxes(self.map_of(op), from, to, false, boxes()));
            vec![]
        };
        self.in_first_warp(|| {
            if self.facts.get(start).min >= 0 {
                return drop(by_boxes());
            }
            let straddles_zero =
                b.compare(Predicate::Below, b.add_const(first, buffer.rows.into()), self.int(buffer.rows));
            let rows = vec![Digit::lane(self.gpu.lanes, 1), Digit::register(buffer.rows.div_ceil(self.gpu.lanes))];
            let by_threads = || self.copy_rows_by_threads(from, to, &Layout::new(vec![rows]), self.int(buffer.rows));
            b.if_else(straddles_zero, &[], by_threads, by_boxes);
        });
    }

    /// Each warp copies the runs whose `positions` its lanes hold.
    pub fn tma_load_runs(&self, op: &Op, from: &View, to: Slot, axis: usize, positions: ir::Value) {
        let (b, ptx, buffer, run) = (self.b, self.ptx(), &self.kernel.buffers[to.buffer], from.mode.run);
        let layout = run_layout(buffer, run, self.gpu, self.partition.warps).without(1);
        let limit = self.row_limit(from, axis, None);
        let (place, mut is_regular) = (b.rem(self.lane, self.int(run)), b.bool(true));
        let (first_lane, mut coordinates) = (b.sub(self.lane, place), Vec::new());
        for position in self.registers(positions) {
            let is_inside = b.compare(Predicate::Below, position, limit);
            let bits = b.and_const(b.binary("arith.shrui", ptx.ballot(is_inside), first_lane), (1 << run) - 1);
            // The run's rows from `low` up to `high` are in bounds.
            let count = ptx.count_bits(bits);
            let high = b.add_const(ptx.highest_bit(bits), 1);
            let low = b.sub(high, count);
            let start = b.sub(position, place);
            let common = ptx.shuffle("idx", start, b.add(first_lane, low));
            let is_expected = b.compare(Predicate::Below, b.sub(place, low), count);
            let is_clipped_once =
                b.or(b.compare(Predicate::Eq, low, self.int(0)), b.compare(Predicate::Eq, high, self.int(run)));
            let fits = b.and(b.and(is_expected, is_clipped_once), b.compare(Predicate::Eq, start, common));
            is_regular = b.and(is_regular, b.select(is_inside, fits, b.bool(true)));
            let inner = b.sub(b.sub(self.int(run), high), low);
            coordinates.push([inner, b.sub(common, inner)]);
        }
        let (lanes, first_row) = (layout.digits(0)[0].size, self.warp_origin(&layout, 0));
        let is_padded = layout.extent(0) > buffer.rows;
        let by_boxes = || {
            for (coordinates, offset) in coordinates.iter().zip(layout.register_offsets(0)) {
                for lane in (0..lanes).step_by(run as usize) {
                    let row = b.add_const(first_row, (offset + lane).into());
                    let own = coordinates.map(|it| ptx.shuffle("idx", it, self.int(lane)));
                    let is_real = is_padded.then(|| b.compare(Predicate::Below, row, self.int(buffer.rows)));
                    let start =
                        || self.start_boxes(self.map_of(op), from, to, false, self.run_boxes(from, to, axis, row, own));
                    b.guarded(is_real, || b.when(ptx.elect(), start));
                }
            }
            vec![]
        };
        let by_threads = || {
            let held = |offset: u32| b.sub(self.int(buffer.rows), b.add_const(first_row, offset.into()));
            let held =
                layout.register_offsets(0).into_iter().map(|it| b.max(b.min(held(it), self.int(lanes)), self.int(0)));
            self.copy_rows_by_threads(from, to, &layout, held.fold(self.int(0), |sum, rows| b.add(sum, rows)))
        };
        b.if_else(b.compare(Predicate::Eq, ptx.ballot(is_regular), b.i32(-1)), &[], by_boxes, by_threads);
    }

    /// Each lane prefetches the cache lines of the rows whose positions it holds.
    pub fn prefetch_runs(&self, from: &View, buffer: Buffer) {
        let (buffer, line) = (&self.kernel.buffers[buffer], 128 / self.kernel.tensors[from.tensor].elem.bytes());
        let layout = run_layout(buffer, from.mode.run, self.gpu, self.partition.warps);
        for piece in self.guarded_pieces(from, &layout, 1, None) {
            if (piece.first as u32 % buffer.columns).is_multiple_of(line) {
                self.ptx().run_if(piece.in_bounds, "prefetch.global.L2 [$0];", &[piece.pointer]);
            }
        }
    }

    /// Where the rows in bounds end. A ragged map checks no other axis but the last, so that is done here.
    fn row_limit(&self, from: &View, axis: usize, end: Option<ir::Value>) -> Value {
        let (b, dims) = (self.b, &self.kernel.tensors[from.tensor].dims);
        from.index.iter().zip(dims).fold(self.limit(end, dims[axis]), |limit, (index, &dim)| match *index {
            Index::At(position) if !self.facts.in_bounds(index, dim) => {
                b.select(b.compare(Predicate::Below, self.scalar(position), self.limit(None, dim)), limit, self.int(0))
            }
            _ => limit,
        })
    }

    /// A box in each panel, from `row` of the slot. It starts at the place `inner`, counted from `origin` on the view's `axis`.
    fn run_boxes(&self, from: &View, to: Slot, axis: usize, row: Value, [inner, origin]: [Value; 2]) -> Vec<TmaBox> {
        let (b, buffer, dims) = (self.b, &self.kernel.buffers[to.buffer], &self.kernel.tensors[from.tensor].dims);
        let position = |(place, index): (usize, &Index)| match *index {
            _ if place == axis => origin,
            Index::At(first) | Index::Span { start: first, .. } | Index::Gather(first) => self.scalar(first),
        };
        let mut positions: Vec<Value> = from.index.iter().enumerate().map(position).collect();
        let (first_column, bias) = (positions.pop().expect("a box has columns"), self.int(TensorMap::BIAS));
        let flat = positions
            .into_iter()
            .zip(dims)
            .fold(self.int(0), |flat, (at, &dim)| b.add(b.mul(flat, self.limit(None, dim)), at));
        let panel = |column: u32| TmaBox {
            offset: b.add_const(b.mul_const(row, buffer.swizzle.into()), buffer.plain_offset(0, column).into()),
            corner: vec![b.add_const(first_column, column.into()), inner, b.add(flat, bias), bias],
        };
        (0..buffer.columns).step_by(buffer.panel_columns() as usize).map(panel).collect()
    }

    /// Copies the `count` rows that this warp holds in the layout `rows`, and reports their bytes as TMA would.
    fn copy_rows_by_threads(&self, from: &View, to: Slot, rows: &Layout, count: Value) -> Vec<Value> {
        let (b, ptx, buffer) = (self.b, self.ptx(), &self.kernel.buffers[to.buffer]);
        let layout = Layout::new(vec![rows.digits(0).to_vec(), vec![Digit::register(unit(buffer))]]);
        let (inside, offsets) = (self.inside_axis(&layout, 0, buffer.rows), layout.register_coordinates());
        // Unrolled, or with its addresses worked out beforehand, this loop would take more registers than a producer has.
        let pinned = ptx.pin("", &[self.int(buffer.columns), self.origin(&layout, 0)]);
        let (columns, row) = (pinned[0], pinned[1]);
        b.for_loop(self.int(0), columns, self.int(unit(buffer)), &[], |column, _| {
            ptx.run(".pragma \"nounroll\";", &[]);
            let origin = [row, column];
            for piece in self.pieces_from(from, &layout, unit(buffer), &origin) {
                let guard = b.both(piece.in_bounds, inside[piece.first]).unwrap_or_else(|| b.bool(true));
                let words = ptx.load_as("ld.global", guard, Type::I32, 4, piece.pointer);
                let place = self.swizzled(buffer, origin, [offsets[piece.first][0], 0]);
                ptx.store(inside[piece.first], &words, b.offset(self.slot_start(to), place));
            }
            vec![]
        });
        ptx.fence_async_proxy();
        ptx.sync_warp();
        let bytes = b.mul_const(count, (buffer.columns * buffer.elem.bytes()).into());
        let text = "fence.acq_rel.cta; mbarrier.complete_tx.relaxed.cta.shared::cta.b64 [$0], $1;";
        b.when(ptx.elect(), || ptx.run(text, &[self.full_barrier_of(to), bytes]));
        vec![]
    }
}
