//! The forward pass as data: a list of calls of ops, on named places in memory.
//!
//! This is the only account of what a decoder computes. The ops to tune and to compile, the weights to load, the
//! memory plan and each step's launches are all read from it, so they cannot disagree.

use crate::batch::{PAGE, Sizes};
use crate::config::{Attention, Experts, Layer, Projection, Rotary};
use crate::{Config, Error, Format};
use tilewright_ir::Elem;
use tilewright_ops::{Op, Settings};

/// Which of a step's sizes an op has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Extent {
    Tokens,
    /// The tokens, which it files in the cache.
    Filing,
    /// The sequences that have one token in the step.
    Decoders,
    /// The sequences that have more.
    Readers,
    /// From the tokens to the answers.
    Picking,
    /// The rows whose logits are wanted.
    Answers,
}

impl Extent {
    /// The size that decides which kernels are fast. If it is 0, there is nothing to do.
    pub fn count(self, sizes: &Sizes) -> usize {
        match self {
            Extent::Tokens | Extent::Filing => sizes.tokens,
            Extent::Decoders => sizes.decoders,
            Extent::Readers => sizes.tokens - sizes.decoders,
            Extent::Picking | Extent::Answers => sizes.answers,
        }
    }
}

/// An op without the sizes that change from step to step.
#[derive(Debug, PartialEq)]
pub(crate) struct Template {
    name: &'static str,
    settings: Settings,
    pub extent: Extent,
}

/// The positions that attention's kernels are chosen for, unless a chunk is longer. It does not follow a run's limits,
/// so that those change neither kernels nor bits.
const TYPICAL_ROOM: usize = 2048;

impl Template {
    /// At the size `count`, for tuning and compiling.
    pub fn typical(&self, count: usize) -> Result<Op, Error> {
        let settings = self.settings.clone().with("tokens", count);
        match self.extent {
            Extent::Decoders => Op::new(self.name, &settings.with("max_pages", TYPICAL_ROOM / PAGE)),
            Extent::Readers => Op::new(self.name, &settings.with("max_pages", count.max(TYPICAL_ROOM).div_ceil(PAGE))),
            _ => Op::new(self.name, &settings),
        }
    }

    pub fn at(&self, sizes: &Sizes) -> Result<Op, Error> {
        let (limits, tokens) = (sizes.limits, ("tokens", sizes.tokens));
        let (slots, width) = (("slots", limits.slots()), ("max_pages", limits.table_width()));
        let own: &[_] = match self.extent {
            Extent::Tokens => &[tokens],
            Extent::Filing => &[tokens, slots, ("positions", limits.context)],
            Extent::Decoders => &[("tokens", sizes.decoders), slots, width],
            Extent::Readers => &[tokens, slots, width, ("seqs", sizes.readers), ("most_queries", sizes.most_queries)],
            Extent::Picking => &[tokens, ("picks", sizes.answers)],
            Extent::Answers => &[("tokens", sizes.answers)],
        };
        Op::new(self.name, &own.iter().fold(self.settings.clone(), |settings, (key, size)| settings.with(key, size)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Weight(String),
    /// Activations, which every layer shares. They start as zeros.
    Work(&'static str),
    /// A weight of 1 for each token's only expert.
    Ones,
    /// What the host says of the step: a field of [`Indices`](crate::batch::Indices).
    Index(&'static str),
    /// The page tables of the decoders, and of the readers.
    DecoderPages,
    ReaderPages,
    /// A layer's keys or values.
    Cache(usize, &'static str),
    /// The table of one of [`Program::rotaries`].
    Rotation(usize),
    /// The experts that a layer chose. Each layer has its own, so that they can be counted after the step.
    Choices(usize),
}

pub(crate) struct Call {
    /// As `3.qkv`, with the layer first.
    pub label: String,
    pub template: usize,
    pub tensors: Vec<(String, Place)>,
}

pub(crate) struct Program {
    pub templates: Vec<Template>,
    pub calls: Vec<Call>,
    pub rotaries: Vec<Rotary>,
}

use Place::{Index, Work};

pub(crate) const LOGITS: Place = Work("logits");
pub(crate) const SAMPLED: Place = Work("sampled");
const RESIDUAL: Place = Work("residual");
const NORMED: Place = Work("normed");

macro_rules! settings {
    ($($key:ident = $value:expr),* $(,)?) => { Settings::default()$(.with(stringify!($key), $value))* };
}

impl Program {
    pub fn new(config: &Config, batch_invariant: bool) -> Result<Program, Error> {
        let program = Program { templates: Vec::new(), calls: Vec::new(), rotaries: Vec::new() };
        let mut writer = Writer { config, batch_invariant, program, inputs: Vec::new(), branches: None };
        writer.model()?;
        Ok(writer.program)
    }
}

/// What the next norm is to add to the residual stream: its settings and tensors for that.
type Branches = (Settings, Vec<(&'static str, Place)>);

struct Writer<'a> {
    config: &'a Config,
    batch_invariant: bool,
    program: Program,
    /// The names of each template's inputs.
    inputs: Vec<Vec<String>>,
    branches: Option<Branches>,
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
        let template = Template { name, settings: settings.with("batch_invariant", self.batch_invariant), extent };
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
        self.program.calls.push(Call { label: label.into(), template, tensors });
        Ok(())
    }

    fn formatted(&self, settings: Settings, format: Format) -> Settings {
        match format {
            Format::Plain => settings.with("format", self.config.elem),
            Format::Mxfp4 if self.config.mx_activations => {
                settings.with("format", format).with("dtype", self.config.elem).with("activations", "native")
            }
            _ => settings.with("format", format).with("dtype", self.config.elem),
        }
    }

    /// A product whose result is not rounded. Close scores would tie in 16 bits, and the wrong expert or token win.
    fn product(&self, [n, k]: [usize; 2], Projection { format, bias }: Projection) -> Settings {
        self.formatted(settings!(n = n, k = k, bias = bias, out = Elem::F32), format)
    }

    fn model(&mut self) -> Result<(), Error> {
        let &Config { vocabulary, hidden, elem, scales, head, .. } = self.config;
        let embedding = settings!(format = elem, vocab = vocabulary, h = hidden, scale = scales.embedding);
        self.call("embedding", ("embedding", Extent::Tokens), embedding, &[("ids", Index("ids")), ("out", RESIDUAL)])?;
        for (index, Layer { attention, experts, shared }) in self.config.layers.iter().enumerate() {
            self.norm(&format!("{index}.attention_norm"))?;
            self.attention(index, attention)?;
            self.norm(&format!("{index}.experts_norm"))?;
            let mut branches = vec![("branch", Work("branch"))];
            self.experts(index, "experts", experts, Work("branch"))?;
            if let Some(shared) = shared {
                self.experts(index, "shared", shared, Work("shared"))?;
                branches.push(("shared", Work("shared")));
            }
            self.branches = Some((settings!(scale = scales.residual), branches));
        }
        self.norm("norm")?;

        let picks = [("x", NORMED), ("rows", Index("picks")), ("out", Work("picked"))];
        self.call("pick", ("gather_rows", Extent::Picking), settings!(format = elem, h = hidden), &picks)?;
        let mut tensors = vec![("a", Work("picked")), ("out", LOGITS)];
        tensors.extend(head.is_none().then(|| ("w", Place::Weight("embedding.table".into()))));
        let projection = Projection { format: head.unwrap_or(Format::Plain), bias: false };
        self.call("head", ("gemm", Extent::Answers), self.product([vocabulary, hidden], projection), &tensors)?;
        let draws = ["temperature", "top_k", "top_p", "uniform"].map(|name| (name, Index(name)));
        let tensors = [&draws[..], &[("logits", LOGITS), ("ids", SAMPLED)]].concat();
        self.call("sample", ("sample", Extent::Answers), settings!(vocab = vocabulary), &tensors)
    }

    fn norm(&mut self, label: &str) -> Result<(), Error> {
        let &Config { hidden, elem, norm_epsilon, .. } = self.config;
        let (settings, branches) = self.branches.take().unwrap_or_default();
        let settings = settings.with("format", elem).with("h", hidden).with("eps", norm_epsilon);
        let settings = branches.iter().fold(settings, |settings, (name, _)| settings.with(name, true));
        let tensors = [&branches[..], &[("residual", RESIDUAL), ("out", NORMED)]].concat();
        self.call(label, ("rms_norm", Extent::Tokens), settings, &tensors)
    }

    fn attention(&mut self, index: usize, attention: &Attention) -> Result<(), Error> {
        let &Config { hidden, elem, norm_epsilon, scales, .. } = self.config;
        let &Attention { heads, kv_heads, head_dim, value_dim, .. } = attention;
        let label = |part: &str| format!("{index}.{part}");
        let qkv = self.product([heads * head_dim + kv_heads * (head_dim + value_dim), hidden], attention.qkv);
        self.call(&label("qkv"), ("gemm", Extent::Tokens), qkv, &[("a", NORMED), ("out", Work("qkv"))])?;

        let rotaries = &mut self.program.rotaries;
        let rotary = rotaries.iter().position(|rotary| *rotary == attention.rotary).unwrap_or_else(|| {
            rotaries.push(attention.rotary.clone());
            rotaries.len() - 1
        });
        let shape = || settings!(format = elem, kv_heads = kv_heads, head_dim = head_dim, value_dim = value_dim);
        let mut rope =
            shape().with("heads", heads).with("rotary_dim", attention.rotary.channels).with("projected", Elem::F32);
        if let Some(over) = attention.norm_over {
            rope = rope.with("gain", true).with("norm_over", over).with("eps", norm_epsilon);
        }
        let all_heads =
            [("q", Work("q")), ("keys", Place::Cache(index, "keys")), ("values", Place::Cache(index, "values"))];
        let places = ["positions", "slots"].map(|name| (name, Index(name)));
        let tensors =
            [&all_heads[..], &places, &[("qkv", Work("qkv")), ("rotation", Place::Rotation(rotary))]].concat();
        self.call(&label("rope"), ("rope", Extent::Filing), rope, &tensors)?;

        let settings = shape().with("group", heads / kv_heads).with("page", PAGE).with("scale", attention.scale);
        let settings = settings.with("window", attention.window.unwrap_or(0)).with("sinks", attention.sinks);
        let decoders = [("pages", Place::DecoderPages), ("lengths", Index("decoder_lengths"))];
        let readers = [
            ("pages", Place::ReaderPages),
            ("lengths", Index("reader_lengths")),
            ("query_starts", Index("query_starts")),
            ("query_counts", Index("query_counts")),
        ];
        for (op, own) in [
            (("attention_decode", Extent::Decoders), &decoders[..]),
            (("attention_prefill", Extent::Readers), &readers),
        ] {
            let tensors = [&all_heads[..], own, &[("out", Work("attended"))]].concat();
            self.call(&label("attention"), op, settings.clone(), &tensors)?;
        }

        let out = self.product([hidden, heads * value_dim], attention.out).with("out", elem);
        self.call(&label("out"), ("gemm", Extent::Tokens), out, &[("a", Work("attended")), ("out", Work("branch"))])?;
        // All that follows the values is linear, so their factor can wait until here.
        let joining = settings!(scale = scales.residual * attention.value_scale);
        self.branches = Some((joining, vec![("branch", Work("branch"))]));
        Ok(())
    }

    fn experts(&mut self, index: usize, part: &str, experts: &Experts, out: Place) -> Result<(), Error> {
        let (hidden, &Experts { count, projections: Projection { format, bias }, .. }) = (self.config.hidden, experts);
        let mut choice = [("topk_ids", Work("zeros")), ("topk_weights", Place::Ones)];
        if let Some(router) = experts.router {
            let scores = self.product([count, hidden], Projection { format: Format::Plain, bias: router.logit_bias });
            let tensors = [("a", NORMED), ("out", Work("scores"))];
            self.call(&format!("{index}.router"), ("gemm", Extent::Tokens), scores, &tensors)?;
            let route = settings!(
                experts = count,
                top_k = router.top_k,
                scoring = router.scoring,
                renormalize = router.renormalize,
                groups = router.groups,
                top_groups = router.top_groups,
                scale = router.scale,
                bias = router.choice_bias,
            );
            choice = [("topk_ids", Place::Choices(index)), ("topk_weights", Work("shares"))];
            let tensors = [&choice[..], &[("logits", Work("scores"))]].concat();
            self.call(&format!("{index}.route"), ("route", Extent::Tokens), route, &tensors)?;
        }
        let moe = settings!(
            experts = count,
            top_k = experts.router.map_or(1, |router| router.top_k),
            hidden = hidden,
            intermediate = experts.intermediate,
            activation = experts.activation,
            w13_bias = bias,
            w2_bias = bias,
        );
        let tensors = [&choice[..], &[("x", NORMED), ("out", out)]].concat();
        self.call(&format!("{index}.{part}"), ("moe", Extent::Tokens), self.formatted(moe, format), &tensors)
    }
}
