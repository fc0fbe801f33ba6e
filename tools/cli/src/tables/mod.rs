//! `tilewright tables`: a module for each thing that can be done with tuning tables.

mod audit;
mod diff;
mod import;
mod merge;
mod show;
mod upgrade;

pub use show::{describe, summary};

use crate::flags::Global;
use crate::outcome::{Error, Outcome};
use std::path::Path;
use tilewright_jit::{Found, Jit, Row, Table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the rows of every table: those under --tables, the user's, and the shipped ones
    Show,
    /// Check and time the rows again, and list the wrong, the slower and the stale
    Audit(audit::Args),
    /// Tune again every row from another toolchain, compiler or kernel, with the old rows as first candidates
    Upgrade(upgrade::Args),
    /// List the rows in which two tables, or two folders of tables, differ
    Diff(diff::Args),
    /// Add the rows of other tables to those under --tables
    Merge(merge::Args),
    /// Read SGLang's or vLLM's tuning files, for their shapes and token counts and as first candidates
    Import(import::Args),
}

pub fn run(command: &Command, global: &Global) -> Result<Outcome, Error> {
    match command {
        Command::Show => show::run(global),
        Command::Audit(args) => audit::run(args, global),
        Command::Upgrade(args) => upgrade::run(args, global),
        Command::Diff(args) => diff::run(args),
        Command::Merge(args) => merge::run(args, global),
        Command::Import(args) => import::run(args, global),
    }
}

/// The tables for this device with any toolchain: the shipped ones, or those of `--tables`, or else the user's.
fn of_device(jit: &Jit, global: &Global, shipped: bool) -> Result<Vec<Found>, Error> {
    let (folder, id) = (if shipped { None } else { Some(global.own_tables()?) }, jit.hardware().table_id());
    let mut tables = jit.tables().survey();
    tables.retain(|found| found.folder == folder && found.concerns(&id));
    if tables.is_empty() {
        let place = folder.map_or("among the shipped ones".into(), |it| format!("in {}", it.display()));
        return Err(Error::Input(format!("there is no table for {} with {} {place}", id.device, id.arch)));
    }
    Ok(tables)
}

/// One table's file, or all under a folder. It is an error if there are none, or if one is unreadable or misplaced.
fn read_all(path: &Path) -> Result<Vec<Table>, Error> {
    let folder = if path.is_dir() { Some(path) } else { path.ancestors().nth(3) };
    let found = folder.map(Found::all_in).unwrap_or_default();
    let found: Vec<_> = found.into_iter().filter(|found| path.is_dir() || Path::new(&found.path) == path).collect();
    if !path.is_dir() && found.iter().all(|found| found.table.as_ref().is_ok_and(|it| it.id.arch != found.place.arch)) {
        // A file outside the usual folder layout is identified by its contents alone.
        return Ok(vec![Table::read(path)?]);
    } else if found.is_empty() {
        return Err(Error::Input(format!("there is no table at {}/<arch>/<toolchain>/<device>.toml", path.display())));
    }
    let table = |found: Found| match found.misplaced() {
        Some(why) => Err(Error::Input(format!("{}: {why}", found.path))),
        None => Ok(found.table?),
    };
    found.into_iter().map(table).collect()
}

/// As `gemm: BK=64,BM=16; quantize: HEIGHT=8`.
fn schedules(row: &Row) -> String {
    row.schedules.iter().map(|(kernel, schedule)| format!("{kernel}: {schedule}")).collect::<Vec<_>>().join("; ")
}

fn time(us: Option<f64>) -> String {
    us.map_or("-".into(), |us| format!("{us:.1}"))
}
