//! The flags of the commands that run a model, and what they say as it starts.

use crate::flags::say_notes;
use crate::outcome::{Error, say};
use std::collections::BTreeMap;
use tilewright_engine::{Engine, Hub, Model, ModelFiles};
use tilewright_jit::Jit;

#[derive(clap::Args)]
pub struct ModelFlags {
    /// A Hugging Face id or a folder
    #[arg(long)]
    pub model: String,
    /// Run in bf16 or f16, which rounds eight times as finely but can overflow [default: the checkpoint's]
    #[arg(long, value_name = "TYPE")]
    dtype: Option<String>,
    /// Round the weights to fp8_block or mxfp4 as they are loaded
    #[arg(long, value_name = "FORMAT")]
    quantize: Option<String>,
    /// Random weights, for timing: only config.json is needed
    #[arg(long)]
    pub dummy_weights: bool,
    /// Give a position the same logits, bit for bit, however it is batched. Slower
    #[arg(long)]
    pub batch_invariant: bool,
}

impl ModelFlags {
    pub fn files(&self) -> Result<ModelFiles, Error> {
        Ok(ModelFiles::locate(&self.model, Hub::from_env())?)
    }

    pub fn open(&self, files: &ModelFiles) -> Result<Model, Error> {
        let format = self.quantize.as_deref().map(str::parse).transpose()?;
        let model = if self.dummy_weights { Model::dummy(files) } else { Model::open(files) }?;
        model.notes().for_each(|note| say(format!("note: {note}")));
        let model = if let Some(name) = &self.dtype { model.with_dtype(name)? } else { model };
        Ok(if let Some(format) = format { model.quantize(format)? } else { model })
    }
}

/// How many schedules came from each table, and from the cost model.
pub fn origins(jit: &Jit, engine: &Engine) -> String {
    say_notes(jit);
    let mut counts = BTreeMap::new();
    for kernel in engine.ops().into_iter().flat_map(|ready| ready.kernels()) {
        let origin = kernel.table.as_ref().map_or("the cost model".into(), |table| format!("the table {table}"));
        *counts.entry(origin).or_insert(0) += 1;
    }
    let parts: Vec<_> = counts.iter().map(|(origin, count)| format!("{count} from {origin}")).collect();
    format!("schedules: {}", parts.join(", "))
}
