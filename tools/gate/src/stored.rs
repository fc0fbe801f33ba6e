//! What baselines and records have in common as files: JSON with a version.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use std::path::Path;
use tilewright_jit::{Error, read_text};

const LARGEST_FILE: usize = 64 << 20;

/// Reads a text file, dropping any byte order mark.
pub fn text(path: &Path, limit: usize) -> Result<String, Error> {
    Ok(read_text(path, limit)?.trim_start_matches('\u{feff}').to_owned())
}

pub fn read<T: DeserializeOwned>(path: &Path, what: &str, version: u32) -> Result<T, Error> {
    parse(&text(path, LARGEST_FILE)?, what, version).map_err(|error| error.within(path.display()))
}

pub fn parse<T: DeserializeOwned>(text: &str, what: &str, version: u32) -> Result<T, Error> {
    /// Read the version first, because another version may differ in everything else.
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let bad = |error| Error::Input(format!("not a {what}: {error}"));
    match serde_json::from_str::<Versioned>(text).map_err(bad)?.version {
        found if found == version => serde_json::from_str(text).map_err(bad),
        found => Err(Error::Input(format!("it is a {what} of version {found}, and this Tilewright reads {version}"))),
    }
}

pub fn sha256(text: &str) -> String {
    Sha256::digest(text).iter().map(|byte| format!("{byte:02x}")).collect()
}
