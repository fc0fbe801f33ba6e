//! `tilewright check`: the regression gate.

mod command;
mod keeping;
mod matrix;

use crate::flags::{Global, Quirks, pattern, quirks_off, say_notes};
use crate::measuring::workers;
use crate::model::{EngineFlags, ModelFlags};
use crate::outcome::{Error, Outcome, finish, say};
use keeping::Keeper;
use regex::Regex;
use serde_json::json;
use std::path::PathBuf;
use tilewright_device::Device;
use tilewright_gate::{Baseline, Plan, Profile, Record, Remote, Report, Secrets, Subject};
use tilewright_jit::Jit;

#[derive(clap::Args)]
#[command(mut_arg("model", |model| model.required(false)))]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// Run the checks whose name matches, and waive the others
    #[arg(long, value_name = "REGEX", value_parser = pattern)]
    only: Option<Regex>,
    /// The checks and their limits, for each arch and toolchain
    #[arg(long, value_name = "FILE.toml")]
    profile: Option<PathBuf>,
    /// Override the profile, as in seed=7 or accuracy.samples=100
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// The target, for a device that runs more than one
    #[arg(long)]
    target: Option<String>,
    #[command(flatten)]
    quirks: Quirks,
    /// What to compare with [default: this device's, in the user's data folder]
    #[arg(long, value_name = "FILE.json")]
    baseline: Option<PathBuf>,
    /// Measure the baseline, and write it unless a check fails
    #[arg(long)]
    record: bool,
    /// Where the run's record and JUnit XML go [default: the user's state folder]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// GSM8K's questions, as JSON lines or Parquet [default: from the hub]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// Put the questions to this server, with the key in TILEWRIGHT_API_KEY [default: one is started for --model]
    #[arg(long, value_name = "URL", value_parser = url)]
    server: Option<String>,
    #[command(flatten, next_help_heading = "Options of the model")]
    model: Option<ModelFlags>,
    #[command(flatten)]
    engine: EngineFlags,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Turn the records of runs into a support matrix
    Matrix(matrix::Args),
}

fn url(text: &str) -> Result<String, &'static str> {
    let is_http = ["http://", "https://"].iter().any(|scheme| text.trim().starts_with(scheme));
    is_http.then(|| text.trim().to_owned()).ok_or("expected a URL such as http://127.0.0.1:8000")
}

pub fn run(args: &Args, global: &Global) -> Result<Outcome, Error> {
    if let Some(Command::Matrix(args)) = &args.command {
        return matrix::run(args);
    }
    // A target that is named is checked with all its native paths, so that a failing one can be looked into.
    let device =
        if args.target.is_some() { global.untested_device(args.target.as_deref()) } else { global.device(None) };
    let (device, jit) = args.quirks.open(global, device?)?;
    let no_quirk: Vec<_> = quirks_off(&device).into_iter().map(String::from).collect();
    if args.record && args.baseline.is_none() && !no_quirk.is_empty() {
        return Err(Error::Input(
            "the device's own baseline is measured with its quirks; give --baseline FILE with --no-quirk".into(),
        ));
    }
    let profile = Profile::load(args.profile.as_deref(), &jit.hardware().table_id(), &args.set)?;
    let baseline_path = keeping::baseline_path(args, &jit)?;
    let baseline = baseline_path.as_deref().map(Baseline::read).transpose()?.unwrap_or_default();
    let files = args.model.as_ref().map(ModelFlags::files).transpose()?;
    let description = args.model.as_ref().map(|model| command::describe(&model.model, &global.words));

    let mut record = Record::begin(&device, &jit, &profile);
    (record.model, record.only, record.set) =
        (description.clone(), args.only.as_ref().map(Regex::to_string), args.set.clone());
    (record.is_recording, record.no_quirk) = (args.record, no_quirk);
    let keeper = Keeper::open(args.output.as_deref(), record, secrets(args, global, &profile))?;
    let conclude = |report: Report| conclude(&keeper, report, global);

    let model = args.model.as_ref().zip(files.as_ref());
    let inspect = || {
        model.map_or(Ok(()), |(flags, files)| {
            Ok(args.engine.inspect(Jit::new(&device, global.options()?), flags, files)?)
        })
    };
    let start = || {
        let (flags, files) = model.ok_or_else(|| Error::Input("there is no --model".into()))?;
        Ok(args.engine.start(Jit::new(&device, global.options()?), flags, files)?)
    };
    let subject = model.zip(description).map(|((flags, files), description)| Subject {
        name: command::name(&flags.model),
        description: format!("{description} on {}", device.target().name),
        files,
        has_draft: flags.draft.draft.is_some(),
        inspect: &inspect,
        start: &start,
    });
    let api_key = std::env::var("TILEWRIGHT_API_KEY").ok();
    let workers = first_worker(global, &device);
    let ran = tilewright_gate::run(&Plan {
        jit: &jit,
        profile: &profile,
        only: args.only.as_ref(),
        baseline: &baseline,
        baseline_file: args.baseline.as_deref(),
        is_recording: args.record,
        workers: workers.as_ref(),
        tables: global.tables.as_deref(),
        strict_tables: global.strict_tables,
        lost_gpu: (global.device.is_none() && args.target.is_none() && device.target().gpu().is_none())
            .then(Device::lost_gpu)
            .flatten(),
        model: subject,
        server: args.server.as_deref().map(|url| Remote { url, api_key: api_key.as_deref().map(str::trim) }),
        data: args.data.as_deref(),
        progress: &|progress| say(progress),
        on_stall: &|report| tilewright_device::exit_at_once(finish(conclude(report), global.json)),
    });
    say_notes(&jit);
    let ran = ran.map_err(Error::from).and_then(|(report, measured)| match &args.only {
        Some(only) if report.checks.is_empty() => Err(Error::Input(format!("--only `{only}` matches no check"))),
        _ => Ok((report, measured)),
    });
    let (report, measured) = ran.inspect_err(|_| keeper.discard())?;
    let has_failure = report.counts.fail > 0;
    let outcome = conclude(report);
    match baseline_path.filter(|_| args.record) {
        None => {}
        Some(_) if has_failure => say("note: a check failed, so the baseline is left as it was"),
        Some(_) if measured.is_empty() => say("note: no check that ran has a baseline, so there is none to record"),
        Some(path) => {
            measured.merge_into(&path)?;
            say(format!("the baseline is in {}", path.display()));
        }
    }
    outcome
}

/// Uses only the first GPU, because two GPUs of one model differ in speed.
fn first_worker(global: &Global, device: &Device) -> Option<tilewright_tuner::Workers> {
    let mut workers = (!device.interprets()).then(|| workers(global, device))?;
    workers.commands.truncate(1);
    Some(workers)
}

fn secrets(args: &Args, global: &Global, profile: &Profile) -> Secrets {
    let mut secrets = Secrets::default();
    let models = args.model.iter().flat_map(|flags| [&flags.model].into_iter().chain(&flags.draft.draft));
    let folders = models.map(PathBuf::from).filter(|path| path.exists());
    let paths = [&args.profile, &args.baseline, &args.data, &global.tables, &global.cache, &args.engine.bundle.bundle];
    paths.into_iter().flatten().cloned().chain(folders).chain(profile.paths()).for_each(|path| secrets.path(&path));
    let meeting = args.engine.nodes.meeting().map(|meeting| meeting.address);
    args.server.iter().chain(&meeting).chain(&std::env::var("HF_ENDPOINT")).for_each(|url| secrets.url(url));
    secrets
}

/// Writes the record, and lists the checks that did not pass, with the commands that repeat them.
fn conclude(keeper: &Keeper, report: Report, global: &Global) -> Result<Outcome, Error> {
    let (mut json, mut text) = (json!(keeper.keep(&report)?), String::new());
    for (index, check) in report.checks.iter().enumerate() {
        if check.status != tilewright_gate::Status::Pass {
            text += &format!("{check}\n");
        }
        if let Some(command) = command::repeating(check, &global.words) {
            text += &format!("    {command}\n");
            json["checks"][index]["command"] = command.into();
        }
    }
    Ok(Outcome { json, text: text + &report.summary() + "\n", passed: report.passed() })
}
