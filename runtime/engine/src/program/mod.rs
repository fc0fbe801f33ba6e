//! The forward pass as data: a list of calls of ops, on named places in memory.
//!
//! This is the only account of what a decoder computes. The ops to tune and to compile, the weights to load, the
//! memory plan and each step's launches are all read from it, so they cannot disagree.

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
    /// A weight of 1 for each token's only expert.
    Ones,
    /// What the host says of the step: a field of [`Indices`](crate::indices::Indices).
    Index(&'static str),
    /// The page tables of the decoders, and of the readers.
    DecoderPages,
    ReaderPages,
    /// A layer's keys or values. A draft's layers count on from the model's.
    Cache(usize, &'static str),
    /// The table of one of [`Program::rotaries`].
    Rotation(usize),
    /// The experts that a layer chose. Each layer has its own, so that they can be counted after the step.
    Choices(usize),
    /// One [slab](crate::Limits::slab) of a place.
    Slab(Box<Place>, usize),
}

impl Place {
    /// The place that it is part of, and how many slabs come before it there.
    pub fn whole(&self) -> (&Place, usize) {
        if let Place::Slab(whole, index) = self { (whole, *index) } else { (self, 0) }
    }
}

pub(crate) struct Call {
    /// As `3.qkv`, with the layer first.
    pub label: String,
    pub template: usize,
    pub tensors: Vec<(String, Place)>,
    /// Where the sum of all ranks' `out` goes.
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

/// All that decides a program.
#[derive(Clone, Debug)]
pub(crate) struct Design {
    /// One rank's part of each.
    pub config: Config,
    pub network: Option<Network>,
    /// With a draft of any kind.
    pub verification: Option<Verification>,
    /// How many ranks add up their results, if any do.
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
    /// Only rank 0, which `leads`, turns states into tokens. All ranks have the same templates.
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

/// What the next norm is to add to the residual stream: its settings and tensors for that.
type Branches = (Settings, Vec<(&'static str, Place)>);

/// The layers that are being written: the model's or its draft's.
#[derive(Clone, Copy)]
struct Stack<'a> {
    config: &'a Config,
    /// Of its labels.
    prefix: &'static str,
    first_cache: usize,
    /// Of the ops that take each of its rows.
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
    /// Whether calls are another rank's.
    is_muted: bool,
}

impl Writer<'_> {
    /// Each input that `tensors` does not place is a weight, called after `label` and the input.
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

    /// A call of which each rank has a part, and whose `out` is the sum of those.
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
