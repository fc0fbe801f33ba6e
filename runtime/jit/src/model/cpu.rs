//! The knobs and the time of a kernel on a CPU.
//!
//! Cores take tiles one at a time. A core copies and converts what a tile loads, then computes on it, so its times
//! add up; only main memory, which all cores share, overlaps with them. All times are in nanoseconds.

use super::profile::{Access, Dot, Profile};
use super::traffic::{in_waves, memory_bytes, overlapped};
use crate::Hardware;
use tilewright_passes::{Cpu, Schedule};

const CLOCK: f64 = 2.5;
/// Vector operations that a core starts in a clock.
const PORTS: f64 = 2.0;
/// Bytes a nanosecond: what memory gives each core, and what a core takes from the shared cache.
const MEMORY_RATE: f64 = 10.0;
const CACHE_RATE: f64 = 30.0;
/// Starting on a row of a view costs as much as this many of its bytes, until the prefetcher has caught up.
const ROW_START_BYTES: f64 = 128.0;
/// Loading, adding up and storing an accumulator costs as much as this many steps along K.
const ACCUMULATOR_STEPS: f64 = 16.0;
/// A core's own cache. Tiles that outgrow it are slower in proportion.
const CORE_CACHE_BYTES: f64 = 524_288.0;
/// A dot with at most this many rows streams its operands from their tensors, and keeps no copy.
const STREAMED_ROWS: u32 = 4;
/// Handing out a tile, a loop step, and waking the other cores.
const TILE: f64 = 50.0;
const STEP: f64 = 10.0;
const LAUNCH: f64 = 1000.0;

/// The values worth trying for each knob, the plainest first.
pub fn knobs(profile: &Profile) -> Vec<(&'static str, Vec<u32>)> {
    vec![("band", if profile.axes.len() == 2 && !profile.dots.is_empty() { vec![8] } else { vec![1] })]
}

pub fn time(hardware: &Hardware, cpu: &Cpu, profile: &Profile, schedule: &Schedule) -> f64 {
    let elements_per_ns = f64::from(cpu.vector_bits / 32) * PORTS * CLOCK;
    let products = |dot: &Dot| f64::from(dot.m) * f64::from(dot.n) * (f64::from(dot.k) + ACCUMULATOR_STEPS) * dot.runs;
    // Elementwise work passes through memory: a load and a store for each operation.
    let work = profile.dots.iter().map(products).sum::<f64>() + 2.0 * (profile.looped_work + profile.straight_work);
    let copy = |access: &Access| access.bytes * access.runs * (1.0 + ROW_START_BYTES / access.row_bytes.max(64.0));
    let copying = profile.accesses.iter().map(copy).sum::<f64>() / CACHE_RATE;
    let streams = profile.dots.iter().all(|dot| dot.m <= STREAMED_ROWS);
    let kept = profile.loads().filter(|load| !(streams && load.feeds_dot));
    let live = 2.0 * kept.map(|load| load.bytes).sum::<f64>() + 4.0 * profile.accumulators;
    let tile = TILE + profile.steps * STEP + (work / elements_per_ns + copying) * (live / CORE_CACHE_BYTES).max(1.0);

    let (cores, tiles) = (f64::from(hardware.processors.max(1)), profile.tiles());
    let from_memory = memory_bytes(profile, cores, schedule.band, hardware.l2_bytes) / tiles;
    LAUNCH + in_waves(tiles, cores, |_| overlapped(&[tile, from_memory / MEMORY_RATE]))
}
