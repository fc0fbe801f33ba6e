//! `tilewright tune`: measures schedules of an op, or of all a model's ops, and writes the best to a table.

use crate::flags::{Global, Set, pattern};
use crate::measuring::Measuring;
use crate::model::{DraftFlags, OpFlags};
use crate::outcome::{Error, Outcome, say};
use crate::replacements;
use crate::tuning::Tuning;
use regex::Regex;
use std::path::{Path, PathBuf};
use std::time::Instant;
use tilewright_engine::{Hub, Model, ModelFiles};
use tilewright_ops::{Op, read_safetensors};
use tilewright_passes::Target;
use tilewright_tuner::{Import, Task, cases};

/// The token counts that SGLang and vLLM tune.
const USUAL_TOKENS: [u32; 18] = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096];

#[derive(clap::Args)]
pub struct Args {
    /// A library op (gemm, moe, route, ...) or a .tile file
    #[arg(required_unless_present_any = ["model", "bench", "imported"], conflicts_with_all = ["model", "tp", "format"])]
    op: Option<String>,
    #[command(flatten)]
    set: Set,
    /// Tune on these tensors, at their shapes or at --tokens. A file whose kernel takes indices needs them
    #[arg(long, value_name = "IN.safetensors", conflicts_with_all = ["model", "routing"])]
    input: Option<PathBuf>,
    /// For a kernel with many right results: a file that reads its tensors, and writes what is to be compared
    #[arg(long, value_name = "CHECK.tile", conflicts_with_all = ["model", "bench", "imported"])]
    check: Option<PathBuf>,
    /// Tune every op of a model: a Hugging Face id, or a folder with its config.json
    #[arg(long, conflicts_with = "pairs")]
    model: Option<String>,
    /// Tune the cases of `bench`, or those whose name matches
    #[arg(long, value_name = "REGEX", value_parser = pattern, num_args = 0..=1, default_missing_value = "")]
    #[arg(conflicts_with_all = ["op", "pairs", "input", "model", "tp", "format", "tokens"])]
    bench: Option<Regex>,
    /// Tune the shapes that `tables import` has read, at their token counts
    #[arg(long, conflicts_with_all = ["op", "pairs", "input", "model", "tp", "format", "bench"])]
    imported: bool,
    /// The ranks that the model is split over
    #[arg(long, default_value_t = 1, value_name = "N")]
    tp: u32,
    #[command(flatten)]
    draft: DraftFlags,
    #[command(flatten)]
    ops: OpFlags,
    /// The format of the model's weights [default: as its config says]
    #[arg(long)]
    format: Option<String>,
    /// The token counts to make rows for [default: the one that is set, or else the usual 18 from 1 to 4096]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = token_count)]
    tokens: Vec<u32>,
    /// How tokens choose their experts: uniform, skewed, or as the `topk_ids` of a safetensors file [default: uniform]
    #[arg(long, value_name = "KIND|FILE")]
    routing: Option<String>,
    #[command(flatten)]
    tuning: Tuning,
    #[command(flatten)]
    measuring: Measuring,
}

fn token_count(text: &str) -> Result<u32, &'static str> {
    text.trim().parse().ok().filter(|&count| count > 0).ok_or("expected a token count of 1 or more")
}

pub fn run(args: &Args, global: &Global) -> Result<Outcome, Error> {
    let (start, folder) = (Instant::now(), global.own_tables()?);
    let (jit, workers) = args.measuring.open(global, start)?;
    let ops = ops(args, &jit.hardware().target, &folder)?;
    if args.routing.is_some() && ops.iter().all(|op| op.definition().name() != "moe") {
        return Err(Error::Input("--routing is for `moe`, and none of the ops is one".into()));
    }
    let tasks = ops
        .into_iter()
        .map(|op| Task::new(op, args.input.as_deref(), args.routing.as_deref())?.with_check(args.check.as_deref()));
    let tasks = tasks.collect::<Result<_, _>>()?;
    args.tuning.run(&jit, &workers, tasks, folder, start)
}

fn ops(args: &Args, target: &Target, tables: &Path) -> Result<Vec<Op>, Error> {
    let name = args.op.as_deref().unwrap_or_default();
    let tokens = if args.tokens.is_empty() { &USUAL_TOKENS[..] } else { &args.tokens };
    if let Some(model) = &args.model {
        let model = Model::outline(&ModelFiles::locate(model, Hub::from_env())?)?;
        let model = args.draft.drafting()?.iter().try_fold(model, Model::with_draft)?;
        let model = args.format.as_deref().into_iter().try_fold(model, Model::with_format)?;
        let model = if args.tp == 1 { model } else { model.split(args.tp as usize)? };
        let ops = args.ops.apply(model)?.ops(target, tokens)?;
        replacements::say_uses(&Vec::from_iter(&ops));
        Ok(ops)
    } else if args.draft.draft.is_some() {
        Err(Error::Input("--draft needs --model".into()))
    } else if args.ops.is_set() {
        Err(Error::Input("--kv-format and --kernel need --model".into()))
    } else if let Some(only) = &args.bench {
        let ops: Vec<_> =
            cases(|name| only.is_match(name), false)?.into_iter().filter_map(|case| case.tunable()).collect();
        if ops.is_empty() {
            return Err(Error::Input(format!("--bench `{only}` matches only cases that have nothing to tune")));
        }
        Ok(ops)
    } else if args.imported {
        imported(tables, &args.tokens)
    } else if let Some(input) = &args.input {
        let given: Vec<_> = read_safetensors(input)?.iter().map(|(name, tensor)| tensor.spec(name)).collect();
        let op = Op::infer_some(name, &args.set.settings()?, &given)?;
        let tokens = if args.tokens.is_empty() { &[op.tokens()][..] } else { tokens };
        Ok(tokens.iter().map(|&tokens| op.with_tokens(tokens)).collect::<Result<_, _>>()?)
    } else {
        let settings = args.set.settings()?;
        let op = match Op::new(name, &settings) {
            Ok(op) if args.tokens.is_empty() => return Ok(vec![op]),
            Ok(op) => op,
            Err(error) if settings.get("tokens").is_some() => return Err(error.into()),
            Err(_) => Op::new(name, &settings.with("tokens", tokens[0]))?,
        };
        Ok(tokens.iter().map(|&tokens| op.with_tokens(tokens)).collect::<Result<_, _>>()?)
    }
}

fn imported(tables: &Path, tokens: &[u32]) -> Result<Vec<Op>, Error> {
    let (whole, partial): (Vec<_>, Vec<_>) =
        Import::all_in(tables)?.into_iter().partition(|it| it.missing().is_empty());
    let lack = partial.first().map(|import| {
        let missing: String = import.missing().iter().map(|key| format!(" {key}=...")).collect();
        format!(
            "{} of the imported files lack part of their shape: import {} again with --set{missing}",
            partial.len(),
            import.from
        )
    });
    if whole.is_empty() {
        return Err(Error::Input(
            lack.unwrap_or_else(|| format!("nothing has been imported into {}", tables.display())),
        ));
    }
    lack.into_iter().for_each(|lack| say(format!("warning: {lack}")));
    let ops = whole.iter().flat_map(|import| {
        let tokens = if tokens.is_empty() { import.tokens() } else { tokens.to_vec() };
        tokens.into_iter().map(|count| import.op_at(count).map_err(|error| error.within(&import.from)))
    });
    Ok(ops.collect::<Result<_, _>>()?)
}
