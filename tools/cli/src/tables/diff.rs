//! `tables diff`: the rows that were added, removed or changed between two tables.

use super::show::row_json;
use super::{read_all, schedules, time};
use crate::outcome::{Error, Outcome};
use serde_json::json;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use tilewright_jit::Row;

#[derive(clap::Args)]
pub struct Args {
    /// A table's file, or a folder of tables
    old: PathBuf,
    /// The same. Two lone tables are compared whatever their devices and toolchains
    new: PathBuf,
}

pub fn run(args: &Args) -> Result<Outcome, Error> {
    let sides = [read_all(&args.old)?, read_all(&args.new)?];
    let are_lone = sides.iter().all(|tables| tables.len() == 1);
    let mut pairs = BTreeMap::<_, [Option<&Row>; 2]>::new();
    for (side, table) in sides.iter().enumerate().flat_map(|(side, tables)| tables.iter().map(move |it| (side, it))) {
        let place = (!are_lone).then(|| table.id.path(Path::new("")).display().to_string());
        table.rows.iter().for_each(|row| pairs.entry((place.clone(), row.identity())).or_default()[side] = Some(row));
    }
    let (mut rows, mut text, mut same) = (Vec::new(), String::new(), 0);
    for ((place, (key, tokens)), [old, new]) in pairs {
        let change = match (old, new) {
            (Some(old), Some(new)) if (&old.schedules, old.us) == (&new.schedules, new.us) => {
                same += 1;
                continue;
            }
            (Some(old), Some(new)) if old.schedules == new.schedules => "retimed",
            (Some(_), Some(_)) => "changed",
            (Some(_), None) => "removed",
            (None, _) => "added",
        };
        text += &format!(
            "{change}: {}{key} at {tokens} tokens\n",
            place.as_ref().map(|it| format!("{it}: ")).unwrap_or_default()
        );
        for (sign, row) in [('-', old), ('+', new)] {
            text.extend(row.map(|row| format!("  {sign} {} us, {}\n", time(row.us), schedules(row))));
        }
        rows.push(json!({ "change": change, "table": place, "old": old.map(row_json), "new": new.map(row_json) }));
    }
    text += &format!("{} rows differ, and {same} are the same\n", rows.len());
    Ok(Outcome::new(json!({ "rows": rows, "same": same }), text))
}
