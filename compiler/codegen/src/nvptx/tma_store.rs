//! `TmaStore`: each warp writes pieces of its accumulator to shared memory with `stmatrix`, and stores them by TMA.

use super::Nvidia;
use super::ptx::operand_list;
use crate::gpu::{PartitionEmitter, unit};
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::{self as ir, Buffer, BufferData, Index, Op, View};
use tilewright_passes::geometry::{Tiling, copy_layout};

impl PartitionEmitter<'_, Nvidia> {
    pub fn tma_store(&self, op: &Op, to: &View, value: ir::Value, staging: Buffer, plan: ir::MmaPlan) {
        let (b, buffer) = (self.b, &self.kernel.buffers[staging]);
        let tiling = Tiling::of(self.gpu, plan);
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

        let slots = buffer.slots / self.partition.warps;
        // The rotation of slots carries on from one tile to the next only if a tile's pieces are a multiple of the
        // slots.
        let even = pieces.len().is_multiple_of(slots as usize);
        let alone = self.kernel.ops(self.partition.body).filter(|op| matches!(op, Op::TmaStore { .. })).count() == 1;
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
            let mut wanted = b.compare(Predicate::Le, self.int(0), signs);
            if let Some((start, end)) = Self::row_bounds(to) {
                let (first, last) = (b.add(self.scalar(start), within[0]), self.scalar(end));
                let (has_rows, is_whole) = (
                    b.compare(Predicate::Lt, first, last),
                    b.compare(Predicate::Lt, b.add_const(first, (buffer.rows - 1).into()), last),
                );
                wanted = b.and(wanted, b.and(has_rows, is_whole));
                if ![start, end].iter().all(|&bound| self.facts.get(bound).is_multiple_of(buffer.rows)) {
                    let is_cut = b.and(has_rows, b.xor(is_whole, b.bool(true)));
                    b.when(is_cut, || self.store_piece_by_threads(to, buffer, slot, within));
                }
            }
            b.when(self.ptx().elect(), || {
                let operands = [&[self.map_of(op), slot], &corner[..]].concat();
                self.ptx().run_if(Some(wanted), &send, &operands);
                self.ptx().run("cp.async.bulk.commit_group;", &[]);
            });
        }
    }

    /// The start and the end of the tile's rows, if they have an end of their own.
    fn row_bounds(to: &View) -> Option<(ir::Value, ir::Value)> {
        to.index.iter().find_map(|index| match *index {
            Index::Span { start, end, .. } => Some((start, end?)),
            _ => None,
        })
    }

    /// TMA clips only to the tensor's bounds, so a piece that straddles the span's end is stored by its warp's threads.
    fn store_piece_by_threads(&self, to: &View, buffer: &BufferData, slot: Value, within: [Value; 2]) {
        let (layout, width) = (copy_layout(buffer, 2, self.gpu, 1), unit(buffer));
        let origin = [0, 1].map(|axis| self.origin(&layout, axis));
        let offsets = layout.register_coordinates();
        for piece in self.pieces_from(to, &layout, width, &[0, 1].map(|axis| self.b.add(within[axis], origin[axis]))) {
            let offset = [0, 1].map(|axis| offsets[piece.first][axis]);
            let from = self.b.offset(slot, self.swizzled(buffer, origin, offset));
            let words = self.ptx().load_as("ld.shared", self.b.bool(true), Type::I32, 4, from);
            self.ptx().store(piece.in_bounds, &words, piece.pointer);
        }
    }

    /// Shared memory must outlive the copies that read it.
    pub fn finish_tma_stores(&self) {
        if self.kernel.ops(self.partition.body).any(|op| matches!(op, Op::TmaStore { .. })) {
            self.ptx().run("cp.async.bulk.wait_group.read 0;", &[]);
        }
    }
}
