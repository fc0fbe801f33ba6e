//! `tables show`: lists the tables in every location, and whether they apply to this device.

use super::{schedules, time};
use crate::flags::Global;
use crate::outcome::{Error, Outcome, columns, say};
use serde_json::{Value, json};
use tilewright_jit::{Found, Row, TableId};

pub fn run(global: &Global) -> Result<Outcome, Error> {
    if let Some(folder) = global.tables.as_ref().filter(|folder| !folder.exists()) {
        return Err(Error::Input(format!("--tables {} does not exist", folder.display())));
    }
    let (_, jit) = global.open(None)?;
    let (id, mut tables, mut text) = (jit.hardware().table_id(), Vec::new(), String::new());
    for found in jit.tables().survey() {
        let rows = &found.table.as_ref().map_err(|error| Error::Input(error.to_string()))?.rows;
        for (why, line) in
            rows.iter().zip(&found.lines).filter_map(|(row, line)| Some((jit.tables().key_of(row).err()?, line)))
        {
            say(format!("warning: {}:{line}: no run uses the row: {why}", found.path));
        }
        let mut json = describe(&found, &id);
        json["rows"] = rows.iter().map(row_json).collect();
        tables.push(json);
        let head = ["op", "tokens", "default, us", "tuned, us", "schedules"].map(String::from).to_vec();
        let lines: Vec<_> = [head].into_iter().chain(rows.iter().map(row_cells)).collect();
        text += &format!("{}\n{}\n", summary(&found, &id), columns(&lines));
    }
    if tables.is_empty() {
        text += "There are no tables. `tilewright tune` makes one.\n";
    }
    Ok(Outcome::new(json!({ "tables": tables }), text))
}

/// A table's path, and whether a device uses it.
pub fn summary(found: &Found, device: &TableId) -> String {
    let state = match (&found.table, found.unused(device)) {
        (Err(error), _) => format!("unreadable: {error}"),
        (Ok(table), None) => format!("{} rows, used on this device", table.rows.len()),
        (Ok(table), Some(why)) => format!("{} rows, not used on this device: {why}", table.rows.len()),
    };
    format!("{}: {state}", found.path)
}

pub fn describe(found: &Found, device: &TableId) -> Value {
    let unused = found.unused(device);
    match &found.table {
        Ok(table) => json!({
            "path": found.path, "arch": table.id.arch, "toolchain": table.id.toolchain, "device": table.id.device,
            "applies": unused.is_none(), "reason": unused,
        }),
        Err(_) => json!({ "path": found.path, "applies": false, "reason": unused }),
    }
}

pub fn row_json(row: &Row) -> Value {
    json!({
        "op": row.key.op, "shape": row.key.shape, "tokens": row.tokens, "schedules": row.schedules,
        "us": row.us, "default_us": row.default_us, "error": row.error,
    })
}

fn row_cells(row: &Row) -> Vec<String> {
    vec![row.key.to_string(), row.tokens.to_string(), time(row.default_us), time(row.us), schedules(row)]
}
