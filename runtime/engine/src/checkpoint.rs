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
use tilewright_ir::Elem;

const INDEX: &str = "model.safetensors.index.json";

pub(crate) struct Checkpoint {
    /// The single file, or the index.
    path: PathBuf,
    tensors: BTreeMap<String, Stored>,
}

/// Where a tensor lies.
#[derive(Clone)]
pub(crate) struct Stored {
    pub file: MappedFile,
    pub range: Range<usize>,
    pub shape: Vec<usize>,
    dtype: Dtype,
    path: PathBuf,
}

impl Checkpoint {
    pub fn open(files: &ModelFiles) -> Result<Checkpoint, Error> {
        let path = files.require(&["model.safetensors", INDEX], &["generation_config.json"])?;
        let mut checkpoint = Checkpoint { path: path.clone(), tensors: BTreeMap::new() };
        if path.ends_with(INDEX) {
            for shard in shard_names(&path)? {
                checkpoint.add(&files.require(&[&shard], &[])?)?;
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
            let stored =
                Stored { file: file.clone(), range, shape: info.shape.clone(), dtype: info.dtype, path: path.into() };
            if let Some(other) = self.tensors.insert(name.clone(), stored) {
                return Err(bad_file(path, format!("tensor {name} is in {} too", other.path.display())));
            }
        }
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// The type of a tensor, which must be one that the kernels take.
    pub fn elem(&self, name: &str) -> Result<Elem, Error> {
        let stored = self.tensors.get(name).ok_or_else(|| bad_file(&self.path, format!("tensor {name} is missing")))?;
        match stored.dtype {
            Dtype::BF16 => Ok(Elem::Bf16),
            Dtype::F16 => Ok(Elem::F16),
            other => Err(bad_file(&stored.path, format!("tensor {name} is {other}; expected BF16 or F16"))),
        }
    }

    /// Removes the tensor that has one of `names`, after checking its type and shape.
    pub fn take(&mut self, names: &[String], elem: Elem, shape: &[usize]) -> Result<Stored, Error> {
        let name = names.iter().find(|name| self.has(name)).unwrap_or(&names[0]);
        let found = self.elem(name)?;
        let stored = self.tensors.remove(name).expect("it has a type");
        if found != elem {
            return Err(bad_file(
                &stored.path,
                format!("tensor {name} is {found}; expected {elem}, as the embeddings are"),
            ));
        }
        if stored.shape != shape {
            let why = format!("tensor {name} has shape {:?}; config.json implies {shape:?}", stored.shape);
            return Err(bad_file(&stored.path, why));
        }
        Ok(stored)
    }

    /// Refuses a tensor that was not taken: without it, the model would not be the one that was saved.
    pub fn finish(self) -> Result<(), Error> {
        // Old checkpoints hold the rotary frequencies, which follow from the config.
        match self.tensors.iter().find(|(name, _)| !name.ends_with("rotary_emb.inv_freq")) {
            Some((name, stored)) => Err(bad_file(
                &stored.path,
                format!("tensor {name} has no place in the model that config.json describes"),
            )),
            None => Ok(()),
        }
    }
}

fn shard_names(index: &Path) -> Result<BTreeSet<String>, Error> {
    let Some(Value::Object(map)) = read_object(index)?.remove("weight_map") else {
        return Err(bad_file(index, "expected a weight_map, from tensor names to file names"));
    };
    map.into_iter()
        .map(|(tensor, file)| match file {
            Value::String(name) if is_plain_name(&name) => Ok(name),
            _ => Err(bad_file(
                index,
                format!("tensor {tensor} is in {file}; expected the name of a file beside this one"),
            )),
        })
        .collect()
}
