//! Finds the row for an op among the tables of `--tables`, of the user's folder and of the binary, in that order.
//!
//! A table applies only if both its place and its contents name this device and toolchain.

use super::table::read_table;
use super::{Row, Table, TableId, format};
use crate::bucket::distance;
use crate::error::Result;
use crate::notes::Notes;
use crate::{Error, OpKey, Options, Work};
use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use tilewright_passes::Schedule;

/// The path of each file under `tuning-tables/`, and its text.
const BUILT_IN: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/tables.rs"));

pub struct Tables {
    id: TableId,
    /// The folder that the caller named, which is also the first of `folders`.
    named: Option<PathBuf>,
    folders: Vec<PathBuf>,
    built_in: &'static [(&'static str, &'static str)],
    ops: &'static [&'static str],
    /// Read at the first look-up, and not again.
    rows: OnceLock<Result<HashMap<OpKey, Vec<Entry>>>>,
}

/// A table file, as `doctor` and `tables` list it.
#[derive(Clone, Debug)]
pub struct Found {
    pub path: String,
    pub table: Result<Table>,
    /// Why it does not apply here, if it does not.
    pub unused: Option<String>,
}

/// A row that applies, and where it is.
pub(crate) struct Entry {
    pub row: Row,
    pub file: String,
    line: usize,
}

struct File {
    /// Its place, which its contents should agree with.
    id: TableId,
    path: PathBuf,
    built_in: Option<&'static str>,
}

impl Tables {
    pub(crate) fn new(id: TableId, options: &Options) -> Tables {
        let users = Tables::user_dir().filter(|folder| !options.isolated && options.tables.as_ref() != Some(folder));
        let folders = options.tables.iter().cloned().chain(users).collect();
        let built_in = if options.isolated { &[] } else { BUILT_IN };
        Tables { id, named: options.tables.clone(), folders, built_in, ops: options.ops, rows: OnceLock::new() }
    }

    /// The user's own folder of tables.
    pub fn user_dir() -> Option<PathBuf> {
        Some(dirs::data_dir()?.join("tilewright").join("tuning-tables"))
    }

    /// Every table in every place, in the order of look-up, as it is now.
    pub fn survey(&self) -> Vec<Found> {
        let found = self.files().into_iter().map(|file| {
            let table = file.read().map(|(table, _)| table);
            let misplaced = table.as_ref().map_or_else(|error| Some(error.to_string()), |table| file.misplaced(table));
            Found { path: file.name(), unused: misplaced.or_else(|| self.mismatch(&file.id)), table }
        });
        found.collect()
    }

    /// The row of the nearest bucket, if one is near enough. Of two as near, the first place's, then the larger.
    pub(crate) fn find(&self, work: &Work, notes: &Notes) -> Result<Option<&Entry>> {
        let rows = self.rows.get_or_init(|| self.load(notes)).as_ref().map_err(Error::clone)?;
        let Some(entries) = rows.get(&work.key) else { return Ok(None) };
        let near = entries.iter().filter_map(|entry| Some((distance(entry.row.identity().1, work.tokens)?, entry)));
        let nearest = near.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, entry)| entry);
        if nearest.is_none() {
            let Work { key, tokens, .. } = work;
            notes.add(format!(
                "{key} is uncovered at {tokens} tokens: its table has no row near that, so the cost model chooses"
            ));
        }
        Ok(nearest)
    }

    fn load(&self, notes: &Notes) -> Result<HashMap<OpKey, Vec<Entry>>> {
        if let Some(folder) = self.named.as_ref().filter(|folder| !folder.is_dir()) {
            notes.add(format!("there is no folder of tables at {}", folder.display()));
        }
        let (own, others): (Vec<_>, Vec<_>) = self.files().into_iter().partition(|file| file.id.same(&self.id));
        let mut entries: HashMap<_, Vec<_>> = HashMap::new();
        for file in own {
            let (table, lines) = file.read()?;
            if let Some(why) = file.misplaced(&table) {
                notes.add(format!("not using {}: {why}", file.name()));
                continue;
            }
            let mut rows: Vec<_> = table.rows.into_iter().zip(lines).collect();
            rows.sort_by_key(|(row, _)| std::cmp::Reverse(row.tokens));
            for (row, line) in rows {
                if !(self.ops.is_empty() || row.key.is_file() || self.ops.contains(&row.key.op.as_str())) {
                    let (file, op, ops) = (file.name(), &row.key.op, self.ops.join(", "));
                    notes.add(format!("{file}:{line}: not using the row: there is no op `{op}`; the ops are {ops}"));
                }
                entries.entry(row.key.clone()).or_default().push(Entry { row, file: file.name(), line });
            }
        }
        for file in others.iter().filter(|file| file.id.arch.eq_ignore_ascii_case(&self.id.arch)) {
            let stale = !file.id.toolchain.eq_ignore_ascii_case(&self.id.toolchain);
            let this_device = TableId { toolchain: self.id.toolchain.clone(), ..file.id.clone() }.same(&self.id);
            // The user did not ask for a built-in table, so it is news only where it would have been the one.
            let news =
                if file.built_in.is_some() { this_device && entries.is_empty() } else { stale || entries.is_empty() };
            if let Some(why) = self.mismatch(&file.id).filter(|_| news) {
                notes.add(format!("not using {}: {why}", file.name()));
            }
        }
        Ok(entries)
    }

    fn mismatch(&self, id: &TableId) -> Option<String> {
        let pairs = [("architecture", &id.arch, &self.id.arch), ("toolchain", &id.toolchain, &self.id.toolchain)];
        let differing = pairs.into_iter().find(|(_, its, ours)| !its.eq_ignore_ascii_case(ours));
        let (what, its, ours) = differing.unwrap_or(("device", &id.device, &self.id.device));
        (!id.same(&self.id)).then(|| format!("it is for the {what} {its}, and this is {ours}"))
    }

    fn files(&self) -> Vec<File> {
        let inside = |folder: PathBuf| {
            let entries = fs::read_dir(folder).into_iter().flatten().flatten();
            let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
            paths.sort();
            paths
        };
        let on_disk = self.folders.iter().cloned().flat_map(inside).flat_map(inside).flat_map(inside);
        let built_in = self.built_in.iter().map(|&(path, text)| (Path::new("tuning-tables").join(path), Some(text)));
        on_disk.map(|path| (path, None)).chain(built_in).filter_map(|(path, text)| File::at(path, text)).collect()
    }
}

impl File {
    fn at(path: PathBuf, built_in: Option<&'static str>) -> Option<File> {
        let device = path.file_stem()?.to_str().filter(|stem| !stem.starts_with('.'))?.to_owned();
        let mut folders = path.iter().rev().skip(1).map(|part| part.to_string_lossy().into_owned());
        let id = TableId { toolchain: folders.next()?, arch: folders.next()?, device };
        path.extension()?.eq_ignore_ascii_case("toml").then_some(File { id, path, built_in })
    }

    fn name(&self) -> String {
        format!("{}{}", self.path.display(), if self.built_in.is_some() { " (built in)" } else { "" })
    }

    fn read(&self) -> Result<(Table, Vec<usize>)> {
        match self.built_in {
            Some(text) => format::parse(&self.name(), text),
            None => format::parse(&self.name(), &read_table(&self.path)?),
        }
    }

    fn misplaced(&self, table: &Table) -> Option<String> {
        let TableId { arch, toolchain, device } = &table.id;
        (!table.id.same(&self.id))
            .then(|| format!("its contents are for {device} with {arch}/{toolchain}, and its path says otherwise"))
    }
}

impl Entry {
    pub fn place(&self) -> String {
        format!("{}:{}", self.file, self.line)
    }

    /// The schedule that the row has for each of the work's kernels.
    pub fn schedules(&self, work: &Work) -> Result<Vec<Option<Schedule>>> {
        // A row for a nearby bucket may have a kernel that this one does without, but not one of no source.
        let exists = |name: &str| work.kernels.iter().any(|kernel| kernel.source.module().signature(name).is_ok());
        if let Some(name) = self.row.schedules.keys().find(|name| !exists(name)) {
            return Err(Error::Input(format!("`{}` has no kernel `{name}`", work.key.op)));
        }
        let own = work.kernels.iter().map(|kernel| self.row.schedules.get(&kernel.name).map(|it| kernel.canonical(it)));
        own.map(Option::transpose).collect()
    }
}
