//! Targets as data. Passes ask what a target can do, never what it is called.

use serde::Serialize;
use tilewright_ir::{Digit, Elem, Layout};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Target {
    /// As `--target` spells it: `cpu` or `sm_90a`.
    pub name: &'static str,
    /// The folder of its tuning tables: `x86_64` or `sm_90a`.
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

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Gpu {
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
    /// Blocks in a cluster, at most.
    pub max_cluster: u32,
    /// The longest side of the box of a bulk tensor copy; 0 where there are no such copies.
    pub bulk_box: u32,
    pub mma: &'static [Mma],
}

/// A family of matrix instructions: `acc[rows, n] += a[rows, depth] @ b[n, depth]ᵀ` with `f32` sums.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Mma {
    pub operand: Elem,
    /// The warps that issue one instruction together.
    pub warps: u32,
    pub rows: u32,
    /// `n` is a multiple of `column_step`, up to `max_columns`.
    pub column_step: u32,
    pub max_columns: u32,
    pub depth: u32,
    /// Whether an operand can come from registers, or from a buffer that holds it transposed.
    pub flexible: bool,
    /// Whether the instruction's own sums keep fewer bits than `f32`. Each dot is then summed from zero, and added to
    /// its accumulator by ordinary arithmetic.
    pub short_sums: bool,
    /// The digits of the accumulator's rows, and of one step of its columns. A register operand `a` has the same.
    #[serde(skip)]
    pub fragment: [&'static [Digit]; 2],
}

impl Mma {
    /// The layout of a `[rows, columns]` accumulator shared by `groups` groups of warps down and across. Each
    /// group takes every `groups[0]`-th strip of rows, and one run of columns.
    pub fn layout(&self, [rows, columns]: [u32; 2], groups: [u32; 2]) -> Layout {
        let down = [Digit::warp(groups[0], self.warps), Digit::register(rows / self.rows / groups[0])];
        let across =
            [Digit::register(columns / self.column_step / groups[1]), Digit::warp(groups[1], self.warps * groups[0])];
        Layout::new(vec![[self.fragment[0], &down].concat(), [self.fragment[1], &across].concat()])
    }
}

const fn wgmma(operand: Elem) -> Mma {
    const ROWS: &[Digit] = &[Digit::lane(8, 4), Digit::register(2), Digit::warp(4, 1)];
    const COLUMNS: &[Digit] = &[Digit::register(2), Digit::lane(4, 1)];
    let wide = operand.bytes() == 2;
    let (depth, fragment) = (32 / operand.bytes(), [ROWS, COLUMNS]);
    Mma {
        operand,
        warps: 4,
        rows: 64,
        column_step: 8,
        max_columns: 256,
        depth,
        flexible: wide,
        short_sums: !wide,
        fragment,
    }
}

const HOPPER: Gpu = Gpu {
    lanes: 32,
    max_warps: 32,
    shared_bytes: 227 << 10,
    processor_shared_bytes: 228 << 10,
    reserved_shared_bytes: 1 << 10,
    processor_registers: 64 << 10,
    thread_registers: 255,
    max_cluster: 8,
    bulk_box: 256,
    mma: &[wgmma(Elem::Bf16), wgmma(Elem::F16), wgmma(Elem::E4m3)],
};

impl Target {
    /// Every name that `--target` takes.
    pub const NAMES: &[&str] = &["cpu", "sm_90a"];

    pub fn cpu(cpu: Cpu) -> Target {
        Target { name: "cpu", arch: "x86_64", machine: Machine::Cpu(cpu) }
    }

    pub fn sm_90a() -> Target {
        Target { name: "sm_90a", arch: "sm_90a", machine: Machine::Gpu(HOPPER) }
    }

    /// The GPU target of that name, in any letter case.
    pub fn gpu_named(name: &str) -> Option<Target> {
        [Target::sm_90a()].into_iter().find(|target| target.name.eq_ignore_ascii_case(name))
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        match &self.machine {
            Machine::Gpu(gpu) => Some(gpu),
            Machine::Cpu(_) => None,
        }
    }
}
