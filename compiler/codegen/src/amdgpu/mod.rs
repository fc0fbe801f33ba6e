//! AMD's GPUs. There is no inline assembly here: LLVM must see every instruction to place its waits and to keep the
//! hardware's hazards apart.

mod access;
mod audit;
mod copies;
mod generation;
mod isa;
mod mma;
mod narrow;
mod waits;

pub use audit::audit;

use crate::gpu::{Block, GLOBAL, PartitionEmitter, SHARED, entry_name, own_params, param_type};
use crate::mlir::{Builder, Type};
use generation::Generation;
use isa::Amd;
use tilewright_passes::COPY_BYTES;
use tilewright_passes::{GpuLaunch, Param, Scheduled};

/// Packed `f32` instructions cannot run beside matrix instructions, as single ones can. Halves of registers, which
/// only gfx11 would use, gain nothing here. And gfx1250's registers past 256 take a switch of banks, which LLVM 22 puts
/// one instruction too early beside a barrier, so that the instruction gets the wrong operands.
pub const FEATURES: &str = "-packed-fp32-ops,-real-true16,-1024-addressable-vgprs";

/// One that every ROCm from 6.0 on loads.
const CODE_OBJECT_VERSION: &str = r#"[#llvm.mlir.module_flag<error, "amdhsa_code_object_version", 500 : i32>]"#;

/// A multiprocessor's warps are dealt to this many vector units, each with its own registers.
const VECTOR_UNITS: u32 = 4;

/// The grid's size is a parameter, so a kernel has no hidden ones, and any dispatcher can start it from its plan.
pub fn emit(b: &Builder, scheduled: &Scheduled) -> GpuLaunch {
    let Scheduled { kernel, gpu, .. } = scheduled;
    let params: Vec<Param> = own_params(kernel).chain([Param::Blocks]).collect();
    let signature: Vec<_> = params.iter().map(|param| param_type(b, kernel, param)).collect();
    let (threads, entry) = (scheduled.warps * gpu.lanes, entry_name(kernel));
    let waves = (scheduled.warps * scheduled.least_resident).div_ceil(VECTOR_UNITS);
    let attributes = [
        ("rocdl.kernel", "unit"),
        ("rocdl.flat_work_group_size", &format!("\"{threads},{threads}\"")),
        ("rocdl.waves_per_eu", &format!("{waves} : i32")),
    ];

    b.op("llvm.module_flags", &[], &[], &[("flags", CODE_OBJECT_VERSION)]);
    b.function(&entry, &signature, &attributes, |values| {
        let (thread, lanes) = (b.value("rocdl.workitem.id.x", &[], Type::I32, &[]), b.i32(gpu.lanes.cast_signed()));
        let warp = b.rem(isa::first_lane(b, b.div(thread, lanes)), b.i32(scheduled.warps.cast_signed()));
        let shared = b.device_global("shared_memory", scheduled.shared.bytes.max(1), SHARED, false);
        let zeros = b.device_global("zeros", COPY_BYTES, GLOBAL, true);
        let isa = Amd { generation: Generation::of(gpu), zeros };
        let params = params.iter().cloned().zip(values.iter().copied()).collect();
        PartitionEmitter::run(&Block::new(b, isa, scheduled, params, [shared, warp, b.rem(thread, lanes)]), 0);
        None
    });
    GpuLaunch { entry, params, grid: scheduled.grid.clone(), threads, shared_bytes: 0, dependent: false }
}
