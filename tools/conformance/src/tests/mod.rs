//! Runs the suite on each device that needs no GPU, shows that it can fail, and inspects each GPU's generated code.

mod amd_loops;
mod assembly;
mod listing;
mod native;
mod recurrent;
mod sensitivity;
mod targets;
mod user_kernels;

use crate::{Options, Status, run};
use tilewright_device::Device;
use tilewright_jit::Jit;
use tilewright_ops::{Op, Settings};
use tilewright_passes::Target;

/// These tests compile thousands of kernels, and with glibc's allocator a fifth of that time goes on allocating.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

pub(crate) fn isolated() -> tilewright_jit::Options {
    tilewright_jit::Options { isolated: true, ..Default::default() }
}

fn op(name: &str, settings: &str) -> Op {
    Op::new(name, &Settings::parse(&settings.split_whitespace().collect::<Vec<_>>()).unwrap()).unwrap()
}

/// Runs the suite. Only the large-offset checks may skip.
fn conforms(device: &Device) {
    conforms_with(device, &Options::default());
}

fn conforms_with(device: &Device, options: &Options) {
    let report = run(&Jit::new(device, isolated()), options, &|_| true, &|progress| eprintln!("{progress}"));
    let mut skipped = report.checks.iter().filter(|check| check.status == Status::Skip);
    assert!(report.passed() && skipped.all(|check| check.name.ends_with("/large-offsets")), "{report}");
}

#[test]
fn the_tile_interpreter_conforms() {
    conforms(&Device::interpreter());
}

/// With so few SMs, each CTA processes many tiles.
#[test]
fn the_scheduled_interpreter_conforms_for_sm_90a() {
    conforms(&Device::simulator(Target::sm_90a(), 4, 0));
}

#[test]
fn the_cpu_conforms() {
    conforms(&Device::cpu());
}

#[test]
fn a_run_of_no_checks_fails() {
    let report = run(&Jit::new(&Device::interpreter(), isolated()), &Options::default(), &|_| false, &|_| {});
    assert_eq!(report.to_string(), "FAIL: 0 passed, 0 failed, 0 skipped; no check ran");
}

#[test]
fn a_skipped_check_is_no_pass() {
    let report =
        run(&Jit::new(&Device::cpu(), isolated()), &Options::default(), &|name| name == "moe/large-offsets", &|_| {});
    let expected = serde_json::json!({
        "verdict": "FAIL",
        "counts": { "pass": 0, "fail": 0, "skip": 1 },
        "checks": [{ "name": "moe/large-offsets", "status": "SKIP", "required": false, "detail": "it needs a GPU with 16 GiB" }],
    });
    assert_eq!(serde_json::to_value(report).unwrap(), expected);
}

#[test]
fn short_sums_fail_the_canaries_of_sums_and_no_other() {
    let options = Options { accumulate: tilewright_ir::Elem::F16, ..Options::default() };
    let report = run(&Jit::new(&Device::cpu(), isolated()), &options, &|name| name.starts_with("canary/"), &|_| {});
    let failed = report.checks.iter().filter(|check| check.status != Status::Pass);
    let failed: Vec<_> = failed.map(|check| (&*check.name, check.detail.contains(" is inf, not 512.0"))).collect();
    assert_eq!(failed, [("canary/f16-overflow", true), ("canary/small-terms", false)], "{report}");
}
