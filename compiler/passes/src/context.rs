//! What every GPU pass is given: the target and the schedule, checked against each other.

use crate::{Gpu, Refusal, Schedule};
use tilewright_ir::Layout;

/// The warps of a warpgroup. Registers are traded between such groups.
pub const GROUP_WARPS: u32 = 4;

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub gpu: &'a Gpu,
    pub schedule: &'a Schedule,
}

impl<'a> Context<'a> {
    pub const MAX_STAGES: u32 = 32;
    /// The most blocks that share a tile where they are not a cluster.
    pub const MAX_SPLIT: u32 = 32;

    pub fn new(gpu: &'a Gpu, schedule: &'a Schedule) -> Result<Context<'a>, Refusal> {
        let with_chiplets = if gpu.chiplets > 1 { 1024 } else { 1 };
        let limits = [
            ("warps", schedule.warps, 1..=gpu.max_warps),
            ("stages", schedule.stages, 1..=Context::MAX_STAGES),
            ("lag", schedule.lag, 0..=(gpu.has_async_mma() || !gpu.specializes_warps).into()),
            ("cluster", schedule.cluster, 1..=gpu.max_cluster),
            (
                "split",
                schedule.split,
                1..=if parts_are_a_cluster(gpu, schedule) { gpu.max_cluster } else { Context::MAX_SPLIT },
            ),
            ("prefetch", schedule.prefetch, 0..=if gpu.overlaps_launches { Context::MAX_STAGES } else { 0 }),
            ("stream", schedule.stream, 0..=1),
            ("queue", schedule.queue, 0..=gpu.specializes_warps.into()),
            ("pingpong", schedule.pingpong, 0..=gpu.takes_turns().into()),
            ("band", schedule.band, 1..=1024),
            ("swap", schedule.swap, 0..=1),
            ("resident", schedule.resident, 1..=4),
            ("across", schedule.across, 1..=gpu.max_warps),
            ("chiplet_run", schedule.chiplet_run, 1..=with_chiplets),
            ("early", schedule.early, 0..=gpu.overlaps_launches.into()),
            ("mma_sync", schedule.mma_sync, 0..=u32::from(!gpu.warp_mma.is_empty())),
        ];
        let place =
            if schedule.mma_sync == 1 && !gpu.warp_mma.is_empty() { "with `mma_sync`" } else { "on this target" };
        match limits.into_iter().find(|(_, value, range)| !range.contains(value)) {
            Some((name, value, range)) if range.start() == range.end() => {
                Err(Refusal::new(format!("`{name}` is {value}, but must be {} {place}", range.start())))
            }
            Some((name, value, range)) => {
                Err(Refusal::new(format!("`{name}` is {value}, but must be from {} to {}", range.start(), range.end())))
            }
            None => Ok(Context { gpu, schedule }),
        }
    }

    /// Whether the parts of a split loop meet in global memory.
    pub fn splits_through_workspace(&self) -> bool {
        self.schedule.split > 1 && !parts_are_a_cluster(self.gpu, self.schedule)
    }

    /// Each thread's even share of the registers, in a block of `warps`.
    pub fn starting_registers(&self, warps: u32) -> u32 {
        self.register_share(warps).min(self.gpu.thread_registers)
    }

    /// The same, even if that is more than every instruction can name.
    pub fn register_share(&self, warps: u32) -> u32 {
        let threads = self.schedule.resident * warps.next_multiple_of(GROUP_WARPS) * self.gpu.lanes;
        self.gpu.processor_registers / threads / 8 * 8
    }

    /// The layout of a tile that nothing else decides. It depends on the shape alone, so that tiles which meet
    /// agree without a conversion.
    pub fn default_layout(&self, shape: &[u32], warps: u32) -> Layout {
        let each = shape.iter().product::<u32>().div_ceil(warps * self.gpu.lanes);
        Layout::coalesced(shape, each.next_power_of_two().min(8), self.gpu.lanes, warps)
    }
}

/// The CPU back end takes only `band`.
pub fn check_cpu_knobs(schedule: &Schedule) -> Result<(), Refusal> {
    if schedule.band == 0 {
        return Err(Refusal::new("`band` must be at least 1"));
    }
    let usual = Schedule { params: schedule.params.clone(), band: schedule.band, ..Schedule::default() };
    match schedule.fields().into_iter().zip(usual.fields()).find(|(given, usual)| given != usual) {
        Some(((name, given), (_, usual))) => {
            Err(Refusal::new(format!("`{name}={given}` is for GPUs; on the CPU `{name}` must be {usual}")))
        }
        None => Ok(()),
    }
}

/// A cluster either shares loads or adds up the parts of a split loop.
fn parts_are_a_cluster(gpu: &Gpu, schedule: &Schedule) -> bool {
    gpu.max_cluster > 1 && schedule.cluster == 1
}
