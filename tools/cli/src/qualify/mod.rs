//! `tilewright qualify`: checks, tunes and times a device, and leaves a folder that its owner can send.
//!
//! Each step is a command in a process of its own, so one that faults the GPU does not cost the others their results.

mod peers;

use crate::flags::{Global, Quirks, pattern, quirks_off};
use crate::measuring::seconds;
use crate::outcome::{Error, Outcome, columns, say};
use peers::PEERS;
use regex::Regex;
use serde_json::{Value, json};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use tilewright_jit::write_atomically;
use tilewright_tuner::cases;

#[derive(clap::Args)]
pub struct Args {
    /// The folder for the record, the table and the times
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Run the checks whose name matches [default: all]
    #[arg(long, value_name = "REGEX", value_parser = pattern)]
    only: Option<Regex>,
    /// Tune and time the cases of `bench` whose name matches
    #[arg(long, value_name = "REGEX", value_parser = pattern, default_value = "^(gemm|moe|attention)")]
    cases: Regex,
    /// Stop tuning after this long
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "1800", allow_negative_numbers = true)]
    budget: Duration,
    /// The Python in which to time Triton and AITER, if it has them
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    python: PathBuf,
    /// The target, for a device that runs more than one
    #[arg(long)]
    target: Option<String>,
    #[command(flatten)]
    quirks: Quirks,
}

/// How one command ended, and the JSON that it printed, which is null if it crashed.
struct Step {
    name: &'static str,
    passed: bool,
    json: Value,
}

pub fn run(args: &Args, global: &Global) -> Result<Outcome, Error> {
    if global.tables.is_some() {
        return Err(Error::Input("`qualify` writes its table under --output, and takes no --tables".into()));
    }
    if cases(|name| args.cases.is_match(name), false)?.into_iter().all(|case| case.tunable().is_none()) {
        return Err(Error::Input(format!("--cases `{}` matches only cases that have nothing to tune", args.cases)));
    }
    let device = args.quirks.device(global.device_for_timing(args.target.as_deref())?)?;
    let (folder, tables) = (&args.output, args.output.join("tables"));
    fs::create_dir_all(&tables)
        .map_err(|error| Error::Input(format!("cannot write in {}: {error}", folder.display())))?;

    let (info, target, no_quirk) = (device.info().clone(), device.target().name, quirks_off(&device));
    drop(device);
    let mut common = vec!["--json".into(), flag("device", info.kind.to_string()), flag("target", target)];
    common.extend(no_quirk.iter().map(|name| flag("no-quirk", name)));
    common.extend(global.cache.iter().map(|cache| flag("cache", cache)));
    common.extend(global.strict_tables.then(|| "--strict-tables".into()));
    let step =
        |name, command, flags: &[OsString]| Step::run(name, &global.program, command, &[flags, &common].concat());

    let only = args.only.iter().map(|only| flag("only", only.as_str()));
    let (cases, tables) = (args.cases.as_str(), flag("tables", &tables));
    let budget = flag("budget", args.budget.as_secs_f64().to_string());
    let steps = [
        step("check", "check", &Vec::from_iter(only.chain([flag("output", folder)])))?,
        step("bench before tuning", "bench", &[flag("only", cases)])?,
        step("tune", "tune", &[flag("bench", cases), budget, tables.clone()])?,
        step("bench after tuning", "bench", &[flag("only", cases), tables])?,
    ];

    let timed = tilewright_tuner::cases(|name| args.cases.is_match(name), false)?;
    let peers = peers::time(&args.python, info.kind, &timed)?;

    let rows = steps[2].json["rows"].as_array().map_or(&[][..], Vec::as_slice);
    let left = rows.iter().filter(|row| row["status"] == "skipped").count();
    if left > 0 {
        say(format!(
            "note: --budget ran out before {left} of the {} rows; the same command goes on with them",
            rows.len()
        ));
    }
    let [_, before, _, after] = steps.each_ref().map(|step| &step.json["cases"]);
    let verdicts: Vec<_> = steps.iter().map(|step| json!({ "name": step.name, "passed": step.passed })).collect();
    let json = json!({
        "device": info, "target": target, "no_quirk": no_quirk, "steps": verdicts, "before": before, "after": after,
        "peers": peers,
    });
    write(&folder.join("summary.json"), &json)?;
    let verdict = |step: &Step| vec![step.name.to_owned(), if step.passed { "passed" } else { "FAILED" }.into()];
    let absent = |&(module, name): &(&str, &str)| {
        let (how, why) = ["skipped", "stopped"].iter().find_map(|how| Some((how, peers[module][how].as_str()?)))?;
        Some(vec![name.to_owned(), format!("{how}: {why}")])
    };
    let verdicts = columns(&Vec::from_iter(steps.iter().map(verdict).chain(PEERS.iter().filter_map(absent))));
    let text = format!("{}\n{verdicts}\nThe results are in {}\n", times(before, after, &peers), folder.display());
    Ok(Outcome { json, text, passed: steps.iter().all(|step| step.passed) })
}

/// As one word, so that a value may start with a hyphen.
fn flag(name: &str, value: impl Into<OsString>) -> OsString {
    let mut word = OsString::from(format!("--{name}="));
    word.push(value.into());
    word
}

impl Step {
    /// Bad input ends the whole run. A failure does not, because a failed run is the one most worth sending.
    fn run(name: &'static str, program: &[OsString], command: &str, flags: &[OsString]) -> Result<Step, Error> {
        say(format!("== {name}"));
        let mut process = Command::new(&program[0]);
        // The checks of the all-reduce need a hardware queue for each of their ranks.
        process.envs((command == "check").then_some(("GPU_MAX_HW_QUEUES", "8")));
        let output = process.args(&program[1..]).arg(command).args(flags).stderr(Stdio::inherit()).output();
        let output = output.map_err(|error| Error::Failed(format!("cannot start `{command}`: {error}")))?;
        let json: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        match output.status.code() {
            Some(2) => return Err(Error::Input(format!("{name}: {}", json["error"].as_str().unwrap_or("bad input")))),
            Some(_) => {}
            None => say(format!("error: `{command}` ended with {}", output.status)),
        }
        Ok(Step { name, passed: output.status.success(), json })
    }
}

fn write(path: &Path, json: &Value) -> Result<(), Error> {
    let written = write_atomically(path, format!("{json:#}\n").as_bytes());
    written.map_err(|error| Error::Failed(format!("cannot write {}: {error}", path.display())))
}

fn times(before: &Value, after: &Value, peers: &Value) -> String {
    let names = before.as_object().or(after.as_object()).into_iter().flat_map(|cases| cases.keys());
    let time = |case: &Value| case["us"].as_f64().map_or("FAILED".into(), |us| format!("{us:.1}"));
    let theirs = |name: &str| PEERS.map(|(module, _)| peers[module]["cases"].get(name).map_or("-".into(), time));
    let lines =
        names.map(|name| [&[name.clone(), time(&before[name]), time(&after[name])], &theirs(name)[..]].concat());
    let head = ["case", "before, us", "after, us", PEERS[0].1, PEERS[1].1].map(String::from).to_vec();
    columns(&Vec::from_iter([head].into_iter().chain(lines)))
}
