//! Bulk tensor copies (TMA), into rings and out of accumulators. The hardware tests the bounds and swizzles.

use super::Nvidia;
use super::ptx::operand_list;
use crate::gpu::RoleEmitter;
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::{self as ir, Buffer, Engine, Index, Kernel, Op, Slot, View};
use tilewright_passes::decisions::{is_weight, store_tiling};
use tilewright_passes::{Gpu, Param, TensorMap};

/// The rows of a slot that one block fetches, and the rows of each box that it does so in.
fn share_and_box(kernel: &Kernel, gpu: &Gpu, buffer: Buffer, multicast: bool) -> (u32, u32) {
    let share = kernel.buffers[buffer].rows / if multicast { kernel.cluster } else { 1 };
    let heights = (8..=gpu.bulk_box).step_by(8);
    (share, heights.filter(|&height| share.is_multiple_of(height)).max().unwrap_or(8))
}

/// The tensor map that an instruction needs, if it needs one.
pub fn tensor_map(kernel: &Kernel, gpu: &Gpu, op: &Op) -> Option<TensorMap> {
    let (view, buffer, multicast) = match op {
        Op::Copy { from, to, engine: Engine::Bulk { multicast } } => (from, to.buffer, *multicast),
        Op::Prefetch { from, buffer, multicast } => (from, *buffer, *multicast),
        Op::BulkStore { to, staging, .. } => (to, *staging, false),
        _ => return None,
    };
    let data = &kernel.buffers[buffer];
    let mut sides = [share_and_box(kernel, gpu, buffer, multicast).1, data.panel_columns()].into_iter();
    let side = |index: &Index| if let Index::At(_) = index { Some(1) } else { sides.next() };
    let box_shape = view.index.iter().map(side).collect::<Option<_>>()?;
    Some(TensorMap { tensor: view.tensor, box_shape, swizzle: data.swizzle })
}

impl RoleEmitter<'_, Nvidia> {
    fn map_of(&self, op: &Op) -> Value {
        self.param(&Param::Map(tensor_map(self.kernel, self.cx.gpu, op).expect("this is a bulk copy")))
    }

    /// The tensor coordinates of the tile's element `[row, column]`, innermost first.
    fn corner(&self, view: &View, within: [Value; 2]) -> Vec<Value> {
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
        let (share, height) = share_and_box(self.kernel, self.cx.gpu, buffer, multicast);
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

    /// What `stream` adds to a copy whose next operand has that number: to its name, to its text, and the operand.
    fn cache_hint(&self, from: &View, operand: usize) -> (&'static str, String, Vec<Value>) {
        if self.cx.schedule.stream == 0 || !is_weight(self.kernel, from) {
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

    pub fn bulk_load(&self, op: &Op, from: &View, to: Slot, multicast: bool) {
        let (b, buffer, rank) = (self.b, &self.kernel.buffers[to.buffer], from.index.len());
        let (slot, ring) = (to.slot.map(|slot| self.scalar(slot))).zip(buffer.ring).expect("copies go to rings");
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
                let fixed = [self.shared_at(b.add(start, offset)), self.map_of(op), self.full_barrier(ring, slot)];
                self.ptx().run(&format!("{name}{hint} {operands}{tail};"), &[&fixed, &corner[..], &policy].concat());
            }
        });
    }

    pub fn bulk_store(&self, op: &Op, to: &View, value: ir::Value, staging: Buffer) {
        let (b, buffer) = (self.b, &self.kernel.buffers[staging]);
        let tiling = store_tiling(self.kernel, self.cx, value).expect("only accumulators are stored in bulk");
        // `[rows, columns]` are the instruction's from here on; `turn` gives them in the tile's order.
        let turn = |mut pair: [Value; 2]| {
            pair.rotate_left(tiling.swap.into());
            pair
        };
        let (layout, registers) = (tiling.mma.layout(tiling.shape, tiling.groups), self.as_instruction(value, &tiling));
        let per_row = layout.register_shape()[1] as usize;
        let piece_columns = if tiling.swap { buffer.rows } else { buffer.columns };
        let strips = layout.register_offsets(0).into_iter().step_by(2).zip(registers.chunks(2 * per_row));
        let columns = (0..tiling.group_columns()).step_by(piece_columns as usize);
        let pieces: Vec<_> = strips.flat_map(|strip| columns.clone().map(move |column| (strip, column))).collect();

        // `stmatrix` stores four 8×8 matrices, and lanes 8i to 8i + 7 give the addresses of matrix i's rows.
        let bits = |shift, count: i64| b.and_const(b.shr(self.lane, shift), (1 << count) - 1);
        let matrix = turn([b.mul_const(bits(3, 1), 8), b.mul_const(bits(4, 1), 8)]);
        let lane_origin = [b.add(matrix[0], bits(0, 3)), matrix[1]];
        let warp_origin = [0, 1].map(|axis| self.warp_origin(&layout, axis));
        let store = format!(
            "stmatrix.sync.aligned.m8n8.x4{}.shared.b16 [$0], {};",
            if tiling.swap { ".trans" } else { "" },
            operand_list(1, 4)
        );
        let rank = to.index.len();
        let send = format!(
            "cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [$0, {}], [$1];",
            operand_list(2, rank)
        );

        let slots = buffer.slots / self.role.warps;
        // Slots take turns from tile to tile only if a tile's pieces fill them evenly.
        let even = pieces.len().is_multiple_of(slots as usize);
        let alone = self.kernel.ops(self.role.body).filter(|op| matches!(op, Op::BulkStore { .. })).count() == 1;
        for (i, &((row, strip), column)) in (0..).zip(&pieces) {
            let own = b.add_const(b.mul_const(self.warp, slots.into()), (i % slots).into());
            let slot = self.shared_at(self.slot_offset(staging, Some(own)));
            let reading = if i == 0 && !(even && alone) { 0 } else { slots - 1 };
            self.ptx().run(&format!("cp.async.bulk.wait_group.read {reading};"), &[]);
            self.ptx().sync_warp();
            for step in (0..piece_columns).step_by(16) {
                let at = ((column + step) / 4) as usize;
                let pairs = [at, per_row + at, at + 2, per_row + at + 2].map(|first| &strip[first..first + 2]);
                let offset = if tiling.swap { [step, 0] } else { [0, step] };
                let address = b.offset(slot, self.swizzled(buffer, lane_origin, offset));
                self.ptx().run(&store, &[vec![address], self.b.words(&pairs.concat(), Type::I32)].concat());
            }
            self.ptx().fence_async_proxy();
            self.ptx().sync_warp();
            let within = turn([b.add_const(warp_origin[0], row.into()), b.add_const(warp_origin[1], column.into())]);
            let corner = self.corner(to, within);
            let signs = corner[1..].iter().fold(corner[0], |signs, &coordinate| b.or(signs, coordinate));
            let before_end = |(index, &at): (&Index, &Value)| match *index {
                Index::Span { end: Some(end), .. } => Some(b.compare(Predicate::Lt, at, self.scalar(end))),
                _ => None,
            };
            let wanted = to.index.iter().rev().zip(&corner).filter_map(before_end);
            let wanted = wanted.fold(b.compare(Predicate::Le, self.int(0), signs), |all, one| b.and(all, one));
            b.when(self.ptx().elect(), || {
                let operands = [&[self.map_of(op), slot], &corner[..]].concat();
                self.ptx().run_if(Some(wanted), &send, &operands);
                self.ptx().run("cp.async.bulk.commit_group;", &[]);
            });
        }
    }

    /// Shared memory must outlive the copies that read it.
    pub fn finish_bulk_stores(&self) {
        if self.kernel.ops(self.role.body).any(|op| matches!(op, Op::BulkStore { .. })) {
            self.ptx().run("cp.async.bulk.wait_group.read 0;", &[]);
        }
    }
}
