//! Kernels that are loaded on a device, and binding them to arguments.

use crate::arguments::Arguments;
use crate::device::Backend;
use crate::error::Result;
use crate::log::Log;
use crate::{Device, Error, Tensor, cpu, gpu};
use std::fmt;
use std::sync::Arc;
use tilewright_codegen::CpuKernel;
use tilewright_ir::message::LOG;
use tilewright_ir::{Kernel, Scalar};
use tilewright_passes::{Grid, LaunchPlan, Schedule};

/// A loaded kernel. Its code stays loaded as long as any clone or launch of it lives.
#[derive(Clone)]
pub struct Program(Arc<Loaded>);

struct Loaded {
    device: Device,
    plan: LaunchPlan,
    code: Code,
    log: Option<Log>,
}

enum Code {
    Cpu(Vec<Arc<CpuKernel>>),
    Gpu(gpu::Module),
    /// With its grid, if it has been scheduled.
    Ir(Box<Kernel>, Option<Grid>),
}

/// A kernel with checked arguments, which it keeps alive. It can be run any number of times.
#[derive(Clone)]
pub struct Launch(pub(crate) Arc<Bound>);

pub(crate) struct Bound {
    program: Program,
    pub arguments: Arc<Arguments>,
    /// Only the list for the program's device has entries.
    pub cpu: Vec<cpu::Call>,
    pub gpu: Vec<gpu::Call>,
}

impl Device {
    /// Loads what the compiler made for this device's target. The binary is trusted to do as its plan says.
    pub fn load(&self, binary: &[u8], plan: &LaunchPlan) -> Result<Program> {
        let (name, version) = (&plan.kernel, plan.version);
        if version != LaunchPlan::VERSION {
            return Err(Error::Input(format!(
                "the plan of `{name}` has version {version}, not {}",
                LaunchPlan::VERSION
            )));
        }
        let code = match self.backend() {
            Backend::Cpu(_) => {
                let kernels = plan.launches.iter().map(|launch| CpuKernel::load(binary, launch).map(Arc::new));
                let kernels = kernels.collect::<std::result::Result<_, _>>();
                Code::Cpu(kernels.map_err(|error| Error::Failed(format!("kernel `{name}`: {error}")))?)
            }
            Backend::Gpu(context) => Code::Gpu(gpu::Module::load(context, binary, plan)?),
            Backend::Interpreter(_) => return Err(Error::Input("the interpreter takes IR, not a binary".into())),
        };
        self.program(plan.clone(), code)
    }

    /// Loads a tile-level kernel on an interpreter. The simulator schedules it first.
    pub fn load_ir(&self, mut kernel: Kernel, schedule: &Schedule) -> Result<Program> {
        if !self.interprets() {
            return Err(Error::Input(format!("{} takes a binary, not IR", self.info().kind)));
        }
        let (mut quirks, mut grid) = (Vec::new(), None);
        if let Some(gpu) = self.target().gpu() {
            let prepared = tilewright_passes::prepare(kernel, self.target(), schedule)?;
            let scheduled = tilewright_passes::schedule(&prepared, gpu)?;
            (kernel, grid, quirks) = (scheduled.kernel, Some(scheduled.grid), prepared.quirks);
        }
        let plan = LaunchPlan::new(&kernel, Vec::new(), quirks);
        self.program(plan, Code::Ir(Box::new(kernel), grid))
    }

    fn program(&self, plan: LaunchPlan, code: Code) -> Result<Program> {
        let log = (!plan.messages.is_empty()).then(|| Log::new(self)).transpose()?;
        Ok(Program(Arc::new(Loaded { device: self.clone(), plan, code, log })))
    }
}

impl Program {
    pub fn plan(&self) -> &LaunchPlan {
        &self.0.plan
    }

    /// Takes each of the plan's tensors and scalars by name. A dynamic dimension comes from the tensors that have it.
    pub fn bind(&self, tensors: &[(&str, &Tensor)], scalars: &[(&str, Scalar)]) -> Result<Launch> {
        let Loaded { device, plan, code, log } = &*self.0;
        let with_log = log.as_ref().map(|log| [tensors, &[(LOG, &log.0)]].concat());
        let arguments = Arc::new(Arguments::new(device, plan, with_log.as_deref().unwrap_or(tensors), scalars)?);
        if log.is_some() && arguments.has_peers() {
            let why = "such launches take turns, and so could not meet their peers";
            return Err(Error::Input(format!(
                "kernel `{}` has a shared tensor, so it cannot print or assert: {why}",
                plan.kernel
            )));
        }
        let (mut cpu, mut gpu) = (Vec::new(), Vec::new());
        match code {
            Code::Cpu(kernels) => {
                cpu.extend(kernels.iter().map(|kernel| cpu::Call::new(&plan.kernel, kernel, &arguments)))
            }
            Code::Gpu(module) => gpu = module.bind(plan, &arguments, device.info().processors)?,
            Code::Ir(_, Some(grid)) if grid.overflows(&arguments.scalars) => {
                return Err(Error::too_many_tiles(&plan.kernel));
            }
            Code::Ir(..) => {}
        }
        Ok(Launch(Arc::new(Bound { program: self.clone(), arguments, cpu, gpu })))
    }
}

impl Launch {
    /// The kernel's name.
    pub fn name(&self) -> &str {
        &self.plan().kernel
    }

    /// Its tensors, with their axes in the kernel's order.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.plan().tensors.iter().map(|data| data.name.as_str()).zip(&self.0.arguments.tensors)
    }

    pub fn scalars(&self) -> impl Iterator<Item = (&str, Scalar)> {
        self.plan().args.iter().map(|data| data.name.as_str()).zip(self.0.arguments.scalars.iter().copied())
    }

    /// Whether their order matters, because one may write what the other touches.
    pub fn conflicts_with(&self, other: &Launch) -> bool {
        let [own, others] = [self, other].map(|it| it.plan().tensors.iter().zip(&it.0.arguments.tensors));
        own.into_iter()
            .any(|(a, x)| others.clone().any(|(b, y)| (a.mutable || b.mutable) && x.buffer().overlaps(y.buffer())))
    }

    pub(crate) fn plan(&self) -> &LaunchPlan {
        self.0.program.plan()
    }

    pub(crate) fn has_peers(&self) -> bool {
        self.0.arguments.has_peers()
    }

    /// Whether the kernel prints or asserts.
    pub(crate) fn has_log(&self) -> bool {
        self.0.program.0.log.is_some()
    }

    /// Waits for the device, and reports what the kernel has printed and asserted.
    pub(crate) fn drain_log(&self) -> Result<()> {
        self.0.program.0.log.as_ref().map_or(Ok(()), |log| log.drain(self.0.program.plan()))
    }

    pub(crate) fn device(&self) -> &Device {
        &self.0.program.0.device
    }

    pub(crate) fn ir(&self) -> Option<&Kernel> {
        if let Code::Ir(kernel, _) = &self.0.program.0.code { Some(kernel) } else { None }
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Program").field(&self.plan().kernel).finish()
    }
}

impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Launch").field(&self.name()).finish()
    }
}
