//! `tables audit`: checks and times rows again.

use super::of_device;
use crate::flags::Global;
use crate::measuring::Measuring;
use crate::outcome::{Error, Outcome, say};
use serde_json::json;
use std::time::Instant;
use tilewright_jit::OpKey;
use tilewright_tuner::{Audited, Verdict, audit};

#[derive(clap::Args)]
pub struct Args {
    /// The tables that are built in, and not those of --tables or the user's
    #[arg(long)]
    shipped: bool,
    #[command(flatten)]
    measuring: Measuring,
}

pub fn run(args: &Args, global: &Global) -> Result<Outcome, Error> {
    let (jit, workers) = args.measuring.open(global, Instant::now())?;
    let tables = of_device(&jit, global, args.shipped)?;
    let rows = audit(&jit, &tables, &workers, |row| say(format!("{}: {}", name(row), row.status)))?;

    let listed = rows.iter().filter(|row| row.status != Verdict::Ok);
    let mut text: String = listed
        .map(|row| format!("{}:{}: {}: {}: {}\n", row.table, row.line, row.status, name(row), row.reasons.join("; ")))
        .collect();
    let counts = Verdict::ALL.map(|verdict| (verdict, rows.iter().filter(|row| row.status == verdict).count()));
    text +=
        &format!("{} rows: {}\n", rows.len(), counts.map(|(verdict, count)| format!("{count} {verdict}")).join(", "));
    let upgrade = jit.tables().upgrade_command(tables[0].folder.as_deref());
    let has = |verdict| rows.iter().any(|row| row.status == verdict);
    if has(Verdict::Wrong) || has(Verdict::Slower) {
        text += &format!("Remove the bad rows, or tune all again: {upgrade} --force\n");
    } else if has(Verdict::Stale) {
        text += &format!("To tune the stale rows again: {upgrade}\n");
    }
    let worst_allowed = if global.strict_tables { Verdict::Ok } else { Verdict::Slower };
    let passed = rows.iter().all(|row| row.status <= worst_allowed);
    let counts: serde_json::Map<_, _> =
        counts.into_iter().map(|(verdict, count)| (verdict.to_string(), count.into())).collect();
    Ok(Outcome {
        json: json!({ "verdict": if passed { "PASS" } else { "FAIL" }, "counts": counts, "rows": rows }),
        text,
        passed,
    })
}

fn name(row: &Audited) -> String {
    format!("{} at {} tokens", OpKey { op: row.op.clone(), shape: row.shape.clone() }, row.tokens)
}
