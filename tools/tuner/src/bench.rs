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

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;
    use tilewright_device::Device;
    use tilewright_jit::Options;
    use tilewright_ops::{Op, Settings};

    const OPS: [&str; 36] = [
        "gemm n=64 k=64",
        "moe experts=4 hidden=64 intermediate=32 top_k=2 activation=relu2 format=nvfp4",
        "route experts=8 top_k=2 expert_scale=true",
        "embedding vocab=50 hidden=32",
        "rms_norm h=64 branch=true residual_scale=true norm=f32",
        "rope heads=4 kv_heads=2 head_dim=32 gain=true norm=f32 starts=true spare=128 norm_values=true kv_format=fp8 k_scale=true v_scale=true",
        "gather_rows hidden=32",
        "argmax vocab=50",
        "sample vocab=50",
        "attention_prefill kv_heads=2 group=2 head_dim=32 kv_format=fp8 k_scale=true v_scale=true",
        "attention_decode kv_heads=2 group=2 head_dim=32 kv_format=fp8 k_scale=true v_scale=true",
        "mean_squares n=48 queries=32 keys=8",
        "gather_pages",
        "tap h=32 taps=3",
        "markov block=3 vocab=50 rank=16",
        "confidence block=3 vocab=50 rank=16 h=32",
        "verify vocab=50",
        "router experts=8 hidden=32 norm=f32",
        "mla_decode heads=2 context=100",
        "mla_rope heads=2 gain=true kv_format=fp8 k_scale=true",
        "index_rope heads=2 head_dim=32 rotary_dim=16 norm=f32 kv_format=fp8 k_scale=true",
        "index_prefill heads=2 head_dim=32 top_k=3 context=1024",
        "index_decode heads=2 head_dim=32 top_k=3 max_pages=64",
        "sparse_prefill kv_heads=2 group=2 head_dim=32 top_k=2 context=1024",
        "sparse_decode kv_heads=2 group=2 head_dim=32 top_k=2 max_pages=64",
        "gated_delta_prefill heads=4 key_heads=2 head_dim=16",
        "gated_delta_decode heads=4 key_heads=2 head_dim=16 runs=true",
        "mamba2_prefill heads=4 groups=2 head_dim=8 state_dim=16",
        "mamba2_decode heads=4 groups=2 head_dim=8 state_dim=16 runs=true",
        "causal_conv_prefill channels=64 width=4",
        "causal_conv_decode channels=64 width=4 runs=true",
        "mla_prefill heads=2",
        "head_gemm heads=2 n=64 k=32 kept=8",
        "gated_norm groups=2 group_size=64 gate=true weight=true",
        "soft_cap vocab=500",
        "mask_logits vocab=500",
    ];

    /// A model's ops are tuned with no input file, so each needs random inputs that are valid, and a reference.
    #[test]
    fn every_library_op_is_checked_and_timed_from_its_settings_alone() {
        let case = |text: &str| {
            let words: Vec<_> = text.split(' ').collect();
            Case::of(Op::new(words[0], &Settings::parse(&words[1..]).unwrap().with("tokens", 9)).unwrap(), None)
        };
        let jit = Jit::new(&Device::cpu(), Options { isolated: true, ..Options::default() });
        let mut timed = BTreeSet::new();
        bench(&jit, &OPS.map(case), &Choice::Model, |case, measured| {
            measured.unwrap_or_else(|why| panic!("{:?}: {why}", case.op));
            timed.insert(case.name.clone());
        });
        assert_eq!(timed, Op::NAMES.iter().map(ToString::to_string).collect());
    }
}
