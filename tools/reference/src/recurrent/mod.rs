//! The layers that carry a state: which sequences of a batch are sound, and where their results go.

mod conv;
mod inputs;
mod scan;
mod scan_bounds;

pub(crate) use inputs::set_typical;

use crate::{Expected, Matrix, Part, Problem, Rows};
use rayon::prelude::*;
use std::collections::BTreeMap;
use std::ops::Range;
use tilewright_ops::Op;

pub(crate) fn is_recurrent(op: &Op) -> bool {
    let layer = op.name().strip_suffix("_prefill").or_else(|| op.name().strip_suffix("_decode"));
    matches!(layer, Some("gated_delta" | "mamba2" | "causal_conv"))
}

/// A sound sequence.
struct Run {
    rows: Range<usize>,
    /// The state that it starts from.
    state: Vec<f64>,
    /// The rows whose results are wanted.
    asked: Vec<usize>,
}

/// The results of the rows that were asked for, and the final state.
type Outcome = (Vec<Vec<Expected>>, Vec<Expected>);

/// `out` and `states`. A slot that no sequence has must keep its bits.
pub(crate) fn parts(problem: &Problem) -> Vec<Part> {
    let (slots, lengths, asked) = (problem.ints("slots"), problem.ints("lengths"), problem.rows("out"));
    let (pool, tokens) = (Matrix::by_first_axis(&problem.inputs["states"]), problem.shape("out")[0] as i64);
    let (is_prefill, is_conv) = (problem.inputs.contains_key("query_starts"), problem.inputs.contains_key("weight"));
    let named: Vec<Range<i64>> = if is_prefill {
        let both = problem.ints("query_starts").into_iter().zip(problem.ints("query_counts"));
        both.map(|(start, count)| start.into()..i64::from(start) + i64::from(count)).collect()
    } else {
        (0..tokens).map(|row| row..row + 1).collect()
    };
    let rows = |s: usize| named[s].start.clamp(0, tokens) as usize..named[s].end.clamp(0, tokens) as usize;
    let active: Vec<_> = (0..slots.len()).filter(|&s| named[s].start != named[s].end).collect();
    let all = |value: f64, count: usize| vec![Expected::exactly(value); count];
    let width = problem.shape("out")[1..].iter().product();

    let results = active.par_iter().filter_map(|&s| {
        let asked: Vec<_> = asked.iter().copied().filter(|row| rows(s).contains(row)).collect();
        if asked.is_empty() && problem.rows != Rows::All {
            return None;
        }
        let (slot, count) =
            (usize::try_from(slots[s]).ok().filter(|&it| it < pool.rows), named[s].end - named[s].start);
        let clashes = |&other: &usize| {
            let shares_rows = rows(s).start.max(rows(other).start) < rows(s).end.min(rows(other).end);
            other != s && (slots[other] == slots[s] || shares_rows)
        };
        let is_sound = rows(s).len() as i64 == count && count <= lengths[s].into() && !active.iter().any(clashes);
        let (out, state) = match slot.filter(|_| is_sound) {
            Some(slot) => {
                let state = if count < lengths[s].into() { pool.row(slot) } else { vec![0.0; pool.columns] };
                let run = Run { rows: rows(s), state, asked: asked.clone() };
                if is_conv { conv::run(problem, &run) } else { scan::run(problem, &run) }
            }
            None => {
                let row = all(if slots[s] == -1 { 0.0 } else { f64::NAN }, width);
                (vec![row; asked.len()], all(f64::NAN, pool.columns))
            }
        };
        Some((asked.into_iter().zip(out), slot.map(|slot| (slot, state))))
    });
    let (mut out, mut states) = (BTreeMap::new(), BTreeMap::new());
    for (own, state) in results.collect::<Vec<_>>() {
        out.extend(own);
        states.extend(state);
    }
    // A scan leaves the rows of no sequence as the NaN that outputs start as. The convolution may write them.
    for row in asked {
        out.entry(row).or_insert_with(|| if is_conv { vec![Expected::ANY; width] } else { all(f64::NAN, width) });
    }
    for slot in (0..pool.rows).filter(|_| problem.rows == Rows::All) {
        states.entry(slot).or_insert_with(|| pool.row(slot).into_iter().map(Expected::exactly).collect());
    }
    [("out", out), ("states", states)]
        .map(|(name, it)| Part { name: name.into(), rows: it.into_iter().collect(), has_nibbles: false })
        .into()
}
