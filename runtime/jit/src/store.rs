//! The cache on disk: entries that are whole and right, or absent.
//!
//! An entry is published by renaming, so there are no locks for a dead process to hold, and racing writers of one
//! key write the same bytes. It starts with a SHA-256 of its key and contents, and a damaged one reads as absent.

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

/// The folder of this layout of entries. A change of layout takes a new one.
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
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

pub struct Store {
    pub folder: PathBuf,
}

impl Store {
    fn path(&self, kind: &str, key: Key) -> PathBuf {
        self.folder.join(VERSION).join(kind).join(key.to_string())
    }

    /// An entry's record, which is a line of JSON, and the bytes after it.
    pub fn read<T: DeserializeOwned>(&self, kind: &str, key: Key) -> Option<(T, Vec<u8>)> {
        let entry = fs::read(self.path(kind, key)).ok()?;
        let (checksum, contents) = entry.split_first_chunk()?;
        if Key(*checksum) != Key::of(&[&key.0, contents]) {
            return None;
        }
        let (record, bytes) = contents.split_at(contents.iter().position(|&byte| byte == b'\n')?);
        Some((serde_json::from_slice(record).ok()?, bytes[1..].to_vec()))
    }

    pub fn write(&self, kind: &str, key: Key, record: &impl Serialize, bytes: &[u8]) -> io::Result<()> {
        let contents = [&serde_json::to_vec(record)?, b"\n".as_slice(), bytes].concat();
        let checksum = Key::of(&[key.0.as_slice(), &contents]);
        fs::create_dir_all(self.folder.join(VERSION).join(kind))?;
        replace(&self.path(kind, key), |file| file.write_all(&[&checksum.0, contents.as_slice()].concat()))
    }
}

/// Writes a file so that readers, and a crash, leave all of the old contents or all of the new.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A link is followed, and a device or a pipe is written to, never replaced.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    if fs::metadata(&path).is_ok_and(|metadata| !metadata.is_file()) {
        return fs::write(path, bytes);
    }
    replace(&path, |file| file.write_all(bytes).and_then(|()| file.sync_all()))
}

fn replace(path: &Path, write: impl FnOnce(&mut fs::File) -> io::Result<()>) -> io::Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // As for any new file, the umask decides who may read it.
    let mut file = tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder)?;
    write(file.as_file_mut())?;
    file.persist(path).map(drop).map_err(|error| error.error)
}
