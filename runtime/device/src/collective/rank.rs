//! Runs launches on one device, with all-reduces between them.

use super::Group;
use super::nccl::{Communicator, Id, Nccl};
use crate::device::Backend;
use crate::error::Result;
use crate::gpu::{self, Context, Stream};
use crate::{Device, Error, Kind, Launch, Tensor};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};
use tilewright_ir::Elem;

/// NCCL connects the ranks when it first uses each of its algorithms, which it picks by size. All-reduces of these
/// element counts make it connect before any graph is captured.
const TRIAL_SIZES: [usize; 4] = [1 << 8, 1 << 15, 1 << 19, 1 << 23];

pub enum Task {
    Launch(Launch),
    /// An all-reduce: writes the sum of all ranks' first tensor to each rank's second. The two have the same shape and
    /// type, which is `f32`, `f16` or `bf16`.
    Sum(Tensor, Tensor),
}

/// A device, alone or in a group. All ranks must run the same sums in the same order.
pub struct Rank {
    device: Device,
    communicator: Option<Arc<Communicator>>,
    group: Option<Group>,
    watch: Option<Watch>,
}

/// A tensor that kernels set when they have waited for a peer in vain.
struct Watch {
    lost: Tensor,
    patience: Duration,
    /// When it was last known to be clear, with no launch under way.
    clear_at: Mutex<Instant>,
}

impl Watch {
    /// No wait can run out in much less than its patience, so most calls read nothing.
    fn has_lost(&self) -> Result<bool> {
        let (mut clear_at, now) = (self.clear_at.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        if now - *clear_at >= self.patience / 2 {
            if self.lost.read::<u8>()?.iter().any(|&byte| byte != 0) {
                return Ok(true);
            }
            *clear_at = now;
        }
        Ok(false)
    }
}

/// Tasks that are cheap to replay. On a GPU they are captured in a graph, all-reduces included.
pub struct Recording {
    // Declared first so that it is destroyed before what it refers to.
    graph: Option<gpu::Graph>,
    tasks: Vec<Task>,
    _communicator: Option<Arc<Communicator>>,
}

impl Rank {
    pub fn alone(device: &Device) -> Rank {
        Rank { device: device.clone(), communicator: None, group: None, watch: None }
    }

    /// Whether a device could join a group. This loads NCCL or RCCL.
    pub fn check(device: &Device) -> Result<()> {
        let kind = device.info().kind;
        if [Kind::Cuda, Kind::Hip].contains(&kind) { Nccl::get(kind).map(drop) } else { Ok(()) }
    }

    /// All ranks must call it together.
    pub fn join(device: &Device, group: Group) -> Result<Rank> {
        let communicator = match device.backend() {
            Backend::Gpu(context) => Some(connect(device, context, &group).map_err(|error| group.fail(error))?),
            _ => None,
        };
        Ok(Rank { device: device.clone(), communicator, group: Some(group), watch: None })
    }

    pub fn group(&self) -> Option<&Group> {
        self.group.as_ref()
    }

    /// Makes [`Rank::settle`] fail once `lost` is not all zeros. Kernels set it when they have waited `patience` for a peer.
    pub fn watch(&mut self, lost: Tensor, patience: Duration) {
        self.watch = Some(Watch { lost, patience, clear_at: Mutex::new(Instant::now()) });
    }

    /// As [`Device::run`]. The results are valid only once [`Rank::settle`] has succeeded.
    pub fn run(&self, tasks: &[Task]) -> Result<()> {
        self.check_own(tasks)?;
        if let Backend::Gpu(context) = self.device.backend() {
            return self.start(context, &context.stream()?, tasks, false);
        }
        let mut launches = Vec::new();
        for task in tasks {
            match task {
                Task::Launch(launch) => launches.push(launch.clone()),
                Task::Sum(from, to) => {
                    self.device.run(&std::mem::take(&mut launches))?;
                    let (own, elem) = (from.buffer().read()?, from.elem());
                    let group = self.group.as_ref().ok_or_else(no_group)?;
                    to.write(&group.agree(own, |parts| add(&parts, elem))?)?;
                }
            }
        }
        self.device.run(&launches)
    }

    /// Records the tasks without running them.
    pub fn record(&self, tasks: Vec<Task>) -> Result<Recording> {
        self.check_own(&tasks)?;
        let graph = match self.device.backend() {
            Backend::Gpu(context) => {
                Some(gpu::Graph::record(context, |stream| self.start(context, stream, &tasks, true))?)
            }
            _ => None,
        };
        Ok(Recording { graph, tasks, _communicator: self.communicator.clone() })
    }

    /// Runs what this rank has recorded. A graph must be short: a watchdog times it until [`Rank::settle`].
    pub fn replay(&self, recording: &Recording) -> Result<()> {
        self.group.iter().try_for_each(|group| group.health().check())?;
        let Some(graph) = &recording.graph else { return self.run(&recording.tasks) };
        self.group.iter().for_each(|group| group.health().set_graph_started(Some(Instant::now())));
        graph.start()
    }

    /// Call this after waiting for the device. On an error, discard what was read: an aborted all-reduce leaves
    /// undefined data.
    pub fn settle(&self) -> Result<()> {
        let Some(group) = &self.group else { return Ok(()) };
        group.health().set_graph_started(None);
        group.health().check()?;
        match &self.watch {
            Some(watch) if watch.has_lost()? => {
                let seconds = watch.patience.as_secs_f64();
                Err(group
                    .fail(Error::Failed(format!("a peer is dead: it has not come to an all-reduce in {seconds} s"))))
            }
            _ => Ok(()),
        }
    }

    fn check_own(&self, tasks: &[Task]) -> Result<()> {
        let is_own = |tensor: &Tensor| tensor.buffer().device().is(&self.device);
        let is_good = |task: &Task| match task {
            Task::Launch(launch) => launch.device().is(&self.device),
            Task::Sum(from, to) => {
                let is_alike = (from.elem(), from.shape()) == (to.elem(), to.shape());
                is_alike && is_own(from) && is_own(to) && [Elem::F32, Elem::F16, Elem::Bf16].contains(&to.elem())
            }
        };
        let why = "a rank takes launches of its own device, and sums of two of its tensors of floats that are alike";
        if tasks.iter().all(is_good) { Ok(()) } else { Err(Error::Input(why.into())) }
    }

    fn start(&self, context: &Context, stream: &Stream, tasks: &[Task], is_graph: bool) -> Result<()> {
        // The previous call's tasks may have ended with an all-reduce.
        let mut follows_sum = self.communicator.is_some();
        for run in tasks.chunk_by(|a, b| matches!((a, b), (Task::Launch(_), Task::Launch(_)))) {
            if let [Task::Sum(from, to)] = run {
                self.communicator.as_ref().ok_or_else(no_group)?.sum(stream, from, to)?;
                follows_sum = true;
                continue;
            }
            let launches = run.iter().filter_map(|it| if let Task::Launch(launch) = it { Some(launch) } else { None });
            let mut calls: Vec<_> = launches.flat_map(|launch| &launch.0.gpu).map(gpu::Call::duplicate).collect();
            // Use programmatic dependent launch only after our own kernels, which are written for it.
            calls.iter_mut().take(1).for_each(|call| call.dependent &= !std::mem::take(&mut follows_sum));
            gpu::overlap(&mut calls, !is_graph);
            calls.iter().try_for_each(|call| context.driver.start(stream, call))?;
        }
        Ok(())
    }
}

fn no_group() -> Error {
    Error::Input("a rank that is alone cannot sum".into())
}

/// Creates the communicator, and tests it with all-reduces whose results are known.
fn connect(device: &Device, context: &Arc<Context>, group: &Group) -> Result<Arc<Communicator>> {
    let (nccl, rank, size) = (Nccl::get(device.info().kind)?, group.rank, group.size);
    // Allocating or freeing can synchronise every GPU of the process, and so deadlock with an all-reduce that waits for
    // this rank. So all ranks allocate before the `agree` below, and free after the final barrier.
    let trial = |count: usize| {
        let from = device.upload(Elem::F32, &[count], bytemuck::cast_slice(&vec![rank as f32 + 1.0; count]))?;
        Ok((count, from, device.zeros(Elem::F32, &[count])?))
    };
    let trials = TRIAL_SIZES.into_iter().map(trial).collect::<Result<Vec<_>>>()?;
    let id = group.agree(Vec::new(), |_| Ok(nccl.new_id()?.0.into()))?;
    let id = Id(id.try_into().map_err(|_| Error::Failed("rank 0 sent no id for NCCL".into()))?);
    let (tensors, context, health) = (trials.clone(), context.clone(), group.health().clone());
    let work = move || {
        let communicator = Arc::new(nccl.join(context.clone(), id, rank, size)?);
        let weak = Arc::downgrade(&communicator);
        health.on_failure(move |_| drop(std::thread::spawn(move || Weak::upgrade(&weak).map(|it| it.abort()))));
        for (count, from, to) in tensors {
            communicator.sum(&context.stream()?, &from, &to)?;
            if to.read::<f32>()?.iter().any(|&sum| sum != (size * (size + 1) / 2) as f32) {
                return Err(Error::Failed(format!("a trial sum of {count} numbers over the ranks came out wrong")));
            }
        }
        Ok(communicator)
    };
    // NCCL would wait for ever for a rank that dies now, so another thread does the waiting.
    let (done, result) = channel();
    std::thread::spawn(move || done.send(work()).ok());
    loop {
        match result.recv_timeout(Duration::from_millis(100)) {
            Ok(result) => return result.and_then(|joined| group.barrier().map(|()| joined)),
            Err(RecvTimeoutError::Timeout) => group.health().check()?,
            Err(RecvTimeoutError::Disconnected) => return Err(Error::Failed("joining the ranks panicked".into())),
        }
    }
}

/// Sums in `f32` in rank order and rounds once, so that an element's sum depends only on its inputs.
fn add(parts: &[Vec<u8>], elem: Elem) -> Result<Vec<u8>> {
    let mut total = vec![0f32; parts[0].len() / elem.bytes() as usize];
    for part in parts {
        if part.len() != parts[0].len() {
            return Err(Error::Failed("the ranks are out of step".into()));
        }
        let words = || part.as_chunks().0.iter().copied();
        let numbers = match elem {
            Elem::F16 => words().map(f16::from_le_bytes).collect::<Vec<_>>().to_f32_vec(),
            Elem::Bf16 => words().map(|word| bf16::from_le_bytes(word).to_f32()).collect(),
            _ => part.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect(),
        };
        total.iter_mut().zip(numbers).for_each(|(total, number)| *total += number);
    }
    Ok(match elem {
        Elem::F16 => total.iter().flat_map(|&sum| f16::from_f32(sum).to_le_bytes()).collect(),
        Elem::Bf16 => total.iter().flat_map(|&sum| bf16::from_f32(sum).to_le_bytes()).collect(),
        _ => bytemuck::cast_slice(&total).to_vec(),
    })
}
