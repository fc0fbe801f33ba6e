//! The tile level.

use crate::{assert_fault, run, span, tensor};
use tilewright_ir::{BinaryOp, Builder, Bytes, CompareOp, Elem, Index, Kernel, Line, Op, ReduceOp, Tensor, Trial};
use tilewright_ir::{Type, Value, View, interpret, verify};

const INT: Type = Type::scalar(Elem::I32);
const X: [i32; 6] = [1, 2, 3, 4, 5, 6];

/// A kernel of `tiles` tiles over `x: [2, 3] i32` and `out: mut [length] i32`.
fn kernel(tiles: i32, length: u32, fill: impl FnOnce(&mut Builder, Value, [Tensor; 2])) -> Kernel {
    let mut kernel = Kernel::new("test");
    let x = tensor(&mut kernel, "x", Elem::I32, &[2, 3], false);
    let out = tensor(&mut kernel, "out", Elem::I32, &[length], true);
    let body = kernel.body;
    let mut b = Builder::new(&mut kernel, body);
    let counts = vec![b.constant(tiles)];
    let body = b.nest(&[INT], |b, index| {
        fill(b, index[0], [x, out]);
        vec![]
    });
    b.effect(Op::Tiles { counts, body });
    kernel
}

/// A kernel that stores the `length` elements of a function of all of `x`.
fn function(length: u32, apply: impl FnOnce(&mut Builder, Value, Tensor) -> Value) -> Kernel {
    kernel(1, length, |b, zero, [x, out]| {
        let all = b.load(View::new(x, vec![span(zero, 2), span(zero, 3)]));
        let result = apply(b, all, x);
        let result = b.cast(result, Elem::I32);
        let flat = b.value(Op::Reshape(result), Type::tile(Elem::I32, &[length]));
        b.effect(Op::Store(View::new(out, vec![span(zero, length)]), flat));
    })
}

#[track_caller]
fn check(expected: &[i32], apply: impl FnOnce(&mut Builder, Value, Tensor) -> Value) {
    let kernel = function(expected.len() as u32, apply);
    assert_eq!(run(&kernel, &[&X, &vec![-7; expected.len()]], Trial::default()).unwrap(), expected);
}

#[test]
fn rearranges_reduces_and_scans() {
    check(&[1, 4, 2, 5, 3, 6], |b, x, _| b.transpose(x, &[1, 0]));
    check(&[1, 2, 3, 1, 2, 3, 4, 5, 6, 4, 5, 6], |b, x, _| b.broadcast(x, &[0, 2], &[2, 2, 3]));
    check(&[1, 1, 4, 4, 2, 2, 5, 5, 3, 3, 6, 6], |b, x, _| {
        let deep = b.broadcast(x, &[0, 1], &[2, 3, 2]);
        b.transpose(deep, &[1, 0, 2])
    });
    check(&[5, 7, 9], |b, x, _| b.reduce(ReduceOp::Sum, x, 0));
    check(&[3, 6], |b, x, _| b.reduce(ReduceOp::Max, x, 1));
    check(&[1, 2, 3, 5, 7, 9], |b, x, _| b.value(Op::Scan { value: x, axis: 0 }, b.ty(x)));
    check(&[1, 3, 6, 4, 9, 15], |b, x, _| b.value(Op::Scan { value: x, axis: 1 }, b.ty(x)));
}

#[test]
fn multiplies_and_keeps_the_nan_of_zero_times_infinity() {
    check(&[15, 33, 33, 78], |b, x, _| {
        let a = b.cast(x, Elem::Bf16);
        let (turned, acc) = (b.transpose(a, &[1, 0]), b.splat(1.0, &[2, 2]));
        b.value(Op::Dot { a, b: turned, acc }, b.ty(acc))
    });
    check(&[1], |b, _, _| {
        let (zero, infinity) = (b.splat(0.0, &[1, 1]), b.splat(f32::INFINITY, &[1, 1]));
        let product = b.value(Op::Dot { a: zero, b: infinity, acc: zero }, b.ty(zero));
        b.compare(CompareOp::Ne, product, product)
    });
}

#[test]
fn reads_zero_out_of_bounds() {
    check(&[0, 0, 0, 0, 1, 2, 0, 4, 5], |b, _, x| {
        let start = b.constant(-1);
        b.load(View::new(x, vec![span(start, 3), span(start, 3)]))
    });
    check(&[5, 0, 0], |b, _, x| {
        let (one, two) = (b.constant(1), b.constant(2));
        b.load(View::new(x, vec![Index::At(one), Index::Span { start: one, len: 3, end: Some(two) }]))
    });
    check(&[2, 3, 0, 0, 0, 0], |b, all, x| {
        let zero = b.constant(0);
        b.load(View::new(x, vec![Index::At(zero), Index::Gather(all)]))
    });
}

/// `(p, q) = (q, p + q)` from `(x, x)`, which a loop that assigned its values one by one would get wrong.
fn fibonacci(b: &mut Builder, x: Value, trips: i32) -> Value {
    let (count, ty) = (b.constant(trips), b.ty(x));
    let body = b.nest(&[INT, ty.clone(), ty.clone()], |b, p| vec![b.binary(BinaryOp::Add, p[1], p[2]), p[1]]);
    b.inst(Op::For { count, init: vec![x, x], body }, &[ty.clone(), ty])[1]
}

#[test]
fn carries_values_through_loops() {
    check(&X.map(|x| 5 * x), |b, x, _| fibonacci(b, x, 4));
    check(&X, |b, x, _| fibonacci(b, x, -3));
}

#[test]
fn visits_every_tile_once_in_a_seeded_order() {
    let kernel = kernel(7, 8, |b, tile, [_, out]| {
        let (counter, one) = (b.constant(7), b.constant(1));
        let turn =
            b.value(Op::Atomic(View::new(out, vec![Index::At(counter)]), one, tilewright_ir::AtomicOp::Add), INT);
        b.effect(Op::Store(View::new(out, vec![Index::At(turn)]), tile));
    });
    let order = |seed| run(&kernel, &[&X, &[0; 8]], Trial { seed, ..Trial::default() }).unwrap();
    let mut sorted = order(1);
    sorted.sort_unstable();
    assert_eq!(sorted, [0, 1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(order(1), order(1));
    assert!((2..6).any(|seed| order(seed) != order(1)));
}

#[test]
fn reports_races_between_tiles() {
    let at = |tensor, index| View::new(tensor, vec![Index::At(index)]);
    let both_write = kernel(2, 2, |b, tile, [_, out]| {
        let one = b.constant(1);
        b.effect(Op::Store(at(out, one), tile));
    });
    let reads_the_other = kernel(2, 2, |b, tile, [_, out]| {
        let other = b.binary_const(BinaryOp::Xor, tile, 1);
        let value = b.load(at(out, other));
        b.effect(Op::Store(at(out, tile), value));
    });
    assert_fault(run(&both_write, &[&X, &[0; 2]], Trial::default()), "touch `out[1]`");
    assert_fault(run(&reads_the_other, &[&X, &[0; 2]], Trial::default()), "a race");
    run(&both_write, &[&X, &[0; 2]], Trial { races: false, ..Trial::default() }).unwrap();
}

#[test]
fn refuses_memory_that_does_not_suit_the_kernel() {
    let kernel = function(6, |_, x, _| x);
    assert_fault(run(&kernel, &[&X], Trial::default()), "takes 2 tensors");
    assert_fault(run(&kernel, &[&X, &X[1..]], Trial::default()), "`out` is [6] i32, but has 20 bytes");
    let mut read_only = [Bytes::Read(&[0; 24]), Bytes::Read(&[0; 24])];
    assert_fault(interpret(&kernel, &mut read_only, &[], &Trial::default()), "`out` must be writable");
}

#[test]
fn the_verifier_names_the_broken_rule() {
    let broken =
        |reason, make: fn(&mut Builder, Value, Tensor) -> Value| assert_fault(verify(&function(6, make)), reason);
    broken("is used where it is not defined", |b, x, _| {
        let (mut inner, condition) = (x, b.constant(true));
        b.when(condition, |b| inner = b.binary(BinaryOp::Add, x, x));
        inner
    });
    broken("an operand is i32 where [2, 3] i32 is needed", |b, x, _| {
        let one = b.constant(1);
        b.binary(BinaryOp::Add, x, one)
    });
    broken("no such arithmetic on f16", |b, x, _| {
        let half = b.cast(x, Elem::F16);
        b.binary(BinaryOp::Add, half, half)
    });
    broken("its results should be ([3, 2] i32)", |b, x, _| {
        b.value(Op::Transpose { value: x, axes: vec![1, 0] }, b.ty(x))
    });
    broken("do not permute", |b, x, _| b.value(Op::Transpose { value: x, axes: vec![1, 1] }, b.ty(x)));
    broken("does not broadcast", |b, x, _| b.broadcast(x, &[0, 1], &[3, 2]));
    broken("has no such axis", |b, x, _| b.value(Op::Scan { value: x, axis: 2 }, b.ty(x)));
    broken("belongs to the scheduled level", |b, x, _| b.value(Op::Convert(x), b.ty(x)));
    broken("its region yields () instead of ([2, 3] i32)", |b, x, _| {
        let (count, body) = (b.constant(1), b.nest(&[INT, b.ty(x)], |_, _| vec![]));
        b.value(Op::For { count, init: vec![x], body }, b.ty(x))
    });
    broken("only a kernel's last instruction", |b, x, _| {
        let body = b.nest(&[], |_, _| vec![]);
        b.effect(Op::Tiles { counts: vec![], body });
        x
    });
    broken("`x` is not mutable, at `store x[0..+2, 0..+3], %1` (line 9)", |b, all, x| {
        let zero = b.constant(0);
        b.line = Line(9);
        b.effect(Op::Store(View::new(x, vec![span(zero, 2), span(zero, 3)]), all));
        all
    });
    assert_fault(verify(&Kernel::new("empty")), "must end in `tiles`");
}

#[test]
fn nothing_before_the_tiles_may_read_what_they_write() {
    let mut kernel = function(6, |_, x, _| x);
    let (body, out) = (kernel.body, kernel.tensors.keys().next_back().unwrap());
    let mut b = Builder::new(&mut kernel, body);
    let zero = b.constant(0);
    b.load(View::new(out, vec![Index::At(zero)]));
    kernel.regions[body].insts.rotate_right(2);
    assert_fault(verify(&kernel), "touched before `tiles`");
}

#[test]
fn prints() {
    let kernel = function(6, |b, x, _| {
        let (sum, condition) = (fibonacci(b, x, 4), b.constant(true));
        let then = b.nest(&[], |b, _| vec![b.binary_const(BinaryOp::Shl, sum, 2)]);
        let otherwise = b.nest(&[], |_, _| vec![x]);
        b.value(Op::If { condition, then, otherwise }, b.ty(x))
    });
    insta::assert_snapshot!(kernel);
}
