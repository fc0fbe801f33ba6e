//! Checks and times the rows of tables again.

use crate::contest::{beats, ratio};
use crate::session::Session;
use crate::task::Task;
use crate::timer::{median, rounded};
use crate::worker::{Candidate, Setback};
use crate::worker_pool::{WorkerPool, Workers};
use serde::Serialize;
use std::collections::BTreeMap;
use std::fmt;
use tilewright_jit::{Error, Found, Jit, Row};

/// A row is `Slower` if the default beats it by this factor in interleaved timings.
const BEATEN: f64 = 1.03;
/// A row is also `Slower` if it takes this factor longer than it records. Clock and thermal drift explain less than
/// that.
const DRIFTED: f64 = 1.2;

/// From the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Stale,
    Slower,
    /// It could not be run, so nothing is known of it.
    Unchecked,
    Wrong,
}

impl Verdict {
    pub const ALL: [Verdict; 5] = [Verdict::Ok, Verdict::Stale, Verdict::Slower, Verdict::Unchecked, Verdict::Wrong];
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Audited {
    pub table: String,
    pub line: usize,
    pub op: String,
    pub shape: BTreeMap<String, String>,
    pub tokens: u32,
    /// The worst verdict among `reasons`.
    pub status: Verdict,
    pub reasons: Vec<String>,
    pub recorded_us: Option<f64>,
    pub us: Option<f64>,
    pub default_us: Option<f64>,
    /// The worst error against the reference, as a fraction of the tolerance.
    pub error: Option<f64>,
}

impl Audited {
    fn note(&mut self, verdict: Verdict, reason: impl ToString) {
        self.status = self.status.max(verdict);
        self.reasons.push(reason.to_string());
    }
}

/// Audits every row of the tables. Rows that apply to this device are run, and each is passed to `done`. The others are
/// stale, and are omitted if an applicable table has replaced them.
pub fn audit(
    jit: &Jit,
    tables: &[Found],
    workers: &Workers,
    mut done: impl FnMut(&Audited),
) -> Result<Vec<Audited>, Error> {
    let id = jit.hardware().table_id();
    let (mut all, mut runnable) = (Vec::new(), Vec::new());
    let applying = tables.iter().filter(|found| found.unused(&id).is_none()).flat_map(|found| &found.table);
    let current: Vec<_> = applying.flat_map(|table| &table.rows).map(Row::identity).collect();
    for found in tables {
        let unused = found.unused(&id);
        for (row, &line) in found.table.as_ref().map_err(Error::clone)?.rows.iter().zip(&found.lines) {
            let (table, op, shape) = (found.path.clone(), row.key.op.clone(), row.key.shape.clone());
            let (tokens, status, reasons, recorded_us) = (row.tokens, Verdict::Ok, Vec::new(), row.us);
            let (us, default_us, error) = (None, None, None);
            let mut audited =
                Audited { table, line, op, shape, tokens, status, reasons, recorded_us, us, default_us, error };
            match (&unused, jit.tables().key_of(row).map(|key| (key, Task::of_row(row)))) {
                (Some(_), _) if current.contains(&row.identity()) => continue,
                (Some(why), _) => audited.note(Verdict::Stale, format!("its table is not used: {why}")),
                (_, Err(why)) => audited.note(Verdict::Wrong, why),
                (_, Ok((_, Err(why)))) => audited.note(Verdict::Unchecked, why),
                (_, Ok((key, Ok(task)))) if key.op != task.op.key().op => {
                    if current.contains(&(&task.op.key(), row.identity().1)) {
                        continue;
                    }
                    audited.note(Verdict::Stale, "its file has changed, so it is not used")
                }
                (_, Ok((key, Ok(task)))) if key != task.op.key() => {
                    audited.note(Verdict::Wrong, format!("its shape matches no run; the key is {}", task.op.key()));
                }
                (_, Ok((_, Ok(task)))) => runnable.push((task, row, all.len())),
            }
            all.push(audited);
        }
    }
    runnable.sort_by_cached_key(|(task, ..)| task.identity());
    let (tasks, blank): (Vec<_>, Vec<_>) =
        runnable.iter().map(|(task, _, place)| (task.clone(), all[*place].clone())).unzip();
    WorkerPool::new(jit, workers)?.each(
        &tasks,
        |number, mut session| {
            let (row, mut audited) = (runnable[number].1, blank[number].clone());
            row.staleness(&session.work).into_iter().for_each(|why| audited.note(Verdict::Stale, why));
            run(&mut session, row, &mut audited).unwrap_or_else(|why| audited.note(Verdict::Unchecked, why));
            audited
        },
        |number, audited| {
            done(&audited);
            all[runnable[number].2] = audited;
        },
    );
    Ok(all)
}

/// Checks and times one row. An `Err` is a failure that is not the row's fault.
fn run(session: &mut Session, row: &Row, audited: &mut Audited) -> Result<(), Setback> {
    let default = session.begin()?;
    // Run the default first. Its outputs become the witness, which covers what the reference's sample leaves out.
    let default_setback = session.heat(&default, None)?.err();
    let default_is_right = default_setback.is_none();
    // A wrong default is an error for a library op. For a user's file, the author is responsible for its parameters.
    if let Some(setback) = default_setback.filter(|it| it.is_alarming() && !row.key.is_file()) {
        audited.note(Verdict::Wrong, format!("the cost model's schedule for it fails: {setback}"));
    }
    let checked = match compile(session, row, &default) {
        Ok(candidate) => match session.heat(&candidate, None)? {
            Ok(heat) => session.check_ragged(&candidate)?.map(|()| (candidate, heat.error)),
            Err(setback) => Err(setback),
        },
        Err(Setback::OutOfTime) => return Err(Setback::OutOfTime),
        Err(setback) => Err(setback),
    };
    let (candidate, error) = match checked {
        Ok(checked) => checked,
        Err(setback) => {
            // At run time an outdated row is skipped, whereas a row that was never valid is an error.
            let is_outdated = !setback.is_alarming() && row.has_other_source(&session.work);
            audited.note(if is_outdated { Verdict::Stale } else { Verdict::Wrong }, setback);
            return Ok(());
        }
    };
    audited.error = Some(error);
    let is_default = candidate == default;
    let rivals = [candidate].into_iter().chain((default_is_right && !is_default).then_some(default));
    let times = session.alternate(rivals.collect(), true)?;
    let (own, default) = (&times[0], &times[times.len() - 1]);
    let us = median(own);
    (audited.us, audited.default_us) = (Some(rounded(us)), default_is_right.then(|| rounded(us * ratio(default, own))));
    if beats(default, own, BEATEN) {
        audited.note(Verdict::Slower, format!("it takes {:.2} times the default's time", ratio(own, default)));
    }
    let fastest = own.iter().copied().fold(us, f64::min);
    if let Some(recorded) = row.us.filter(|recorded| fastest > recorded * DRIFTED) {
        audited.note(Verdict::Slower, format!("it takes {:.2} times its recorded time", us / recorded));
    }
    Ok(())
}

/// Compiles exactly the row's schedules, with the cost model's for any kernel that it omits.
fn compile(session: &Session, row: &Row, default: &Candidate) -> Result<Candidate, Setback> {
    let stated = row.schedules_of(&session.work)?;
    let params = stated.iter().flatten().flat_map(|schedule| schedule.params.clone());
    let shared: BTreeMap<_, _> = params.filter(|(name, _)| session.work.shared.contains(name)).collect();
    let is_whole = shared.is_empty() || stated.iter().all(Option::is_some);
    let rest = if is_whole { default.clone() } else { session.choose(shared.into_iter().collect())? };
    let schedules = stated.into_iter().zip(rest).map(|(stated, rest)| stated.unwrap_or(rest)).enumerate();
    let pending: Vec<_> = schedules.map(|(kernel, schedule)| session.compile(kernel, &schedule, false)).collect();
    pending.into_iter().map(|pending| pending.wait(None)).collect()
}
