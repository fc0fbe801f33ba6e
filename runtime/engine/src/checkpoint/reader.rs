//! Keeps track of the tensors that a model uses, so that none is left out unnoticed.

use super::tensors::{Checkpoint, Stored};
use crate::Error;
use std::collections::{BTreeSet, HashSet};

const STATIC_INPUTS: Option<&str> = Some("the checkpoint's fixed scales for activations are not used");
const QUANTIZED_CACHE: Option<&str> =
    Some("the checkpoint's scales for the KV cache are used only with --kv-format fp8");
pub const PREDICTION: Option<&str> = Some("the checkpoint's layers for multi-token prediction are not used");
pub const OTHER_MEDIA: Option<&str> =
    Some("only text is supported, so the checkpoint's encoders of other media are not used");

/// Prefixes, which end in a dot, and suffixes of the names of tensors that every family may ignore, each with a note
/// for the user.
const SPARE: &[(&str, Option<&str>)] = &[
    // Old checkpoints hold the rotary frequencies, which follow from the config.
    ("rotary_emb.inv_freq", None),
    ("model.mtp.", PREDICTION),
    ("mtp.", PREDICTION),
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

/// A prefix of the names of tensors that one family may ignore, and a note for the user.
pub type Spare = (String, Option<&'static str>);

pub struct Reader<'a> {
    pub checkpoint: &'a Checkpoint,
    used: HashSet<&'a str>,
}

impl<'a> Reader<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Reader<'a> {
        Reader { checkpoint, used: HashSet::new() }
    }

    /// The first of these tensors that exists.
    pub fn take_any(&mut self, names: &[String]) -> Option<&'a Stored> {
        let stored = names.iter().find_map(|name| self.checkpoint.get(name))?;
        self.used.insert(&stored.name);
        Some(stored)
    }

    pub fn take(&mut self, names: &[String]) -> Result<&'a Stored, Error> {
        self.take_any(names).ok_or_else(|| self.checkpoint.missing(names))
    }

    /// Fails if a tensor was not taken, because without it the model would not be the one that was saved. Returns notes
    /// for the user about the tensors that may be ignored.
    pub fn finish(&self, spare: &[Spare]) -> Result<BTreeSet<&'static str>, Error> {
        let note = |stored: &Stored| {
            let mut all = spare.iter().map(|(prefix, note)| (prefix.as_str(), *note)).chain(SPARE.iter().copied());
            let name = &stored.name;
            let found =
                all.find(|(part, _)| if part.ends_with('.') { name.starts_with(part) } else { name.ends_with(part) });
            found
                .map(|(_, note)| note)
                .ok_or_else(|| stored.bad("has no place in the model that config.json describes"))
        };
        let unused = self.checkpoint.all().filter(|stored| !self.used.contains(stored.name.as_str()));
        unused.map(note).filter_map(Result::transpose).collect()
    }
}
