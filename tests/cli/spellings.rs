//! A user's kernel gets the target's fast paths however it is spelt, with no table.

use crate::sandbox::{Sandbox, Tensor};
use safetensors::Dtype::F32;
use serde_json::Value;

const GEMM: &str = "dyn M
kernel k(a: [M, K] bf16, w: [N, K] bf16, s: [N] f32, out: mut [M, N] bf16) {
    for (m, n) in tiles(M by BM, N by BN) {
        var acc: [BM, BN] f32 = 0
        for k in range(K by BK) { acc += a[m, k] @ w[n, k].T }
        out[m, n] = bf16(acc)
    }
}";
const CUBE: &str = "--set m=4096 n=4096 k=4096";

/// The first kernel's report, and the assembly.
fn compiled(source: &str, flags: &str) -> (Value, String) {
    let sandbox = Sandbox::new();
    sandbox.write("k.tile", source);
    let mut json = sandbox.json(&format!("compile k.tile --emit asm {flags}"));
    (json["kernels"][0].take(), json["text"].as_str().unwrap().to_owned())
}

fn edited(edits: &[(&str, &str)]) -> String {
    edits.iter().fold(GEMM.to_owned(), |source, (old, new)| {
        assert!(source.contains(old), "{old}");
        source.replace(old, new)
    })
}

/// What decides the speed of a GEMM's main loop.
fn main_loop(source: &str) -> (Vec<Value>, [usize; 2]) {
    let (kernel, ptx) = compiled(source, &format!("{CUBE} --target sm_90a"));
    let fields = ["BM", "BN", "BK", "warps", "stages", "lag", "cluster", "band"];
    let counts = ["wgmma.mma_async", "cp.async.bulk.tensor"].map(|name| ptx.matches(name).count());
    assert!(counts[1] > 0 && kernel["remarks"] == Value::Array(vec![]), "{kernel}");
    (fields.map(|field| kernel["schedule"][field].clone()).into(), [counts[0], ptx.matches("wgmma.wait").count()])
}

#[test]
fn equal_maths_gives_an_equal_main_loop() {
    let plain = main_loop(GEMM);
    let batched = [("[M, ", "[2, M, "), ("[N, ", "[2, N, "), ("(m, n) in tiles(", "(b, m, n) in tiles(2, ")];
    let batched = [&batched[..], &[("[m, ", "[b, m, "), ("[n, ", "[b, n, ")]].concat();
    for edits in [
        &[("acc +=", "acc -=")][..],
        &[("a[m, k] @ w[n, k].T", "-(a[m, k] @ w[n, k].T)")],
        &[("bf16(acc)", "bf16(acc + out[m, n])")],
        &[("f32 = 0", "f32 = s[n]")],
        &[("f32 = 0", "f32 = out[m, n]")],
        &[("a[m, k] @ w[n, k].T", "(w[n, k] @ a[m, k].T).T")],
        &[("range(", "unroll(")],
        &[("{ acc +=", "{ if K > 0 { acc +="), (".T }", ".T } }")],
        &[("dyn M", "dyn M, N, K")],
        &batched,
    ] {
        assert_eq!(main_loop(&edited(edits)), plain, "{edits:?}");
    }
    let twice = |sum: &str| main_loop(&edited(&[(".T }", sum), ("s: [N] f32", "b: [M, K] bf16")]));
    assert_eq!(twice(".T + b[m, k] @ w[n, k].T }"), twice(".T; acc += b[m, k] @ w[n, k].T }"));
    let scaled = |product: &str| main_loop(&edited(&[("+= a[m, k] @ w[n, k].T", product)]));
    let once = scaled("+= a[m, k] @ w[n, k].T * (s[k.start] * s[n])");
    assert_eq!(scaled("+= a[m, k] @ w[n, k].T * s[k.start] * s[n]"), once);
    assert_eq!(scaled("-= s[k.start] * (a[m, k] @ w[n, k].T) * s[n]"), once);
}

#[test]
fn a_dot_under_a_loaded_condition_still_has_its_copies_pipelined() {
    let source = edited(&[("{ acc +=", "{ if s[k.start] > 0 { acc +="), (".T }", ".T } }")]);
    for (target, copy) in [("sm_90a", "cp.async.bulk.tensor"), ("sm_80", "cp.async.cg"), ("gfx950", "offen lds")] {
        let (kernel, text) = compiled(&source, &format!("{CUBE} --target {target}"));
        assert!(text.contains(copy) && kernel["schedule"]["stages"].as_u64() > Some(1), "{target}: {kernel}");
    }
}

#[test]
fn dots_of_any_shape_and_type_get_matrix_instructions() {
    let narrow = edited(&[("BM", "16"), ("BN", "24")]);
    for (target, instruction) in
        [("sm_90a", "mma."), ("sm_80", "mma.sync"), ("gfx942", "v_mfma"), ("gfx1201", "v_wmma")]
    {
        for source in [&narrow, &edited(&[("BK", "72")]), &edited(&[("] bf16,", "] f32,")])] {
            let (kernel, text) = compiled(source, &format!("--set m=256 n=256 k=288 --target {target}"));
            let is_serious = |remark: &Value| remark["is_serious"] == true;
            assert!(text.contains(instruction), "{target}: {source}");
            assert!(!kernel["remarks"].as_array().unwrap().iter().any(is_serious), "{target}: {kernel}");
        }
    }
}

#[test]
fn f32_dots_on_matrix_instructions_keep_their_bits_and_their_infinities() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "k.tile",
        "kernel k(a: [16, 16] f32, w: [16, 16] f32, out: mut [16, 16] f32) { out[:, :] = a[:, :] @ w[:, :] }",
    );
    let mut a: Vec<_> = (0..256).map(|i| (i as f32 * 0.7).sin()).collect();
    let w: Vec<_> = (0..256).map(|i| 0.5 + (i as f32 * 1.3).cos() / 3.0).collect();
    (a[0], a[16], a[32]) = (f32::NEG_INFINITY, f32::from_bits(0x7f80_0001), f32::MAX);
    sandbox.save("in.st", &[("a", &Tensor::new(F32, &[16, 16], &a)), ("w", &Tensor::new(F32, &[16, 16], &w))]);
    for target in ["sm_90a", "gfx950"] {
        let ran = sandbox
            .ok(&format!("run k.tile --input in.st --output out.st --device interpreter --target {target} --explain"));
        assert!(ran.stderr.contains("matrix instructions for bf16"), "{}", ran.stderr);
        for (place, got) in sandbox.load("out.st", "out").values.into_iter().enumerate() {
            let terms = (0..16).map(|k| f64::from(a[place / 16 * 16 + k]) * f64::from(w[k * 16 + place % 16]));
            let (want, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
            let is_close = (f64::from(got) - want).abs() <= 3e-7 * size && want.is_finite();
            assert!(
                is_close || f64::from(got) == want || (got.is_nan() && want.is_nan()),
                "{place}: {got}, not {want}"
            );
        }
    }
}

#[test]
fn a_dyn_row_is_accessed_widely_and_is_realigned_only_if_it_is_odd() {
    let source = "dyn N\nkernel k(x: [N] f32, out: mut [N] f32) { for n in tiles(N by 1024) { out[n] = x[n] * 2 } }";
    for (size, is_realigned) in [(100_000, false), (100_004, false), (100_001, true)] {
        let (kernel, ptx) = compiled(source, &format!("--set n={size} --target sm_90a"));
        assert!(ptx.contains("ld.global.v4") || ptx.contains("ld.global.nc.v4"), "{size}: {ptx}");
        assert!(ptx.contains("st.global.v4"), "{size}: {ptx}");
        assert_eq!(kernel["remarks"].to_string().contains("shifted into place"), is_realigned, "{size}: {kernel}");
    }
}

#[test]
fn a_transpose_moves_whole_vectors_through_shared_memory() {
    let source = "kernel k(x: [M, N] f16, out: mut [N, M] f16) { for (m, n) in tiles(M by 64, N by 64) { out[n, m] = x[m, n].T } }";
    let ptx = compiled(source, "--set m=4096 n=4096 --target sm_90a").1;
    let accesses = || ptx.lines().filter(|line| line.contains("ld.global") || line.contains("st.global"));
    assert!(accesses().count() > 0 && accesses().all(|line| line.contains(".v4.")), "{ptx}");
    assert!(ptx.contains("st.shared.v") && ptx.contains("ld.shared.v4"), "{ptx}");
}

#[test]
fn a_loaded_loop_bound_does_not_shrink_the_tiles() {
    let rows = "for (g, n) in tiles(8, N by BN) { for m in range(offsets[g]..offsets[g + 1] by BM) {";
    let edits = [
        ("for (m, n) in tiles(M by BM, N by BN) {", rows),
        ("bf16(acc)", "bf16(acc) }"),
        ("s: [N] f32", "offsets: [9] i32"),
    ];
    let kernel = compiled(&edited(&edits), "--set m=8192 n=4096 k=4096 --target sm_90a").0;
    assert!(["BM", "BN"].iter().all(|size| kernel["schedule"][size].as_u64() >= Some(128)), "{kernel}");
}
