//! The cache on disk. An entry is either complete and valid, or absent.
//!
//! An entry is published by renaming, so there are no locks for a dead process to hold, and racing writers of one
//! key write the same bytes. It starts with a SHA-256 of its key and contents, and a damaged one reads as absent.

mod upkeep;

pub use upkeep::Stored;

use crate::Options;
use crate::atomic::replace;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fmt, fs};

/// The subfolder for this entry format. A change of format needs a new one.
const VERSION: &str = "v1";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key([u8; 32]);

impl Key {
    /// Each part is hashed with its length, so no two lists have the same input.
    pub fn of(parts: &[impl AsRef<[u8]>]) -> Key {
        let mut hasher = Sha256::new();
        for part in parts.iter().map(AsRef::as_ref) {
            hasher.update((part.len() as u64).to_le_bytes());
            hasher.update(part);
        }
        Key(hasher.finalize().into())
    }

    fn parse(text: &str) -> Option<Key> {
        let bytes = (0..text.len()).step_by(2).map(|at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok());
        bytes.collect::<Option<Vec<_>>>()?.try_into().ok().map(Key)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// A folder of entries, which any number of processes may share.
pub struct Store {
    folder: PathBuf,
}

impl Store {
    /// The folder that the options name, or else the user's.
    pub fn of(options: &Options) -> Option<Store> {
        let users = || Some(dirs::cache_dir().filter(|_| !options.isolated)?.join("tilewright"));
        Some(Store { folder: options.cache.clone().or_else(users)? })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    fn path(&self, kind: &str, key: Key) -> PathBuf {
        self.folder.join(VERSION).join(kind).join(key.to_string())
    }

    /// An entry's record, which is a line of JSON, and the bytes after it.
    pub(crate) fn read<T: DeserializeOwned>(&self, kind: &str, key: Key) -> Option<(T, Vec<u8>)> {
        let (mut file, mut entry) = (fs::File::open(self.path(kind, key)).ok()?, Vec::new());
        file.read_to_end(&mut entry).ok()?;
        // Record the time of last use, for eviction. This fails in a read-only cache, which evicts nothing anyway.
        let _ = file.set_modified(SystemTime::now());
        unpack(key, &entry)
    }

    pub(crate) fn write(&self, kind: &str, key: Key, record: &impl Serialize, bytes: &[u8]) -> io::Result<()> {
        let contents = [&serde_json::to_vec(record)?, b"\n".as_slice(), bytes].concat();
        let entry = [&Key::of(&[key.0.as_slice(), &contents]).0, contents.as_slice()].concat();
        fs::create_dir_all(self.folder.join(VERSION).join(kind))?;
        replace(&self.path(kind, key), |file| file.write_all(&entry))?;
        self.after_writing(key, entry.len());
        Ok(())
    }
}

fn unpack<T: DeserializeOwned>(key: Key, entry: &[u8]) -> Option<(T, Vec<u8>)> {
    let (checksum, contents) = entry.split_first_chunk()?;
    if Key(*checksum) != Key::of(&[&key.0, contents]) {
        return None;
    }
    let (record, bytes) = contents.split_at(contents.iter().position(|&byte| byte == b'\n')?);
    Some((serde_json::from_slice(record).ok()?, bytes[1..].to_vec()))
}
