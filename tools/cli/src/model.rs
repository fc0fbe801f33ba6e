//! The flags of the commands that run a model, and what they say as it starts.

use crate::flags::say_notes;
use crate::outcome::{Error, Outcome, say};
use crate::replacements;
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Instant;
use tilewright_engine::{AllReduceMode, Drafting, Engine, Hub, Meeting, Model, ModelFiles, Options, Sampling};
use tilewright_jit::{Bundle, Jit};
use tilewright_ops::Ready;
use tilewright_passes::Target;

// clap leaves the group of a struct that flattens another empty, and `check` asks it whether there is a model.
#[derive(clap::Args)]
#[group(args = ["model", "dtype", "quantize", "dummy_weights", "batch_invariant", "tp", "collectives", "all_reduce", "kv_format", "kernels"])]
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
    /// Share the attention heads and the experts' width among this many GPUs, or CPU ranks
    #[arg(long, value_name = "N")]
    pub tp: Option<usize>,
    /// Go through the collectives (NCCL, RCCL) even with one rank, to check them
    #[arg(long)]
    collectives: bool,
    /// What sums over the ranks: auto, library (NCCL, RCCL), kernel, or the lossy int8 or int4 [default: auto]
    #[arg(long, value_name = "MODE")]
    pub all_reduce: Option<AllReduceMode>,
    #[command(flatten)]
    pub draft: DraftFlags,
    #[command(flatten)]
    ops: OpFlags,
}

/// What changes a model's ops, other than its weights and its draft.
#[derive(clap::Args)]
pub struct OpFlags {
    /// Keep the KV cache in fp8 or nvfp4 [default: auto, the type of the activations]
    #[arg(long, value_name = "FORMAT", requires = "model")]
    kv_format: Option<String>,
    /// Run your own kernel in the place of a library op, once its results have been checked against that op's
    #[arg(long = "kernel", value_name = "OP=FILE.tile", requires = "model")]
    kernels: Vec<String>,
}

impl OpFlags {
    pub fn is_set(&self) -> bool {
        self.kv_format.is_some() || !self.kernels.is_empty()
    }

    /// Call it last, because a kernel must fit the ops as all other flags leave them.
    pub fn apply(&self, model: Model) -> Result<Model, Error> {
        let model = self.kv_format.iter().try_fold(model, |model, name| model.with_kv_format(name.parse()?))?;
        self.kernels.iter().try_fold(model, |model, pair| match pair.split_once('=') {
            Some((op, path)) if !op.is_empty() && !path.is_empty() => Ok(model.with_kernel(op, Path::new(path))?),
            _ => Err(Error::Input(format!("--kernel takes OP=FILE.tile, not `{pair}`"))),
        })
    }

    fn shapes(&self) -> impl Iterator<Item = (&str, Option<String>)> {
        [("kv-format", self.kv_format.clone())]
            .into_iter()
            .chain(self.kernels.iter().map(|it| ("kernel", Some(it.clone()))))
    }
}

#[derive(clap::Args)]
pub struct DraftFlags {
    /// Decode speculatively: `ngram`, `bundled`, or the folder or Hugging Face id of a DSpark or DFlash draft
    #[arg(long, value_name = "ngram|DIR", requires = "model")]
    pub draft: Option<String>,
    /// The number of draft tokens to verify per sequence in each step [default: adaptive]
    #[arg(long, value_name = "N", requires = "draft")]
    draft_depth: Option<usize>,
    /// How sampled proposals are judged: block, token or match [default: block; match with --batch-invariant]
    #[arg(long, value_name = "RULE", requires = "draft")]
    draft_verify: Option<String>,
    /// The rows that a draft network is given: the last token, and masks [default: its block_size]
    #[arg(long, value_name = "N", requires = "draft")]
    draft_queries: Option<usize>,
    /// The row that proposes the first token [default: 0 as DeepSpec saves drafts, 1 for DFlashDraftModel]
    #[arg(long, value_name = "ROW", requires = "draft")]
    draft_offset: Option<usize>,
}

impl DraftFlags {
    pub fn drafting(&self) -> Result<Option<Drafting>, Error> {
        let verification = self.draft_verify.as_deref().map(str::parse).transpose()?;
        let (depth, queries, offset) = (self.draft_depth, self.draft_queries, self.draft_offset);
        Ok(self.draft.clone().map(|source| Drafting { source, depth, verification, queries, offset }))
    }

    /// The draft flags that decide which ops run.
    fn shapes(&self) -> impl Iterator<Item = (&str, Option<String>)> {
        let numbers = [("draft-queries", self.draft_queries), ("draft-offset", self.draft_offset)];
        let texts = [("draft", self.draft.clone()), ("draft-verify", self.draft_verify.clone())];
        texts.into_iter().chain(numbers.map(|(flag, number)| (flag, number.map(|it| it.to_string()))))
    }
}

/// For ranks on several machines, which all run the same command but for --node.
#[derive(clap::Args)]
pub struct NodeFlags {
    /// The machines that the ranks of --tp are shared among
    #[arg(long, value_name = "N", requires_all = ["tp", "node", "meet"])]
    nodes: Option<usize>,
    /// Which of them this is. Node 0 takes the requests
    #[arg(long, value_name = "I", requires = "nodes")]
    node: Option<usize>,
    /// Where node 0 listens for the others. Nothing is authenticated: keep it on a private network
    #[arg(long, value_name = "HOST:PORT", requires = "nodes")]
    meet: Option<String>,
}

impl NodeFlags {
    pub fn meeting(&self) -> Option<Meeting> {
        Some(Meeting { address: self.meet.as_ref()?.trim().into(), nodes: self.nodes?, node: self.node? })
    }

    pub fn follows(&self) -> bool {
        self.node.is_some_and(|node| node > 0)
    }

    /// Runs a node other than 0, which only follows node 0.
    pub fn follow(&self, jit: &Jit, model: &Model, options: Options, ready: impl FnOnce()) -> Result<Outcome, Error> {
        say(format!("meeting node 0 at {}", self.meet.as_deref().unwrap_or_default()));
        Engine::follow(jit, model, &Options { meeting: self.meeting(), ..options }, || {
            ready();
            say("ready, following node 0");
        })?;
        Ok(Outcome::new(json!({ "node": self.node }), String::new()))
    }
}

impl ModelFlags {
    pub fn files(&self) -> Result<ModelFiles, Error> {
        Ok(ModelFiles::locate(&self.model, Hub::from_env())?)
    }

    pub fn open(&self, files: &ModelFiles) -> Result<Model, Error> {
        if self.batch_invariant && !self.ops.kernels.is_empty() {
            let why = "the order in which a file adds its numbers may depend on the batch";
            return Err(Error::Input(format!("--batch-invariant cannot be used with --kernel: {why}")));
        }
        let format = self.quantize.as_deref().map(str::parse).transpose()?;
        let model = if self.dummy_weights { Model::dummy(files) } else { Model::open(files) }?;
        let model = self.draft.drafting()?.iter().try_fold(model, Model::with_draft)?;
        let model = format.into_iter().try_fold(model, Model::quantize)?;
        let model = self.dtype.as_deref().into_iter().try_fold(model, Model::with_dtype)?;
        let tp = Some(self.tp.unwrap_or(1)).filter(|&tp| tp != 1 || self.collectives);
        let model = self.ops.apply(tp.into_iter().try_fold(model, Model::split)?)?;
        model.notes().for_each(|note| say(format!("note: {note}")));
        Ok(model)
    }

    /// Checks the results of the files of `--kernel`, as an engine with these options will run them. It loads no weights.
    pub fn check_kernels(&self, jit: &Jit, model: &Model, options: &Options) -> Result<(), Error> {
        if self.ops.kernels.is_empty() {
            Ok(())
        } else {
            replacements::check(jit, &Engine::compile(jit, model, options)?)
        }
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
            let is_quantized = |ready: &Ready| ready.op().inputs().iter().any(|it| it.name.ends_with("_scale"));
            let dtype = self.dtype.clone().filter(|_| !ops.iter().any(is_quantized));
            let own = [("format", self.quantize.clone().or(dtype)), ("tp", self.tp.map(|tp| tp.to_string()))];
            let tokens = ("tokens", Some(list(&untuned.into_values().flatten().collect())));
            let word = |(flag, value): (&str, Option<String>)| Some(format!(" --{flag} {}", quoted(&value?)));
            let flags: String = own
                .into_iter()
                .chain(self.draft.shapes())
                .chain(self.ops.shapes())
                .chain([tokens])
                .filter_map(word)
                .collect();
            say(format!("to tune them: tilewright tune --model '{}'{flags}", self.model.replace('\'', r"'\''")));
        }
    }
}

/// The model's sampling defaults, with a note of any that are not applied.
pub fn load_sampling(files: &ModelFiles) -> Result<Sampling, Error> {
    let sampling = Sampling::load(files)?;
    if !sampling.unapplied.is_empty() {
        say(format!("note: these keys of generation_config.json are not applied: {}", sampling.unapplied.join(", ")));
    }
    Ok(sampling)
}

/// Quotes text as one shell word.
fn quoted(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "_,./".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

/// What decides which kernels an engine has.
#[derive(clap::Args)]
pub struct BatchFlags {
    /// The most sequences that run at once [default: 128 on a GPU, 16 on the CPU]
    #[arg(long, value_name = "N")]
    max_batch: Option<usize>,
    /// The most tokens in one step; longer prompts are read in chunks [default: 8192 on a GPU, 512 on the CPU]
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
            all_reduce: model.all_reduce.unwrap_or_default(),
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
    /// The most tokens in one sequence, prompt plus output [default: the model's limit, or what the KV cache holds]
    #[arg(long, value_name = "N")]
    context: Option<usize>,
    /// The tokens that the KV cache holds [default: as many as fit and can be used]
    #[arg(long, value_name = "N")]
    kv_tokens: Option<usize>,
    /// The fraction of the device's memory to use, above 0 and up to 1
    #[arg(long, value_name = "SHARE", default_value_t = 0.9)]
    memory_share: f64,
    #[command(flatten)]
    pub bundle: BundleFlag,
    #[command(flatten)]
    pub nodes: NodeFlags,
}

impl EngineFlags {
    fn open(&self, jit: Jit, flags: &ModelFlags, files: &ModelFiles) -> Result<(Jit, Model, Options), Error> {
        let (jit, &EngineFlags { context, kv_tokens, memory_share, .. }) = (self.bundle.apply(jit)?, self);
        let (target, meeting) = (&jit.hardware().target, self.nodes.meeting());
        let options = Options { context, kv_tokens, memory_share, meeting, ..self.batch.options(target, flags) };
        flags.open(files).map(|model| (jit, model, options))
    }

    /// Refuses bad flags and files, and loads nothing.
    pub fn inspect(&self, jit: Jit, flags: &ModelFlags, files: &ModelFiles) -> Result<(), Error> {
        let (_, model, options) = self.open(jit, flags, files)?;
        Ok(options.check(&model)?)
    }

    pub fn follow(
        &self,
        jit: Jit,
        flags: &ModelFlags,
        files: &ModelFiles,
        ready: impl FnOnce(),
    ) -> Result<Outcome, Error> {
        let (jit, model, options) = self.open(jit, flags, files)?;
        flags.check_kernels(&jit, &model, &options)?;
        self.nodes.follow(&jit, &model, options, ready)
    }

    pub fn start(&self, jit: Jit, flags: &ModelFlags, files: &ModelFiles) -> Result<Engine, Error> {
        let ((jit, model, options), start) = (self.open(jit, flags, files)?, Instant::now());
        flags.check_kernels(&jit, &model, &options)?;
        self.nodes.meeting().into_iter().for_each(|it| say(format!("meeting the other nodes at {}", it.address)));
        say(format!("compiling kernels and loading weights for {}", jit.hardware().device));
        let engine = Engine::new(&jit, &model, &options)?;
        let (limits, loading) = (engine.limits(), engine.loading());
        say(format!("{}; {} compiled", origins(&jit, &engine), jit.counters().compiled));
        flags.say_untuned(&engine.ops());
        say(format!("memory{}: {}", if flags.tp.is_some() { " of rank 0" } else { "" }, engine.plan()));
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
