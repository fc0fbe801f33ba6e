//! `run`: the right values in the output file, for the library's ops and a user's file.

use crate::sandbox::{Sandbox, Tensor};
use safetensors::Dtype::{BF16, F16, F32, I32};

const FILES: &str = "--input in.st --output out.st";

#[test]
fn gemm_takes_its_shape_and_format_from_the_tensors() {
    let sandbox = Sandbox::new();
    for (dtype, shape) in [(BF16, [5, 33, 17]), (F16, [70, 8, 64]), (BF16, [0, 33, 17])] {
        let expected = sandbox.product(dtype, shape);
        let ran = sandbox.ok(&format!("run gemm {FILES} --json"));
        assert_eq!(sandbox.load("out.st", "out"), expected);
        assert_eq!(ran.json()["kernels"][0]["schedule_from"], "model");
        assert!(ran.stderr.contains("from the cost model"), "{}", ran.stderr);
    }
}

#[test]
fn route_and_moe_take_their_options() {
    let sandbox = Sandbox::new();
    sandbox.save("in.st", &[("logits", &Tensor::new(F32, &[1, 4], &[0.0, 3.0, -1.0, 3.0]))]);
    sandbox.ok(&format!("run route {FILES} --set top_k=2 --set scale=3"));
    assert_eq!(sandbox.load("out.st", "topk_ids"), Tensor::new(I32, &[1, 2], &[1.0, 3.0]));
    assert!(sandbox.load("out.st", "topk_weights").values.iter().all(|weight| (weight - 1.5).abs() < 1e-5));

    // silu(32) is 32 in bf16, so the one expert gives 32 * 2 * 3, and the id -1 gives nothing.
    let (x, w13) = (Tensor::new(BF16, &[1, 1], &[2.0]), Tensor::new(BF16, &[1, 2, 1], &[16.0, 1.0]));
    let w2 = Tensor::new(BF16, &[1, 1, 1], &[3.0]);
    let (ids, weights) = (Tensor::new(I32, &[1, 2], &[0.0, -1.0]), Tensor::new(F32, &[1, 2], &[0.5, 0.5]));
    sandbox.save("in.st", &[("x", &x), ("w13", &w13), ("w2", &w2), ("topk_ids", &ids), ("topk_weights", &weights)]);
    sandbox.ok(&format!("run moe {FILES} --set activation=swiglu"));
    assert_eq!(sandbox.load("out.st", "out"), Tensor::new(BF16, &[1, 1], &[96.0]));
}

#[test]
fn a_users_file_gives_the_same_on_every_device() {
    let sandbox = Sandbox::new();
    let product = sandbox.product(BF16, [9, 40, 64]);
    let expected: Vec<_> = product.values.iter().map(|value| value / 2.0).collect();
    for device in ["cpu", "interpreter", "interpreter --target sm_90a"] {
        sandbox.ok(&format!("run scaled.tile {FILES} --set scale=0.5 --device {device}"));
        assert_eq!(sandbox.load("out.st", "out"), Tensor::new(F32, &[9, 40], &expected), "{device}");
    }
}

#[test]
fn a_file_saved_on_windows_works() {
    let sandbox = Sandbox::new();
    let expected = sandbox.product(BF16, [2, 8, 16]);
    sandbox.write("Saved.TILE", format!("\u{feff}{}", sandbox.read("scaled.tile").replace('\n', " \r\n")));
    sandbox.ok(&format!("run Saved.TILE {FILES} --set SCALE=1 --device CPU"));
    assert_eq!(sandbox.load("out.st", "out").values, expected.values);
}

#[test]
fn a_second_run_finds_the_binary_in_the_users_cache() {
    let sandbox = Sandbox::new();
    let expected = sandbox.product(BF16, [3, 16, 16]);
    for cache in ["miss", "hit"] {
        assert_eq!(sandbox.json(&format!("run gemm {FILES}"))["kernels"][0]["cache"], cache);
        assert_eq!(sandbox.load("out.st", "out"), expected);
    }
}
