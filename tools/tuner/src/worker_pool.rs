//! The worker pool of one command, which distributes rows and the time budget over the worker processes.
//!
//! A GPU has several rows of one shape open at once, so that it measures one while another's candidates compile. A CPU
//! has only one, because compiling would disturb its timings.

use crate::builder::Builder;
use crate::session::Session;
use crate::task::Task;
use crate::worker::{Plants, Worker};
use indicatif::{ProgressBar, ProgressStyle};
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{fs, thread};
use tempfile::TempDir;
use tilewright_jit::{Error, Jit, OpKey};

const ROWS_ON_A_GPU: usize = 3;
/// How long one compile may take, unless the user allows more.
const COMPILE_PATIENCE: Duration = Duration::from_secs(120);

pub struct Workers {
    /// For each device, the program and the arguments that make it [`serve`](crate::serve) there. They are
    /// followed by `--cache DIR`.
    pub commands: Vec<Vec<OsString>>,
    /// Whether the devices are GPUs, whose timings are not disturbed by compiling.
    pub are_gpus: bool,
    /// The end of the time budget.
    pub deadline: Option<Instant>,
    /// How long one candidate may run. By default the limit is derived from the default schedule's time.
    pub timeout: Option<Duration>,
}

pub struct WorkerPool<'a> {
    pub jit: &'a Jit,
    pub workers: &'a Workers,
    pub builder: Builder,
    pub plants: Plants,
    pub bar: ProgressBar,
    commands: Vec<Vec<OsString>>,
    /// A temporary cache, if the real one is not writable. Binaries pass between the workers through the cache.
    _spare_cache: Option<TempDir>,
}

/// A device's worker. Holding the lock gives exclusive use of the device.
pub type Station = Mutex<Worker>;

impl<'a> WorkerPool<'a> {
    pub fn new(jit: &'a Jit, workers: &'a Workers) -> Result<WorkerPool<'a>, Error> {
        let cores = rayon::current_num_threads();
        // Leave a core for each GPU's worker, or its GPU would idle.
        let threads =
            if workers.are_gpus { cores.saturating_sub(workers.commands.len()).max(cores.div_ceil(2)) } else { cores };
        let patience = COMPILE_PATIENCE.max(workers.timeout.unwrap_or_default());
        let is_writable = |folder: &&Path| {
            fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)?.write(b"?")).is_ok()
        };
        let spare_cache = jit.cache_dir().filter(is_writable).is_none().then(TempDir::new).and_then(Result::ok);
        if spare_cache.is_some() {
            let _ = writeln!(io::stderr(), "note: cannot write to the cache, so what is compiled now is not kept");
        }
        let cache = spare_cache.as_ref().map(TempDir::path).or(jit.cache_dir());
        let flag: Vec<OsString> = cache.into_iter().flat_map(|folder| ["--cache".into(), folder.into()]).collect();
        let commands: Vec<_> = workers.commands.iter().map(|command| [command.as_slice(), &flag].concat()).collect();
        let builder = Builder::new(Worker::new(&commands[0], workers.deadline), threads, patience)?;
        let style = ProgressStyle::with_template("{bar:20} {pos}/{len} {elapsed:>3} {wide_msg}");
        let bar = ProgressBar::new(0).with_style(style.expect("the template is well formed"));
        Ok(WorkerPool { jit, workers, builder, plants: Plants::from_env()?, bar, commands, _spare_cache: spare_cache })
    }

    /// Runs `work` for each task, across all devices, and passes each result to `done` on this thread as it arrives.
    /// Both receive the task's index. Tasks of one shape should be adjacent in the list.
    pub fn each<T: Send>(
        &self,
        tasks: &[Task],
        work: impl Fn(usize, Session) -> T + Sync,
        mut done: impl FnMut(usize, T),
    ) {
        let keys: Vec<_> = tasks.iter().map(|task| task.op.key()).collect();
        let (next, (sender, results)) = (AtomicUsize::new(0), mpsc::channel());
        let take = |key: &OpKey| {
            next.fetch_update(Relaxed, Relaxed, |place| (keys.get(place) == Some(key)).then_some(place + 1)).ok()
        };
        let rows_each = if self.workers.are_gpus { ROWS_ON_A_GPU } else { 1 };
        let devices = self.commands.len();
        // How many waves over all devices the rows from `first` on will take.
        let waves = |first: usize| {
            let shapes = keys[first..].chunk_by(|a, b| a == b).map(|rows| rows.len().div_ceil(rows_each));
            shapes.sum::<usize>().div_ceil(devices) as u32
        };
        let attend = |command: &[OsString], sender: mpsc::Sender<(usize, T)>| {
            let station = Mutex::new(Worker::new(command, self.workers.deadline));
            while let Some(key) = keys.get(next.load(Relaxed)) {
                let rows = || {
                    while let Some(place) = take(key) {
                        let session = Session::new(self, &station, place, &tasks[place], waves(place));
                        let _ = sender.send((place, work(place, session)));
                    }
                };
                thread::scope(|scope| (0..rows_each).for_each(|_| _ = scope.spawn(rows)));
            }
        };
        self.bar.set_length(tasks.len() as u64);
        self.bar.enable_steady_tick(Duration::from_millis(250));
        thread::scope(|scope| {
            for command in &self.commands {
                let (sender, attend) = (sender.clone(), &attend);
                scope.spawn(move || attend(command, sender));
            }
            drop(sender);
            for (place, result) in results {
                self.bar.suspend(|| done(place, result));
                self.bar.inc(1);
            }
        });
        self.bar.finish_and_clear();
    }
}
