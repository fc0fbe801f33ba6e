//! Times Triton and AITER on the same cases, in the user's Python.

use crate::outcome::{Error, say};
use serde_json::{Map, Value, json};
use std::fs;
use std::path::Path;
use std::process::{Command, Output};
use tilewright_device::Kind;
use tilewright_tuner::Case;

/// Each peer's module, and its name.
pub const PEERS: [(&str, &str); 2] = [("triton", "Triton"), ("aiter", "AITER")];

/// Triton reads a kernel's source from its file, so these are written out.
const SCRIPTS: [(&str, &str); 2] =
    [("peers.py", include_str!("peers.py")), ("triton_gemm.py", include_str!("triton_gemm.py"))];

/// Each peer's `version` and `cases`, or why it was `skipped`.
pub fn time(python: &Path, kind: Kind, cases: &[Case]) -> Result<Value, Error> {
    let unwritten = |error| Error::Failed(format!("cannot write the peers' scripts: {error}"));
    let folder = tempfile::tempdir().map_err(unwritten)?;
    SCRIPTS.iter().try_for_each(|(name, text)| fs::write(folder.path().join(name), text)).map_err(unwritten)?;
    let settings = |case: &Case| {
        let typed = |(name, text): (String, String)| (name, serde_json::from_str(&text).unwrap_or(Value::String(text)));
        let mut settings = Value::Object(case.op.key().shape.into_iter().map(typed).collect());
        (settings["op"], settings["tokens"]) = (case.op.name().into(), case.op.tokens().into());
        (case.name.clone(), settings)
    };
    let cases = Value::Object(cases.iter().map(settings).collect()).to_string();
    let device = if kind == Kind::Cpu { "cpu" } else { "cuda" };
    let run = |(module, name): (&str, &str)| {
        say(format!("== {name}"));
        let output = Command::new(python).arg(folder.path().join(SCRIPTS[0].0)).args([module, device, &cases]).output();
        let unstarted = |error| json!({ "skipped": format!("cannot start {}: {error}", python.display()) });
        (module.to_owned(), output.as_ref().map_or_else(unstarted, results))
    };
    Ok(Value::Object(PEERS.into_iter().map(run).collect()))
}

/// A peer may print lines of its own, and may crash after some cases.
fn results(output: &Output) -> Value {
    let (printed, errors) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    let lines: Vec<Value> = printed.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    let why = errors.lines().last().map_or_else(|| output.status.to_string(), str::to_owned);
    let Some(version) = lines.iter().find_map(|line| line.get("version")) else { return json!({ "skipped": why }) };
    let cases: Map<_, _> = lines.iter().filter_map(|line| line["cases"].as_object().cloned()).flatten().collect();
    json!({ "version": version, "cases": cases, "stopped": (!output.status.success()).then_some(why) })
}
