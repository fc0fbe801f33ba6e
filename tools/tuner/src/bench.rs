//! The benchmark: checks and times [cases](crate::cases) by the same method that tools/peers uses for other libraries.

use crate::cases::Case;
use crate::timer::rounded;
use crate::workload::{Material, Stock, Workload};
use serde::Serialize;
use std::time::Duration;
use tilewright_jit::{Choice, Error, Jit, Report};

const REPLAYS: usize = 15;
/// A GPU throttles under sustained load, so every case starts after the same pause, as in tools/peers.
const REST: Duration = Duration::from_millis(100);

#[derive(Debug, Default, Serialize)]
pub struct Measured {
    pub us: f64,
    pub flops: f64,
    pub bytes: f64,
    /// The worst error in the sampled rows against the float64 reference, as a share of its tolerance.
    pub error: f64,
    pub kernels: Vec<Report>,
}

/// Checks and times each case, and passes it to `done`. A failure does not stop the other cases.
pub fn bench(jit: &Jit, cases: &[Case], choice: &Choice, mut done: impl FnMut(&Case, Result<Measured, Error>)) {
    // Compile all cases first, in parallel, so that no compiler runs while a case is timed.
    let compile = |case: &Case| case.op.compile(jit, choice);
    let compiled: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = cases.iter().map(|case| scope.spawn(move || compile(case))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|bug| std::panic::resume_unwind(bug))).collect()
    });
    let mut stock = Stock::default();
    for (case, ready) in cases.iter().zip(compiled) {
        let measured = ready.and_then(|ready| {
            if let Some(latency) = case.latency {
                return Ok(Measured { us: rounded(latency.us(jit, &ready)?), ..Measured::default() });
            }
            let material = Material { given: case.given.clone(), ..Material::RANDOM };
            let mut workload = Workload::new(jit, &case.op, material, &mut stock)?;
            let error =
                workload.check(&ready, &mut stock)?.map_err(|why| Error::Failed(format!("wrong result: {why}")))?;
            let timer = workload.timer(&ready)?;
            std::thread::sleep(REST);
            let us = rounded(timer.median(REPLAYS)?);
            Ok(Measured { us, flops: case.op.flops(), bytes: case.op.bytes(), error, kernels: ready.reports() })
        });
        done(case, measured);
    }
}
