//! How many bytes come from main memory and from the cache that all processors share.

use crate::profile::{Access, Profile};
use tilewright_passes::Schedule;

/// The share of the cache that keeps data between one use and the next; the rest is lost to streaming.
const USABLE_CACHE: f64 = 0.5;
/// Blocks whose numbers lie within a run of this many are near each other on the chip.
const NEIGHBOURS: f64 = 44.0;
/// The chance that two such blocks' requests for one box are merged.
const MERGING: f64 = 0.24;

/// The bytes that the whole kernel moves to and from memory, when `in_flight` tiles run at once in bands of `band`.
pub fn memory_bytes(profile: &Profile, in_flight: f64, band: u32, cache_bytes: u64) -> f64 {
    let cache = cache_bytes as f64 * USABLE_CACHE;
    let passes = |access: &Access| {
        let Some([down, across]) = profile.grid() else { return 1.0 };
        let [rows, columns] = [down, across].map(|axis| profile.axes[axis as usize]);
        // Of one matrix of a batch.
        let batches = (0..down).filter(|&axis| access.depends_on(axis)).map(|axis| profile.axes[axis as usize]);
        let distinct = (profile.distinct(access) / batches.product::<f64>()).max(1.0);
        let uses = access.moved() * rows * columns / distinct;
        // The tiles in flight cover this many rows and columns of the grid.
        let high = f64::from(band).max(in_flight / columns).min(rows);
        let wide = (in_flight / high).clamp(1.0, columns);
        if distinct < cache {
            1.0
        } else if !access.depends_on(across) {
            // Shared along a row: read once if a band's worth stays in cache, else once for each set of columns.
            if distinct * high / rows < cache { 1.0 } else { columns / wide }
        } else if !access.depends_on(down) {
            (rows / high).ceil()
        } else if access.looked_up >> down & 1 == 1 {
            // Runs of `uses` rows share it, and each edge of a band that cuts a run costs another read.
            1.0 + (uses - 1.0).max(0.0) / high * (1.0 - high / rows) * f64::from(wide < columns)
        } else {
            1.0
        }
    };
    profile.accesses.iter().map(|access| profile.distinct(access) * passes(access)).sum()
}

/// The share of a load's requests that never reach the L2, because Hopper merges those that nearby processors make at about the
/// same time. It merges no multicast, so a multicast of what many neighbours load anyway adds to the L2's traffic.
pub fn merged_share(profile: &Profile, schedule: &Schedule, load: &Access) -> f64 {
    let clusters = |axis: usize| {
        let size = if axis == schedule.cluster_axis as usize { schedule.cluster } else { 1 };
        (profile.axes[axis] / f64::from(size)).ceil()
    };
    // The parts of a split tile are neighbours, and share nothing.
    let mut run = (NEIGHBOURS / f64::from(schedule.cluster * schedule.split)).max(1.0);
    let (mut users, mut least_rows) = (1.0, 1.0);
    if let Some([down, _]) = profile.grid() {
        let rows = clusters(down as usize);
        least_rows = (rows / (rows / f64::from(schedule.band)).ceil()).min(run);
    }
    for axis in (0..profile.axes.len()).rev() {
        // The run reaches this far along the axis. The last axis runs fastest, but for the rows of a band.
        let reach = (run / std::mem::replace(&mut least_rows, 1.0)).min(clusters(axis));
        run /= reach;
        users *= if axis < 32 && load.depends_on(axis as u32) { 1.0 } else { reach };
    }
    // A loop whose length differs from tile to tile makes its loads seem to depend on that axis too.
    let users = if profile.most_steps.is_some() { profile.uses(load).min(schedule.band.into()) } else { users };
    let meetings = MERGING * (users - 1.0);
    if meetings > 0.0 { 1.0 + (-meetings).exp_m1() / meetings } else { 0.0 }
}

/// The time of things that overlap: that of the slowest, more when others come close to it, and a little of
/// all the rest, since they never overlap perfectly. That also breaks ties in favour of less work.
pub fn overlapped(times: &[f64]) -> f64 {
    const SHARPNESS: i32 = 8;
    const INTERFERENCE: f64 = 0.03;
    let slowest = times.iter().map(|time| time.powi(SHARPNESS)).sum::<f64>().powf(1.0 / f64::from(SHARPNESS));
    slowest + INTERFERENCE * (times.iter().sum::<f64>() - slowest)
}

/// The time of `tiles` tiles in waves of `width`, given the time of a wave of so many.
pub fn in_waves(tiles: f64, width: f64, wave: impl Fn(f64) -> f64) -> f64 {
    let (full, rest) = ((tiles / width).floor(), tiles % width);
    full * wave(width) + if rest > 0.0 { wave(rest) } else { 0.0 }
}
