//! How many bytes come from main memory, given a cache that all processors share.

use crate::profile::{Access, Profile};

/// The share of the cache that keeps data between one use and the next; the rest is lost to streaming.
const USABLE_CACHE: f64 = 0.5;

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
