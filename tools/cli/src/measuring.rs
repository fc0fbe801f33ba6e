//! The flags of the commands that measure in worker processes, and the command that such a process runs.

use crate::flags::{DeviceName, Global, Quirks, quirks_off};
use crate::outcome::{Error, Outcome};
use crate::self_test::Paths;
use std::ffi::OsString;
use std::time::{Duration, Instant};
use tilewright_device::{Device, Kind};
use tilewright_jit::{Jit, Options};
use tilewright_tuner::{Workers, serve};

#[derive(clap::Args)]
pub struct Measuring {
    /// The target, for a device that runs more than one
    #[arg(long)]
    target: Option<String>,
    /// Stop after this long in all
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_negative_numbers = true)]
    budget: Option<Duration>,
    /// How long one candidate may run before it counts as hung [default: 5 plus 30 times what the default took]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_negative_numbers = true)]
    timeout: Option<Duration>,
    #[command(flatten)]
    quirks: Quirks,
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().filter(|&seconds| seconds > 0.0);
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or("expected a number of seconds above 0")
}

impl Measuring {
    /// The budget counts from `start`.
    pub fn open(&self, global: &Global, start: Instant) -> Result<(Jit, Workers), Error> {
        let (device, jit) = self.quirks.open(global, global.device_for_timing(self.target.as_deref())?)?;
        let deadline = self.budget.and_then(|budget| start.checked_add(budget));
        Ok((jit, Workers { deadline, timeout: self.timeout, ..workers(global, &device) }))
    }
}

/// One worker for the device, and one for each other GPU with the same name.
pub fn workers(global: &Global, device: &Device) -> Workers {
    let (kind, target) = (device.info().kind, device.target().name);
    let quirks: String = quirks_off(device).iter().map(|name| format!(" --no-quirk {name}")).collect();
    let paths: String = device.target().paths().iter().map(|path| format!(" --path {path}")).collect();
    let command = |gpu: usize| {
        let words = format!("worker --device {kind} --target {target} --gpu {gpu}{quirks}{paths}");
        global.program.iter().cloned().chain(words.split(' ').map(OsString::from)).collect()
    };
    let is_twin = |&gpu: &usize| Device::gpu(kind, gpu).is_ok_and(|other| other.info().name == device.info().name);
    let others = (1..if kind == Kind::Cpu { 1 } else { Device::count(kind) }).filter(is_twin);
    let commands = [0].into_iter().chain(others).map(command).collect();
    Workers { commands, are_gpus: kind != Kind::Cpu, deadline: None, timeout: None }
}

#[derive(clap::Args)]
pub struct WorkerArgs {
    #[arg(long)]
    target: String,
    #[arg(long)]
    gpu: usize,
    #[command(flatten)]
    quirks: Quirks,
    #[command(flatten)]
    paths: Paths,
}

pub fn work(WorkerArgs { target, gpu, quirks, paths }: &WorkerArgs, global: &Global) -> Result<Outcome, Error> {
    let device = match global.device {
        Some(DeviceName::Cuda) => Device::gpu(Kind::Cuda, *gpu)?.with_target(target)?.with_paths(&paths.all),
        Some(DeviceName::Hip) => Device::gpu(Kind::Hip, *gpu)?.with_target(target)?,
        _ => Device::cpu(),
    };
    let Err(error) = serve(&quirks.device(device)?, &Options { isolated: true, ..global.options()? });
    Err(Error::Input(format!("only the tuner can start a worker: {error}")))
}
