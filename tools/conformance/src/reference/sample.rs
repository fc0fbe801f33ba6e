//! Sampling, by sorting. Weights are added in `f32`, so a row in which that could move a filter's edge, or the draw
//! from one token to the next, may have any of the ids that it could then give, or one between them.

use super::bounds::{Expected, F32};
use super::{Part, Problem};

/// How far a sum of weights may be off, as a share of their total: an exponential's error, and that of long sums.
const SLACK: f64 = 128.0 * F32;

fn choose(logits: &[f64], [temperature, top_k, top_p, uniform]: [f64; 4]) -> Expected {
    let top = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    if !top.is_finite() || logits.iter().any(|logit| logit.is_nan()) {
        return Expected::exactly(-1.0);
    }
    if temperature <= 0.0 {
        return Expected::exactly(logits.iter().position(|&logit| logit == top).unwrap_or(0) as f64);
    }
    let weight = |logit: f64| ((logit - top) / temperature).exp();
    let mut sorted = logits.to_vec();
    sorted.sort_by(|a, b| b.total_cmp(a));
    if let Some(&last) = sorted.get((top_k as usize).wrapping_sub(1)) {
        sorted.retain(|&logit| logit >= last);
    }
    // The first of `weights` at which their running sum reaches a share of their total, or else the last.
    let reach = |weights: &[f64], share: f64| {
        let (wanted, mut sum) = (share * weights.iter().sum::<f64>(), 0.0);
        let reached = weights.iter().position(|weight| {
            sum += weight;
            *weight > 0.0 && sum >= wanted
        });
        reached.or(weights.iter().rposition(|&weight| weight > 0.0)).unwrap_or(0)
    };
    let ranked: Vec<_> = sorted.iter().map(|&logit| weight(logit)).collect();
    let edge = |slack: f64| if top_p < 1.0 { reach(&ranked, top_p + slack) } else { sorted.len() - 1 };
    let ids = sorted[edge(-SLACK)..=edge(SLACK)].iter().flat_map(|&cut| {
        let kept: Vec<_> = logits.iter().map(|&logit| if logit >= cut { weight(logit) } else { 0.0 }).collect();
        [-SLACK, SLACK].map(|slack| reach(&kept, uniform + slack) as f64)
    });
    let (low, high) = ids.fold((f64::INFINITY, 0f64), |(low, high), id| (low.min(id), high.max(id)));
    Expected { value: (low + high) / 2.0, bound: (high - low) / 2.0 }
}

pub(super) fn sample(problem: &Problem) -> Part {
    let logits = problem.matrix("logits");
    let settings = ["temperature", "top_k", "top_p", "uniform"].map(|name| problem.matrix(name).row(0));
    Part::compute("ids", &problem.rows("logits"), |row| {
        vec![choose(&logits.row(row), settings.each_ref().map(|setting| setting[row]))]
    })
}
