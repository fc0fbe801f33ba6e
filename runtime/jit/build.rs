//! Embeds `tuning-tables/`, and fingerprints this crate and the cost model, so that no cached choice outlives them.

use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// All files under `folder`, in order.
fn files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    println!("cargo::rerun-if-changed={}", folder.display());
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() { found.extend(files(&path)?) } else { found.push(path) }
    }
    found.sort();
    Ok(found)
}

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    for path in [files(Path::new("src"))?, files(Path::new("../../compiler/cost/src"))?].concat() {
        fs::read(path)?.hash(&mut hasher);
    }
    println!("cargo::rustc-env=TILEWRIGHT_JIT_SOURCES={:016x}", hasher.finish());

    let root = Path::new("../../tuning-tables");
    let mut list = String::from("&[\n");
    for path in files(root)?.iter().filter(|path| path.extension().is_some_and(|extension| extension == "toml")) {
        let name = path.strip_prefix(root).map_err(io::Error::other)?;
        writeln!(list, "({name:?}, {:?}),", fs::read_to_string(path)?).map_err(io::Error::other)?;
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    fs::write(out.join("tables.rs"), list + "]")
}
