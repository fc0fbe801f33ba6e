//! Bad input of every kind gets exit status 2, and a message that names the cause.

use crate::sandbox::{Sandbox, Tensor};
use safetensors::Dtype::{BF16, F16, F32, F64};
use std::fs;

const GEMM: &str = "compile gemm --set m=256 n=256 k=256";
const RUN: &str = "run gemm --input in.st --output out.st";

#[test]
fn source() {
    let sandbox = Sandbox::new();
    let refuses = |source: &[u8], causes: &[&str]| {
        sandbox.write("bad.tile", source);
        sandbox.refuses("compile bad.tile --set m=4 n=64 k=64 scale=1", causes);
    };
    let with = |from: &str, to: &str| sandbox.read("scaled.tile").replace(from, to).into_bytes();
    refuses(&with("acc * scale", "acc * )"), &["bad.tile:12", "expected", "^"]);
    refuses(&with("acc * scale", "acc * scales"), &["bad.tile:12", "`scales`"]);
    refuses(&with("a[m, k]", "a[m]"), &["bad.tile:10", "`a`"]);
    refuses(&with("out: mut", "out:"), &["bad.tile:12", "mut"]);
    refuses(b"", &["bad.tile", "no kernel"]);
    refuses(b"kernel \xff\xff", &["bad.tile", "UTF-8"]);
    refuses(&with("dyn M", &format!("dyn M{}", "\n".repeat(1 << 20))), &["bad.tile", "1 MiB"]);
    refuses(&with("acc * scale", &format!("{}acc{}", "(".repeat(100_000), ")".repeat(100_000))), &["128"]);
}

#[test]
fn shapes_and_types() {
    let sandbox = Sandbox::new();
    let (a, w) = (Tensor::small(BF16, &[4, 16]), Tensor::small(BF16, &[8, 16]));
    let refuses = |tensors: &[(&str, &Tensor)], causes: &[&str]| {
        sandbox.save("in.st", tensors);
        sandbox.refuses(RUN, causes);
    };
    refuses(&[("a", &a)], &["`w`"]);
    refuses(&[("a", &a), ("w", &w), ("bais", &w)], &["`bais`"]);
    refuses(&[("a", &a), ("w", &Tensor::small(BF16, &[8, 17]))], &["`w`", "17", "16"]);
    refuses(&[("a", &Tensor::small(BF16, &[64])), ("w", &w)], &["`a`", "[64]"]);
    refuses(&[("a", &a), ("w", &w), ("bias", &Tensor::small(BF16, &[9]))], &["`bias`", "9", "8"]);
    refuses(&[("a", &a), ("w", &Tensor::small(F16, &[8, 16]))], &["`w`", "f16", "bf16"]);
    refuses(&[("a", &Tensor::small(F32, &[4, 16])), ("w", &Tensor::small(F32, &[8, 16]))], &["f32"]);
    refuses(&[("a", &Tensor::small(F64, &[4, 16])), ("w", &w)], &["`a`", "f64"]);
    assert!(!sandbox.path("out.st").exists());
}

#[test]
fn settings() {
    let sandbox = Sandbox::new();
    sandbox.refuses("compile gemm --set m=4 n=4", &["`k`"]);
    sandbox.refuses("compile gemm --set m=4 n=4 k=-1", &["-1"]);
    sandbox.refuses("compile gemm --set m=4 n=4 k=99999999999", &["99999999999"]);
    sandbox.refuses("compile gemm --set m=4 n=4 k=four", &["four"]);
    sandbox.refuses(&format!("{GEMM} depth=4"), &["depth"]);
    sandbox.refuses(&format!("{GEMM} --set bias"), &["bias"]);
    sandbox.refuses(&format!("{GEMM} format=fp7"), &["fp7", "bf16"]);
    sandbox.refuses("compile route --set tokens=1 experts=4 top_k=5", &["top_k"]);
    sandbox.refuses("compile gem", &["gem", "gemm"]);
}

#[test]
fn files() {
    let sandbox = Sandbox::new();
    sandbox.refuses(RUN, &["in.st"]);
    sandbox.refuses("compile missing.tile", &["missing.tile"]);
    sandbox.write("in.st", "a,w\n1,2\n3,4\n");
    sandbox.refuses(RUN, &["in.st", "safetensors"]);

    sandbox.product(BF16, [4, 8, 16]);
    let whole = fs::read(sandbox.path("in.st")).unwrap();
    sandbox.refuses("run gemm --input in.st --output ./in.st", &["overwrite"]);
    sandbox.refuses("run gemm --input in.st --output nowhere/out.st", &["nowhere/out.st"]);
    sandbox.refuses(&format!("{RUN} --tables in.st"), &["--tables", "in.st"]);
    sandbox.refuses(&format!("{GEMM} -o in.st"), &["in.st"]);
    assert_eq!(fs::read(sandbox.path("in.st")).unwrap(), whole);
    sandbox.write("in.st", &whole[..whole.len() - 1]);
    sandbox.refuses(RUN, &["in.st"]);
}

#[test]
fn schedules() {
    let sandbox = Sandbox::new();
    let refuses = |target: &str, schedule: &str, causes: &[&str]| {
        sandbox.refuses(&format!("{GEMM} --target {target} --schedule {schedule}"), causes);
    };
    refuses("sm_90a", "stagez=3", &["stagez", "stages"]);
    refuses("sm_90a", "stages", &["stages"]);
    refuses("sm_90a", "stages=many", &["many"]);
    for knob in ["warps", "stages", "cluster", "band", "resident", "BM"] {
        refuses("sm_90a", &format!("{knob}=0"), &[knob]);
        refuses("sm_90a", &format!("{knob}=4294967295"), &[knob]);
    }
    refuses("sm_90a", "lag=1,stages=1", &["lag"]);
    refuses("sm_90a", "BM=128,BN=256,BK=64,stages=8", &["shared memory"]);
    refuses("sm_90a", "BM=512,BN=512", &["registers"]);
    refuses("cpu", "cluster=2", &["cluster"]);
    refuses("cpu", "BM=4096,BN=4096", &["1048576"]);
}

#[test]
fn devices_targets_and_quirks() {
    let sandbox = Sandbox::new();
    sandbox.product(BF16, [4, 8, 16]);
    sandbox.refuses(&format!("{GEMM} --target gfx906"), &["gfx906", "sm_90a"]);
    sandbox.refuses(&format!("{GEMM} --emit sass"), &["sass", "asm"]);
    sandbox.refuses(&format!("{GEMM} --no-quirk nonesuch"), &["nonesuch"]);
    sandbox.refuses(&format!("{RUN} --no-quirk single-stage --no-quirk nonesuch"), &["nonesuch"]);
    sandbox.refuses(&format!("{RUN} --device tpu"), &["tpu", "cuda"]);
    sandbox.refuses(&format!("{RUN} --device cpu --target sm_90a"), &["sm_90a", "cpu"]);
}

#[test]
fn tuning() {
    let sandbox = Sandbox::new();
    let tune = "tune gemm --set n=8 k=8";
    sandbox.refuses("tune", &["<OP>"]);
    sandbox.refuses(&format!("{tune} --tokens 1,0"), &["--tokens", "1 or more"]);
    sandbox.refuses(&format!("{tune} m=0"), &["0 tokens"]);
    sandbox.refuses(&format!("{tune} m=1 --budget -1"), &["--budget", "above 0"]);
    sandbox.refuses(&format!("{tune} m=1 --budget NaN"), &["--budget"]);
    sandbox.refuses(&format!("{tune} m=1 --tp 2"), &["--tp"]);
    sandbox.refuses("tune gemm --set m=1 n=1000000000 k=65536", &["MiB"]);
    sandbox.refuses("tune lookup.tile --set picks=4 rows=4 h=4", &["`ids`", "--input"]);
    sandbox.write("model/config.json", "{ \"model_type\": ");
    sandbox.refuses("tune --model ./model", &["config.json"]);
    sandbox.refuses("tables show --tables nowhere", &["nowhere"]);
}
