//! Detects the host processor, and answers feature queries on a `Cpu`.

use crate::elementwise::Hardware;
use inkwell::targets::TargetMachine;
use std::sync::LazyLock;
use tilewright_passes::Cpu;

pub fn has(cpu: &Cpu, feature: &str) -> bool {
    cpu.features.split(',').any(|entry| entry.strip_prefix('+') == Some(feature))
}

pub fn hardware(cpu: &Cpu) -> Hardware {
    Hardware {
        half_types: false,
        f16_conversions: has(cpu, "f16c"),
        fma: has(cpu, "fma"),
        rounding: has(cpu, "sse4.1"),
        byte_lookups: has(cpu, "avx512vbmi"),
    }
}

pub static HOST: LazyLock<Cpu> = LazyLock::new(|| {
    let features = TargetMachine::get_host_cpu_features().to_string();
    let mut features: Vec<_> = features.split(',').collect();
    features.sort_unstable();
    let model = TargetMachine::get_host_cpu_name().to_string();
    let baseline = Cpu { model, features: features.join(","), vector_bits: 128, vector_registers: 16 };
    if ["avx512f", "avx512bw", "avx512dq", "avx512vl"].iter().all(|feature| has(&baseline, feature)) {
        Cpu { vector_bits: 512, vector_registers: 32, ..baseline }
    } else if has(&baseline, "avx2") {
        Cpu { vector_bits: 256, ..baseline }
    } else {
        baseline
    }
});
