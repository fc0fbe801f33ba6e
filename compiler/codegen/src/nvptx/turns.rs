//! `TakeTurn` and `PassTurn`, on one named barrier for each warpgroup. A group waits on its own, and the group before it arrives.

use super::Nvidia;
use crate::gpu::PartitionEmitter;
use crate::mlir::{Predicate, Value};
use tilewright_ir::Op;

/// The barriers below this one belong to the block and to its partitions.
const FIRST_BARRIER: i64 = 4;

impl PartitionEmitter<'_, Nvidia> {
    fn group(&self) -> Value {
        self.b.div(self.warp, self.int(self.gpu.mma[0].warps))
    }

    fn groups(&self) -> u32 {
        self.partition.warps / self.gpu.mma[0].warps
    }

    fn at_barrier_of(&self, action: &str, group: Value) {
        let text = format!("bar.{action} $0, {};", 2 * self.gpu.mma[0].warps * self.gpu.lanes);
        self.ptx().run(&text, &[self.b.add_const(group, FIRST_BARRIER)]);
    }

    /// The last group passes the first turn to the first.
    pub fn start_turns(&self) {
        if self.kernel.ops(self.partition.body).any(|op| *op == Op::TakeTurn) {
            let is_last = self.b.compare(Predicate::Eq, self.group(), self.int(self.groups() - 1));
            self.b.when(is_last, || self.pass_turn());
        }
    }

    pub fn take_turn(&self) {
        self.at_barrier_of("sync", self.group());
    }

    pub fn pass_turn(&self) {
        self.at_barrier_of("arrive", self.b.rem(self.b.add_const(self.group(), 1), self.int(self.groups())));
    }
}
