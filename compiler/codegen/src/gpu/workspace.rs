//! `WorkspaceSum`: split-K's parts meet in global memory.
//!
//! Each block writes its registers to its place in the slot, and then counts itself. The counter wraps to zero at the last block,
//! which adds up all the parts. So no block waits for another, and none need be resident together.

use super::Isa;
use super::partition::{PartitionEmitter, Registers};
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::Op;
use tilewright_passes::geometry::sent_bytes;
use tilewright_passes::{Param, Scheduled, Workspace};

/// The numbers of the `llvm` dialect's enumerations.
const ACQUIRE: &str = "4";
const RELEASE: &str = "5";
const ACQUIRE_AND_RELEASE: &str = "6";
const WRAPPING_INCREMENT: &str = "15";

/// The registers that the loads of several parts may take, so that they are in flight together.
const MOST_IN_FLIGHT: u32 = 128;

pub fn workspace(Scheduled { kernel, gpu, partitions, .. }: &Scheduled) -> Option<Workspace> {
    kernel.ops(kernel.body).find_map(|op| match *op {
        Op::WorkspaceSum { parts, .. } => {
            Some(Workspace { parts, part_bytes: sent_bytes(kernel, partitions[0].warps * gpu.lanes, op)? })
        }
        _ => None,
    })
}

impl<I: Isa> PartitionEmitter<'_, I> {
    /// Returns the sums, and then whether this block has them.
    pub(super) fn workspace_sum(&self, registers: &[Value], slot: Value, part: Value) -> Registers {
        let (b, all @ Workspace { parts, part_bytes }) =
            (self.b, workspace(self.scheduled).expect("the kernel has this sum"));
        let (start, thread) =
            (self.param(&Param::Workspace(all)), b.add(b.mul_const(self.warp, self.gpu.lanes.into()), self.lane));
        let step = 16 * self.partition.warps * self.gpu.lanes;
        let place = |part: Value, unit: u32| {
            let number = b.zext(b.add(b.mul_const(slot, parts.into()), part), Type::I64);
            let own = b.offset(b.offset(start, b.mul_const(number, part_bytes.into())), b.mul_const(thread, 16));
            b.offset_const(own, (unit * step).into())
        };
        for (unit, four) in (0..).zip(registers.chunks(4)) {
            let words: Registers = four.iter().cycle().take(4).map(|&sum| b.to_bits(sum)).collect();
            b.store(b.pack(&words), place(part, unit), 16);
        }
        self.fence(RELEASE);
        let is_last = self.count_in(b.offset(self.param(&Param::Queue), b.mul_const(slot, 4)), thread, parts);

        let read = |part: Value| -> Registers {
            let words =
                (0..part_bytes / step).flat_map(|unit| b.unpack(b.load(Type::I32.vector(4), place(part, unit), 16)));
            words.zip(registers).map(|(word, own)| b.bitcast(word, own.ty)).collect()
        };
        let add = |sums: Registers, part: Value| {
            sums.into_iter().zip(read(part)).map(|(sum, term)| b.add(sum, term)).collect()
        };
        let add_up = || {
            self.fence(ACQUIRE);
            let batch = (MOST_IN_FLIGHT / registers.len() as u32).clamp(1, parts - 1);
            let first = 1 + (parts - 1) % batch;
            let sums = (1..first).map(|part| self.int(part)).fold(read(self.int(0)), add);
            b.for_loop(self.int(first), self.int(parts), self.int(batch), &sums, |part, sums| {
                (0..batch).map(|i| b.add_const(part, i.into())).fold(sums.to_vec(), add)
            })
        };
        let types: Vec<Type> = registers.iter().map(|sum| sum.ty).collect();
        [b.if_else(is_last, &types, add_up, || registers.to_vec()), vec![is_last]].concat()
    }

    fn fence(&self, ordering: &str) {
        self.b.op("llvm.fence", &[], &[], &[&[("ordering", ordering)], I::DEVICE_SCOPE].concat());
    }

    /// Counts the block once all its threads have come, and tells each whether it is the last of `parts`.
    fn count_in(&self, counter: Value, thread: Value, parts: u32) -> Value {
        let (b, last, cell) = (self.b, self.int(parts - 1), self.scratch(self.int(0)));
        I::barrier(self);
        b.when(b.compare(Predicate::Eq, thread, self.int(0)), || {
            let how = [&[("bin_op", WRAPPING_INCREMENT), ("ordering", ACQUIRE_AND_RELEASE)], I::DEVICE_SCOPE].concat();
            I::store_shared(self, None, &[b.value("llvm.atomicrmw", &[counter, last], Type::I32, &how)], cell);
        });
        I::barrier(self);
        b.compare(Predicate::Eq, I::uniform(self, I::load_shared(self, None, Type::I32, 1, cell)[0]), last)
    }
}
