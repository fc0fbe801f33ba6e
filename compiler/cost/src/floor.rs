//! The time that no schedule can beat: the arithmetic at the peak rate, or the bytes at the memory's.

use crate::price::cpu;
use crate::{Chip, Rates};
use tilewright_ir::Elem;
use tilewright_passes::{Machine, multiplied_as};

/// In seconds, for `flops` of matrix products whose operands are `operand`.
pub fn floor(chip: Chip, flops: f64, operand: Elem, bytes: f64) -> f64 {
    let processors = f64::from(chip.processors);
    let (products, memory) = match &chip.target.machine {
        Machine::Cpu(cpu) => {
            (f64::from(cpu.vector_bits / 32) * cpu::PORTS * cpu::CLOCK * processors, cpu::MEMORY_RATE * processors)
        }
        Machine::Gpu(gpu) => {
            let (rates, bytes) = (Rates::of(chip.target), multiplied_as(gpu, operand).bytes().min(2));
            (rates.products * 2.0 / f64::from(bytes) * rates.clock * processors, rates.memory)
        }
    };
    f64::max(flops / 2.0 / products, bytes / memory) * 1e-9
}
