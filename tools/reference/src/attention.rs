//! Attention over a paged cache.

use super::bounds::{Expected, F32};
use super::cache::{self, Cache};
use super::dots::{dot, rounded_dot};
use super::pages::Pages;
use super::{Matrix, Part, Problem};
use rayon::prelude::*;

/// A token's rows of `out` and of `lse`.
type Attended = [Vec<Expected>; 2];

/// Rows that are all NaN.
fn lost(problem: &Problem) -> Attended {
    let shape = problem.shape("out");
    [&shape[1..], &shape[1..3]].map(|axes| vec![Expected::exactly(f64::NAN); axes.iter().product()])
}

/// A logit in the softmax's own unit, from the product of a query and a key.
fn logit(product: Expected, scale: f64, cap: f64) -> Expected {
    let scaled = Expected { value: product.value * scale, bound: product.bound * scale.abs() }.after(4.0);
    if cap == 0.0 {
        return scaled;
    }
    // The slope of the cap is at most 1, and `tanh` is good to 5e-7 before the errors of exp2 and of a division.
    Expected { value: cap * (scaled.value / cap).tanh(), ..scaled }.after(20.0)
}

/// Every head of row `token` of `q`, over the first `length` positions of `sequence`.
fn attend(problem: &Problem, token: usize, sequence: usize, length: usize) -> Attended {
    let (layout, table) = (Pages::of(problem.op), problem.matrix("pages").row(sequence));
    let ([heads, width], window) = ([1, 3].map(|it| problem.shape("q")[it]), problem.number("window") as usize);
    let keys = Cache::of(problem, cache::KEYS);
    // The values have a tensor of their own, or lie after the keys, or are the keys' first channels.
    let (values, first_value) = match problem.op.name() {
        "mla_decode" | "mla_prefill" => (keys, 0),
        _ if problem.is("joined", "true") => (Cache::of(problem, ["keys", "key_scales", "v_scale"]), width),
        _ => (Cache::of(problem, cache::VALUES), 0),
    };
    let seen = if window == 0 { 0..length } else { length.saturating_sub(window)..length };
    let [mut out, mut lse]: Attended = Default::default();
    for head in 0..heads {
        let row = |position: usize| layout.row(*table.get(position / layout.size)? as i64, position, head);
        let Some(rows) = seen.clone().map(row).collect::<Option<Vec<_>>>() else { return lost(problem) };
        let [keys, values] = [keys, values].map(|cache| rows.iter().map(|&row| cache.row(row)).collect::<Vec<_>>());
        let values: Vec<_> = values.iter().map(|value| &value[first_value..]).collect();
        let [own_out, own_lse] = attend_head(problem, token, head, &keys, &values, problem.number("soft_cap"));
        out.extend(own_out);
        lse.extend(own_lse);
    }
    [out, lse]
}

/// The query heads of one KV head, over these keys and values. A row may be longer than a head.
pub(super) fn attend_head(
    problem: &Problem,
    token: usize,
    head: usize,
    keys: &[Vec<f64>],
    values: &[&[f64]],
    cap: f64,
) -> Attended {
    let (q, scale, length) = (problem.matrix("q"), problem.number("scale"), keys.len());
    let ([heads, group, width], value_width) = ([1, 2, 3].map(|it| problem.shape("q")[it]), problem.shape("out")[3]);
    let rounded = cache::weight_rounding(problem, q.elem);
    let channel = |d: usize| values.iter().map(|value| value[d]).collect();
    let channels: Vec<Vec<_>> = (0..value_width).into_par_iter().with_min_len(64).map(channel).collect();
    // Latent attention has a hundred heads on one cache, and few tokens are sampled, so the heads share the cores.
    let members = (0..group).into_par_iter().map(|member| {
        let query = cache::query(problem, q.row((token * heads + head) * group + member));
        let logits: Vec<_> = keys.iter().map(|key| logit(dot(&query, &key[..width]), scale, cap)).collect();
        let top = logits.iter().map(|logit| logit.value).fold(f64::NEG_INFINITY, f64::max);
        // The softmax weights are rounded, scaled so that the running maximum is 1.
        let weights: Vec<_> = logits.iter().map(|logit| rounded((logit.value - top).exp())).collect();
        let sink = problem.inputs.get("sinks").map_or(f64::NEG_INFINITY, |it| Matrix::of(it).row(head)[member]);
        let sunk = if length == 0 { 0.0 } else { (sink - top).exp() };
        let own: f64 = weights.iter().map(|weight| weight.value).sum();
        let total = (own + sunk).max(1.0);
        // An absolute error in a logit is a relative error in its weight, in both the numerator and the
        // denominator.
        let slack = logits.iter().map(|logit| logit.bound).fold(0.0, f64::max) + 16.0 * F32;
        let slack = slack + if sunk > 0.0 { 4.0 * F32 * (sink.abs() + top.abs()) } else { 0.0 };
        let out = channels.iter().map(|channel| {
            let sum = rounded_dot(&weights, channel);
            let spread: f64 = weights.iter().zip(channel).map(|(weight, value)| weight.value * value.abs()).sum();
            let mean = Expected { value: sum.value / total, bound: (sum.bound + 2.0 * slack * spread) / total };
            mean.after(length as f64).rounded(q.elem)
        });
        (out.collect::<Vec<_>>(), log_sum(own, top, sink, slack + F32 * length as f64))
    });
    let (out, lse): (Vec<_>, _) = members.unzip();
    [out.concat(), lse]
}

/// The logarithm of `own` times e to the `top`, plus e to the `sink`. That sum has a relative error of `slack`.
fn log_sum(own: f64, top: f64, sink: f64, slack: f64) -> Expected {
    let peak = top.max(sink);
    if peak == f64::NEG_INFINITY {
        return Expected::exactly(if own.is_nan() { own } else { peak });
    }
    let rest = (own * (top - peak).exp() + (sink - peak).exp()).ln();
    Expected { value: peak + rest, bound: slack + 8.0 * F32 * (peak.abs() + rest.abs() + 1.0) }
}

fn parts(problem: &Problem, token: impl Fn(usize) -> Attended + Sync) -> Vec<Part> {
    let rows = problem.rows("q");
    let (out, lse) = rows.par_iter().map(|&row| token(row)).map(|[out, lse]| (out, lse)).unzip();
    let lse = problem.is("lse", "true").then(|| Part::new("lse", &rows, lse));
    [Part::new("out", &rows, out)].into_iter().chain(lse).collect()
}

/// A row that is no sequence's query is not written, and so keeps the NaN that outputs start as.
pub(super) fn prefill(problem: &Problem) -> Vec<Part> {
    let (lengths, is_causal) = (problem.ints("lengths"), problem.is("causal", "true"));
    let [starts, counts] = match problem.inputs.get("query_bounds").map(|bounds| bounds.to_i32()) {
        Some(bounds) => [bounds.clone(), bounds.windows(2).map(|ends| ends[1] - ends[0]).collect()],
        None => ["query_starts", "query_counts"].map(|name| problem.ints(name)),
    };
    let is_sound = |it: usize| {
        let least = if is_causal { counts[it] } else { 0 };
        starts[it] >= 0 && starts[it] + counts[it] <= problem.shape("q")[0] as i32 && least <= lengths[it]
    };
    parts(problem, |token| {
        let after = |sequence: usize| starts[sequence] + counts[sequence] - 1 - token as i32;
        match (0..lengths.len()).find(|&sequence| (0..counts[sequence]).contains(&after(sequence))) {
            Some(sequence) if is_sound(sequence) => {
                let hidden = if is_causal { after(sequence) } else { 0 };
                attend(problem, token, sequence, (lengths[sequence] - hidden) as usize)
            }
            _ => lost(problem),
        }
    })
}

pub(super) fn decode(problem: &Problem) -> Vec<Part> {
    let lengths = problem.ints("lengths");
    parts(problem, |token| {
        usize::try_from(lengths[token]).map_or_else(|_| lost(problem), |length| attend(problem, token, token, length))
    })
}
