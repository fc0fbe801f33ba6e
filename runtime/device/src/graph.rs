//! Running launches: once, or as a graph that is cheap to replay.

use crate::device::Backend;
use crate::error::Result;
use crate::{Device, Error, Launch, cpu, gpu, log};
use std::sync::Arc;

/// Launches in a fixed order on fixed tensors. Each run sees what the tensors hold by then.
pub struct Graph {
    // Declared first so that it is destroyed before what it refers to.
    replay: Replay,
    launches: Vec<Launch>,
    device: Device,
}

enum Replay {
    Cpu(Arc<[cpu::Call]>),
    Gpu(gpu::Graph),
    OneByOne,
}

impl Device {
    /// Starts launches in order. A GPU may still be running them on return; reading a buffer waits for it. So does
    /// this, after each kernel that prints or asserts.
    pub fn run(&self, launches: &[Launch]) -> Result<()> {
        self.check_own(launches)?;
        let _turn = launches.iter().any(Launch::has_log).then(log::turn);
        let mut runs = launches.chunk_by(|a, b| !a.has_log() && a.has_peers() == b.has_peers());
        runs.try_for_each(|run| self.start(run).and_then(|()| run[run.len() - 1].drain_log()))
    }

    /// Either all the launches have peers, or none has.
    fn start(&self, launches: &[Launch]) -> Result<()> {
        match self.backend() {
            // Its peers need the queue and the other cores to catch up, so it takes its tiles in order on this thread.
            Backend::Cpu(_) if launches[0].has_peers() => cpu::Pool::new(1).run(cpu_calls(launches)),
            Backend::Cpu(pool) => {
                let _queue = self.queue();
                pool.run(cpu_calls(launches))
            }
            Backend::Gpu(context) => {
                let stream = context.stream()?;
                gpu_calls(launches).try_for_each(|call| context.driver.start(&stream, call))
            }
            Backend::Interpreter(interpreter) => {
                let _queue = (!launches[0].has_peers()).then(|| self.queue());
                let mut kernels = launches.iter().filter_map(|launch| Some((launch.ir()?, &launch.0.arguments)));
                kernels.try_for_each(|(kernel, arguments)| interpreter.run(self, kernel, arguments))
            }
        }
    }

    /// Records launches without running them.
    pub fn graph(&self, launches: Vec<Launch>) -> Result<Graph> {
        self.check_own(&launches)?;
        let replay = match self.backend() {
            _ if launches.iter().any(Launch::has_log) => Replay::OneByOne,
            Backend::Cpu(_) if !launches.iter().any(Launch::has_peers) => Replay::Cpu(cpu_calls(&launches)),
            Backend::Gpu(context) if gpu_calls(&launches).next().is_some() => {
                Replay::Gpu(gpu::Graph::capture(context, gpu_calls(&launches))?)
            }
            _ => Replay::OneByOne,
        };
        Ok(Graph { replay, launches, device: self.clone() })
    }

    pub(crate) fn check_own(&self, launches: &[Launch]) -> Result<()> {
        match launches.iter().find(|launch| !launch.device().is(self)) {
            Some(launch) => Err(Error::Input(format!("kernel `{}` was loaded on another device", launch.name()))),
            None => Ok(()),
        }
    }
}

impl Graph {
    /// As [`Device::run`].
    pub fn run(&self) -> Result<()> {
        match (&self.replay, self.device.backend()) {
            (Replay::Cpu(calls), Backend::Cpu(pool)) => {
                let _queue = self.device.queue();
                pool.run(calls.clone())
            }
            (Replay::Gpu(graph), _) => graph.start(),
            _ => self.device.run(&self.launches),
        }
    }

    pub fn launches(&self) -> &[Launch] {
        &self.launches
    }
}

fn cpu_calls(launches: &[Launch]) -> Arc<[cpu::Call]> {
    launches.iter().flat_map(|launch| &launch.0.cpu).cloned().collect()
}

pub(crate) fn gpu_calls(launches: &[Launch]) -> impl Iterator<Item = &gpu::Call> {
    launches.iter().flat_map(|launch| &launch.0.gpu)
}
