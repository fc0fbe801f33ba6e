//! Finding and loading HIP, where it sees no GPU.

use crate::sandbox::Sandbox;
use std::io::{Write, stderr};
use std::path::Path;

/// The error that `--device hip` gives under these environment variables.
fn refusal(variables: &[(&str, &Path)]) -> String {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command("check --device hip");
    command.env_remove("TILEWRIGHT_HIP").env_remove("ROCM_PATH").envs(variables.iter().copied());
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(2), "{message}");
    message
}

/// Every symbol is looked up before the runtime is started, so this message shows that all were found.
#[test]
fn a_real_runtime_has_every_symbol_and_sees_no_gpu() {
    let rocm = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.venv/rocm");
    let (library, cpp) = (rocm.join("lib/libamdhip64.so.6"), rocm.join("lib/libstdc++.so.6"));
    if !library.exists() {
        // Not `eprintln!`, which the test harness hides.
        return writeln!(stderr(), "SKIPPED: no HIP runtime; `tools/setup.sh test` installs one with micromamba")
            .unwrap();
    }
    // conda-forge's build needs a newer C++ library than the system's may be.
    for named in [("ROCM_PATH", &*rocm), ("TILEWRIGHT_HIP", &library)] {
        let message = refusal(&[named, ("LD_PRELOAD", &cpp)]);
        assert!(message.contains("ROCm is installed, but sees no GPU"), "{message}");
    }
}

#[test]
fn a_library_that_is_missing_or_is_not_hip_is_named() {
    let message = refusal(&[]);
    assert!(message.contains("there is no ROCm") || message.contains("sees no GPU"), "{message}");
    let message = refusal(&[("TILEWRIGHT_HIP", Path::new("/nowhere/hip.so"))]);
    assert!(message.contains("TILEWRIGHT_HIP") && message.contains("No such file"), "{message}");
    let message = refusal(&[("TILEWRIGHT_HIP", Path::new("libm.so.6"))]);
    assert!(message.contains("libm.so.6") && message.contains("has no `hipInit`"), "{message}");
}

#[test]
fn the_gate_does_not_pass_on_the_cpu_in_place_of_a_gpu_that_is_lost() {
    let sandbox = Sandbox::new();
    std::fs::create_dir_all(sandbox.path("rocm/lib")).unwrap();
    sandbox.write("rocm/lib/libamdhip64.so.7", "cut short");
    let check = |flags: &str| {
        let mut command = sandbox.command("");
        let words = format!("check --only last-term {flags}");
        command.args(words.split_whitespace()).env("ROCM_PATH", sandbox.path("rocm")).env_remove("TILEWRIGHT_HIP");
        let output = command.output().unwrap();
        (output.status.code(), String::from_utf8(output.stdout).unwrap())
    };
    let (status, said) = check("");
    assert!(status == Some(1) && said.contains("ROCm's library cannot be used"), "{said}");
    assert_eq!(check("--device cpu").0, Some(0));
}
