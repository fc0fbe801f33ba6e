//! The AMD back end. It avoids inline assembly, because LLVM must see every instruction to insert wait counts and to
//! resolve hardware hazards.

mod access;
mod audit;
mod copies;
mod generation;
mod interleave;
mod isa;
mod mma;
mod narrow;
mod reads;
mod tdm;
mod waits;

pub use audit::{SGPR_SPILL_VGPRS, audit};

use crate::gpu::{Block, GLOBAL, PartitionEmitter, SHARED, entry_name, own_params, param_type};
use crate::mlir::{Builder, Type};
use generation::Generation;
use isa::Amd;
use tilewright_passes::COPY_BYTES;
use tilewright_passes::{GpuLaunch, Param, Scheduled};

/// Features that are turned off. Packed `f32` instructions cannot overlap with matrix instructions, as unpacked ones
/// can. 16-bit register halves, which only gfx11 would use, gain nothing here. The other two give wrong results on
/// gfx1250 with LLVM 22. It places the bank switch for VGPRs past 256 one instruction too early next to a barrier. And
/// when it folds a rounding to `bf16` into a product, it drops the widening of an `f16` operand.
pub const FEATURES: &str = "-packed-fp32-ops,-real-true16,-1024-addressable-vgprs,-fma-mix-bf16-insts";

/// Version 5, which every ROCm from 6.0 on loads.
const CODE_OBJECT_VERSION: &str = r#"[#llvm.mlir.module_flag<error, "amdhsa_code_object_version", 500 : i32>]"#;

/// The SIMDs that share a compute unit's waves, each with its own register file.
const VECTOR_UNITS: u32 = 4;

/// The grid size is an explicit parameter, so a kernel has no hidden arguments and any dispatcher can launch it from
/// its plan.
pub fn emit(b: &Builder, scheduled: &Scheduled) -> GpuLaunch {
    let Scheduled { kernel, gpu, .. } = scheduled;
    let params: Vec<Param> = own_params(scheduled).chain([Param::Blocks]).collect();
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
