//! A table, and its file.

use crate::error::Result;
use crate::source::read_text;
use crate::{Error, OpKey, Work, bucket, write_atomically};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use tilewright_passes::Schedule;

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
pub struct Row {
    pub key: OpKey,
    /// The bucket that was measured.
    pub tokens: u32,
    /// By kernel. The model schedules any that is left out.
    pub schedules: BTreeMap<String, Schedule>,
    /// The op's time with these schedules, and with the model's.
    pub us: f64,
    pub default_us: f64,
    /// Against the reference.
    pub error: f64,
    /// The [`Work::source_hash`] and the version of the compiler that it was measured with.
    pub source: String,
    pub compiler: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub id: TableId,
    pub rows: Vec<Row>,
}

impl TableId {
    /// `dir/<arch>/<toolchain>/<device>.toml`. Names that differ only in letter case or punctuation are one.
    pub fn path(&self, dir: &Path) -> PathBuf {
        dir.join(slug(&self.arch, "_")).join(slug(&self.toolchain, ".")).join(slug(&self.device, "") + ".toml")
    }

    pub(super) fn same(&self, other: &TableId) -> bool {
        self.path(Path::new("")) == other.path(Path::new(""))
    }
}

/// Lower-case words, with the characters of `kept`, joined by hyphens: always one plain part of a path.
fn slug(name: &str, kept: &str) -> String {
    let name = name.to_ascii_lowercase().replace("(r)", "").replace("(tm)", "");
    let words = name.split(|c: char| !c.is_ascii_alphanumeric() && !kept.contains(c));
    let words: Vec<_> = words.filter(|word| word.contains(|c: char| c.is_ascii_alphanumeric())).collect();
    if words.is_empty() { "unnamed".into() } else { words.join("-") }
}

impl Row {
    /// `schedules` has one for each of the work's kernels.
    pub fn new(work: &Work, schedules: &[Schedule], us: f64, default_us: f64, error: f64) -> Row {
        let schedules = work.kernels.iter().map(|kernel| kernel.name.clone()).zip(schedules.iter().cloned()).collect();
        let (source, compiler) = (work.source_hash(), tilewright_codegen::COMPILER.to_owned());
        Row { key: work.key.clone(), tokens: work.tokens, schedules, us, default_us, error, source, compiler }
    }

    /// A table has one row for each of these.
    pub(super) fn identity(&self) -> (&OpKey, u32) {
        (&self.key, bucket(self.tokens))
    }
}

impl Table {
    pub fn read(path: &Path) -> Result<Table> {
        Table::parse(&path.display().to_string(), &read_table(path)?)
    }

    /// Adds its rows to its file under `dir`, in place of those for the same shape and bucket, and gives the path.
    /// A file that cannot be understood is left as it is.
    pub fn merge_into(&self, dir: &Path) -> Result<PathBuf> {
        let path = self.id.path(dir);
        let folder = path.parent().unwrap_or(dir);
        let unusable = |error| Error::Input(format!("cannot write {}: {error}", path.display()));
        fs::create_dir_all(folder).map_err(unusable)?;
        // The system drops the lock when its holder dies. A file system with no locks still gets whole files.
        let lock = File::open(folder).map_err(unusable)?;
        let _ = lock.lock();

        let old = if path.exists() { Table::read(&path)? } else { Table { id: self.id.clone(), rows: Vec::new() } };
        if !old.id.same(&self.id) {
            let TableId { arch, toolchain, device } = old.id;
            let path = path.display();
            return Err(Error::Input(format!("{path} is for {device} with {arch}/{toolchain}; move or remove it")));
        }
        let rows: BTreeMap<_, _> = old.rows.iter().chain(&self.rows).map(|row| (row.identity(), row)).collect();
        let merged = Table { id: self.id.clone(), rows: rows.into_values().cloned().collect() };
        // One row that cannot be read back would cost the user all the others.
        let text = merged.to_toml();
        Table::parse(&path.display().to_string(), &text)?;
        write_atomically(&path, text.as_bytes()).map_err(unusable)?;
        Ok(path)
    }
}

pub(super) fn read_table(path: &Path) -> Result<String> {
    read_text(path, MAX_TABLE_BYTES)
}
