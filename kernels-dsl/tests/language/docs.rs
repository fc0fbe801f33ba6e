//! The reference and the examples are true.

use crate::harness::{assert_close, compile_text, gelu, numbers, run, softmax};
use tilewright_dsl::Module;
use tilewright_ir::Elem::{Bf16, F32, I32};

pub fn blocks() -> Vec<&'static str> {
    let blocks = include_str!("../../../docs/language.md").split("```tile\n").skip(1);
    blocks.map(|rest| rest.split("```").next().unwrap()).collect()
}

fn block(index: usize) -> Module {
    Module::parse("language.md", blocks()[index]).unwrap()
}

#[test]
fn every_block_compiles() {
    assert!(blocks().len() >= 4);
    for block in blocks() {
        compile_text(block).unwrap();
    }
}

#[test]
fn the_worked_kernel_is_the_example_and_is_right() {
    assert_eq!(blocks()[0], include_str!("../../../examples/softmax.tile"));
    let mut x: Vec<_> = numbers(1, 7 * 601).iter().map(|x| x * 4.0 - 500.0).collect();
    x[..300].fill(f64::NEG_INFINITY);
    let out = run(&block(0), "softmax", &[], &[("x", F32, &[7, 601], &x)]);
    assert_close(&out["out"], &x.chunks(601).flat_map(softmax).collect::<Vec<_>>(), 1e-5, 0.0);
}

#[test]
fn the_histogram_is_right() {
    let values: Vec<_> = (0..1500).map(|i| f64::from(i % 5 - 1)).collect();
    let inputs = [("values", I32, &[1500][..], &values[..]), ("counts", I32, &[3], &[0.0, 1.0, 2.0])];
    assert_eq!(run(&block(1), "histogram", &[], &inputs)["counts"], [300.0, 301.0, 302.0]);
}

#[test]
fn the_gelu_example_is_right() {
    let module = Module::parse("example.tile", include_str!("../../../examples/gemm_bias_gelu.tile")).unwrap();
    let (m, n, k) = (5, 11, 19);
    let (a, bias) = (numbers(1, m * k), numbers(2, n));
    let w: Vec<_> = numbers(3, n * k).iter().map(|w| w / 16.0).collect();
    let inputs = [("a", Bf16, &[m, k][..], &a[..]), ("w", Bf16, &[n, k], &w), ("bias", Bf16, &[n], &bias)];
    let dot = |i: usize| (0..k).map(|j| a[i / n * k + j] * w[i % n * k + j]).sum::<f64>();
    let expected: Vec<_> = (0..m * n).map(|i| gelu(dot(i) + bias[i % n])).collect();
    assert_close(&run(&module, "gemm_bias_gelu", &[], &inputs)["out"], &expected, 1.0 / 256.0, 1e-3);
}
