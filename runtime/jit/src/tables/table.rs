//! A table, and its file.

use super::Row;
use crate::error::Result;
use crate::source::read_text;
use crate::{Error, write_atomically};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

/// Room for some hundred thousand rows.
const MAX_TABLE_BYTES: usize = 64 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableId {
    pub arch: String,
    pub toolchain: String,
    /// The device's name.
    pub device: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub id: TableId,
    pub rows: Vec<Row>,
}

impl TableId {
    /// `dir/<arch>/<toolchain>/<device>.toml`. Names that differ only in letter case or punctuation give the same path.
    pub fn path(&self, dir: &Path) -> PathBuf {
        dir.join(slug(&self.arch, "_")).join(slug(&self.toolchain, ".")).join(slug(&self.device, "") + ".toml")
    }

    pub fn same(&self, other: &TableId) -> bool {
        self.path(Path::new("")) == other.path(Path::new(""))
    }

    /// Whether the two differ in their toolchains at most.
    pub fn same_device(&self, other: &TableId) -> bool {
        TableId { toolchain: other.toolchain.clone(), ..self.clone() }.same(other)
    }
}

/// The name as lower-case words joined by hyphens, keeping the characters of `kept`. The result is always one safe path
/// component.
fn slug(name: &str, kept: &str) -> String {
    let name = name.to_ascii_lowercase().replace("(r)", "").replace("(tm)", "");
    let words = name.split(|c: char| !c.is_ascii_alphanumeric() && !kept.contains(c));
    let words: Vec<_> = words.filter(|word| word.contains(|c: char| c.is_ascii_alphanumeric())).collect();
    if words.is_empty() { "unnamed".into() } else { words.join("-") }
}

impl Table {
    pub fn read(path: &Path) -> Result<Table> {
        Table::parse(&path.display().to_string(), &read_table(path)?)
    }

    /// Merges its rows into its file under `dir`, replacing those for the same shape and bucket, and returns the path.
    /// A file that cannot be parsed is left unchanged.
    pub fn merge_into(&self, dir: &Path) -> Result<PathBuf> {
        self.merge_where(dir, |_, _| true)
    }

    /// As [`Table::merge_into`], but a row takes an old one's place only if `is_better(new, old)`.
    pub fn merge_where(&self, dir: &Path, is_better: impl Fn(&Row, &Row) -> bool) -> Result<PathBuf> {
        let path = self.id.path(dir);
        let folder = path.parent().unwrap_or(dir);
        let unusable = |error| Error::Input(format!("cannot write {}: {error}", path.display()));
        fs::create_dir_all(folder).map_err(unusable)?;
        // The OS releases the lock if its holder dies. On a file system without locks, the write is still atomic.
        let lock = File::open(folder).map_err(unusable)?;
        let _ = lock.lock();

        let empty = Table { id: self.id.clone(), rows: Vec::new() };
        let old_text = if path.exists() { read_table(&path)? } else { empty.to_toml() };
        let old = Table::parse(&path.display().to_string(), &old_text)?;
        if !old.id.same(&self.id) {
            let TableId { arch, toolchain, device } = old.id;
            let path = path.display();
            return Err(Error::Input(format!("{path} is for {device} with {arch}/{toolchain}; move or remove it")));
        }
        let mut rows: BTreeMap<_, _> = old.rows.iter().map(|row| (row.identity(), row)).collect();
        for row in &self.rows {
            if rows.get(&row.identity()).is_none_or(|old| is_better(row, old)) {
                rows.insert(row.identity(), row);
            }
        }
        let merged = Table { id: old.id.clone(), rows: rows.into_values().cloned().collect() };
        // Parse before writing: one unreadable row would make the whole table unusable.
        let text = merged.to_toml_over(&old, &old_text);
        Table::parse(&path.display().to_string(), &text)?;
        write_atomically(&path, text.as_bytes()).map_err(unusable)?;
        Ok(path)
    }
}

pub(super) fn read_table(path: &Path) -> Result<String> {
    read_text(path, MAX_TABLE_BYTES)
}
