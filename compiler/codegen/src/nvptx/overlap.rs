//! Programmatic dependent launch, and the slots that a producer fills before the previous kernel has finished.

use super::Nvidia;
use crate::gpu::{Block, PartitionEmitter, Registers};
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::{Engine, Op, Pipeline, Tensor};
use tilewright_passes::{COPY_BYTES, Overlap, Param};

/// About what memory delivers in a clock.
const BYTES_A_CLOCK: u32 = 1700;

impl Block<'_, Nvidia> {
    fn overlap(&self) -> (&Overlap, Value) {
        let found = self.params.iter().find_map(|(param, word)| match param {
            Param::Overlap(overlap) => Some((overlap, *word)),
            _ => None,
        });
        found.expect("the launch can overlap")
    }

    pub fn launch_dependents_if_early(&self) {
        let is_early = self.b.compare(Predicate::Lt, self.overlap().1, self.int(0));
        self.ptx().run_if(Some(is_early), "griddepcontrol.launch_dependents;", &[]);
    }

    fn go_ahead(&self) -> Option<Value> {
        self.scheduled.shared.go_ahead.map(|place| self.shared_at(self.int(place)))
    }

    pub fn set_go_ahead(&self, word: u32) {
        self.go_ahead()
            .into_iter()
            .for_each(|place| self.ptx().run(&format!("st.volatile.shared.u32 [$0], {word};"), &[place]));
    }

    /// Compares the tensors' bits with zero.
    fn test_bits(&self, tensors: &[Tensor], predicate: Predicate) -> Value {
        let (overlap, word) = self.overlap();
        let places = (0..).zip(&overlap.watched).filter(|(_, tensor)| tensors.contains(tensor));
        let mask = places.fold(0, |mask, (place, _)| mask | Overlap::bit(place));
        self.b.compare(predicate, self.b.and_const(word, mask.into()), self.int(0))
    }
}

impl PartitionEmitter<'_, Nvidia> {
    pub fn overlap_instruction(&self, op: &Op) -> Option<Registers> {
        let (b, ptx) = (self.b, self.ptx());
        match *op {
            Op::AwaitPrevious => {
                self.state.early.set(false);
                ptx.run("griddepcontrol.wait;", &[]);
                if self.number == 0 {
                    self.set_go_ahead(1);
                }
            }
            Op::AwaitWriters(tensor) => {
                ptx.run_if(Some(self.test_bits(&[tensor], Predicate::Ne)), "griddepcontrol.wait;", &[])
            }
            Op::LaunchDependents => ptx.run("griddepcontrol.launch_dependents;", &[]),
            Op::AreSettled(ref tensors) => return Some(vec![self.are_settled(tensors)]),
            Op::Reserve(_) => return Some(vec![self.count_reserved(|count| b.add_const(count, 1))]),
            Op::WasReserved(_) => {
                let left = self.count_reserved(|count| b.max(b.add_const(count, -1), self.int(0)));
                return Some(vec![b.compare(Predicate::Ne, left, self.int(0))]);
            }
            Op::StopsReserving { pipeline, bytes } => return Some(vec![self.stops_reserving(pipeline, bytes)]),
            _ => return None,
        }
        Some(vec![])
    }

    /// A narrow `cp.async` cannot bypass L1, where a line may be older than the tensor's last writer. A fence drops such lines.
    fn are_settled(&self, tensors: &[Tensor]) -> Value {
        let are_settled = self.test_bits(tensors, Predicate::Eq);
        let is_cached = |op: &Op| match op {
            Op::Copy { from, engine: Engine::Async, .. } if tensors.contains(&from.tensor) => {
                from.mode.width * self.kernel.tensors[from.tensor].elem.bytes() < COPY_BYTES
            }
            _ => false,
        };
        if self.kernel.ops(self.partition.body).any(is_cached) {
            self.ptx().run_if(Some(are_settled), "fence.acq_rel.gpu;", &[]);
        }
        are_settled
    }

    /// Changes the count of the slots that are reserved and not yet acquired, and returns the old one.
    fn count_reserved(&self, change: impl FnOnce(Value) -> Value) -> Value {
        let count = self.b.load(Type::I32, self.state.reserved, 4);
        self.b.store(change(count), self.state.reserved, 4);
        count
    }

    /// Each warp decides for itself, and later skips only its own copies.
    fn stops_reserving(&self, pipeline: Pipeline, bytes: u32) -> Value {
        let (b, ptx, flag) = (self.b, self.ptx(), self.go_ahead().expect("a kernel that reserves has the flag"));
        let slots = self.int(self.kernel.pipelines[pipeline].slots);
        let is_full = b.compare(Predicate::Le, slots, self.count_reserved(|count| count));
        let clocks = b.div(b.mul_const(ptx.special("nctaid.x"), bytes.into()), self.int(BYTES_A_CLOCK));
        let text = "{ .reg .pred waits; .reg .u32 start, now; mov.u32 start, %clock; \
                    again: ld.volatile.shared.u32 $0, [$1]; mov.u32 now, %clock; sub.u32 now, now, start; \
                    setp.lt.u32 waits, now, $2; setp.eq.and.u32 waits, $0, 0, waits; @waits bra again; }";
        let is_over = ptx.asm(text, &[Type::I32], 0, &[flag, b.select(is_full, self.int(0), clocks)])[0];
        b.or(is_full, b.compare(Predicate::Ne, ptx.uniform(is_over), self.int(0)))
    }
}
