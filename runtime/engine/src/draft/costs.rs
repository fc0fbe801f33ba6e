//! Tracks the recent time of each graph size, and interpolates the times of the other sizes.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// A size's time is the lower median of this many, so that one slow step, such as its first, does not count.
const SAMPLES: usize = 5;
const FEWEST_SAMPLES: usize = 2;

/// A size that has not run for this many steps is forgotten, and so may be tried again.
const MEMORY: u64 = 256;

/// Beyond the sizes that are known, time is taken to grow with this power of the rows. More rows read more experts,
/// but share all other weights.
const GROWTH: f64 = 0.5;

#[derive(Default)]
pub struct Costs {
    /// The latest seconds of each size, and when it last ran.
    sizes: BTreeMap<usize, (VecDeque<f64>, u64)>,
    clock: u64,
}

impl Costs {
    pub fn record(&mut self, size: usize, time: Duration) {
        self.clock += 1;
        let (samples, used) = self.sizes.entry(size).or_default();
        samples.truncate(SAMPLES - 1);
        samples.push_front(time.as_secs_f64().max(1e-9));
        *used = self.clock;
        self.sizes.retain(|_, (_, used)| self.clock - *used < MEMORY);
    }

    /// Returns a function that estimates the seconds for any size.
    pub fn curve(&self) -> impl Fn(usize) -> f64 + use<> {
        let known = self.sizes.iter().filter(|(_, (samples, _))| samples.len() >= FEWEST_SAMPLES);
        let median = |(&size, (samples, _)): (&usize, &(VecDeque<f64>, u64))| {
            let mut sorted = Vec::from(samples.clone());
            sorted.sort_by(f64::total_cmp);
            (size as f64, sorted[(sorted.len() - 1) / 2])
        };
        let known: Vec<_> = known.map(median).collect();
        move |size| {
            let size = size as f64;
            let (below, above) = known.split_at(known.partition_point(|other| other.0 <= size));
            let ((from, seconds), power) = match (below.last(), above.first()) {
                (Some(&low), Some(high)) => (low, (high.1 / low.1).ln() / (high.0 / low.0).ln()),
                (low, high) => (*low.or(high).unwrap_or(&(1.0, 1e-3)), GROWTH),
            };
            seconds * (size / from).powf(power)
        }
    }
}
