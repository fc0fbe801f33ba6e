//! Token counts in buckets, so that a new count seldom means a new schedule.

use std::ops::RangeInclusive;
use tilewright_ir::MAX_DIM;

/// The smallest bucket that holds a count: 1, 2, 4, 8, and from 16 on each power of two and one and a half times it.
pub fn bucket(tokens: u32) -> u32 {
    let power = tokens.clamp(1, MAX_DIM).next_power_of_two();
    let between = power / 4 * 3;
    if power >= 32 && tokens <= between { between } else { power }
}

/// The count that the cost model schedules a matrix kernel for. Past 128 tokens a bucket has four such parts, because the best tile depends on
/// how the rows fill the last wave.
pub fn bucket_part(tokens: u32) -> u32 {
    let top = bucket(tokens);
    if top <= 128 { top } else { tokens.min(top).next_multiple_of(top.next_power_of_two() / 16) }
}

/// The parts of the bucket that holds a count.
pub fn bucket_parts(tokens: u32) -> Vec<u32> {
    let next = |&part: &u32| (part < bucket(tokens)).then(|| bucket_part(part + 1));
    std::iter::successors(Some(bucket_part(*bucket_range(tokens).start())), next).collect()
}

/// How far apart the buckets of two counts are, as a ratio, if a schedule for one may serve the other.
pub fn bucket_distance(a: u32, b: u32) -> Option<f64> {
    let (a, b) = (bucket(a), bucket(b));
    Some(f64::from(a.max(b)) / f64::from(a.min(b))).filter(|&ratio| ratio <= 2.0)
}

/// The counts that share a bucket with this one.
pub fn bucket_range(tokens: u32) -> RangeInclusive<u32> {
    let top = bucket(tokens);
    let below = [top / 4 * 3, top / 3 * 2, top / 2].into_iter().find(|&it| it > 0 && bucket(it) == it);
    below.map_or(1, |below| below + 1)..=top
}

/// The token counts that a table row for `tokens` may serve.
pub fn served_range(tokens: u32) -> RangeInclusive<u32> {
    *bucket_range(bucket(tokens).div_ceil(2)).start()..=bucket(2 * bucket(tokens))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_parts_of_a_bucket_serve_all_its_counts() {
        assert_eq!([bucket_parts(100), bucket_parts(1028)], [vec![128], vec![1152, 1280, 1408, 1536]]);
        assert!(
            (1..5000)
                .all(|tokens| bucket_part(tokens) >= tokens && bucket_parts(tokens).contains(&bucket_part(tokens)))
        );
    }

    #[test]
    fn the_ranges_hold_exactly_the_counts_that_they_describe() {
        for (tokens, other) in (1..200).flat_map(|tokens| (1..600).map(move |other| (tokens, other))) {
            assert_eq!(bucket_range(tokens).contains(&other), bucket(tokens) == bucket(other), "{tokens} {other}");
            assert_eq!(
                served_range(tokens).contains(&other),
                bucket_distance(tokens, other).is_some(),
                "{tokens} {other}"
            );
        }
    }
}
