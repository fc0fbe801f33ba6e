//! A row: the schedules for one op at one token count, and how they were measured.

use crate::error::Result;
use crate::{Error, OpKey, Work, bucket};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use tilewright_codegen::COMPILER;
use tilewright_passes::Schedule;

/// One that was written by hand may have nothing after `schedules`.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub key: OpKey,
    /// The count that was measured. The row is its bucket's.
    pub tokens: u32,
    /// By kernel. The model schedules any that is left out.
    pub schedules: BTreeMap<String, Schedule>,
    /// The op's time with these schedules, and with the model's.
    pub us: Option<f64>,
    pub default_us: Option<f64>,
    /// Against the reference.
    pub error: Option<f64>,
    /// The [`Work::source_hash`] and the version of the compiler that it was measured with.
    pub source: Option<String>,
    pub compiler: Option<String>,
    pub setup: Setup,
    /// Candidates that crashed, hung, faulted or were wrong, each with its reason.
    pub dropped: Vec<String>,
    /// Whether the budget ended its search.
    pub cut_short: bool,
}

/// What it takes, besides a row's key and token count, to measure it again.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setup {
    /// The path of a user's `.tile` file.
    pub file: Option<String>,
    /// The path of the tensors that took the place of random ones.
    pub input: Option<String>,
    /// The path of the `.tile` file that says what right results have in common.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check: Option<String>,
    /// `skewed`, or the path of a recording. `None` is uniform.
    pub routing: Option<String>,
    /// Run-time arguments, such as an attention's `context`.
    pub set: BTreeMap<String, String>,
}

impl Row {
    /// `schedules` has one for each of the work's kernels.
    pub fn new(work: &Work, schedules: &[Schedule], us: f64, default_us: f64, error: f64) -> Row {
        Row {
            key: work.key.clone(),
            tokens: work.tokens,
            schedules: work.kernels.iter().map(|kernel| kernel.name.clone()).zip(schedules.iter().cloned()).collect(),
            us: Some(us),
            default_us: Some(default_us),
            error: Some(error),
            source: Some(work.source_hash()),
            compiler: Some(COMPILER.to_owned()),
            setup: Setup::default(),
            dropped: Vec::new(),
            cut_short: false,
        }
    }

    /// A table has one row for each of these.
    pub fn identity(&self) -> (&OpKey, u32) {
        (&self.key, bucket(self.tokens))
    }

    /// Whether it was measured with another version of the work's kernels.
    pub fn has_other_source(&self, work: &Work) -> bool {
        self.source.as_ref().is_some_and(|source| *source != work.source_hash())
    }

    pub fn has_this_compiler(&self) -> bool {
        self.compiler.as_deref() == Some(COMPILER)
    }

    /// Why its measurement says nothing of today's binaries, if it does not.
    pub fn staleness(&self, work: &Work) -> Option<String> {
        match (&self.source, &self.compiler) {
            (None, _) | (_, None) => Some("it was never measured".into()),
            _ if self.has_other_source(work) => Some("its kernels have changed since it was measured".into()),
            (_, Some(compiler)) => (compiler != COMPILER).then(|| format!("it was measured with compiler {compiler}")),
        }
    }

    /// The schedule that it has for each of the work's kernels.
    pub fn schedules_of(&self, work: &Work) -> Result<Vec<Option<Schedule>>> {
        // A row for a nearby bucket may have a kernel that this one does without, but not one of no source.
        let exists = |name: &str| work.kernels.iter().any(|kernel| kernel.source.module().signature(name).is_ok());
        if let Some(name) = self.schedules.keys().find(|name| !exists(name)) {
            return Err(Error::Input(format!("`{}` has no kernel `{name}`", work.key.op)));
        }
        let own = work.kernels.iter().map(|kernel| self.schedules.get(&kernel.name).map(|it| kernel.canonical(it)));
        own.map(Option::transpose).collect()
    }
}
