//! Worker processes and their protocol.
//!
//! A worker's standard input is a socket, which carries requests and responses as lines of JSON. The worker exits when
//! the socket closes, so it never outlives the tuner. Binaries pass from the compile worker to the measuring workers
//! through the cache.

mod measure;
mod plant;
mod process;
mod serve;

pub use plant::{Plant, Plants};
pub use process::Worker;
pub use serve::serve;

use crate::task::Spec;
use serde::{Deserialize, Serialize};
use std::time::Duration;
use tilewright_jit::{Error, Setup};
use tilewright_passes::Schedule;

/// One schedule for each kernel of an op.
pub type Candidate = Vec<Schedule>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Compiles the cost model's choice among the schedules that have these fields, and gives the [`Candidate`].
    Choose { op: Spec, fields: Vec<(String, u32)> },
    /// Compiles one kernel, and gives its schedule. With `fit`, that may first be cut down to what the target allows.
    Build { op: Spec, kernel: usize, schedule: Schedule, fit: bool, plant: Option<Plant> },
    /// A step for the row with that number. A worker runs these one at a time.
    Measure(usize, Step),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    /// Creates the tensors and the reference, and returns the reference's tuning parameters, if any.
    Open {
        op: Box<Spec>,
        setup: Setup,
    },
    /// Checks and times a candidate, and returns its [`Heat`]. The first correct one becomes the witness.
    Try {
        candidate: Candidate,
        best_us: Option<f64>,
        plant: Option<Plant>,
    },
    /// Checks a candidate that is right at the row's own size at [others](crate::ragged) that the row serves.
    CheckRagged {
        candidate: Candidate,
    },
    /// Times correct candidates in interleaved turns for about `within`, and returns each one's times. Without
    /// `within`, it uses the fewest and shortest turns.
    Alternate {
        candidates: Vec<Candidate>,
        within: Option<Duration>,
    },
    Close,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Heat {
    pub us: f64,
    /// The worst error against the reference, as a fraction of the tolerance.
    pub error: f64,
}

/// Why a request failed.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Setback {
    #[error(transparent)]
    Error(#[from] Error),
    #[error("wrong result: {0}")]
    Wrong(String),
    #[error("device fault: {0}")]
    Fault(String),
    #[error("crash: {0}")]
    Crash(String),
    #[error("hang: no answer in {0:.1?}")]
    Hang(Duration),
    #[error("the budget ran out")]
    OutOfTime,
}

impl Setback {
    /// Whether it is a bug in the kernel, the compiler or the device, and not just a refused schedule.
    pub fn is_alarming(&self) -> bool {
        match self {
            Setback::Error(error) => !error.is_bad_input(),
            other => !matches!(other, Setback::OutOfTime),
        }
    }
}
