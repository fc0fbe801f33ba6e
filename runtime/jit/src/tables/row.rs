//! A row: the schedules for one op at one token count, and how they were measured.

use crate::error::Result;
use crate::{Error, OpKey, Work, bucket};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use tilewright_codegen::COMPILER;
use tilewright_passes::Schedule;

/// One row of a tuning table. In a handwritten row, the fields after `schedules` may be empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub key: OpKey,
    /// The token count that was measured. The row serves its whole bucket.
    pub tokens: u32,
    /// By kernel name. The cost model schedules any kernel that is left out.
    pub schedules: BTreeMap<String, Schedule>,
    /// The op's time in microseconds with these schedules, and with the cost model's.
    pub us: Option<f64>,
    pub default_us: Option<f64>,
    /// The numerical error against the reference.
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
    /// The path of the tensors that were used instead of random ones.
    pub input: Option<String>,
    /// The path of the `.tile` file given to `--check`, for an op that has several valid results.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub check: Option<String>,
    /// The expert routing: `skewed`, or the path of a recording. `None` is uniform.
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

    /// The op's key and the bucket, which are unique within a table.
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

    /// Why the measurement does not apply to the current kernels and compiler; `None` if it does.
    pub fn staleness(&self, work: &Work) -> Option<String> {
        match (&self.source, &self.compiler) {
            (None, _) | (_, None) => Some("it was never measured".into()),
            _ if self.has_other_source(work) => Some("its kernels have changed since it was measured".into()),
            (_, Some(compiler)) => (compiler != COMPILER).then(|| format!("it was measured with compiler {compiler}")),
        }
    }

    /// The schedule that it has for each of the work's kernels.
    pub fn schedules_of(&self, work: &Work) -> Result<Vec<Option<Schedule>>> {
        // A row for a nearby bucket may name a kernel that this bucket does not use, but the kernel must exist in the
        // source.
        let exists = |name: &str| work.kernels.iter().any(|kernel| kernel.source.module().signature(name).is_ok());
        if let Some(name) = self.schedules.keys().find(|name| !exists(name)) {
            return Err(Error::Input(format!("`{}` has no kernel `{name}`", work.key.op)));
        }
        let own = work.kernels.iter().map(|kernel| self.schedules.get(&kernel.name).map(|it| kernel.canonical(it)));
        own.map(Option::transpose).collect()
    }

    pub(crate) fn keeps_pins(&self, work: &Work) -> bool {
        let mut stated = work.kernels.iter().filter_map(|kernel| Some((kernel, self.schedules.get(&kernel.name)?)));
        stated.all(|(kernel, schedule)| kernel.check_pins(schedule).is_ok())
    }
}
