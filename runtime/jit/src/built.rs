//! Compiles a kernel with a schedule, unless memory or the disk has the result.

use crate::error::Result;
use crate::notes::lock;
use crate::store::Key;
use crate::{Error, Jit, KernelSpec};
use rayon::prelude::*;
use serde::Serialize;
use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};
use tilewright_codegen::{Compiled, Stage};
use tilewright_device::{Device, Program};
use tilewright_passes::{LaunchPlan, Schedule, Vendor};

const KIND: &str = "binaries";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CacheUse {
    Hit,
    Miss,
}

/// A kernel that is ready to be loaded.
#[derive(Clone)]
pub struct Built {
    pub cache: CacheUse,
    product: Arc<Product>,
}

enum Product {
    Binary { compiled: Box<Compiled>, device: Option<Device>, loaded: OnceLock<Program> },
    Interpreted(Program),
}

/// A context's cache statistics since it was created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counters {
    /// The misses that compiled successfully.
    pub compiled: u64,
    pub hits: u64,
    pub misses: u64,
}

/// The cache in memory.
#[derive(Default)]
pub(crate) struct Binaries {
    products: Mutex<HashMap<Key, Arc<Product>>>,
    /// A lock for each key. Threads that want one kernel at the same time wait for the first, and so compile it once.
    turns: Mutex<HashMap<Key, Arc<Mutex<()>>>>,
    counters: Mutex<Counters>,
}

impl Built {
    pub fn plan(&self) -> &LaunchPlan {
        match &*self.product {
            Product::Binary { compiled, .. } => &compiled.plan,
            Product::Interpreted(program) => program.plan(),
        }
    }

    /// `None` on a device that interprets.
    pub fn compiled(&self) -> Option<&Compiled> {
        if let Product::Binary { compiled, .. } = &*self.product { Some(compiled) } else { None }
    }

    /// Loads it on the context's device on the first call, and returns the same program after that.
    pub fn program(&self) -> Result<Program> {
        match &*self.product {
            Product::Interpreted(program) => Ok(program.clone()),
            Product::Binary { device: None, .. } => {
                Err(Error::Input(format!("kernel `{}` was compiled for no device", self.plan().kernel)))
            }
            Product::Binary { compiled, device: Some(device), loaded } => {
                let load = || device.load(&compiled.binary, &compiled.plan);
                let program = loaded.get().cloned().map_or_else(load, Ok)?;
                Ok(loaded.get_or_init(|| program).clone())
            }
        }
    }
}

impl fmt::Debug for Built {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Built").field(&self.plan().kernel).field(&self.cache).finish()
    }
}

impl Jit {
    pub fn counters(&self) -> Counters {
        *lock(&self.binaries.counters)
    }

    pub fn build(&self, kernel: &KernelSpec, schedule: &Schedule) -> Result<Built> {
        let schedule = &kernel.canonical(schedule)?;
        let key = self.key(kernel, schedule);
        let turn = lock(&self.binaries.turns).entry(key).or_default().clone();
        let _turn = lock(&turn);
        let remembered = lock(&self.binaries.products).get(&key).cloned();
        let (product, cache) = match remembered.or_else(|| self.fetch(key).map(Arc::new)) {
            Some(product) => {
                lock(&self.binaries.counters).hits += 1;
                (product, CacheUse::Hit)
            }
            None => {
                lock(&self.binaries.counters).misses += 1;
                let product = self.make(key, kernel, schedule)?;
                lock(&self.binaries.counters).compiled += 1;
                (Arc::new(product), CacheUse::Miss)
            }
        };
        Ok(Built { cache, product: lock(&self.binaries.products).entry(key).or_insert(product).clone() })
    }

    /// Builds on all cores. A job that repeats an earlier one is built once.
    pub fn build_all(&self, jobs: &[(&KernelSpec, &Schedule)]) -> Vec<Result<Built>> {
        let keys: Vec<_> = jobs.iter().map(|(kernel, schedule)| self.key(kernel, schedule)).collect();
        let mut fresh: HashMap<_, _> = keys.iter().zip(jobs).collect();
        fresh.retain(|key, _| !lock(&self.binaries.products).contains_key(key));
        let mut made: HashMap<_, _> =
            fresh.into_par_iter().map(|(key, (kernel, schedule))| (key, self.build(kernel, schedule))).collect();
        let jobs = keys.iter().zip(jobs);
        jobs.map(|(key, (kernel, schedule))| made.remove(key).unwrap_or_else(|| self.build(kernel, schedule))).collect()
    }

    /// Adds a precompiled binary to the cache in memory, so that it is loaded once for each key.
    pub(crate) fn adopt(&self, key: Key, compiled: impl FnOnce() -> Compiled) -> Built {
        let product =
            lock(&self.binaries.products).entry(key).or_insert_with(|| Arc::new(self.binary(compiled()))).clone();
        Built { cache: CacheUse::Hit, product }
    }

    /// The text of one stage of the compiler.
    pub fn emit(&self, kernel: &KernelSpec, schedule: &Schedule, stage: Stage) -> Result<String> {
        let schedule = &kernel.canonical(schedule)?;
        tilewright_codegen::emit(kernel.specialize(&schedule.params)?, &self.hardware().target, schedule, stage)
            .map_err(|error| explain(kernel, schedule, error))
    }

    fn key(&self, kernel: &KernelSpec, schedule: &Schedule) -> Key {
        // Only NVIDIA's binaries name their source file.
        let is_named = self.hardware().target.gpu().is_some_and(|gpu| gpu.vendor == Vendor::Nvidia);
        let path = kernel.source.path.as_deref().filter(|_| is_named).unwrap_or_default();
        Key::of(&[&self.toolchain, &kernel.identity(), path, &format!("{schedule:?}")])
    }

    fn interpreter(&self) -> Option<&Device> {
        self.device().filter(|device| device.interprets())
    }

    fn binary(&self, compiled: Compiled) -> Product {
        Product::Binary { compiled: compiled.into(), device: self.device().cloned(), loaded: OnceLock::new() }
    }

    fn fetch(&self, key: Key) -> Option<Product> {
        let store = self.store.as_ref().filter(|_| self.interpreter().is_none())?;
        let ((kind, resources, plan), binary) = store.read(KIND, key)?;
        Some(self.binary(Compiled { binary, kind, plan, resources }))
    }

    fn make(&self, key: Key, kernel: &KernelSpec, schedule: &Schedule) -> Result<Product> {
        let ir = kernel.specialize(&schedule.params)?;
        if let Some(device) = self.interpreter() {
            return device.load_ir(ir, schedule).map(Product::Interpreted).map_err(|error| match error {
                tilewright_device::Error::Refused(refusal) => kernel.refused(schedule, &refusal),
                error => error.into(),
            });
        }
        let assembler = self.assembler.as_ref().map_err(Error::clone)?;
        let compiled = tilewright_codegen::compile(ir, &self.hardware().target, schedule, assembler)
            .map_err(|error| explain(kernel, schedule, error))?;
        self.save(KIND, key, &(compiled.kind, compiled.resources, &compiled.plan), &compiled.binary);
        Ok(self.binary(compiled))
    }
}

fn explain(kernel: &KernelSpec, schedule: &Schedule, error: tilewright_codegen::Error) -> Error {
    match error {
        tilewright_codegen::Error::Refused(refusal) => kernel.refused(schedule, &refusal),
        error => Error::Failed(format!("kernel `{}` with the schedule {schedule}: {error}", kernel.name)),
    }
}
