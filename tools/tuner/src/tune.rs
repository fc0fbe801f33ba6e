//! Tunes a list of ops into a table, resuming from the rows that it already has.

use crate::contest::{Contest, Finding, Trial};
use crate::imports::Import;
use crate::seeds::seeds;
use crate::task::Task;
use crate::timer::rounded;
use crate::worker::Setback;
use crate::worker_pool::{WorkerPool, Workers};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use tilewright_jit::{Error, Jit, OpKey, Row, Setup, Table, Tables, lock};

pub struct Job {
    /// One row is tuned for each task. Of several tasks in one bucket, only the first is used.
    pub tasks: Vec<Task>,
    /// The folder of tables to write to.
    pub tables: PathBuf,
    /// I and N: only every Nth row, from the Ith.
    pub shard: (usize, usize),
    /// Whether to retune rows that were measured with the current kernels and compiler.
    pub force: bool,
    pub exhaustive: bool,
}

#[derive(Debug)]
pub struct Tuning {
    /// The file that the rows are in, if there are any.
    pub table: Option<PathBuf>,
    pub rows: Vec<Outcome>,
    /// Why some rows could not be written to it.
    pub unwritten: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub op: String,
    pub shape: BTreeMap<String, String>,
    pub tokens: u32,
    /// The roofline time.
    pub floor_us: f64,
    #[serde(flatten)]
    pub status: Status,
    pub candidates: Vec<Trial>,
}

#[derive(Debug, Serialize)]
#[serde(tag = "status", rename_all = "lowercase")]
pub enum Status {
    Tuned(Finding),
    /// An earlier run finished it.
    Kept(Finding),
    /// The budget ran out before it.
    Skipped,
    Failed {
        reason: String,
    },
}

impl Outcome {
    /// The op and its shape.
    pub fn name(&self) -> String {
        OpKey { op: self.op.clone(), shape: self.shape.clone() }.to_string()
    }

    pub fn finding(&self) -> Option<&Finding> {
        if let Status::Tuned(finding) | Status::Kept(finding) = &self.status { Some(finding) } else { None }
    }
}

/// Writes each row as soon as it is done, and then calls `done` with it. A progress bar shows on a terminal. A failure
/// affects only its own row, unless every row's input is bad.
pub fn tune(jit: &Jit, job: &Job, workers: &Workers, mut done: impl FnMut(&Outcome)) -> Result<Tuning, Error> {
    let (hardware, tasks) = (jit.hardware(), in_order(job));
    let mut table = Table { id: hardware.table_id(), rows: Vec::new() };
    let (path, old) = (table.id.path(&job.tables), open(&table, &job.tables)?);
    let outcome = |task: &Task, status, candidates| {
        let OpKey { op, shape } = task.op.key();
        Outcome { op, shape, tokens: task.op.tokens(), floor_us: rounded(task.floor_us(hardware)), status, candidates }
    };
    let (mut outcomes, mut places) = (BTreeMap::new(), Vec::new());
    for (place, task) in tasks.iter().enumerate() {
        match finished(jit, task, &old).filter(|_| !job.force && !job.exhaustive) {
            Some(finding) => _ = outcomes.insert(place, outcome(task, Status::Kept(finding), Vec::new())),
            None => places.push(place),
        }
    }
    outcomes.values().for_each(&mut done);
    // Resume unfinished rows last. Otherwise every run could spend its budget on the same rows.
    let is_begun =
        |(key, tokens): (OpKey, u32)| old.iter().any(|row| row.cut_short && row.identity() == (&key, tokens));
    places.sort_by_cached_key(|&place| is_begun(tasks[place].identity()));

    let others = jit.tables().survey().into_iter().filter_map(|found| found.table.ok());
    let known = others.filter(|other| other.id.arch.eq_ignore_ascii_case(&table.id.arch)).flat_map(|other| other.rows);
    let known = Mutex::new(known.collect::<Vec<_>>());
    let folders: BTreeSet<_> = [job.tables.clone()].into_iter().chain(Tables::user_dir()).collect();
    let imports = folders.iter().map(|folder| Import::all_in(folder)).collect::<Result<Vec<_>, _>>()?.concat();
    let (mut unwritten, mut bad_inputs) = (None, Vec::new());
    WorkerPool::new(jit, workers)?.each(
        &places.iter().map(|&place| tasks[place].clone()).collect::<Vec<_>>(),
        |_, session| {
            let seeds = seeds(hardware, &session.work, &lock(&known), &imports);
            let mut contest = Contest::new(session);
            let result = contest.run(&seeds, job.exhaustive);
            lock(&known).extend(result.iter().map(|(_, row)| row.clone()));
            (result, std::mem::take(&mut contest.trials))
        },
        |number, (result, trials)| {
            let status = match result {
                Ok((finding, row)) => {
                    // Rows that could not be written, as on a full disk, are retried with the next row.
                    table.rows.push(row);
                    unwritten = table.merge_into(&job.tables).err().map(|error| error.to_string());
                    table.rows.retain(|_| unwritten.is_some());
                    Status::Tuned(finding)
                }
                Err(Setback::OutOfTime) => Status::Skipped,
                Err(setback) => {
                    bad_inputs.extend((!setback.is_alarming()).then(|| Error::Input(setback.to_string())));
                    Status::Failed { reason: setback.to_string() }
                }
            };
            done(outcomes.entry(places[number]).or_insert(outcome(&tasks[places[number]], status, trials)));
        },
    );
    if bad_inputs.len() == tasks.len() && !tasks.is_empty() {
        return Err(bad_inputs.swap_remove(0));
    }
    let has_rows = outcomes.values().any(|outcome| outcome.finding().is_some()) && path.exists();
    Ok(Tuning { table: has_rows.then_some(path), rows: outcomes.into_values().collect(), unwritten })
}

/// This shard's rows. Rows of one shape are adjacent, so that they can share its weights.
fn in_order(job: &Job) -> Vec<Task> {
    let (mut seen, mut shapes) = (BTreeSet::new(), BTreeMap::new());
    let mut tasks: Vec<_> = job.tasks.iter().filter(|task| seen.insert(task.identity())).collect();
    tasks.sort_by_cached_key(|task| {
        let count = shapes.len();
        *shapes.entry(task.op.key()).or_insert(count)
    });
    let (shard, shards) = job.shard;
    tasks
        .into_iter()
        .zip(1..)
        .filter(|(_, number)| number % shards == shard % shards)
        .map(|(task, _)| task.clone())
        .collect()
}

/// Reads the table's existing rows. Fails if the table is not writable, so that this is known before any work.
fn open(empty: &Table, folder: &Path) -> Result<Vec<Row>, Error> {
    let path = empty.id.path(folder);
    let (parent, unusable) = (path.parent().unwrap_or(folder), |error| {
        Error::Input(format!("cannot write tables under {}: {error}", folder.display()))
    });
    std::fs::create_dir_all(parent).and_then(|()| tempfile::tempfile_in(parent)).map_err(unusable)?;
    if path.exists() { Ok(Table::read(&empty.merge_into(folder)?)?.rows) } else { Ok(Vec::new()) }
}

/// The recorded result for a task, if measuring again would repeat the same experiment.
fn finished(jit: &Jit, task: &Task, rows: &[Row]) -> Option<Finding> {
    let (key, tokens) = task.identity();
    let row = rows.iter().find(|row| row.identity() == (&key, tokens))?;
    // The key covers a file's text, so the file's path does not matter.
    let is_same = Setup { file: task.setup.file.clone(), ..row.setup.clone() } == task.setup;
    let (schedules, default_us, us, error) = (row.schedules.clone(), row.default_us?, row.us?, row.error?);
    let finding = Finding { schedules, default_us, us, error, usual_us: None, cut_short: false };
    (is_same && !row.cut_short && row.staleness(&task.op.work(jit)).is_none()).then_some(finding)
}
