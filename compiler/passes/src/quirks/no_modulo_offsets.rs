//! `no-modulo-offsets`: no remainder that differs from lane to lane reaches an address.
//!
//! ```text
//! x % 64              =>  x & 63
//! (start + iota) % n  =>  x = start % n + iota;  where(x >= n, x - n, x)
//! ```
//!
//! Where `n` may be shorter than the tile, its multiples by powers of two are taken off first. The result is the same
//! for every input: negative starts, sums that wrap around, and `n` of 0.

use crate::Refusal;
use crate::analysis::dependence::Dependents;
use crate::edit::rebuild_all;
use tilewright_ir::BinaryOp::{Add, And, Rem, Shl, Shr, Sub, URem};
use tilewright_ir::{Builder, CompareOp, Fact, Facts, Inst, Kernel, MAX_DIM, Op, Value};

/// Past this many subtractions, the rewrite would be a division by another name.
const MOST_STEPS: u32 = 12;
const MOST_TERMS: usize = 64;

pub fn rewrite(kernel: &mut Kernel) -> Result<(), Refusal> {
    let (facts, wrapped) = (Facts::of(kernel), wrapped_indices(kernel));
    let mut outcome = Ok(());
    rebuild_all(kernel, kernel.body, |b, inst| {
        if let Op::Binary(_, index, period) = b.kernel.insts[inst].op
            && wrapped.contains(&inst)
        {
            match unwrapped(b, &facts, index, period) {
                Some(op) => b.kernel.insts[inst].op = op,
                None => {
                    let reason = "the quirk `no-modulo-offsets` cannot rewrite this `%`, which gives an address: \
                                  write it as `(start + iota(..)) % n` with a size or a constant for `n`, or pass \
                                  `--no-quirk no-modulo-offsets`";
                    outcome = outcome.clone().and(Err(Refusal::at(b.line, reason)));
                }
            }
        }
        b.append(inst);
    });
    outcome
}

pub fn holds(kernel: &Kernel) -> bool {
    wrapped_indices(kernel).is_empty()
}

/// The remainders of tiles on which the index of some view depends.
fn wrapped_indices(kernel: &Kernel) -> Vec<Inst> {
    let indices: Vec<Value> = kernel.ops(kernel.body).filter_map(Op::view).flat_map(|view| view.operands()).collect();
    let gives_address = |inst: &Inst| match kernel.insts[*inst].op {
        Op::Binary(Rem | URem, index, _) if !kernel.ty(index).is_scalar() => {
            let dependents = Dependents::of(kernel, kernel.insts[*inst].results.clone());
            indices.iter().any(|&index| dependents.contain(index))
        }
        _ => false,
    };
    kernel.walk(kernel.body).into_iter().filter(gives_address).collect()
}

/// The scalar of which a tile is a broadcast.
fn uniform(kernel: &Kernel, tile: Value) -> Option<Value> {
    match kernel.op_of(tile)? {
        Op::Broadcast { value, axes } if axes.is_empty() => Some(*value),
        _ => None,
    }
}

/// The last operation of `index % period` without a remainder.
fn unwrapped(b: &mut Builder, facts: &Facts, index: Value, period: Value) -> Option<Op> {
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
