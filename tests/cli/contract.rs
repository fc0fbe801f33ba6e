//! What scripts rely on in every command: the streams, the JSON and the exit statuses.

use crate::sandbox::Sandbox;
use std::fs::File;
use std::io;

#[test]
fn help_lists_every_command() {
    let help = Sandbox::new().ok("--help").stdout;
    for command in ["compile", "run", "tune", "tables", "generate", "check", "bench", "doctor"] {
        assert!(help.contains(&format!("\n  {command} ")), "{help}");
    }
}

#[test]
fn an_error_is_one_json_object_too() {
    let sandbox = Sandbox::new();
    for (line, cause) in [("compile gem --json", "gem"), ("--json compile gemm --frobnicate", "--frobnicate")] {
        let ran = sandbox.run(line);
        assert_eq!(ran.status, Some(2));
        assert!(ran.json()["error"].as_str().unwrap().contains(cause) && ran.stderr.contains(cause), "{}", ran.stderr);
    }
}

#[test]
fn closed_streams_are_no_failure_but_a_full_disk_is() {
    let sandbox = Sandbox::new();
    let closed = || io::pipe().unwrap().1;
    let line = "compile gemm --set m=1 n=8 k=8 --emit tile";
    assert_eq!(sandbox.command(line).stdout(closed()).stderr(closed()).status().unwrap().code(), Some(0));
    assert_eq!(sandbox.command("compile gem").stderr(closed()).status().unwrap().code(), Some(2));
    let full = sandbox.command(line).stdout(File::create("/dev/full").unwrap()).output().unwrap();
    assert_eq!(full.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&full.stderr).contains("cannot write to standard output"));
}

#[test]
fn doctor_names_the_device_and_what_is_missing() {
    let sandbox = Sandbox::new();
    let doctor = sandbox.json("--cache here doctor");
    assert_eq!((doctor["device"].as_str(), doctor["toolchain"].as_str()), (Some("cpu"), Some("llvm-22")));
    assert_eq!(doctor["devices"][1]["present"], false);
    assert!(doctor["cache"].as_str().unwrap().starts_with("here"));
    assert!(sandbox.ok("doctor").stdout.contains("NVIDIA's driver"));
    let quirks = sandbox.json("doctor --device interpreter --target gfx1250")["quirks"].take();
    assert!(quirks[0]["name"] == "single-stage" && quirks[0]["reason"].is_string(), "{quirks}");
}

#[test]
fn check_gives_a_verdict() {
    let sandbox = Sandbox::new();
    let report = sandbox.json("check --only embedding");
    assert_eq!(report["verdict"], "PASS");
    let checks = report["checks"].as_array().unwrap();
    assert!(checks.iter().all(|check| check["name"].as_str().unwrap().contains("embedding")));
    assert!(checks.iter().any(|check| check["status"] == "PASS") && report["counts"].is_object());
    sandbox.refuses("check --only no-such-check", &["no-such-check"]);
    sandbox.refuses("check --set colour=red", &["colour"]);
}

#[test]
fn bench_checks_and_times_a_case() {
    let sandbox = Sandbox::new();
    let cases = &sandbox.json("bench --only /16x6144")["cases"];
    assert_eq!(cases.as_object().unwrap().len(), 1);
    let case = &cases["gemm-bf16/16x6144x4096"];
    assert!(case["us"].as_f64().unwrap() > 0.0 && case["error"].as_f64().unwrap() <= 1.0, "{case}");
    sandbox.refuses("bench --only nothing", &["matches no case", "moe/mixtral-tp2/8192"]);
    sandbox.refuses("bench --only (", &["--only", "unclosed group"]);
    sandbox.refuses("bench --device interpreter", &["interpreter"]);
}
