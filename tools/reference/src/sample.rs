//! Sampling, computed by sorting. The kernel sums weights in `f32`. Where that could move a filter's cutoff, or shift
//! the draw to the next token, any id in the range of possible results is accepted.

use super::bounds::{Expected, F32};
use super::{Part, Problem};

/// How far a sum of weights may be off, as a share of their total: an exponential's error, and that of long sums.
pub(super) const SLACK: f64 = 128.0 * F32;

/// The first of `weights` at which their running sum reaches a share of their total, or else the last.
pub(super) fn reach(weights: &[f64], share: f64) -> usize {
    let (wanted, mut sum) = (share * weights.iter().sum::<f64>(), 0.0);
    let reached = weights.iter().position(|weight| {
        sum += weight;
        *weight > 0.0 && sum >= wanted
    });
    reached.or(weights.iter().rposition(|&weight| weight > 0.0)).unwrap_or(0)
}

/// The tokens' weights after top-k and top-p, for each position that the cutoff may have.
pub(super) fn filtered(logits: &[f64], [temperature, top_k, top_p]: [f64; 3]) -> impl Iterator<Item = Vec<f64>> {
    let mut sorted = logits.to_vec();
    sorted.sort_by(|a, b| b.total_cmp(a));
    if let Some(&last) = sorted.get((top_k as usize).wrapping_sub(1)) {
        sorted.retain(|&logit| logit >= last);
    }
    let top = sorted[0];
    let weight = move |logit: f64| ((logit - top) / temperature).exp();
    let ranked: Vec<_> = sorted.iter().map(|&logit| weight(logit)).collect();
    let edge = |slack: f64| if top_p < 1.0 { reach(&ranked, top_p + slack) } else { sorted.len() - 1 };
    let mut cuts = sorted[edge(-SLACK)..=edge(SLACK)].to_vec();
    cuts.dedup();
    cuts.into_iter().map(move |cut| logits.iter().map(|&it| if it >= cut { weight(it) } else { 0.0 }).collect())
}

/// Accepts any id from the least of these to the largest.
pub(super) fn among(ids: impl IntoIterator<Item = usize>) -> Expected {
    let (low, high) = ids.into_iter().fold((usize::MAX, 0), |(low, high), id| (low.min(id), high.max(id)));
    Expected { value: (low + high) as f64 / 2.0, bound: (high - low) as f64 / 2.0 }
}

fn choose(logits: &[f64], [temperature, top_k, top_p, uniform]: [f64; 4]) -> Expected {
    let top = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let can_draw = temperature > 0.0 && top_p >= 0.0 && (0.0..=1.0).contains(&uniform);
    if !(can_draw || temperature == 0.0) || !top.is_finite() || logits.iter().any(|logit| logit.is_nan()) {
        return Expected::exactly(-1.0);
    }
    if temperature == 0.0 {
        return Expected::exactly(logits.iter().position(|&logit| logit == top).unwrap_or(0) as f64);
    }
    let each = |kept: Vec<f64>| [-SLACK, SLACK].map(|slack| reach(&kept, uniform + slack));
    among(filtered(logits, [temperature, top_k, top_p]).flat_map(each))
}

pub(super) fn sample(problem: &Problem) -> Part {
    let logits = problem.matrix("logits");
    let settings = ["temperature", "top_k", "top_p", "uniform"].map(|name| problem.matrix(name).row(0));
    Part::compute("ids", &problem.rows("logits"), |row| {
        vec![choose(&logits.row(row), settings.each_ref().map(|setting| setting[row]))]
    })
}
