//! Finds the row for an op among the tables of `--tables`, of the user's folder and of the binary, in that order.
//!
//! A table applies only if both its path and its contents name this device and toolchain. One that does not is reported
//! when it has a row for an op and no other table of the user's does, so an old table is not reported once it has been
//! upgraded.

use super::places::File;
use super::{Found, Row, TableId};
use crate::error::Result;
use crate::notes::Notes;
use crate::{Error, Hardware, OpKey, Options, Work, bucket_distance};
use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub struct Tables {
    id: TableId,
    target: &'static str,
    options: Options,
    /// Read at the first look-up, and not again.
    rows: OnceLock<Result<HashMap<OpKey, Vec<Entry>>>>,
    /// This architecture's tables for other devices or toolchains. Read the first time that an op finds no row of the
    /// user's.
    others: OnceLock<Vec<Found>>,
}

/// A row that applies, with its file and line.
pub(crate) struct Entry {
    pub row: Row,
    pub table: String,
    folder: Option<PathBuf>,
    line: usize,
}

impl Entry {
    pub fn place(&self) -> String {
        format!("{}:{}", self.table, self.line)
    }
}

impl Tables {
    pub(crate) fn new(hardware: &Hardware, options: &Options) -> Tables {
        let (id, target) = (hardware.table_id(), hardware.target.name);
        Tables { id, target, options: options.clone(), rows: OnceLock::new(), others: OnceLock::new() }
    }

    /// The user's own folder of tables.
    pub fn user_dir() -> Option<PathBuf> {
        Some(dirs::data_dir()?.join("tilewright").join("tuning-tables"))
    }

    /// Reads every table afresh, in look-up order.
    pub fn survey(&self) -> Vec<Found> {
        self.files().iter().map(File::read).collect()
    }

    /// The key that a row matches, with omitted defaults filled in; or the reason that it matches none.
    pub fn key_of(&self, row: &Row) -> Result<OpKey> {
        self.options.library_key.filter(|_| !row.key.is_file()).map_or_else(|| Ok(row.key.clone()), |key| key(&row.key))
    }

    /// The row of the nearest bucket, if one is near enough. Ties go to the first table in look-up order, then to the
    /// larger bucket. An op may pin other fields from one bucket to the next, so another bucket's row must keep the pins.
    pub(crate) fn find(&self, work: &Work, notes: &Notes) -> Result<Option<&Entry>> {
        let rows = self.rows.get_or_init(|| self.load(notes)).as_ref().map_err(Error::clone)?;
        let entries = rows.get(&work.key).map_or(&[][..], Vec::as_slice);
        let fitting = entries.iter().filter(|entry| entry.row.tokens == work.tokens || entry.row.keeps_pins(work));
        let near = fitting.filter_map(|entry| Some((bucket_distance(entry.row.tokens, work.tokens)?, entry)));
        let nearest = near.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, entry)| entry);
        if nearest.is_some_and(|entry| entry.folder.is_some()) {
            return Ok(nearest);
        }
        if work.key.is_file() {
            let mut same_file = rows.values().flatten().filter(|entry| entry.row.key.op == work.key.op);
            same_file.try_for_each(|entry| self.check_names(entry, work, notes))?;
            if entries.is_empty() {
                self.check_namesakes(rows.values().flatten(), work, notes)?;
            }
        }
        let serves = |row: &Row| {
            bucket_distance(row.tokens, work.tokens).is_some()
                && row.key.op == work.key.op
                && self.key_of(row).is_ok_and(|key| key == work.key)
        };
        let mut others = self
            .others
            .get_or_init(|| self.load_others())
            .iter()
            .filter(|found| nearest.is_none() || found.folder.is_some() && found.concerns(&self.id));
        if let Some(found) = others.find(|found| found.table.as_ref().is_ok_and(|table| table.rows.iter().any(serves)))
        {
            self.pass_over_table(found, notes)?;
        } else if nearest.is_none() && entries.iter().any(|entry| entry.folder.is_some()) {
            let Work { key, tokens, .. } = work;
            let why = "its table has no row near that, so the cost model chooses";
            let rest = format!("{tokens} tokens: {why}; `tune --tokens {tokens}` adds one");
            notes.add_once(&format!("{key} is uncovered at "), &rest);
        }
        Ok(nearest)
    }

    fn load(&self, notes: &Notes) -> Result<HashMap<OpKey, Vec<Entry>>> {
        if let Some(folder) = self.options.tables.as_ref().filter(|folder| !folder.is_dir()) {
            self.pass_over(format!("there is no folder of tables at {}", folder.display()), notes)?;
        }
        let (mut entries, mut keys) = (HashMap::<_, Vec<Entry>>::new(), HashMap::new());
        for found in self.files().iter().filter(|file| file.place.same(&self.id)).map(File::read) {
            if found.misplaced().is_some() {
                self.pass_over_table(&found, notes)?;
                continue;
            }
            let Found { path, folder, table, lines, .. } = found;
            let mut usable = Vec::new();
            for (row, line) in table?.rows.into_iter().zip(lines) {
                let entry = Entry { row, table: path.clone(), folder: folder.clone(), line };
                // Checking a key parses its op's kernels, which is slow, so built-in rows are not checked.
                let check = || if folder.is_some() { self.key_of(&entry.row) } else { Ok(entry.row.key.clone()) };
                match keys.entry(entry.row.key.clone()).or_insert_with(check) {
                    Ok(key) => usable.push((key.clone(), entry)),
                    Err(why) => self.pass_over(format!("{}: not using the row: {why}", entry.place()), notes)?,
                }
            }
            // The tuner writes shapes in full, so its row does not replace one that omits a default. If a table has
            // both, prefer the full one.
            usable.sort_by_key(|(key, entry)| (Reverse(entry.row.identity().1), *key != entry.row.key));
            for (key, entry) in usable {
                let own = entries.entry(key).or_default();
                let is_like = |it: &&Entry| it.table == path && it.row.identity().1 == entry.row.identity().1;
                match own.iter().find(is_like).map(|like| like.line) {
                    Some(line) => self.pass_over(
                        format!("{}: not using the row: line {line} has the same shape", entry.place()),
                        notes,
                    )?,
                    None => own.push(entry),
                }
            }
        }
        Ok(entries)
    }

    fn load_others(&self) -> Vec<Found> {
        // The user did not ask for a built-in table, so one is reported only if it is for this device.
        let is_news = |file: &&File| match file.is_built_in() {
            true => file.place.same_device(&self.id),
            false => file.place.arch.eq_ignore_ascii_case(&self.id.arch),
        };
        let files = self.files();
        let mut others: Vec<_> =
            files.iter().filter(|file| !file.place.same(&self.id)).filter(is_news).map(File::read).collect();
        others.sort_by_key(|found| !found.concerns(&self.id));
        others
    }

    /// Reports a row whose shape has a name that the user's file lacks. This can be checked only with the file at hand.
    fn check_names(&self, entry: &Entry, work: &Work, notes: &Notes) -> Result<()> {
        let signatures = work.kernels.iter().flat_map(|kernel| kernel.source.module().signature(&kernel.name));
        let names = signatures.flat_map(|it| it.settable().chain(it.tensors.iter().map(|tensor| tensor.name.as_str())));
        let names: Vec<_> = names.chain([OpKey::IN_PLACE_OF]).collect();
        let Some(name) = entry.row.key.shape.keys().find(|name| !names.contains(&name.as_str())) else { return Ok(()) };
        self.pass_over(
            format!("{}: not using the row: `{}` has no setting `{name}`", entry.place(), work.key.op),
            notes,
        )
    }

    /// Reports a row that would apply if its `.tile` file had not been edited or renamed.
    fn check_namesakes<'a>(&self, entries: impl Iterator<Item = &'a Entry>, work: &Work, notes: &Notes) -> Result<()> {
        let is_namesake = |Entry { row, .. }: &&Entry| {
            let parts = row.key.op.rsplit_once('@').zip(work.key.op.rsplit_once('@'));
            parts.is_some_and(|(own, other)| own.0 == other.0 || own.1 == other.1)
                && row.key.shape == work.key.shape
                && row.schedules.keys().all(|name| work.kernels.iter().any(|kernel| kernel.name == *name))
        };
        let Some(entry) = entries.filter(is_namesake).min_by_key(|entry| entry.place()) else { return Ok(()) };
        let why = format!("it is for {}, and the file has been edited or renamed; tune it again", entry.row.key.op);
        self.pass_over(format!("{}: not using the row: {why}", entry.place()), notes)
    }

    fn pass_over_table(&self, found: &Found, notes: &Notes) -> Result<()> {
        let advice = match found.concerns(&self.id) {
            true => format!("to carry its rows forward, run `{}`", self.upgrade_command(found.folder.as_deref())),
            false => "`tilewright tune` makes rows for this one".into(),
        };
        let why = found.unused(&self.id).unwrap_or_default();
        self.pass_over(format!("not using {}: {why}; {advice}", found.path), notes)
    }

    pub(crate) fn pass_over_outdated(&self, entry: &Entry, notes: &Notes) -> Result<()> {
        let (key, command) = (&entry.row.key, self.upgrade_command(entry.folder.as_deref()));
        let why = "it was measured with other source, and no longer fits";
        self.pass_over(format!("{}: not using the row for {key}: {why}; run `{command}`", entry.place()), notes)
    }

    fn pass_over(&self, message: String, notes: &Notes) -> Result<()> {
        if self.options.strict_tables {
            return Err(Error::Input(format!("--strict-tables: {message}")));
        }
        notes.add(message);
        Ok(())
    }

    /// The command that measures the old rows of a folder, or the built-in ones, on this device.
    pub fn upgrade_command(&self, folder: Option<&Path>) -> String {
        let which = match folder {
            None => " --shipped".into(),
            Some(folder) if Some(folder) == Tables::user_dir().as_deref() => String::new(),
            Some(folder) => format!(" --tables {}", shlex::try_quote(&folder.to_string_lossy()).unwrap_or_default()),
        };
        format!("tilewright tables upgrade{which} --target {}", self.target)
    }

    fn files(&self) -> Vec<File> {
        let Options { tables, isolated, .. } = &self.options;
        let users = Tables::user_dir().filter(|folder| !isolated && tables.as_ref() != Some(folder));
        let on_disk = tables.iter().chain(&users).flat_map(|folder| File::all_in(folder));
        let is_off = std::env::var_os("TILEWRIGHT_BUILT_IN_TABLES").is_some_and(|value| value == "none");
        on_disk.chain(File::built_in().filter(|_| !isolated && !is_off)).collect()
    }
}
