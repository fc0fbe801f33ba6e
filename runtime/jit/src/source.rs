//! A parsed `.tile` file with the hash of its text.

use crate::Error;
use crate::error::Result;
use crate::store::Key;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use tilewright_dsl::{MAX_SOURCE_BYTES, Module, library};

#[derive(Clone, Debug)]
pub struct Source {
    module: Module,
    hash: Arc<str>,
    /// The path for line information in profilers. The library's files have none.
    pub(crate) path: Option<Arc<str>>,
}

impl Source {
    fn new(module: Module) -> Source {
        Source { hash: Key::of(&[&[module.text()], module.imports()].concat()).to_string().into(), module, path: None }
    }

    /// One of the kernel library's files, as `gemm`.
    ///
    /// # Panics
    /// If there is no such file.
    pub fn library(name: &str) -> Source {
        static SOURCES: OnceLock<Vec<(&str, OnceLock<Source>)>> = OnceLock::new();
        let sources = SOURCES.get_or_init(|| library::names().map(|name| (name, OnceLock::new())).collect());
        let found = sources.iter().find(|(own, _)| *own == name).zip(library::module(name));
        let ((_, source), module) = found.unwrap_or_else(|| panic!("the library has no `{name}`"));
        source.get_or_init(|| Source::new(module.clone())).clone()
    }

    pub fn parse(file_name: &str, text: &str) -> Result<Source> {
        let path = std::path::absolute(file_name).ok().map(|path| path.display().to_string().into());
        Ok(Source { path, ..Source::new(Module::parse(file_name, text)?) })
    }

    pub fn read(path: &Path) -> Result<Source> {
        Source::parse(&path.display().to_string(), &read_text(path, MAX_SOURCE_BYTES)?)
    }

    pub fn module(&self) -> &Module {
        &self.module
    }

    /// The SHA-256 of the text and its imports, in hexadecimal. Line endings do not affect it.
    pub fn hash(&self) -> &str {
        &self.hash
    }
}

/// Reads a UTF-8 file. Fails, without reading on, if it is longer than `limit` bytes.
pub fn read_text(path: &Path, limit: usize) -> Result<String> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let read = File::open(path).and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes));
    if read.map_err(|error| Error::Input(format!("cannot read {name}: {error}")))? > limit {
        return Err(Error::Input(format!("{name} is larger than the limit of {} MiB ({limit} bytes)", limit >> 20)));
    }
    String::from_utf8(bytes).map_err(|error| {
        let line = error.as_bytes()[..error.utf8_error().valid_up_to()].split(|&byte| byte == b'\n').count();
        Error::Input(format!("{name}:{line}: the file is not UTF-8 text"))
    })
}
