//! A model that has been checked, and not yet loaded.

use crate::format::plain_type;
use crate::weights::Weights;
use crate::{Config, Error, Format, ModelFiles};
use tilewright_passes::Target;

pub struct Model {
    pub config: Config,
    pub(crate) weights: Weights,
}

impl Model {
    /// Checks the config, the index and the header of every shard, downloading what is not on this machine.
    pub fn open(files: &ModelFiles) -> Result<Model, Error> {
        let mut config = Config::load(files)?;
        let weights = Weights::open(files, &mut config)?;
        config.read_stop_tokens(files)?;
        Ok(Model { config, weights })
    }

    /// With random weights, from `config.json` alone.
    pub fn dummy(files: &ModelFiles) -> Result<Model, Error> {
        Ok(Model { config: Config::load(files)?, weights: Weights::default() })
    }

    /// Has the experts rounded to a format as they are loaded, and for block FP8 attention's projections too.
    pub fn quantize(mut self, format: Format) -> Result<Model, Error> {
        if ![Format::Fp8Block, Format::Mxfp4].contains(&format) {
            return Err(Error::Input(format!("--quantize takes fp8_block or mxfp4, not {format}")));
        }
        if self.config.is_quantized() {
            return Err(Error::Input("--quantize needs a model that is not quantised already".into()));
        }
        self.config.set_format(format);
        Ok(self)
    }

    /// Has it run in `bf16` or `f16`, whichever its checkpoint has.
    pub fn with_dtype(mut self, name: &str) -> Result<Model, Error> {
        self.config.elem =
            plain_type(name).ok_or_else(|| Error::Input(format!("--dtype takes bf16 or f16, not `{name}`")))?;
        Ok(self)
    }

    /// Has it run in the type that serves it best on a target.
    pub fn suited_to(mut self, target: &Target) -> Model {
        self.config.suit(target);
        self
    }

    /// What the user should know of the checkpoint.
    pub fn notes(&self) -> impl Iterator<Item = &str> {
        self.weights.notes.iter().copied()
    }
}
