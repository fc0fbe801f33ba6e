//! Targets as data. Passes ask what a target can do, never what it is called.

mod gpus;
mod mma;
mod path;

pub use mma::{Fragments, Mma, Numbers};
pub use path::NativePath;

use crate::{Quirk, Refusal, Schedule};
use serde::Serialize;
use std::borrow::Cow;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Target {
    /// As `--target` spells it: one of [`Target::NAMES`].
    pub name: &'static str,
    /// The folder of its tuning tables, such as `x86_64` or `sm_90a`.
    pub arch: &'static str,
    pub machine: Machine,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Machine {
    Cpu(Cpu),
    Gpu(Gpu),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Cpu {
    /// LLVM's name for the processor.
    pub model: String,
    /// LLVM's feature list, as `+avx2,-amx-tile,...`.
    pub features: String,
    pub vector_bits: u32,
    pub vector_registers: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Vendor {
    Nvidia,
    Amd,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Gpu {
    pub vendor: Vendor,
    /// What the assembler makes code for: `sm_89`, say, where the target is `sm_80`.
    pub processor: String,
    /// That of the instructions which its PTX may use. A later card that runs `sm_80`'s code still has 80, and AMD has 0.
    pub compute_capability: u32,
    /// Threads in a warp.
    pub lanes: u32,
    /// Warps in a block, at most.
    pub max_warps: u32,
    /// Shared memory that one block may have.
    pub shared_bytes: u32,
    /// Shared memory of a multiprocessor, and what the system takes of it for each block.
    pub processor_shared_bytes: u32,
    pub reserved_shared_bytes: u32,
    /// 32-bit registers of a multiprocessor.
    pub processor_registers: u32,
    pub thread_registers: u32,
    /// The further registers that a thread can have, which only matrix instructions compute in (AGPRs).
    pub accumulation_registers: u32,
    /// Blocks in a cluster, at most.
    pub max_cluster: u32,
    /// Groups of multiprocessors with an L2 cache each. Blocks are dealt to them in turn.
    pub chiplets: u32,
    /// The most multiprocessors that a chiplet has; 0 where the GPU is one chip.
    pub chiplet_processors: u32,
    /// The cache between the L2 and memory, which no driver reports; 0 where there is none.
    pub outer_cache_bytes: u32,
    /// Whether producer warps can fill multistage buffers for the warps that compute. If not, the same warps copy and
    /// compute, in a software pipeline.
    pub specializes_warps: bool,
    /// Whether a kernel can start while the one before it runs.
    pub overlaps_launches: bool,
    /// The longest side of the box of a TMA copy; 0 where there are no such copies.
    pub tma_box: u32,
    /// Whether it has AMD's tensor data mover (TDM), with which the computing warps copy boxes.
    pub has_tdm: bool,
    /// Whether a barrier counts the warps that arrive wherever they are in the code, so that some can run one behind.
    pub staggers_warps: bool,
    /// The bytes that a thread can copy from a tensor to shared memory without holding them.
    pub async_bytes: &'static [u32],
    /// Whether those copies put each lane's bytes after its neighbour's.
    pub async_in_lane_order: bool,
    pub mma: &'static [Mma],
    /// The multiply-adds of 16-bit numbers that a multiprocessor's matrix units do in a clock.
    pub products: u32,
    /// The warp-level instructions that `mma_sync=1` selects, on a target with a producer.
    pub warp_mma: &'static [Mma],
    /// The columns of a multiprocessor's tensor memory; 0 where it has none.
    pub tensor_columns: u32,
    /// The native paths that are switched on. The others depend on the first.
    pub paths: Vec<NativePath>,
    /// The workarounds that are switched on.
    pub quirks: Vec<Quirk>,
}

/// What differs between the NVIDIA cards that `sm_80` serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    /// The compute capability, as 86 or 120.
    pub capability: u32,
    pub shared_bytes: u32,
    pub processor_shared_bytes: u32,
}

impl Card {
    /// What `sm_80` stands for where there is no card.
    pub const A100: Card = Card { capability: 80, shared_bytes: 163 << 10, processor_shared_bytes: 164 << 10 };
}

impl Gpu {
    /// The capabilities that a schedule uses. Warp-level instructions take their operands from registers, so they come
    /// with a software pipeline, and without TMA or clusters.
    pub fn under(&self, schedule: &Schedule) -> Cow<'_, Gpu> {
        if schedule.mma_sync == 0 || self.warp_mma.is_empty() {
            return Cow::Borrowed(self);
        }
        Cow::Owned(Gpu {
            mma: self.warp_mma,
            specializes_warps: false,
            tma_box: 0,
            max_cluster: 1,
            tensor_columns: 0,
            ..self.clone()
        })
    }

    pub fn instruction(&self, numbers: impl Into<Numbers>) -> Option<&'static Mma> {
        self.forms(numbers.into()).next().map(|(_, mma)| mma)
    }

    /// The instructions for some numbers, each with its place in the table.
    pub fn forms(&self, numbers: Numbers) -> impl Iterator<Item = (u32, &'static Mma)> {
        let is_on = |mma: &Mma| mma.path.is_none_or(|path| self.paths.contains(&path));
        (0..).zip(self.mma).filter(move |(_, mma)| mma.operand == numbers && is_on(mma))
    }

    /// Whether its matrix instructions run on while their warps go on.
    pub fn has_async_mma(&self) -> bool {
        self.mma.first().is_some_and(Mma::is_async)
    }

    /// Whether its warps can take turns at the matrix units, as in ping-pong.
    pub fn takes_turns(&self) -> bool {
        self.staggers_warps || (self.has_async_mma() && self.tensor_columns == 0)
    }

    /// Whether a 16-bit operand's depth is dealt to lanes two numbers at a time, and not in longer runs.
    pub fn deals_pairs(&self) -> bool {
        self.mma.first().is_some_and(|mma| mma.fragments.is_none_or(|fragments| fragments.run_bits == 32))
    }
}

impl Target {
    /// Every name that `--target` takes.
    pub const NAMES: &[&str] = &[
        "cpu", "sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120a", "sm_121a", "gfx90a", "gfx942", "gfx950", "gfx1100",
        "gfx1150", "gfx1151", "gfx1201", "gfx1250",
    ];

    pub fn cpu(cpu: Cpu) -> Target {
        Target { name: "cpu", arch: "x86_64", machine: Machine::Cpu(cpu) }
    }

    pub fn sm_80(card: Card) -> Target {
        Target::of_gpu("sm_80", gpus::ampere(card))
    }

    pub fn sm_90a() -> Target {
        Target::of_gpu("sm_90a", gpus::hopper())
    }

    fn of_gpu(name: &'static str, gpu: Gpu) -> Target {
        // Ada differs from `sm_80` by one instruction, so the same schedules serve it.
        Target { name, arch: if name == "sm_89" { "sm_80" } else { name }, machine: Machine::Gpu(gpu) }
    }

    /// The targets with native paths that a card runs. Hopper has all the instructions of some of those paths, and so can try them.
    pub fn native(card: Card) -> Vec<Target> {
        let named = |name| Target::gpu_named(name).into_iter().collect();
        let ada = Target::of_gpu("sm_89", gpus::ada(card));
        match card.capability {
            89 => vec![ada],
            90 => vec![ada, Target::of_gpu("sm_120a", gpus::geforce_blackwell_on_hopper())],
            100 => named("sm_100a"),
            120 => named("sm_120a"),
            121 => named("sm_121a"),
            _ => Vec::new(),
        }
    }

    /// Whether it is assembled for another card than its own, to try its plans.
    pub fn is_stand_in(&self) -> bool {
        self.gpu().is_some_and(|gpu| !gpu.paths.is_empty() && gpu.processor != self.name)
    }

    pub fn paths(&self) -> &[NativePath] {
        self.gpu().map_or(&[], |gpu| &gpu.paths)
    }

    /// With only some of its native paths. The first must be among them.
    pub fn with_paths(mut self, kept: &[NativePath]) -> Target {
        if let Machine::Gpu(gpu) = &mut self.machine {
            gpu.paths.retain(|path| kept.contains(path));
        }
        self
    }

    /// The GPU target of that name, in any letter case.
    pub fn gpu_named(name: &str) -> Option<Target> {
        let name = Target::NAMES.iter().find(|known| known.eq_ignore_ascii_case(name))?;
        Some(Target::of_gpu(name, gpus::named(name)?))
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        match &self.machine {
            Machine::Gpu(gpu) => Some(gpu),
            Machine::Cpu(_) => None,
        }
    }

    /// For a device of so many multiprocessors, which may be a partition of a card. Its chiplets are equal, so it has the
    /// fewest that share them out evenly. If no number does, it is taken to have them all.
    pub fn on_processors(mut self, processors: u32) -> Target {
        if let Machine::Gpu(gpu) = &mut self.machine {
            let fits = |&count: &u32| processors.is_multiple_of(count) && processors / count <= gpu.chiplet_processors;
            // No card or partition has five or seven.
            let mut counts = [1, 2, 3, 4, 6].into_iter().filter(|&count| count < gpu.chiplets);
            gpu.chiplets = counts.find(fits).unwrap_or(gpu.chiplets);
        }
        self
    }

    /// With a quirk switched off. Any target takes any quirk's name, so that one script serves them all.
    pub fn without_quirk(mut self, name: &str) -> Result<Target, Refusal> {
        let quirk = Quirk::named(name)?;
        if let Machine::Gpu(gpu) = &mut self.machine {
            gpu.quirks.retain(|&other| other != quirk);
        }
        Ok(self)
    }
}
