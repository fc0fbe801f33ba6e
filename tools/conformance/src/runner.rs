//! Runs checks: they compile side by side, and take turns on the device.

use crate::rig::{Rig, Stop};
use crate::suite::{self, Check};
use crate::{Outcome, Progress, Report, Status};
use regex::Regex;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use tilewright_jit::Jit;

#[derive(Clone, Debug)]
pub struct Options {
    /// Runs just the checks whose name has a match.
    pub only: Option<Regex>,
    /// With a check's name, decides its inputs and what it draws.
    pub seed: u64,
    /// Whether tensors lie between guard bands. Without them, a memory checker sees every stray read.
    pub guards: bool,
    /// Whether to keep to small sizes, for a simulator that poses as a GPU.
    pub small: bool,
}

impl Default for Options {
    fn default() -> Options {
        Options { only: None, seed: 0, guards: true, small: false }
    }
}

impl Options {
    /// Sets `seed`, `guards` or `small` from text, or says why not.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let value = value.trim().to_ascii_lowercase();
        let wrong = |expected| format!("`{key}` should be {expected}, but is `{value}`");
        match key.trim().to_ascii_lowercase().as_str() {
            "seed" => self.seed = value.parse().map_err(|_| wrong("a whole number"))?,
            "guards" => self.guards = value.parse().map_err(|_| wrong("`true` or `false`"))?,
            "small" => self.small = value.parse().map_err(|_| wrong("`true` or `false`"))?,
            _ => return Err(format!("the checks have no setting `{key}`; they have `seed`, `guards` and `small`")),
        }
        Ok(())
    }
}

/// Runs the suite on the JIT's device. With no device, no check runs.
pub fn run(jit: &Jit, options: &Options, progress: &(dyn Fn(Progress) + Sync)) -> Report {
    let Some(device) = jit.device() else { return Report::new(Vec::new()) };
    let mut checks = suite::checks(device, options.small);
    checks.retain(|check| options.only.as_ref().is_none_or(|only| only.is_match(&check.name)));
    let turn = Mutex::new(());
    Report::new(in_parallel(&checks, |check| {
        let rig = Rig::new(jit, device, options, &check.name, &turn, progress);
        let outcome = attempt(check, &rig);
        progress(Progress::Finished(&outcome));
        outcome
    }))
}

fn attempt(check: &Check, rig: &Rig) -> Outcome {
    let (status, detail) = match catch_unwind(AssertUnwindSafe(|| (check.body)(rig))) {
        Ok(Ok(detail)) => (Status::Pass, detail),
        Ok(Err(Stop::Failed(why))) => (Status::Fail, why),
        Ok(Err(Stop::Skipped(why))) => (Status::Skip, why),
        Err(_) => (Status::Fail, "it panicked; standard error has the message".into()),
    };
    Outcome { name: check.name.clone(), status, detail }
}

/// Maps on threads of their own. One of rayon's would take on other work while it waits for the CPU device or a
/// reference, and that work could wait for the turn that it holds.
pub(crate) fn in_parallel<T: Sync, R: Send>(items: &[T], map: impl Fn(&T) -> R + Sync) -> Vec<R> {
    // The main thread's size: the compiler recurses, and LLVM's frames are large.
    const STACK_BYTES: usize = 8 << 20;
    let next = AtomicUsize::new(0);
    let work = || {
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        taken.map_while(|i| Some((i, map(items.get(i)?)))).collect::<Vec<_>>()
    };
    let mut results = thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work).ok();
        let helpers: Vec<_> = (1..rayon::current_num_threads().min(items.len())).filter_map(spawn).collect();
        let mut results = work();
        for helper in helpers {
            results.extend(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    });
    results.sort_by_key(|&(i, _)| i);
    results.into_iter().map(|(_, result)| result).collect()
}
