//! An imported tuning file of another library: a shape, token counts, and a first candidate for each count.
//!
//! None of it has been measured here, so it is not a table, and is never used at run time. Each import is a file under
//! `imported/` in a folder of tables.

mod triton;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use tilewright_jit::{Choice, Error, OpKey, TableId, read_text, write_atomically};
use tilewright_ops::{Op, Settings};

const VERSION: u32 = 1;
const FOLDER: &str = "imported";
/// The largest file that is read, of either kind. SGLang's are a few thousand bytes.
const MAX_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Import {
    version: u32,
    /// The name of the file that it was made from.
    pub from: String,
    pub device: String,
    pub op: String,
    /// If set, it applies only to kernels whose names contain this word.
    pub(crate) only: Option<String>,
    /// Its `dtype`, if that is not one of our formats.
    pub foreign_format: Option<String>,
    /// The settings from the file's name.
    pub shape: BTreeMap<String, String>,
    /// The settings that the user added.
    #[serde(default)]
    set: BTreeMap<String, String>,
    /// Each token count, and its config as `--schedule` takes it.
    configs: Vec<(u32, String)>,
}

impl Import {
    /// Reads a tuning file of SGLang's or vLLM's. `settings` supply what its name leaves out.
    pub fn read(path: &Path, settings: &Settings) -> Result<Import, Error> {
        let (name, text) = (path.file_name().unwrap_or_default().to_string_lossy(), read_text(path, MAX_BYTES)?);
        let mut import = triton::parse(&name, &text).map_err(|why| Error::Input(why).within(path.display()))?;
        let is_missing =
            |key: &str| !import.shape.contains_key(key) && (import.op == "moe" || !MOE_ONLY.contains(&key));
        import.set =
            settings.iter().filter(|(key, _)| is_missing(key)).map(|(key, it)| (key.into(), it.into())).collect();
        // Build the op with placeholders, so that a bad setting fails now and not when it is tuned.
        let stand_ins =
            import.missing().into_iter().map(|key| (key.into(), if key == "format" { "bf16" } else { "128" }.into()));
        let set = import.set.clone().into_iter().chain(stand_ins).collect();
        Import { set, ..import.clone() }.op_at(1).map_err(|error| error.within(path.display()))?;
        Ok(import)
    }

    /// Whether a file's name is that of a tuning file.
    pub fn is_named(name: &str) -> bool {
        triton::fields(name).is_some()
    }

    /// Writes the import, and returns its path. Importing the same file again replaces it.
    pub fn write(&self, tables: &Path) -> Result<PathBuf, Error> {
        let digest = Sha256::digest(format!("{} {:?}", self.from, self.configs));
        let hash: String = digest[..4].iter().map(|byte| format!("{byte:02x}")).collect();
        let sizes: Vec<_> = self.shape.values().map(String::as_str).collect();
        let path = tables.join(FOLDER).join(format!("{}-{}-{hash}.toml", self.op, sizes.join("-")));
        let unusable =
            |error: &dyn std::fmt::Display| Error::Input(format!("cannot write {}: {error}", path.display()));
        let text = toml::to_string(self).map_err(|error| unusable(&error))?;
        let written = fs::create_dir_all(tables.join(FOLDER)).and_then(|()| write_atomically(&path, text.as_bytes()));
        written.map_err(|error| unusable(&error))?;
        Ok(path)
    }

    /// All that were imported into a folder of tables.
    pub fn all_in(tables: &Path) -> Result<Vec<Import>, Error> {
        let entries = fs::read_dir(tables.join(FOLDER)).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut paths: Vec<_> = entries.filter(|path| path.extension().is_some_and(|it| it == "toml")).collect();
        paths.sort();
        let read =
            |path: PathBuf| Import::parse(&read_text(&path, MAX_BYTES)?).map_err(|error| error.within(path.display()));
        paths.into_iter().map(read).collect()
    }

    fn parse(text: &str) -> Result<Import, Error> {
        let import: Import = toml::from_str(text).map_err(|error| Error::Input(error.to_string()))?;
        if import.version != VERSION {
            return Err(Error::Input(format!(
                "it has format version {}, and this program reads {VERSION}",
                import.version
            )));
        }
        import.configs.iter().try_for_each(|(_, config)| Choice::parse(config).map(drop))?;
        Ok(import)
    }

    /// The settings that its op still lacks.
    pub fn missing(&self) -> Vec<&'static str> {
        let needed: &[_] = if self.op == "moe" { &["hidden", "top_k", "format"] } else { &["format"] };
        needed.iter().copied().filter(|&key| !self.shape.contains_key(key) && !self.set.contains_key(key)).collect()
    }

    pub fn tokens(&self) -> Vec<u32> {
        self.configs.iter().map(|(tokens, _)| *tokens).collect()
    }

    pub fn op_at(&self, tokens: u32) -> Result<Op, Error> {
        let settings = self.shape.iter().chain(&self.set).fold(Settings::default(), |all, (key, it)| all.with(key, it));
        Op::new(&self.op, &settings.with("tokens", tokens))
    }

    pub(crate) fn configs(&self) -> impl Iterator<Item = (u32, Vec<(String, u32)>)> {
        let fields = |config| if let Ok(Choice::Flag(fields)) = Choice::parse(config) { fields } else { Vec::new() };
        self.configs.iter().map(move |(tokens, config)| (*tokens, fields(config)))
    }

    /// Whether an op matches all the settings in the file's name. One file serves both bf16 and f16.
    pub(crate) fn suits(&self, key: &OpKey) -> bool {
        let has = |(name, value): (&String, &String)| {
            key.shape.get(name).is_some_and(|own| own == value || (own.as_str(), value.as_str()) == ("f16", "bf16"))
        };
        self.op == key.op && self.shape.iter().all(has)
    }

    pub(crate) fn is_for(&self, id: &TableId) -> bool {
        TableId { device: self.device.clone(), ..id.clone() }.same(id)
    }
}

/// Settings that apply only to MoE layers, in case a folder also holds files for GEMMs.
const MOE_ONLY: [&str; 4] = ["hidden", "top_k", "activation", "shared_experts"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read_and_written_back_as_it_is() {
        let text = include_str!("import-v1.toml");
        let import = Import::parse(text).unwrap();
        let op = import.op_at(import.tokens()[1]).unwrap();
        let key = "moe activation=swiglu experts=8 format=fp8_block hidden=256 intermediate=128 top_k=2";
        assert_eq!((op.key().to_string(), op.tokens()), (key.into(), 16));
        assert_eq!(toml::to_string(&import).unwrap(), text);
        assert!(Import::parse(&text.replace("version = 1", "version = 2")).is_err());
    }
}
