//! TMA loads into pipelines, and TMA prefetches into L2. The hardware checks the bounds and swizzles.

use super::Nvidia;
use super::ptx::operand_list;
use crate::gpu::PartitionEmitter;
use crate::mlir::{Type, Value};
use tilewright_ir::{Buffer, Engine, Index, Kernel, Op, Slot, View};
use tilewright_passes::{Gpu, Param, TensorMap};

/// The rows of a slot that one block loads, and the rows of each TMA box.
fn share_and_box(kernel: &Kernel, gpu: &Gpu, buffer: Buffer, multicast: bool) -> (u32, u32) {
    let share = kernel.buffers[buffer].rows / if multicast { kernel.cluster } else { 1 };
    let heights = (8..=gpu.tma_box).step_by(8);
    (share, heights.filter(|&height| share.is_multiple_of(height)).max().unwrap_or(8))
}

/// The tensor map that an instruction needs, if it needs one.
pub fn tensor_map(kernel: &Kernel, gpu: &Gpu, op: &Op) -> Option<TensorMap> {
    let (view, buffer, multicast) = match op {
        Op::Copy { from, to, engine: Engine::Tma { multicast } } => (from, to.buffer, *multicast),
        Op::Prefetch { from, buffer, multicast } => (from, *buffer, *multicast),
        Op::TmaStore { to, staging, .. } => (to, *staging, false),
        _ => return None,
    };
    let data = &kernel.buffers[buffer];
    let mut sides = [share_and_box(kernel, gpu, buffer, multicast).1, data.panel_columns()].into_iter();
    let side = |index: &Index| if let Index::At(_) = index { Some(1) } else { sides.next() };
    let box_shape = view.index.iter().map(side).collect::<Option<_>>()?;
    Some(TensorMap { tensor: view.tensor, box_shape, swizzle: data.swizzle })
}

impl PartitionEmitter<'_, Nvidia> {
    pub fn map_of(&self, op: &Op) -> Value {
        self.param(&Param::Map(tensor_map(self.kernel, self.gpu, op).expect("this is a TMA copy")))
    }

    /// The tensor coordinates of the tile's element `[row, column]`, innermost first.
    pub fn corner(&self, view: &View, within: [Value; 2]) -> Vec<Value> {
        let mut within = within.into_iter().rev();
        let coordinate = |index: &Index| match *index {
            Index::Span { start, .. } => self.b.add(self.scalar(start), within.next().expect("a box has two spans")),
            Index::At(position) | Index::Gather(position) => self.scalar(position),
        };
        view.index.iter().rev().map(coordinate).collect()
    }

    /// This block's boxes of a slot: each one's offset in the slot, and its corner in the tensor.
    fn boxes(&self, from: &View, buffer: Buffer, multicast: bool) -> Vec<(Value, Vec<Value>)> {
        let (b, data) = (self.b, &self.kernel.buffers[buffer]);
        let (share, height) = share_and_box(self.kernel, self.gpu, buffer, multicast);
        let first_row = if multicast { b.mul_const(self.isa.rank, share.into()) } else { self.int(0) };
        let start = b.mul_const(first_row, data.swizzle.into());
        let columns = (0..data.columns).step_by(data.panel_columns() as usize);
        let corners = columns.flat_map(|column| (0..share).step_by(height as usize).map(move |row| (row, column)));
        let place = |(row, column): (u32, u32)| {
            let corner = self.corner(from, [b.add_const(first_row, row.into()), self.int(column)]);
            (b.add_const(start, data.plain_offset(row, column).into()), corner)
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
        let rank = from.index.len();
        let (hint, tail, policy) = self.cache_hint(from, 1 + rank);
        let text =
            format!("cp.async.bulk.prefetch.tensor.{rank}d.L2.global{hint} [$0, {}]{tail};", operand_list(1, rank));
        self.in_issuer(|| {
            for (_, corner) in self.boxes(from, buffer, multicast) {
                self.ptx().run(&text, &[&[self.map_of(op)], &corner[..], &policy].concat());
            }
        });
    }

    pub fn tma_load(&self, op: &Op, from: &View, to: Slot, multicast: bool) {
        let (b, buffer, rank) = (self.b, &self.kernel.buffers[to.buffer], from.index.len());
        let (slot, pipeline) =
            (to.slot.map(|slot| self.scalar(slot))).zip(buffer.pipeline).expect("copies go to pipelines");
        let mut name = format!("cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes");
        let mut operands = format!("[$0], [$1, {}], [$2]", operand_list(3, rank));
        if multicast {
            name += ".multicast::cluster";
            operands += &format!(", {}", (1 << self.kernel.cluster) - 1);
        }
        let (hint, tail, policy) = self.cache_hint(from, 3 + rank);
        self.in_issuer(|| {
            let start = self.slot_offset(to.buffer, Some(slot));
            for (offset, corner) in self.boxes(from, to.buffer, multicast) {
                let fixed = [self.shared_at(b.add(start, offset)), self.map_of(op), self.full_barrier(pipeline, slot)];
                self.ptx().run(&format!("{name}{hint} {operands}{tail};"), &[&fixed, &corner[..], &policy].concat());
            }
        });
    }
}
