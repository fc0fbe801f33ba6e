//! `speed/*`: each row's time against the baseline's.
//!
//! Noise is the spread of a row's time between processes, which is measured when recording. A row that seems slow is
//! timed again, and fails only if it is slow every time. A baseline row that is no longer in any table is timed with
//! the cost model's schedule, which has replaced it.

use super::rows::{Placed, Rows, finding, label, measure};
use crate::baseline::Timed;
use crate::gate::{Finding, Gate, Stop};
use std::collections::BTreeMap;
use tilewright_jit::{Error, OpKey, Row, lock};
use tilewright_tuner::{Audited, Task};

const ROUNDS: usize = 3;
/// A row may be slower by this many times its noise.
const NOISES: f64 = 2.0;
/// If the noise would allow a larger slowdown than this, the check is meaningless and skips.
const WIDEST_MARGIN: f64 = 0.5;

fn device(gate: &Gate) -> String {
    let id = gate.plan.jit.hardware().table_id();
    format!("{}/{}", id.arch, id.device)
}

/// A row with no schedules, so that the cost model chooses them, for the current version of its file.
fn bare_row(timed: &Timed) -> Row {
    let Timed { op, shape, tokens, setup, .. } = timed.clone();
    let (schedules, us, default_us, error, source, compiler, dropped, cut_short) = Default::default();
    let row = Row {
        key: OpKey { op, shape },
        tokens,
        setup,
        schedules,
        us,
        default_us,
        error,
        source,
        compiler,
        dropped,
        cut_short,
    };
    Task::of_row(&row).map_or(row.clone(), |task| Row { key: task.op.key(), ..row })
}

fn recorded<'a>(gate: &'a Gate) -> BTreeMap<String, &'a Timed> {
    let rows = gate.plan.baseline.speed.get(&device(gate)).into_iter().flatten();
    rows.map(|timed| (label(gate.plan.jit, &bare_row(timed)), timed)).collect()
}

/// The rows to time. If none can be checked, it reports a single check named `speed`.
pub fn subjects(gate: &Gate, in_use: &Rows) -> Rows {
    let (mut rows, recorded) = (in_use.clone(), recorded(gate));
    for (label, timed) in recorded.iter().filter(|_| !gate.plan.is_recording) {
        if in_use.get(label).is_none_or(|placed| placed.row.key.op != bare_row(timed).key.op) {
            rows.insert(label.clone(), Placed { row: bare_row(timed), table: "the cost model".into(), line: 0 });
        }
    }
    let lacks_baseline = recorded.is_empty() && !gate.plan.is_recording;
    let others = Vec::from_iter(gate.plan.baseline.speed.keys().map(String::as_str)).join(", ");
    if gate.plan.workers.is_none() || gate.plan.profile.is_simulated() {
        gate.tell_for_all("speed", Stop::Excused("a simulator's times mean nothing".into()));
    } else if lacks_baseline && !others.is_empty() {
        // This happens when a GPU has disappeared, because the best device is then the CPU.
        gate.tell_for_all("speed", Stop::Skipped(format!("this is {}, and the baseline is of {others}", device(gate))));
    } else if rows.is_empty() {
        gate.tell_for_all("speed", Stop::Excused("no table has rows for this device".into()));
    } else {
        rows.retain(|label, _| gate.admits(&format!("speed/{label}")));
        if !lacks_baseline || rows.is_empty() {
            return rows;
        }
        gate.conclude("speed", Err(Stop::Skipped("there is no baseline for this device: `--record` makes one".into())));
    }
    Rows::new()
}

/// `first` has a measurement of each of the rows.
pub fn check(gate: &Gate, rows: &Rows, first: BTreeMap<String, Result<Audited, Error>>) {
    let (recorded, least, is_recording) = (recorded(gate), gate.plan.profile.speed.margin.0, gate.plan.is_recording);
    let time = |audited: &Result<Audited, Error>| {
        let us = audited.as_ref().ok().and_then(|audited| audited.us).unwrap_or(f64::NAN);
        finding(audited).map(|_| us)
    };
    let mut times: BTreeMap<_, _> = rows.keys().map(|label| (label, time(&first[label]).map(|us| vec![us]))).collect();
    for _ in 1..ROUNDS {
        let mut again = rows.clone();
        again.retain(|label, _| {
            let is_slow =
                |times: &Vec<f64>| matches!(judge(times, recorded.get(label).copied(), least), Err(Stop::Failed(_)));
            times[label].as_ref().is_ok_and(|times| is_recording || is_slow(times))
        });
        for (label, audited) in measure(gate, &again, |_, _| {}) {
            if let Some(entry) = times.get_mut(&label) {
                *entry = entry.clone().and_then(|earlier| Ok([earlier, vec![time(&audited)?]].concat()));
            }
        }
    }

    let mut kept: Vec<_> = recorded
        .iter()
        .filter(|(label, _)| !gate.will_run(&format!("speed/{label}")))
        .map(|(_, &it)| it.clone())
        .collect();
    for (label, times) in times {
        let finding = times.and_then(|times| {
            if !is_recording {
                return judge(&times, recorded.get(label).copied(), least);
            }
            let timed = summary(&rows[label].row, times);
            margin(&timed, least)?;
            let said = format!("recorded {:.2} µs, with {:.1}% of noise", timed.us, 100.0 * timed.noise);
            kept.push(timed);
            Ok(said)
        });
        let old = recorded.get(label).copied();
        let finding = finding.map_err(|stop| match stop {
            Stop::Excused(why) if old.is_some() && !is_recording => Stop::Skipped(why),
            stop => stop,
        });
        kept.extend(old.filter(|_| matches!(finding, Err(Stop::Skipped(_)))).cloned());
        gate.conclude(&format!("speed/{label}"), finding);
    }
    if is_recording && !rows.is_empty() && !kept.is_empty() {
        lock(&gate.measured).speed.insert(device(gate), kept);
    }
}

fn summary(row: &Row, mut times: Vec<f64>) -> Timed {
    times.sort_by(f64::total_cmp);
    let (us, OpKey { op, shape }) = (times[times.len() / 2], row.key.clone());
    let noise = (times[times.len() - 1] - times[0]) / us;
    Timed { op, shape, tokens: row.tokens, setup: row.setup.clone(), us, noise }
}

fn margin(baseline: &Timed, least: f64) -> Result<f64, Stop> {
    if NOISES * baseline.noise <= WIDEST_MARGIN.max(least) {
        return Ok(least.max(NOISES * baseline.noise));
    }
    let noise = 100.0 * baseline.noise;
    Err(Stop::Skipped(format!("the times for its baseline lay {noise:.0}% apart: record again on a quiet device")))
}

fn judge(times: &[f64], baseline: Option<&Timed>, least: f64) -> Finding {
    let baseline = baseline.ok_or(Stop::Skipped("the baseline has no such row: `--record` adds it".into()))?;
    let (us, margin) = (times.iter().copied().fold(f64::INFINITY, f64::min), margin(baseline, least)?);
    let said = format!(
        "{us:.2} µs is {:.2} times the baseline's {:.2}; the limit is {:.2}",
        us / baseline.us,
        baseline.us,
        1.0 + margin
    );
    if us <= baseline.us * (1.0 + margin) { Ok(said) } else { Err(Stop::Failed(said)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_slow_if_every_round_is_past_the_noise_and_much_noise_is_no_pass() {
        let (op, shape, setup) = Default::default();
        let row = bare_row(&Timed { op, shape, tokens: 1, setup, us: 0.0, noise: 0.0 });
        let verdict = |recorded: [f64; 3], times: &[f64]| match judge(times, Some(&summary(&row, recorded.into())), 0.1)
        {
            Ok(_) => "pass",
            Err(Stop::Failed(_)) => "fail",
            Err(_) => "skip",
        };
        assert_eq!(verdict([100.0, 101.0, 99.0], &[109.0]), "pass");
        assert_eq!(verdict([100.0, 101.0, 99.0], &[111.0, 150.0, 112.0]), "fail");
        assert_eq!(verdict([100.0, 101.0, 99.0], &[150.0, 101.0]), "pass");
        assert_eq!(verdict([100.0, 110.0, 100.0], &[119.0]), "pass");
        assert_eq!(verdict([100.0, 110.0, 100.0], &[121.0]), "fail");
        assert_eq!(verdict([100.0, 140.0, 100.0], &[100.0]), "skip");
    }
}
