//! `Claim`: a dynamic tile scheduler on an atomic counter in global memory.
//!
//! One thread of a cluster claims the next index as it starts a tile, which hides the atomic's latency, and posts it to
//! a small pipeline in every block, the *mailbox*. There is exactly one claim per tile, so a counter that wraps at the
//! number of tiles is zero again when the kernel ends.

use super::Nvidia;
use crate::gpu::{Block, PartitionEmitter};
use crate::mlir::{Predicate, Type, Value};
use tilewright_passes::Param;
use tilewright_passes::geometry::{BARRIER_BYTES, MAILBOX_SLOTS};

/// One slot of the mailbox: the addresses of its mbarriers and its tile index, and its phase. Only the first block's
/// `empty` is used.
struct Letter {
    full: Value,
    empty: Value,
    number: Value,
    lap: Value,
}

impl Block<'_, Nvidia> {
    fn letter(&self, turn: Value) -> Option<Letter> {
        let (b, start, slots) = (self.b, self.scheduled.shared.mailbox?, self.int(MAILBOX_SLOTS));
        let first = b.add_const(b.mul_const(b.rem(turn, slots), BARRIER_BYTES.into()), start.into());
        let [full, empty, number] =
            [0, 1, 2].map(|part| self.shared_at(b.add(first, self.int(part * MAILBOX_SLOTS * BARRIER_BYTES))));
        Some(Letter { full, empty, number, lap: b.and_const(b.div(turn, slots), 1) })
    }

    pub fn set_up_mailbox(&self) {
        let warps: u32 = self.scheduled.partitions.iter().map(|partition| partition.warps).sum();
        for Letter { full, empty, .. } in (0..MAILBOX_SLOTS).filter_map(|slot| self.letter(self.int(slot))) {
            self.ptx().init_barrier(full, 1);
            self.ptx().init_barrier(empty, warps * self.scheduled.kernel.cluster);
        }
    }
}

impl PartitionEmitter<'_, Nvidia> {
    pub fn claim(&self, [first, stride, count]: [Value; 3], body: impl FnOnce(Value)) {
        let (b, ptx, cluster) = (self.b, self.ptx(), self.kernel.cluster);
        let letter = |turn| self.letter(turn).expect("a queue has a mailbox");
        let await_empty = |letter: &Letter| ptx.await_phase(letter.empty, b.xor(letter.lap, self.int(1)));
        let is_first = |value| b.compare(Predicate::Eq, value, self.int(0));
        let posts = (self.partition.first_warp > 0).then(|| is_first(b.or(b.or(self.isa.rank, self.warp), self.lane)));
        let more = |carried: &[Value]| b.compare(Predicate::Lt, carried[0], count);
        let last = b.while_loop(&[first, self.int(0)], more, |carried| {
            let claim = |posts| {
                let operands = [self.int(0), self.param(&Param::Queue), b.add_const(count, -1), posts];
                (posts, ptx.asm("@$4 atom.relaxed.gpu.global.inc.u32 $0, [$2], $3;", &[Type::I32], 1, &operands)[0])
            };
            let claimed = posts.map(claim);
            body(carried[0]);
            let letter = letter(carried[1]);
            if let Some((posts, next)) = claimed {
                b.when(posts, || {
                    await_empty(&letter);
                    self.post(&letter, b.add(next, stride));
                });
                ptx.sync_warp();
            }
            ptx.await_phase(letter.full, letter.lap);
            let next = ptx.uniform(b.load(Type::I32, letter.number, 4));
            match cluster {
                1 => ptx.run_if(Some(is_first(self.lane)), "mbarrier.arrive.shared::cta.b64 _, [$0];", &[letter.empty]),
                _ => ptx.arrive_at(Some(is_first(self.lane)), letter.empty, self.int(0)),
            }
            vec![next, b.add_const(carried[1], 1)]
        });
        // The first block must not exit until the others have read the last posted index, and so all earlier ones.
        if let Some(posts) = posts.filter(|_| cluster > 1) {
            b.when(posts, || await_empty(&letter(b.add_const(last[1], i64::from(MAILBOX_SLOTS) - 1))));
        }
    }

    fn post(&self, letter: &Letter, number: Value) {
        if self.kernel.cluster == 1 {
            self.b.store(number, letter.number, 4);
            return self.ptx().run("mbarrier.arrive.shared::cta.b64 _, [$0];", &[letter.full]);
        }
        for rank in 0..self.kernel.cluster {
            let [full, place] = [letter.full, letter.number].map(|own| self.ptx().in_block(own, self.int(rank)));
            self.ptx().run("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [$0], 4;", &[full]);
            self.ptx().run(
                "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [$0], $1, [$2];",
                &[place, number, full],
            );
        }
    }
}
