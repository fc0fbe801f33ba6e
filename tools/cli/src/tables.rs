//! `tilewright tables`: the tuning tables of every place, and whether they apply here.

use crate::flags::Global;
use crate::outcome::{Error, Outcome, columns};
use serde_json::{Value, json};
use tilewright_jit::{Found, Row};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the rows of every table: those under --tables, the user's, and the shipped ones
    Show,
}

pub fn run(Command::Show: &Command, global: &Global) -> Result<Outcome, Error> {
    if let Some(folder) = global.tables.as_ref().filter(|folder| !folder.exists()) {
        return Err(Error::Input(format!("--tables {} does not exist", folder.display())));
    }
    let (_, jit) = global.open(None)?;
    let (mut tables, mut text) = (Vec::new(), String::new());
    for found in jit.tables().survey() {
        let rows = &found.table.as_ref().map_err(|error| Error::Input(error.to_string()))?.rows;
        let mut json = describe(&found);
        json["rows"] = rows.iter().map(row_json).collect();
        tables.push(json);
        let head = ["op", "tokens", "default, us", "tuned, us", "schedules"].map(String::from).to_vec();
        let lines: Vec<_> = [head].into_iter().chain(rows.iter().map(row_cells)).collect();
        text += &format!("{}\n{}\n", summary(&found), columns(&lines));
    }
    if tables.is_empty() {
        text += "There are no tables. `tilewright tune` makes one.\n";
    }
    Ok(Outcome::new(json!({ "tables": tables }), text))
}

/// A table's path, and what becomes of it on this device.
pub fn summary(found: &Found) -> String {
    let state = match (&found.table, &found.unused) {
        (Err(error), _) => format!("unreadable: {error}"),
        (Ok(table), None) => format!("{} rows, used on this device", table.rows.len()),
        (Ok(table), Some(why)) => format!("{} rows, not used on this device: {why}", table.rows.len()),
    };
    format!("{}: {state}", found.path)
}

pub fn describe(found: &Found) -> Value {
    match &found.table {
        Ok(table) => json!({
            "path": found.path, "arch": table.id.arch, "toolchain": table.id.toolchain, "device": table.id.device,
            "applies": found.unused.is_none(), "reason": found.unused,
        }),
        Err(error) => json!({ "path": found.path, "applies": false, "reason": error.to_string() }),
    }
}

fn row_json(row: &Row) -> Value {
    json!({
        "op": row.key.op, "shape": row.key.shape, "tokens": row.tokens, "schedules": row.schedules,
        "us": row.us, "default_us": row.default_us, "error": row.error,
    })
}

fn row_cells(row: &Row) -> Vec<String> {
    let schedules: Vec<_> = row.schedules.iter().map(|(kernel, schedule)| format!("{kernel}: {schedule}")).collect();
    let times = [row.default_us, row.us].map(|us| format!("{us:.1}"));
    [row.key.to_string(), row.tokens.to_string()].into_iter().chain(times).chain([schedules.join("; ")]).collect()
}
