//! Fingerprints the sources that turn a kernel's text into a binary, so that no cache outlives its compiler, and
//! links lld.

mod lld;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{fs, io};

const SOURCES: [&str; 5] = ["../../kernels-dsl/src", "../../kernels-dsl/kernels", "../ir/src", "../passes/src", "src"];

fn absorb(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    path.hash(hasher);
    if !path.is_dir() {
        fs::read(path)?.hash(hasher);
        return Ok(());
    }
    let mut entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    entries.sort();
    entries.iter().try_for_each(|entry| absorb(entry, hasher))
}

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    for source in SOURCES {
        println!("cargo::rerun-if-changed={source}");
        absorb(Path::new(source), &mut hasher)?;
    }
    println!("cargo::rustc-env=TILEWRIGHT_SOURCES={:016x}", hasher.finish());
    lld::build()
}
