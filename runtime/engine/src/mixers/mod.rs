//! The parts that a layer is made of. A *mixer* has a description, which a family fills in from its config, and an
//! `emit` that declares its weights, this rank's share of them, its state and its calls.

mod attention;
mod delta;
mod experts;
mod feed_forward;
mod heads;
mod indexer;
mod latent;
mod layer_inputs;
mod mamba;
mod modules;
mod recurrent;
mod router;

use crate::Error;
use crate::checkpoint::Numbers;
use crate::graph::{Branch, Builder};
pub(crate) use attention::{Attention, Layout};
pub(crate) use delta::Delta;
pub(crate) use experts::Experts;
pub(crate) use feed_forward::{FeedForward, Parallel};
pub(crate) use indexer::Indexer;
pub(crate) use latent::Latent;
pub(crate) use layer_inputs::LayerInputs;
pub(crate) use mamba::Mamba;
pub(crate) use modules::Modules;
pub(crate) use router::Router;
use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Mixer {
    Attention(Attention),
    Latent(Latent),
    Delta(Delta),
    Mamba(Mamba),
    FeedForward(FeedForward),
    Parallel(Parallel),
    LayerInputs(LayerInputs),
}

impl Mixer {
    /// Emits its calls, which read `NORMED`. `gain` is that of the norm which wrote it.
    pub fn emit(&self, builder: &mut Builder, modules: &Modules, gain: Option<Numbers>) -> Result<Branch, Error> {
        match self {
            Mixer::Attention(attention) => attention.emit(builder, modules),
            Mixer::Latent(latent) => latent.emit(builder, modules),
            Mixer::Delta(delta) => delta.emit(builder, modules),
            Mixer::Mamba(mamba) => mamba.emit(builder, modules),
            Mixer::FeedForward(network) => network.emit(builder, modules, gain),
            Mixer::Parallel(parallel) => parallel.emit(builder, modules),
            Mixer::LayerInputs(inputs) => inputs.emit(builder, modules),
        }
    }

    /// The label of its calls' norm, in a reading of the meter.
    pub fn norm_label(&self) -> &'static str {
        match self {
            Mixer::Attention(_) | Mixer::Latent(_) => "attention_norm",
            Mixer::Delta(_) | Mixer::Mamba(_) => "recurrent_norm",
            Mixer::FeedForward(_) | Mixer::Parallel(_) => "experts_norm",
            Mixer::LayerInputs(_) => "inputs_cast",
        }
    }

    /// Says what is wrong with its sizes.
    pub fn check(&self) -> Result<(), String> {
        match self {
            Mixer::Attention(attention) => attention.check(),
            Mixer::Latent(latent) => attention::check_rotary(&latent.rotary, latent.rotary.channels),
            Mixer::Delta(delta) => {
                divides(("linear_num_key_heads", delta.key_heads), ("linear_num_value_heads", delta.heads))
            }
            Mixer::Mamba(mamba) => divides(("n_groups", mamba.groups), ("mamba_num_heads", mamba.heads)),
            Mixer::FeedForward(FeedForward { experts, .. }) | Mixer::Parallel(Parallel { experts, .. }) => {
                experts.check()
            }
            Mixer::LayerInputs(_) => Ok(()),
        }
    }

    /// The context length that its rotary embedding gives a model whose config states this one.
    pub fn reach(&self, stated: usize) -> Option<usize> {
        match self {
            Mixer::Attention(Attention { rotary, .. }) | Mixer::Latent(Latent { rotary, .. }) => {
                Some(rotary.reach(stated))
            }
            _ => None,
        }
    }
}

fn divides((part, few): (&str, usize), (whole, many): (&str, usize)) -> Result<(), String> {
    if many.is_multiple_of(few) { Ok(()) } else { Err(format!("{part} ({few}) must divide {whole} ({many})")) }
}

/// The rows of some heads, in a matrix whose head 0 starts at the row `first`.
fn rows_of(heads: &Range<usize>, size: usize, first: usize) -> Range<usize> {
    first + heads.start * size..first + heads.end * size
}
