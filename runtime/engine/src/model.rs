//! A model that has been checked, and not yet loaded.

use crate::config::Network;
use crate::format::plain_type;
use crate::program::{DRAFT, Design};
use crate::weights::cuts::{self, Cuts};
use crate::weights::{Checkpoint, WIDENED, Weights};
use crate::{Config, Drafting, Error, Format, Hub, ModelFiles, Tokenizer, Verification};

/// Where a checkpoint may keep its draft.
const DRAFT_FOLDERS: [&str; 3] = ["dspark", "dflash", "draft"];

/// With the anchor token, that makes 16 rows.
const NGRAM_DEPTH: usize = 15;

const MOST_RANKS: usize = 256;

pub struct Model {
    pub config: Config,
    pub(crate) weights: Weights,
    pub(crate) draft: Option<Draft>,
    /// The number of ranks in each all-reduce, or `None` without collectives.
    pub(crate) ranks: Option<usize>,
    files: ModelFiles,
}

pub(crate) struct Draft {
    pub drafting: Drafting,
    /// `None` for n-gram drafting.
    pub network: Option<Network>,
}

impl Draft {
    /// The most proposals of a sequence that a step verifies.
    pub fn depth(&self) -> usize {
        self.drafting.depth.unwrap_or(self.network.as_ref().map_or(NGRAM_DEPTH, |network| network.block.proposals()))
    }

    fn verification(&self, batch_invariant: bool) -> Verification {
        match self.drafting.verification {
            Some(verification) if self.network.is_some() => verification,
            None if self.network.is_some() && !batch_invariant => Verification::Block,
            _ => Verification::Match,
        }
    }
}

impl Model {
    /// Checks the config, the index and the header of every shard, downloading what is not on this machine.
    pub fn open(files: &ModelFiles) -> Result<Model, Error> {
        let mut model = Model::dummy(files)?;
        files.refuse_adapter()?;
        model.weights = Weights::open(files, &mut model.config)?;
        model.config.read_stop_tokens(files)?;
        model.config.stop_tokens.extend(Tokenizer::stop_tokens(files)?);
        Ok(model)
    }

    /// A model with random weights, in the formats that its config states.
    pub fn dummy(files: &ModelFiles) -> Result<Model, Error> {
        let (config, mut weights) = (Config::load(files)?, Weights::default());
        weights.notes.extend(config.formats().any(|format| format == Format::Widened).then_some(WIDENED));
        Ok(Model { config, weights, draft: None, ranks: None, files: files.clone() })
    }

    /// Checks a draft as [`Model::open`] does a model. If the model's weights are random, so are the draft's.
    pub fn with_draft(mut self, drafting: &Drafting) -> Result<Model, Error> {
        drafting.check()?;
        let network = self.open_network(drafting).map_err(|error| error.within("--draft"))?;
        match (&network, drafting.depth) {
            (None, _) if drafting.queries.or(drafting.offset).is_some() => {
                return Err(Error::Input("--draft-queries and --draft-offset are for a network, not for ngram".into()));
            }
            (Some(Network { block, .. }), Some(depth)) if depth > block.proposals() => {
                let most = block.proposals();
                return Err(Error::Input(format!("--draft-depth is {depth}, and the draft proposes {most} tokens")));
            }
            _ => {}
        }
        Ok(Model { draft: Some(Draft { drafting: drafting.clone(), network }), ..self })
    }

    fn open_network(&mut self, drafting: &Drafting) -> Result<Option<Network>, Error> {
        let files = match drafting.source.trim().to_ascii_lowercase().as_str() {
            "ngram" => return Ok(None),
            "bundled" => self.files.clone(),
            _ => ModelFiles::locate(&drafting.source, Hub::from_env())?,
        };
        let files = if files.is(&self.files) { files.within(&DRAFT_FOLDERS)? } else { files };
        let mut network = Network::load(&files, &self.config, drafting)?;
        files.refuse_adapter()?;
        if !self.weights.are_random() {
            self.weights.add_network(Checkpoint::open(&files)?, &mut network)?;
        } else if Checkpoint::is_present(&files) {
            // Read the formats from the tensors: DeepSpec copies the model's `quantization_config`, whatever it saves.
            Weights::default().add_network(Checkpoint::open(&files)?, &mut network)?;
            network.config.head = network.config.head.filter(|&format| Some(format) != self.config.head);
            network.has_embedding = false;
        }
        Ok(Some(network))
    }

    fn network(&self) -> Option<&Network> {
        self.draft.as_ref()?.network.as_ref()
    }

    /// Quantises the experts at load time, and for block FP8 attention's projections too. It also applies to a draft
    /// that has already been added, unless that is quantised already.
    pub fn quantize(mut self, format: Format) -> Result<Model, Error> {
        if ![Format::Fp8Block, Format::Mxfp4].contains(&format) {
            return Err(Error::Input(format!("--quantize takes fp8_block or mxfp4, not {format}")));
        }
        if self.config.is_quantized() {
            return Err(Error::Input("--quantize needs a model that is not quantised already".into()));
        }
        self.set_format(format);
        Ok(self)
    }

    pub(crate) fn set_format(&mut self, format: Format) {
        self.config.set_format(format);
        let network = self.draft.iter_mut().flat_map(|draft| &mut draft.network);
        network.filter(|it| !it.config.is_quantized()).for_each(|network| network.config.set_format(format));
    }

    /// Sets the type to run in, `bf16` or `f16`, regardless of the checkpoint's.
    pub fn with_dtype(mut self, name: &str) -> Result<Model, Error> {
        self.config.elem =
            plain_type(name).ok_or_else(|| Error::Input(format!("--dtype takes bf16 or f16, not `{name}`")))?;
        Ok(self)
    }

    /// Shards the model over `tp` ranks, in its current formats. After this even a single rank uses the collectives.
    pub fn split(mut self, tp: usize) -> Result<Model, Error> {
        if !(1..=MOST_RANKS).contains(&tp) {
            return Err(Error::Input(format!("--tp {tp} is not from 1 to {MOST_RANKS}")));
        }
        self.ranks = Some(tp);
        let Design { config, network, .. } = self.design(false)?;
        if config.widens(&self.config) || network.zip(self.network()).is_some_and(|(a, b)| a.config.widens(&b.config)) {
            self.weights.notes.insert("a rank's heads cut FP8 blocks, so their projections are widened to 16 bits");
        }
        Ok(self)
    }

    /// Notes about the checkpoint, to show to the user.
    pub fn notes(&self) -> impl Iterator<Item = &str> {
        let inputs = "some activations that the checkpoint's config quantises keep their 16 bits";
        self.weights.notes.iter().copied().chain(self.config.has_wider_inputs.then_some(inputs))
    }

    pub(crate) fn design(&self, batch_invariant: bool) -> Result<Design, Error> {
        let tp = self.ranks.unwrap_or(1);
        let part = |network: &Network| {
            let config = network.config.shard(tp).map_err(|error| error.within("--draft"))?;
            Ok::<_, Error>(Network { config: Config { elem: self.config.elem, ..config }, ..network.clone() })
        };
        let verification = self.draft.as_ref().map(|draft| draft.verification(batch_invariant));
        let (config, network) = (self.config.shard(tp)?, self.network().map(part).transpose()?);
        Ok(Design { config, network, verification, ranks: self.ranks, batch_invariant })
    }

    /// The slices of the weights that one rank loads.
    pub(crate) fn cuts(&self, design: &Design, rank: usize) -> Cuts {
        let tp = self.ranks.unwrap_or(1);
        let mut cuts = cuts::of_layers("", [&self.config, &design.config], rank, tp);
        if let Some((whole, part)) = self.network().zip(design.network.as_ref()) {
            cuts.extend(cuts::of_layers(DRAFT, [&whole.config, &part.config], rank, tp));
        }
        cuts
    }
}
