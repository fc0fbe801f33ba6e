//! Turns a kernel's profile and its plan into a time.

pub mod cpu;
mod pipelined;
mod plain;
pub mod specialized;
mod traffic;

use crate::profile::{Access, Dot};
use crate::{Chip, Profile};
use tilewright_passes::plan::{DotPlan, Staged};
use tilewright_passes::{Gpu, KernelPlan, geometry::Tiling};

/// What any spill is taken to cost, and the bytes for each thread that add a kernel's whole time again.
const LEAST_SLOWDOWN: f64 = 1.4;
const DOUBLING_SPILL: f64 = 150.0;
/// The shortfall of shared memory that is taken to add a kernel's whole time again.
const ROUND_BYTES: f64 = 8192.0;
/// The nanoseconds that it takes to fetch the code for one of a thread's operations, the first time that it runs.
const FETCH: f64 = 0.6;
/// The nanoseconds from the end of one kernel to the first load of the next, if that has been launched already.
const OVERLAPPED_LAUNCH: f64 = 450.0;

/// How many times as long a kernel takes if each thread spills so many bytes. It only ranks such a kernel against others.
pub fn spill_slowdown(bytes: u32) -> f64 {
    LEAST_SLOWDOWN + f64::from(bytes) / DOUBLING_SPILL
}

/// The seconds that one launch saves over two, given the estimates of all three.
pub fn fusion_gain(gpu: &Gpu, apart: [f64; 2], fused: f64) -> f64 {
    let hidden = if gpu.overlaps_launches { plain::LAUNCH - OVERLAPPED_LAUNCH } else { 0.0 };
    apart[0] + apart[1] - hidden * 1e-9 - fused
}

/// One kernel with one plan, on a GPU.
#[derive(Clone, Copy)]
pub struct Planned<'a> {
    pub chip: Chip<'a>,
    /// The target as the plan's schedule uses it.
    pub gpu: &'a Gpu,
    pub profile: &'a Profile,
    pub plan: &'a KernelPlan,
}

impl<'a> Planned<'a> {
    /// In nanoseconds, or `None` for a plan that is never worth having.
    pub fn time(self) -> Option<f64> {
        let time = match self.tiled().next() {
            Some((_, _, tiling)) if tiling.mma.is_async() => specialized::time(self)?,
            Some(_) => pipelined::time(self),
            None => plain::time(self),
        };
        let (time, excess) = (time + self.fetching(), self.plan.registers.excess());
        // A tile that finds too little scratch memory changes layout in several rounds, each of which goes through all of it.
        let time = time * (1.0 + f64::from(self.plan.shared.excess()) / ROUND_BYTES);
        Some(if excess > 0 { time * spill_slowdown(excess.saturating_mul(4)) } else { time })
    }

    /// A chain of dots makes a step's code long, which counts where a kernel has few steps. With late dots there is a second copy.
    fn fetching(self) -> f64 {
        let copies = u8::from(self.is_chained()) + u8::from(self.plan.dots.iter().any(|dot| dot.is_late));
        let threads = f64::from(self.plan.schedule.warps * self.gpu.lanes);
        f64::from(copies) * FETCH * self.profile.looped_work / self.profile.steps.max(1.0) / threads
    }

    /// The dots that have matrix instructions.
    fn tiled(self) -> impl Iterator<Item = (&'a Dot, &'a DotPlan, &'a Tiling)> {
        let each = self.profile.dots.iter().map(|dot| (dot, &self.plan.dots[dot.number]));
        each.filter_map(|(dot, planned)| Some((dot, planned, planned.tiling.as_ref().ok()?)))
    }

    /// Whether a dot takes an operand that is computed from another's sums, as attention's second one does.
    pub fn is_chained(self) -> bool {
        self.tiled().any(|(_, plan, _)| plan.takes_sums.contains(&true))
    }

    /// The operations of the dots that have no matrix instruction, in a tile.
    fn plain_products(self) -> f64 {
        let plain = self.profile.dots.iter().filter(|dot| self.plan.dots[dot.number].tiling.is_err());
        plain.map(|dot| plain::PRODUCT_COST * dot.products() * dot.runs).sum()
    }

    fn staged(self, access: &Access) -> Option<Staged> {
        self.plan.accesses[access.number].staged()
    }

    /// The loads that a loop's steps stage.
    fn streamed(self) -> impl Iterator<Item = (&'a Access, Staged)> {
        self.profile.loads().filter(|load| load.in_loop).filter_map(move |load| Some((load, self.staged(load)?)))
    }
}
