//! The short causal convolution.

use super::{Outcome, Run};
use crate::Problem;
use crate::bounds::{Expected, F32};

/// The largest slope of `silu`, and the relative error that the language documents for it.
const SILU_SLOPE: f64 = 1.1;
const SILU_ERROR: f64 = 1e-5;

pub(super) fn run(problem: &Problem, run: &Run) -> Outcome {
    let (x, weight, bias) = (problem.matrix("x"), problem.matrix("weight"), problem.optional("bias"));
    let (channels, width, is_silu) = (weight.rows, weight.columns, problem.is("activation", "silu"));
    // The state's entries, and then the sequence's rows.
    let input = |place: usize| match place.checked_sub(width - 1) {
        Some(new) => x.row(run.rows.start + new),
        None => run.state[place * channels..][..channels].to_vec(),
    };
    let row = |&row: &usize| {
        let window: Vec<_> = (0..width).map(|tap| input(row - run.rows.start + tap)).collect();
        let channel = |channel: usize| {
            let products = weight.row(channel).into_iter().zip(&window).map(|(weight, row)| weight * row[channel]);
            let terms: Vec<_> = products.chain(bias.as_ref().map(|bias| bias[channel])).collect();
            let value: f64 = terms.iter().sum();
            let bound = (width + 1) as f64 * F32 * terms.iter().map(|term| term.abs()).sum::<f64>();
            let gated = value / (1.0 + (-value).exp());
            let silu = Expected { value: gated, bound: SILU_SLOPE * bound + SILU_ERROR * gated.abs() };
            if is_silu { silu } else { Expected { value, bound } }.rounded(x.elem)
        };
        (0..channels).map(channel).collect()
    };
    let state = (0..width - 1).flat_map(|entry| input(run.rows.len() + entry)).map(Expected::exactly);
    (run.asked.iter().map(row).collect(), state.collect())
}
