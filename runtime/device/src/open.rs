//! Finding and opening devices.

use crate::device::Backend;
use crate::error::Result;
use crate::gpu::{Context, Opened, as_guest};
use crate::interpreter::Interpreter;
use crate::{Device, Error, Info, Kind, cpu, cuda, hip};
use tilewright_codegen::Assembler;
use tilewright_passes::{Target, Vendor};

impl Device {
    pub fn cpu() -> Device {
        let info = cpu::info();
        on_host(Backend::Cpu(cpu::Pool::new(info.processors as usize)), host_target(), info)
    }

    /// The number of supported GPUs of a kind. If it is 0, [`Device::gpu`] says why.
    pub fn count(kind: Kind) -> usize {
        ordinals(kind).map_or(0, |ordinals| ordinals.len())
    }

    /// Opens a supported GPU, counting from 0. If there is none at all, [`Error::Unavailable`] says why.
    pub fn gpu(kind: Kind, index: usize) -> Result<Device> {
        let ordinals = ordinals(kind)?;
        let Some(&ordinal) = ordinals.get(index) else {
            return Err(Error::Input(format!("there is no {kind} GPU {index}; the last is {}", ordinals.len() - 1)));
        };
        open(kind, ordinal)
    }

    /// Opens a GPU by the driver's ordinal, which is how other libraries in the process number it.
    pub fn gpu_numbered(kind: Kind, ordinal: usize) -> Result<Device> {
        match survey(kind)?.into_iter().nth(ordinal) {
            None => Err(Error::Input(format!("the {kind} driver has no GPU {ordinal}"))),
            Some(Some(why)) => Err(Error::Unavailable(why)),
            Some(None) => open(kind, ordinal as i32),
        }
    }

    /// A GPU if the machine has one, and otherwise the CPU. A GPU that fails to open is an error, so that nothing
    /// silently runs a hundred times slower.
    pub fn best() -> Result<Device> {
        let mut gpus = [Kind::Cuda, Kind::Hip].into_iter().map(|kind| Device::gpu(kind, 0));
        gpus.find(|gpu| !matches!(gpu, Err(Error::Unavailable(_)))).unwrap_or_else(|| Ok(Device::cpu()))
    }

    /// Why there is no GPU to use, on a machine that has a driver or a runtime for one.
    pub fn lost_gpu() -> Option<String> {
        [(Kind::Cuda, cuda::NO_DRIVER), (Kind::Hip, hip::NO_ROCM)].into_iter().find_map(|(kind, absent)| {
            match Device::gpu(kind, 0) {
                Err(Error::Unavailable(why)) if !why.starts_with(absent) => Some(why),
                _ => None,
            }
        })
    }

    /// The first device that runs a target of that name, set to that device's own variant of the target. Its native paths are untested.
    pub fn for_target(target: &Target) -> Result<Device> {
        let kind = match target.gpu().map(|gpu| gpu.vendor) {
            None => return Ok(Device::cpu()),
            Some(Vendor::Nvidia) => Kind::Cuda,
            Some(Vendor::Amd) => Kind::Hip,
        };
        let open = |index| {
            let device = Device::gpu(kind, index)?.with_target(target.name)?;
            let why = || {
                Error::Input(format!(
                    "{} only stands in for {}; give `--device {kind}` to use it",
                    device.info().name,
                    target.name
                ))
            };
            if device.target().is_stand_in() { Err(why()) } else { Ok(device) }
        };
        open(0).or_else(|error| (1..Device::count(kind)).find_map(|index| open(index).ok()).ok_or(error))
    }

    /// As `--device` spells it.
    pub fn named(name: &str) -> Result<Device> {
        match name.trim().to_ascii_lowercase().as_str() {
            "cpu" => Ok(Device::cpu()),
            "cuda" => Device::gpu(Kind::Cuda, 0),
            "hip" => Device::gpu(Kind::Hip, 0),
            _ => Err(Error::Input(format!("there is no device `{name}`; use `cpu`, `cuda` or `hip`"))),
        }
    }

    /// Runs kernels as the front end gives them. Its target, which only serves to choose tile sizes, is the CPU's.
    pub fn interpreter() -> Device {
        let info = Info { kind: Kind::Interpreter, name: "interpreter".into(), ..cpu::info() };
        on_host(Backend::Interpreter(Interpreter::new(1, 0)), host_target(), info)
    }

    /// Runs kernels as they are scheduled for a GPU, with one block for each of `processors`, in orders drawn from
    /// `seed`.
    pub fn simulator(target: Target, processors: u32, seed: u64) -> Device {
        let (name, processors) = (format!("{} simulator", target.name), processors.max(1));
        let info = Info { kind: Kind::Simulator, name, processors, l2_bytes: 50 << 20, ..cpu::info() };
        on_host(Backend::Interpreter(Interpreter::new(processors, seed)), target, info)
    }
}

fn open(kind: Kind, ordinal: i32) -> Result<Device> {
    let Opened { driver, targets, info, assembler } =
        if kind == Kind::Cuda { cuda::open(ordinal) } else { hip::open(ordinal) }?;
    let context = as_guest(&*driver, || Context::new(driver.clone()))??;
    Ok(Device::new(Backend::Gpu(context), ordinal as usize, targets, info, assembler))
}

/// For each GPU, the reason it cannot be used, or `None` if it can.
fn survey(kind: Kind) -> Result<Vec<Option<String>>> {
    match kind {
        Kind::Cuda => cuda::survey(),
        Kind::Hip => hip::survey(),
        _ => Err(Error::Input(format!("`{kind}` is not a kind of GPU"))),
    }
}

/// The driver's ordinals of the supported GPUs. Fails if there is none.
fn ordinals(kind: Kind) -> Result<Vec<i32>> {
    let survey = survey(kind)?;
    let ordinals: Vec<_> = (0..).zip(&survey).filter(|(_, why)| why.is_none()).map(|(ordinal, _)| ordinal).collect();
    match survey.into_iter().next() {
        Some(Some(why)) if ordinals.is_empty() => Err(Error::Unavailable(why)),
        _ => Ok(ordinals),
    }
}

fn on_host(backend: Backend, target: Target, info: Info) -> Device {
    Device::new(backend, 0, vec![target], info, Assembler::None)
}

fn host_target() -> Target {
    tilewright_codegen::target_named("cpu").expect("the CPU is always a target")
}
