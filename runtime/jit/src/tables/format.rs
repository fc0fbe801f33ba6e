//! Reads a table from TOML.

use super::{Row, Setup, Table, TableId};
use crate::error::Result;
use crate::{Error, OpKey};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use std::collections::{BTreeMap, BTreeSet};
use tilewright_ir::MAX_DIM;
use tilewright_passes::Schedule;
use toml::{Spanned, Value};

pub(super) const VERSION: i64 = 1;
pub(super) const BOM: char = '\u{feff}';

/// Only the version. It is read first, since another version may differ in everything else.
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
    schedule: BTreeMap<String, BTreeMap<String, u32>>,
    // A row that is written by hand needs none of the rest.
    us: Option<f64>,
    default_us: Option<f64>,
    error: Option<f64>,
    source: Option<String>,
    compiler: Option<String>,
    measured: Option<String>,
    file: Option<String>,
    input: Option<String>,
    check: Option<String>,
    routing: Option<String>,
    #[serde(default)]
    set: BTreeMap<String, Value>,
    #[serde(default)]
    dropped: Vec<String>,
    #[serde(default)]
    cut_short: bool,
}

impl Table {
    pub fn parse(file_name: &str, text: &str) -> Result<Table> {
        parse(file_name, text).map(|(table, _)| table)
    }
}

/// The table, and the line that each row starts on.
pub(super) fn parse(file_name: &str, text: &str) -> Result<(Table, Vec<usize>)> {
    let text = text.trim_start_matches(BOM);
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
        let StoredRow { op, shape, tokens, us, default_us, error, source, compiler, schedule, dropped, .. } = self;
        let setup = Setup {
            file: self.file,
            input: self.input,
            check: self.check,
            routing: self.routing,
            set: texts("set", self.set)?,
        };
        if !(1..=MAX_DIM).contains(&tokens) {
            return Err(format!("`tokens` must be from 1 to {MAX_DIM}, not {tokens}"));
        }
        for (field, value) in [("us", us), ("default_us", default_us), ("error", error)] {
            if let Some(value) = value.filter(|value| !(value.is_finite() && *value >= 0.0)) {
                return Err(format!("`{field}` must be a number from 0 up, not {value}"));
            }
        }
        let mut key = OpKey { op: op.trim().to_owned(), shape: texts("shape", shape)? };
        // Library ops are case-insensitive, as on the command line. The names in a user's file are case-sensitive.
        if !key.is_file() {
            let (given, count) = (key.to_string(), key.shape.len());
            key.op.make_ascii_lowercase();
            key.shape = key.shape.iter().map(|(name, value)| (name.to_lowercase(), value.to_lowercase())).collect();
            if key.shape.len() < count {
                return Err(format!("`shape` has two names that differ only in letter case: {given}"));
            }
        }
        let schedules = schedule.into_iter().map(|(kernel, fields)| (kernel, schedule_of(fields))).collect();
        // The measurements do not apply if the schedules have been edited since.
        let is_edited = self.measured.is_some_and(|measured| measured != digest(&schedules));
        let (us, error, source, compiler) = if is_edited { Default::default() } else { (us, error, source, compiler) };
        Ok(Row {
            key,
            tokens,
            schedules,
            us,
            default_us,
            error,
            source,
            compiler,
            setup,
            dropped,
            cut_short: self.cut_short,
        })
    }
}

/// A short hash of a row's schedules. It covers only the fields that are written, so adding a schedule field changes no
/// existing row's hash.
pub(super) fn digest(schedules: &BTreeMap<String, Schedule>) -> String {
    let fields = schedules.iter().flat_map(|(kernel, it)| {
        it.chosen_fields().into_iter().map(move |(name, value)| format!("{kernel}.{name}={value}\n"))
    });
    let hash = Sha256::digest(fields.collect::<BTreeSet<_>>().into_iter().collect::<String>());
    hash[..4].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Settings as `--set` would spell them.
fn texts(field: &str, values: BTreeMap<String, Value>) -> std::result::Result<BTreeMap<String, String>, String> {
    let text = |(name, value)| match value {
        Value::String(text) => Ok((name, text.trim().to_owned())),
        Value::Integer(_) | Value::Float(_) | Value::Boolean(_) => Ok((name, value.to_string())),
        _ => Err(format!("`{field}.{name}` must be a number, a boolean or a string, not {value}")),
    };
    values.into_iter().map(text).collect()
}

/// A name that is not a schedule field is taken as a tuning parameter. It is checked later, against the kernel.
fn schedule_of(fields: BTreeMap<String, u32>) -> Schedule {
    let mut schedule = Schedule::default();
    for (name, value) in fields {
        if schedule.set(&name, value).is_err() {
            schedule.params.insert(name, value);
        }
    }
    schedule
}
