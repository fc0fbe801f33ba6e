//! A table as TOML. Rows are sorted and each kernel has one line, so that a diff shows what changed.

use super::{Row, Setup, Table, TableId};
use crate::error::Result;
use crate::{Error, OpKey};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use std::collections::{BTreeMap, BTreeSet};
use tilewright_ir::MAX_DIM;
use tilewright_passes::Schedule;
use toml::{Spanned, Value};

const VERSION: i64 = 1;
const BOM: char = '\u{feff}';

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

    pub fn to_toml(&self) -> String {
        self.over("", &[], &[])
    }

    /// As [`Table::to_toml`], in place of a file with that text. What was written by hand stays: the text of each row
    /// that is unchanged, and of the others the comments. Their lines that were written or remarked on by hand become comments too.
    pub(super) fn to_toml_over(&self, old_text: &str) -> String {
        let old_text = old_text.trim_start_matches(BOM);
        let kept = parse("", old_text).map(|(old, lines)| self.over(old_text, &old.rows, &lines));
        // TOML has other ways to write a list of rows, which cannot be cut up by lines.
        let plain = self.to_toml();
        kept.ok().filter(|text| Table::parse("", text) == Table::parse("", &plain)).unwrap_or(plain)
    }

    fn over(&self, old_text: &str, old_rows: &[Row], first_lines: &[usize]) -> String {
        let lines: Vec<_> = old_text.lines().collect();
        let is_comment = |line: &&&str| line.trim_start().starts_with('#');
        let start = |line: &usize| line - 1 - lines[..line - 1].iter().rev().take_while(is_comment).count();
        let starts: Vec<_> = first_lines.iter().map(start).chain([lines.len()]).collect();
        let parts = old_rows.iter().zip(starts.windows(2));
        let old: BTreeMap<_, _> = parts.map(|(row, ends)| (row.identity(), (row, &lines[ends[0]..ends[1]]))).collect();
        let joined = |lines: &[&str]| format!("{}\n", lines.join("\n").trim_end());

        let TableId { arch, toolchain, device } = &self.id;
        let (arch, toolchain, device) = (quoted(arch), quoted(toolchain), quoted(device));
        let mut text = match &lines[..starts[0]] {
            [] => format!("version = {VERSION}\narch = {arch}\ntoolchain = {toolchain}\ndevice = {device}\n"),
            head => joined(head),
        };
        let mut rows: Vec<_> = self.rows.iter().collect();
        rows.sort_by_key(|row| row.identity());
        for row in rows {
            text.push('\n');
            match old.get(&row.identity()) {
                Some((same, lines)) if *same == row => text += &joined(lines),
                replaced => {
                    for (old, line) in replaced.iter().flat_map(|(old, lines)| lines.iter().map(move |it| (old, it))) {
                        if is_comment(&line) {
                            text += &format!("{line}\n");
                        } else if line.contains('#') || old.us.is_none() && line.trim_start().starts_with("schedule") {
                            text += &format!("# was: {line}\n");
                        }
                    }
                    text += &row.to_toml();
                }
            }
        }
        text
    }
}

impl Row {
    fn to_toml(&self) -> String {
        let Row { key, tokens, schedules, us, default_us, error, source, compiler, setup, dropped, cut_short } = self;
        let settings =
            |pairs: &BTreeMap<String, String>| inline(pairs.iter().map(|(name, it)| (name.clone(), literal(it))));
        let mut text =
            format!("[[row]]\nop = {}\nshape = {}\ntokens = {tokens}\n", quoted(&key.op), settings(&key.shape));
        for (kernel, schedule) in schedules {
            let fields = schedule.chosen_fields().into_iter().map(|(name, value)| (name, value.to_string()));
            text += &format!("schedule.{} = {}\n", name(kernel), inline(fields));
        }
        let list = || dropped.iter().map(|line| format!("    {},\n", quoted(line))).collect::<String>();
        let fields = [
            ("schedule", schedules.is_empty().then(|| "{}".into())),
            // Any more digits would be noise.
            ("us", us.map(|us| format!("{us:.3}").to_lowercase())),
            ("default_us", default_us.map(|us| format!("{us:.3}").to_lowercase())),
            ("error", error.map(|error| format!("{error:.2e}").to_lowercase())),
            ("source", source.as_deref().map(quoted)),
            ("compiler", compiler.as_deref().map(quoted)),
            ("measured", compiler.as_ref().map(|_| quoted(&digest(schedules)))),
            ("cut_short", cut_short.then(|| "true".into())),
            ("file", setup.file.as_deref().map(quoted)),
            ("input", setup.input.as_deref().map(quoted)),
            ("check", setup.check.as_deref().map(quoted)),
            ("routing", setup.routing.as_deref().map(quoted)),
            ("set", (!setup.set.is_empty()).then(|| settings(&setup.set))),
            ("dropped", (!dropped.is_empty()).then(|| format!("[\n{}]", list()))),
        ];
        text.extend(fields.into_iter().filter_map(|(name, value)| Some(format!("{name} = {}\n", value?))));
        text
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
        // What was measured says nothing of schedules that have been edited since.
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

/// Only the fields that are written count, so that a new knob changes no row's.
fn digest(schedules: &BTreeMap<String, Schedule>) -> String {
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
