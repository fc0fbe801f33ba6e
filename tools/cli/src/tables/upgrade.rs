//! `tables upgrade`: carries rows forward to this toolchain, compiler and these kernels, by tuning them again.

use super::of_device;
use crate::flags::Global;
use crate::measuring::Measuring;
use crate::outcome::{Error, Outcome, say};
use crate::tuning::Tuning;
use std::time::Instant;
use tilewright_tuner::Task;

#[derive(clap::Args)]
pub struct Args {
    /// Start from the tables that are built in, and not from those of --tables or the user's
    #[arg(long)]
    shipped: bool,
    #[command(flatten)]
    tuning: Tuning,
    #[command(flatten)]
    measuring: Measuring,
}

pub fn run(args: &Args, global: &Global) -> Result<Outcome, Error> {
    let (start, folder) = (Instant::now(), global.own_tables()?);
    let (jit, workers) = args.measuring.open(global, start)?;
    let (id, mut tables) = (jit.hardware().table_id(), of_device(&jit, global, args.shipped)?);
    // If two tables have the same row, the table in use decides how it is measured.
    tables.sort_by_key(|found| found.unused(&id).is_some());
    let (mut tasks, mut left) = (Vec::new(), Vec::new());
    for found in &tables {
        let table = found.table.clone()?;
        for (row, line) in table.rows.iter().zip(&found.lines) {
            match Task::of_row(row) {
                Ok(task) => tasks.push(task),
                Err(why) => left.push(format!("{}:{line}: cannot carry the row forward: {why}", found.path)),
            }
        }
        // A misplaced table occupies this table's path, so move it to the path that its contents name.
        if found.place.same(&id) && found.misplaced().is_some() {
            let home = table.merge_where(&folder, |_, _| false)?;
            std::fs::remove_file(&found.path)
                .map_err(|error| Error::Failed(format!("cannot move {}: {error}", found.path)))?;
            say(format!("note: moved the rows of {} to {}", found.path, home.display()));
        }
    }
    left.iter().for_each(|why| say(format!("warning: {why}")));
    let mut outcome = args.tuning.run(&jit, &workers, tasks, folder, start)?;
    outcome.passed &= left.is_empty();
    outcome.json["left_behind"] = left.into();
    Ok(outcome)
}
