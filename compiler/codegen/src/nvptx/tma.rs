//! TMA loads into pipelines, and TMA prefetches into L2. The hardware checks the bounds and swizzles.

use super::Nvidia;
use super::ptx::operand_list;
use crate::gpu::PartitionEmitter;
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::{self as ir, Buffer, Engine, Index, Kernel, Op, Slot, View};
use tilewright_passes::{Gpu, Param, TensorMap};

/// One TMA instruction's part of a slot.
pub struct TmaBox {
    /// Its bytes from the slot's start.
    pub offset: Value,
    /// Its coordinates in the tensor map, innermost first.
    pub corner: Vec<Value>,
}

/// The rows of a slot that one block loads.
pub fn share(kernel: &Kernel, buffer: Buffer, multicast: bool) -> u32 {
    kernel.buffers[buffer].rows / if multicast { kernel.cluster } else { 1 }
}

/// The rows of each box.
pub fn box_height(kernel: &Kernel, gpu: &Gpu, view: &View, buffer: Buffer, multicast: bool) -> u32 {
    let heights =
        (8..=gpu.tma_box).step_by(8).filter(|&height| share(kernel, buffer, multicast).is_multiple_of(height));
    if view.mode.run > 1 { view.mode.run } else { heights.max().unwrap_or(8) }
}

/// The sides of a part of a view with these rows and columns. Its rows may be two of the view's axes, flattened.
pub fn sides(kernel: &Kernel, view: &View, [rows, columns]: [u32; 2]) -> Vec<u32> {
    match kernel.view_type(view).shape[..] {
        [_, inner, _] => vec![rows.div_ceil(inner), inner.min(rows), columns],
        _ => vec![rows, columns],
    }
}

/// The tensor map that an instruction needs, if it needs one.
pub fn tensor_map(kernel: &Kernel, gpu: &Gpu, op: &Op) -> Option<TensorMap> {
    let (view, buffer, multicast, ragged) = match op {
        Op::Copy { from, to, engine: Engine::Tma { multicast } } => {
            (from, to.buffer, *multicast, from.ragged_axis().filter(|_| !from.mode.is_scattered))
        }
        Op::Prefetch { from, buffer, multicast } if from.mode.run == 1 => (from, *buffer, *multicast, None),
        Op::TmaStore { to, staging, .. } => (to, *staging, false, None),
        _ => return None,
    };
    let (data, height) = (&kernel.buffers[buffer], box_height(kernel, gpu, view, buffer, multicast));
    // A gather of single rows has a box of one.
    let mut sides =
        sides(kernel, view, [if view.mode.is_scattered { 1 } else { height }, data.panel_columns()]).into_iter();
    let side = |index: &Index| if let Index::At(_) = index { Some(1) } else { sides.next() };
    let box_shape = view.index.iter().map(side).collect::<Option<_>>()?;
    Some(TensorMap { tensor: view.tensor, box_shape, swizzle: data.swizzle, ragged, tail: None })
}

impl PartitionEmitter<'_, Nvidia> {
    pub fn map_of(&self, op: &Op) -> Value {
        self.param(&Param::Map(tensor_map(self.kernel, self.gpu, op).expect("this is a TMA copy")))
    }

    /// The place of a buffer's element along each of the view's spans.
    pub fn unflattened(&self, view: &View, [row, column]: [Value; 2]) -> Vec<Value> {
        match self.kernel.view_type(view).shape[..] {
            [_, inner, _] => vec![self.b.div(row, self.int(inner)), self.b.rem(row, self.int(inner)), column],
            _ => vec![row, column],
        }
    }

    /// The tensor coordinates of the tile's element `[row, column]`, innermost first.
    pub fn corner(&self, view: &View, within: [Value; 2]) -> Vec<Value> {
        let mut within = self.unflattened(view, within).into_iter().rev();
        let coordinate = |index: &Index| match *index {
            Index::Span { start, .. } => self.b.add(self.scalar(start), within.next().expect("each span has a place")),
            Index::At(position) | Index::Gather(position) => self.scalar(position),
        };
        view.index.iter().rev().map(coordinate).collect()
    }

    /// The first row of this block's share of a slot.
    pub fn first_row(&self, buffer: Buffer, multicast: bool) -> Value {
        if multicast { self.b.mul_const(self.isa.rank, share(self.kernel, buffer, true).into()) } else { self.int(0) }
    }

    /// What a multicast adds to an instruction's name, and to its operands.
    pub fn multicasting(&self, multicast: bool) -> (&'static str, String) {
        if multicast {
            (".multicast::cluster", format!(", {}", (1 << self.kernel.cluster) - 1))
        } else {
            Default::default()
        }
    }

    /// This block's boxes of a slot.
    fn boxes(&self, from: &View, buffer: Buffer, multicast: bool) -> Vec<TmaBox> {
        let (b, data) = (self.b, &self.kernel.buffers[buffer]);
        let (share, height) =
            (share(self.kernel, buffer, multicast), box_height(self.kernel, self.gpu, from, buffer, multicast));
        let first_row = self.first_row(buffer, multicast);
        let start = b.mul_const(first_row, data.swizzle.into());
        let columns = (0..data.columns).step_by(data.panel_columns() as usize);
        let corners = columns.flat_map(|column| (0..share).step_by(height as usize).map(move |row| (row, column)));
        let place = |(row, column): (u32, u32)| {
            let corner = self.corner(from, [b.add_const(first_row, row.into()), self.int(column)]);
            TmaBox { offset: b.add_const(start, data.plain_offset(row, column).into()), corner }
        };
        corners.map(place).collect()
    }

    /// The evict-first hint for a copy, as operand number `operand`: the suffix of the instruction's name, the suffix
    /// of its operand list, and the cache policy.
    fn cache_hint(&self, from: &View, operand: usize) -> (&'static str, String, Vec<Value>) {
        if !from.mode.evicts_first {
            return Default::default();
        }
        let policy = self.b.pure_asm("createpolicy.fractional.L2::evict_first.b64 $0, 1.0;", "=l", &[], &[Type::I64]);
        (".L2::cache_hint", format!(", ${operand}"), policy)
    }

    pub fn prefetch(&self, op: &Op, from: &View, buffer: Buffer, multicast: bool) {
        if from.mode.run > 1 {
            return self.prefetch_runs(from, buffer);
        }
        let rank = from.index.len();
        let (hint, tail, policy) = self.cache_hint(from, 1 + rank);
        let text =
            format!("cp.async.bulk.prefetch.tensor.{rank}d.L2.global{hint} [$0, {}]{tail};", operand_list(1, rank));
        self.in_issuer(|| {
            for TmaBox { corner, .. } in self.boxes(from, buffer, multicast) {
                self.ptx().run(&text, &[&[self.map_of(op)], &corner[..], &policy].concat());
            }
        });
    }

    pub fn tma_load(&self, op: &Op, from: &View, to: Slot, multicast: bool) {
        match from.ragged_axis().map(|axis| (axis, from.index[axis])) {
            Some((_, Index::Gather(positions))) if from.mode.is_scattered => self.tma_gather(op, from, to, positions),
            Some((axis, Index::Gather(positions))) => self.tma_load_runs(op, from, to, axis, positions),
            Some((axis, Index::Span { start, end: Some(end), .. })) => {
                self.tma_load_span(op, from, to, axis, [start, end])
            }
            _ => self.in_issuer(|| {
                let whole =
                    || self.start_boxes(self.map_of(op), from, to, multicast, self.boxes(from, to.buffer, multicast));
                self.load_or_edge(op, from, to, multicast, whole);
            }),
        }
    }

    /// Each warp gathers the rows whose `positions` its lanes hold.
    fn tma_gather(&self, op: &Op, from: &View, to: Slot, positions: ir::Value) {
        let (b, ptx, buffer, run) = (self.b, self.ptx(), &self.kernel.buffers[to.buffer], from.mode.run);
        let (layout, Index::Span { start, .. }) = (self.layout(positions), from.index[1]) else {
            unreachable!("rows are gathered from a matrix")
        };
        for (own, offset) in self.registers(positions).into_iter().zip(layout.register_offsets(0)) {
            for lane in (0..layout.digits(0)[0].size).step_by(run as usize) {
                let row = b.add_const(self.warp_origin(&layout, 0), (offset + lane).into());
                let rows: Vec<_> = (lane..lane + run).map(|lane| ptx.shuffle("idx", own, self.int(lane))).collect();
                let panel = |column: u32| TmaBox {
                    offset: b.add_const(b.mul_const(row, buffer.swizzle.into()), buffer.plain_offset(0, column).into()),
                    corner: [&[b.add_const(self.scalar(start), column.into())], &rows[..]].concat(),
                };
                let boxes = || (0..buffer.columns).step_by(buffer.panel_columns() as usize).map(panel).collect();
                let is_real =
                    (layout.extent(0) > buffer.rows).then(|| b.compare(Predicate::Below, row, self.int(buffer.rows)));
                b.guarded(is_real, || {
                    b.when(ptx.elect(), || self.start_boxes(self.map_of(op), from, to, false, boxes()))
                });
            }
        }
    }

    /// Where a bulk copy puts its bytes. On a card with no multicast, the assembler makes a slow call of a copy to the cluster.
    pub fn destination(&self) -> &'static str {
        if self.gpu.max_cluster > 1 { "shared::cluster" } else { "shared::cta" }
    }

    /// The barrier that counts the bytes which land in a slot.
    pub fn full_barrier_of(&self, to: Slot) -> Value {
        let (slot, pipeline) = to.slot.zip(self.kernel.buffers[to.buffer].pipeline).expect("copies go to pipelines");
        self.full_barrier(pipeline, self.scalar(slot))
    }

    /// Only one thread may run this.
    pub fn start_boxes(&self, map: Value, from: &View, to: Slot, multicast: bool, boxes: Vec<TmaBox>) {
        let rank = boxes[0].corner.len();
        let (suffix, mask) = self.multicasting(multicast);
        let ((axes, mode), space) =
            (if from.mode.is_scattered { (2, ".tile::gather4") } else { (rank, "") }, self.destination());
        let name = format!("cp.async.bulk.tensor.{axes}d.{space}.global{mode}.mbarrier::complete_tx::bytes{suffix}");
        let operands = format!("[$0], [$1, {}], [$2]{mask}", operand_list(3, rank));
        let (hint, tail, policy) = self.cache_hint(from, 3 + rank);
        let start = self.slot_offset(to.buffer, to.slot.map(|slot| self.scalar(slot)));
        for TmaBox { offset, corner } in boxes {
            let fixed = [self.shared_at(self.b.add(start, offset)), map, self.full_barrier_of(to)];
            self.ptx().run(&format!("{name}{hint} {operands}{tail};"), &[&fixed, &corner[..], &policy].concat());
        }
    }
}
