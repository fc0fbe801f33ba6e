//! Opening a device, and the facts about it.

use crate::error::Result;
use crate::interpreter::Interpreter;
use crate::{Error, cpu, cuda};
use serde::Serialize;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use tilewright_codegen::Assembler;
use tilewright_passes::Target;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Cpu,
    Cuda,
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
    /// Multiprocessors, or the threads that run tiles.
    pub processors: u32,
    pub memory_bytes: u64,
    /// Of a CPU, one core's.
    pub l2_bytes: u64,
    pub driver: Option<String>,
    /// What makes its machine code, as tuning tables name it: `cuda-13.0` or `llvm-22`.
    pub toolchain: String,
}

pub(crate) enum Backend {
    Cpu(cpu::Pool),
    Cuda(Arc<cuda::Context>),
    Interpreter(Interpreter),
}

/// Memory, and one queue in which copies and launches run in the order they were asked for. A clone is the same
/// device; one opened again is another, and shares no memory with it.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    backend: Backend,
    target: Target,
    info: Info,
    assembler: Assembler,
    queue: Mutex<()>,
}

impl Device {
    fn new(backend: Backend, target: Target, info: Info, assembler: Assembler) -> Device {
        Device(Arc::new(Shared { backend, target, info, assembler, queue: Mutex::new(()) }))
    }

    pub fn cpu() -> Device {
        let info = cpu::info();
        Device::new(Backend::Cpu(cpu::Pool::new(info.processors as usize)), host_target(), info, Assembler::None)
    }

    /// The first Hopper GPU. If there is none, [`Error::Unavailable`] says why.
    pub fn cuda() -> Result<Device> {
        let (context, target) = cuda::Context::open()?;
        let (assembler, release) = cuda::assembler(&context)?;
        let info = context.info(format!("cuda-{release}"))?;
        Ok(Device::new(Backend::Cuda(context), target, info, assembler))
    }

    /// A GPU if the machine has one, and otherwise the CPU. One that is there but fails to open is an error, so
    /// that nothing runs a hundred times slower in silence.
    pub fn best() -> Result<Device> {
        match Device::cuda() {
            Err(Error::Unavailable(_)) => Ok(Device::cpu()),
            gpu => gpu,
        }
    }

    /// As `--device` spells it.
    pub fn named(name: &str) -> Result<Device> {
        match name.trim().to_ascii_lowercase().as_str() {
            "cpu" => Ok(Device::cpu()),
            "cuda" => Device::cuda(),
            "hip" => Err(Error::Unavailable("this version does not support `hip`; use `cpu` or `cuda`".into())),
            _ => Err(Error::Input(format!("there is no device `{name}`; use `cpu` or `cuda`"))),
        }
    }

    /// Runs kernels as the front end gives them. Its target, which only serves to choose tile sizes, is the CPU's.
    pub fn interpreter() -> Device {
        let info = Info { kind: Kind::Interpreter, name: "interpreter".into(), ..cpu::info() };
        Device::new(Backend::Interpreter(Interpreter::new(1, 0)), host_target(), info, Assembler::None)
    }

    /// Runs kernels as they are scheduled for a GPU, with one block for each of `processors`, in orders drawn from
    /// `seed`.
    pub fn simulator(target: Target, processors: u32, seed: u64) -> Device {
        let (name, processors) = (format!("{} simulator", target.name), processors.max(1));
        let info = Info { kind: Kind::Simulator, name, processors, l2_bytes: 50 << 20, ..cpu::info() };
        Device::new(Backend::Interpreter(Interpreter::new(processors, seed)), target, info, Assembler::None)
    }

    pub fn target(&self) -> &Target {
        &self.0.target
    }

    pub fn info(&self) -> &Info {
        &self.0.info
    }

    /// What turns this device's PTX into binaries.
    pub fn assembler(&self) -> &Assembler {
        &self.0.assembler
    }

    /// Whether it takes IR, through [`Device::load_ir`], rather than binaries.
    pub fn interprets(&self) -> bool {
        matches!(self.0.backend, Backend::Interpreter(_))
    }

    /// Waits for all that has been started, and reports a fault in it.
    pub fn synchronize(&self) -> Result<()> {
        drop(self.queue());
        if let Backend::Cuda(context) = self.backend() { context.stream()?.synchronize() } else { Ok(()) }
    }

    /// How long the device takes over what `work` starts.
    pub fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        if let Backend::Cuda(context) = self.backend() {
            return cuda::time(context, work);
        }
        let start = Instant::now();
        work().map(|()| start.elapsed())
    }

    pub(crate) fn backend(&self) -> &Backend {
        &self.0.backend
    }

    /// The right to touch the memory of a device that works on the host. A GPU has its stream instead.
    pub(crate) fn queue(&self) -> MutexGuard<'_, ()> {
        self.0.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is(&self, other: &Device) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info().fmt(f)
    }
}

fn host_target() -> Target {
    tilewright_codegen::target_named("cpu").expect("the CPU is always a target")
}
