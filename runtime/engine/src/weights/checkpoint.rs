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

const STATIC_INPUTS: Option<&str> = Some("the checkpoint's fixed scales for activations are not used");
const QUANTIZED_CACHE: Option<&str> =
    Some("the KV cache is not quantised, so the checkpoint's scales for it are not used");

/// Prefixes and suffixes of the names of tensors that the decoder ignores, each with a note for the user.
const SPARE: &[(&str, Option<&str>)] = &[
    // Old checkpoints hold the rotary frequencies, which follow from the config.
    ("rotary_emb.inv_freq", None),
    ("model.mtp.", Some("the checkpoint's layers for multi-token prediction are not used")),
    // These follow an underscore for stacked experts, and a dot for other linear layers.
    ("input_scale", STATIC_INPUTS),
    ("input_scale_2", STATIC_INPUTS),
    ("input_scale_ub", STATIC_INPUTS),
    ("input_global_scale", STATIC_INPUTS),
    ("input_zero_point", STATIC_INPUTS),
    ("activation_scale", STATIC_INPUTS),
    (".act_scale", STATIC_INPUTS),
    (".k_proj.output_scale", QUANTIZED_CACHE),
    (".v_proj.output_scale", QUANTIZED_CACHE),
    (".kv_scale", QUANTIZED_CACHE),
    (".k_scale", QUANTIZED_CACHE),
    (".v_scale", QUANTIZED_CACHE),
    (".k_zero_point", QUANTIZED_CACHE),
    (".v_zero_point", QUANTIZED_CACHE),
    // ModelOpt's offsets, which are subtracted from keys and values only while they are in the cache.
    (".k_proj.k_bias", QUANTIZED_CACHE),
    (".v_proj.v_bias", QUANTIZED_CACHE),
    // Scales and zero points for the outputs of other linear layers, for queries, and for attention's probabilities.
    ("output_scale", STATIC_INPUTS),
    ("output_zero_point", STATIC_INPUTS),
    (".q_scale", STATIC_INPUTS),
    (".q_zero_point", STATIC_INPUTS),
    (".prob_scale", STATIC_INPUTS),
];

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
    name: String,
    path: PathBuf,
}

impl Stored {
    /// An error whose message is "tensor NAME", followed by `what`.
    pub fn bad(&self, what: impl std::fmt::Display) -> Error {
        bad_file(&self.path, format!("tensor {} {what}", self.name))
    }

    pub fn check_shape(&self, shape: &[usize]) -> Result<(), Error> {
        if self.shape == shape {
            return Ok(());
        }
        Err(self.bad(format!("has shape {:?}; config.json implies {shape:?}", self.shape)))
    }
}

impl Checkpoint {
    /// Whether it is on this machine.
    pub fn is_present(files: &ModelFiles) -> bool {
        [SINGLE, INDEX].iter().any(|name| files.present(name).is_some())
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

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn has_shape(&self, name: &str, shape: &[usize]) -> bool {
        self.tensors.get(name).is_some_and(|stored| stored.shape == shape)
    }

    pub fn dtype(&self, name: &str) -> Result<Dtype, Error> {
        self.tensors.get(name).map(|stored| stored.dtype).ok_or_else(|| self.missing(&[name.into()]))
    }

    /// Removes and returns the first of these tensors that exists.
    pub fn take_any(&mut self, names: &[String]) -> Option<Stored> {
        names.iter().find_map(|name| self.tensors.remove(name))
    }

    pub fn take(&mut self, names: &[String]) -> Result<Stored, Error> {
        self.take_any(names).ok_or_else(|| self.missing(names))
    }

    pub fn missing(&self, spellings: &[String]) -> Error {
        bad_file(&self.path, format!("tensor {} is missing", spellings.join(" or ")))
    }

    /// Fails if a tensor was not used, because without it the model would not be the one that was saved. Returns notes
    /// for the user about the tensors that may be ignored.
    pub fn finish(self) -> Result<BTreeSet<&'static str>, Error> {
        let spare = |name: &str| {
            SPARE.iter().find(|(part, _)| name.ends_with(part) || (part.ends_with('.') && name.starts_with(part)))
        };
        let notes = self.tensors.iter().map(|(name, stored)| match spare(name) {
            Some(&(_, note)) => Ok(note),
            None => Err(stored.bad("has no place in the model that config.json describes")),
        });
        notes.filter_map(Result::transpose).collect()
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
