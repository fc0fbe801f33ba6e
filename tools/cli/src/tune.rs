//! `tilewright tune`: measures schedules of an op, or of all a model's ops, and writes the best to a table.

use crate::flags::{Global, Set, pattern, say_notes};
use crate::outcome::{Error, Outcome, columns, say};
use crate::run::read_op;
use regex::Regex;
use serde_json::json;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use tilewright_jit::Tables;
use tilewright_ops::{HostTensors, Op};
use tilewright_tuner::{Job, Status, Trial, cases, tune};

/// The token counts of a model, unless others are given: a row serves up to twice its count, so these cover 8192.
const MODEL_TOKENS: [u32; 7] = [1, 4, 16, 64, 256, 1024, 4096];

#[derive(clap::Args)]
pub struct Args {
    /// A library op (gemm, moe, route, ...) or a .tile file
    #[arg(required_unless_present_any = ["model", "bench"], conflicts_with_all = ["model", "tp", "format"])]
    op: Option<String>,
    #[command(flatten)]
    set: Set,
    /// Tune on these tensors, and at their shapes. A file whose kernel takes indices needs them
    #[arg(long, value_name = "IN.safetensors", conflicts_with_all = ["model", "tokens"])]
    input: Option<PathBuf>,
    /// Tune every op of a model: a Hugging Face id, or a folder with its config.json
    #[arg(long, conflicts_with = "pairs")]
    model: Option<String>,
    /// Tune the cases of `bench`, or those whose name matches
    #[arg(long, value_name = "REGEX", value_parser = pattern, num_args = 0..=1, default_missing_value = "")]
    #[arg(conflicts_with_all = ["op", "pairs", "input", "model", "tp", "format", "tokens"])]
    bench: Option<Regex>,
    /// The ranks that the model is split over
    #[arg(long, default_value_t = 1, value_name = "N")]
    tp: u32,
    /// The format of the model's weights [default: as its config says]
    #[arg(long)]
    format: Option<String>,
    /// The token counts to make rows for [default: the op's own; for a model 1,4,16,...,4096]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = token_count)]
    tokens: Vec<u32>,
    /// The target, for a device that runs more than one
    #[arg(long)]
    target: Option<String>,
    /// Stop after this long in all
    #[arg(long, value_name = "SECONDS", value_parser = budget, allow_negative_numbers = true)]
    budget: Option<Duration>,
}

fn token_count(text: &str) -> Result<u32, &'static str> {
    text.trim().parse().ok().filter(|&count| count > 0).ok_or("expected a token count of 1 or more")
}

fn budget(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().filter(|&seconds| seconds > 0.0);
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or("expected a number of seconds above 0")
}

pub fn run(args: &Args, global: &Global) -> Result<Outcome, Error> {
    let start = Instant::now();
    let (ops, inputs) = ops(args)?;
    let (_, jit) = global.open_for_timing(args.target.as_deref())?;
    let tables = global.tables.clone().or_else(Tables::user_dir);
    let tables =
        tables.ok_or_else(|| Error::Input("there is no folder for the user's tables; give --tables DIR".into()))?;
    let job = Job { ops, inputs, deadline: args.budget.and_then(|budget| start.checked_add(budget)), tables };

    let mut lines =
        vec![["op", "tokens", "default, us", "tuned, us", "gain", "tried", "dropped"].map(String::from).to_vec()];
    let tuning = tune(&jit, &job, |row| {
        say_notes(&jit);
        let shape = row.shape.iter().map(|(key, value)| format!(" {key}={value}"));
        let (name, tokens) = (format!("{}{}", row.op, shape.collect::<String>()), row.tokens);
        let mut cells = vec![name.clone(), tokens.to_string()];
        match &row.status {
            Status::Tuned(found) => {
                say(format!("{name} at {tokens} tokens: {:.1} us", found.us));
                warn_of_wrong_results(&row.candidates);
                cells.extend([found.default_us, found.us].map(|us| format!("{us:.1}")));
                cells.push(format!("{:.2}x", found.default_us / found.us));
                let dropped = row.candidates.iter().filter(|trial| trial.failed.is_some()).count();
                cells.extend([row.candidates.len(), dropped].map(|count| count.to_string()));
            }
            Status::Skipped => {
                say(format!("{name} at {tokens} tokens: skipped, since the budget has run out"));
                cells.push("skipped".into());
            }
            Status::Failed { reason } => {
                say(format!("{name} at {tokens} tokens: FAILED: {reason}"));
                cells.push("FAILED".into());
            }
        }
        lines.push(cells);
    })?;
    let passed = tuning.table.is_some() && !tuning.rows.iter().any(|row| matches!(row.status, Status::Failed { .. }));
    let table = tuning.table.as_ref().map(|path| path.display().to_string());
    let written = table.as_ref().map_or("No row was written.".into(), |path| format!("The rows are in {path}"));
    let json = json!({ "table": table, "rows": tuning.rows, "seconds": start.elapsed().as_secs_f64() });
    Ok(Outcome { json, text: format!("{}{written}\n", columns(&lines)), passed })
}

fn warn_of_wrong_results(trials: &[Trial]) {
    let wrong: Vec<_> = trials.iter().filter(|trial| trial.is_wrong()).collect();
    let Some(Trial { schedules, failed: Some(why), .. }) = wrong.first() else { return };
    let schedules: Vec<_> = schedules.iter().map(|(kernel, schedule)| format!("{kernel}: {schedule}")).collect();
    say(format!(
        "warning: {} of the candidates were wrong and were dropped, such as {}: {why}",
        wrong.len(),
        schedules.join("; ")
    ));
    if trials[0].is_wrong() {
        say("warning: that is the cost model's own choice, so a run without this table gives that result");
    }
}

fn ops(args: &Args) -> Result<(Vec<Op>, Option<HostTensors>), Error> {
    let name = args.op.as_deref().unwrap_or_default();
    if let Some(model) = &args.model {
        let tokens = if args.tokens.is_empty() { &MODEL_TOKENS[..] } else { &args.tokens };
        Ok((tilewright_engine::model_ops(model, args.tp, args.format.as_deref(), tokens)?, None))
    } else if let Some(only) = &args.bench {
        let ops: Vec<_> =
            cases(|name| only.is_match(name), false)?.into_iter().filter_map(|case| case.tunable()).collect();
        if ops.is_empty() {
            return Err(Error::Input(format!("--bench `{only}` matches only cases that have nothing to tune")));
        }
        Ok((ops, None))
    } else if let Some(input) = &args.input {
        read_op(name, &args.set, input).map(|(op, inputs)| (vec![op], Some(inputs)))
    } else if let Some(first) = args.tokens.first() {
        let settings = args.set.settings()?;
        let op = Op::new(name, &settings).or_else(|_| Op::new(name, &settings.with("tokens", first)))?;
        Ok((args.tokens.iter().map(|&tokens| op.with_tokens(tokens)).collect::<Result<_, _>>()?, None))
    } else {
        Ok((vec![Op::new(name, &args.set.settings()?)?], None))
    }
}
