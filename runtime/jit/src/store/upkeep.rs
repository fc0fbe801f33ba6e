//! Listing the cache, clearing it, and keeping it within its limit by evicting the least recently used entries.
//!
//! Only files that are named as entries are ever removed, so a folder that holds other things too loses none of them.

use super::{Key, Store, VERSION};
use crate::atomic::{UNFINISHED, write_atomically};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

const DEFAULT_LIMIT: u64 = 2 << 30;
/// The file that overrides the size limit, in bytes, for every process that uses the folder.
const LIMIT: &str = "limit";
/// The expected number of sweeps for each limit's worth of bytes written. A sweep trims the cache to 7/8 of the limit.
const SWEEPS: u64 = 64;
/// A file that has been unfinished for this long was left by a process that died.
const ABANDONED: Duration = Duration::from_secs(600);

/// One entry, as `cache list` shows it.
#[derive(Clone, Debug)]
pub struct Stored {
    pub key: String,
    /// `binaries` or `choices`.
    pub kind: String,
    /// The kernel's name, if the entry is a binary.
    pub kernel: Option<String>,
    pub bytes: u64,
    pub used: SystemTime,
    pub is_damaged: bool,
}

struct File {
    path: PathBuf,
    /// `None` for an abandoned file.
    key: Option<Key>,
    bytes: u64,
    used: SystemTime,
}

impl Store {
    /// The size limit, in bytes.
    pub fn limit(&self) -> u64 {
        let text = fs::read_to_string(self.folder.join(VERSION).join(LIMIT));
        text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(DEFAULT_LIMIT)
    }

    /// Sets the size limit, and evicts down to it at once.
    pub fn set_limit(&self, bytes: u64) -> io::Result<()> {
        fs::create_dir_all(self.folder.join(VERSION))?;
        write_atomically(&self.folder.join(VERSION).join(LIMIT), format!("{bytes}\n").as_bytes())?;
        self.sweep(bytes).map(drop)
    }

    /// The entries, most recently used first. Each is read and checked.
    pub fn list(&self) -> Vec<Stored> {
        let stored = self.files().into_iter().filter_map(|File { path, key, bytes, used }| {
            let (key, kind) = (key?, path.parent()?.file_name()?.to_str()?.to_owned());
            let record = fs::read(&path).ok().and_then(|entry| super::unpack::<Value>(key, &entry));
            let parts = record.iter().filter_map(|(record, _)| record.as_array()).flatten();
            let kernel = parts.filter_map(|part| part["kernel"].as_str()).next().map(str::to_owned);
            Some(Stored { key: key.to_string(), kind, kernel, bytes, used, is_damaged: record.is_none() })
        });
        stored.collect()
    }

    /// Removes every entry, and gives how many there were and their bytes.
    pub fn clear(&self) -> io::Result<(usize, u64)> {
        self.sweep(0)
    }

    /// Sweeps with a probability proportional to the entry's size, using its key as the random number. Measuring the
    /// folder on every write would be slow, and processes share no count of what they have written.
    pub(super) fn after_writing(&self, key: Key, bytes: usize) {
        let (limit, ticket) = (self.limit(), u64::from_le_bytes(std::array::from_fn(|place| key.0[place])));
        if ticket % (limit / SWEEPS).max(1) < bytes as u64 {
            // A file that cannot be removed is another user's, and costs only space.
            let _ = self.sweep(limit);
        }
    }

    fn sweep(&self, limit: u64) -> io::Result<(usize, u64)> {
        let (mut kept, mut removed, mut failure) = (0, (0, 0), None);
        for file in self.files() {
            kept += file.bytes;
            if file.key.is_none() || kept >= limit - limit / 8 {
                match fs::remove_file(&file.path) {
                    Ok(()) => removed = (removed.0 + 1, removed.1 + file.bytes),
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    Err(error) => failure = Some(error),
                }
            }
        }
        failure.map_or(Ok(removed), Err)
    }

    /// The cache's files, most recently used first.
    fn files(&self) -> Vec<File> {
        let inside = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
        let file = |entry: fs::DirEntry| {
            let (name, metadata) = (entry.file_name().into_string().ok()?, entry.metadata().ok()?);
            let (key, used) = (Key::parse(&name), metadata.modified().ok()?);
            let is_abandoned = name.starts_with(UNFINISHED) && used.elapsed().is_ok_and(|age| age > ABANDONED);
            let is_ours = metadata.is_file() && (key.is_some() || is_abandoned);
            is_ours.then(|| File { path: entry.path(), key, bytes: metadata.len(), used })
        };
        let mut files: Vec<_> =
            inside(&self.folder.join(VERSION)).flat_map(|kind| inside(&kind.path())).filter_map(file).collect();
        files.sort_by_key(|file| std::cmp::Reverse(file.used));
        files
    }
}
