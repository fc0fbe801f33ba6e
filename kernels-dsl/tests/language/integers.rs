//! Integers never quietly become another number than the one that was written.

use crate::harness::{compile_text, run};
use tilewright_dsl::Module;
use tilewright_ir::Elem;

fn source(body: &str) -> String {
    let items = "const P = 65536\nconst KEY = 0x9E3779B9\nfn half(a) { a / 2 }";
    format!("{items}\nkernel k(x: [4] f32, n: i32, out: mut [4] f32) {{\n{body}\n}}")
}

/// `x` is `[1, 2, 3, 4]`.
#[track_caller]
fn gives(body: &str, n: i32, expected: [f64; 4]) {
    let module = Module::parse("test.tile", &source(body)).unwrap();
    let out = run(&module, "k", &[("n", &n.to_string())], &[("x", Elem::F32, &[4], &[1.0, 2.0, 3.0, 4.0])]);
    assert_eq!(out["out"], expected, "{body}");
}

#[track_caller]
fn refuses(bodies: &[&str], causes: &[&str]) {
    for body in bodies {
        let error = compile_text(&source(body)).expect_err(body).to_string();
        assert!(causes.iter().all(|cause| error.contains(cause)), "{body}\n{error}");
    }
}

#[test]
fn a_quotient_enters_float_arithmetic_only_through_a_cast() {
    let bodies = [
        "out[0] = sum(x[:], 0) * (1 / P)",
        "out[:] = exp2(-iota(4) / 4)",
        "out[:] = iota(4) / 4",
        "let share = 1 / n\nout[:] = x[:] + (2 * share + 1)",
        "out[:] = where(x[:] < 1 / 2, 0, x[:])",
        "out[:] = where(x[:] < 1, x[:], half(n))",
        "out[:] = sin(reshape(maximum(iota(4) / n, 0)[:, None], [4]))",
        "var q = n\nfor _ in range(n) { q /= 2 }\nout[0] = x[0] * q",
        "var q = 0\nif n > 1 { q = n / 3 }\nout[0] = x[0] * q",
        "out[0] = if n > 1 { n / 3 } else { 0.5 }",
        "let y: f32 = P / 3",
    ];
    refuses(&bodies, &["`f32(a) / b`", "`f32(a / b)`"]);
    gives("out[:] = x[:] * f32(n / 2) + f32(n) / 2", 3, [2.5, 3.5, 4.5, 5.5]);
    gives("out[:] = x[iota(4) / 2] * (n / 2 % 2) + floor(n / 2) + cdiv(n, 2)", 3, [4.0, 4.0, 5.0, 5.0]);
    gives("for i in range(n / 2..4) { out[i] = 0.5 * i }\nout[0] = n / 2 == 1", 3, [1.0, 0.5, 1.0, 1.5]);
}

#[test]
fn pythons_floor_division_is_not_taken_for_a_comment() {
    let bodies = [
        "let half = P // 2",
        "let a = n //P",
        "let a = (n + 1) // (P * 2) + 1 // rounded down",
        "out[n // 2] = 1",
        "for i in range(P // 4 by 2) { out[i] = 1 }",
        "var a = n\na //= 2",
        "let a = x[0] // cdiv(n, 2)",
        "let a = n // 2 * BM",
        "let a = x[0] // (2 * PI)",
        "let a = n // half(P)",
        "let a = n // 2 if n else 1",
    ];
    refuses(&bodies, &["reads as a division", "`a / b`", "a line of its own"]);
    for comment in [
        "2 bytes each",
        "the n rows",
        "[P, 4]",
        "(P, n)",
        "f32",
        "scale",
        "n, the count",
        "0..3",
        "n's",
        "shape (P, n)",
        "O(n)",
        "max",
        "half",
    ] {
        gives(&format!("// 2\nout[:] = x[:] * n // {comment}"), 2, [2.0, 4.0, 6.0, 8.0]);
    }
}

#[test]
fn a_constant_that_does_not_fit_is_an_error() {
    let bodies = [
        "out[:] = x[:] * (P * P)",
        "let a = n * (P * P)",
        "let a = 0x7fffffff + 1",
        "let a = -2147483648 - P",
        "let a = abs(-2147483648)",
        "let a = -2147483648 / -1",
        "let a = P << 16",
        "out[:] = x[:] / (1 << 31)",
        "out[:] = x[:] * 0xffffffff",
        "out[:] = x[:] * KEY",
        "out[:] = x[:] / f32(0xffffffff)",
        "out[:] = x[:] * ((1 << 31) * 2)",
        "let a = cdiv(1 << 31, 16)",
        "let a = minimum(n, 1 << 31)",
        "let a = n % (1 << 31)",
        "for _ in range(1 << 31) { }",
    ];
    refuses(&bodies, &["does not fit in `i32`"]);
    refuses(&["let a = 1 << 32", "let a = n >> 32", "let a = n << -1"], &["0 to 31 bits"]);
    gives("out[:] = x[:] * (f32(P) * P)", 0, [1.0, 2.0, 3.0, 4.0].map(|x| x * 2f64.powi(32)));
    // The constants of a hash wrap, as they do at run time.
    gives("out[:] = (KEY * 3 + 0xBB67AE85 == KEY * n + 0xBB67AE85) + ((1 << 31) - 1 == 2147483647)", 3, [2.0; 4]);
}

#[test]
fn counts_are_exact_at_the_ends_of_i32() {
    let count = |axis: &str| format!("var steps = 0\nfor _ in range({axis}) {{ steps += 1 }}\nout[:] = steps");
    // Each holds whether `n` is known at compile time or not.
    for (body, n, expected) in [
        (count("-n..n by 1 << 20"), 1 << 30, 2048),
        (count("-n - 1..n by 1_000_000"), i32::MAX, 4295),
        (count("n by 1 << 20"), i32::MAX, 2048),
        (count("n - 5..n by 2"), i32::MAX, 3),
        (count("n - 5..n"), i32::MAX, 5),
        (count("n..-n"), i32::MAX, 0),
        (count("n..-n by 2"), i32::MAX, 0),
        ("out[:] = cdiv(n, 16)".into(), i32::MAX, 134_217_728),
        ("out[:] = cdiv(5, n) + cdiv(n, n)".into(), i32::MAX, 2),
        ("out[:] = cdiv(n, 256)".into(), i32::MIN, -(1 << 23)),
        ("out[:] = cdiv(7, n) * 10 + cdiv(-7, n) + cdiv(7, n + 2)".into(), -2, -26),
    ] {
        gives(&body, n, [expected.into(); 4]);
        gives(&format!("let n = {n}\n{body}"), 0, [expected.into(); 4]);
    }
    refuses(&[&count("-2147483648..2147483647")], &["more than 2147483646 steps"]);
}
