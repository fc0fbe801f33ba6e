//! `table/*`: every row that a run could use, against its reference. The same pass times them, for [`speed`].

use super::speed;
use crate::gate::{Finding, Gate, Stop};
use std::collections::{BTreeMap, BTreeSet};
use tilewright_jit::{Error, Found, Jit, Row, Table, bucket};
use tilewright_tuner::{Audited, Verdict, audit};

/// A row, with its table and line.
#[derive(Clone, PartialEq)]
pub struct Placed {
    pub row: Row,
    pub table: String,
    pub line: usize,
}

/// By [`label`].
pub type Rows = BTreeMap<String, Placed>;

/// A row's label, such as `gemm/format=bf16,k=64,n=128/16`. Editing a user's file changes neither the label nor its
/// baseline.
pub fn label(jit: &Jit, row: &Row) -> String {
    let key = jit.tables().key_of(row).unwrap_or_else(|_| row.key.clone());
    let shape: Vec<_> = key.shape.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let op = key.op.rsplit_once('@').map_or(&*key.op, |(file, _)| file);
    format!("{op}/{}/{}", shape.join(","), bucket(row.tokens))
}

pub fn check(gate: &Gate) {
    let (mut checked, namesakes) = in_use(gate);
    let timed = speed::subjects(gate, &checked);
    checked.extend(namesakes);
    checked.retain(|label, _| gate.admits(&format!("table/{label}")));
    let mut first =
        measure(gate, &checked, |label, audited| gate.conclude(&format!("table/{label}"), finding(audited)));
    // For a stale row, time the schedule that replaced it, under the row's label.
    let mut rest = timed.clone();
    rest.retain(|label, placed| checked.get(label) != Some(placed));
    first.extend(measure(gate, &rest, |_, _| {}));
    speed::check(gate, &timed, first);
}

/// The rows that look-up can return: the first with each label, and separately any duplicates, with a number appended.
/// Duplicates arise because two kernels can have one name, and a key can be spelt in two ways. Each table that look-up
/// ignores is reported.
fn in_use(gate: &Gate) -> (Rows, Rows) {
    let (jit, mut rows, mut namesakes) = (gate.plan.jit, Rows::new(), Rows::new());
    let unused = |why| if gate.plan.strict_tables { Stop::Skipped(why) } else { Stop::Excused(why) };
    let id = jit.hardware().table_id();
    let tables: Vec<_> = jit.tables().survey().into_iter().filter(|found| found.concerns(&id)).collect();
    let current = Vec::from_iter(tables.iter().filter(|found| found.unused(&id).is_none()));
    for found in &tables {
        let name = format!("table/{}", found.place.toolchain);
        match (&found.table, found.unused(&id)) {
            (Ok(table), None) => {
                for (row, &line) in table.rows.iter().zip(&found.lines) {
                    let placed = Placed { row: row.clone(), table: found.path.clone(), line };
                    let label = label(jit, row);
                    match rows.get(&label) {
                        Some(first) if first.row.key.op == row.key.op && first.table != placed.table => {}
                        // Rows for earlier versions of a file are unused, and must not hide the current one.
                        Some(first) if is_current(&first.row) && !is_current(row) => {}
                        Some(first) if is_current(&first.row) => {
                            let mut names = (2..).map(|number| format!("{label}#{number}"));
                            namesakes.extend(names.find(|name| !namesakes.contains_key(name)).zip(Some(placed)));
                        }
                        _ => drop(rows.insert(label, placed)),
                    }
                }
            }
            (_, Some(why)) if found.place.same(&id) || found.misplaced().is_some() => {
                gate.tell(&name, Err(Stop::Failed(format!("{} cannot be used: {why}", found.path))));
            }
            _ if is_superseded(jit, found, &current) => {}
            (_, why) => {
                let cure = jit.tables().upgrade_command(found.folder.as_deref());
                let why = format!("{} is not used: {}; run `{cure}`", found.path, why.unwrap_or_default());
                gate.tell(&name, Err(unused(why)));
            }
        }
    }
    if let Some(folder) = gate.plan.tables.filter(|folder| !folder.is_dir()) {
        gate.tell_for_all("table", Stop::Skipped(format!("there is no folder of tables at {}", folder.display())));
    } else if tables.iter().all(|found| found.table.as_ref().is_ok_and(|table| table.rows.is_empty())) {
        gate.tell_for_all("table", Stop::Excused("no table has rows for this device".into()));
    }
    (rows, namesakes)
}

/// Whether a table of another toolchain has been superseded. A current table in another folder, such as a built-in one,
/// supersedes a user's table only if it has all of its rows.
fn is_superseded(jit: &Jit, old: &Found, current: &[&Found]) -> bool {
    let labels = |found: &Found| {
        BTreeSet::from_iter(found.table.iter().flat_map(|table| &table.rows).map(|row| label(jit, row)))
    };
    current.iter().any(|found| old.folder.is_none() || found.folder == old.folder)
        || !current.is_empty() && labels(old).is_subset(&current.iter().flat_map(|found| labels(found)).collect())
}

fn is_current(row: &Row) -> bool {
    tilewright_tuner::Task::of_row(row).is_ok_and(|task| task.op.key().op == row.key.op)
}

/// Checks and times rows in new worker processes, and hands each to `done`.
pub fn measure(
    gate: &Gate,
    rows: &Rows,
    done: impl Fn(&String, &Result<Audited, Error>),
) -> BTreeMap<String, Result<Audited, Error>> {
    let (jit, mut results) = (gate.plan.jit, BTreeMap::new());
    let (id, labels) = (jit.hardware().table_id(), Vec::from_iter(rows.keys()));
    // Use each row's index in `rows` as its line number, and restore the real one afterwards.
    let table = Ok(Table { id: id.clone(), rows: rows.values().map(|it| it.row.clone()).collect() });
    let found = Found { path: String::new(), folder: None, place: id, table, lines: (0..rows.len()).collect() };
    let mut take = |index: usize, result: Result<Audited, Error>| {
        let (label, placed) = (labels[index], &rows[labels[index]]);
        if !results.contains_key(label) {
            let result = result.map(|audited| Audited { table: placed.table.clone(), line: placed.line, ..audited });
            done(label, &result);
            results.insert(label.clone(), result);
        }
    };
    let all = match gate.plan.workers {
        _ if rows.is_empty() => Ok(Vec::new()),
        Some(workers) => audit(jit, &[found], workers, |audited| take(audited.line, Ok(audited.clone()))),
        None => Err(Error::Input("an interpreter runs no rows".into())),
    };
    match all {
        Ok(all) => all.into_iter().for_each(|audited| take(audited.line, Ok(audited))),
        Err(error) => (0..rows.len()).for_each(|index| take(index, Err(error.clone()))),
    }
    results
}

/// A row passes if its result was correct. Being slow or stale does not fail this check.
pub fn finding(audited: &Result<Audited, Error>) -> Finding {
    let audited = audited.as_ref().map_err(|error| Stop::Skipped(error.to_string()))?;
    let why = format!("{}:{}: {}", audited.table, audited.line, audited.reasons.join("; "));
    match (audited.status, audited.error) {
        (Verdict::Wrong, _) => Err(Stop::Failed(why)),
        (Verdict::Unchecked, _) => Err(Stop::Skipped(why)),
        (_, None) => Err(Stop::Excused(why)),
        (_, Some(share)) => Ok(format!("within {:.0}% of the tolerance", (100.0 * share).ceil())),
    }
}
