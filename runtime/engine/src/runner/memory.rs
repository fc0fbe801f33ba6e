//! The memory plan: what the weights, the activations and the KV cache will take, checked before anything is loaded.

use super::indices::Indices;
use crate::batch::{Limits, PAGE, Sizes, VIEW_STEP, WORD};
use crate::cache::Demand;
use crate::checkpoint::Wanted;
use crate::graph::{Graph, Place, row_bytes, tensor};
use crate::{Error, Options};
use serde::Serialize;
use std::collections::HashMap;
use std::fmt;
use tilewright_device::{Device, Kind};
use tilewright_ops::{Op, TensorSpec};

/// Unless told otherwise, the KV cache takes no more than this share of a host's memory, which others need too.
const HOST_CACHE_SHARE: f64 = 0.125;

/// Of a GPU's free memory, this much is left for kernels' code, graphs and the collectives' buffers.
const DRIVER_BYTES: usize = 1 << 30;

/// A rank's device, and its free memory before anything was loaded.
#[derive(Clone, Copy)]
pub(crate) struct Room<'a> {
    pub device: &'a Device,
    free: Option<usize>,
    /// How many ranks share its memory.
    sharers: usize,
}

impl Room<'_> {
    pub fn of(device: &Device, sharers: usize) -> Result<Room<'_>, Error> {
        Ok(Room { device, free: device.free_bytes()?, sharers })
    }
}

/// One rank's memory use, in bytes. Each field includes the draft's part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct MemoryPlan {
    pub weights: usize,
    /// Activations, scratch memory, page tables and RoPE tables.
    pub scratch: usize,
    /// It includes the states of recurrent layers.
    pub kv_cache: usize,
    /// The allowed share of the device's memory, capped by what is free.
    pub budget: usize,
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [weights, scratch, cache, budget] =
            [self.weights, self.scratch, self.kv_cache, self.budget].map(|bytes| bytes as f64 / 1e9);
        write!(f, "weights {weights:.2} GB, scratch {scratch:.2} GB and KV cache {cache:.2} GB, of {budget:.2} GB")
    }
}

/// Each template's op at the largest sizes.
pub(crate) struct Largest<'a> {
    graph: &'a Graph,
    ops: Vec<Op>,
    limits: Limits,
}

impl<'a> Largest<'a> {
    pub fn new(graph: &'a Graph, limits: Limits) -> Result<Largest<'a>, Error> {
        let ops = graph.templates.iter().map(|template| template.at(&limits.largest()));
        Ok(Largest { graph, ops: ops.collect::<Result<_, _>>()?, limits })
    }

    /// For each buffer: the largest tensor that is placed in it, and the bytes needed.
    pub fn places(&self) -> HashMap<&Place, (&TensorSpec, usize)> {
        let mut places = HashMap::<_, (&TensorSpec, usize)>::new();
        for call in self.graph.all_calls() {
            let sum = call.sum.iter().map(|place| ("out", place));
            for (name, place) in call.tensors.iter().map(|(name, place)| (name.as_str(), place)).chain(sum) {
                let spec = tensor(&self.ops[call.template], name);
                let bytes = match place {
                    Place::Slab(_, index) => (index + 1) * self.limits.slab() * row_bytes(spec),
                    _ => spec.bytes(),
                };
                if places.get(place.whole()).is_none_or(|other| other.1 < bytes) {
                    places.insert(place.whole(), (spec, bytes));
                }
            }
        }
        places
    }

    pub fn weights(&self) -> Wanted<'_> {
        let named = self.places().into_iter().filter_map(|(place, (spec, _))| match place {
            Place::Weight(name) => Some((name.as_str(), spec)),
            _ => None,
        });
        named.collect()
    }
}

/// The stride, in 32-bit words, between the `topk_ids` of consecutive routings.
pub(crate) fn choices_stride(graph: &Graph, sizes: &Sizes) -> usize {
    (sizes.tokens * graph.routings.iter().map(|routing| routing.top_k).max().unwrap_or(0)).next_multiple_of(VIEW_STEP)
}

/// Splits a rank's memory budget between weights, scratch and KV cache, and derives the engine's limits. `op_scratch`
/// is the most scratch memory that any op needs, and the pools are no larger than in `capacity`.
pub(crate) fn plan(
    Room { device, free, sharers }: Room,
    graph: &Graph,
    (options, one_page): (&Options, Limits),
    op_scratch: usize,
    capacity: &[usize],
) -> Result<(MemoryPlan, Limits), Error> {
    let (device, mut weights, mut demand) = (device.info(), 0, Demand::default());
    let choices = graph.routings.len() * choices_stride(graph, &one_page.largest()) * WORD;
    let mut scratch = op_scratch + choices + Indices::bytes(one_page).iter().sum::<usize>();
    for (place, (_, bytes)) in Largest::new(graph, one_page)?.places() {
        match place {
            Place::Weight(_) => weights += bytes,
            Place::Cache { pool, .. } => demand.pages[*pool] += bytes,
            Place::State(_) => demand.state += bytes,
            Place::Index(_) | Place::DecodePages(_) | Place::PrefillPages(_) | Place::Choices(_) => {}
            _ => scratch += bytes,
        }
    }

    let share = |share: f64| (device.memory_bytes as f64 * share) as usize / sharers;
    let budget = share(options.memory_share).min(free.unwrap_or(usize::MAX).saturating_sub(DRIVER_BYTES));
    let mut room = budget.saturating_sub(weights + scratch);
    if device.kind == Kind::Cpu && options.kv_tokens.is_none() {
        room = room.min(share(HOST_CACHE_SHARE));
    }
    // A context length that the user set must fit. The model's default is reduced to what fits.
    let limits = demand.fit(room, options, one_page).within(capacity);
    let (plan, tokens) =
        (MemoryPlan { weights, scratch, kv_cache: demand.bytes(&limits), budget }, limits.pages * PAGE);
    if let Some(context) = options.context.filter(|&context| context > tokens) {
        return Err(Error::Input(format!("a KV cache of {tokens} tokens cannot hold a context of {context}")));
    }
    if plan.kv_cache.saturating_add(weights + scratch) > budget {
        let free = free.map(|bytes| format!("; {:.2} GB of it is free", bytes as f64 / 1e9)).unwrap_or_default();
        return Err(Error::Input(format!(
            "the model does not fit on {}: {plan}, with a KV cache of {tokens} tokens and {:.0}% of the memory{free}",
            device.name,
            100.0 * options.memory_share
        )));
    }
    Ok((plan, limits))
}
