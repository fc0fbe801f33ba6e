//! What the tuner checks a user's file on: its data, its sizes, and the user's own check.

use crate::sandbox::{Sandbox, Tensor};
use safetensors::Dtype::{F16, F32, I32};
use serde_json::Value;

/// Tunes a file, and expects the value 64 of its parameter `P` to be dropped, and an audit to fail it.
#[track_caller]
fn drops_64(source: &str, flags: &str, cause: &str) {
    let sandbox = Sandbox::new();
    sandbox.write("k.tile", source);
    sandbox.save("zeros.st", &[("x", &Tensor::new(F32, &[8, 1024], &[0.0; 8192]))]);
    sandbox.save("counts.st", &[("x", &Tensor::new(I32, &[8, 1024], &[0.0; 8192]))]);
    let (x, ids) = (Tensor::small(F32, &[4, 16384]), Tensor::new(I32, &[4], &[3.0, 1.0, 0.0, 2.0]));
    sandbox.save("ids.st", &[("x", &x), ("ids", &ids)]);
    let tuning = sandbox.json(&format!("tune k.tile {flags} --tables tables"));
    let (row, table) = (&tuning["rows"][0], tuning["table"].as_str().unwrap());
    let is_64 = |trial: &&Value| trial["schedules"]["k"]["P"] == 64;
    let trial = row["candidates"].as_array().unwrap().iter().find(is_64).unwrap();
    assert!(trial["failed"].as_str().is_some_and(|why| why.contains(cause)), "{row}");
    let winner = format!("P = {}", row["schedules"]["k"]["P"]);
    assert_ne!(winner, "P = 64");
    sandbox.write(table, sandbox.read(table).replace(&winner, "P = 64"));
    let audit = sandbox.run("tables audit --tables tables --json");
    assert!(audit.status == Some(1) && audit.json()["rows"][0]["status"] == "wrong", "{}", audit.stdout);
}

#[test]
fn no_data_hides_a_wrong_candidate() {
    let kernel = |tensors: &str, body: &str| {
        format!("dyn M\ntune P in [1024, 64]\nkernel k({tensors}) {{ for m in tiles(M) {{ {body} }} }}")
    };
    let in_place = |elem: &str| kernel(&format!("x: mut [M, 1024] {elem}"), "x[m, span(0, P)] *= 2");
    drops_64(&in_place("f32"), "--set m=8", "wrong result");
    drops_64(&in_place("f32"), "--input zeros.st", "wrong result");
    drops_64(&in_place("i32"), "--set m=8", "wrong result");
    drops_64(&in_place("i32"), "--input counts.st", "wrong result");
    let step = kernel("g: [M, 1024] bf16, x: mut [M, 1024] f32", "x[m, span(0, P)] -= 1e-3 * g[m, span(0, P)]");
    drops_64(&step, "--set m=8", "still has");
    // These kernels leave normally distributed data unchanged.
    for mended in ["clamp(v, -30.0, 30.0)", "where(v == v, v, 0.0)"] {
        let body = format!("let v = x[m, span(0, P)]; x[m, span(0, P)] = {mended}");
        drops_64(&kernel("x: mut [M, 1024] f32", &body), "--set m=8", "wrong result");
    }
    // On normally distributed data, every sum is NaN.
    let logs = kernel("x: [M, 1024] f32, out: mut [M] f32", "out[m] = sum(log(x[m, span(0, P)]), 0)");
    drops_64(&logs, "--set m=8", "wrong result");
    // Small bytes have no high nibble.
    let nibbles = kernel("x: [M, 64] u8, out: mut [M] i32", "out[m] = sum(x[m, :] & (P / 4 - 1), 0)");
    drops_64(&nibbles, "--set m=8", "wrong result");
}

#[test]
fn a_winner_is_right_at_the_ragged_sizes_that_its_row_serves() {
    let kernel =
        |body: &str| format!("dyn M, N\ntune P in [1, 64]\nkernel k(x: [M, N] f32, out: mut [M, N] f32) {{ {body} }}");
    let rows = kernel("for i in tiles(M / P) { out[span(i * P, P), 0] = x[span(i * P, P), 0] }");
    drops_64(&rows, "--set m=65536 n=1", "wrong result: at ");
    let columns = kernel("for (m, i) in tiles(M, N / P) { out[m, span(i * P, P)] = x[m, span(i * P, P)] }");
    drops_64(&columns, "--set m=4 n=16384", "wrong result: at ");
    let gathered = columns.replace("out: ", "ids: [M] i32, out: ").replace("x[m,", "x[ids[m],");
    drops_64(&gathered, "--input ids.st", "wrong result: at ");
    let counted = rows.replace("out: ", "count: i32, out: ").replace("M / P", "count / P");
    drops_64(&counted, "--set m=65536 n=1 count=65536", "count=65535");
}

#[test]
fn a_size_that_a_kernel_is_not_meant_for_does_not_fail_its_row() {
    let sandbox = Sandbox::new();
    let source = "dyn M\ntune P in [8, 4]
    kernel k(x: [M, 8] f32, ring: mut [64, 8] f32) { for (m, n) in tiles(M, 8 by P) { ring[m % 64, n] = x[m, n] } }";
    sandbox.write("k.tile", source);
    assert_eq!(sandbox.json("tune k.tile --set m=64 --tables tables")["rows"][0]["tokens"], 64);
}

#[test]
fn a_check_of_the_users_own_admits_any_order_and_no_loss() {
    let sandbox = Sandbox::new();
    // Each item takes the next place in a list. Which one depends on the order, and so on `P`.
    let source = "dyn M\ntune P in [1, 3, 0]
    kernel k(x: [M] f32, next: mut [1] i32, list: mut [M] i32) {
        for i in tiles(M) {
            let item = if P == 3 { M - 1 - i } else { i * P }
            list[atomic_add(next[0], 1)] = item
        }
    }";
    let check =
        "dyn M\nkernel seen(list: [M] i32, times: mut [M] i32) { for i in tiles(M) { atomic_add(times[list[i]], 1) } }";
    sandbox.write("k.tile", source);
    sandbox.write("seen.tile", check);
    let unchecked = sandbox.run("tune k.tile --set m=500 --tables unchecked");
    assert!(unchecked.status == Some(1) && unchecked.stderr.contains("--check"), "{}", unchecked.stderr);
    let row = sandbox.json("tune k.tile --set m=500 --check seen.tile --tables tables")["rows"][0].take();
    let trials = row["candidates"].as_array().unwrap();
    assert!(trials.iter().all(|trial| trial["us"].is_f64() == (trial["schedules"]["k"]["P"] != 0)), "{row}");
    assert_eq!(trials.len(), 3);
    assert_ne!(sandbox.json("tables audit --tables tables")["rows"][0]["status"], "wrong");

    sandbox.write("writes.tile", check.replace("list: ", "list: mut "));
    sandbox.refuses("tune k.tile --set m=500 --check writes.tile", &["may only read `list`"]);
    sandbox.refuses("tune k.tile --set m=500 --check lookup.tile", &["should read an output"]);
}

#[test]
fn packed_weights_do_not_pin_the_token_count() {
    let sandbox = Sandbox::new();
    let source = "dyn M\ntune P in [1, 2]
    kernel k(x: [M, 64] f16, w: [8] i32, out: mut [M] f32) {
        for m in tiles(M by P) { out[m] = sum(x[m, :] * reshape((w[:][:, None] >> 4 * iota(8)) & 15, [64]), 1) }
    }";
    sandbox.write("k.tile", source);
    sandbox.save("in.st", &[("x", &Tensor::small(F16, &[3, 64])), ("w", &Tensor::small(I32, &[8]))]);
    for (flags, tables) in [("", "random"), ("--input in.st", "given")] {
        let tuning = sandbox.json(&format!("tune k.tile {flags} --tokens 1,16 --tables {tables}"));
        assert_eq!([0, 1].map(|row| tuning["rows"][row]["tokens"].as_u64()), [Some(1), Some(16)]);
        let audit = sandbox.json(&format!("tables audit --tables {tables}"));
        assert_eq!([0, 1].map(|row| audit["rows"][row]["error"].is_f64()), [true; 2], "{audit}");
    }
    sandbox.save("in.st", &[("ids", &Tensor::small(I32, &[3])), ("table", &Tensor::small(F32, &[3, 100]))]);
    sandbox.refuses("tune lookup.tile --input in.st --tokens 16", &["`ids` holds indices", "16"]);
}
