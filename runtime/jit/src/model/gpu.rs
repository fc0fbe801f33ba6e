//! The knobs and the time of a GPU kernel that has no ring. Latencies are those of an H100, in nanoseconds.

use super::profile::{Access, Dot, Profile};
use super::rates::{HOPPER, Rates};
use super::traffic::{in_waves, memory_bytes, overlapped};
use crate::Hardware;
use tilewright_passes::{Gpu, Schedule};

/// Work on single elements is weighed against latencies at Hopper's clock on every GPU.
pub const CLOCK: f64 = HOPPER.clock;
/// From asking memory for something to having it.
pub const LATENCY: f64 = 700.0;
pub const LAUNCH: f64 = 2000.0;
/// Elements that a processor works on in a clock, and the warps that it needs to reach that.
const LANES: f64 = 128.0;
const BUSY_WARPS: f64 = 8.0;
/// A reduction within a warp, and what it adds to pass between warps.
pub const SHUFFLES: f64 = 80.0;
pub const BARRIER: f64 = 60.0;
/// Memory moves in sectors of this many bytes.
const SECTOR: f64 = 32.0;
/// The blocks and the threads that a processor holds.
const MOST_BLOCKS: f64 = 32.0;
pub const MOST_THREADS: f64 = 2048.0;
/// A thread needs this many registers, and this many more for each element of the widest tile that it holds.
const BASE_REGISTERS: f64 = 24.0;
const ELEMENT_REGISTERS: f64 = 3.0;

/// The time of so many operations on single elements, spread over so many warps of one processor.
pub fn work_time(work: f64, warps: u32) -> f64 {
    work / LANES / CLOCK * (BUSY_WARPS / f64::from(warps)).max(1.0)
}

/// The values worth trying for each knob, the plainest first.
pub fn knobs(gpu: &Gpu) -> Vec<(&'static str, Vec<u32>)> {
    // Such a kernel takes few resources, and is often over sooner than the next can be launched.
    vec![("warps", vec![4, 1, 2, 8, 16, 32]), ("early", vec![gpu.overlaps_launches.into()])]
}

/// `None` for a schedule that needs a ring, or whose tiles would not stay in registers.
pub fn time(hardware: &Hardware, gpu: &Gpu, profile: &Profile, schedule: &Schedule) -> Option<f64> {
    if [schedule.stages, schedule.resident, schedule.cluster, schedule.split, schedule.across] != [1; 5]
        || [schedule.lag, schedule.swap, schedule.prefetch, schedule.stream, schedule.queue, schedule.mma_sync]
            != [0; 6]
    {
        return None;
    }
    let warps = f64::from(schedule.warps);
    let threads = warps * f64::from(gpu.lanes);
    // With no matrix instruction, a dot holds all its products at once.
    let widest = profile.dots.iter().map(Dot::products).fold(profile.widest, f64::max);
    let held = (widest / threads).ceil();
    let registers = BASE_REGISTERS + ELEMENT_REGISTERS * held;
    let resident =
        (f64::from(gpu.processor_registers) / (registers * threads)).min(MOST_THREADS / threads).min(MOST_BLOCKS);
    if !(1..=gpu.max_warps).contains(&schedule.warps) || registers > f64::from(gpu.thread_registers) || resident < 1.0 {
        return None;
    }

    // Threads beyond the elements of a tile repeat the work of others.
    let repeats = (threads / widest.max(1.0)).max(1.0);
    let work = (profile.looped_work + profile.straight_work + profile.products()) * repeats;
    let reductions = profile.reductions * (SHUFFLES + if schedule.warps > 1 { BARRIER } else { 0.0 });
    let alone = profile.round_trips * LATENCY + reductions + work_time(work, schedule.warps);
    let sectors = |access: &Access| access.moved() * (SECTOR / access.row_bytes).max(1.0);
    let moved: f64 = profile.accesses.iter().map(sectors).sum();

    let (processors, tiles, rates) = (f64::from(hardware.processors), profile.tiles(), Rates::of(&hardware.target));
    let width = processors * resident.floor();
    let from_memory = memory_bytes(profile, width, schedule.band, hardware.l2_bytes) / tiles;
    let waves = in_waves(tiles, width, |wave| {
        let together = (wave / processors).ceil();
        let own = [together * work / LANES / CLOCK, together * moved / rates.processor];
        overlapped(&[alone, own[0], own[1], wave * moved / rates.l2, wave * from_memory / rates.memory])
    });
    Some(LAUNCH + waves)
}
