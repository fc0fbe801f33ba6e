//! A table as TOML. Rows are sorted and each kernel has one line, so that a diff shows what changed.

use super::{Row, Table, TableId};
use crate::error::Result;
use crate::{Error, OpKey};
use serde::Deserialize;
use std::collections::BTreeMap;
use tilewright_ir::MAX_DIM;
use tilewright_passes::Schedule;
use toml::{Spanned, Value};

const VERSION: i64 = 1;

/// Read first, since another version may differ in all else.
#[derive(Deserialize)]
struct Versioned {
    version: Spanned<i64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredTable {
    #[serde(rename = "version")]
    _version: i64,
    arch: String,
    toolchain: String,
    device: String,
    #[serde(default)]
    row: Vec<Spanned<StoredRow>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredRow {
    op: String,
    shape: BTreeMap<String, Value>,
    tokens: u32,
    us: f64,
    default_us: f64,
    error: f64,
    source: String,
    compiler: String,
    schedule: BTreeMap<String, BTreeMap<String, u32>>,
}

impl Table {
    pub fn parse(file_name: &str, text: &str) -> Result<Table> {
        parse(file_name, text).map(|(table, _)| table)
    }

    pub fn to_toml(&self) -> String {
        let TableId { arch, toolchain, device } = &self.id;
        let (arch, toolchain, device) = (quoted(arch), quoted(toolchain), quoted(device));
        let mut text = format!("version = {VERSION}\narch = {arch}\ntoolchain = {toolchain}\ndevice = {device}\n");
        let mut rows: Vec<_> = self.rows.iter().collect();
        rows.sort_by_key(|row| row.identity());
        for Row { key, tokens, schedules, us, default_us, error, source, compiler } in rows {
            let shape = inline(key.shape.iter().map(|(name, value)| (name.clone(), literal(value))));
            text += &format!("\n[[row]]\nop = {}\nshape = {shape}\ntokens = {tokens}\n", quoted(&key.op));
            for (kernel, schedule) in schedules {
                let fields = schedule.chosen_fields().into_iter().map(|(name, value)| (name, value.to_string()));
                text += &format!("schedule.{} = {}\n", name(kernel), inline(fields));
            }
            if schedules.is_empty() {
                text += "schedule = {}\n";
            }
            // Any more digits would be noise.
            text += &format!("us = {us:.3}\ndefault_us = {default_us:.3}\nerror = {error:.2e}\n").to_lowercase();
            text += &format!("source = {}\ncompiler = {}\n", quoted(source), quoted(compiler));
        }
        text
    }
}

/// The table, and the line that each row starts on.
pub(super) fn parse(file_name: &str, text: &str) -> Result<(Table, Vec<usize>)> {
    let text = text.trim_start_matches('\u{feff}');
    let breaks: Vec<_> = text.match_indices('\n').map(|(at, _)| at).collect();
    let line = |at: usize| 1 + breaks.partition_point(|&end| end < at);
    let bad = |at: usize, why: &str| Error::Input(format!("{file_name}:{}: {why}", line(at)));
    let syntax = |error: toml::de::Error| bad(error.span().map_or(0, |span| span.start), error.message());

    let Versioned { version } = toml::from_str(text).map_err(syntax)?;
    if *version.get_ref() != VERSION {
        let why = format!("the table has format version {}, and this program reads {VERSION}", version.get_ref());
        return Err(bad(version.span().start, &why));
    }
    let StoredTable { arch, toolchain, device, row: stored, .. } = toml::from_str(text).map_err(syntax)?;
    let (mut rows, mut lines, mut seen) = (Vec::new(), Vec::new(), BTreeMap::new());
    for row in stored {
        let at = row.span().start;
        let row = row.into_inner().check().map_err(|why| bad(at, &why))?;
        if let Some(first) = seen.insert((row.key.clone(), row.identity().1), line(at)) {
            return Err(bad(at, &format!("line {first} already has a row for {} at {} tokens", row.key, row.tokens)));
        }
        rows.push(row);
        lines.push(line(at));
    }
    Ok((Table { id: TableId { arch, toolchain, device }, rows }, lines))
}

impl StoredRow {
    fn check(self) -> std::result::Result<Row, String> {
        let StoredRow { op, shape, tokens, us, default_us, error, source, compiler, schedule } = self;
        if !(1..=MAX_DIM).contains(&tokens) {
            return Err(format!("`tokens` must be from 1 to {MAX_DIM}, not {tokens}"));
        }
        for (field, value) in [("us", us), ("default_us", default_us), ("error", error)] {
            if !(value.is_finite() && value >= 0.0) {
                return Err(format!("`{field}` must be a number from 0 up, not {value}"));
            }
        }
        let shape = shape.into_iter().map(|(name, value)| match value {
            Value::String(text) => Ok((name, text)),
            Value::Integer(_) | Value::Float(_) | Value::Boolean(_) => Ok((name, value.to_string())),
            _ => Err(format!("`shape.{name}` must be a number, a boolean or a string, not {value}")),
        });
        let mut key = OpKey { op: op.trim().to_owned(), shape: shape.collect::<std::result::Result<_, _>>()? };
        // As on the command line, letter case means nothing in the library. A file's names are its author's.
        if !key.is_file() {
            let (given, count) = (key.to_string(), key.shape.len());
            key.op.make_ascii_lowercase();
            key.shape = key.shape.iter().map(|(name, value)| (name.to_lowercase(), value.to_lowercase())).collect();
            if key.shape.len() < count {
                return Err(format!("`shape` has two names that differ only in letter case: {given}"));
            }
        }
        let schedules = schedule.into_iter().map(|(kernel, fields)| (kernel, schedule_of(fields))).collect();
        Ok(Row { key, tokens, schedules, us, default_us, error, source, compiler })
    }
}

/// What is no knob is taken for a parameter. Only the kernel can tell whether it is one.
fn schedule_of(fields: BTreeMap<String, u32>) -> Schedule {
    let mut schedule = Schedule::default();
    for (name, value) in fields {
        if schedule.set(&name, value).is_err() {
            schedule.params.insert(name, value);
        }
    }
    schedule
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

fn name(name: &str) -> String {
    let bare = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if bare { name.to_owned() } else { quoted(name) }
}

/// Without quotes if it reads back the same.
fn literal(text: &str) -> String {
    let bare = text.parse::<bool>().is_ok() || text.parse::<i64>().is_ok_and(|number| number.to_string() == text);
    if bare { text.to_owned() } else { quoted(text) }
}

fn inline(fields: impl Iterator<Item = (String, String)>) -> String {
    format!("{{ {} }}", fields.map(|(key, value)| format!("{} = {value}", name(&key))).collect::<Vec<_>>().join(", "))
}
