//! Runs a list of launches on all cores.
//!
//! A launch is often ten microseconds of work, less than it takes to wake a thread. So the pool's threads are woken
//! once for the whole list, and then follow the calling thread from launch to launch, taking tiles from a counter.
//! The caller waits only for tiles that have been taken, never for a thread, so one that is asleep or descheduled
//! holds nothing up.

use crate::error::{Error, Result};
use rayon::{ThreadPool, ThreadPoolBuilder};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

/// Independent tiles. Their number may depend on what earlier jobs wrote.
pub trait Job: Send + Sync + 'static {
    fn tiles(&self) -> Result<u64>;
    fn run(&self, tiles: Range<u64>) -> Result<()>;
}

pub struct Pool {
    threads: usize,
    /// The worker threads besides the caller. `None` if there are none, or they cannot be started.
    followers: OnceLock<Option<ThreadPool>>,
}

impl Pool {
    pub fn new(threads: usize) -> Pool {
        Pool { threads, followers: OnceLock::new() }
    }

    /// Runs each job to its end before the next one starts.
    pub fn run<J: Job>(&self, jobs: Arc<[J]>) -> Result<()> {
        let progress = jobs.iter().map(|_| Progress::default()).collect();
        let (current, failure) = (AtomicUsize::new(WAITING), OnceLock::new());
        let run = Arc::new(Run { jobs, progress, current, failure, threads: self.threads as u64 });
        let result = self.lead(&run);
        run.current.store(OVER, Release);
        result
    }

    fn lead<J: Job>(&self, run: &Arc<Run<J>>) -> Result<()> {
        for (index, (job, progress)) in run.jobs.iter().zip(&run.progress).enumerate() {
            match job.tiles()? {
                0 => {}
                1 => job.run(0..1)?,
                tiles => {
                    progress.tiles.store(tiles, Relaxed);
                    if run.current.swap(index, Release) == WAITING {
                        self.wake(run);
                    }
                    run.work(index);
                    spin_until(|| progress.done.load(Acquire) == tiles);
                    run.failure.get().cloned().map_or(Ok(()), Err)?;
                }
            }
        }
        Ok(())
    }

    fn wake<J: Job>(&self, run: &Arc<Run<J>>) {
        let start = || ThreadPoolBuilder::new().num_threads(self.threads - 1).thread_name(|i| format!("tiles-{i}"));
        if let Some(pool) = self.followers.get_or_init(|| (self.threads > 1).then(|| start().build().ok())?) {
            let run = run.clone();
            pool.spawn_broadcast(move |_| run.follow());
        }
    }
}

const WAITING: usize = usize::MAX - 1;
const OVER: usize = usize::MAX;

struct Run<J> {
    jobs: Arc<[J]>,
    progress: Vec<Progress>,
    /// The index of the running job. Storing it publishes all that earlier jobs wrote.
    current: AtomicUsize,
    /// The first error of any thread.
    failure: OnceLock<Error>,
    threads: u64,
}

/// One job's counters, in one cache line. Each job has its own, so a thread that arrives late finds nothing to take.
#[derive(Default)]
#[repr(align(64))]
struct Progress {
    tiles: AtomicU64,
    taken: AtomicU64,
    done: AtomicU64,
}

impl<J: Job> Run<J> {
    fn follow(&self) {
        let mut seen = WAITING;
        loop {
            spin_until(|| self.current.load(Relaxed) != seen);
            seen = self.current.load(Acquire);
            if seen == OVER {
                return;
            }
            self.work(seen);
        }
    }

    /// Guided self-scheduling: takes long ranges first, whose tiles share operands, and short ones last, so that all
    /// threads finish together.
    fn work(&self, index: usize) {
        let progress = &self.progress[index];
        let tiles = progress.tiles.load(Relaxed);
        let end = |start: u64| start + (tiles - start).div_ceil(2 * self.threads);
        while let Ok(start) = progress.taken.fetch_update(Relaxed, Relaxed, |start| (start < tiles).then(|| end(start)))
        {
            if let Err(error) = self.jobs[index].run(start..end(start)) {
                self.failure.get_or_init(|| error);
            }
            progress.done.fetch_add(end(start) - start, Release);
        }
    }
}

/// Spins for a few microseconds, then yields the core between polls.
fn spin_until(ready: impl Fn() -> bool) {
    let mut spins = 0;
    while !ready() {
        if spins < 256 {
            spins += 1;
            std::hint::spin_loop();
        } else {
            std::thread::yield_now();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds one to each cell, a tile apiece.
    struct Step {
        cells: Arc<Vec<AtomicU64>>,
        round: u64,
    }

    impl Job for Step {
        fn tiles(&self) -> Result<u64> {
            assert!(self.cells.iter().all(|cell| cell.load(Relaxed) == self.round), "the job before is not over");
            Ok(self.cells.len() as u64)
        }

        fn run(&self, tiles: Range<u64>) -> Result<()> {
            tiles.for_each(|tile| _ = self.cells[tile as usize].fetch_add(1, Relaxed));
            Ok(())
        }
    }

    #[test]
    fn each_tile_runs_once_and_jobs_run_in_order() {
        for threads in [1, 2, 5] {
            let pool = Pool::new(threads);
            for tiles in [0, 1, 2, 7, 1000] {
                let cells = Arc::new((0..tiles).map(|_| AtomicU64::new(0)).collect::<Vec<_>>());
                pool.run((0..200).map(|round| Step { cells: cells.clone(), round }).collect()).unwrap();
                assert!(cells.iter().all(|cell| cell.load(Relaxed) == 200));
            }
        }
    }
}
