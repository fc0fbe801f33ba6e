//! `tables merge`: joins tables, as those of the shards of one job.

use super::read_all;
use crate::flags::Global;
use crate::outcome::{Error, Outcome};
use serde_json::json;
use std::collections::BTreeSet;
use std::path::PathBuf;
use tilewright_jit::{Row, Setup, Table};

#[derive(clap::Args)]
pub struct Args {
    /// Tables' files, or folders of tables. Each row stays with its own device and toolchain
    #[arg(required = true, value_name = "FROM")]
    sources: Vec<PathBuf>,
}

pub fn run(args: &Args, global: &Global) -> Result<Outcome, Error> {
    // All are read before any is written.
    let sources = args.sources.iter().map(|path| read_all(path)).collect::<Result<Vec<_>, _>>()?;
    let folder = global.own_tables()?;
    let merged = sources.iter().flatten().map(|table| table.merge_where(&folder, is_better));
    let (mut tables, mut text) = (Vec::new(), String::new());
    for path in merged.collect::<Result<BTreeSet<_>, _>>()? {
        let (rows, path) = (Table::read(&path)?.rows.len(), path.display().to_string());
        text += &format!("{path} has {rows} rows\n");
        tables.push(json!({ "path": path, "rows": rows }));
    }
    Ok(Outcome::new(json!({ "tables": tables }), text))
}

/// Prefers a row that this compiler measured, and then the faster row. Times with different routings or inputs are not
/// comparable, so then the old row stays.
fn is_better(new: &Row, old: &Row) -> bool {
    let is_comparable = old.us.is_none() || Setup { file: old.setup.file.clone(), ..new.setup.clone() } == old.setup;
    let rank = |row: &Row| (!row.has_this_compiler(), row.us.filter(|_| is_comparable).unwrap_or(f64::INFINITY));
    rank(new) < rank(old)
}
