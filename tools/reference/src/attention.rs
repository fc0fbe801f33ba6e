//! Causal attention over a paged cache.

use super::bounds::{Expected, F32};
use super::cache::{self, Cache};
use super::dots::{dot, rounded_dot};
use super::{Matrix, Part, Problem};

/// A row of `out` that is all NaN.
fn lost(problem: &Problem) -> Vec<Expected> {
    vec![Expected::exactly(f64::NAN); problem.shape("out")[1..].iter().product()]
}

/// Every head of row `token` of `q`, over the first `length` positions of `sequence`.
fn attend(problem: &Problem, token: usize, sequence: usize, length: usize) -> Vec<Expected> {
    let (q, keys, values) = (problem.matrix("q"), Cache::of(problem, cache::KEYS), Cache::of(problem, cache::VALUES));
    let rounded = cache::weight_rounding(problem, q.elem);
    let (heads, group, scale) = (problem.shape("q")[1], problem.shape("q")[2], problem.number("scale"));
    let (pages, page) = (problem.matrix("pages").row(sequence), problem.number("page") as usize);
    let slot = |position: usize| pages[position / page] as i64 * page as i64 + (position % page) as i64;
    let window = problem.number("window") as usize;
    let seen = if window == 0 { 0..length } else { length.saturating_sub(window)..length };
    if length > pages.len() * page || seen.clone().any(|it| !(0..problem.shape("keys")[0] as i64).contains(&slot(it))) {
        return lost(problem);
    }
    let mut out = Vec::new();
    for head in 0..heads {
        let place = |position| slot(position) as usize * heads + head;
        let keys: Vec<_> = seen.clone().map(|position| keys.row(place(position))).collect();
        let values: Vec<_> = seen.clone().map(|position| values.row(place(position))).collect();
        let channels: Vec<Vec<_>> =
            (0..problem.shape("out")[3]).map(|d| values.iter().map(|value| value[d]).collect()).collect();
        for member in 0..group {
            let query = cache::query(problem, q.row((token * heads + head) * group + member));
            let logits: Vec<_> = keys.iter().map(|key| dot(&query, key).after(4.0)).collect();
            let top = logits.iter().map(|logit| logit.value * scale).fold(f64::NEG_INFINITY, f64::max);
            // The softmax weights are rounded to the values' type, scaled so that the running maximum is 1.
            let weight = |logit: &Expected| rounded((logit.value * scale - top).exp());
            let weights: Vec<_> = logits.iter().map(weight).collect();
            let sink = problem.inputs.get("sinks").map_or(f64::NEG_INFINITY, |it| Matrix::of(it).row(head)[member]);
            let sunk = if length == 0 { 0.0 } else { (sink - top).exp() };
            let total = (weights.iter().map(|weight| weight.value).sum::<f64>() + sunk).max(1.0);
            // An absolute error in a logit is a relative error in its weight, in both the numerator and the
            // denominator.
            let slack = logits.iter().map(|logit| logit.bound * scale.abs()).fold(0.0, f64::max) + 16.0 * F32;
            let slack = slack + if sunk > 0.0 { 4.0 * F32 * (sink.abs() + top.abs()) } else { 0.0 };
            out.extend(channels.iter().map(|channel| {
                let sum = rounded_dot(&weights, channel);
                let spread: f64 = weights.iter().zip(channel).map(|(weight, value)| weight.value * value.abs()).sum();
                let mean = Expected { value: sum.value / total, bound: (sum.bound + 2.0 * slack * spread) / total };
                mean.after(length as f64).rounded(q.elem)
            }));
        }
    }
    out
}

/// A row that is no sequence's query is not written, and so keeps the NaN that outputs start as.
pub(super) fn prefill(problem: &Problem) -> Part {
    let [lengths, starts, counts] = ["lengths", "query_starts", "query_counts"].map(|name| problem.ints(name));
    let is_sound = |it: usize| {
        starts[it] >= 0 && starts[it] + counts[it] <= problem.shape("q")[0] as i32 && counts[it] <= lengths[it]
    };
    Part::compute("out", &problem.rows("q"), |token| {
        let after = |sequence: usize| starts[sequence] + counts[sequence] - 1 - token as i32;
        match (0..lengths.len()).find(|&sequence| (0..counts[sequence]).contains(&after(sequence))) {
            Some(sequence) if is_sound(sequence) => {
                attend(problem, token, sequence, (lengths[sequence] - after(sequence)) as usize)
            }
            _ => lost(problem),
        }
    })
}

pub(super) fn decode(problem: &Problem) -> Part {
    let lengths = problem.ints("lengths");
    Part::compute("out", &problem.rows("q"), |token| {
        usize::try_from(lengths[token]).map_or_else(|_| lost(problem), |length| attend(problem, token, token, length))
    })
}
