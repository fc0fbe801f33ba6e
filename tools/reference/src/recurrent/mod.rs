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

/// For each row of a decode, the rows that it names, and after how many of them its state is stored. That number is
/// `None` if the run is wrong. A run ends before the next one starts, and a row that is in none is padding.
fn runs(problem: &Problem, slots: &[i32]) -> (Vec<Range<i64>>, Vec<Option<usize>>) {
    let given = problem.inputs.get("runs").map_or_else(|| vec![1; 2 * slots.len()], |runs| runs.to_i32());
    let starts_run = |row: usize| given[2 * row] != 0 || slots[row] != -1;
    let mut end = 0;
    let run = |row: usize| {
        if row < end {
            return (0..0, None);
        }
        let (count, kept) = (given[2 * row], given[2 * row + 1]);
        let room = (row + 1..slots.len()).find(|&next| starts_run(next)).unwrap_or(slots.len()) - row;
        end = row + count.clamp(1, room as i32) as usize;
        (row as i64..end as i64, (count <= room as i32 && (1..=count).contains(&kept)).then_some(kept as usize))
    };
    (0..slots.len()).map(run).unzip()
}

/// `out` and `states`. A slot that no sequence has must keep its bits.
pub(crate) fn parts(problem: &Problem) -> Vec<Part> {
    let (slots, lengths, asked) = (problem.ints("slots"), problem.ints("lengths"), problem.rows("out"));
    let (pool, tokens) = (Matrix::by_first_axis(&problem.inputs["states"]), problem.shape("out")[0] as i64);
    let (is_prefill, is_conv) = (problem.inputs.contains_key("query_starts"), problem.inputs.contains_key("weight"));
    let (named, kept): (Vec<Range<i64>>, Vec<_>) = if is_prefill {
        let both = problem.ints("query_starts").into_iter().zip(problem.ints("query_counts"));
        both.map(|(start, count)| (start.into()..i64::from(start) + i64::from(count), count.try_into().ok())).unzip()
    } else {
        runs(problem, &slots)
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
        // In a decode, a length counts up to the first row of its run.
        let earlier = i64::from(lengths[s]) - if is_prefill { count } else { 1 };
        let is_sound = rows(s).len() as i64 == count && earlier >= 0 && !active.iter().any(clashes);
        let (out, state) = match slot.zip(kept[s]).filter(|_| is_sound) {
            Some((slot, kept)) => {
                let state = if earlier > 0 { pool.row(slot) } else { vec![0.0; pool.columns] };
                let run = Run { rows: rows(s), state, asked: asked.clone() };
                let layer = if is_conv { conv::run } else { scan::run };
                let (out, last) = layer(problem, &run);
                let stored = run.rows.start..run.rows.start + kept;
                let is_last = stored == run.rows;
                (out, if is_last { last } else { layer(problem, &Run { rows: stored, asked: Vec::new(), ..run }).1 })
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
