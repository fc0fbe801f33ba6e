//! Gated norms, and the cap and the mask on logits.

use super::bounds::{Expected, F32};
use super::{Matrix, Part, Problem};
use std::f64::consts::FRAC_2_PI;

/// The relative error that the language documents for a sigmoid, and the largest argument for which it does.
const SIGMOID_ERROR: f64 = 1e-5;
const SIGMOID_REACH: f64 = 80.0;

/// The argument of the sigmoid that stands for the normal distribution in GELU's `tanh` form: (1 + tanh u) / 2 is the
/// sigmoid of 2u.
pub(super) fn gelu_argument(x: f64) -> f64 {
    2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))
}

/// The sigmoid of an argument that took this many roundings. Far below zero, it may be flushed.
fn sigmoid(x: f64, roundings: f64) -> Expected {
    let value = 1.0 / (1.0 + (-x).exp());
    let relative = SIGMOID_ERROR + roundings * F32 * x.abs().min(SIGMOID_REACH) * (1.0 - value);
    Expected { value, bound: if x < -SIGMOID_REACH { value } else { relative * value } }
}

fn activation(problem: &Problem) -> fn(f64) -> Expected {
    match problem.op.setting("activation").as_deref() {
        Some("sigmoid") => |x| sigmoid(x, 0.0),
        Some("gelu_tanh") => |x| Expected::exactly(x).times(sigmoid(gelu_argument(x), 6.0)),
        _ => |x| Expected::exactly(x).times(sigmoid(x, 0.0)),
    }
}

fn multiply(row: &mut [Expected], factors: impl IntoIterator<Item = Expected>) {
    row.iter_mut().zip(factors).for_each(|(x, factor)| *x = x.times(factor));
}

/// One over a row's root mean square. That root is no further off than the root mean square of the row's errors.
fn inverse_rms(row: &[Expected], eps: f64) -> Expected {
    let width = row.len() as f64;
    let mean = |part: fn(&Expected) -> f64| row.iter().map(|x| part(x).powi(2)).sum::<f64>() / width;
    let value = (mean(|x| x.value) + eps).sqrt().recip();
    Expected { value, bound: mean(|x| x.bound).sqrt() * value * value }.after(16.0 + 2.0 * width.sqrt())
}

pub(super) fn gated_norm(problem: &Problem) -> Part {
    let (x, groups, activation) = (problem.matrix("x"), problem.shape("x")[1], activation(problem));
    let [eps, scale] = ["eps", "scale"].map(|name| problem.number(name));
    let [is_after, has_norm] = [problem.is("norm", "after"), !problem.is("norm", "none")];
    let given = |name: &str, row: usize| problem.inputs.get(name).map_or_else(Vec::new, |it| Matrix::of(it).row(row));
    let group = |row: usize| {
        let mut y: Vec<_> = x.row(row).into_iter().map(Expected::exactly).collect();
        let gate = || given("gate", row).into_iter().map(activation);
        if is_after {
            multiply(&mut y, gate());
        }
        if has_norm {
            let factor = inverse_rms(&y, eps);
            multiply(&mut y, std::iter::repeat(factor));
        }
        multiply(&mut y, given("weight", row % groups).into_iter().map(Expected::exactly));
        if !is_after {
            multiply(&mut y, gate());
        }
        for (y, addend) in y.iter_mut().zip(given("addend", row)) {
            *y = Expected { value: y.value + addend, ..*y }.after(1.0);
        }
        y.into_iter().map(|y| y.times(Expected::exactly(scale)).rounded(x.elem))
    };
    Part::compute("out", &problem.rows("out"), |token| (token * groups..(token + 1) * groups).flat_map(group).collect())
}

/// `tanh` is good to 5e-7, or 9 roundings, and a GPU's division to 4. Neither grows on its way to the result.
pub(super) fn soft_cap(problem: &Problem) -> Part {
    let (logits, cap) = (problem.matrix("logits"), problem.number("cap"));
    let capped = |x: f64| match x.is_finite() {
        true => Expected::exactly(cap * (x / cap).tanh()).after(13.0).rounded(logits.elem),
        false => Expected::exactly(f64::NAN),
    };
    Part::compute("logits", &problem.rows("logits"), |token| logits.row(token).into_iter().map(capped).collect())
}

pub(super) fn mask_logits(problem: &Problem) -> Part {
    let (logits, allowed) = (problem.matrix("logits"), problem.matrix("allowed"));
    Part::compute("logits", &problem.rows("logits"), |token| {
        // The words are little-endian, so their bytes have the bits in order.
        let is_allowed = |id: usize| allowed.row_bytes(token)[id / 8] >> (id % 8) & 1 == 1;
        let masked = |(id, x)| Expected::exactly(if is_allowed(id) { x } else { f64::NEG_INFINITY });
        logits.row(token).into_iter().enumerate().map(masked).collect()
    })
}
