//! `ClusterSum` through distributed shared memory.
//!
//! The other blocks write their registers straight into the first block's inbox with `st.async`, which itself completes
//! that block's *arrived* mbarrier, so no fence is needed. When the first block has read them, it arrives on each
//! sender's *read* mbarrier.

use super::Nvidia;
use super::ptx::operand_list;
use crate::gpu::{Block, PartitionEmitter, Registers};
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::Op;
use tilewright_passes::geometry::{BARRIER_BYTES, sent_bytes};

impl Block<'_, Nvidia> {
    /// The addresses of the *arrived* and *read* mbarriers, and of the tiles after them.
    fn inbox(&self) -> Option<[Value; 3]> {
        let start = self.scheduled.shared.inbox?;
        Some([0, 1, 2].map(|i| self.shared_at(self.int(start + i * BARRIER_BYTES))))
    }

    pub fn set_up_inbox(&self) {
        let Some([arrived, read, _]) = self.inbox() else { return };
        self.ptx().init_barrier(arrived, 1);
        self.ptx().init_barrier(read, self.scheduled.partitions[0].warps);
    }
}

impl PartitionEmitter<'_, Nvidia> {
    pub fn cluster_sum(&self, op: &Op, registers: &[Value]) -> Registers {
        let (b, ptx, others) = (self.b, self.ptx(), self.kernel.cluster - 1);
        let ([arrived, read, tiles], bytes) = self
            .inbox()
            .zip(sent_bytes(self.kernel, self.partition.warps * self.gpu.lanes, op))
            .expect("a sum has an inbox");
        let lap = b.load(Type::I32, self.state.sums_done, 4);
        b.store(b.xor(lap, self.int(1)), self.state.sums_done, 4);
        let lanes = self.gpu.lanes;
        let thread = b.add(b.mul_const(self.warp, lanes.into()), self.lane);
        let (own, step) = (b.offset(tiles, b.mul_const(thread, 16)), 16 * self.partition.warps * lanes);

        let receive = || {
            let announce = format!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {};", others * bytes);
            self.in_issuer(|| ptx.run(&announce, &[arrived]));
            ptx.await_phase(arrived, lap);
            let sums = b.for_loop(self.int(0), self.int(others), self.int(1), registers, |other, sums| {
                let from = b.offset(own, b.mul_const(other, bytes.into()));
                let parts =
                    (0..bytes / step).flat_map(|i| ptx.load(None, Type::I32, 4, b.offset(from, self.int(i * step))));
                sums.iter().zip(parts).map(|(&sum, part)| b.add(sum, b.bitcast(part, sum.ty))).collect()
            });
            ptx.sync_warp();
            let other = b.add_const(b.rem(self.lane, self.int(others)), 1);
            ptx.arrive_at(Some(b.compare(Predicate::Below, self.lane, self.int(others))), read, other);
            sums
        };
        let send = || {
            ptx.await_phase(read, b.xor(lap, self.int(1)));
            let to =
                ptx.in_block(b.offset(own, b.mul_const(b.add_const(self.isa.rank, -1), bytes.into())), self.int(0));
            let barrier = ptx.in_block(arrived, self.int(0));
            let text = format!(
                "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [$0], {}, [$1];",
                operand_list(2, 4)
            );
            for (i, four) in (0..).zip(registers.chunks(4)) {
                let operands = [b.add_const(to, i64::from(i * step)), barrier]
                    .into_iter()
                    .chain(four.iter().copied().cycle().take(4));
                ptx.run(&text, &operands.collect::<Vec<_>>());
            }
            registers.to_vec()
        };
        b.if_else(
            b.compare(Predicate::Eq, self.isa.rank, self.int(0)),
            &registers.iter().map(|sum| sum.ty).collect::<Vec<_>>(),
            receive,
            send,
        )
    }

    /// A sender must not exit until the first block has arrived on its *read* mbarrier for the last sum.
    pub fn finish_cluster_sums(&self) {
        let (b, Some([_, read, _]), 0) = (self.b, self.inbox(), self.partition.first_warp) else { return };
        let last = b.xor(b.load(Type::I32, self.state.sums_done, 4), self.int(1));
        b.when(b.compare(Predicate::Ne, self.isa.rank, self.int(0)), || self.ptx().await_phase(read, last));
    }
}
