//! Counts and indices that only the data shows to be out of range.

use crate::sandbox::{Ran, Sandbox, Tensor};
use safetensors::Dtype::{BF16, F32, I32};
use std::os::unix::fs::PermissionsExt;

const FILES: &str = "--input in.st --output out.st";

#[test]
fn a_loaded_count_past_its_limit_fails_the_launch() {
    let sandbox = Sandbox::new();
    let kernel = |body: &str| format!("kernel k(n: [2] i32, out: mut [4] i32) {{\n{body}\n}}");
    sandbox.write("grid.tile", kernel("for (i, j) in tiles(n[0], n[0]) { if j == 0 { out[i] = 7 } }"));
    sandbox.write("steps.tile", kernel("for i in tiles(4) { for k in range(n[1]..-n[1]) { out[i] = k } }"));
    for device in ["cpu", "interpreter", "interpreter --target sm_90a", "interpreter --target gfx942"] {
        for file in ["grid.tile", "steps.tile"] {
            let run = |counts: [f32; 2]| {
                sandbox.save("in.st", &[("n", &Tensor::new(I32, &[2], &counts))]);
                sandbox.run(&format!("run {file} {FILES} --device {device}"))
            };
            assert_eq!(run([4.0, -4.0]).status, Some(0), "{file} on {device}");
            // The square of the first is 0 in 32 bits.
            let Ran { status, stderr, .. } = run([65536.0, -2e9]);
            assert!(
                status != Some(0) && ["limit", "more than"].iter().any(|it| stderr.contains(it)),
                "{file} on {device}: {stderr}"
            );
        }
    }
    let ptx = sandbox.ok("compile grid.tile --target sm_90a --emit asm").stdout;
    assert!(ptx.contains("trap;"), "{ptx}");
}

#[test]
fn run_names_an_index_that_is_out_of_range() {
    let sandbox = Sandbox::new();
    let ints = |shape: &[usize], values: &[f32]| Tensor::new(I32, shape, values);
    let (q, cache) = (Tensor::small(BF16, &[20, 1, 1, 16]), Tensor::small(BF16, &[32, 1, 16]));
    let prefill = |page: f32, start: f32, flags: &str| {
        let (pages, starts, count) = (ints(&[1, 2], &[0.0, page]), ints(&[1], &[start]), ints(&[1], &[20.0]));
        let indices = [("pages", &pages), ("lengths", &count), ("query_starts", &starts), ("query_counts", &count)];
        sandbox.save("in.st", &[&[("q", &q), ("keys", &cache), ("values", &cache)], &indices[..]].concat());
        format!("run attention_prefill {FILES} {flags}")
    };
    sandbox.refuses(&prefill(-1.0, 0.0, ""), &["`pages[0, 1]` is -1"]);
    sandbox.refuses(&prefill(2.0, 0.0, ""), &["`pages[0, 1]` is 2", "32 slots"]);
    sandbox.refuses(&prefill(1.0, 1.0, ""), &["`query_starts[0]` is 1"]);
    let [whole, understated] = ["", "--set most_queries=2"].map(|flags| {
        sandbox.ok(&prefill(1.0, 0.0, &format!("--schedule BM=4,BN=16 {flags}")));
        sandbox.load("out.st", "out")
    });
    assert_eq!(whole, understated);

    let (ids, table) = (ints(&[2], &[-1.0, 9.0]), Tensor::small(BF16, &[9, 4]));
    sandbox.save("in.st", &[("ids", &ids), ("table", &table)]);
    sandbox.refuses(&format!("run embedding {FILES}"), &["`ids[1]` is 9", "below 9"]);
    let (qkv, rotation) = (Tensor::small(BF16, &[2, 12]), Tensor::small(F32, &[9, 2, 2]));
    let (positions, slots) = (ints(&[2], &[0.0, 9.0]), ints(&[2], &[0.0, -1.0]));
    sandbox.save("in.st", &[("qkv", &qkv), ("rotation", &rotation), ("positions", &positions), ("slots", &slots)]);
    sandbox.refuses(&format!("run rope {FILES} --set heads=1 kv_heads=1 head_dim=4"), &["`positions[1]` is 9"]);
    sandbox.refuses("compile tap --set tokens=1 h=8 taps=3 index=3", &["`index` is 3", "below 3"]);
}

#[test]
fn a_ptxas_that_is_too_old_for_the_target_is_passed_over() {
    let sandbox = Sandbox::new();
    sandbox.write("old/ptxas", "#!/bin/sh\necho 'Cuda compilation tools, release 12.2, V12.2.140'\n");
    std::fs::set_permissions(sandbox.path("old/ptxas"), PermissionsExt::from_mode(0o755)).unwrap();
    let run = |variable: &str, value: &str, line: &str| {
        let mut command = sandbox.command(line);
        Ran::of(command.env_remove("TILEWRIGHT_PTXAS").env(variable, sandbox.path(value)))
    };
    let compile = "compile lookup.tile --set picks=1 rows=1 h=16 --target sm_90a -o out";
    let found = run("PATH", "old", compile);
    assert_eq!(found.status, Some(0), "{}", found.stderr);
    let named = run("TILEWRIGHT_PTXAS", "old/ptxas", compile);
    assert!(named.status == Some(2) && named.stderr.contains("needs 12.3 or newer"), "{}", named.stderr);
}
