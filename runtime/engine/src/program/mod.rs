//! The forward pass as data: a list of op calls on named buffers (*places*).
//!
//! This is the only description of what a decoder computes. The ops to tune and to compile, the weights to load, the
//! memory plan and each step's launches are all derived from it, so they cannot disagree.

macro_rules! settings {
    ($($key:ident = $value:expr),* $(,)?) => { Settings::default()$(.with(stringify!($key), $value))* };
}

mod draft;
mod layers;
mod template;

use crate::config::{Network, Rotary};
use crate::{Config, Error, Verification};
pub(crate) use template::{Extent, Template};
use tilewright_ops::Settings;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Weight(String),
    /// Activations, which every layer shares. They start as zeros.
    Work(&'static str),
    /// A routing weight of 1 for each token, for a dense MLP that runs as a single expert.
    Ones,
    /// An index tensor that the host writes for each step: a field of [`Indices`](crate::indices::Indices).
    Index(&'static str),
    /// The page tables of the decode sequences, and of the prefill sequences.
    DecodePages,
    PrefillPages,
    /// A layer's keys or values. A draft's layers are numbered after the model's.
    Cache(usize, &'static str),
    /// The table of one of [`Program::rotaries`].
    Rotation(usize),
    /// The experts that a layer chose. Each layer has its own, so that they can be counted after the step.
    Choices(usize),
    /// One [slab](crate::Limits::slab) of a place.
    Slab(Box<Place>, usize),
}

impl Place {
    /// The buffer that this place is part of, and its offset there in slabs.
    pub fn whole(&self) -> (&Place, usize) {
        if let Place::Slab(whole, index) = self { (whole, *index) } else { (self, 0) }
    }
}

pub(crate) struct Call {
    /// For example `3.qkv`, with the layer first.
    pub label: String,
    pub template: usize,
    pub tensors: Vec<(String, Place)>,
    /// The destination of the all-reduce of `out`, if there is one.
    pub sum: Option<Place>,
}

#[derive(Default)]
pub(crate) struct Program {
    pub templates: Vec<Template>,
    /// A step of the model, and a pass of its draft network.
    pub calls: Vec<Call>,
    pub draft_calls: Vec<Call>,
    pub rotaries: Vec<Rotary>,
}

/// Everything that determines a program.
#[derive(Clone, Debug)]
pub(crate) struct Design {
    /// One rank's shard of the model and of the draft network.
    pub config: Config,
    pub network: Option<Network>,
    /// Set if there is a draft of any kind.
    pub verification: Option<Verification>,
    /// The number of ranks in each all-reduce, or `None` without collectives.
    pub ranks: Option<usize>,
    pub batch_invariant: bool,
}

pub(crate) const LOGITS: Place = Place::Work("logits");
pub(crate) const SAMPLED: Place = Place::Work("sampled");
/// A draft network's logits, its tokens and its confidence in each, in slabs.
pub(crate) const DRAFTED: Place = Place::Work("drafted");
pub(crate) const PROPOSED: Place = Place::Work("proposed");
pub(crate) const CONFIDENCE: Place = Place::Work("confidence");

/// What the names of a draft network's weights start with.
pub(crate) const DRAFT: &str = "draft.";

impl Program {
    /// Only rank 0, for which `leads` is true, runs the output head and samples. All ranks have the same templates.
    pub fn new(design: &Design, leads: bool) -> Result<Program, Error> {
        let (program, calls, inputs) = Default::default();
        let stack = Stack { config: &design.config, prefix: "", first_cache: 0, extent: Extent::Tokens };
        let mut writer = Writer { design, leads, stack, program, calls, inputs, branches: None, is_muted: false };
        writer.model()?;
        if let Some(network) = &design.network {
            writer.context(network)?;
        }
        writer.program.calls = std::mem::take(&mut writer.calls);
        if let Some(network) = &design.network {
            writer.block(network)?;
        }
        Ok(Program { draft_calls: writer.calls, ..writer.program })
    }

    pub fn all_calls(&self) -> impl Iterator<Item = &Call> {
        self.calls.iter().chain(&self.draft_calls)
    }
}

/// The settings and tensors with which the next norm adds pending branches to the residual stream.
type Branches = (Settings, Vec<(&'static str, Place)>);

/// The layers that are being written: the model's or its draft's.
#[derive(Clone, Copy)]
struct Stack<'a> {
    config: &'a Config,
    /// The prefix of its calls' labels.
    prefix: &'static str,
    first_cache: usize,
    /// The extent of the ops that process all of its rows.
    extent: Extent,
}

struct Writer<'a> {
    design: &'a Design,
    leads: bool,
    stack: Stack<'a>,
    program: Program,
    calls: Vec<Call>,
    /// The names of each template's inputs.
    inputs: Vec<Vec<String>>,
    branches: Option<Branches>,
    /// Whether the current calls run only on another rank, and so are left out.
    is_muted: bool,
}

impl Writer<'_> {
    /// Emits a call. An input that is not in `tensors` is a weight, whose name is made from `label` and the input's
    /// name.
    fn call(
        &mut self,
        label: &str,
        (name, extent): (&'static str, Extent),
        settings: Settings,
        tensors: &[(&str, Place)],
    ) -> Result<(), Error> {
        let label = format!("{}{label}", self.stack.prefix);
        let template = Template::new(name, settings.with("batch_invariant", self.design.batch_invariant), extent);
        let known = self.program.templates.iter().position(|other| *other == template);
        if known.is_none() {
            let op = template.typical(1).map_err(|error| error.within(format!("the model's {label}")))?;
            self.inputs.push(op.inputs().iter().map(|spec| spec.name.clone()).collect());
            self.program.templates.push(template);
        }
        let template = known.unwrap_or(self.inputs.len() - 1);
        let weights = self.inputs[template].iter().filter(|input| tensors.iter().all(|(name, _)| name != input));
        let weights = weights.map(|input| (input.clone(), Place::Weight(format!("{label}.{input}"))));
        let tensors = tensors.iter().map(|(name, place)| ((*name).to_owned(), place.clone())).chain(weights).collect();
        self.calls.extend((!self.is_muted).then_some(Call { label, template, tensors, sum: None }));
        Ok(())
    }

    /// Emits a call whose `out` is all-reduced over the ranks.
    fn call_summed(
        &mut self,
        label: &str,
        op: (&'static str, Extent),
        settings: Settings,
        (tensors, out): (&[(&str, Place)], Place),
    ) -> Result<(), Error> {
        let sum = self.design.ranks.map(|_| out.clone());
        let own = if sum.is_some() { Place::Work("part") } else { out };
        self.call(label, op, settings, &[tensors, &[("out", own)]].concat())?;
        self.calls.last_mut().expect("all ranks make it").sum = sum;
        Ok(())
    }

    fn on_leader(&mut self, write: impl FnOnce(&mut Self) -> Result<(), Error>) -> Result<(), Error> {
        self.is_muted = !self.leads;
        write(self).map(|()| self.is_muted = false)
    }
}
