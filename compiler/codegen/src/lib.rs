//! From a tile-level kernel to a binary and its launch plan, through MLIR and LLVM.
//!
//! Any number of threads may compile at once, and the same inputs give the same bytes.

#![allow(unsafe_code)]

mod amdgpu;
mod cpu;
mod elementwise;
mod gpu;
mod lld;
mod llvm;
mod mlir;
mod nvptx;
mod ptxas;

pub use cpu::{CpuArguments, CpuKernel, MAX_SCRATCH_BYTES};
pub use llvm::llvm_version;
pub use ptxas::{Assembled, Assembler, Link, PTXAS_VARIABLE, Release, Resources};

use llvm::{Llvm, Output};
use mlir::Builder;
use serde::{Deserialize, Serialize};
use tilewright_ir::Kernel;
use tilewright_passes::{Explanation, Launch, LaunchPlan, Machine, Quirk, Refusal, Remark, Schedule, Target, Vendor};

/// Changes whenever the sources of the language, the IR, the passes or this crate do. With [`llvm_version`] and the
/// [`Assembler`] it names the toolchain in a cache key.
pub const COMPILER: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("TILEWRIGHT_SOURCES"));

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The kernel or the schedule cannot be compiled as given.
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the assembler failed: {0}")]
    Assembler(String),
    #[error("cannot load the compiled kernel: {0}")]
    Load(String),
    #[error("internal compiler error: {0}")]
    Internal(String),
}

/// A form that a kernel takes on its way to a binary.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The tile-level IR, as the front end produced it.
    Tile,
    /// The IR that the back end starts from. For the CPU that is still at the tile level.
    Scheduled,
    /// The IR after each pass between `Tile` and `Scheduled`.
    Passes,
    /// The decisions of those passes, in words.
    Explanation,
    Mlir,
    /// After optimisation.
    Llvm,
    Asm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BinaryKind {
    /// A relocatable ELF file, for [`CpuKernel::load`].
    Object,
    Cubin,
    /// A linked AMD code object.
    Hsaco,
    /// Text for the driver to assemble, with no terminating zero.
    Ptx,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Compiled {
    pub binary: Vec<u8>,
    pub kind: BinaryKind,
    pub plan: LaunchPlan,
    /// Known if an assembler has audited the kernel.
    pub resources: Option<Resources>,
}

/// The target of one of [`Target::NAMES`], in any letter case. `cpu` is the host processor.
pub fn target_named(name: &str) -> Option<Target> {
    if name.eq_ignore_ascii_case("cpu") { Some(Target::cpu(cpu::HOST.clone())) } else { Target::gpu_named(name) }
}

/// The oldest release of CUDA whose assembler takes the PTX of all these targets.
pub fn oldest_assembler<'t>(targets: impl IntoIterator<Item = &'t Target>) -> Release {
    let releases = targets.into_iter().filter_map(Target::gpu).map(|gpu| nvptx::ptx_version(gpu).0);
    releases.max().unwrap_or_default()
}

pub fn compile(kernel: Kernel, target: &Target, schedule: &Schedule, assembler: &Assembler) -> Result<Compiled, Error> {
    let Lowered { kernel, llvm, module, launch, quirks, explanation } = lower(kernel, target, schedule)?;
    let plan = |resources: Option<Resources>| {
        let loss = resources.and_then(Resources::loss);
        let loss = loss.map(|reason| Remark { line: explanation.widest_line, reason, is_serious: true });
        LaunchPlan {
            remarks: explanation.remarks.into_iter().chain(loss).collect(),
            ..LaunchPlan::new(&kernel, vec![launch], quirks)
        }
    };
    let Some(gpu) = target.gpu() else {
        let binary = llvm.compile(module, Output::Object)?;
        return Ok(Compiled { binary, kind: BinaryKind::Object, plan: plan(None), resources: None });
    };
    if gpu.vendor == Vendor::Amd {
        let object = llvm.compile(module, Output::Object)?;
        let resources = Some(amdgpu::audit(&object, gpu.lanes)?);
        return Ok(Compiled { binary: lld::link(&object)?, kind: BinaryKind::Hsaco, plan: plan(resources), resources });
    }
    let ptx =
        nvptx::separate_stale_reads(String::from_utf8_lossy(&llvm.compile(module, Output::Assembly)?).into_owned());
    let (binary, resources) = match assembler.assemble(&ptx, &gpu.processor)? {
        Some((binary, resources)) => (binary, Some(resources)),
        None => (ptx.into_bytes(), None),
    };
    let kind = if binary.starts_with(b"\x7fELF") { BinaryKind::Cubin } else { BinaryKind::Ptx };
    Ok(Compiled { binary, kind, plan: plan(resources), resources })
}

/// The text of one stage.
pub fn emit(kernel: Kernel, target: &Target, schedule: &Schedule, stage: Stage) -> Result<String, Error> {
    if stage == Stage::Tile {
        return Ok(kernel.to_string());
    }
    if stage == Stage::Passes {
        let mut text = String::new();
        let trace = &mut |pass: &str, ir: &Kernel| text += &format!("// after {pass}\n{ir}\n");
        let prepared = tilewright_passes::prepare_traced(kernel, target, schedule, trace)?;
        target.gpu().map(|gpu| tilewright_passes::schedule_traced(&prepared, gpu, trace)).transpose()?;
        return Ok(text);
    }
    let Lowered { kernel, llvm, module, explanation, .. } = lower(kernel, target, schedule)?;
    let output = match stage {
        Stage::Tile | Stage::Scheduled | Stage::Passes => return Ok(kernel.to_string()),
        Stage::Explanation => return Ok(target.gpu().map(|_| explanation.to_string()).unwrap_or_default()),
        Stage::Mlir => return Ok(module.text()),
        Stage::Llvm => Output::Ir,
        Stage::Asm => Output::Assembly,
    };
    let text = String::from_utf8_lossy(&llvm.compile(module, output)?).into_owned();
    Ok(if stage == Stage::Asm { nvptx::separate_stale_reads(text) } else { text })
}

/// The kernel that the back end received, and the MLIR generated from it.
struct Lowered {
    kernel: Kernel,
    llvm: Llvm,
    module: Builder,
    launch: Launch,
    quirks: Vec<Quirk>,
    explanation: Explanation,
}

fn lower(kernel: Kernel, target: &Target, schedule: &Schedule) -> Result<Lowered, Error> {
    let prepared = tilewright_passes::prepare(kernel, target, schedule)?;
    match &target.machine {
        Machine::Cpu(cpu) => {
            let kernel = prepared.kernel;
            tilewright_ir::verify(&kernel).map_err(|fault| Error::Internal(fault.to_string()))?;
            let llvm = Llvm::new("x86_64-unknown-linux-gnu", &cpu.model, &cpu.features, cpu::PIPELINE)?;
            let module = llvm.builder();
            let launch = cpu::emit(&module, &kernel, cpu, schedule.band)?;
            Ok(Lowered { kernel, llvm, module, launch, quirks: Vec::new(), explanation: Explanation::default() })
        }
        Machine::Gpu(gpu) => {
            let scheduled = tilewright_passes::schedule(&prepared, gpu)?;
            tilewright_ir::verify(&scheduled.kernel).map_err(|fault| Error::Internal(fault.to_string()))?;
            if let Some(quirk) = prepared.quirks.iter().find(|quirk| !quirk.holds(&scheduled.kernel)) {
                return Err(Error::Internal(format!("the pattern that the quirk `{quirk}` removes is still there")));
            }
            let llvm = match gpu.vendor {
                Vendor::Nvidia => {
                    Llvm::new("nvptx64-nvidia-cuda", &nvptx::ptx_target(gpu), nvptx::ptx_version(gpu).1, "default<O2>")?
                }
                Vendor::Amd => Llvm::new("amdgcn-amd-amdhsa", target.arch, amdgpu::FEATURES, "default<O2>")?,
            };
            let module = llvm.builder();
            let emit = if gpu.vendor == Vendor::Amd { amdgpu::emit } else { nvptx::emit };
            let launch = Launch::Gpu(emit(&module, &scheduled));
            let explanation = scheduled.explanation;
            Ok(Lowered { kernel: scheduled.kernel, llvm, module, launch, quirks: prepared.quirks, explanation })
        }
    }
}

#[cfg(test)]
mod tests;
