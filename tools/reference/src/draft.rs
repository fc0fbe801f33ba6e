//! The ops of speculative decoding.

use super::bounds::{Expected, F32, sum};
use super::sample::{SLACK, among, filtered, reach};
use super::{Part, Problem};

/// What `verify` outputs for a row that does not end its sequence's step.
const GOES_ON: f64 = -2.0;

/// The sum of the products of `a` and `b`, and of one more term.
fn affine(a: &[f64], b: &[f64], more: f64) -> Expected {
    let terms = || a.iter().zip(b).map(|(a, b)| a * b).chain([more]);
    sum(terms().sum(), terms().map(f64::abs).sum(), a.len() + 1)
}

pub(super) fn gather_pages(problem: &Problem) -> Part {
    let (owners, tables) = (problem.ints("owners"), problem.matrix("tables"));
    Part::compute("out", &problem.rows("out"), |row| {
        let owner = usize::try_from(owners[row]).ok().filter(|&owner| owner < tables.rows);
        let pages = owner.map_or_else(|| vec![-1.0; tables.columns], |owner| tables.row(owner));
        pages.into_iter().map(Expected::exactly).collect()
    })
}

/// The other taps must keep the NaN that outputs start as.
pub(super) fn tap(problem: &Problem) -> Part {
    let (residual, index, elem) = (problem.matrix("residual"), problem.number("index"), problem.op.outputs()[0].elem);
    Part::compute("out", &problem.rows("out"), |token| {
        let each = |tap: usize| {
            let kept = move |x| {
                if tap as f64 == index { Expected::exactly(x).rounded(elem) } else { Expected::exactly(f64::NAN) }
            };
            residual.row(token).into_iter().map(kept)
        };
        (0..problem.shape("out")[1]).flat_map(each).collect()
    })
}

/// Row `row` (a setting) of one block of the tensor `name`, and the Markov head's vector for the token before it.
fn block_row(problem: &Problem, name: &str, block: usize) -> [Vec<f64>; 2] {
    let row = block * problem.shape(name)[1] + problem.number("row") as usize;
    let (previous, mut own) = (problem.ints("previous")[block], problem.matrix(name).row(row));
    // With a rank of 0, `w1` has no element to propagate the NaN.
    if !(-1..problem.shape("w1")[0] as i32).contains(&previous) {
        own.fill(f64::NAN);
    }
    [own, problem.matrix("w1").picked(previous.into())]
}

pub(super) fn markov(problem: &Problem) -> Part {
    let w2 = problem.matrix("w2");
    Part::compute("out", &problem.rows("out"), |block| {
        let [logits, before] = block_row(problem, "logits", block);
        logits.into_iter().enumerate().map(|(id, logit)| affine(&before, &w2.row(id), logit)).collect()
    })
}

pub(super) fn confidence(problem: &Problem) -> Part {
    let [weight, bias] = ["weight", "bias"].map(|name| problem.matrix(name).row(0));
    Part::compute("out", &problem.rows("out"), |block| {
        let logit = affine(&block_row(problem, "hidden", block).concat(), &weight, bias[0]);
        let value = 1.0 / (1.0 + (-logit.value).exp());
        vec![Expected { value, bound: logit.bound / 4.0 + 16.0 * F32 }]
    })
}

/// Algorithms 1 and 2 of Sun et al., arXiv 2403.10444. A row that rounding could decide either way accepts any result.
pub(super) fn verify(problem: &Problem) -> Part {
    let [temperature, top_k, top_p, uniform, trial] =
        ["temperature", "top_k", "top_p", "uniform", "trial"].map(|name| problem.matrix(name).row(0));
    let [drawn, proposed, sources, depths] = ["drawn", "proposed", "sources", "depths"].map(|name| problem.ints(name));
    let is_block = problem.is("rule", "block");
    let is_judged = |row: usize| proposed[row] >= 0 && drawn[row] >= 0;
    // `None` if rounding could move the top-k or top-p cutoff.
    let chances = |logits: Vec<f64>, settings| {
        let mut all = filtered(&logits, settings);
        let weights = all.next().filter(|_| all.next().is_none())?;
        let total: f64 = weights.iter().sum();
        Some(weights.into_iter().map(|weight| weight / total).collect::<Vec<_>>())
    };
    let p_and_q = |row: usize| {
        let p = chances(problem.matrix("logits").row(row), [temperature[row], top_k[row], top_p[row]])?;
        let drafted = problem.matrix("drafted").row(sources[row] as usize);
        Some([p, chances(drafted, [temperature[row] * problem.number("scale"), 0.0, 1.0])?])
    };
    let ratio = |row: usize| {
        let of = |[p, q]: [Vec<f64>; 2]| p[proposed[row] as usize] / q[proposed[row] as usize];
        if is_judged(row) { p_and_q(row).map(of) } else { Some(0.0) }
    };
    let judge = |row: usize| {
        let [vocabulary, drafted] = [problem.shape("logits")[1], problem.shape("drafted")[0]].map(|it| 0..it as i32);
        let is_sound = proposed[row] == -1 || (vocabulary.contains(&proposed[row]) && drafted.contains(&sources[row]));
        if !is_sound || !(0..=row as i32).contains(&depths[row]) {
            return Some(Expected::exactly(-1.0));
        }
        let depth = if is_block { depths[row] as usize } else { 0 };
        let standing = (row - depth..row).try_fold(1.0, |so_far, it| Some(f64::min(so_far * ratio(it)?, 1.0)))?;
        let slack = 4.0 * SLACK * (depth + 1) as f64;
        let falls_below = |chance: f64| ((trial[row] - chance).abs() > slack).then_some(trial[row] < chance);
        if !is_judged(row) {
            return Some(Expected::exactly(if falls_below(standing)? { drawn[row].into() } else { GOES_ON }));
        }
        let [p, q] = p_and_q(row)?;
        let excess: Vec<_> = p.iter().zip(&q).map(|(p, q)| (standing * p - q).max(0.0)).collect();
        let total: f64 = excess.iter().sum();
        let ends = match depth {
            _ if !is_block => !falls_below(ratio(row)?)?,
            0 => true,
            _ => falls_below(total / (total + 1.0 - standing).max(f64::MIN_POSITIVE))?,
        };
        if !ends {
            return Some(Expected::exactly(GOES_ON));
        }
        (total > slack).then(|| among([-slack, slack].map(|slack| reach(&excess, uniform[row] + slack / total))))
    };
    Part::compute("ids", &problem.rows("logits"), |row| vec![judge(row).unwrap_or(Expected::ANY)])
}
