//! The time of a GPU kernel that has no matrix instructions. Latencies are those of an H100, in nanoseconds.

use super::Planned;
use super::traffic::{in_waves, memory_bytes, overlapped};
use crate::profile::{Access, Dot};
use crate::rates::{HOPPER, Rates};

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
/// Operations for each product of a dot: its operands are loaded and widened, and lanes exchange its sums.
pub const PRODUCT_COST: f64 = 4.0;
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

pub fn time(Planned { chip, gpu, profile, plan }: Planned) -> f64 {
    let schedule = &plan.schedule;
    let warps = f64::from(schedule.warps);
    let threads = warps * f64::from(gpu.lanes);
    // With no matrix instruction, a dot holds all its products at once.
    let widest = profile.dots.iter().map(Dot::products).fold(profile.widest, f64::max);
    let held = (widest / threads).ceil();
    let registers = (BASE_REGISTERS + ELEMENT_REGISTERS * held).min(plan.registers.limit.into());
    let resident = (f64::from(gpu.processor_registers) / (registers * threads))
        .min(MOST_THREADS / threads)
        .clamp(1.0, MOST_BLOCKS);

    // Threads beyond the elements of a tile repeat the work of others.
    let repeats = (threads / widest.max(1.0)).max(1.0);
    let work = (profile.looped_work + profile.straight_work + PRODUCT_COST * profile.products()) * repeats;
    let reductions = profile.reductions * (SHUFFLES + if schedule.warps > 1 { BARRIER } else { 0.0 });
    let alone = profile.round_trips * LATENCY + reductions + work_time(work, schedule.warps);
    let sectors = |access: &Access| access.moved() * (SECTOR / access.row_bytes).max(1.0);
    let moved: f64 = profile.accesses.iter().map(sectors).sum();

    let (processors, tiles, rates) = (f64::from(chip.processors), profile.tiles(), Rates::of(chip.target));
    let width = processors * resident.floor();
    let from_memory = memory_bytes(profile, width, schedule.band, chip.l2_bytes) / tiles;
    let waves = in_waves(tiles, width, |wave| {
        let together = (wave / processors).ceil();
        let own = [together * work / LANES / CLOCK, together * moved / rates.processor];
        overlapped(&[alone, own[0], own[1], wave * moved / rates.l2, wave * from_memory / rates.memory])
    });
    LAUNCH + waves
}
