//! Times calls by the method of tools/peers: one graph holds all the calls, and the result is the median over its
//! replays.

use std::time::{Duration, Instant};
use tilewright_device::{Device, Graph, Launch};
use tilewright_jit::Error;

/// Replays that are not counted.
const WARM_UPS: usize = 2;
/// A slow case is replayed fewer times, so as to end after about this long.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Timer {
    device: Device,
    graph: Graph,
    calls: usize,
}

impl Timer {
    pub fn new(device: &Device, calls: Vec<Vec<Launch>>) -> Result<Timer, Error> {
        Ok(Timer { device: device.clone(), calls: calls.len(), graph: device.graph(calls.concat())? })
    }

    /// Microseconds per call, in one replay.
    pub fn replay(&self) -> Result<f64, Error> {
        Ok(self.device.time(|| self.graph.run())?.as_secs_f64() * 1e6 / self.calls as f64)
    }

    /// Microseconds per call, as the median of `replays`.
    pub fn median(&self, replays: usize) -> Result<f64, Error> {
        let (start, mut times) = (Instant::now(), vec![self.replay()?]);
        while times.len() < WARM_UPS + replays && start.elapsed() < PATIENCE {
            times.push(self.replay()?);
        }
        Ok(median(&times[WARM_UPS.min(times.len() / 2)..]))
    }
}

/// The median. The input must not be empty.
pub fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2])
}

/// Rounds to 0.01 µs, which is finer than any timer here.
pub fn rounded(us: f64) -> f64 {
    (us * 100.0).round() / 100.0
}
