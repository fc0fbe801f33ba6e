//! The errors that the reference promises for the prelude's functions.

use crate::harness::{assert_close, compile_text, erfc, gelu, run};
use tilewright_dsl::Module;
use tilewright_ir::{BinaryOp, Elem, Op, UnaryOp};

fn source(function: &str) -> String {
    format!("kernel k(x: [N] f32, y: mut [N] f32) {{ y[:] = {function}(x[:]) }}")
}

fn apply(function: &str, x: &[f64]) -> Vec<f64> {
    let module = Module::parse("test.tile", &source(function)).unwrap();
    run(&module, "k", &[], &[("x", Elem::F32, &[x.len()], x)]).remove("y").unwrap()
}

/// On an even grid from `low` to `high`, and on a geometric one that closes in on 0.
#[track_caller]
fn check(function: &str, reference: fn(f64) -> f64, (low, high): (f64, f64), tolerance: f64, floor: f64) {
    let even = (0..=20_000).map(|i| low + (high - low) * f64::from(i) / 20_000.0);
    let small = (0..100).flat_map(|i| [low, high].map(|end| end * 0.85_f64.powi(i)));
    let x: Vec<_> = even.chain(small).map(|x| f64::from(x as f32)).collect();
    assert_close(&apply(function, &x), &x.iter().copied().map(reference).collect::<Vec<_>>(), tolerance, floor);
}

#[test]
fn exponentials() {
    for (reach, tolerance) in [(20.0, 2e-6), (80.0, 1e-5)] {
        check("exp", f64::exp, (-reach, reach), tolerance, 0.0);
        check("sigmoid", |x| 1.0 / (1.0 + (-x).exp()), (-reach, reach), tolerance, 0.0);
        check("silu", |x| x / (1.0 + (-x).exp()), (-reach, reach), tolerance, 0.0);
    }
    check("log", f64::ln, (1e-3, 100.0), 5e-7, 0.0);
    check("tanh", f64::tanh, (-12.0, 12.0), 5e-7, 0.0);
}

#[test]
fn error_functions() {
    check("erf", |x| 1.0 - erfc(x), (-6.0, 6.0), 5e-7, 0.0);
    check("gelu", gelu, (-20.0, 20.0), 1e-6, 1.0);
    check("gelu", gelu, (-6.0, 1.0), 2e-3, 0.0);
}

#[test]
fn sines() {
    for (reach, tolerance) in [(7.0, 3e-7), (1e4, 3e-7), (1e6, 0.0625)] {
        check("sin", f64::sin, (-reach, reach), tolerance, 1.0);
        check("cos", f64::cos, (-reach, reach), tolerance, 1.0);
    }
}

#[test]
fn extremes() {
    const INF: f64 = f64::INFINITY;
    let huge = 2.0_f64.powi(100);
    let x = [-INF, -huge, 0.0, huge, INF];
    assert_eq!(apply("gelu", &x), [0.0, 0.0, 0.0, huge, INF]);
    assert_eq!(apply("exp", &x), [0.0, 0.0, 1.0, INF, INF]);
    assert_eq!(apply("sigmoid", &x), [0.0, 0.0, 0.5, 1.0, 1.0]);
    assert_eq!(apply("silu", &x[1..]), [0.0, 0.0, huge, INF]);
    assert_eq!(apply("tanh", &x), [-1.0, -1.0, 0.0, 1.0, 1.0]);
    assert_eq!(apply("erf", &x), [-1.0, -1.0, 0.0, 1.0, 1.0]);
    assert!(apply("sin", &[huge])[0].abs() <= 1.0 && apply("cos", &[INF])[0].is_nan());
    for function in ["exp", "log", "sigmoid", "silu", "gelu", "tanh", "erf", "sin", "cos"] {
        assert!(apply(function, &[f64::NAN])[0].is_nan(), "{function}");
    }
}

#[test]
fn gelu_is_cheap_enough_for_an_epilogue() {
    let kernel = compile_text(&source("gelu")).unwrap().remove(0);
    let count = |test: fn(&Op) -> bool| kernel.ops(kernel.body).filter(|op| test(op)).count();
    assert_eq!(count(|op| matches!(op, Op::Unary(UnaryOp::Exp2, _))), 1);
    assert_eq!(count(|op| matches!(op, Op::Binary(BinaryOp::Div, ..) | Op::If { .. })), 0);
    // Each product fuses with a sum, and a GPU applies signs for free.
    let free = count(|op| matches!(op, Op::Binary(BinaryOp::Mul, ..) | Op::Unary(UnaryOp::Neg | UnaryOp::Abs, _)));
    assert!(count(Op::is_elementwise) - free <= 12);
}

#[test]
fn powers_and_small_logarithms() {
    check("log1p", f64::ln_1p, (-0.99, 100.0), 5e-7, 0.0);
    let module =
        Module::parse("test.tile", "kernel k(x: [N] f32, y: [N] f32, z: mut [N] f32) { z[:] = pow(x[:], y[:]) }")
            .unwrap();
    let numbers =
        [f64::NEG_INFINITY, -7.0, -2.0, -1.0, -0.5, -0.0, 0.0, 0.25, 1.0, 1.5, 3.0, 7.0, f64::INFINITY, f64::NAN];
    let (x, y): (Vec<_>, Vec<_>) = numbers.iter().flat_map(|&x| numbers.map(|y| (x, y))).unzip();
    let found = run(&module, "k", &[], &[("x", Elem::F32, &[x.len()], &x), ("y", Elem::F32, &[y.len()], &y)]);
    for ((x, y), found) in x.iter().zip(y).zip(&found["z"]) {
        let right = x.powf(y);
        let is_same = found.to_bits() == right.to_bits() || (found.is_nan() && right.is_nan());
        assert!(is_same || (found / right - 1.0).abs() < 2e-6, "pow({x}, {y}) is {found}, not {right}");
    }
}

/// The first is a known answer that the generator's authors publish with Random123.
#[test]
fn random_numbers() {
    let source = "kernel k(words: mut [4, 2] i32, moments: mut [4] f32) {
        let all = stack(philox(0, 0), 0)
        words[:, :] = stack((all >> 16 & 0xffff, all & 0xffff), 1)
        let (u, z) = (rand(7, iota(40000)), randn(7, iota(40000)))
        moments[:] = stack((sum(u, 0), sum(u * u, 0), sum(z, 0), sum(z * z, 0)), 0) / 40000
    }";
    let out = run(&Module::parse("test.tile", source).unwrap(), "k", &[], &[]);
    assert_eq!(out["words"], [0x6627, 0xe8d5, 0xe169, 0xc58d, 0xbc57, 0xac4c, 0x9b00, 0xdbd8].map(f64::from));
    assert_close(&out["moments"], &[0.5, 1.0 / 3.0, 0.0, 1.0], 0.02, 1.0);
}

#[test]
fn a_files_names_do_not_reach_into_the_library_that_it_uses() {
    let kernel = "kernel k(x: [M, K] f16, out: mut [M, K] Input, s: mut [M] Scale, own: mut [1] Scale) {
        for m in tiles(M) { quantize_row(x, out, s, s, m, K); own[0] = OWN }
    }";
    for (declared, own) in [
        ("fn round(x) { floor(x) }", "round(7.75)"),
        ("fn clamp(x) { x + 1 }", "clamp(6)"),
        ("const abs = 7", "abs"),
        ("fn f32(x) { 7 }", "f32(0)"),
    ] {
        let source = format!("use products\n{declared}\n{}", kernel.replace("OWN", own));
        let x = [127.0, 1.75, -1.25, 0.0];
        let found = run(
            &Module::parse("test.tile", &source).unwrap(),
            "k",
            &[("input", "i8")],
            &[("x", Elem::F16, &[1, 4], &x)],
        );
        assert_eq!((&found["out"][..], found["own"][0]), (&[127.0, 2.0, -1.0, 0.0][..], 7.0), "{declared}");
    }
}

#[test]
fn a_name_that_only_the_library_mentions_is_no_parameter() {
    let source = "use recurrent\nconst NAN\nkernel k(out: mut [1] f32) { out[0] = filler(0) }";
    let module = Module::parse("test.tile", source).unwrap();
    assert!(module.kernels()[0].consts.is_empty() && run(&module, "k", &[], &[])["out"][0].is_nan());
}
