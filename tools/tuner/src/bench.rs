//! The benchmark: fixed cases, named and measured as in tools/peers.

use crate::timer::rounded;
use crate::workload::{Stock, Workload};
use serde::Serialize;
use std::time::Duration;
use tilewright_jit::{Choice, Error, Jit, Report};
use tilewright_ops::{Op, Settings};

/// M, N and K.
const GEMMS: [[u32; 3]; 6] =
    [[16, 6144, 4096], [128, 6144, 4096], [1024, 6144, 4096], [4096; 3], [4096, 28672, 4096], [8192; 3]];
/// Experts, intermediate size, hidden size and top-k.
const LAYERS: [(&str, [u32; 4]); 2] = [("qwen3-30b-a3b", [128, 768, 2048, 8]), ("mixtral-tp2", [8, 7168, 4096, 2])];
const TOKENS: [u32; 5] = [1, 16, 128, 1024, 8192];
const REPLAYS: usize = 15;
/// A card throttles under sustained work, so every case starts from the same pause, as the peers do.
const REST: Duration = Duration::from_millis(100);

pub struct Case {
    pub name: String,
    pub op: Op,
}

#[derive(Debug, Serialize)]
pub struct Measured {
    pub us: f64,
    pub flops: f64,
    pub bytes: f64,
    /// The worst error in the sampled rows against the float64 reference, as a share of its tolerance.
    pub error: f64,
    pub kernels: Vec<Report>,
}

pub fn cases() -> Result<Vec<Case>, Error> {
    let case = |name, op, settings: &[(&str, u32)]| {
        let settings = settings.iter().fold(Settings::default(), |settings, (key, value)| settings.with(key, value));
        Ok(Case { name, op: Op::new(op, &settings)? })
    };
    let gemms = GEMMS.map(|[m, n, k]| case(format!("gemm-bf16/{m}x{n}x{k}"), "gemm", &[("m", m), ("n", n), ("k", k)]));
    let layers = LAYERS.iter().flat_map(|&(layer, [experts, intermediate, hidden, top_k])| {
        let shape = [("experts", experts), ("intermediate", intermediate), ("hidden", hidden), ("top_k", top_k)];
        TOKENS.map(|tokens| case(format!("moe/{layer}/{tokens}"), "moe", &[&shape[..], &[("tokens", tokens)]].concat()))
    });
    gemms.into_iter().chain(layers).collect()
}

/// Checks and times each case, and hands it to `done`. A failure costs only its own case.
pub fn bench(jit: &Jit, cases: &[Case], choice: &Choice, mut done: impl FnMut(&Case, Result<Measured, Error>)) {
    // All are compiled first, side by side, so that no compiler runs while a case is timed.
    let compile = |case: &Case| case.op.compile(jit, choice);
    let compiled: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = cases.iter().map(|case| scope.spawn(move || compile(case))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|bug| std::panic::resume_unwind(bug))).collect()
    });
    let mut stock = Stock::default();
    for (case, ready) in cases.iter().zip(compiled) {
        let measured = ready.and_then(|ready| {
            let mut workload = Workload::new(jit, &case.op, None, &mut stock)?;
            let error = workload.check(&ready)?.map_err(Error::Failed)?;
            let timer = workload.timer(&ready)?;
            std::thread::sleep(REST);
            let us = rounded(timer.median(REPLAYS)?);
            Ok(Measured { us, flops: case.op.flops(), bytes: case.op.bytes(), error, kernels: ready.reports() })
        });
        done(case, measured);
    }
}
