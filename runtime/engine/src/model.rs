//! A model that has been checked, and not yet loaded.

use crate::checkpoint::Checkpoint;
use crate::families::Network;
use crate::format::plain_type;
use crate::forward::{Design, Part, own_ends};
use crate::graph::{Facts, Graph};
use crate::{Config, Drafting, Error, Format, Hub, KvFormat, ModelFiles, Tokenizer, Verification, runner};
use std::path::Path;
use tilewright_ir::Elem;
use tilewright_ops::{Op, Source};
use tilewright_passes::Target;

/// Where a checkpoint may keep its draft.
const DRAFT_FOLDERS: [&str; 3] = ["dspark", "dflash", "draft"];

/// With the anchor token, that makes 16 rows.
const NGRAM_DEPTH: usize = 15;

const MOST_RANKS: usize = 256;

pub struct Model {
    pub config: Config,
    pub(crate) draft: Option<Draft>,
    /// The number of ranks in each all-reduce, or `None` without collectives.
    pub(crate) ranks: Option<usize>,
    /// What its graph has shown, with all the options so far.
    pub(crate) facts: Facts,
    files: ModelFiles,
    /// Without one, the weights are random.
    checkpoint: Option<Checkpoint>,
    /// The format that the user asks for in place of the checkpoint's.
    format: Option<Format>,
    kv_format: KvFormat,
    /// Users' files, each with the name of the op that it replaces.
    kernels: Vec<(String, Source)>,
    has_f32_matrices: bool,
    /// Whether it was opened to run with its checkpoints, so that a draft's must be there too.
    needs_weights: bool,
}

pub(crate) struct Draft {
    pub drafting: Drafting,
    /// `None` for n-gram drafting.
    pub network: Option<Network>,
    checkpoint: Option<Checkpoint>,
    format: Option<Format>,
}

impl Draft {
    /// The most proposals of a sequence that a step verifies.
    pub fn depth(&self) -> usize {
        self.drafting.depth.unwrap_or(self.network.as_ref().map_or(NGRAM_DEPTH, |network| network.block.proposals()))
    }

    pub fn verification(&self, batch_invariant: bool) -> Verification {
        match self.drafting.verification {
            Some(verification) if self.network.is_some() => verification,
            None if self.network.is_some() && !batch_invariant => Verification::Block,
            _ => Verification::Match,
        }
    }

    fn part(&self) -> Option<(&Network, Part<'_>)> {
        let network = self.network.as_ref()?;
        Some((network, Part { config: &network.config, checkpoint: self.checkpoint.as_ref(), format: self.format }))
    }
}

fn is_quantized(formats: &[Format]) -> bool {
    formats.iter().any(|format| format.stored() != Format::Plain)
}

impl Model {
    /// Checks the config, the index and the header of every shard, downloading what is not on this machine.
    pub fn open(files: &ModelFiles) -> Result<Model, Error> {
        let mut config = Config::load(files)?;
        files.refuse_adapter()?;
        let checkpoint = Checkpoint::open(files)?;
        config.read_stop_tokens(files)?;
        config.stop_tokens.extend(Tokenizer::stop_tokens(files)?);
        Ok(Model { needs_weights: true, ..Model::new(files, config, Some(checkpoint))? })
    }

    /// A model with random weights, in the formats that its config states.
    pub fn dummy(files: &ModelFiles) -> Result<Model, Error> {
        Model::new(files, Config::load(files)?, None)
    }

    /// For a caller that needs only the model's ops. It downloads no weights, but if they are on this machine already,
    /// their headers give the formats.
    pub fn outline(files: &ModelFiles) -> Result<Model, Error> {
        let config = Config::load(files)?;
        Model::new(files, config, Checkpoint::is_present(files).then(|| Checkpoint::open(files)).transpose()?)
    }

    fn new(files: &ModelFiles, config: Config, checkpoint: Option<Checkpoint>) -> Result<Model, Error> {
        let stored = Part { config: &config, checkpoint: checkpoint.as_ref(), format: None }.stored_type()?;
        let config = Config { elem: stored.filter(|&elem| elem != Elem::F32).unwrap_or(config.elem), ..config };
        let (draft, ranks, facts, format, kv_format, kernels, needs_weights) = Default::default();
        let (files, has_f32_matrices) = (files.clone(), stored == Some(Elem::F32));
        let model = Model {
            config,
            draft,
            ranks,
            facts,
            files,
            checkpoint,
            format,
            kv_format,
            kernels,
            has_f32_matrices,
            needs_weights,
        };
        model.surveyed().map(Model::with_fitting_type)
    }

    /// Builds its graph once, which checks every tensor and how the layers divide among the ranks.
    fn surveyed(self) -> Result<Model, Error> {
        Ok(Model { facts: self.design(false).graph(0)?.facts, ..self })
    }

    /// An f16 model runs in bf16 if one of its formats has no kernel for f16.
    fn with_fitting_type(mut self) -> Model {
        if self.facts.formats[0].iter().any(|format| format.needs_bf16()) {
            self.config.elem = Elem::Bf16;
        }
        self
    }

    /// Checks a draft as [`Model::open`] does a model. If the model's weights are random, so are the draft's.
    pub fn with_draft(self, drafting: &Drafting) -> Result<Model, Error> {
        drafting.check()?;
        let draft = self.open_draft(drafting).map_err(|error| error.within("--draft"))?;
        match (&draft.network, drafting.depth) {
            (None, _) if drafting.queries.or(drafting.offset).is_some() => {
                Err(Error::Input("--draft-queries and --draft-offset are for a network, not for ngram".into()))
            }
            (Some(Network { block, .. }), Some(depth)) if depth > block.proposals() => {
                let most = block.proposals();
                Err(Error::Input(format!("--draft-depth is {depth}, and the draft proposes {most} tokens")))
            }
            _ => Model { draft: Some(draft), ..self }.surveyed(),
        }
    }

    fn open_draft(&self, drafting: &Drafting) -> Result<Draft, Error> {
        let plain = Draft { drafting: drafting.clone(), network: None, checkpoint: None, format: None };
        let files = match drafting.source.trim().to_ascii_lowercase().as_str() {
            "ngram" => return Ok(plain),
            "bundled" => self.files.clone(),
            _ => ModelFiles::locate(&drafting.source, Hub::from_env())?,
        };
        let files = if files.is(&self.files) { files.within(&DRAFT_FOLDERS)? } else { files };
        let network = Network::load(&files, &self.config, drafting)?;
        files.refuse_adapter()?;
        // Also random weights get the tensors' formats: DeepSpec copies the model's `quantization_config`, whatever it saves.
        let is_wanted = self.needs_weights || Checkpoint::is_present(&files);
        let checkpoint = is_wanted.then(|| Checkpoint::open(&files)).transpose()?;
        let part = Part { config: &network.config, checkpoint: checkpoint.as_ref(), format: None };
        let [has_embedding, has_head] = own_ends(self.design(false).model, part)?;
        Ok(Draft { network: Some(Network { has_embedding, has_head, ..network }), checkpoint, ..plain })
    }

    /// Quantises the experts at load time, and for block FP8 the mixers' projections too. It also applies to a draft
    /// that has already been added, unless that is quantised already.
    pub fn quantize(self, format: Format) -> Result<Model, Error> {
        if ![Format::Fp8Block, Format::Mxfp4].contains(&format) {
            return Err(Error::Input(format!("--quantize takes fp8_block or mxfp4, not {format}")));
        }
        if is_quantized(&self.facts.formats[0]) {
            return Err(Error::Input("--quantize needs a model that is not quantised already".into()));
        }
        self.with_weights_as(format)
    }

    /// For a caller that needs only the model's ops: `name` is a type for all the weights, or a quantised format for
    /// those that [`Model::quantize`] would convert.
    pub fn with_format(self, name: &str) -> Result<Model, Error> {
        match plain_type(name) {
            Some(_) => self.with_weights_as(Format::Plain)?.with_dtype(name),
            None => self.with_weights_as(name.parse()?),
        }
    }

    fn with_weights_as(mut self, format: Format) -> Result<Model, Error> {
        self.format = Some(format);
        if let Some(draft) = self.draft.as_mut().filter(|_| !is_quantized(&self.facts.formats[1])) {
            draft.format = Some(format);
        }
        self.surveyed().map(Model::with_fitting_type)
    }

    /// Sets the type to run in, `bf16` or `f16`, regardless of the checkpoint's.
    pub fn with_dtype(mut self, name: &str) -> Result<Model, Error> {
        self.config.elem =
            plain_type(name).ok_or_else(|| Error::Input(format!("--dtype takes bf16 or f16, not `{name}`")))?;
        Ok(self)
    }

    /// Sets the format of the model's KV cache. A draft's stays in 16 bits.
    pub fn with_kv_format(self, kv_format: KvFormat) -> Result<Model, Error> {
        Model { kv_format, ..self }.surveyed()
    }

    /// Runs the kernels of a `.tile` file wherever they fit the tensors of the library's op `name`.
    pub fn with_kernel(mut self, name: &str, path: &Path) -> Result<Model, Error> {
        let name = name.trim().to_ascii_lowercase();
        if self.kernels.iter().any(|(other, _)| *other == name) {
            return Err(Error::Input(format!("--kernel names the op `{name}` twice")));
        }
        self.kernels.push((name, Source::read(path)?));
        self.portable_graph(0, false)?;
        Ok(self)
    }

    /// Shards the model over `tp` ranks, in its current formats. After this even a single rank uses the collectives.
    pub fn split(self, tp: usize) -> Result<Model, Error> {
        if !(1..=MOST_RANKS).contains(&tp) {
            return Err(Error::Input(format!("--tp {tp} is not from 1 to {MOST_RANKS}")));
        }
        Model { ranks: Some(tp), ..self }.surveyed()
    }

    /// Notes about the checkpoint, to show to the user.
    pub fn notes(&self) -> impl Iterator<Item = &str> {
        let others = [
            (self.has_f32_matrices, "the checkpoint's f32 matrices are rounded to 16 bits"),
            (
                self.config.rules.has_wider_inputs,
                "some activations that the checkpoint's config quantises keep their 16 bits",
            ),
        ];
        self.facts.notes.iter().copied().chain(others.into_iter().filter_map(|(holds, note)| holds.then_some(note)))
    }

    /// The distinct ops that one rank runs on a target at each of these token counts.
    pub fn ops(&self, target: &Target, tokens: &[u32]) -> Result<Vec<Op>, Error> {
        runner::tuned_ops(&self.graph(target, 0, false)?, self.draft.is_some(), tokens)
    }

    fn design(&self, batch_invariant: bool) -> Design<'_> {
        Design {
            model: Part { config: &self.config, checkpoint: self.checkpoint.as_ref(), format: self.format },
            draft: self.draft.as_ref().and_then(Draft::part),
            verification: self.draft.as_ref().map(|draft| draft.verification(batch_invariant)),
            kv_format: self.kv_format,
            ranks: self.ranks,
            batch_invariant,
        }
    }

    /// One rank's graph for a target.
    pub(crate) fn graph(&self, target: &Target, rank: usize, batch_invariant: bool) -> Result<Graph, Error> {
        let mut graph = self.portable_graph(rank, batch_invariant)?;
        graph.suit(target);
        Ok(graph)
    }

    /// One rank's graph, checked against its ops.
    fn portable_graph(&self, rank: usize, batch_invariant: bool) -> Result<Graph, Error> {
        let mut graph = self.design(batch_invariant).graph(rank)?;
        graph.check()?;
        for (name, source) in &self.kernels {
            graph.replace(name, source).map_err(|error| error.within(format!("--kernel {name}")))?;
        }
        Ok(graph)
    }

    /// A few numbers of every weight, which are the same on all ranks.
    pub(crate) fn sample(&self) -> Result<Vec<u8>, Error> {
        Ok(Design { ranks: None, ..self.design(false) }.graph(0)?.weights.sample())
    }
}
