//! Starts this machine's ranks: plans their memory, compiles while it loads, and runs every rank but 0 on a follower thread.
//!
//! Each rank has a GPU of its own. Any other device is shared by the ranks, which take turns with all its cores.

use super::memory::{self, Largest, Room};
use super::sums::Sums;
use super::{Decoder, Kernels, shared};
use crate::graph::Graph;
use crate::{Error, Limits, MemoryPlan, Model, Options};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{JoinHandle, ScopedJoinHandle};
use std::time::{Duration, Instant};
use tilewright_device::{Device, Group, Health, Kind, Meeting, Rank};
use tilewright_jit::Jit;

/// What the ranks exchange once they have their kernels.
#[derive(Serialize, Deserialize)]
struct Offer {
    /// A hash of everything that the ranks must agree on. With different kernels their hidden states would drift apart.
    fingerprint: Vec<u8>,
    capacity: Vec<usize>,
    weight_bytes: usize,
}

/// Facts about the start-up, to show to the user.
pub(crate) struct Started {
    pub plan: MemoryPlan,
    pub loading: Duration,
    pub rank_weight_bytes: Vec<usize>,
}

/// The threads of the ranks that follow.
#[derive(Default)]
pub(crate) struct Followers(Vec<(JoinHandle<()>, Health)>);

impl Followers {
    /// Waits until all followers have stopped, or any rank has failed. A thread that is stuck on its device is
    /// abandoned.
    pub fn wait(&self) -> Result<(), Error> {
        loop {
            let are_done = self.0.iter().all(|(thread, _)| thread.is_finished());
            self.0.iter().try_for_each(|(_, health)| health.check())?;
            if are_done {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Drop for Followers {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}

struct Start<'a> {
    model: &'a Model,
    options: &'a Options,
    /// Ranks compile one at a time, so that all but the first find their kernels in the cache.
    compiling: Mutex<()>,
}

/// Starts this machine's ranks. Returns rank 0's decoder, if it is on this machine, and the followers.
pub(crate) fn start(
    jit: &Jit,
    model: &Model,
    options: &Options,
) -> Result<(Option<(Decoder, Started)>, Followers), Error> {
    let first = jit.device().ok_or_else(|| Error::Input("running a model needs a device".into()))?;
    let tp = model.ranks.unwrap_or(1);
    options.check(model)?;
    if options.batch_invariant && tp > 2 && is_gpu(first) {
        let why = "the order in which NCCL and RCCL add more than two ranks depends on the batch";
        return Err(Error::Input(format!("--batch-invariant cannot be used with --tp {tp} on GPUs: {why}")));
    }
    let ranks = Meeting::ranks(options.meeting.as_ref(), tp)?;
    let others = other_gpus(jit, first, ranks.len())?;
    model.ranks.iter().try_for_each(|_| Rank::check(first))?;
    let (start, sharers) = (Start { model, options, compiling: Mutex::default() }, ranks.len() - others.len());

    let mut members = Vec::new();
    for (rank, jit) in ranks.clone().zip([jit].into_iter().chain(&others).cycle()) {
        let (graph, room) = (
            model.graph(&jit.hardware().target, rank, options.batch_invariant)?,
            Room::of(jit.device().unwrap_or(first), sharers)?,
        );
        // Refuse a model that cannot fit now, before spending time on compiling.
        start.plan(room, &graph, 0, &[])?;
        members.push((jit, room, graph));
    }
    let groups = model.ranks.map(|tp| Group::form(tp, options.meeting.as_ref())).transpose()?.unwrap_or_default();
    let graphs: Vec<_> = members.iter().map(|(_, room, graph)| (room.device, graph)).collect();
    let sums = model.ranks.map(|_| Sums::build(jit, &graphs, options, options.limits(model))).unwrap_or_default();
    let mut groups = groups.into_iter().zip(sums);
    let loaded = std::thread::scope(|scope| {
        let spawn = |(index, (jit, room, graph))| {
            let (start, group, Room { device, .. }) = (&start, groups.next(), room);
            scope.spawn(move || Ok::<_, Error>((start.rank(jit, room, graph, group, index == 0)?, device)))
        };
        let threads: Vec<_> = members.into_iter().enumerate().map(spawn).collect();
        threads.into_iter().map(join).collect::<Vec<_>>()
    });
    let mut loaded = loaded.into_iter().collect::<Result<Vec<_>, _>>()?.into_iter();
    let leader = (ranks.start == 0).then(|| loaded.next()).flatten().map(|(leader, _)| leader);
    let follow = |((decoder, _), device): ((Decoder, _), &Device)| {
        let (health, device) = (decoder.rank.group().map(|it| it.health().clone()).unwrap_or_default(), device.clone());
        let work = move || drop(decoder.follow(&device).map_err(|error| shared(decoder.rank.group(), error)));
        (std::thread::spawn(work), health)
    };
    Ok((leader, Followers(loaded.map(follow).collect())))
}

fn join<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|why| std::panic::resume_unwind(why))
}

fn is_gpu(device: &Device) -> bool {
    [Kind::Cuda, Kind::Hip].contains(&device.info().kind)
}

/// A context for each of this machine's ranks after the first, if they need GPUs.
fn other_gpus(jit: &Jit, first: &Device, ranks: usize) -> Result<Vec<Jit>, Error> {
    if ranks == 1 || !is_gpu(first) {
        return Ok(Vec::new());
    }
    let kind = first.info().kind;
    let found = Device::count(kind);
    if found < ranks {
        return Err(Error::Input(format!("--tp needs {ranks} {kind} GPUs on this machine, and it has {found}")));
    }
    let open = |index| {
        let (device, paths) = (Device::gpu(kind, index)?.with_target(first.target().name)?, first.target().paths());
        let (ours, theirs) = (&first.info().name, &device.info().name);
        if !paths.is_empty() && ours != theirs {
            let why = format!(
                "the self-test of this {ours} does not hold for GPU {index}, a {theirs}; give `--target sm_80`"
            );
            return Err(Error::Input(why));
        }
        Ok(jit.on(&device.with_paths(paths)))
    };
    (1..ranks).map(open).collect()
}

impl Start<'_> {
    fn plan(
        &self,
        room: Room,
        graph: &Graph,
        scratch: usize,
        capacity: &[usize],
    ) -> Result<(MemoryPlan, Limits), Error> {
        memory::plan(room, graph, (self.options, self.options.limits(self.model)), scratch, capacity)
    }

    /// Compiles a rank's kernels, and agrees with the other ranks on the size of the KV cache.
    fn settle(
        &self,
        jit: &Jit,
        room: Room,
        graph: &Graph,
        group: Option<&Group>,
    ) -> Result<(Kernels, Limits, Started), Error> {
        let turn = self.compiling.lock();
        let kernels = Kernels::compile(jit, graph, self.options, self.model)?;
        drop(turn);
        let scratch = kernels.scratch_bytes(graph, self.options.limits(self.model))?;
        let (mut plan, mut limits) = self.plan(room, graph, scratch, &[])?;
        let mut rank_weight_bytes = vec![plan.weights];
        if let Some(group) = group {
            let (fingerprint, capacity) = (self.fingerprint(graph, &kernels, room.device)?, limits.capacity());
            let offers = exchange(group, &Offer { fingerprint, capacity, weight_bytes: plan.weights })?;
            rank_weight_bytes = offers.iter().map(|offer| offer.weight_bytes).collect();
            let least = offers.iter().fold(limits, |limits, offer| limits.within(&offer.capacity));
            (plan, limits) = self.plan(room, graph, scratch, &least.capacity())?;
        }
        Ok((kernels, limits, Started { plan, loading: Duration::ZERO, rank_weight_bytes }))
    }

    /// Starts one rank, in lockstep with the others. Its weights load while its kernels compile.
    fn rank(
        &self,
        jit: &Jit,
        room: Room,
        graph: Graph,
        member: Option<(Group, Sums)>,
        shows_progress: bool,
    ) -> Result<(Decoder, Started), Error> {
        let (group, sums) = member.unzip();
        let (device, has_failed, fail) = (room.device, AtomicBool::new(false), |error| shared(group.as_ref(), error));
        let began = Instant::now();
        let load = || {
            let largest = Largest::new(&graph, self.options.limits(self.model))?;
            Ok((graph.weights.place(device, &largest.weights(), shows_progress, &has_failed)?, began.elapsed()))
        };
        let (settled, loaded) = std::thread::scope(|scope| {
            let loader = scope.spawn(load);
            let settled = self.settle(jit, room, &graph, group.as_ref()).map_err(fail);
            has_failed.store(settled.is_err(), Ordering::Relaxed);
            (settled, join(loader))
        });
        let ((kernels, limits, started), (weights, loading)) = (settled?, loaded.map_err(fail)?);
        let mut decoder = Decoder::new(device, &self.model.config, (graph, kernels, limits), weights).map_err(fail)?;
        if let Some((group, sums)) = group.zip(sums) {
            decoder.rank = Rank::join(device, group)?;
            decoder.sums = sums.checked(jit, &mut decoder.rank).map_err(|error| shared(decoder.rank.group(), error))?;
        }
        decoder.prepare().map_err(|error| shared(decoder.rank.group(), error))?;
        // Rank 0 is ready only when all are.
        decoder.rank.group().into_iter().try_for_each(Group::barrier)?;
        Ok((decoder, Started { loading, ..started }))
    }

    fn fingerprint(&self, graph: &Graph, kernels: &Kernels, device: &Device) -> Result<Vec<u8>, Error> {
        let schedules = kernels.all().flat_map(|ready| ready.kernels()).map(|kernel| &kernel.report.schedule);
        let (schedules, limits) = (schedules.collect::<Vec<_>>(), self.options.limits(self.model));
        let (version, target) = (env!("CARGO_PKG_VERSION"), device.target().name);
        let ops = kernels.all().map(|ready| (ready.op().key(), ready.op().arguments())).collect::<Vec<_>>();
        let all =
            (version, target, &self.model.config.layers, &graph.rotaries, ops, limits, self.options.context, schedules);
        Ok(Sha256::new_with_prefix(format!("{all:?}")).chain_update(self.model.sample()?).finalize().to_vec())
    }
}

/// Gathers all ranks' offers, and fails if their fingerprints differ.
fn exchange(group: &Group, own: &Offer) -> Result<Vec<Offer>, Error> {
    let garbled = |error: serde_json::Error| Error::Input(format!("the nodes run different versions: {error}"));
    let list = |offers: Vec<Vec<u8>>| Ok([&b"["[..], &offers.join(&b','), b"]"].concat());
    let all = group.agree(serde_json::to_vec(own).map_err(garbled)?, list)?;
    let offers: Vec<Offer> = serde_json::from_slice(&all).map_err(garbled)?;
    match offers.iter().position(|offer| offer.fingerprint != offers[0].fingerprint) {
        Some(rank) => Err(Error::Input(format!(
            "ranks 0 and {rank} differ: all nodes need the same model, flags, tuning tables and kind of device"
        ))),
        None => Ok(offers),
    }
}
