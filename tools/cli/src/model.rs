//! The flags of the commands that run a model, and what they say as it starts.

use crate::flags::say_notes;
use crate::outcome::{Error, say};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Instant;
use tilewright_engine::{Engine, Hub, Model, ModelFiles, Options};
use tilewright_jit::{Bundle, Jit};
use tilewright_ops::Ready;
use tilewright_passes::Target;

#[derive(clap::Args)]
pub struct ModelFlags {
    /// A Hugging Face id or a folder
    #[arg(long)]
    pub model: String,
    /// Run in bf16 or f16, which rounds eight times as finely but can overflow [default: the checkpoint's; f16 for Granite on the CPU]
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

    pub fn open(&self, files: &ModelFiles, target: &Target) -> Result<Model, Error> {
        let format = self.quantize.as_deref().map(str::parse).transpose()?;
        let model = if self.dummy_weights { Model::dummy(files) } else { Model::open(files) }?;
        model.notes().for_each(|note| say(format!("note: {note}")));
        let model = if let Some(format) = format { model.quantize(format)? } else { model };
        Ok(if let Some(name) = &self.dtype { model.with_dtype(name)? } else { model.suited_to(target) })
    }

    /// Lists the shapes whose schedules are the cost model's, with the command that tunes them.
    pub fn say_untuned(&self, ops: &[Ready]) {
        let mut untuned = BTreeMap::<_, BTreeSet<_>>::new();
        for ready in ops.iter().filter(|ready| ready.kernels().iter().all(|it| it.table.is_none())) {
            untuned.entry(ready.op().key()).or_default().insert(ready.op().tokens());
        }
        let list = |counts: &BTreeSet<u32>| counts.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        untuned.iter().for_each(|(key, counts)| say(format!("no tuned row: {key} tokens={}", list(counts))));
        if !untuned.is_empty() && !self.batch_invariant {
            let format = self
                .quantize
                .as_ref()
                .or(self.dtype.as_ref())
                .map(|format| format!(" --format {format}"))
                .unwrap_or_default();
            let tokens = list(&untuned.into_values().flatten().collect());
            say(format!(
                "to tune them: tilewright tune --model '{}'{format} --tokens {tokens}",
                self.model.replace('\'', r"'\''")
            ));
        }
    }
}

/// What decides which kernels an engine has.
#[derive(clap::Args)]
pub struct BatchFlags {
    /// The most sequences that run at once [default: 128 on a GPU, 16 on the CPU]
    #[arg(long, value_name = "N")]
    max_batch: Option<usize>,
    /// The most tokens in one step; longer prompts are read in chunks [default: 4096 on a GPU, 512 on the CPU]
    #[arg(long, value_name = "N")]
    chunk: Option<usize>,
}

impl BatchFlags {
    pub fn options(&self, target: &Target, model: &ModelFlags) -> Options {
        let usual = Options::for_target(target);
        Options {
            max_batch: self.max_batch.unwrap_or(usual.max_batch),
            chunk: self.chunk.unwrap_or(usual.chunk),
            batch_invariant: model.batch_invariant,
            ..usual
        }
    }
}

#[derive(clap::Args)]
pub struct BundleFlag {
    /// Take every kernel from this file, which `bundle` wrote, and compile none
    #[arg(long, value_name = "FILE")]
    pub bundle: Option<PathBuf>,
}

impl BundleFlag {
    pub fn apply(&self, jit: Jit) -> Result<Jit, Error> {
        Ok(if let Some(path) = &self.bundle { jit.with_bundle(Bundle::read(path)?)? } else { jit })
    }
}

/// Of an engine that serves.
#[derive(clap::Args)]
pub struct EngineFlags {
    #[command(flatten)]
    batch: BatchFlags,
    /// The most tokens of a prompt and its answer [default: the model's limit, or what the KV cache holds]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// The tokens that the KV cache holds [default: as many as fit and can be used]
    #[arg(long, value_name = "N")]
    kv_tokens: Option<usize>,
    /// How much of the device's memory to plan for
    #[arg(long, value_name = "SHARE", default_value_t = 0.9)]
    memory_share: f64,
    #[command(flatten)]
    bundle: BundleFlag,
}

impl EngineFlags {
    pub fn start(&self, jit: Jit, flags: &ModelFlags, files: &ModelFiles) -> Result<Engine, Error> {
        let jit = self.bundle.apply(jit)?;
        let (model, start) = (flags.open(files, &jit.hardware().target)?, Instant::now());
        let &EngineFlags { context, kv_tokens, memory_share, .. } = self;
        let options = Options { context, kv_tokens, memory_share, ..self.batch.options(&jit.hardware().target, flags) };
        say(format!("compiling kernels and loading weights for {}", jit.hardware().device));
        let engine = Engine::new(&jit, &model, &options)?;
        let (limits, loading) = (engine.limits(), engine.loading());
        say(format!("{}; {} compiled", origins(&jit, &engine), jit.counters().compiled));
        flags.say_untuned(&engine.ops());
        say(format!("memory: {}", engine.plan()));
        say(format!("the KV cache holds {} tokens, and a context {}", limits.slots(), limits.context));
        let rest = start.elapsed() - loading;
        say(format!(
            "the weights took {:.1} s, and the kernels and graphs {:.1} s",
            loading.as_secs_f64(),
            rest.as_secs_f64()
        ));
        Ok(engine)
    }
}

/// How many schedules came from each table, and from the cost model.
pub fn origins(jit: &Jit, engine: &Engine) -> String {
    say_notes(jit);
    let mut counts = BTreeMap::new();
    for kernel in engine.ops().iter().flat_map(|ready| ready.kernels()) {
        let origin = kernel.table.as_ref().map_or("the cost model".into(), |table| format!("the table {table}"));
        *counts.entry(origin).or_insert(0) += 1;
    }
    let parts: Vec<_> = counts.iter().map(|(origin, count)| format!("{count} from {origin}")).collect();
    format!("schedules: {}", parts.join(", "))
}
