//! The order of memory accesses and matrix instructions in a loop, and the priority of a wave that multiplies.
//!
//! A wave issues in order. Left to itself LLVM puts a step's accesses first, and the matrix unit idles while they are issued.

use super::isa::Amd;
use crate::gpu::PartitionEmitter;
use crate::mlir::{Predicate, Type};

/// Kinds of instruction, each with its mask for LLVM's scheduling barriers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Matrix = 0x8,
    Global = 0x10,
    SharedRead = 0x100,
    SharedWrite = 0x200,
}

/// Where each kind of access goes among the matrix instructions, in eighths of them. Reads end early, so that they have landed by the
/// next barrier. Writes come late, since they wait for their loads.
const SPREADS: [(Kind, usize, usize); 3] = [(Kind::SharedRead, 0, 6), (Kind::Global, 0, 8), (Kind::SharedWrite, 2, 7)];

impl PartitionEmitter<'_, Amd> {
    pub fn note(&self, kind: Kind) {
        self.state.issued.borrow_mut().push(kind);
    }

    /// Nothing crosses this.
    pub fn hold_all(&self) {
        self.perform("sched.barrier", &[self.int(0)]);
    }

    pub fn interleave(&self) {
        let issued = self.state.issued.take();
        let count = |kind: Kind| issued.iter().filter(|&&other| other == kind).count();
        let products = count(Kind::Matrix);
        let mut order: Vec<(usize, Kind)> = (0..products).map(|place| (place, Kind::Matrix)).collect();
        for (kind, from, to) in SPREADS {
            let all = count(kind);
            order.extend((0..all).map(|i| (products * (from * all + (to - from) * i) / (8 * all), kind)));
        }
        order.sort_by_key(|&(place, _)| place);
        for group in order.chunk_by(|a, b| a.1 == b.1) {
            self.perform("sched.group.barrier", &[group[0].1 as u32, group.len() as u32, 0].map(|it| self.int(it)));
        }
        self.hold_all();
    }

    pub fn set_priority(&self, priority: i64) {
        self.hold_all();
        self.perform("s.setprio", &[self.b.int(Type::I16, priority)]);
        self.hold_all();
    }

    /// One half of the waves passes an extra barrier.
    pub fn lone_barrier(&self, is_for_upper_half: bool) {
        let (b, half) = (self.b, self.int(self.partition.warps / 2));
        let is_in_half = if is_for_upper_half {
            b.compare(Predicate::Le, half, self.warp)
        } else {
            b.compare(Predicate::Lt, self.warp, half)
        };
        b.when(is_in_half, || self.shared_barrier());
    }
}
