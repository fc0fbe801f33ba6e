//! What a mistake looks like.

use crate::harness::compile_text;
use insta::assert_snapshot;
use tilewright_dsl::Module;
use tilewright_ir::Line;

fn file(source: &str) -> String {
    compile_text(source).expect_err("this should be refused").to_string()
}

fn body(body: &str) -> String {
    file(&format!("dyn M\nkernel k(a: [M, K] bf16, bias?: [K] f32, out: mut [M, K] bf16) {{\n    {body}\n}}"))
}

#[test]
fn syntax() {
    assert_snapshot!(body("let y = (1 + 2\n    out[0, 0] = y"), @r"
    expected `,` or `)`, found `out`
     --> test.tile:4:5
      |
    3 |     let y = (1 + 2
      |             - opened here
    4 |     out[0, 0] = y
      |     ^^^ expected `,` or `)`
    ");
    assert_snapshot!(body("let y = 1 +* 2"), @r"
    expected an expression, found `*`
     --> test.tile:3:16
      |
    3 |     let y = 1 +* 2
      |                ^ expected an expression
    ");
    assert_snapshot!(body("let y = 1 < 2 < 3"), @r"
    comparisons cannot be chained
     --> test.tile:3:19
      |
    3 |     let y = 1 < 2 < 3
      |                   ^
      |
      = help: join them with `&&`
    ");
    assert_snapshot!(body("let y = 1.5f"), @r"
    `1.5f` is not a number
     --> test.tile:3:13
      |
    3 |     let y = 1.5f
      |             ^^^^
    ");
    assert_snapshot!(body("let y = 30000000000000000000"), @r"
    this integer does not fit in `i64`
     --> test.tile:3:13
      |
    3 |     let y = 30000000000000000000
      |             ^^^^^^^^^^^^^^^^^^^^
    ");
    assert_snapshot!(body("let y = a[0:M, 0]"), @r"
    expected an integer that is known at compile time, found a run-time `i32`
     --> test.tile:3:15
      |
    3 |     let y = a[0:M, 0]
      |               ^^^
      |
      = help: for a run that starts anywhere, write `span(start, LENGTH)`
    ");
    assert_snapshot!(body("let y = 2 × 3"), @r"
    unexpected character `×`
     --> test.tile:3:15
      |
    3 |     let y = 2 × 3
      |               ^
    ");
    assert_snapshot!(body("return 1"), @r"
    a kernel returns no value
     --> test.tile:3:5
      |
    3 |     return 1
      |     ^^^^^^
      |
      = help: a kernel stores its results; all the `return`s of a function have values, or none do
    ");
    assert_snapshot!(body("for i in 0..4 { }"), @r"
    expected `tiles`, `range` or `unroll`, found `0`
     --> test.tile:3:14
      |
    3 |     for i in 0..4 { }
      |              ^ expected `tiles`, `range` or `unroll`
      |
      = help: a loop looks like `for i in range(0..n)`
    ");
    assert_snapshot!(body("for (i, j) in tiles(M by BM) { }"), @r"
    2 names for a loop of 1 axis
     --> test.tile:3:9
      |
    3 |     for (i, j) in tiles(M by BM) { }
      |         ^^^^^^    -------------- 1 axis
    ");
    assert_snapshot!(body("out[0, 0] == 1"), @r"
    this value is not used
     --> test.tile:3:5
      |
    3 |     out[0, 0] == 1
      |     ^^^^^^^^^^^^^^
      |
      = help: name it with `let`, or store it
    ");
    assert_snapshot!(body("let y = 1\n        + 2"), @r"
    this `+` does not continue the line before
     --> test.tile:4:9
      |
    4 |         + 2
      |         ^
      |
      = help: end that line with the operator, or put the whole expression in parentheses
    ");
    assert_snapshot!(body("let y = 1\n        - 2"), @r"
    this `-` does not continue the line before
     --> test.tile:4:9
      |
    4 |         - 2
      |         ^
      |
      = help: end that line with the operator, or put the whole expression in parentheses
    ");
    assert_snapshot!(file("kernel k(x: [4] f32) {\n    if true {\n}\n"), @r"
    expected `}`, found the end of the file
     --> test.tile:3:2
      |
    1 | kernel k(x: [4] f32) {
      |                      - this block is not closed
    2 |     if true {
    3 | }
      |  ^ expected `}`
    ");
    assert_snapshot!(file("kernal k() { }"), @r"
    expected `kernel`, `fn`, `type`, `dyn`, `const`, `tune` or `use`, found `kernal`
     --> test.tile:1:1
      |
    1 | kernal k() { }
      | ^^^^^^
      |
      = help: did you mean `kernel`?
    ");
    assert_snapshot!(file("// Nothing yet.\n"), @r"
    test.tile has no kernel
     |
     = help: a kernel starts as `kernel name(x: [N] f32, out: mut [N] f32) {`
    ");
}

#[test]
fn names() {
    assert_snapshot!(body("let total = 1\n    if false { out[0, 0] = bf16(totl) }"), @r"
    unknown name `totl`
     --> test.tile:4:33
      |
    4 |     if false { out[0, 0] = bf16(totl) }
      |                                 ^^^^
      |
      = help: did you mean `total`?
    ");
    assert_snapshot!(body("let y = iota(WIDTH)"), @r"
    unknown name `WIDTH`
     --> test.tile:3:18
      |
    3 |     let y = iota(WIDTH)
      |                  ^^^^^
      |
      = help: declare it as `const WIDTH = 1` or `tune WIDTH in [1, 2]`
    ");
    assert_snapshot!(body("if true { let y = 1 }\n    let z = y"), @r"
    unknown name `y`
     --> test.tile:4:13
      |
    3 |     if true { let y = 1 }
      |                   - this one ends with its block
    4 |     let z = y
      |             ^
    ");
    assert_snapshot!(body("if false { let y = sigmod(1) }"), @r"
    unknown function `sigmod`
     --> test.tile:3:24
      |
    3 |     if false { let y = sigmod(1) }
      |                        ^^^^^^
      |
      = help: did you mean `sigmoid`?
    ");
    assert_snapshot!(body("if false { let y = sum(a[0, :]) }"), @r"
    `sum(x, axis)` is called with 1 argument
     --> test.tile:3:24
      |
    3 |     if false { let y = sum(a[0, :]) }
      |                        ^^^^^^^^^^^^
    ");
    assert_snapshot!(body("let sum = 1\n    let y = sum(a[0, :], 0)"), @r"
    the function `sum` is hidden here
     --> test.tile:4:13
      |
    3 |     let sum = 1
      |         --- by this name
    4 |     let y = sum(a[0, :], 0)
      |             ^^^
    ");
    assert_snapshot!(body("let y = 1\n    y += 1"), @r"
    `y` cannot be assigned
     --> test.tile:4:5
      |
    3 |     let y = 1
      |         - not declared with `var`
    4 |     y += 1
      |     ^
      |
      = help: declare a variable with `var`; write to a tensor through indices, as in `out[m, n] = x`
    ");
    assert_snapshot!(file("kernel k(x: [4] float) { }"), @r"
    unknown type `float`
     --> test.tile:1:17
      |
    1 | kernel k(x: [4] float) { }
      |                 ^^^^^
      |
      = help: write `f32`
    ");
    assert_snapshot!(file("dyn M\nconst M = 1\nkernel k() { }"), @r"
    `M` is declared twice
     --> test.tile:2:7
      |
    1 | dyn M
      |     - first declared here
    2 | const M = 1
      |       ^
    ");
    assert_snapshot!(file("fn f(x) { g(x) }\nfn g(x) { f(x) }\nkernel k() { }"), @r"
    `f` is recursive
     --> test.tile:2:11
      |
    1 | fn f(x) { g(x) }
      |    - declared here
    2 | fn g(x) { f(x) }
      |           ^^^^
      |
      = help: functions are inlined, so none can lead back to itself; use a loop
    ");
    assert_snapshot!(file("type A = B\ntype B = A\nkernel k() { }"), @r"
    the default of `A` leads in a circle
     --> test.tile:1:10
      |
    1 | type A = B
      |          ^
    ");
    assert_snapshot!(file("const MODE in [\"fast\", \"exact\"]\nkernel k() { if MODE == \"exakt\" { } }"), @r#"
    `MODE` is never "exakt"
     --> test.tile:2:25
      |
    2 | kernel k() { if MODE == "exakt" { } }
      |                         ^^^^^^^
      |
      = help: it is `fast` or `exact`
    "#);
    assert_snapshot!(file("kernel k(x: [N] f32, n: i32) { }"), @r"
    kernel `k` has two parameters named `N` and `n`
     --> test.tile:1:22
      |
    1 | kernel k(x: [N] f32, n: i32) { }
      |                      ^
      |
      = help: callers set parameters by name in any letter case, so rename one
    ");
    assert_snapshot!(file("tune Warps in [4]\nkernel k() { }"), @r"
    `Warps` is a field of every schedule
     --> test.tile:1:6
      |
    1 | tune Warps in [4]
      |      ^^^^^
      |
      = help: a tuning parameter cannot be named `warps`, `stages`, `lag`, `cluster`, `cluster_axis`, `band`, `swap`, `resident`, `split`, `prefetch`, `stream`, `queue`, `across`, `chiplet_run`, `early`, `mma_sync` or `pingpong`
    ");
}

#[test]
fn form_of_a_kernel() {
    assert_snapshot!(body("var total = 0\n    for m in tiles(M) { total += 1 }"), @r"
    only `let` and `static_assert` can come before `tiles`
     --> test.tile:3:9
      |
    3 |     var total = 0
      |         ^^^^^
    4 |     for m in tiles(M) { total += 1 }
      |              -------- its iterations share nothing that changes
      |
      = help: move this into the loop
    ");
    assert_snapshot!(body("for m in tiles(M) { }\n    out[0, 0] = 1"), @r"
    nothing can follow a kernel's `tiles` loop
     --> test.tile:4:5
      |
    3 |     for m in tiles(M) { }
      |              -------- its iterations run in any order
    4 |     out[0, 0] = 1
      |     ^^^^^^^^^^^^^
      |
      = help: put later work in another kernel
    ");
    assert_snapshot!(body("for m in tiles(M) { for k in tiles(K) { } }"), @r"
    `tiles` can only be the outermost loop of a kernel
     --> test.tile:3:34
      |
    3 |     for m in tiles(M) { for k in tiles(K) { } }
      |                                  ^^^^^^^^
      |
      = help: give that loop more axes, or use `range` here
    ");
    assert_snapshot!(body("let y = out[0, 0]\n    for m in tiles(M) { }"), @r"
    `out` is `mut`, so it cannot be used before `tiles`
     --> test.tile:3:13
      |
    3 |     let y = out[0, 0]
      |             ^^^^^^^^^
      |
      = help: each iteration may run this code, while others already write
    ");
}

#[test]
fn types() {
    assert_snapshot!(body("out[0, :] = a[0, :] * 2"), @r"
    expected `[8] bf16`, found `[8] f32`
     --> test.tile:3:17
      |
    3 |     out[0, :] = a[0, :] * 2
      |     ---------   ^^^^^^^^^^^
      |     |
      |     this is `[8] bf16`
      |
      = help: a conversion that can lose something is written out: `bf16(...)`
    ");
    assert_snapshot!(body("out[0, 0] = a[0, :]"), @r"
    expected `bf16`, found `[8] bf16`
     --> test.tile:3:17
      |
    3 |     out[0, 0] = a[0, :]
      |     ---------   ^^^^^^^
      |     |
      |     this is `bf16`
      |
      = help: shapes line up at their last axes, and only an axis that is missing or 1 long is repeated
    ");
    assert_snapshot!(body("var y = 0\n    y += 0.5"), @r"
    expected `i32`, found `f32`
     --> test.tile:4:10
      |
    4 |     y += 0.5
      |     -    ^^^
      |     |
      |     this is `i32`
      |
      = help: a variable keeps its first type; to hold this, declare it with `: f32`
    ");
    assert_snapshot!(body("let y = a[span(0, 4), :] + iota(4)"), @r"
    the shapes [4, 8] and [4] do not match
     --> test.tile:3:30
      |
    3 |     let y = a[span(0, 4), :] + iota(4)
      |             ---------------- ^ ------- [4] i32
      |             |
      |             [4, 8] bf16
      |
      = help: shapes line up at their last axes; `x[:, None]` adds an axis to repeat along
    ");
    assert_snapshot!(body("let x = a[span(0, 4), :]\n    let y = x @ x"), @r"
    `@` takes [M, K] and [K, N], but K is 8 and 4 here
     --> test.tile:4:15
      |
    4 |     let y = x @ x
      |             - ^ - [4, 8] bf16
      |             |
      |             [4, 8] bf16
      |
      = help: transpose the right side with `.T`
    ");
    assert_snapshot!(body("let x = a[span(0, 4), :]\n    let y = (x * 2) @ x.T"), @r"
    `@` takes one float type on both sides, or `i8`
     --> test.tile:4:21
      |
    4 |     let y = (x * 2) @ x.T
      |             ------- ^ --- [8, 4] bf16
      |             |
      |             [4, 8] f32
      |
      = help: cast a side, as in `bf16(x)`; the sums of floats are `f32` whatever the type
    ");
    assert_snapshot!(body("let y = a[0, 0] % 2"), @r"
    `%` takes integers
     --> test.tile:3:21
      |
    3 |     let y = a[0, 0] % 2
      |             ------- ^ - i32
      |             |
      |             bf16
    ");
    assert_snapshot!(body("if a[0, :] > 0 { }"), @r"
    expected a scalar condition, found a `[8] bool` tile
     --> test.tile:3:8
      |
    3 |     if a[0, :] > 0 { }
      |        ^^^^^^^^^^^
      |
      = help: choose element by element with `where(condition, a, b)`
    ");
    assert_snapshot!(body("let y = if M > 0 { iota(2) } else { iota(3) }"), @r"
    this `if` cannot choose between a `[2] i32` tile and a `[3] i32` tile
     --> test.tile:3:16
      |
    3 |     let y = if M > 0 { iota(2) } else { iota(3) }
      |                ^^^^^ this is not known until run time
      |
      = help: its sides must give numbers, or tiles whose shapes match
    ");
    assert_snapshot!(body("let y = max(a[0, :], 1)"), @r"
    there is no axis 1 in a value of 1 axis
     --> test.tile:3:26
      |
    3 |     let y = max(a[0, :], 1)
      |                          ^
      |
      = help: `max(x, axis)` and `min` reduce a tile; `maximum(a, b)` and `minimum` compare two values
    ");
    assert_snapshot!(body("let y = iota(M)"), @r"
    expected an integer that is known at compile time, found a run-time `i32`
     --> test.tile:3:18
      |
    3 |     let y = iota(M)
      |                  ^
    ");
    assert_snapshot!(body("for k in range(K by 4) { let y = k + 1 }"), @r"
    expected a number or a tile, found a span
     --> test.tile:3:38
      |
    3 |     for k in range(K by 4) { let y = k + 1 }
      |                                      ^
      |
      = help: `positions(s)` is a span's tile of positions, and `s.start` the first
    ");
    assert_snapshot!(body("static_assert(K % 16 == 0, \"K must be a multiple of 16\")"), @r#"
    K must be a multiple of 16
     --> test.tile:3:19
      |
    3 |     static_assert(K % 16 == 0, "K must be a multiple of 16")
      |                   ^^^^^^^^^^^ this is false
      |
      = help: here K=8
    "#);
}

#[test]
fn views() {
    assert_snapshot!(body("let y = a[0]"), @r"
    `a` has 2 axes, but 1 index here
     --> test.tile:3:13
      |
    3 |     let y = a[0]
      |             ^^^^
      |
      = help: it is declared as `a: [M, K] bf16`
    ");
    assert_snapshot!(body("let y = a[:, 0]"), @r"
    `:` needs a static axis, but `M` is `dyn`
     --> test.tile:3:15
      |
    3 |     let y = a[:, 0]
      |               ^
      |
      = help: a tile's shape is compiled in; loop with `range(M by 1024)`
    ");
    assert_snapshot!(body("let y = a[0, 1.5]"), @r"
    expected an index (an integer, a span or a tile of integers), found `1.5`
     --> test.tile:3:18
      |
    3 |     let y = a[0, 1.5]
      |                  ^^^
    ");
    assert_snapshot!(body("a[0, 0] = 1"), @r"
    `a` cannot be written
     --> test.tile:3:5
      |
    3 |     a[0, 0] = 1
      |     ^^^^^^^
      |
      = help: declare it as `a: mut [M, K] bf16`
    ");
    assert_snapshot!(body("let y = bias[0]"), @r"
    the optional tensor `bias` is not given
     --> test.tile:3:13
      |
    3 |     let y = bias[0]
      |             ^^^^^^^
      |
      = help: use it inside `if has(bias) { ... }`
    ");
    assert_snapshot!(body("let y = a[0, :][8]"), @r"
    this reaches outside an axis of 8, from position 8
     --> test.tile:3:21
      |
    3 |     let y = a[0, :][8]
      |                     ^
      |
      = help: positions count from 0, and never from the end
    ");
}

#[test]
fn calls() {
    assert_snapshot!(file("fn inner(x) { x.T }\nfn outer(x) { inner(x) }\nkernel k(x: [4] f32) {\n    let y = outer(x[:])\n}"), @r"
    expected a tile of 2 axes before `.T`, found a `[4] f32` tile
     --> test.tile:1:15
      |
    1 | fn inner(x) { x.T }
      |               ^
    2 | fn outer(x) { inner(x) }
      |               -------- in this call
    3 | kernel k(x: [4] f32) {
    4 |     let y = outer(x[:])
      |             ----------- in this call
      |
      = help: for other ranks there are `x[:, None]` and `transpose(x, [0, 2, 1])`
    ");
    assert_snapshot!(body("let y = softmax(a[0, :], 2)"), @r"
    there is no axis 2 in a value of 1 axis
     --> test.tile:3:13
      |
    3 |     let y = softmax(a[0, :], 2)
      |             ^^^^^^^^^^^^^^^^^^^ in this call of `softmax`
    ");
}

#[test]
fn a_refusal_shows_its_line() {
    let module = Module::parse("test.tile", "kernel k(x: mut [4] f32) {\r\n\tx[:] = 1\r\n}").unwrap();
    assert_snapshot!(module.explain(Some(Line(2)), "this tile is too large"), @r"
    this tile is too large
     --> test.tile:2:2
      |
    2 |     x[:] = 1
      |     ^^^^^^^^
    ");
    assert_snapshot!(module.explain(Some(Line(9)), "too many warps"), @"test.tile: too many warps");
}

#[test]
fn imports() {
    assert!(file("use format\nkernel k() { }").contains("the library has no `format` to use"));
    assert!(file("use formats\nconst PACK = 2\nkernel k() { }").contains("`PACK` is declared twice"));
    // The fault is inside the library's function, and is shown where the user's file calls it.
    let inside = file("use formats\nuse formats\nkernel k() {\n    let k = slice(1, 0)\n}");
    assert!(inside.contains("test.tile:4:13") && inside.contains("in this call of `slice`"), "{inside}");
}

#[test]
fn what_would_be_a_wrong_number_is_refused() {
    assert!(body("let y = 1\n    - 2").contains("does not continue"));
    assert!(compile_text("kernel k(out: mut [1] e4m3) { out[0] = 450 }").is_ok());
    assert!(file("kernel k(out: mut [1] e4m3) { out[0] = 1000 }").contains("e4m3"));
}

#[test]
fn what_triton_and_numpy_write_gets_our_spelling() {
    for (foreign, advice) in [
        ("x ** 2", "`pow(x, y)`"),
        ("~x", "`x ^ -1`"),
        ("sum(x, axis=0)", "`sum(x, 0)`"),
        ("tl.arange(0, 4)", "`iota(LENGTH)`"),
        ("squeeze(x)", "`x[:, 0]`"),
        ("tl.flip(x)", "`x[:, LENGTH - 1 - iota(LENGTH)]`"),
        ("cumprod(x, 0)", "`scan(x, axis, times)`"),
        ("interleave(x, x)", "`reshape(stack((a, b), -1), [ROWS, -1])`"),
        ("multiple_of(x, 16)", "`start / 16 * 16`"),
        ("atomic_or(x, 1)", "`while` around `atomic_cas`"),
        ("expm1(x)", "`exp(x) - 1`"),
        ("rand4x(1, x)", "`philox(seed, offset)`"),
    ] {
        let error = body(&format!("let x = a[0, :]; let y = {foreign}"));
        assert!(error.split_once("= help: ").is_some_and(|(_, help)| help.contains(advice)), "{error}");
    }
}
