//! The interpreter, which defines the semantics of both levels. It computes on whole tiles and ignores layouts.
//!
//! Wherever the IR leaves an order open, the interpreter draws one from a seed, so that a kernel or a pass that
//! relies on an order fails without a GPU.

mod cluster;
mod compute;
mod dot;
mod memory;
mod peers;
mod pipelines;
mod product;
mod sums;
mod thread;
mod wide;

pub use memory::Bytes;
pub use peers::Peers;

use crate::{Fault, Kernel, MAX_DIM, Op, Scalar, verify};
use cluster::Cluster;
use memory::Memory;
use rand::rngs::Xoshiro256PlusPlus as Random;
use rand::{RngExt, SeedableRng};
use sums::Workspace;
use thread::Thread;

/// The settings of one interpreter run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trial {
    /// Decides the order of tiles, clusters, partitions and asynchronous completions, and which tensors are settled.
    pub seed: u64,
    /// The blocks that run a scheduled kernel, a multiple of its cluster size.
    pub blocks: u32,
    /// Whether to report an element that one tile (or block) writes and another touches, or that a partition writes
    /// and touches with no `Barrier` between. This takes up to 16 bytes for each element of a mutable tensor.
    pub races: bool,
}

impl Default for Trial {
    fn default() -> Trial {
        Trial { seed: 0, blocks: 1, races: true }
    }
}

/// Verifies a kernel and runs it, on one entry of `tensors` and of `args` for each that it declares. After a fault
/// the mutable tensors hold what had been written until then.
pub fn interpret(kernel: &Kernel, tensors: &mut [Bytes], args: &[Scalar], trial: &Trial) -> Result<(), Fault> {
    verify(kernel)?;
    let mut memory = Memory::new(kernel, tensors, args, trial.races).map_err(|reason| Fault::new(kernel, &reason))?;
    let mut random = Random::seed_from_u64(trial.seed);
    if !kernel.is_scheduled() {
        return tiles(kernel, &mut memory, &mut random);
    }
    if !trial.blocks.is_multiple_of(kernel.cluster) || trial.blocks > MAX_DIM {
        return Err(Fault::new(
            kernel,
            &format!("{} blocks are no grid of clusters of {}", trial.blocks, kernel.cluster),
        ));
    }
    let is_quiet: bool = random.random();
    memory.settled = kernel.watched().into_iter().filter(|_| is_quiet || random.random()).collect();
    // Clusters cannot wait for each other, so one can run after another.
    let mut workspace = Workspace::default();
    for number in order(kernel, trial.blocks / kernel.cluster, &mut random) {
        Cluster::new(kernel, number, trial.blocks, &mut workspace).run(&mut memory, &mut random)?;
    }
    workspace.check_empty().map_err(|reason| Fault::new(kernel, &reason))
}

fn tiles(kernel: &Kernel, memory: &mut Memory, random: &mut Random) -> Result<(), Fault> {
    let mut thread = Thread::new(kernel, kernel.body, 0);
    let Some(inst) = thread.run(memory)? else { return Ok(()) };
    let Op::Tiles { counts, body } = &kernel.insts[inst].op else { return Ok(()) };
    let counts: Vec<u32> = counts.iter().map(|&count| thread.int(count).max(0).cast_unsigned()).collect();
    let total = counts.iter().fold(1u32, |total, &count| total.saturating_mul(count));
    if total > MAX_DIM {
        return Err(Fault::at(kernel, inst, &format!("{counts:?} is more than {MAX_DIM} tiles")));
    }
    for tile in order(kernel, total, random) {
        let mut rest = tile;
        for (&param, count) in kernel.regions[*body].params.iter().zip(&counts).rev() {
            thread.set(param, (rest % count).into());
            rest /= count;
        }
        thread.start(*body, tile);
        thread.run(memory)?;
    }
    Ok(())
}

/// `0..count` from a random start in steps of a random size. It takes no memory, whatever the count.
///
/// The units of a kernel with peers keep their order, as they may wait for their namesakes on other ranks.
fn order(kernel: &Kernel, count: u32, random: &mut Random) -> impl Iterator<Item = u32> + use<> {
    // These primes exceed any count, so they are coprime to it and their multiples visit every remainder.
    const STEPS: [u64; 4] = [2_147_483_647, 2_654_435_761, 3_266_489_917, 4_294_967_291];
    let (start, step) = (u64::from(random.random::<u32>()), STEPS[random.random_range(0..STEPS.len())]);
    let (start, step) = if kernel.has_peers() { (0, 1) } else { (start, step) };
    (0..count).map(move |i| ((start + u64::from(i) * step) % u64::from(count)) as u32)
}
