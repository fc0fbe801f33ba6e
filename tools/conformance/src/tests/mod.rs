//! The suite on each device that needs no GPU, proof that it can fail, and the audit of each GPU's code.

mod assembly;
mod sensitivity;
mod targets;

use crate::{Options, Status, run};
use regex::Regex;
use tilewright_device::Device;
use tilewright_jit::Jit;
use tilewright_ops::{Op, Settings};
use tilewright_passes::Target;

pub(crate) fn isolated() -> tilewright_jit::Options {
    tilewright_jit::Options { isolated: true, ..Default::default() }
}

fn op(name: &str, settings: &str) -> Op {
    Op::new(name, &Settings::parse(&settings.split_whitespace().collect::<Vec<_>>()).unwrap()).unwrap()
}

fn only(pattern: &str) -> Options {
    Options { only: Some(Regex::new(pattern).unwrap()), ..Options::default() }
}

/// Only a check whose subject is size may skip.
fn conforms(device: &Device) {
    conforms_with(device, &Options::default());
}

fn conforms_with(device: &Device, options: &Options) {
    let report = run(&Jit::new(device, isolated()), options, &|progress| eprintln!("{progress}"));
    let mut skipped = report.checks.iter().filter(|check| check.status == Status::Skip);
    assert!(report.passed() && skipped.all(|check| check.name.ends_with("/large-offsets")), "{report}");
}

#[test]
fn the_tile_interpreter_conforms() {
    conforms(&Device::interpreter());
}

/// With so few processors, each block takes many tiles.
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
    let report = run(&Jit::new(&Device::interpreter(), isolated()), &only("^nothing$"), &|_| {});
    assert_eq!(report.to_string(), "FAIL: 0 passed, 0 failed, 0 skipped; no check ran");
}

#[test]
fn a_skipped_check_is_no_pass() {
    let report = run(&Jit::new(&Device::cpu(), isolated()), &only("^moe/large-offsets$"), &|_| {});
    let expected = serde_json::json!({
        "verdict": "FAIL",
        "counts": { "pass": 0, "fail": 0, "skip": 1 },
        "checks": [{ "name": "moe/large-offsets", "status": "SKIP", "detail": "it needs a GPU with 16 GiB" }],
    });
    assert_eq!(serde_json::to_value(report).unwrap(), expected);
}

#[test]
fn options_are_set_from_text() {
    let mut options = Options::default();
    assert_eq!((options.set("Seed", " 7"), options.set("guards", "False")), (Ok(()), Ok(())));
    assert_eq!((options.seed, options.guards), (7, false));
    assert_eq!(options.set("seed", "x").unwrap_err(), "`seed` should be a whole number, but is `x`");
    assert!(options.set("speed", "1").unwrap_err().contains("no setting `speed`"));
}
