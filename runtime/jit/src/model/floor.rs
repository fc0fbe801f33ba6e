//! The time that no schedule can beat: the arithmetic at the peak rate, or the bytes at the memory's.

use super::{cpu, gpu, staged};
use crate::Hardware;
use tilewright_ir::Elem;
use tilewright_passes::{Machine, Numbers};

/// In seconds, for `flops` of matrix products whose operands are `operand`.
pub fn floor(hardware: &Hardware, flops: f64, operand: Elem, bytes: f64) -> f64 {
    let processors = f64::from(hardware.processors);
    let (products, memory) = match &hardware.target.machine {
        Machine::Cpu(cpu) => {
            (f64::from(cpu.vector_bits / 32) * cpu::PORTS * cpu::CLOCK * processors, cpu::MEMORY_RATE * processors)
        }
        Machine::Gpu(gpu) => {
            let operand =
                if gpu.mma.iter().any(|mma| mma.operand == Numbers::Plain(operand)) { operand } else { Elem::Bf16 };
            (staged::PRODUCT_BYTES_PER_CLOCK / f64::from(operand.bytes()) * gpu::CLOCK * processors, gpu::MEMORY_RATE)
        }
    };
    f64::max(flops / 2.0 / products, bytes / memory) * 1e-9
}
