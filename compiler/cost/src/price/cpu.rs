//! The time of a kernel on a CPU.
//!
//! Cores take tiles one at a time. A core's copying and arithmetic add up, and only main memory overlaps with them.
//! The figures are those of a Zen 5 core. Times are in nanoseconds, and rates in bytes a nanosecond.

use super::traffic::{in_waves, memory_bytes, overlapped};
use crate::Chip;
use crate::profile::{Access, Dot, Profile};
use tilewright_passes::{Cpu, Schedule};

pub const CLOCK: f64 = 2.3;
/// Vector operations that a core starts in a clock.
pub const PORTS: f64 = 2.0;
/// What memory gives each core, and what a core copies from cache.
pub const MEMORY_RATE: f64 = 30.0;
const CACHE_RATE: f64 = 40.0;
/// Starting on a row of a view costs as much as this many of its bytes, until the prefetcher has caught up.
const ROW_START_BYTES: f64 = 256.0;
/// Starting on a whole view costs as much as this many bytes, or half of the view if that is less.
const VIEW_START_BYTES: f64 = 24_576.0;
/// A dot of few rows streams its right operand from the tensor. That has this share of the peak rate; widening the
/// operand costs as much as so many rows, and summing each result's lanes as much as so many steps along K.
const STREAMED_SHARE: f64 = 0.85;
const WIDENING_ROWS: f64 = 1.5;
const LANE_SUM_STEPS: f64 = 32.0;
/// Any other dot packs panels of that operand, which costs as much as so many rows. Loading and storing its
/// accumulators costs as much as so many steps along K.
const PANEL_COLUMNS: u32 = 64;
const PACKING_ROWS: f64 = 10.0;
const ACCUMULATOR_STEPS: f64 = 8.0;
/// A core's own cache. Tiles that outgrow it are slower in proportion.
const CORE_CACHE_BYTES: f64 = 786_432.0;
/// Handing out a tile, a loop step, and waking the other cores.
const TILE: f64 = 50.0;
const STEP: f64 = 10.0;
const LAUNCH: f64 = 1000.0;

/// The multiply-adds that would take as long at the peak rate, and the bytes that it keeps as `f32`.
fn dot_cost(dot: &Dot) -> (f64, f64) {
    let (m, n, k) = (f64::from(dot.m), f64::from(dot.n), f64::from(dot.k));
    let products = if dot.m <= 4 || (dot.m <= 32 && dot.k >= 16 * dot.m) {
        (m + WIDENING_ROWS) * n * (k + LANE_SUM_STEPS) / STREAMED_SHARE
    } else {
        let columns = f64::midpoint(n, dot.n.next_multiple_of(PANEL_COLUMNS).into());
        (m + PACKING_ROWS) * columns * (k + ACCUMULATOR_STEPS)
    };
    // The left operand is widened first.
    ((products + 2.0 * m * k) * dot.runs, 4.0 * m * (k + n))
}

pub fn time(chip: Chip, cpu: &Cpu, profile: &Profile, schedule: &Schedule) -> f64 {
    let (products, kept) =
        profile.dots.iter().map(dot_cost).fold((0.0, 0.0), |sum, dot| (sum.0 + dot.0, sum.1 + dot.1));
    // Elementwise work passes through memory: a load and a store for each operation.
    let work = products + 2.0 * (profile.looped_work + profile.straight_work);
    let copied = profile.accesses.iter().filter(|access| !access.feeds_dot).map(|access| access.bytes * access.runs);
    let busy = work / (f64::from(cpu.vector_bits / 32) * PORTS * CLOCK) + copied.sum::<f64>() / CACHE_RATE;
    let tile = TILE + profile.steps * STEP + busy * (kept / CORE_CACHE_BYTES).max(1.0);

    let with_starts = |access: &Access| {
        let view_start = (VIEW_START_BYTES / (access.bytes * access.filled)).min(0.5);
        access.moved() * (1.0 + ROW_START_BYTES / (access.row_bytes * access.filled).max(64.0) + view_start)
    };
    let moved: f64 = profile.accesses.iter().map(Access::moved).sum();
    let slowdown = profile.accesses.iter().map(with_starts).sum::<f64>() / moved.max(1.0);
    let (cores, tiles) = (f64::from(chip.processors.max(1)), profile.tiles());
    let from_memory = memory_bytes(profile, cores, schedule.band, chip.l2_bytes) / tiles;
    let tile = overlapped(&[tile, moved / CACHE_RATE, from_memory * slowdown / MEMORY_RATE]);
    // Cores never end together, and the longer the tiles, the longer the others wait for the last.
    LAUNCH + in_waves(tiles, cores, |_| tile) + tile / 2.0
}
