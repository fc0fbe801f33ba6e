//! Tunes a list of ops into a table, within a budget.

use crate::contest::{Contest, Finding, Trial};
use crate::workload::{Stock, Workload};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use tilewright_jit::{Choice, Error, Jit, Row, Table, bucket};
use tilewright_ops::{HostTensors, Op};

pub struct Job {
    /// A row for each, at its token count. Of those in one bucket, the first counts.
    pub ops: Vec<Op>,
    /// The inputs of the only op, in place of random ones.
    pub inputs: Option<HostTensors>,
    /// When all must be done.
    pub deadline: Option<Instant>,
    /// The folder of tables to write to.
    pub tables: PathBuf,
}

#[derive(Debug, Serialize)]
pub struct Tuning {
    /// The file that the rows are in, if there are any.
    pub table: Option<PathBuf>,
    pub rows: Vec<Outcome>,
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub op: String,
    pub shape: BTreeMap<String, String>,
    pub tokens: u32,
    #[serde(flatten)]
    pub status: Status,
    pub candidates: Vec<Trial>,
}

#[derive(Debug, Serialize)]
#[serde(tag = "status", rename_all = "lowercase")]
pub enum Status {
    Tuned(Finding),
    /// The budget ran out before it.
    Skipped,
    Failed {
        reason: String,
    },
}

/// Writes each row as soon as it is done, and then calls `done` with it. A progress bar shows on a terminal. An error
/// is bad input or an unwritable table; any other failure costs only its row.
pub fn tune(jit: &Jit, job: &Job, mut done: impl FnMut(&Outcome)) -> Result<Tuning, Error> {
    let mut ops: Vec<&Op> = Vec::new();
    for op in &job.ops {
        if op.tokens() == 0 {
            return Err(Error::Input(format!("`{}` has nothing to time at 0 tokens", op.name())));
        } else if !ops.iter().any(|other| other.key() == op.key() && bucket(other.tokens()) == bucket(op.tokens())) {
            ops.push(op);
        }
    }
    // The rows of one shape follow each other, and share its weights.
    ops.sort_by_cached_key(|op| job.ops.iter().position(|first| first.key() == op.key()));
    let id = jit.hardware().table_id();
    let path = id.path(&job.tables);
    if path.exists() {
        Table::read(&path)?;
    }
    let unusable = |error| Error::Input(format!("cannot write tables under {}: {error}", job.tables.display()));
    path.parent().map(std::fs::create_dir_all).transpose().map_err(unusable)?;

    let style = ProgressStyle::with_template("{bar:20} {pos}/{len} {elapsed:>3} {prefix}: {wide_msg}");
    let bar = ProgressBar::new(ops.len() as u64).with_style(style.expect("the template is well formed"));
    bar.enable_steady_tick(Duration::from_millis(250));
    let (mut tuning, mut stock) = (Tuning { table: None, rows: Vec::new() }, Stock::default());
    let mut pace = Pace::new(job.deadline);
    for (number, op) in ops.iter().enumerate() {
        bar.set_prefix(format!("{} at {} tokens", op.key(), op.tokens()));
        bar.set_message("preparing");
        let mut candidates = Vec::new();
        let found = pace.has_time().then(|| {
            let default = op.compile(jit, &Choice::Model)?;
            let workload = Workload::new(jit, op, job.inputs.as_ref(), &mut stock)?;
            // Weights are made for a shape's first row and serve all, so that row's share starts only now.
            pace.row(ops.len() - number, |deadline| {
                let mut contest = Contest::new(jit, op, workload, deadline, &bar);
                let found: Result<(Finding, Row), Error> = contest.run(&default);
                candidates = contest.trials;
                found
            })
        });
        let status = match found {
            None => Status::Skipped,
            Some(Ok((finding, row))) => {
                tuning.table = Some(Table { id: id.clone(), rows: vec![row] }.merge_into(&job.tables)?);
                Status::Tuned(finding)
            }
            Some(Err(error)) if error.is_bad_input() => return Err(error),
            Some(Err(error)) => Status::Failed { reason: error.to_string() },
        };
        let key = op.key();
        let outcome = Outcome { op: key.op, shape: key.shape, tokens: op.tokens(), status, candidates };
        bar.suspend(|| done(&outcome));
        bar.inc(1);
        tuning.rows.push(outcome);
    }
    bar.finish_and_clear();
    Ok(tuning)
}

/// Shares the time that is left equally among the rows that are left.
struct Pace {
    deadline: Option<Instant>,
    /// The most that a row has run over. Work that has begun is finished, so that much is kept in hand.
    overrun: Duration,
}

impl Pace {
    fn new(deadline: Option<Instant>) -> Pace {
        Pace { deadline, overrun: Duration::ZERO }
    }

    fn has_time(&self) -> bool {
        self.deadline.is_none_or(|deadline| Instant::now() <= deadline)
    }

    /// Runs one of `rows` rows with its own deadline.
    fn row<T>(&mut self, rows: usize, run: impl FnOnce(Option<Instant>) -> T) -> T {
        let Some(deadline) = self.deadline else { return run(None) };
        let start = Instant::now();
        let own = start + deadline.saturating_duration_since(start).saturating_sub(self.overrun) / rows as u32;
        let result = run(Some(own));
        self.overrun = self.overrun.max(own.elapsed());
        result
    }
}
