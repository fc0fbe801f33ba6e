//! Runs checks: they compile side by side, and take turns on the device.

use crate::rig::{Rig, Stop};
use crate::suite::{self, Check};
use crate::{Outcome, Progress, Report, Status};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use tilewright_ir::Elem;
use tilewright_jit::Jit;
use tilewright_ops::{HostTensors, Ready};

#[derive(Clone, Debug)]
pub struct Options {
    /// Together with a check's name, it determines the check's inputs and random choices.
    pub seed: u64,
    /// Whether tensors lie between guard bands. Without them, a memory checker sees every stray read.
    pub guards: bool,
    /// Whether to use only small sizes, for a simulator that presents itself as a GPU.
    pub small: bool,
    /// How many random programs run. The default depends on the device's speed.
    pub programs: Option<usize>,
    /// The accumulator type in the accumulation canaries. Anything but `F32` injects their fault.
    pub accumulate: Elem,
}

impl Default for Options {
    fn default() -> Options {
        Options { seed: 0, guards: true, small: false, programs: None, accumulate: Elem::F32 }
    }
}

/// Runs the checks that are `wanted`, by name, on the JIT's device. With no device, no check runs.
pub fn run(
    jit: &Jit,
    options: &Options,
    wanted: &dyn Fn(&str) -> bool,
    progress: &(dyn Fn(Progress) + Sync),
) -> Report {
    let mut checks = jit.device().map(|device| suite::checks(device, options)).unwrap_or_default();
    checks.retain(|check| wanted(&check.name));
    run_these(jit, options, &checks, progress)
}

pub(crate) fn run_these(
    jit: &Jit,
    options: &Options,
    checks: &[Check],
    progress: &(dyn Fn(Progress) + Sync),
) -> Report {
    let Some(device) = jit.device() else { return Report::new(Vec::new()) };
    let turn = Mutex::new(());
    Report::new(in_parallel(checks, |check| {
        let rig = Rig::new(jit, device, options, &check.name, &turn, progress);
        let outcome = attempt(check, &rig);
        progress(Progress::Finished(&outcome));
        outcome
    }))
}

/// Runs an op once, as the suite's checks do: outputs that `inputs` lacks and scratch memory start as poison, and it is
/// an error if a guard band or an input is written.
pub fn run_guarded(jit: &Jit, ready: &Ready, inputs: &HostTensors, guards: bool) -> Result<HostTensors, String> {
    let (options, turn) = (Options { guards, ..Options::default() }, Mutex::new(()));
    let rig = Rig::new(jit, jit.device().ok_or("there is no device")?, &options, "", &turn, &|_| {});
    rig.run(ready.op(), ready, inputs).map_err(|(Stop::Failed(why) | Stop::Skipped(why) | Stop::Blind(why))| why)
}

fn attempt(Check { name, body }: &Check, rig: &Rig) -> Outcome {
    match catch_unwind(AssertUnwindSafe(|| body(rig))) {
        Ok(Ok(detail)) => Outcome::new(name, Status::Pass, detail),
        Ok(Err(Stop::Failed(why))) => Outcome::new(name, Status::Fail, why),
        Ok(Err(Stop::Blind(why))) => Outcome::new(name, Status::Skip, why),
        Ok(Err(Stop::Skipped(why))) => Outcome::excused(name, why),
        Err(_) => Outcome::new(name, Status::Fail, "it panicked; standard error has the message"),
    }
}

/// A parallel map on dedicated threads. A rayon thread would steal other work while it waits for the CPU device or a
/// reference, and that work could deadlock on the device lock that the thread holds.
pub(crate) fn in_parallel<T: Sync, R: Send>(items: &[T], map: impl Fn(&T) -> R + Sync) -> Vec<R> {
    // The main thread's stack size: the compiler recurses, and LLVM's frames are large.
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
