//! Barriers, waits for copies, and limits on how far LLVM moves instructions.

use super::generation::Generation::{Cdna2, Cdna3, Cdna4, Gfx125, Rdna3, Rdna4};
use super::isa::Amd;
use crate::gpu::PartitionEmitter;
use crate::mlir::Type;
use tilewright_ir::{Op, Pipeline};

/// The largest count that a wait on outstanding loads is given.
const MOST_PENDING: u32 = 62;

impl PartitionEmitter<'_, Amd> {
    fn barrier_between_fences(&self, scope: &str, wait: impl FnOnce()) {
        // The numbers of the `llvm` dialect's enumeration.
        let (release, acquire, scope) = ("5", "4", format!("\"{scope}\""));
        let fence =
            |ordering| drop(self.b.op("llvm.fence", &[], &[], &[("ordering", ordering), ("syncscope", &scope)]));
        fence(release);
        wait();
        self.perform("s.barrier", &[]);
        fence(acquire);
        // LLVM's machine sinking takes neither a fence nor a barrier for a store, and would move earlier loads past them.
        self.b.asm("", "~{memory}", &[], &[]);
    }

    pub fn full_barrier(&self) {
        self.barrier_between_fences("workgroup", || ());
    }

    /// A barrier that waits only for LDS accesses, and leaves global loads and copies in flight. Its wavefront-scope
    /// fences constrain only the compiler.
    pub fn shared_barrier(&self) {
        self.barrier_between_fences("wavefront", || self.await_shared());
    }

    pub fn await_shared(&self) {
        match self.isa.generation {
            // `lgkmcnt` is zero, and the other counters are at their maximum.
            Cdna2 | Cdna3 | Cdna4 => self.perform("s.waitcnt", &[self.int(0xc07f)]),
            Rdna3 => self.perform("s.waitcnt", &[self.int(0xfc07)]),
            Rdna4 | Gfx125 => self.perform("s.wait.dscnt", &[self.b.zero(Type::I16)]),
        }
    }

    /// A scheduling barrier that only arithmetic and matrix instructions may cross.
    pub fn hold_accesses(&self) {
        self.perform("sched.barrier", &[self.int(0x1)]);
    }

    /// A scheduling barrier. To save registers, LLVM would issue an iteration's loads after its dots, or sink the dots
    /// below the wait for the loads. Either way nothing would hide the loads' latency.
    pub fn hold_in_place(&self, op: &Op) {
        let (vector, scalar, shared_reads) = (0x2, 0x4, 0x100);
        let may_cross = if matches!(op, Op::Wait(_)) { vector | scalar | shared_reads } else { scalar };
        self.perform("sched.barrier", &[self.int(may_cross)]);
    }

    /// Waits for the copies into all but the last `pending` slots. Copies complete in order, and the hardware counts
    /// instructions; any other instructions that it counts only make the wait longer.
    pub fn await_copies(&self, pipeline: Pipeline, pending: u32) {
        let (copies, buffers) = (self.state.copies.borrow(), &self.kernel.buffers);
        // Only TDM's buffers are padded, and it has a counter of its own.
        let [by_lanes, by_tdm] = [false, true].map(|is_padded| {
            let own = copies
                .iter()
                .filter(|(it, _)| buffers[**it].pipeline == Some(pipeline) && (buffers[**it].pad > 0) == is_padded);
            own.map(|(_, &count)| count).reduce(|sum, count| sum + count).map(|each| (each * pending).min(MOST_PENDING))
        });
        by_tdm.into_iter().for_each(|count| self.perform("s.wait.tensorcnt", &[self.b.int(Type::I16, count.into())]));
        let Some(count) = by_lanes else { return };
        match self.isa.generation {
            Gfx125 => self.perform("s.wait.asynccnt", &[self.b.int(Type::I16, count.into())]),
            _ => self.perform("s.waitcnt", &[self.int(count >> 4 << 14 | 0xf70 | count & 15)]),
        }
    }
}
