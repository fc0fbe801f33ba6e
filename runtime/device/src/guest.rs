//! Running inside another library, such as PyTorch: on its streams, and on [borrowed](Device::borrow) memory.

use crate::device::Backend;
use crate::error::Result;
use crate::gpu::{self, GuestGraph, Handle};
use crate::graph::gpu_calls;
use crate::{Device, Error, Kind, Launch, log};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// After this many runs, the extra host time of plain launches over graph replays about equals the cost of making a
/// graph.
const RUNS_BEFORE_GRAPH: usize = 16;

/// Launches for another library's streams. On an NVIDIA GPU, a sequence of several that runs often is captured as one
/// graph, which costs the host as much as one launch.
pub struct Sequence {
    // Declared first so that it is destroyed before what it refers to.
    graph: OnceLock<GuestGraph>,
    runs: AtomicUsize,
    is_worth_a_graph: bool,
    launches: Vec<Launch>,
    device: Device,
}

impl Device {
    /// Runs `work`, which may load and bind, without disturbing the other library: its stream captures stay valid, and
    /// the thread's current GPU is restored.
    pub fn as_guest<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        match self.backend() {
            Backend::Gpu(context) => gpu::as_guest(&*context.driver, work),
            _ => Ok(work()),
        }
    }

    pub fn sequence(&self, launches: Vec<Launch>) -> Result<Sequence> {
        self.check_own(&launches)?;
        // CUDA lets a graph be destroyed while it runs, and HIP does not say that it does.
        let is_worth_a_graph = self.info().kind == Kind::Cuda && gpu_calls(&launches).count() > 1;
        Ok(Sequence { graph: OnceLock::new(), runs: 0.into(), is_worth_a_graph, launches, device: self.clone() })
    }
}

impl Sequence {
    /// As [`Device::run`], on a `CUstream` or a `hipStream_t`, which may be under capture. The CPU ignores it.
    ///
    /// # Safety
    /// The stream is 0 or a live one of this GPU. The launches' programs, the device and the tensors' memory outlive
    /// the run, and every replay of a graph that captures it: nothing here waits for that stream.
    pub unsafe fn run_on(&self, stream: usize) -> Result<()> {
        let Backend::Gpu(context) = self.device.backend() else { return self.device.run(&self.launches) };
        let (stream, calls) = (Handle(ptr::with_exposed_provenance_mut(stream)), || gpu_calls(&self.launches));
        // SAFETY: the caller vouches for the stream and the launches.
        self.device.as_guest(|| unsafe {
            if let Some(logging) = self.launches.iter().find(|launch| launch.has_log()) {
                if context.capture_of(stream)?.is_some() {
                    let why = "prints or asserts, which waits for it to end, so it cannot be captured in a graph";
                    return Err(Error::Input(format!("kernel `{}` {why}", logging.name())));
                }
                let _turn = log::turn();
                return self.launches.iter().try_for_each(|launch| {
                    context.start_on(stream, launch.0.gpu.iter())?;
                    context.api.synchronize(stream).and_then(|()| launch.drain_log())
                });
            }
            if self.is_worth_a_graph && context.capture_of(stream)?.is_none() {
                // If the graph cannot be made, plain launches still work.
                if self.runs.fetch_add(1, Ordering::Relaxed) == RUNS_BEFORE_GRAPH
                    && let Ok(graph) = GuestGraph::new(context, stream, calls())
                {
                    self.graph.get_or_init(|| graph);
                }
                if let Some(graph) = self.graph.get().filter(|graph| graph.is_for(stream)) {
                    return graph.start();
                }
            }
            context.start_on(stream, calls())
        })?
    }
}
