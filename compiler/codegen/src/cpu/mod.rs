//! The CPU back end.

mod host;
mod loader;

use crate::mlir::Builder;
pub use host::HOST;
pub use loader::{CpuArguments, CpuKernel};
use tilewright_ir::Kernel;
use tilewright_passes::{Cpu, Launch, Refusal, Schedule};

/// The most scratch memory that a kernel may need on each thread.
pub const MAX_SCRATCH_BYTES: u64 = 16 << 20;

pub const PIPELINE: &str = "default<O1>";

pub fn emit(_: &Builder, _: &Kernel, cpu: &Cpu, _: &Schedule) -> Result<Launch, Refusal> {
    Err(Refusal::new(format!("there is no back end for {:?}", host::hardware(cpu))))
}
