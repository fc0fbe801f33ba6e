//! Token counts in buckets, so that a new count seldom means a new schedule.

use tilewright_ir::MAX_DIM;

/// The smallest bucket that holds a count: 1, 2, 4, 8, and from 16 on each power of two and one and a half times it.
pub fn bucket(tokens: u32) -> u32 {
    let power = tokens.clamp(1, MAX_DIM).next_power_of_two();
    let between = power / 4 * 3;
    if power >= 32 && tokens <= between { between } else { power }
}

/// How far apart the buckets of two counts are, as a ratio, if a schedule for one may serve the other.
pub fn bucket_distance(a: u32, b: u32) -> Option<f64> {
    let (a, b) = (bucket(a), bucket(b));
    Some(f64::from(a.max(b)) / f64::from(a.min(b))).filter(|&ratio| ratio <= 2.0)
}
