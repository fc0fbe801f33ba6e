//! `no-modulo-offsets`: no remainder that differs from lane to lane reaches an address.
//!
//! ```text
//! x % 64              =>  x & 63
//! (start + iota) % n  =>  x = start % n + iota;  where(x >= n, x - n, x)
//! ```
//!
//! Where `n` may be shorter than the tile, its multiples by powers of two are taken off first. Any other remainder, such
//! as that of a loaded index or by an argument, takes one such step for each bit. The result is the same for every
//! input: negative numbers, sums that wrap around, and `n` of 0.

use crate::analysis::dependence::Dependents;
use crate::edit::rebuild_all;
use tilewright_ir::BinaryOp::{Add, And, Div, Max, Mul, Rem, Shl, Shr, Sub, UDiv, URem, Xor};
use tilewright_ir::{Builder, CompareOp, Elem, Fact, Facts, Inst, Kernel, MAX_DIM, Op, Value};

/// Past this many subtractions, what is known of an index saves little.
const MOST_STEPS: u32 = 12;
const MOST_TERMS: usize = 64;

pub fn rewrite(kernel: &mut Kernel) {
    let (facts, wrapped) = (Facts::of(kernel), wrapped_indices(kernel));
    rebuild_all(kernel, kernel.body, |b, inst| {
        if let Some(&(_, [index, period])) = wrapped.iter().find(|(it, _)| *it == inst) {
            let op = unwrapped(b, &facts, index, period).unwrap_or_else(|| bit_by_bit(b, index, period));
            b.kernel.insts[inst].op = op;
        }
        b.append(inst);
    });
}

pub fn holds(kernel: &Kernel) -> bool {
    wrapped_indices(kernel).is_empty()
}

/// The remainders of tiles on which the index of some view depends, each with its operands.
fn wrapped_indices(kernel: &Kernel) -> Vec<(Inst, [Value; 2])> {
    let indices: Vec<Value> = kernel.ops(kernel.body).filter_map(Op::view).flat_map(|view| view.operands()).collect();
    let giving_address = |inst: Inst| {
        let operands = remainder(kernel, &kernel.insts[inst].op).filter(|&[index, _]| !kernel.ty(index).is_scalar())?;
        let dependents = Dependents::of(kernel, kernel.insts[inst].results.clone());
        indices.iter().any(|&index| dependents.contain(index)).then_some((inst, operands))
    };
    kernel.walk(kernel.body).into_iter().filter_map(giving_address).collect()
}

/// The operands of `x % n`, or of `x - x / n * n`, which LLVM would turn into it.
fn remainder(kernel: &Kernel, op: &Op) -> Option<[Value; 2]> {
    match *op {
        Op::Binary(Rem | URem, index, period) => Some([index, period]),
        Op::Binary(Sub, index, product) if !kernel.ty(index).elem.is_float() => {
            let &Op::Binary(Mul, x, y) = kernel.op_of(product)? else { return None };
            let divides = |quotient, period| matches!(kernel.op_of(quotient), Some(&Op::Binary(Div | UDiv, a, b)) if (a, b) == (index, period));
            [(x, y), (y, x)]
                .into_iter()
                .find(|&(quotient, period)| divides(quotient, period))
                .map(|(_, period)| [index, period])
        }
        _ => None,
    }
}

/// The scalar of which a tile is a broadcast.
fn uniform(kernel: &Kernel, tile: Value) -> Option<Value> {
    match kernel.op_of(tile)? {
        Op::Broadcast { value, axes } if axes.is_empty() => Some(*value),
        _ => None,
    }
}

/// The last operation of `index % period` without a remainder, if the facts allow one of few steps.
fn unwrapped(b: &mut Builder, facts: &Facts, index: Value, period: Value) -> Option<Op> {
    if b.ty(index).elem != Elem::I32 {
        return None;
    }
    let (size, shape) = (facts.get(period), b.ty(index).shape);
    if let Some(size) = size.known().filter(|&size| size > 0 && size.count_ones() == 1) {
        return Some(Op::Binary(And, index, b.splat(size as i32 - 1, &shape)));
    }
    if size.min < 0 || size.max > MAX_DIM.into() {
        return None;
    }
    let steps = |quotient: i64| Some(i64::BITS - quotient.leading_zeros()).filter(|&steps| steps <= MOST_STEPS);
    let least = size.min.max(1);
    let direct = Some(facts.get(index)).filter(|index| index.min >= 0).and_then(|index| steps(index.max / least));
    let (mut rest, steps) = match (direct, Terms::of(b.kernel, facts, index), uniform(b.kernel, period)) {
        (Some(steps @ ..=1), ..) => (index, steps),
        (_, Some(terms), Some(period)) => {
            (terms.reduced(b, index, period), steps((least - 1 + terms.farthest) / least)?)
        }
        _ => (index, direct?),
    };
    for step in (0..steps.cast_signed()).rev() {
        let (high, multiple) = (b.binary_const(Shr, rest, step), b.binary_const(Shl, period, step));
        let (fits, less) = (b.compare(CompareOp::Le, period, high), b.binary(Sub, rest, multiple));
        rest = b.select(fits, less, rest);
    }
    Some(Op::Bitcast(rest))
}

/// The last operation of `index % period` as a long division, for any integers.
fn bit_by_bit(b: &mut Builder, index: Value, period: Value) -> Op {
    let ty = b.ty(index);
    let number = |b: &mut Builder, number: u32| {
        let number = b.constant(number.cast_signed());
        let number = b.cast(number, ty.elem);
        b.broadcast(number, &[], &ty.shape)
    };
    let bits = 8 * ty.elem.bytes() - 1;
    let [zero, one, last] = [0, 1, bits].map(|it| number(b, it));
    // The least integer has no magnitude, but one less than that is right once it has wrapped.
    let negated = b.binary(Sub, zero, period);
    let size = b.binary(Max, period, negated);
    let most = b.binary(Sub, size, one);
    // A negative index is complemented, and its remainder counts down from the size.
    let sign = b.binary(Shr, index, last);
    let mut rest = b.binary(Xor, index, sign);
    for step in (0..bits).rev() {
        let step = number(b, step);
        let (high, multiple) = (b.binary(Shr, rest, step), b.binary(Shl, size, step));
        let (fits, less) = (b.compare(CompareOp::Lt, most, high), b.binary(Sub, rest, multiple));
        rest = b.select(fits, less, rest);
    }
    let (rest, top) = (b.binary(Xor, rest, sign), b.binary(And, size, sign));
    let rest = b.binary(Add, rest, top);
    // A remainder has the sign of the period.
    let (is_negative, is_left) = (b.compare(CompareOp::Lt, period, zero), b.compare(CompareOp::Ne, rest, zero));
    Op::Select(b.binary(And, is_negative, is_left), b.binary(Add, rest, period), rest)
}

/// An index as a sum of scalars, and of tiles of numbers that are not negative.
#[derive(Default)]
struct Terms {
    scalars: Vec<Value>,
    subtracted: Vec<Value>,
    /// The most that the tiles add up to.
    farthest: i64,
    may_wrap: bool,
}

impl Terms {
    fn of(kernel: &Kernel, facts: &Facts, index: Value) -> Option<Terms> {
        let (mut terms, mut left) = (Terms::default(), vec![index]);
        // Values can be shared, so a sum can have far more terms than operations.
        for _ in 0..MOST_TERMS {
            let Some(term) = left.pop() else { break };
            match (uniform(kernel, term), kernel.op_of(term)) {
                (Some(scalar), _) => terms.scalars.push(scalar),
                (_, Some(&Op::Binary(Add, x, y))) => left.extend([x, y]),
                (_, Some(&Op::Binary(Sub, x, y))) if let Some(scalar) = uniform(kernel, y) => {
                    terms.subtracted.push(scalar);
                    left.push(x);
                }
                _ => terms.farthest += Some(facts.get(term)).filter(|fact| fact.min >= 0)?.max,
            }
        }
        let sum = |scalars: &[Value], end: fn(Fact) -> i64| scalars.iter().map(|&it| end(facts.get(it))).sum::<i64>();
        let least = sum(&terms.scalars, |fact| fact.min) - sum(&terms.subtracted, |fact| fact.max);
        let most = sum(&terms.scalars, |fact| fact.max) - sum(&terms.subtracted, |fact| fact.min);
        terms.may_wrap = least < i32::MIN.into() || most + terms.farthest > i32::MAX.into();
        left.is_empty().then_some(terms)
    }

    /// What has the same remainder as `index`, and is less than `period + farthest`.
    fn reduced(&self, b: &mut Builder, index: Value, period: Value) -> Value {
        let (shape, zero) = (b.ty(index).shape, b.constant(0));
        let counted_from = |b: &mut Builder, start: Value| {
            let [start, first] = [start, b.binary(Rem, start, period)].map(|scalar| b.broadcast(scalar, &[], &shape));
            let offsets = b.binary(Sub, index, start);
            (start, b.binary(Add, first, offsets))
        };
        let start = self.scalars.iter().fold(zero, |sum, &scalar| b.binary(Add, sum, scalar));
        let start = self.subtracted.iter().fold(start, |sum, &scalar| b.binary(Sub, sum, scalar));
        let (start, rest) = counted_from(b, start);
        if !self.may_wrap {
            return rest;
        }
        // Past the wrap, the positions count on from the least integer.
        let (least, has_wrapped) = (b.constant(i32::MIN), b.compare(CompareOp::Lt, index, start));
        let (_, beyond) = counted_from(b, least);
        b.select(has_wrapped, beyond, rest)
    }
}
