//! `TmaStore`: each warp writes pieces of its accumulator to shared memory with `stmatrix`, and stores them by TMA.

use super::Nvidia;
use super::ptx::operand_list;
use super::tma::sides;
use crate::gpu::{PartitionEmitter, unit};
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::{self as ir, Buffer, BufferData, Digit, Index, Layout, Op, View};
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
            if let Some((is_whole, is_cut)) = self.clip_rows(to, buffer, within) {
                wanted = b.and(wanted, is_whole);
                is_cut
                    .into_iter()
                    .for_each(|cut| b.when(cut, || self.store_piece_by_threads(to, buffer, slot, within)));
            }
            b.when(self.ptx().elect(), || {
                let operands = [&[self.map_of(op), slot], &corner[..]].concat();
                self.ptx().run_if(Some(wanted), &send, &operands);
                self.ptx().run("cp.async.bulk.commit_group;", &[]);
            });
        }
    }

    /// TMA clips only at the tensor's far end. Unless that is enough, this gives whether a piece lies wholly within the first
    /// span's bounds, and whether it straddles one, if it can.
    fn clip_rows(&self, to: &View, buffer: &BufferData, within: [Value; 2]) -> Option<(Value, Option<Value>)> {
        let (b, height) = (self.b, sides(self.kernel, to, [buffer.rows, buffer.columns])[0]);
        let (start, end) = to.index.iter().find_map(|index| match *index {
            Index::Span { start, end, .. } => Some((start, end)),
            _ => None,
        })?;
        let is_aligned = |bound| self.facts.get(bound).is_multiple_of(height);
        if end.is_none() && (self.facts.get(start).min >= 0 || is_aligned(start)) {
            return None;
        }
        let first = b.add(self.scalar(start), self.unflattened(to, within)[0]);
        let limit = end.map_or(b.i32(i32::MAX), |end| b.max(self.scalar(end), self.int(0)));
        let [has_first, has_last] =
            [first, b.add_const(first, (height - 1).into())].map(|row| b.compare(Predicate::Below, row, limit));
        let is_whole = b.and(has_first, has_last);
        let straddles = b.and(b.compare(Predicate::Lt, first, limit), b.xor(is_whole, b.bool(true)));
        Some((is_whole, (!(is_aligned(start) && end.is_none_or(is_aligned))).then_some(straddles)))
    }

    fn store_piece_by_threads(&self, to: &View, buffer: &BufferData, slot: Value, within: [Value; 2]) {
        let (layout, width) = (copy_layout(buffer, 2, self.gpu, 1), unit(buffer));
        let origin = [0, 1].map(|axis| self.origin(&layout, axis));
        // Few pieces come this way, so their addresses must not be worked out beforehand and kept in registers.
        let origin: [Value; 2] = self.ptx().pin("", &origin).try_into().expect("there are two");
        let rank = self.kernel.view_type(to).shape.len();
        let one_unit =
            Layout::new((1..=rank).map(|axis| vec![Digit::register(if axis == rank { width } else { 1 })]).collect());
        for offset in layout.register_coordinates().into_iter().step_by(width as usize) {
            let offset = [offset[0], offset[1]];
            let place =
                [0, 1].map(|axis| self.b.add_const(self.b.add(within[axis], origin[axis]), offset[axis].into()));
            let piece = self.pieces_from(to, &one_unit, width, &self.unflattened(to, place)).remove(0);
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
