//! The tensors of a checkpoint: one safetensors file, or shards with an index.
//!
//! Opening maps every file and checks its header against its length; no tensor is read until it is asked for.

use crate::files::{bad_file, is_plain_name, read_object};
use crate::{Error, ModelFiles};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use tilewright_device::MappedFile;

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub(crate) struct Checkpoint {
    /// The single file, or the index.
    path: PathBuf,
    tensors: BTreeMap<String, Stored>,
}

/// A tensor's location in a checkpoint file.
#[derive(Clone)]
pub(crate) struct Stored {
    pub file: MappedFile,
    pub range: Range<usize>,
    pub shape: Vec<usize>,
    pub dtype: Dtype,
    pub name: String,
    path: PathBuf,
}

impl Stored {
    /// An error whose message is "tensor NAME", followed by `what`.
    pub fn bad(&self, what: impl std::fmt::Display) -> Error {
        bad_file(&self.path, format!("tensor {} {what}", self.name))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.file.bytes()[self.range.clone()]
    }

    pub fn check_shape(&self, shape: &[usize]) -> Result<(), Error> {
        if self.shape == shape {
            return Ok(());
        }
        Err(self.bad(format!("has shape {:?}; config.json implies {shape:?}", self.shape)))
    }
}

impl Checkpoint {
    /// Whether all of it is on this machine.
    pub fn is_present(files: &ModelFiles) -> bool {
        let homes = || read_index(&files.present(INDEX)?).ok();
        let has_shards = |homes: BTreeMap<_, String>| {
            BTreeSet::from_iter(homes.values()).iter().all(|it| files.present(it).is_some())
        };
        files.present(SINGLE).is_some() || homes().is_some_and(has_shards)
    }

    pub fn open(files: &ModelFiles) -> Result<Checkpoint, Error> {
        let path = files.require(&[SINGLE, INDEX], &["generation_config.json"])?;
        let mut checkpoint = Checkpoint { path: path.clone(), tensors: BTreeMap::new() };
        if path.ends_with(INDEX) {
            let homes = read_index(&path)?;
            for shard in homes.values().collect::<BTreeSet<_>>() {
                checkpoint.add(&files.require(&[shard], &[])?)?;
            }
            if let Some((name, shard)) = homes.iter().find(|(name, _)| !checkpoint.has(name)) {
                return Err(bad_file(&path, format!("tensor {name} should be in {shard}, and is not")));
            }
        } else {
            checkpoint.add(&path)?;
        }
        Ok(checkpoint)
    }

    fn add(&mut self, path: &Path) -> Result<(), Error> {
        let file = MappedFile::open(path).map_err(|error| bad_file(path, error))?;
        let (header, metadata) = SafeTensors::read_metadata(file.bytes()).map_err(|error| {
            let length = file.bytes().len();
            let why = match error {
                _ if file.bytes().starts_with(b"version https://git-lfs") => {
                    "this is a Git LFS pointer, not the weights: run `git lfs pull`".into()
                }
                SafeTensorError::HeaderTooSmall
                | SafeTensorError::InvalidHeaderLength
                | SafeTensorError::MetadataIncompleteBuffer => {
                    format!("the file is cut short or damaged: its {length} bytes are not what its header describes")
                }
                _ => format!("not a safetensors file: {error}"),
            };
            bad_file(path, why)
        })?;
        let data = size_of::<u64>() + header;
        for (name, info) in metadata.tensors() {
            let range = data + info.data_offsets.0..data + info.data_offsets.1;
            let (shape, dtype) = (info.shape.clone(), info.dtype);
            let stored = Stored { file: file.clone(), range, shape, dtype, name: name.clone(), path: path.into() };
            if let Some(other) = self.tensors.insert(name.clone(), stored) {
                return Err(bad_file(path, format!("tensor {name} is in {} too", other.path.display())));
            }
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<&Stored> {
        self.tensors.get(name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn all(&self) -> impl Iterator<Item = &Stored> {
        self.tensors.values()
    }

    pub fn missing(&self, spellings: &[String]) -> Error {
        bad_file(&self.path, format!("tensor {} is missing", spellings.join(" or ")))
    }
}

/// Each tensor's file.
fn read_index(index: &Path) -> Result<BTreeMap<String, String>, Error> {
    let Some(Value::Object(map)) = read_object(index)?.remove("weight_map") else {
        return Err(bad_file(index, "expected a weight_map, from tensor names to file names"));
    };
    map.into_iter()
        .map(|(tensor, file)| match file {
            Value::String(name) if is_plain_name(&name) => Ok((tensor, name)),
            _ => Err(bad_file(
                index,
                format!("tensor {tensor} is in {file}; expected the name of a file beside this one"),
            )),
        })
        .collect()
}
