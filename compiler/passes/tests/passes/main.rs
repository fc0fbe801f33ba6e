//! The passes, driven from source text.

mod analyses;
mod refusals;
mod stages;

use tilewright_dsl::{Bindings, Module};
use tilewright_ir::{Kernel, verify};
use tilewright_passes::{Prepared, Refusal, Schedule, Scheduled, Target};

const GEMM: &str = "
dyn M
kernel gemm(a: [M, 256] bf16, w: [512, 256] bf16, out: mut [M, 512] bf16) {
    for (m, n) in tiles(M by BM, 512 by BN) {
        var acc: [BM, BN] f32 = 0
        for k in range(256 by BK) { acc += a[m, k] @ w[n, k].T }
        out[m, n] = bf16(acc)
    }
}";

/// Reads `BM=128,stages=3`.
fn parse_schedule(text: &str) -> Schedule {
    let mut schedule = Schedule::default();
    for (name, value) in text.split(',').filter_map(|field| field.split_once('=')) {
        let value = value.parse().unwrap();
        if schedule.set(name, value).is_err() {
            schedule.params.insert(name.to_owned(), value);
        }
    }
    schedule
}

fn specialized(source: &str, schedule: &Schedule) -> Kernel {
    let module = Module::parse("test.tile", source).unwrap_or_else(|error| panic!("{error}"));
    let kernel = module.specialize(&module.kernels()[0].name, &Bindings::default(), &schedule.params);
    kernel.unwrap_or_else(|error| panic!("{error}"))
}

fn prepared(source: &str, schedule: &Schedule) -> Result<Prepared, Refusal> {
    prepared_for(&Target::sm_90a(), source, schedule)
}

fn prepared_for(target: &Target, source: &str, schedule: &Schedule) -> Result<Prepared, Refusal> {
    let prepared = tilewright_passes::prepare(specialized(source, schedule), target, schedule)?;
    verify(&prepared.kernel).unwrap_or_else(|fault| panic!("{fault}\n{}", prepared.kernel));
    Ok(prepared)
}

fn scheduled(source: &str, schedule: &str) -> Result<Scheduled, Refusal> {
    scheduled_for(&Target::sm_90a(), source, schedule)
}

fn scheduled_for(target: &Target, source: &str, schedule: &str) -> Result<Scheduled, Refusal> {
    let prepared = prepared_for(target, source, &parse_schedule(schedule))?;
    let scheduled = tilewright_passes::schedule(&prepared, target.gpu().unwrap())?;
    verify(&scheduled.kernel).unwrap_or_else(|fault| panic!("{fault}\n{}", scheduled.kernel));
    Ok(scheduled)
}
