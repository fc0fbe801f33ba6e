//! Source past a limit is refused, and source within them all fits a 2 MB stack, even unoptimised.

use crate::harness::compile_text;
use tilewright_dsl::MAX_SOURCE_BYTES;

fn kernel(body: &str) -> String {
    format!("fn id(a) {{ a }}\nkernel k(n: i32, x: mut [4] i32) {{\n{body}\n}}\n")
}

/// Compiles on a thread with Rust's default stack, and gives the error as it is printed.
fn outcome(source: String) -> Result<(), String> {
    let compile = move || compile_text(&source).map(drop).map_err(|error| error.to_string());
    std::thread::Builder::new().stack_size(2 << 20).spawn(compile).unwrap().join().unwrap()
}

#[track_caller]
fn refused(source: String, why: &str) {
    let error = outcome(source).unwrap_err();
    assert!(error.contains(why) && error.len() < 4000, "{error:.4000}");
}

#[test]
fn nesting() {
    let forms = [
        ("x[0] = ", "(", "n", ")"),
        ("x[0] = ", "- ", "n", ""),
        ("x[0] = ", "x[", "n", "]"),
        ("x[0] = ", "1 + id(", "n", ")"),
        ("x[0] = ", "n + argmax(iota(2) + ", "n", ", 0)"),
        ("x[0] = ", "n + if n > 0 { ", "n", " } else { 0 }"),
        ("x[0] = ", "if 0 < ", "n", " { 1 } else { n }"),
        ("", "for i in range(n) { ", "x[0] = 1", " }"),
    ];
    for (before, open, middle, close) in forms {
        let nested = |depth: usize| kernel(&format!("{before}{}{middle}{}", open.repeat(depth), close.repeat(depth)));
        outcome(nested(126)).unwrap();
        refused(nested(129), "128 levels of nesting");
        refused(nested(20_000), "128 levels of nesting");
    }
}

#[test]
fn long_chains_are_not_nesting() {
    outcome(kernel(&format!("x[0] = n{}", " + n * n".repeat(10_000)))).unwrap();
    outcome(kernel(&format!("x[:] = sum(iota(4)[:, None]{}, 1)", ".T".repeat(10_000)))).unwrap();
    let arms = |condition: &str, count| {
        kernel(&format!("{} {{ x[0] = 1 }}", format!("if {condition} {{ }} else ").repeat(count)))
    };
    outcome(arms("false", 10_000)).unwrap();
    outcome(arms("n > 0", 120)).unwrap();
    refused(arms("n > 0", 10_000), "128 levels of nesting");
}

#[test]
fn branches_and_calls_together_fit_the_stack() {
    let calls = format!("x[0] = {}n{}", "1 + x[".repeat(124), "]".repeat(124));
    outcome(kernel(&format!("{} {{ {calls} }}", "if n > 0 { } else ".repeat(126)))).unwrap();
}

#[test]
fn inlining() {
    let chain = |depth: usize, body: &str| {
        let functions =
            (0..depth).map(|i| format!("fn f_{i}(a) {{ {} }}\n", body.replace('g', &format!("f_{}", i + 1))));
        format!("{}fn f_{depth}(a) {{ a }}\n{}", functions.collect::<String>(), kernel("x[0] = f_0(n)"))
    };
    outcome(chain(60, "1 + g(a)")).unwrap();
    refused(chain(1000, "1 + g(a)"), "128 levels of nesting");
    refused(chain(40, "g(a) + g(a)"), "more than 65536 instructions");
    refused(chain(40, "g(g(a))"), "steps to expand");
    refused(kernel("for i in unroll(2000000000) { }"), "steps to expand");
}

#[test]
fn sizes() {
    let source = kernel("x[0] = 1");
    let padded = |size: usize| format!("{source}{}", " ".repeat(size - source.len()));
    outcome(padded(MAX_SOURCE_BYTES)).unwrap();
    refused(padded(MAX_SOURCE_BYTES + 1), "the limit is 1 MiB");
    refused(kernel("let a = iota(2048)[:, None] + iota(1024)"), "the limit is 1048576 elements");
    refused(kernel("let a = n[None, None, None, None, None, None, None, None, None]"), "the limit is 8 axes");
    refused(kernel(&format!("let a = ({})", "n, ".repeat(257))), "more than 256 items");
    refused(kernel("for (i, j) in tiles(65536, 65536) { }"), "iterations");
    refused((0..2000).map(|i| format!("dyn D{i}\n")).collect(), "more than 1024 names");
    refused(format!("kernel k(x: [N{}] f32) {{ }}", " + 1".repeat(100_000)), "more than 32 terms");
    refused(kernel(&format!("x[0] = {}", "y".repeat(500_000))), "a name has at most");
    refused(kernel(&format!("x[0] = {}", "1".repeat(500_000))), "a number has at most");
}
