//! `tilewright bench`: checks and times an op, or the benchmark's cases.

use crate::flags::{Global, Scheduling, Set, pattern, say_notes};
use crate::outcome::{Error, Outcome, columns, say};
use crate::run::read_op;
use regex::Regex;
use serde_json::{Map, json};
use std::path::PathBuf;
use tilewright_ops::{Op, Settings};
use tilewright_tuner::{Case, Measured, bench, cases};

#[derive(clap::Args)]
pub struct Args {
    /// A .tile file or a library op [default: the benchmark's cases]
    op: Option<String>,
    #[command(flatten)]
    set: Set,
    /// The op's tensors, in the place of random ones. A file that takes indices needs them
    #[arg(long, value_name = "IN.safetensors", requires = "op")]
    input: Option<PathBuf>,
    /// Run the cases whose name matches
    #[arg(long, value_name = "REGEX", value_parser = pattern, conflicts_with = "op")]
    only: Option<Regex>,
    /// The target, for a device that runs more than one
    #[arg(long)]
    target: Option<String>,
    /// Run the library's ops in the batch-invariant mode
    #[arg(long, conflicts_with = "op")]
    batch_invariant: bool,
    #[command(flatten)]
    scheduling: Scheduling,
}

pub fn run(args: &Args, global: &Global) -> Result<Outcome, Error> {
    let wanted = match (&args.op, &args.input) {
        (Some(name), Some(input)) => {
            read_op(name, &args.set, input).map(|(op, given)| vec![Case::of(op, Some(given))])?
        }
        (Some(name), None) => vec![Case::of(Op::new(name, &args.set.settings()?)?, None)],
        (None, _) if args.set.settings()? != Settings::default() => {
            return Err(Error::Input("--set needs an op".into()));
        }
        (None, _) => cases(|name| args.only.as_ref().is_none_or(|only| only.is_match(name)), args.batch_invariant)?,
    };
    let (device, jit) = args.scheduling.quirks.open(global, global.device_for_timing(args.target.as_deref())?)?;
    let choice = args.scheduling.choice()?;

    let (mut results, mut errors) = (Map::new(), Vec::new());
    let mut lines = vec![["case", "us", "TFLOP/s", "GB/s", "schedules"].map(String::from).to_vec()];
    bench(&jit, &wanted, &choice, |case, measured| {
        say_notes(&jit);
        let name = case.name.clone();
        match measured {
            Ok(measured) => {
                say(format!("{name}: {:.1} us", measured.us));
                lines.push([vec![name.clone()], cells(&measured)].concat());
                results.insert(name, json!(measured));
            }
            Err(error) => {
                say(format!("{name}: FAILED: {error}"));
                lines.push(vec![name.clone(), "FAILED".into()]);
                results.insert(name, json!({ "failed": error.to_string() }));
                errors.push(error);
            }
        }
    });
    if errors.len() == wanted.len() && errors.iter().all(|error| error.is_bad_input()) {
        return Err(errors.swap_remove(0).into());
    }
    let json = json!({ "device": device.info(), "cases": results });
    Ok(Outcome { json, text: columns(&lines), passed: errors.is_empty() })
}

fn cells(Measured { us, flops, bytes, kernels, .. }: &Measured) -> Vec<String> {
    let matrix = kernels.iter().filter(|kernel| kernels.len() == 1 || kernel.schedule.params.contains_key("BK"));
    let schedules: Vec<_> = matrix.map(|kernel| format!("{} ({})", kernel.schedule, kernel.schedule_from)).collect();
    let (rate, bandwidth) = (flops / us / 1e6, bytes / us / 1e3);
    vec![format!("{us:.1}"), format!("{rate:.2}"), format!("{bandwidth:.1}"), schedules.join("; ")]
}
