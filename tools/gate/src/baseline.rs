//! The measurements of an earlier run, which later runs are compared with.
//!
//! Entries are not keyed by toolchain, table or Tilewright version, because those are what a comparison tests.

use crate::stored;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;
use tilewright_jit::{Error, Setup, write_atomically};

const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Baseline {
    version: u32,
    /// By `arch/device`.
    pub(crate) speed: BTreeMap<String, Vec<Timed>>,
    /// This and the following maps are keyed by the model's name.
    pub(crate) fidelity: BTreeMap<String, Texts>,
    pub(crate) gsm8k: BTreeMap<String, Graded>,
    pub(crate) accept_length: BTreeMap<String, f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Timed {
    pub op: String,
    pub shape: BTreeMap<String, String>,
    pub tokens: u32,
    pub setup: Setup,
    pub us: f64,
    /// The spread of its rounds' times, as a fraction of the time.
    pub noise: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Texts {
    /// The model and device that generated them, for messages.
    pub of: String,
    pub vocabulary: usize,
    /// The divergence of its own logits when they were replayed in another batch.
    pub noise: f64,
    pub texts: Vec<Text>,
}

/// A prompt, and its greedy continuation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Text {
    pub prompt: Vec<u32>,
    /// For each token of the continuation, the top tokens with their log-probabilities. The first is the chosen one.
    pub steps: Vec<Vec<(u32, f32)>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Graded {
    pub of: String,
    pub sampling: Sampling,
    /// Whether each answer was right, by a hash of its question.
    pub right: BTreeMap<String, bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sampling {
    pub temperature: f64,
    pub top_p: f64,
    pub max_tokens: u32,
}

impl Baseline {
    /// Reads a baseline, or returns an empty one if there is no such file.
    pub fn read(path: &Path) -> Result<Baseline, Error> {
        if path.exists() { stored::read(path, "baseline", VERSION) } else { Ok(Baseline::default()) }
    }

    pub fn is_empty(&self) -> bool {
        *self == Baseline::default()
    }

    /// Writes its entries to a file, replacing those of the same names. Other entries are kept, even if another process
    /// writes them concurrently.
    pub fn merge_into(self, path: &Path) -> Result<(), Error> {
        let failed = |error: std::io::Error| Error::Failed(format!("cannot write {}: {error}", path.display()));
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let turn = fs::create_dir_all(folder).and_then(|()| File::open(folder)).map_err(failed)?;
        // Ignore a failure to lock: some network file systems have no locks, which should not lose a run.
        let _ = turn.lock();
        let mut all = Baseline { version: VERSION, ..Baseline::read(path)? };
        all.speed.extend(self.speed);
        all.fidelity.extend(self.fidelity);
        all.gsm8k.extend(self.gsm8k);
        all.accept_length.extend(self.accept_length);
        let bytes = serde_json::to_vec(&all).map_err(std::io::Error::from);
        bytes.and_then(|bytes| write_atomically(path, &bytes)).map_err(failed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    #[test]
    fn version_1_opens_whole_and_a_later_one_is_named() {
        let text = include_str!("fixtures/baseline-v1.json");
        let baseline: Baseline = stored::parse(text, "baseline", VERSION).unwrap();
        assert_eq!(json!(baseline), serde_json::from_str::<Value>(text).unwrap());
        let later = stored::parse::<Baseline>(r#"{"version": 2, "speed": 7}"#, "baseline", VERSION);
        assert!(later.unwrap_err().to_string().contains("of version 2"));
    }
}
