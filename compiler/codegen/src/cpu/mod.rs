//! The CPU back end: from a tile-level kernel to explicit vector loops.
//!
//! A tile is either *stored* in the thread's scratch memory or *fused*: computed, a vector at a time, inside the
//! loop of whatever uses it. `fusion` decides which, `lifetimes` and `scratch` place the stored ones, and `emitter`
//! walks the kernel. The code grows with the number of instructions, never with the size of a tile.

mod access;
mod clock;
mod control;
mod dequantize;
mod dot;
mod emitter;
mod fusion;
mod host;
mod lifetimes;
mod loader;
mod loops;
mod read;
mod reduce;
mod scratch;
mod tiles;

pub use host::HOST;
pub use loader::{CpuArguments, CpuKernel};

use crate::mlir::{Builder, Type};
use emitter::{Analysis, Emitter};
use tilewright_ir::{Kernel, Op};
use tilewright_passes::{Cpu, Launch, Refusal};

/// The most scratch memory that a kernel may need on each thread.
pub const MAX_SCRATCH_BYTES: u64 = 16 << 20;

/// The most operations in a kernel's code. LLVM's time is quadratic in them, and about 15 seconds at this limit.
const MAX_OPERATIONS: usize = 100_000;

/// The loops arrive vectorised and blocked, so all that is left is to hoist their addresses and tidy up. The stock
/// pipelines take twice as long, and turn loops into calls of `memset` and `memcpy`.
pub const PIPELINE: &str = "function(early-cse,simplifycfg,instcombine<no-verify-fixpoint>,\
    loop-mssa(loop-rotate,licm),early-cse<memssa>,instcombine<no-verify-fixpoint>,adce,simplifycfg)";

const ZEROS: &str = "tilewright.zeros";

/// Fills the module with the two functions that the loader calls. Tiles are visited in groups of `band` rows, as with
/// Triton's `GROUP_SIZE_M`.
pub fn emit(b: &Builder, kernel: &Kernel, cpu: &Cpu, band: u32) -> Result<Launch, Refusal> {
    let Some((&last, preamble)) = kernel.regions[kernel.body].insts.split_last() else {
        return Err(Refusal::new("the kernel is empty"));
    };
    let Op::Tiles { counts, body } = &kernel.insts[last].op else {
        return Err(Refusal::new("the kernel does not end in a `tiles` loop"));
    };

    let longest =
        kernel.ops(kernel.body).filter_map(Op::view).flat_map(|view| kernel.view_type(view).shape.to_vec()).max();
    b.zeroed_global(ZEROS, 8 * longest.unwrap_or(1));
    let analysis = Analysis::of(kernel);
    let params =
        [(Type::PTR, "llvm.noalias"), (Type::PTR, "llvm.noalias, llvm.align = 64"), (Type::PTR, "llvm.noalias")];
    let attributes = [("no_unwind", "unit")];
    let start = |params: &[_]| {
        let emitter = Emitter::new(b, kernel, cpu, &analysis, [params[0], params[1], params[2]]);
        emitter.insts(preamble);
        emitter
    };
    // The prefix keeps a kernel's name from being taken for an intrinsic or a library function.
    let [count, entry] = ["count", "entry"].map(|suffix| format!("tilewright_{}_{suffix}", kernel.name));
    b.function(&count, &params, &attributes, |params| Some(start(params).count_tiles(counts)));
    let mut scratch_bytes = Ok(0);
    b.function(&entry, &[&params[..], &[(Type::I64, ""); 2]].concat(), &attributes, |params| {
        let emitter = start(params);
        emitter.run_tiles(counts, *body, band, params[3], params[4]);
        scratch_bytes = emitter.scratch.borrow().bytes();
        None
    });
    if b.size() > MAX_OPERATIONS {
        let reason = format!("the kernel's code has more than the limit of {MAX_OPERATIONS} operations");
        return Err(Refusal::new(reason + "; use `range` in place of `unroll`"));
    }
    Ok(Launch::Cpu { count, entry, scratch_bytes: scratch_bytes? })
}
