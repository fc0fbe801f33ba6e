//! Workarounds for faults of one target. Each is a pass with a name, a reason and a postcondition.
//!
//! All that exist are for the FP8 dots of gfx1250, so they apply to the kernels that have such a dot.

mod bf16_contraction;
mod no_modulo_offsets;
mod single_stage;

use crate::{Gpu, Refusal, Schedule};
use serde::{Deserialize, Serialize};
use std::fmt;
use tilewright_ir::{Elem, Kernel, Op};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Quirk {
    SingleStage,
    Bf16Contraction,
    NoModuloOffsets,
}

impl Quirk {
    pub const ALL: [Quirk; 3] = [Quirk::SingleStage, Quirk::Bf16Contraction, Quirk::NoModuloOffsets];

    pub fn name(self) -> &'static str {
        match self {
            Quirk::SingleStage => "single-stage",
            Quirk::Bf16Contraction => "bf16-contraction",
            Quirk::NoModuloOffsets => "no-modulo-offsets",
        }
    }

    pub fn reason(self) -> &'static str {
        match self {
            Quirk::SingleStage => "FP8 loops of several stages have been miscompiled, so they get one",
            Quirk::Bf16Contraction => "FP8 matrix instructions have faulted, so their operands are widened to bf16",
            Quirk::NoModuloOffsets => "wrapped indices beside FP8 dots have gone out of bounds, so they are rewritten",
        }
    }

    /// In any letter case, and with `_` for `-`.
    pub fn named(name: &str) -> Result<Quirk, Refusal> {
        let spelt = name.trim().replace('_', "-");
        Quirk::ALL.into_iter().find(|quirk| quirk.name().eq_ignore_ascii_case(&spelt)).ok_or_else(|| {
            Refusal::new(format!("there is no quirk `{name}`; there are {}", Quirk::ALL.map(Quirk::name).join(", ")))
        })
    }

    /// Those that apply to a tile-level kernel.
    pub fn triggered(kernel: &Kernel, gpu: &Gpu) -> Vec<Quirk> {
        let is_fp8 = |op: &Op| matches!(op, Op::Dot { a, .. } if kernel.ty(*a).elem == Elem::E4m3);
        if !gpu.quirks.is_empty() && kernel.ops(kernel.body).any(is_fp8) { gpu.quirks.clone() } else { Vec::new() }
    }

    /// Overrides what the quirk does not allow of a schedule.
    pub fn constrain(self, schedule: &mut Schedule) {
        if self == Quirk::SingleStage {
            single_stage::constrain(schedule);
        }
    }

    pub(crate) fn rewrite(self, kernel: &mut Kernel) {
        match self {
            Quirk::SingleStage => {}
            Quirk::Bf16Contraction => bf16_contraction::rewrite(kernel),
            Quirk::NoModuloOffsets => no_modulo_offsets::rewrite(kernel),
        }
    }

    /// Whether a scheduled kernel is free of the pattern that the quirk removes.
    pub fn holds(self, kernel: &Kernel) -> bool {
        match self {
            Quirk::SingleStage => single_stage::holds(kernel),
            Quirk::Bf16Contraction => bf16_contraction::holds(kernel),
            Quirk::NoModuloOffsets => no_modulo_offsets::holds(kernel),
        }
    }
}

impl fmt::Display for Quirk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
