//! Running inside another library, such as PyTorch: on its streams, and on [borrowed](Device::borrow) memory.

use crate::device::Backend;
use crate::error::Result;
use crate::gpu::{self, GuestGraph, Handle};
use crate::graph::gpu_calls;
use crate::relocate::Relocatable;
use crate::{Buffer, Device, Error, Kind, Launch, log};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

/// After this many runs, the extra host time of plain launches over graph replays about equals the cost of making a
/// graph.
const RUNS_BEFORE_GRAPH: usize = 16;

/// Launches for another library's streams. On an NVIDIA GPU, a sequence of several that runs often is captured as one
/// graph, which costs the host as much as one launch.
pub struct Sequence {
    // Declared first so that it is destroyed before what it refers to.
    graph: OnceLock<GuestGraph>,
    runs: AtomicUsize,
    /// Those of the regions that it was made with.
    addresses: Vec<usize>,
    bound: Arc<Bound>,
}

/// What a sequence shares with its [moved](Sequence::moved) copies.
struct Bound {
    is_worth_a_graph: bool,
    workspace_bytes: usize,
    calls: Relocatable,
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

    /// The launches' tensors are parts of the borrowed `regions`.
    pub fn sequence(&self, launches: Vec<Launch>, regions: &[Buffer]) -> Result<Sequence> {
        self.check_own(&launches)?;
        // CUDA lets a graph be destroyed while it runs, and HIP does not say that it does.
        let is_worth_a_graph = self.info().kind == Kind::Cuda && gpu_calls(&launches).count() > 1;
        let (calls, addresses) = (Relocatable::new(&launches, regions), regions.iter().map(Buffer::address).collect());
        let workspace_bytes = gpu_calls(&launches).filter_map(|call| Some(call.workspace?.1)).max().unwrap_or(0);
        let bound = Arc::new(Bound { is_worth_a_graph, workspace_bytes, calls, launches, device: self.clone() });
        Ok(Sequence { graph: OnceLock::new(), runs: 0.into(), addresses, bound })
    }
}

impl Sequence {
    /// The same launches with their regions at other addresses, unless they must be bound and checked again for those.
    pub fn moved(&self, addresses: &[usize]) -> Option<Sequence> {
        let Bound { calls, device, .. } = &*self.bound;
        (matches!(device.backend(), Backend::Gpu(_)) && calls.suits(addresses)).then(|| Sequence {
            graph: OnceLock::new(),
            runs: 0.into(),
            addresses: addresses.to_vec(),
            bound: self.bound.clone(),
        })
    }

    /// The bytes of the workspace that [`Sequence::run_on`] needs from its caller. That is only under capture, where the other library
    /// alone knows how long the graph lives.
    ///
    /// # Safety
    /// The stream is 0 or a live one of this GPU.
    pub unsafe fn workspace_to_lend(&self, stream: usize) -> Result<usize> {
        let Bound { workspace_bytes, device, .. } = &*self.bound;
        let (Backend::Gpu(context), 1..) = (device.backend(), workspace_bytes) else { return Ok(0) };
        // SAFETY: the caller vouches for the stream.
        let capture =
            device.as_guest(|| unsafe { context.capture_of(Handle(ptr::with_exposed_provenance_mut(stream))) })??;
        Ok(capture.map_or(0, |_| *workspace_bytes))
    }

    /// As [`Device::run`], on a `CUstream` or a `hipStream_t`, which may be under capture. The CPU ignores it.
    ///
    /// # Safety
    /// The stream is 0 or a live one of this GPU. The launches' programs, the device, the tensors' memory and the workspace
    /// outlive the run, and every replay of a graph that captures it: nothing here waits for that stream.
    pub unsafe fn run_on(&self, stream: usize, workspace: Option<usize>) -> Result<()> {
        let Bound { is_worth_a_graph, calls, launches, device, .. } = &*self.bound;
        let Backend::Gpu(context) = device.backend() else { return device.run(launches) };
        let workspace = workspace.map(|address| address as u64);
        let (stream, driver) = (Handle(ptr::with_exposed_provenance_mut(stream)), &*context.driver);
        // SAFETY: the caller vouches for the stream and the launches.
        device.as_guest(|| unsafe {
            if let Some(logging) = launches.iter().find(|launch| launch.has_log()) {
                if context.capture_of(stream)?.is_some() {
                    let why = "prints or asserts, which waits for it to end, so it cannot be captured in a graph";
                    return Err(Error::Input(format!("kernel `{}` {why}", logging.name())));
                }
                let _turn = log::turn();
                return calls.at(driver, &self.addresses, |calls| {
                    let mut calls = calls.iter();
                    launches.iter().try_for_each(|launch| {
                        context.start_on(stream, workspace, calls.by_ref().take(launch.0.gpu.len()))?;
                        context.api.synchronize(stream).and_then(|()| launch.drain_log())
                    })
                });
            }
            if *is_worth_a_graph && context.capture_of(stream)?.is_none() {
                // If the graph cannot be made, plain launches still work.
                if self.runs.fetch_add(1, Ordering::Relaxed) == RUNS_BEFORE_GRAPH
                    && let Ok(graph) =
                        calls.at(driver, &self.addresses, |calls| GuestGraph::new(context, stream, calls.iter()))
                {
                    self.graph.get_or_init(|| graph);
                }
                if let Some(graph) = self.graph.get().filter(|graph| graph.is_for(stream)) {
                    return graph.start();
                }
            }
            calls.at(driver, &self.addresses, |calls| context.start_on(stream, workspace, calls.iter()))
        })?
    }
}
