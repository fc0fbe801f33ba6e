//! `compile`: every stage for every target with no GPU, and the cache.

use crate::sandbox::Sandbox;
use serde_json::Value;

const GEMM: &str = "compile gemm --set m=256 --set n=256 --set k=256 --set format=bf16";

#[test]
fn every_stage_is_written_for_both_targets() {
    let sandbox = Sandbox::new();
    let stages = [
        ("tile", ["gemm.tile.ir"; 2], ["dot"; 2]),
        ("scheduled", ["gemm.scheduled.ir"; 2], ["dot", "mma"]),
        ("mlir", ["gemm.mlir"; 2], ["llvm.func", "nvvm."]),
        ("llvm", ["gemm.ll"; 2], ["x86_64", "nvptx64"]),
        ("asm", ["gemm.s", "gemm.ptx"], ["ret", "wgmma.mma_async"]),
    ];
    for (stage, files, marks) in stages {
        for (i, target) in ["cpu", "sm_90a"].into_iter().enumerate() {
            sandbox.ok(&format!("{GEMM} --target {target} --emit {stage} -o {target}/{stage}"));
            assert_eq!(sandbox.list(&format!("{target}/{stage}")), [files[i]]);
            assert!(sandbox.read(&format!("{target}/{stage}/{}", files[i])).contains(marks[i]), "{target} {stage}");
        }
    }
    assert_eq!(sandbox.ok(&format!("{GEMM} --target sm_90a --emit asm")).stdout, sandbox.read("sm_90a/asm/gemm.ptx"));
}

#[test]
fn a_binary_comes_with_its_plan_for_each_kernel() {
    let sandbox = Sandbox::new();
    let moe = "compile moe --set tokens=8 experts=4 hidden=128 intermediate=64 top_k=2";
    let kernels = sandbox.json(&format!("{moe} --target sm_90a --emit binary -o out"))["kernels"].take();
    let kernels = kernels.as_array().unwrap();
    assert!(kernels.len() >= 4);
    assert_eq!(sandbox.list("out").len(), 2 * kernels.len());
    for kernel in kernels {
        let name = kernel["name"].as_str().unwrap();
        let plan: Value = serde_json::from_str(&sandbox.read(&format!("out/{name}.plan.json"))).unwrap();
        assert_eq!(plan["kernel"], name);
        assert!(kernel["schedule"]["stages"].is_u64() && kernel["quirks"] == Value::Array(vec![]), "{kernel}");
        assert_eq!(kernel["schedule_from"], "model");
    }
}

#[test]
fn the_schedule_flag_sets_the_matrix_kernels_alone() {
    let moe = "compile moe --set tokens=512 experts=4 hidden=256 intermediate=128 top_k=2 --target sm_90a";
    let report = Sandbox::new().json(&format!("{moe} --schedule stages=3,bm=64"));
    for kernel in report["kernels"].as_array().unwrap() {
        let (from, schedule) = (&kernel["schedule_from"], &kernel["schedule"]);
        if ["moe_up", "moe_down"].contains(&kernel["name"].as_str().unwrap()) {
            assert!(from == "flag" && schedule["stages"] == 3 && schedule["BM"] == 64, "{kernel}");
        } else {
            assert!(from == "model" && schedule["stages"] != 3, "{kernel}");
        }
    }
}

#[test]
fn the_cache_misses_on_anything_that_decides_the_binary() {
    let sandbox = Sandbox::new();
    let cache = |flags: &str| {
        let line = format!("compile scaled.tile --set m=4 n=64 scale=1 --schedule BM=4,BN=64 {flags}");
        sandbox.json(&line)["kernels"][0]["cache"].as_str().unwrap().to_owned()
    };
    assert_eq!([cache("--set k=64 --cache a"), cache("--set k=64 --cache a")], ["miss", "hit"]);
    assert_eq!(cache("--set k=64 --cache b"), "miss");
    assert_eq!(cache("--set k=128 --cache a"), "miss");
    assert_eq!(cache("--set k=64 --cache a --schedule band=2"), "miss");
    sandbox.write("scaled.tile", sandbox.read("scaled.tile").replace("acc * scale", "acc / scale"));
    assert_eq!(cache("--set k=64 --cache a"), "miss");
}

#[test]
fn quirks_are_shown_override_the_schedule_and_can_be_switched_off() {
    let sandbox = Sandbox::new();
    let compile = |flags: &str| {
        let gemm = "compile gemm --set m=64 n=128 k=512 format=fp8_block a_scale=true --target gfx1250";
        let ran =
            sandbox.ok(&format!("{gemm} --schedule BM=64,BN=64,BK=128,stages=3 --emit asm -o out --json {flags}"));
        (ran.json()["kernels"][0].take(), ran.stderr, sandbox.read("out/gemm.s").contains("fp8_fp8"))
    };
    let (kernel, said, is_native) = compile("");
    assert_eq!(kernel["quirks"], serde_json::json!(["single-stage", "bf16-contraction", "no-modulo-offsets"]));
    assert!(kernel["schedule"]["stages"] == 1 && !is_native, "{kernel}");
    assert!(said.contains("stages=1, not 3") && said.contains("no-modulo-offsets"), "{said}");

    let (kernel, _, is_native) = compile("--no-quirk single-stage --no-quirk BF16-contraction");
    assert_eq!(kernel["quirks"], serde_json::json!(["no-modulo-offsets"]));
    assert!(kernel["schedule"]["stages"] == 3 && kernel["cache"] == "miss" && is_native, "{kernel}");
    assert_eq!(compile("--no-quirk no-modulo-offsets").0["cache"], "miss");
    assert_eq!(compile("").0["cache"], "hit");
    sandbox.refuses(&format!("{GEMM} --target gfx1250 --no-quirk stages"), &["`stages`", "single-stage"]);
}
