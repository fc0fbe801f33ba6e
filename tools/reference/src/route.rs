//! Routing. The choice is made on `f32` scores, so where two of them differ by less than their rounding either may
//! win, and such a row need only hold distinct valid ids. Equal ones must go to the lower id.

use super::bounds::{Expected, F32};
use super::{Part, Problem};

/// The relative error of a biased score, or of the sum of two scores.
const CLOSE: f64 = 64.0 * F32;

/// The best `count` of `candidates` by `keys`, best first; `None` if the keys' errors could change that.
fn best(mut candidates: Vec<usize>, keys: &[Expected], count: usize) -> Option<Vec<usize>> {
    candidates.sort_by(|&a, &b| (keys[b].value + 0.0).total_cmp(&(keys[a].value + 0.0)));
    let close = |a: Expected, b: Expected| a.value != b.value && a.value - b.value < a.bound + b.bound;
    let contested = |place: usize| candidates[place..].iter().any(|&other| close(keys[candidates[place]], keys[other]));
    (!(0..count).any(contested)).then(|| candidates[..count].to_vec())
}

/// A NaN ranks with -∞.
fn key(value: f64, size: f64) -> Expected {
    if value.is_finite() {
        Expected { value, bound: CLOSE * size }
    } else {
        Expected::exactly(value.max(f64::NEG_INFINITY))
    }
}

/// The experts of the best groups.
fn shortlist(problem: &Problem, keys: &[Expected], biased: bool) -> Option<Vec<usize>> {
    let (groups, kept) = (problem.number("groups") as usize, problem.number("top_groups") as usize);
    if kept == groups {
        return Some((0..keys.len()).collect());
    }
    let size = keys.len() / groups;
    let merit = |members: &[Expected]| {
        let mut members = members.to_vec();
        members.sort_by(|a, b| b.value.total_cmp(&a.value));
        members.truncate(if biased { 2 } else { 1 });
        key(members.iter().map(|key| key.value).sum(), members.iter().map(|key| key.bound / CLOSE).sum())
    };
    let chosen = best((0..groups).collect(), &keys.chunks(size).map(merit).collect::<Vec<_>>(), kept)?;
    Some((0..keys.len()).filter(|expert| chosen.contains(&(expert / size))).collect())
}

/// A row's ids and weights.
fn choose(problem: &Problem, logits: &[f64], bias: Option<&[f64]>, count: usize) -> Option<[Vec<Expected>; 2]> {
    let softmax = problem.is("scoring", "softmax");
    let top = if softmax { logits.iter().copied().fold(f64::NEG_INFINITY, f64::max) } else { 0.0 };
    let total: f64 = logits.iter().map(|logit| (logit - top).exp()).sum();
    let score = |logit: &f64| if softmax { (logit - top).exp() / total } else { 1.0 / (1.0 + (-logit).exp()) };
    let scores: Vec<f64> = logits.iter().map(score).collect();
    let keys: Vec<_> = match bias {
        Some(bias) => scores.iter().zip(bias).map(|(score, bias)| key(score + bias, score + bias.abs())).collect(),
        None => logits.iter().map(|&logit| key(logit, 0.0)).collect(),
    };
    let ids = best(shortlist(problem, &keys, bias.is_some())?, &keys, count)?;

    let sum = if problem.is("renormalize", "true") { ids.iter().map(|&id| scores[id]).sum() } else { 1.0 };
    // An exponential's relative error grows with its argument, up to where it gives 0.
    let reach = ids.iter().map(|&id| (logits[id] - top).abs().min(104.0)).fold(0.0, f64::max);
    let operations = 32.0 + 2.0 * (logits.len() as f64).sqrt() + 8.0 * reach;
    let own_scales = problem.optional("expert_scale");
    let scale = |id: usize| problem.number("scale") * own_scales.as_ref().map_or(1.0, |scales| scales[id]);
    let weight = |&id: &usize| match scores[id] / sum * scale(id) {
        value if value.is_finite() && sum > 1e-30 => {
            Expected { value, bound: 1e-37 / sum * scale(id).abs() }.after(operations)
        }
        _ => Expected::ANY,
    };
    Some([ids.iter().map(|&id| Expected::exactly(id as f64)).collect(), ids.iter().map(weight).collect()])
}

pub(super) fn route(problem: &Problem) -> Vec<Part> {
    let (logits, bias, rows) = (problem.matrix("logits"), problem.optional("bias"), problem.rows("logits"));
    let count = problem.shape("topk_ids")[1];
    let row = |&row: &usize| {
        let open = || [vec![Expected::ANY; count], vec![Expected::ANY; count]];
        <(_, _)>::from(choose(problem, &logits.row(row), bias.as_deref(), count).unwrap_or_else(open))
    };
    let (ids, weights) = rows.iter().map(row).unzip();
    vec![Part::new("topk_weights", &rows, weights), Part::new("topk_ids", &rows, ids)]
}
