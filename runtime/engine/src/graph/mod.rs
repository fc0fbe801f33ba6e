//! A forward pass as data: typed op calls on named buffers (*places*).
//!
//! This is the only description of what a decoder computes. The ops to tune and to compile, the weights to load, the
//! memory plan and each step's launches are all derived from it, so they cannot disagree.

mod builder;
mod caches;
mod check;
pub(crate) mod kinds;
mod node;
mod place;
mod projections;
mod shard;
mod template;

use crate::Format;
use crate::checkpoint::Weights;
use crate::config::Rotary;
pub(crate) use builder::{Branch, Builder, Norm, Stage};
pub(crate) use caches::Cache;
pub(crate) use node::Node;
pub(crate) use place::*;
pub(crate) use projections::{Output, Role};
pub(crate) use shard::Shard;
use std::collections::BTreeSet;
pub(crate) use template::{Extent, Template, row_bytes, tensor};
use tilewright_ir::Elem;
use tilewright_passes::{Target, multiplied_as};

/// What the labels of a draft network's calls start with.
pub(crate) const DRAFT: &str = "draft.";

pub(crate) struct Call {
    /// For example `3.qkv`, with the layer first.
    pub label: String,
    pub template: usize,
    pub tensors: Vec<(String, Place)>,
    /// The destination of the all-reduce of `out`, if there is one.
    pub sum: Option<Place>,
    /// The most positions of a sequence that it reads from a KV cache.
    pub most_keys: Option<usize>,
}

/// One layer's choice of experts.
#[derive(Clone, Copy)]
pub(crate) struct Routing {
    pub experts: usize,
    pub top_k: usize,
}

/// What one rank computes.
#[derive(Default)]
pub(crate) struct Graph {
    pub templates: Vec<Template>,
    /// A step of the model, and a pass of its draft network.
    pub calls: Vec<Call>,
    pub draft_calls: Vec<Call>,
    /// They mask the logits and sample again, after a step in which some request has a grammar.
    pub mask_calls: Vec<Call>,
    pub weights: Weights,
    pub rotaries: Vec<Rotary>,
    pub routings: Vec<Routing>,
    pub facts: Facts,
}

/// What a graph shows about a model, on any rank.
#[derive(Clone, Debug, Default)]
pub(crate) struct Facts {
    /// The window of each pool of pages after the first, which keeps every position.
    pub windows: Vec<usize>,
    /// Whether some layer carries a state from token to token.
    pub has_states: bool,
    /// The distinct formats of the model's matrices, and of its draft's.
    pub formats: [Vec<Format>; 2],
    /// Notes about the weights, to show to the user.
    pub notes: BTreeSet<&'static str>,
}

impl Graph {
    /// Where the matrix instructions take `e4m3fnuz`, the library's ops get FP8 weights in that, so that they are converted once as
    /// they load. A user's file keeps the tensors that it has on any other target.
    pub fn suit(&mut self, target: &Target) {
        let has_fnuz = target.gpu().is_some_and(|gpu| multiplied_as(gpu, Elem::E4m3) == Elem::E4m3Fnuz);
        for Template { settings, .. } in self.templates.iter_mut().filter(|it| has_fnuz && it.replacement.is_none()) {
            if [Format::Fp8Block, Format::Fp8Channel].iter().any(|it| settings.get("format") == Some(&it.to_string())) {
                *settings = std::mem::take(settings).with("fnuz", 1);
            }
        }
    }

    pub fn all_calls(&self) -> impl Iterator<Item = &Call> {
        self.calls.iter().chain(&self.draft_calls).chain(&self.mask_calls)
    }
}
