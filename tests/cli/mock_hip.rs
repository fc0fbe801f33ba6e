//! AMD GPUs through a mock of HIP, which reads code objects and runs no kernel.

use crate::ranks::configs;
use crate::sandbox::{Ran, Sandbox};
use safetensors::Dtype;
use serde_json::{Value, json};
use std::process::Command;
use tilewright_passes::Target;

const LIBRARY: &str = "rocm/lib/libamdhip64.so.7";
const RUN: &str = "run gemm --input in.st --output out.st";

pub struct Mock(pub Sandbox);

impl Mock {
    pub fn new() -> Mock {
        let sandbox = configs();
        sandbox.write("rocm/lib/mock_hip.c", include_str!("mock_hip.c"));
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-O1", "-o", LIBRARY, "rocm/lib/mock_hip.c"]).current_dir(sandbox.path(""));
        assert!(cc.status().unwrap().success());
        sandbox.product(Dtype::BF16, [16, 64, 64]);
        Mock(sandbox)
    }

    /// `settings` are the mock's variables, without `MOCK_`.
    pub fn run(&self, line: &str, settings: &[(&str, &str)]) -> Ran {
        let mut command = self.0.command(&format!("{line} --device hip"));
        command.envs(settings.iter().map(|(name, value)| (format!("MOCK_{name}"), value)));
        let ran = Ran::of(command.env("TILEWRIGHT_HIP", self.0.path(LIBRARY)));
        assert!(!ran.stderr.lines().any(|line| line.contains("mock: ") && line.contains(" needs ")), "{}", ran.stderr);
        ran
    }

    #[track_caller]
    fn json(&self, line: &str, settings: &[(&str, &str)]) -> Value {
        let ran = self.run(&format!("{line} --json"), settings);
        assert_eq!(ran.status, Some(0), "{line} {settings:?}\n{}", ran.stderr);
        ran.json()
    }
}

#[test]
fn every_arch_loads_and_launches_its_own_code() {
    let mock = Mock::new();
    for arch in Target::NAMES.iter().filter(|name| name.starts_with("gfx")) {
        let ran = mock.run(RUN, &[("ARCH", arch)]);
        assert!(ran.status == Some(0) && ran.stderr.contains("mock: 1 launches"), "{arch}: {}", ran.stderr);
    }
    let ran = mock.run(RUN, &[("ARCH", "gfx908")]);
    assert!(ran.status == Some(2) && ran.stderr.contains("is a gfx908, and the targets are"), "{}", ran.stderr);
}

#[test]
fn a_model_decodes_in_graphs_and_a_failed_call_is_named() {
    let mock = Mock::new();
    let generate =
        |fault| mock.run("generate --model m --dummy-weights --prompt-ids 1,2 --max-tokens 8", &[("FAULT", fault)]);
    let Ran { status, stderr, .. } = generate("");
    assert!(status == Some(0) && stderr.contains(" in graphs") && !stderr.contains(" 0 in graphs"), "{stderr}");
    for fault in ["hipModuleLoadData", "hipModuleLaunchKernel", "hipGraphLaunch"] {
        let Ran { status, stderr, .. } = generate(fault);
        assert!(status == Some(1) && stderr.contains("failed: hipErrorLaunchFailure"), "{fault}: {stderr}");
    }
}

#[test]
fn a_partition_has_its_own_name_and_its_share_of_the_l2() {
    let mock = Mock::new();
    for (arch, name, units, suffix, mebibytes) in [
        ("gfx942", "MI300X", "304", "", 32),
        ("gfx942", "MI300X", "152", " (152 CUs)", 16),
        ("gfx942", "MI300X", "38", " (38 CUs)", 4),
        ("gfx942", "MI300A", "228", "", 24),
        ("gfx942", "MI300A", "76", " (76 CUs)", 8),
        ("gfx942", "MI308X", "80", "", 16),
        ("gfx950", "MI355X", "256", "", 32),
        ("gfx950", "MI355X", "64", " (64 CUs)", 8),
        ("gfx1201", "RX 9070", "28", "", 4),
    ] {
        let info = mock.json("doctor", &[("ARCH", arch), ("NAME", name), ("CUS", units)])["devices"][2]["info"].take();
        assert_eq!([&info["name"], &info["l2_bytes"]], [&json!(format!("{name}{suffix}")), &json!(mebibytes << 20)]);
    }
    let dealt = |units| mock.run(&format!("{RUN} --schedule chiplet_run=2"), &[("CUS", units)]).status;
    assert_eq!([dealt("76"), dealt("38")], [Some(0), Some(2)]);
}

#[test]
fn a_bundle_for_the_whole_card_runs_on_a_partition() {
    let (mock, model) = (Mock::new(), "--model m --dummy-weights --chunk 2");
    mock.0.ok(&format!("bundle {model} --max-batch 1 --target gfx942 -o m.bundle"));
    let generate = format!("generate {model} --prompt-ids 1,2 --max-tokens 2 --bundle m.bundle");
    mock.json(&generate, &[("CUS", "38")]);
    assert_eq!(mock.run(&generate, &[("ARCH", "gfx950")]).status, Some(2));
}

#[test]
fn a_table_serves_only_its_own_rocm_and_its_own_partition() {
    let mock = Mock::new();
    let table = "version = 1\narch = 'gfx942'\ntoolchain = 'rocm-7.2'\ndevice = 'AMD Instinct MI300X'\n\n[[row]]\n\
                 op = 'gemm'\nshape = { n = 64, k = 64 }\ntokens = 16\nschedule.gemm = { BM = 16, BN = 64, BK = 32, warps = 1 }\n";
    mock.0.write("tables/gfx942/rocm-7.2/amd-instinct-mi300x.toml", table);
    let line = format!("{RUN} --tables tables");
    let origin = |settings: &[_]| mock.json(&line, settings)["kernels"][0]["schedule_from"].take();
    assert_eq!(origin(&[]), "table");
    for other in [("VERSION", "60342134"), ("VERSION", "71526333"), ("CUS", "38")] {
        assert_eq!(origin(&[other]), "model", "{other:?}");
    }
    let ran = mock.run(&format!("{line} --strict-tables"), &[("VERSION", "60342134")]);
    assert!(ran.status == Some(2) && ran.stderr.contains("rocm-7.2, and this is rocm-6.3"), "{}", ran.stderr);
    // The installation's own version counts for more than HIP's.
    for (installed, hip, from) in [("7.2.4-93", "71526333", "table"), ("10.0.0", "70253211", "model")] {
        mock.0.write("rocm/.info/version", installed);
        assert_eq!(origin(&[("VERSION", hip)]), from);
    }
}

#[test]
fn no_quirk_reaches_the_workers_the_record_and_the_matrix() {
    let (mock, card) = (Mock::new(), [("ARCH", "gfx1250"), ("CUS", "256"), ("LOG", "log")]);
    let ran = mock.run("tune gemm --set m=16 n=64 k=64 --no-quirk Single_Stage --budget 5", &card);
    assert_eq!(ran.status, Some(1), "a kernel that does nothing gets no row");
    let log = mock.0.read("log");
    let workers: Vec<_> = log.lines().filter(|line| line.contains(" worker ")).collect();
    assert!(!workers.is_empty() && workers.iter().all(|line| line.contains("--no-quirk single-stage")), "{log}");

    let record = mock.run("check --only last-term -o records --no-quirk single-stage --json", &card).json();
    assert_eq!(record["no_quirk"], json!(["single-stage"]));
    let file = &mock.0.list("records")[0];
    assert!(mock.0.ok(&format!("check matrix records/{file}")).stdout.contains("| gfx1250 without single-stage |"));
    for (flags, cause) in [("--no-quirk single-stage --record", "--baseline"), ("--no-quirk none", "`none`")] {
        let ran = mock.run(&format!("check {flags}"), &card);
        assert!(ran.status == Some(2) && ran.stderr.contains(cause), "{}", ran.stderr);
    }
}
