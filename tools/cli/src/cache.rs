//! `tilewright cache`: lists, clears and limits the cache of compiled kernels.

use crate::flags::Global;
use crate::outcome::{Error, Outcome, columns};
use serde_json::json;
use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;
use tilewright_jit::{Store, Stored};

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check every entry, and list them by kernel
    List,
    /// Remove every entry
    Clear,
    /// Set the most that the folder may hold. The entries that were used longest ago make room
    Limit {
        /// As 500M or 10GiB, in powers of 1024 [at first: 2GiB]
        #[arg(value_parser = size)]
        size: u64,
    },
}

fn size(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.trim().split_at(text.trim().find(char::is_alphabetic).unwrap_or(text.trim().len()));
    let is_named = |own: &&str| [own, &own[..1], &own.replace('i', "")].iter().any(|it| it.eq_ignore_ascii_case(unit));
    let power = if unit.is_empty() { Some(0) } else { UNITS.iter().position(is_named) };
    let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0);
    number
        .zip(power)
        .map(|(number, power)| (number * 1024f64.powi(power as i32)) as u64)
        .ok_or("expected a size, as 500M or 10G")
}

fn readable(bytes: u64) -> String {
    let power = (bytes.max(1).ilog(1024) as usize).min(UNITS.len() - 1);
    format!("{:.*} {}", power.min(1), bytes as f64 / 1024f64.powi(power as i32), UNITS[power])
}

pub fn run(command: &Command, global: &Global) -> Result<Outcome, Error> {
    let store = Store::of(&global.options()?);
    let store =
        store.ok_or_else(|| Error::Input("there is no folder for the user's cache; give --cache DIR".into()))?;
    let folder = store.folder().display().to_string();
    let failed = |error| Error::Failed(format!("cannot change the cache in {folder}: {error}"));
    match command {
        Command::List => Ok(list(&folder, &store.list(), store.limit())),
        Command::Clear => {
            let (count, bytes) = store.clear().map_err(failed)?;
            let text = format!("Removed {count} entries, {}, from {folder}\n", readable(bytes));
            Ok(Outcome::new(json!({ "folder": folder, "removed": count, "bytes": bytes }), text))
        }
        Command::Limit { size } => {
            store.set_limit(*size).map_err(failed)?;
            Ok(Outcome::new(
                json!({ "folder": folder, "limit": size }),
                format!("{folder} may hold {}\n", readable(*size)),
            ))
        }
    }
}

fn list(folder: &str, entries: &[Stored], limit: u64) -> Outcome {
    let mut groups = BTreeMap::<String, (usize, u64)>::new();
    for Stored { kind, kernel, bytes, is_damaged, .. } in entries {
        let name = kernel.clone().unwrap_or_else(|| format!("({})", if *is_damaged { "damaged" } else { kind }));
        let group = groups.entry(name).or_default();
        *group = (group.0 + 1, group.1 + bytes);
    }
    let lines = groups.into_iter().map(|(name, (count, bytes))| vec![name, count.to_string(), readable(bytes)]);
    let lines: Vec<_> = [["kernel", "entries", "size"].map(String::from).to_vec()].into_iter().chain(lines).collect();
    let bytes = entries.iter().map(|entry| entry.bytes).sum();
    let total = format!("{} entries in {folder}: {} of {}\n", entries.len(), readable(bytes), readable(limit));
    let describe = |Stored { key, kind, kernel, bytes, used, is_damaged }: &Stored| {
        let used = used.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        json!({ "key": key, "kind": kind, "kernel": kernel, "bytes": bytes, "used": used, "damaged": is_damaged })
    };
    let json = json!({ "folder": folder, "bytes": bytes, "limit": limit, "entries": entries.iter().map(describe).collect::<Vec<_>>() });
    Outcome::new(json, if entries.is_empty() { total } else { columns(&lines) + &total })
}
