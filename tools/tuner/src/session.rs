//! The state of one row on one device's worker. If the worker dies, the row is opened again on its replacement.

use crate::builder::Pending;
use crate::task::{Spec, Task};
use crate::worker::{Candidate, Heat, Request, Setback, Step, Worker};
use crate::worker_pool::{Station, WorkerPool};
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use tilewright_jit::{Work, lock};
use tilewright_passes::Schedule;

/// The timeout for opening a row and running its first candidate, when its speed is still unknown.
const FIRST_PATIENCE: Duration = Duration::from_secs(600);
/// The timeout of later candidates is `LEAST_PATIENCE` plus `SLOWDOWN` times the first one's duration.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);
const SLOWDOWN: u32 = 30;
/// Finalists that are slow take fewer turns, so as to end after about this long.
const LONGEST_FINAL: Duration = Duration::from_secs(1);

pub struct Session<'a> {
    pub pool: &'a WorkerPool<'a>,
    pub task: &'a Task,
    pub work: Work,
    /// The tuning parameters that the reference was computed with, if any.
    reference_params: Option<BTreeMap<String, u32>>,
    /// When the row's share of the budget ends.
    pub until: Option<Instant>,
    /// How long the first right candidate took to check and time.
    pub pace: Duration,
    station: &'a Station,
    number: usize,
    spec: Spec,
    /// How many ways the remaining budget must be divided.
    shares: u32,
    /// The id of the worker process in which the row was opened.
    opened_in: Option<u64>,
    witness: Option<Candidate>,
    default: Candidate,
}

impl<'a> Session<'a> {
    pub fn new(
        pool: &'a WorkerPool<'a>,
        station: &'a Station,
        number: usize,
        task: &'a Task,
        shares: u32,
    ) -> Session<'a> {
        let (work, spec) = (task.op.work(pool.jit), task.spec());
        let (reference_params, until, pace, opened_in, witness, default) = Default::default();
        Session {
            pool,
            task,
            work,
            reference_params,
            until,
            pace,
            station,
            number,
            spec,
            shares,
            opened_in,
            witness,
            default,
        }
    }

    /// Opens the row while its default compiles, and returns the default. The row's share of the budget starts only
    /// afterwards, because the weights and kernels that were prepared also serve later rows.
    pub fn begin(&mut self) -> Result<Candidate, Setback> {
        let (pool, station, spec) = (self.pool, self.station, self.spec.clone());
        pool.bar.set_message(format!("{:?}", self.task.op));
        let (opened, default) = std::thread::scope(|scope| {
            let default = scope.spawn(|| pool.builder.choose(&spec, Vec::new()));
            (self.open(&lock(station)), default.join().unwrap_or_else(|bug| std::panic::resume_unwind(bug)))
        });
        let now = Instant::now();
        self.until = pool.workers.deadline.map(|end| now + end.saturating_duration_since(now) / self.shares.max(1));
        self.default = default.and_then(|default| opened.map(|()| default))?;
        self.swear_in().map(|()| self.default.clone())
    }

    /// Runs the reference's own parameters first, so that their outputs become the witness. They define the correct
    /// result outside the reference's sample.
    fn swear_in(&mut self) -> Result<(), Setback> {
        let Some(params) = &self.reference_params else { return Ok(()) };
        // Tile sizes that the file does not declare have no first value.
        let mut declared =
            self.work.kernels.iter().flat_map(|kernel| kernel.params()).filter(|(_, values)| !values.is_empty());
        let differs = |(name, _): (String, _)| {
            self.default.iter().any(|it| it.params.get(&name).is_some_and(|own| *own != params[&name]))
        };
        let plain = declared.any(differs).then(|| self.plain()).flatten();
        plain.map_or(Ok(()), |plain| self.heat(&plain, None).map(drop))
    }

    /// The candidate with the reference's parameters.
    pub fn plain(&self) -> Option<Candidate> {
        self.choose(self.reference_params.clone()?.into_iter().collect()).ok()
    }

    /// The cost model's choice among the candidates that have these fields.
    pub fn choose(&self, fields: Vec<(String, u32)>) -> Result<Candidate, Setback> {
        self.pool.builder.choose(&self.spec, fields)
    }

    /// With `fit`, the schedule may be cut down to what the target allows.
    pub fn compile(&self, kernel: usize, schedule: &Schedule, fit: bool) -> Pending {
        self.pool.builder.start(
            &self.spec,
            (kernel, &self.work.kernels[kernel]),
            schedule,
            fit,
            self.pool.plants.take(true),
        )
    }

    /// Checks and times a candidate. The inner error is the candidate's fault, and the outer one is not.
    pub fn heat(&mut self, candidate: &Candidate, best_us: Option<f64>) -> Result<Result<Heat, Setback>, Setback> {
        let worker = lock(self.station);
        self.open(&worker)?;
        let (plant, start) = (
            self.witness.as_ref().filter(|_| *candidate != self.default).and_then(|_| self.pool.plants.take(false)),
            Instant::now(),
        );
        let heat = self.ask(&worker, Step::Try { candidate: candidate.clone(), best_us, plant }, self.patience());
        if heat.is_ok() && self.witness.is_none() {
            (self.witness, self.pace) = (Some(candidate.clone()), start.elapsed());
        }
        if let Err(Setback::OutOfTime) = heat { Err(Setback::OutOfTime) } else { Ok(heat) }
    }

    /// Checks a candidate at other sizes that the row serves. The inner error is the candidate's fault, and the outer
    /// one is not.
    pub fn check_ragged(&mut self, candidate: &Candidate) -> Result<Result<(), Setback>, Setback> {
        let worker = lock(self.station);
        self.open(&worker)?;
        match self.ask(&worker, Step::CheckRagged { candidate: candidate.clone() }, self.patience()) {
            Err(Setback::OutOfTime) => Err(Setback::OutOfTime),
            verdict => Ok(verdict),
        }
    }

    /// Times correct candidates in interleaved turns. Outside the final, the turns are few and short.
    pub fn alternate(&mut self, candidates: Vec<Candidate>, is_final: bool) -> Result<Vec<Vec<f64>>, Setback> {
        let worker = lock(self.station);
        self.open(&worker)?;
        let left = self.until.map_or(Duration::MAX, |until| until.saturating_duration_since(Instant::now()));
        let patience = self.patience().saturating_mul(2 * candidates.len() as u32).saturating_add(LONGEST_FINAL);
        self.ask(
            &worker,
            Step::Alternate { candidates, within: is_final.then(|| LONGEST_FINAL.min(left / 2)) },
            patience,
        )
    }

    fn patience(&self) -> Duration {
        let measured = self.witness.as_ref().map(|_| LEAST_PATIENCE + self.pace * SLOWDOWN);
        self.pool.workers.timeout.or(measured).unwrap_or(FIRST_PATIENCE)
    }

    fn open(&mut self, worker: &Worker) -> Result<(), Setback> {
        if self.opened_in.is_some() && self.opened_in == worker.life() {
            return Ok(());
        }
        let patience = FIRST_PATIENCE.max(self.pool.workers.timeout.unwrap_or_default());
        let attempt = || {
            let params = self.ask(
                worker,
                Step::Open { op: self.spec.clone().into(), setup: self.task.setup.clone() },
                patience,
            )?;
            let again = self.witness.clone().map(|candidate| Step::Try { candidate, best_us: None, plant: None });
            again.map(|step| self.ask::<Heat>(worker, step, patience)).transpose().map(|_| params)
        };
        // Retry once: the worker may have been killed from outside, which is no candidate's fault.
        let params =
            attempt().or_else(|setback| if let Setback::Crash(_) = setback { attempt() } else { Err(setback) })?;
        (self.reference_params, self.opened_in) = (params, worker.life());
        Ok(())
    }

    fn ask<T: DeserializeOwned>(&self, worker: &Worker, step: Step, patience: Duration) -> Result<T, Setback> {
        worker.ask(&Request::Measure(self.number, step), patience).inspect_err(|setback| {
            if setback.is_alarming() && !matches!(setback, Setback::Wrong(_)) {
                worker.dismiss();
            }
        })
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        let worker = lock(self.station);
        if self.opened_in.is_some() && self.opened_in == worker.life() {
            let _ = self.ask::<()>(&worker, Step::Close, self.patience());
        }
    }
}
