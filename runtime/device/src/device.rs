//! A device, and the facts about it.

use crate::error::Result;
use crate::interpreter::Interpreter;
use crate::{Error, cpu, gpu};
use serde::Serialize;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use tilewright_codegen::Assembler;
use tilewright_passes::{NativePath, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Cpu,
    Cuda,
    Hip,
    /// Interprets the tile level.
    Interpreter,
    /// Interprets the scheduled level of a GPU target.
    Simulator,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Info {
    pub kind: Kind,
    pub name: String,
    /// A GPU's SMs (compute units on AMD), or the CPU threads that run tiles.
    pub processors: u32,
    pub memory_bytes: u64,
    /// On a CPU, the L2 of one core.
    pub l2_bytes: u64,
    pub driver: Option<String>,
    /// What makes its machine code, as tuning tables name it: `cuda-13.0`, `rocm-7.2` or `llvm-22`.
    pub toolchain: String,
}

pub(crate) enum Backend {
    Cpu(cpu::Pool),
    Gpu(Arc<gpu::Context>),
    Interpreter(Interpreter),
}

/// A device's memory, and one queue in which copies and launches run in submission order. A clone is the same device.
/// Opening the hardware again gives a separate device, which shares no memory with this one.
#[derive(Clone)]
pub struct Device {
    shared: Arc<Shared>,
    target: Arc<Target>,
}

struct Shared {
    backend: Backend,
    ordinal: usize,
    targets: Vec<Target>,
    info: Info,
    assembler: Assembler,
    queue: Mutex<()>,
}

impl Device {
    /// The first of `targets` becomes the current target.
    pub(crate) fn new(
        backend: Backend,
        ordinal: usize,
        targets: Vec<Target>,
        info: Info,
        assembler: Assembler,
    ) -> Device {
        let target = Arc::new(targets[0].clone());
        Device {
            shared: Arc::new(Shared { backend, ordinal, targets, info, assembler, queue: Mutex::new(()) }),
            target,
        }
    }

    /// What its kernels are compiled for.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Every target that it runs. The first is the fastest of those with no native paths, which need a self-test.
    pub fn targets(&self) -> &[Target] {
        &self.shared.targets
    }

    /// The same device, with another of its targets. That has all its native paths, tested or not.
    pub fn with_target(&self, name: &str) -> Result<Device> {
        let Some(target) = self.targets().iter().find(|target| target.name.eq_ignore_ascii_case(name)) else {
            let own: Vec<_> = self.targets().iter().map(|target| target.name).collect();
            let Info { kind, name: device, .. } = self.info();
            let own = own.join(" or ");
            return Err(Error::Input(format!("the {kind} device ({device}) cannot run {name}; its target is {own}")));
        };
        Ok(Device { shared: self.shared.clone(), target: Arc::new(target.clone()) })
    }

    /// The same device with the target that is faster than its first, if it has one. The caller runs the self-test.
    pub fn native(&self) -> Option<Device> {
        let is_own = |target: &&Target| !target.paths().is_empty() && !target.is_stand_in();
        self.with_target(self.targets().iter().find(is_own)?.name).ok()
    }

    /// The same device, with only some of its target's native paths. The first must be among them.
    pub fn with_paths(&self, kept: &[NativePath]) -> Device {
        Device { shared: self.shared.clone(), target: Arc::new(self.target().clone().with_paths(kept)) }
    }

    /// The driver's number for a GPU.
    pub fn ordinal(&self) -> usize {
        self.shared.ordinal
    }

    /// The same device, with one of its target's quirks switched off.
    pub fn without_quirk(&self, name: &str) -> Result<Device> {
        Ok(Device { shared: self.shared.clone(), target: Arc::new(self.target().clone().without_quirk(name)?) })
    }

    pub fn info(&self) -> &Info {
        &self.shared.info
    }

    /// On a GPU, the memory that no process holds now.
    pub fn free_bytes(&self) -> Result<Option<usize>> {
        let Backend::Gpu(context) = self.backend() else { return Ok(None) };
        let (mut free, mut total) = (0, 0);
        context.driver.make_current()?;
        // SAFETY: the GPU is current, and the pointers are to live locals.
        unsafe { context.api.memory(&mut free, &mut total) }.map(|()| Some(free))
    }

    /// What turns this device's PTX into binaries.
    pub fn assembler(&self) -> &Assembler {
        &self.shared.assembler
    }

    /// Whether it takes IR, through [`Device::load_ir`], rather than binaries.
    pub fn interprets(&self) -> bool {
        matches!(self.shared.backend, Backend::Interpreter(_))
    }

    /// Waits for all that has been started, and reports a fault in it.
    pub fn synchronize(&self) -> Result<()> {
        drop(self.queue());
        if let Backend::Gpu(context) = self.backend() { context.stream()?.synchronize() } else { Ok(()) }
    }

    /// The device time of the work that `work` submits.
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        if let Backend::Gpu(context) = self.backend() {
            return gpu::time(context, work);
        }
        let start = Instant::now();
        work().map(|()| start.elapsed())
    }

    pub(crate) fn backend(&self) -> &Backend {
        &self.shared.backend
    }

    /// Locks the memory of a device that runs on the host. A GPU uses its stream instead.
    pub(crate) fn queue(&self) -> MutexGuard<'_, ()> {
        self.shared.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is(&self, other: &Device) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info().fmt(f)
    }
}
