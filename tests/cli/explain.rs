//! What the compiler says of a user's kernel: its plan, its remarks, its passes and its time.

use crate::sandbox::{Ran, Sandbox};

const SOURCE: &str = "dyn M
kernel k(a: [M, 64] bf16, w: [64, 64] bf16, odd: [M, 67] f32, out: mut [M, 64] f32) {
    for m in tiles(M by 64) {
        let product = a[m, :] @ w[:, :].T
        out[m, :] = product + odd[m, span(0, 64)]
    }
}";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("k.tile", SOURCE);
    sandbox
}

#[test]
fn explain_gives_the_plan_and_each_downgrade_with_its_line() {
    let sandbox = sandbox();
    // The second run finds the kernel in the cache.
    for _ in 0..2 {
        let ran = sandbox.ok("compile k.tile --set m=640 --target sm_90a --explain --json");
        for text in ["line 4: [64, 64] bf16 @ [64, 64] bf16: m64n", "`a`: copied by TMA", "k.tile:5:", "67"] {
            assert!(ran.stderr.contains(text), "{text}: {}", ran.stderr);
        }
        let remark = &ran.json()["kernels"][0]["remarks"][0];
        assert!(
            remark["line"] == 5 && remark["reason"].as_str().unwrap().contains("`odd` is accessed 4 bytes"),
            "{remark}"
        );
    }
    assert!(!sandbox.ok("compile k.tile --set m=640 --target sm_90a").stderr.contains("`odd`"));
}

#[test]
fn a_kernel_that_must_spill_compiles_with_a_warning_and_without_an_assembler() {
    let sandbox = Sandbox::new();
    let source = "kernel k(x: [8, 65536] f32, out: mut [8, 65536] f32) {\nfor m in tiles(8) { out[m, :] = softmax(x[m, :], 0) } }";
    sandbox.write("k.tile", source);
    let line = "compile k.tile --target sm_90a --schedule warps=32";
    let warning = sandbox.ok(line).stderr;
    assert!(["spills", "k.tile:2:", "smaller tiles"].iter().all(|text| warning.contains(text)), "{warning}");
    assert_eq!(Ran::of(sandbox.command(line).env("TILEWRIGHT_PTXAS", "none")).status, Some(0));
}

#[test]
fn the_ir_can_be_read_after_each_pass() {
    let text = sandbox().ok("compile k.tile --set m=640 --target sm_90a --emit passes").stdout;
    let after = |pass: &str| text.split("// after ").find(|part| part.starts_with(pass)).unwrap();
    assert!(after("fuse").contains("= dot ") && !after("stage_loads").contains("= dot "), "{text}");
    assert!(after("stage_loads").contains("tiles ") && !after("lower_tiles").contains("tiles "), "{text}");
}

#[test]
fn bench_checks_and_times_a_file() {
    let sandbox = sandbox();
    let case = &sandbox.json("bench k.tile --set m=64")["cases"]["k.tile"];
    assert!(case["us"].as_f64() > Some(0.0) && case["error"].as_f64() <= Some(1.0), "{case}");
    sandbox.refuses("bench lookup.tile --set picks=1 rows=1 h=16", &["--input"]);
    sandbox.refuses("bench --set m=64", &["--set needs an op"]);
}

#[test]
fn the_binary_knows_the_lines_of_its_source_whatever_the_file_is_called() {
    let sandbox = Sandbox::new();
    sandbox.write("k\"é\\.tile", SOURCE);
    let mut command = sandbox.command("compile --set m=640 --target sm_90a --emit asm");
    let ran = Ran::of(command.arg("k\"é\\.tile"));
    let lines: Vec<Vec<_>> = ran.stdout.lines().map(|line| line.split_whitespace().collect()).collect();
    assert!(ran.stdout.lines().any(|line| line.contains(".file") && line.ends_with(".tile\"")), "{}", ran.stderr);
    let line_of = |name: &str| {
        let place = lines.iter().position(|words| words.iter().any(|word| word.starts_with(name))).unwrap();
        lines[..place].iter().rfind(|words| words.first() == Some(&".loc")).unwrap()[2]
    };
    assert_eq!([line_of("wgmma.mma_async"), line_of("st.global")], ["4", "5"]);
}

#[test]
fn a_large_strided_access_is_warned_of() {
    let sandbox = Sandbox::new();
    let source =
        "kernel k(x: [64, 64, 8] f32, out: mut [8, 64, 64] f32) {\nfor c in tiles(8) { out[c, :, :] = x[:, :, c] } }";
    sandbox.write("k.tile", source);
    let warning = sandbox.ok("compile k.tile --target sm_90a").stderr;
    assert!(warning.contains("`x` is accessed one element at a time") && warning.contains("k.tile:2:"), "{warning}");
    assert!(!warning.contains("`out` is"), "{warning}");
}
