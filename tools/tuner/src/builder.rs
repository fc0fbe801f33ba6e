//! Compiles candidates on all cores, in one worker process, and each only once.

use crate::task::Spec;
use crate::worker::{Candidate, Plant, Request, Setback, Worker};
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::de::DeserializeOwned;
use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};
use std::time::{Duration, Instant};
use tilewright_jit::{Error, KernelSpec, lock};
use tilewright_passes::Schedule;

/// The schedule as it was compiled.
type Built = Result<Schedule, Setback>;

pub struct Builder {
    /// Each of its threads waits for one compile.
    pool: ThreadPool,
    compiler: Arc<Compiler>,
    /// Memoised results. Rows of one shape need mostly the same kernels, and the disk cache does not record refusals.
    known: Mutex<HashMap<String, Arc<OnceLock<Built>>>>,
}

struct Compiler {
    worker: Worker,
    patience: Duration,
    /// Requests normally hold this for reading. A retry after a crash holds it for writing, to run alone.
    company: RwLock<()>,
}

/// A compile that is queued or running. Dropping it takes it off the queue.
pub struct Pending {
    built: Receiver<Built>,
    _wanted: Arc<()>,
}

impl Builder {
    pub fn new(worker: Worker, threads: usize, patience: Duration) -> Result<Builder, Error> {
        let pool = ThreadPoolBuilder::new().num_threads(threads).build();
        let pool = pool.map_err(|error| Error::Failed(format!("cannot start threads: {error}")))?;
        Ok(Builder {
            pool,
            compiler: Arc::new(Compiler { worker, patience, company: RwLock::default() }),
            known: Mutex::default(),
        })
    }

    pub fn threads(&self) -> usize {
        self.pool.current_num_threads()
    }

    pub fn choose(&self, op: &Spec, fields: Vec<(String, u32)>) -> Result<Candidate, Setback> {
        self.compiler.ask(&Request::Choose { op: op.clone(), fields })
    }

    /// Queues the compile of one kernel. `place` is the kernel's index in the op.
    pub fn start(
        &self,
        op: &Spec,
        (place, kernel): (usize, &KernelSpec),
        schedule: &Schedule,
        fit: bool,
        plant: Option<Plant>,
    ) -> Pending {
        let name = format!("{} {:?} {schedule} {fit} {plant:?}", kernel.identity(), kernel.pinned);
        let known = lock(&self.known).entry(name).or_default().clone();
        let request = Request::Build { op: op.clone(), kernel: place, schedule: schedule.clone(), fit, plant };
        let ((sender, built), wanted) = (mpsc::channel(), Arc::new(()));
        let (compiler, interest) = (self.compiler.clone(), Arc::downgrade(&wanted));
        let is_known = known.get().is_some();
        let compile = move || {
            if interest.strong_count() > 0 {
                let _ = sender.send(known.get_or_init(|| compiler.ask(&request)).clone());
            }
        };
        if is_known {
            compile()
        } else {
            self.pool.spawn_fifo(compile)
        }
        Pending { built, _wanted: wanted }
    }
}

impl Drop for Builder {
    fn drop(&mut self) {
        self.compiler.worker.retire();
    }
}

impl Compiler {
    /// Sends a request to the worker. A crash loses every compile in flight, so each of those is retried alone, and
    /// only one that crashes again is blamed.
    fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T, Setback> {
        let together = self.company.read().unwrap_or_else(PoisonError::into_inner);
        let answer = self.worker.ask(request, self.patience);
        drop(together);
        if !matches!(answer, Err(Setback::Crash(_))) {
            return answer;
        }
        let _alone = self.company.write().unwrap_or_else(PoisonError::into_inner);
        self.worker.ask(request, self.patience).map_err(|setback| match setback {
            Setback::Crash(how) => Setback::Crash(format!("while compiling, {how}")),
            other => other,
        })
    }
}

impl Pending {
    pub fn wait(self, until: Option<Instant>) -> Built {
        let left = until.map_or(Duration::MAX, |until| until.saturating_duration_since(Instant::now()));
        self.built.recv_timeout(left).unwrap_or(Err(Setback::OutOfTime))
    }
}
