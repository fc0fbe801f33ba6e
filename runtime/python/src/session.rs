//! What the process keeps between calls: its devices, their kernels, and recent plans and launches.
//!
//! No kernel is ever unloaded, because nothing says when the last CUDA graph that captured it is gone.

use crate::call::{Call, Question};
use crate::exception;
use crate::torch::Place;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use rustc_hash::FxHashMap;
use std::collections::HashMap;
use std::ffi::OsString;
use std::hash::Hash;
use std::mem;
use std::path::{self, PathBuf};
use std::sync::{Arc, Mutex};
use tilewright_cli::{Tested, tested};
use tilewright_device::{Device, Kind, Sequence};
use tilewright_jit::{Error, Jit, Options, Tables, lock};
use tilewright_ops::Op;
use tilewright_passes::Target;

/// The most plans, and the most launch sequences, that are cached. A MoE layer's launches take about 15 KB.
const MOST_REMEMBERED: usize = 2048;
/// The stack size of a main thread, which the limits on a source's nesting assume.
const STACK_BYTES: usize = 8 << 20;

/// Locked only by a thread that holds the GIL, and so never at a fork.
static STATE: Mutex<State> = Mutex::new(State { options: None, machine: None, session: None });

struct State {
    options: Option<Options>,
    machine: Option<&'static Machine>,
    session: Option<Arc<Session>>,
}

/// The state that does not survive a fork. It has its own thread pool, because rayon's global one cannot be restarted.
struct Machine {
    threads: ThreadPool,
    devices: Mutex<HashMap<Machinery, Device>>,
}

/// What a call runs on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Machinery {
    Cpu,
    Gpu(Kind, usize),
    Interpreter,
}

impl Machinery {
    pub fn of(gpu: Kind, place: Place) -> Machinery {
        place.map_or(Machinery::Cpu, |index| Machinery::Gpu(gpu, index))
    }
}

/// The state that depends on the tuning tables.
pub struct Session {
    machine: &'static Machine,
    /// The command line that starts the `tilewright` command.
    program: Vec<OsString>,
    options: Options,
    jits: Mutex<HashMap<Machinery, &'static Jit>>,
    pub calls: Recent<Question, Call>,
    /// Keyed by a plan's number and its tensors' addresses, because a graph contains addresses.
    pub launches: Recent<Vec<usize>, Sequence>,
}

impl State {
    fn options(&self) -> Options {
        Options { library_key: Some(Op::library_key), ..self.options.clone().unwrap_or_default() }
    }
}

impl Session {
    pub fn current(py: Python) -> PyResult<Arc<Session>> {
        if let Some(session) = &lock(&STATE).session {
            return Ok(session.clone());
        }
        // Python code may let another thread run, so the lock is not held meanwhile.
        let program = py.import("tilewright._command")?.call_method1("program", ("main",))?.extract()?;
        let mut state = lock(&STATE);
        if let Some(session) = &state.session {
            return Ok(session.clone());
        }
        let machine = state.machine.map_or_else(Machine::start, Ok).map_err(exception)?;
        let (options, jits, calls, launches) = (state.options(), Mutex::default(), Recent::new(), Recent::new());
        state.machine = Some(machine);
        Ok(state.session.insert(Arc::new(Session { machine, program, options, jits, calls, launches })).clone())
    }

    /// Does slow `work` on the compiler's threads, without the GIL.
    pub fn apart<T: Send>(&self, py: Python, work: impl FnOnce() -> Result<T, Error> + Send) -> PyResult<T> {
        py.detach(|| self.machine.threads.install(work)).map_err(exception)
    }

    /// The JIT context of a device. Call it inside [`Session::apart`].
    pub fn jit(&self, machinery: Machinery) -> Result<&'static Jit, Error> {
        let mut jits = lock(&self.jits);
        let jit = jits
            .get(&machinery)
            .copied()
            .map_or_else(|| self.own_jit(machinery).map(|jit| &*Box::leak(Box::new(jit))), Ok)?;
        Ok(jits.entry(machinery).or_insert(jit))
    }

    /// A new context for a device, whose kernels and notes no call sees.
    pub fn own_jit(&self, machinery: Machinery) -> Result<Jit, Error> {
        let mut devices = lock(&self.machine.devices);
        let open = || match machinery {
            Machinery::Cpu => Ok(Device::cpu()),
            Machinery::Gpu(kind, index) => Device::gpu_numbered(kind, index),
            Machinery::Interpreter => Ok(Device::interpreter()),
        };
        if let Some(device) = devices.get(&machinery) {
            return Ok(Jit::new(device, self.options.clone()));
        }
        let opened = open()?;
        let Tested { device, warnings, .. } =
            tested(opened.native().unwrap_or(opened), &self.program, &self.options, drop);
        let jit = Jit::new(devices.entry(machinery).or_insert(device), self.options.clone());
        warnings.into_iter().for_each(|warning| jit.note(warning));
        Ok(jit)
    }

    /// A new context that only compiles.
    pub fn jit_for(&self, target: Target) -> Jit {
        Jit::for_target(target, None, None, self.options.clone())
    }
}

impl Machine {
    fn start() -> Result<&'static Machine, Error> {
        let threads = ThreadPoolBuilder::new().stack_size(STACK_BYTES).thread_name(|i| format!("tilewright-{i}"));
        let threads = threads.build().map_err(|error| Error::Failed(format!("cannot start threads: {error}")))?;
        Ok(Box::leak(Box::new(Machine { threads, devices: Mutex::default() })))
    }
}

/// A cache that is cleared when it is full.
pub struct Recent<K, V>(Mutex<FxHashMap<K, Arc<V>>>);

impl<K: Eq + Hash, V> Recent<K, V> {
    fn new() -> Self {
        Recent(Mutex::default())
    }

    /// `make` may let other threads run, so the lock is not held while it runs.
    pub fn get_or_make(&self, key: K, make: impl FnOnce(&K) -> PyResult<Arc<V>>) -> PyResult<Arc<V>> {
        if let Some(value) = lock(&self.0).get(&key) {
            return Ok(value.clone());
        }
        let value = make(&key)?;
        let mut map = lock(&self.0);
        if map.len() == MOST_REMEMBERED {
            map.clear();
        }
        Ok(map.entry(key).or_insert(value).clone())
    }
}

#[pyfunction]
pub fn configure(tables: Option<PathBuf>, cache: Option<PathBuf>, strict_tables: bool) -> PyResult<()> {
    let folder = |name: &str, path: Option<PathBuf>| match path {
        Some(file) if file.is_file() => {
            Err(PyValueError::new_err(format!("`{name}` should be a folder, but {} is a file", file.display())))
        }
        path => Ok(path.map(path::absolute).transpose()?),
    };
    let (tables, cache) = (folder("tables", tables)?, folder("cache", cache)?);
    lock(&STATE).options = Some(Options { tables, cache, strict_tables, ..Options::default() });
    reload();
    Ok(())
}

/// The folder that tables are written to, and the cache folder unless it is the default.
#[pyfunction]
pub fn folders() -> (Option<PathBuf>, Option<PathBuf>) {
    let Options { tables, cache, .. } = lock(&STATE).options();
    (tables.or_else(Tables::user_dir), cache)
}

/// Makes later calls read the tables again.
#[pyfunction]
pub fn reload() {
    let old = lock(&STATE).session.take();
    drop(old);
}

/// Leaks the old state in a forked child, where the parent's threads are gone and may have left locks held.
#[pyfunction]
pub fn after_fork() {
    let mut state = lock(&STATE);
    mem::forget((state.machine.take(), state.session.take()));
}
