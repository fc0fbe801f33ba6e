//! The gated delta rule and Mamba-2, as plain recurrences that take one token at a time.

use super::scan_bounds::{History, Target};
use super::{Outcome, Run};
use crate::bounds::F32;
use crate::{Expected, Problem, Rows};
use rayon::prelude::*;
use tilewright_ir::Elem;

/// How many columns of a state are checked where only a sample of the tokens is.
const SAMPLED_COLUMNS: usize = 4;

/// What one head gets of one token. Mamba-2's C, B and x are the query, the key and the value.
pub(super) struct Token {
    pub query: Vec<f64>,
    pub key: Vec<f64>,
    pub value: Vec<f64>,
    /// The natural logarithm of the state's decay.
    pub log: f64,
    /// The factor with which it writes to the state.
    pub strength: f64,
}

pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub(super) fn add_scaled(to: &mut [f64], factor: f64, from: &[f64]) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to += factor * from);
}

fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// The token of row `row` for each head.
fn tokens(problem: &Problem, row: usize, is_delta: bool) -> Vec<Token> {
    let &[_, heads, values, keys] = problem.shape("states") else { unreachable!("a scan's states have four axes") };
    let own = |name: &str| problem.matrix(name).row(row);
    let (packed, steps) = if is_delta { (own("qkv"), own("a")) } else { (own("xbc"), own("dt")) };
    let (a_log, dt_bias) = (problem.matrix("a_log").row(0), problem.matrix("dt_bias").row(0));
    let groups = (packed.len() - heads * values) / keys / 2;
    let (b, number) = if is_delta { (own("b"), problem.number("scale")) } else { (vec![], problem.number("min_step")) };
    let token = |head: usize| {
        let (step, group) = (softplus(steps[head] + dt_bias[head]), head / (heads / groups));
        if is_delta {
            let unit = |place: usize, length: f64| {
                let vector = &packed[place * keys..][..keys];
                let factor = length / (dot(vector, vector) + 1e-6).sqrt();
                vector.iter().map(|x| x * factor).collect()
            };
            Token {
                query: unit(group, number),
                key: unit(groups + group, 1.0),
                value: packed[2 * groups * keys + head * values..][..values].to_vec(),
                log: -a_log[head].exp() * step,
                strength: 1.0 / (1.0 + (-b[head]).exp()),
            }
        } else {
            let vector = |place: usize| packed[heads * values + place * keys..][..keys].to_vec();
            let step = if step < number { number } else { step };
            Token {
                query: vector(groups + group),
                key: vector(group),
                value: packed[head * values..][..values].to_vec(),
                log: -a_log[head].exp() * step,
                strength: step,
            }
        }
    };
    (0..heads).map(token).collect()
}

/// One head's results for the rows that are asked for, and its final state.
fn run_head(problem: &Problem, run: &Run, head: usize, tokens: &[Token]) -> Outcome {
    let &[_, _, values, keys] = problem.shape("states") else { unreachable!("a scan's states have four axes") };
    let (elem, skip) = (problem.op.outputs()[0].elem, problem.optional("skip").map(|skip| skip[head]));
    let is_delta = skip.is_none();
    let mut state = run.state[head * values * keys..][..values * keys].to_vec();
    let operands = if problem.inputs.contains_key("query_starts") { elem } else { Elem::F32 };
    let (mut history, mut out) = (History::new(tokens, operands, is_delta), Vec::new());
    for (row, token) in run.rows.clone().zip(tokens) {
        history.begin_token(&state);
        let (fade, mut updates) = (token.log.exp(), Vec::new());
        for (channel, value) in state.chunks_mut(keys).zip(&token.value) {
            channel.iter_mut().for_each(|x| *x *= fade);
            let update = token.strength * if is_delta { value - dot(channel, &token.key) } else { *value };
            add_scaled(channel, update, &token.key);
            updates.push(update);
        }
        history.end_token(updates);
        if run.asked.contains(&row) {
            let channels = state.chunks(keys).zip(&token.value).zip(history.bounds(&token.query, Target::Output));
            let result = |((channel, value), bound): ((&[f64], &f64), f64)| {
                let direct = skip.unwrap_or(0.0) * value;
                let bound = bound + 16.0 * F32 * direct.abs();
                Expected { value: dot(channel, &token.query) + direct, bound }.rounded(elem)
            };
            out.push(channels.map(result).collect());
        }
    }
    let mut last = vec![Expected::ANY; state.len()];
    for column in (if problem.rows == Rows::All { Rows::All } else { Rows::Sample(SAMPLED_COLUMNS) }).of(keys) {
        let direction: Vec<_> = (0..keys).map(|other| f64::from(other == column)).collect();
        for (place, bound) in (column..).step_by(keys).zip(history.bounds(&direction, Target::State)) {
            last[place] = Expected { value: state[place], bound }.rounded(Elem::F32);
        }
    }
    (out, last)
}

pub(super) fn run(problem: &Problem, run: &Run) -> Outcome {
    let is_delta = problem.inputs.contains_key("qkv");
    let mut heads: Vec<Vec<Token>> = (0..problem.shape("states")[1]).map(|_| Vec::new()).collect();
    for row in run.rows.clone() {
        heads.iter_mut().zip(tokens(problem, row, is_delta)).for_each(|(head, token)| head.push(token));
    }
    let heads: Vec<_> = heads.par_iter().enumerate().map(|(head, own)| run_head(problem, run, head, own)).collect();
    let out = (0..run.asked.len()).map(|row| heads.iter().flat_map(|(out, _)| &out[row]).copied().collect());
    (out.collect(), heads.iter().flat_map(|(_, state)| state).copied().collect())
}
