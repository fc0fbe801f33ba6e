//! `tilewright check`: the conformance suite, on one device.

use crate::flags::{Global, pattern, say_notes};
use crate::outcome::{Error, Outcome, say};
use regex::Regex;
use serde_json::json;
use tilewright_conformance::Options;

#[derive(clap::Args)]
pub struct Args {
    /// Run the checks whose name matches, and waive the others
    #[arg(long, value_name = "REGEX", value_parser = pattern)]
    only: Option<Regex>,
    /// Options of the suite, such as seed=7
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// The target, for a device that runs more than one
    #[arg(long)]
    target: Option<String>,
}

pub fn run(args: &Args, global: &Global) -> Result<Outcome, Error> {
    let mut options = Options { only: args.only.clone(), ..Options::default() };
    for pair in &args.set {
        let malformed = || Error::Input(format!("--set takes KEY=VALUE, but got `{pair}`"));
        let (key, value) = pair.split_once('=').ok_or_else(malformed)?;
        options.set(key.trim(), value.trim()).map_err(Error::Input)?;
    }
    let (_, jit) = global.open(args.target.as_deref())?;
    let report = tilewright_conformance::run(&jit, &options, &|progress| say(progress));
    say_notes(&jit);
    if let Some(only) = args.only.as_ref().filter(|_| report.checks.is_empty()) {
        return Err(Error::Input(format!("--only `{only}` matches no check")));
    }
    Ok(Outcome { json: json!(report), text: format!("{report}\n"), passed: report.passed() })
}
