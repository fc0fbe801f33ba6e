//! What each construct computes.

use crate::harness::{UNWRITTEN, compile_text, run};
use tilewright_dsl::Module;
use tilewright_ir::{Elem, Op, UnaryOp};

/// `x` is `[[1, 2, 3], [4, 5, 6]]`, and `n` is 3 at run time. `body` fills `out`.
#[track_caller]
fn check_with(items: &str, body: &str, expected: &[f64]) {
    let source = format!("{items}\nkernel k(x: [2, 3] bf16, n: i32, out: mut [{}] f32) {{\n{body}\n}}", expected.len());
    let module = Module::parse("test.tile", &source).unwrap();
    let out = run(&module, "k", &[("n", "3")], &[("x", Elem::Bf16, &[2, 3], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])]);
    assert_eq!(out["out"], expected, "{body}");
}

#[track_caller]
fn check(body: &str, expected: &[f64]) {
    check_with("", body, expected);
}

/// The elements of a tile, in row-major order.
#[track_caller]
fn tile(expr: &str, expected: &[f64]) {
    check(&format!("out[:] = reshape({expr}, [{}])", expected.len()), expected);
}

#[test]
fn scalars_fold_as_they_run() {
    let cases = [
        ("1 + 2 * n - 4 - 1", 2.0),
        ("i32(-7 / n)", -3.0),
        ("-7 % n", 2.0),
        ("7 % -n", -2.0),
        ("i32(n / (n - 3))", 0.0),
        ("f32(n / 2) + n / 2.0", 2.5),
        ("1 << n + 1 | n & 6 ^ 1", 19.0),
        ("-16 >> n", -2.0),
        ("n > 2 && !(n >= 4) || n < 0", 1.0),
        ("(n == 3) + (n != 4) + true", 3.0),
        ("cdiv(7, n) * 10 + cdiv(6, n)", 32.0),
        ("i32(-0.9 * n) * 1_000 + u8(n + 256)", -1997.0),
        ("round(n - 0.5) + floor(-0.5 * n) + abs(-n)", 3.0),
        ("f32(bf16(256 + n))", 260.0),
        ("bitcast(0x3f800000 + (n << 23), f32)", 8.0),
        ("maximum(n, INF - INF) + minimum(n, 1.5)", 4.5),
        ("if n < 3 { 1 } else if n == 3 { 2.5 } else { 3 }", 2.5),
        ("where(n == 3, f16(n), 0.1) + sqrt(n + 1) + rsqrt(n + 1) + log2(exp2(n))", 8.5),
    ];
    check("out[0] = 0x7fffffff + n == -2147483648 + 2", &[1.0]);
    for (expr, value) in cases {
        check(&format!("out[0] = {expr}\nlet n = 3\nout[1] = {expr}"), &[value; 2]);
    }
}

#[test]
fn views() {
    tile("x[1, span(-1, 5)]", &[0.0, 4.0, 5.0, 6.0, 0.0]);
    tile("x[:, span(1, 2, n - 1)]", &[2.0, 0.0, 5.0, 0.0]);
    tile("x[1 - iota(3), 2]", &[6.0, 3.0, 0.0]);
    tile("x[iota(2), 2 * iota(2)]", &[1.0, 3.0, 4.0, 6.0]);
    tile("x[0, iota(2)[:, None] + iota(2)]", &[1.0, 2.0, 2.0, 3.0]);
    check("out[iota(3) * 2 - 2] = x[0, :]; out[2] *= 2; out[span(0, 3, 1)] += 5", &[7.0, UNWRITTEN, 6.0]);
    check("out[:] = 1; let old = atomic_add(out[iota(4) * 0], 2); out[1] = max(old, 0)", &[9.0, 7.0]);
}

#[test]
fn tiles_as_values() {
    tile("x[:, :].T", &[1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
    tile("x[:, :] * iota(3) + iota(2)[:, None]", &[0.0, 2.0, 6.0, 1.0, 6.0, 13.0]);
    tile("x[:, :] @ x[:, :].T * 2", &[28.0, 64.0, 64.0, 154.0]);
    tile("sum(x[:, :], 0) + sum(max(x[:, :], -1), 0)", &[14.0, 16.0, 18.0]);
    tile("cumsum(x[:, :] > 1, 1)", &[0.0, 1.0, 2.0, 1.0, 2.0, 3.0]);
    tile("transpose(reshape(iota(8), [2, 2, 2]), [1, 2, 0])", &[0.0, 4.0, 1.0, 5.0, 2.0, 6.0, 3.0, 7.0]);
    tile("argmax(minimum(x[:, :], 4), 1) * 10 + argmin(-x[:, :], -1)", &[22.0, 2.0]);
    tile("argmax(where(x[:, :] > 1 && x[:, :] != 4 && x[:, :] != 5, INF - INF, -INF), 0)", &[0.0, 1.0, 0.0]);
    tile("softmax(x[:, :] * 0 + 1000, 0)", &[0.5; 6]);
    tile("clamp(x[:, :], 2, 4.5)", &[2.0, 2.0, 3.0, 4.0, 4.5, 4.5]);
}

#[test]
fn a_constant_is_never_rounded_to_suit_the_other_side() {
    tile("where(iota(2) == 0, x[0, 0], 257)", &[1.0, 257.0]);
    tile("where(iota(2) == 0, f16(x[0, 0]), -65536 * 4)", &[1.0, -262_144.0]);
}

#[test]
fn loops() {
    check("var (a, b) = (0, 1); for _ in range(n * 2) { let c = a + b; a = b; b = c }; out[0] = a", &[8.0]);
    check("var s = 5; for i in range(n..1) { s = 0 }; for i in range(-2..n - 3) { s += i }; out[0] = s", &[2.0]);
    check(
        "for i in range(1..n + 1 by 2) { out[i] = i.start * 10 + positions(i) }",
        &[UNWRITTEN, 11.0, 12.0, 33.0, UNWRITTEN],
    );
    check("for i in unroll(1..4) { out[i - 1] = sum(iota(i) + 1, 0) }", &[1.0, 3.0, 6.0]);
    check("let w = n - 1; for (i, j) in tiles(1..n, w by 4) { out[i] = sum(x[i - 1, j], 0) }", &[UNWRITTEN, 3.0, 9.0]);
    let nested = "var s = 0; for i in range(n) { var t = 0; for j in range(i + 1) { if j != 1 { t += 1; s += t } } }";
    check(&format!("{nested}; out[0] = s"), &[5.0]);
}

#[test]
fn branches() {
    check("var (a, b) = (1, 2); if n > 5 { a = 3 } else if n > 1 { b = 4 }; out[0] = a; out[1] = b", &[1.0, 4.0]);
    check("let (a, b) = if n == 3 { (iota(2), 7) } else { (0.5, 7) }; out[:] = a + b", &[7.0, 8.0]);
    check("var a = 1; out[0] = if n == 3 { a = 5; 2 } else { 3 }; out[1] = a", &[2.0, 5.0]);
    check("if 1 > 2 { out[0] = x[:, :] }\nelse { out[0] = 1 }", &[1.0]);
}

#[test]
fn functions_and_scopes() {
    let items = "fn put(to, at, U, v) { to[at] = U(v) }\nfn both(a) { (a + 1, twice(a)) }\nfn twice(a) { a * 2 }";
    check_with(items, "let (_, b) = both(n); put(out, span(0, 2), i32, b + 0.5)", &[6.0, 6.0]);
    check("let a = 1; if n > 0 { let a = a + 1; out[0] = a }; out[1] = a", &[2.0, 1.0]);
    // The prelude's `softmax` keeps its own `exp`.
    check_with("fn exp(a) { a }", "out[:] = exp(3) * softmax(x[:, 0] * 0, 0)", &[1.5, 1.5]);
    let items =
        "const A = -2; const B = 0.5; const C = true; const D in [\"u\", \"v\",]; tune E in [7, 9]; type U = f16";
    check_with(items, "out[0] = if C && D == \"u\" && U != f32 { A * B +\n E } else { 0 }", &[6.0]);
}

#[test]
fn instructions_know_their_lines() {
    let source = "\u{feff}fn f(a) {\r\n  sqrt(a)\r\n}\r\nkernel k(x: mut [4] f32) {\r\n  let y = f(x[:])\r\n  x[:] = exp(y)\r\n}";
    let kernel = compile_text(source).unwrap().remove(0);
    let insts: Vec<_> = kernel.walk(kernel.body).into_iter().map(|inst| &kernel.insts[inst]).collect();
    let line = |test: fn(&Op) -> bool| insts.iter().find(|inst| test(&inst.op)).unwrap().line.0;
    assert_eq!(line(|op| matches!(op, Op::Load(_))), 5);
    assert_eq!(line(|op| matches!(op, Op::Unary(UnaryOp::Sqrt, _))), 2);
    assert_eq!(line(|op| matches!(op, Op::Unary(UnaryOp::Exp2, _))), 6);
    assert!(insts.iter().all(|inst| inst.line.0 > 0));
}

#[test]
fn repeating_and_open_lengths() {
    tile("repeat(x[1, :], 2)", &[4.0, 4.0, 5.0, 5.0, 6.0, 6.0]);
    tile("sum(reshape(x[:, :], [-1, 2]), 1)", &[3.0, 7.0, 11.0]);
    for shape in ["[-1, -1]", "[-1, 4]"] {
        assert!(compile_text(&format!("kernel k() {{ let y = reshape(iota(6), {shape}) }}")).is_err());
    }
}
