//! Bounds on the errors of a scan that works in chunks.
//!
//! A result is the state's product with one vector. Carried backwards through the recurrence, that vector gives the
//! exact weight with which each earlier rounding reaches the result. So an error fades as the state forgets, and the
//! bound does not grow with the length of a sequence where the error cannot.
//!
//! A chunk may round these to the type of its operands: the state that it starts from, where that meets a key or a
//! query; each token's residual, which is the part of its value that this state does not give; and the weights of a
//! residual in the chunk's outputs and in its last state. On the way to those weights, the delta rule may round with
//! three more bits.

use super::scan::{Token, add_scaled, dot};
use crate::bounds::{F32, independent, rounding};
use tilewright_ir::Elem;

const CHUNK: usize = 64;
/// The relative error of a gate: what the language documents for an `exp` of up to 80, and for three small ones.
const GATE: f64 = 1e-5 + 3.0 * 2e-6;
/// After a decay with this logarithm, nothing that `f32` can hold is left.
const FORGOTTEN: f64 = -200.0;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Target {
    Output,
    State,
}

struct Chunk {
    state: Vec<f64>,
    /// The lengths of that state's rows.
    lengths: Vec<f64>,
    /// The logarithm of the decay so far.
    log: f64,
    /// The largest squared product of two of its keys.
    likeness: f64,
    writes: Vec<Write>,
}

/// What a token did to the state.
struct Write {
    residual: Vec<f64>,
    /// What was added to each row, as a multiple of the key.
    updates: Vec<f64>,
    /// What the chunk's later tokens have left of its key, decay aside.
    key: Vec<f64>,
    /// The logarithm of the decay from the chunk's start to it.
    log: f64,
}

/// The tokens of one head so far.
pub(super) struct History<'a> {
    tokens: &'a [Token],
    operands: Elem,
    is_delta: bool,
    chunks: Vec<Chunk>,
}

fn square(x: f64) -> f64 {
    x * x
}

/// The sum of a function of the products of two vectors' elements.
fn over_products(a: &[f64], b: &[f64], function: impl Fn(f64) -> f64) -> f64 {
    a.iter().zip(b).map(|(a, b)| function(a * b)).sum()
}

impl<'a> History<'a> {
    pub fn new(tokens: &'a [Token], operands: Elem, is_delta: bool) -> History<'a> {
        History { tokens, operands, is_delta, chunks: Vec::new() }
    }

    pub fn begin_token(&mut self, state: &[f64]) {
        if self.chunks.last().is_none_or(|chunk| chunk.writes.len() == CHUNK) {
            let lengths = state.chunks(self.tokens[0].key.len()).map(|row| dot(row, row).sqrt()).collect();
            self.chunks.push(Chunk { state: state.to_vec(), lengths, log: 0.0, likeness: 0.0, writes: Vec::new() });
        }
    }

    pub fn end_token(&mut self, updates: Vec<f64>) {
        let tokens = &self.tokens[(self.chunks.len() - 1) * CHUNK..];
        let chunk = self.chunks.last_mut().expect("a token has begun");
        let token = &tokens[chunk.writes.len()];
        chunk.log += token.log;
        let mut residual = token.value.clone();
        if self.is_delta {
            let (rows, fade) = (chunk.state.chunks(token.key.len()), chunk.log.exp());
            residual.iter_mut().zip(rows).for_each(|(value, row)| *value -= fade * dot(row, &token.key));
            for (write, earlier) in chunk.writes.iter_mut().zip(tokens) {
                let erased = token.strength * dot(&write.key, &token.key);
                add_scaled(&mut write.key, -erased, &token.key);
                chunk.likeness = chunk.likeness.max(square(dot(&earlier.key, &token.key)));
            }
        }
        chunk.writes.push(Write { residual, updates, key: token.key.clone(), log: chunk.log });
    }

    /// For each row of the present state, a bound on the error of its product with `vector`.
    pub fn bounds(&self, vector: &[f64], target: Target) -> Vec<f64> {
        let rows = self.tokens[0].value.len();
        let mut errors = Errors { squares: vec![0.0; rows], sums: vec![0.0; rows] };
        let (mut vector, mut log) = (vector.to_vec(), 0.0_f64);
        for (number, chunk) in self.chunks.iter().enumerate().rev() {
            let own = if number + 1 == self.chunks.len() { target } else { Target::State };
            self.add_chunk(number, own, &mut vector, log.exp(), &mut errors);
            log += chunk.log;
            if log < FORGOTTEN {
                break;
            }
        }
        errors.squares.into_iter().zip(errors.sums).map(|(squares, sum)| independent(squares) + sum).collect()
    }

    /// Adds the errors that a chunk makes in the product of `vector` with its last state, or in the output for that
    /// query, which have since decayed by `since`. Carries `vector` to the chunk's start.
    fn add_chunk(&self, number: usize, target: Target, vector: &mut [f64], since: f64, errors: &mut Errors) {
        let (chunk, last, keys) = (&self.chunks[number], vector.to_vec(), vector.len());
        let tokens = &self.tokens[number * CHUNK..][..chunk.writes.len()];
        let (unit, least) = (rounding(self.operands, 1.0), rounding(self.operands, 0.0));
        // A sum over the channels and one over the chunk, and the norms and scales around them.
        let sums = F32 * (2.0 * (keys as f64).sqrt() + 2.0 * (tokens.len() as f64).sqrt() + 16.0);

        // Each key's product with the vector as it is at that token, and the magnitude of that product's terms.
        let mut meetings = vec![(0.0, 0.0); tokens.len()];
        for (meeting, token) in meetings.iter_mut().zip(tokens).rev() {
            *meeting = (dot(&token.key, vector), over_products(&token.key, vector, f64::abs));
            if self.is_delta {
                add_scaled(vector, -token.strength * meeting.0, &token.key);
            }
        }
        // An error in the triangular inverse reaches the result through a key's product with the vector, and one in a
        // product of two keys through the later one's weight.
        let weights: f64 = tokens.iter().zip(&meetings).map(|(token, it)| square(token.strength * it.0)).sum();
        let reach = tokens.iter().map(|it| square(dot(&it.key, &last))).fold(0.0, f64::max) + chunk.likeness * weights;
        let underflow = square(least * since) * if target == Target::Output { 1.0 } else { dot(&last, &last) };

        for ((token, write), &(along, terms)) in tokens.iter().zip(&chunk.writes).zip(&meetings) {
            let (age, strength) = (write.log - chunk.log, token.strength);
            let fade = since * (-age).exp();
            // The squared weights of the roundings that scale with the residual.
            let rounded = match (self.is_delta, target) {
                (false, _) => square(along),
                (true, Target::Output) => 2.0 * square(along),
                (true, Target::State) => square(along) + over_products(&write.key, &last, square),
            };
            let fine = if self.is_delta { square(unit / 8.0 * fade) * reach } else { 0.0 };
            // The inverse and the corners that it is made from are rounded, and a row of either has a squared length of
            // at most 2.
            let of_residual = square(strength) * (square(unit * fade) * rounded + 4.0 * fine) + underflow;
            let relative = fade * (GATE * (1.0 + age) * along.abs() + sums * terms);
            let known = if self.is_delta { write.log.exp() * (1.0 - write.log) } else { 0.0 };
            for row in 0..token.value.len() {
                let (residual, update) = (write.residual[row], write.updates[row]);
                errors.squares[row] += of_residual * square(residual) + fine * square(update);
                errors.squares[row] += square(least * since * along);
                let size = strength * (token.value[row].abs() + known * chunk.lengths[row]);
                errors.sums[row] += relative * (size + if self.is_delta { update.abs() } else { 0.0 });
            }
        }

        // The part of the old state that only decays into the new one is not rounded.
        let (fade, mut rounded) = (since * chunk.log.exp(), vector.to_vec());
        if target == Target::State {
            add_scaled(&mut rounded, -1.0, &last);
        }
        for (row, old) in chunk.state.chunks(keys).enumerate() {
            let lost = square(unit) * over_products(old, &rounded, square) + square(least) * dot(&rounded, &rounded);
            errors.squares[row] += square(fade) * lost;
            errors.sums[row] += fade * (sums - GATE * chunk.log) * over_products(old, &last, f64::abs);
        }
    }
}

/// For each row of a state, the sum of the squared bounds of independent roundings, and the sum of the other errors'.
struct Errors {
    squares: Vec<f64>,
    sums: Vec<f64>,
}
