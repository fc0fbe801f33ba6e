//! The memory plan: what the weights, the activations and the KV cache will take, checked before anything is loaded.

use crate::batch::{Limits, PAGE, Sizes, VIEW_STEP, WORD};
use crate::indices::Indices;
use crate::program::{Place, Program};
use crate::weights::Wanted;
use crate::{Config, Error, Options};
use serde::Serialize;
use std::collections::HashMap;
use std::fmt;
use tilewright_device::{Device, Kind};
use tilewright_ir::MAX_DIM;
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
    program: &'a Program,
    ops: Vec<Op>,
    slab: usize,
}

impl<'a> Largest<'a> {
    pub fn new(program: &'a Program, limits: Limits) -> Result<Largest<'a>, Error> {
        let ops = program.templates.iter().map(|template| template.at(&limits.largest()));
        Ok(Largest { program, ops: ops.collect::<Result<_, _>>()?, slab: limits.slab() })
    }

    /// For each buffer: the largest tensor that is placed in it, an op that takes that tensor, and the bytes needed.
    pub fn places(&self) -> HashMap<&Place, (&Op, &TensorSpec, usize)> {
        let mut places = HashMap::<_, (&Op, &TensorSpec, usize)>::new();
        for call in self.program.all_calls() {
            let op = &self.ops[call.template];
            for (name, place) in &call.tensors {
                let (spec, (whole, slabs)) = (tensor(op, name), place.whole());
                let bytes = if whole == place { spec.bytes() } else { (slabs + 1) * self.slab * row_bytes(spec) };
                if places.get(whole).is_none_or(|other| other.2 < bytes) {
                    places.insert(whole, (op, spec, bytes));
                }
            }
        }
        places
    }

    pub fn weights(&self) -> Wanted<'_> {
        let named = self.places().into_iter().filter_map(|(place, (op, spec, _))| match place {
            Place::Weight(name) => Some((name.as_str(), (op, spec))),
            _ => None,
        });
        named.collect()
    }
}

pub(crate) fn row_bytes(spec: &TensorSpec) -> usize {
    spec.shape.iter().skip(1).product::<usize>() * spec.elem.bytes() as usize
}

pub(crate) fn tensor<'a>(op: &'a Op, name: &str) -> &'a TensorSpec {
    let spec = op.inputs().iter().chain(op.outputs()).find(|spec| spec.name == name);
    spec.unwrap_or_else(|| panic!("the program gives `{}` a tensor `{name}`, which it lacks", op.name()))
}

/// The stride, in 32-bit words, between the `topk_ids` of consecutive layers.
pub(crate) fn choices_stride(config: &Config, sizes: &Sizes) -> usize {
    let top_k = config.layers.iter().filter_map(|layer| Some(layer.experts.router?.top_k)).max().unwrap_or(0);
    (sizes.tokens * top_k).next_multiple_of(VIEW_STEP)
}

/// Splits a rank's memory budget between weights, scratch and KV cache, and derives the engine's limits. `op_scratch`
/// is the most scratch memory that any op needs.
pub(crate) fn plan(
    Room { device, free, sharers }: Room,
    config: &Config,
    program: &Program,
    (options, one_page): (&Options, Limits),
    op_scratch: usize,
) -> Result<(MemoryPlan, Limits), Error> {
    let (device, context) = (device.info(), one_page.context);
    let (mut weights, mut page) = (0, 0);
    let choices = config.layers.len() * choices_stride(config, &one_page.largest()) * WORD;
    let mut scratch = op_scratch + choices + Indices::bytes(one_page).iter().sum::<usize>();
    for (place, (.., bytes)) in Largest::new(program, one_page)?.places() {
        match place {
            Place::Weight(_) => weights += bytes,
            Place::Cache(..) => page += bytes,
            Place::Work(_) | Place::Ones | Place::Rotation(_) => scratch += bytes,
            Place::Index(_) | Place::DecodePages | Place::PrefillPages | Place::Choices(_) | Place::Slab(..) => {}
        }
    }

    let share = |share: f64| (device.memory_bytes as f64 * share) as usize / sharers;
    let budget = share(options.memory_share).min(free.unwrap_or(usize::MAX).saturating_sub(DRIVER_BYTES));
    // A context length that the user set must fit. The model's default is reduced to what fits.
    let least = options.context.unwrap_or(1).div_ceil(PAGE);
    let pages = options.kv_tokens.map_or_else(
        || {
            let mut room = budget.saturating_sub(weights + scratch);
            if device.kind == Kind::Cpu {
                room = room.min(share(HOST_CACHE_SHARE));
            }
            (room / page).min(options.max_batch * context.div_ceil(PAGE)).min(MAX_DIM as usize / PAGE).max(least)
        },
        |tokens| tokens.div_ceil(PAGE),
    );
    let plan = MemoryPlan { weights, scratch, kv_cache: pages.saturating_mul(page), budget };
    if pages < least {
        return Err(Error::Input(format!("a KV cache of {} tokens cannot hold a context of {context}", pages * PAGE)));
    }
    if plan.kv_cache.saturating_add(weights + scratch) > budget {
        let free = free.map(|bytes| format!("; {:.2} GB of it is free", bytes as f64 / 1e9)).unwrap_or_default();
        return Err(Error::Input(format!(
            "the model does not fit on {}: {plan}, with a KV cache of {} tokens and {:.0}% of the memory{free}",
            device.name,
            pages * PAGE,
            100.0 * options.memory_share
        )));
    }
    Ok((plan, Limits { context: context.min(pages * PAGE), pages, ..one_page }))
}
