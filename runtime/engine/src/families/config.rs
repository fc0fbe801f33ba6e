//! The description of a model that drives the decoder.

use crate::checkpoint::Spare;
use crate::config::Fields;
use crate::config::quantization::{self, Rules};
use crate::files::bad_file;
use crate::graph::Norm;
use crate::mixers::{FeedForward, Mixer};
use crate::{Error, ModelFiles};
use tilewright_ir::Elem;

/// A pre-norm decoder, whose layers are made of mixers.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub vocabulary: usize,
    /// The most positions that a sequence may have.
    pub context: usize,
    pub(crate) hidden: usize,
    pub(crate) layers: Vec<Layer>,
    pub(crate) norm: Norm,
    pub(crate) scales: Scales,
    /// If set, a logit x becomes `cap * tanh(x / cap)`.
    pub(crate) logit_cap: Option<f64>,
    /// Whether the output projection is the embedding table, unless a checkpoint has both.
    pub(crate) is_tied: bool,
    /// The type of the activations, and of the weights that are not quantised.
    pub(crate) elem: Elem,
    pub(crate) names: Names,
    pub(crate) rules: Rules,
    /// The end-of-sequence tokens.
    pub(crate) stop_tokens: Vec<u32>,
}

/// The multipliers of the embeddings, of each branch that is added to the residual stream, and of the logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Scales {
    pub embedding: f64,
    pub residual: f64,
    pub logits: f64,
}

/// What a checkpoint calls the modules outside the layers. Each list starts with the published name.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Names {
    /// What the names of the embeddings, of the layers and of the last norm start with.
    pub roots: &'static [&'static str],
    pub embeddings: &'static [&'static str],
    /// What follows a layer's number.
    pub layer_suffix: &'static str,
    pub norms: &'static [&'static str],
    pub heads: &'static [&'static str],
    pub spare: Vec<Spare>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Layer {
    pub blocks: Vec<Block>,
    /// The tensor of a factor on the residual stream after the layer.
    pub scalar: Option<&'static str>,
}

/// A mixer whose result is added to the residual stream, and the modules of the norms before it and after it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Block {
    pub norm: Option<&'static str>,
    pub mixer: Mixer,
    pub post_norm: Option<&'static str>,
}

impl Block {
    pub fn new(norm: &'static str, mixer: Mixer) -> Block {
        Block { norm: Some(norm), mixer, post_norm: None }
    }
}

impl Layer {
    /// A mixer of tokens, and then a feed-forward network.
    pub fn usual(mixer: Mixer, network: impl Into<FeedForward>) -> Layer {
        let network = Block::new("post_attention_layernorm", Mixer::FeedForward(network.into()));
        Layer { blocks: vec![Block::new("input_layernorm", mixer), network], scalar: None }
    }
}

impl Config {
    pub(crate) fn mixers(&self) -> impl Iterator<Item = &Mixer> {
        self.layers.iter().flat_map(|layer| &layer.blocks).map(|block| &block.mixer)
    }

    /// Checks the layers' sizes, and adds what all families read alike.
    pub(super) fn finish(self, files: &ModelFiles, fields: &Fields) -> Result<Config, Error> {
        let context = self.mixers().filter_map(|mixer| mixer.reach(self.context)).min().unwrap_or(self.context);
        let rules = quantization::rules(files, fields)?;
        self.mixers().try_for_each(Mixer::check).map_err(|why| bad_file(fields.path(), why))?;
        Ok(Config { context, rules, ..self })
    }

    /// Reads the stop tokens from `generation_config.json`, if the model has that file.
    pub(crate) fn read_stop_tokens(&mut self, files: &ModelFiles) -> Result<(), Error> {
        if let Some(path) = files.present("generation_config.json")
            && let Some(tokens) = Fields::read(&path)?.stop_tokens()?
        {
            self.stop_tokens = tokens;
        }
        Ok(())
    }
}
