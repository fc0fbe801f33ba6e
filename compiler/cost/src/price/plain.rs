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
/// Starting on a row of a tile takes memory as long as this many bytes do.
const ROW_START: f64 = 10.0;
/// What a byte from the L1 costs, beside one from the L2.
const FROM_L1: f64 = 0.25;
/// The blocks and the threads that a processor holds.
const MOST_BLOCKS: f64 = 32.0;
pub const MOST_THREADS: f64 = 2048.0;
/// With room to spare, the assembler takes this many times the registers that it must.
pub const LAVISHNESS: f64 = 1.25;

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
    let registers = (f64::from(plan.registers.needed) * LAVISHNESS).min(plan.registers.limit.into());
    let resident = (f64::from(gpu.processor_registers) / (registers * threads))
        .min(MOST_THREADS / threads)
        .clamp(1.0, MOST_BLOCKS);

    // Threads beyond the elements of a tile repeat the work of others.
    let repeats = (threads / widest.max(1.0)).max(1.0);
    let work = (profile.looped_work + profile.straight_work + PRODUCT_COST * profile.products()) * repeats;
    let reductions = profile.reductions * (SHUFFLES + if schedule.warps > 1 { BARRIER } else { 0.0 });
    let busy = reductions + work_time(work, schedule.warps);
    // Loads that run ahead wait for memory while the step before them computes.
    let hidden =
        if plan.loops.is_empty() { 0.0 } else { busy.min((profile.steps - 1.0).min(profile.round_trips) * LATENCY) };
    let alone = profile.round_trips * LATENCY + busy - hidden;
    let sectors = |access: &Access| access.moved() * (SECTOR / access.row_bytes).max(1.0);
    // What all tiles read alike stays in each processor's own cache.
    let moved: f64 = profile.accesses.iter().map(|it| sectors(it) * if it.axes == 0 { FROM_L1 } else { 1.0 }).sum();

    let (processors, tiles, rates) = (f64::from(chip.processors), profile.tiles(), Rates::of(chip.target));
    let width = processors * resident.floor();
    let from_memory = memory_bytes(profile, width, schedule.band, chip.l2_bytes) / tiles;
    // A second pass over a tile's own data finds it in the cache only if all the tiles in flight fit there.
    let is_own = |access: &&Access| (0..profile.axes.len().min(32) as u32).all(|axis| access.depends_on(axis));
    let own = profile.accesses.iter().filter(is_own).filter(|it| it.in_loop && it.looked_up == 0 && !it.is_gather);
    let own: f64 = own.map(Access::moved).sum();
    let from_memory = if own * width.min(tiles) > chip.l2_bytes as f64 { from_memory.max(own) } else { from_memory };
    let with_starts: f64 =
        profile.accesses.iter().map(|it| it.moved() * (1.0 + ROW_START / it.row_bytes.max(64.0))).sum();
    let from_memory = from_memory * with_starts / profile.accesses.iter().map(Access::moved).sum::<f64>().max(1.0);
    let waves = in_waves(tiles, width, |wave| {
        let together = (wave / processors).ceil();
        let own = [together * work / LANES / CLOCK, together * moved / rates.processor];
        // The tiles of a wave start together, so they tend to wait for memory at the same times, and to compute at the same times.
        overlapped(&[own[0], own[1], wave * moved / rates.l2, wave * from_memory / rates.memory]).hypot(alone)
    });
    LAUNCH + waves
}
