//! Worker processes, and what is said to them.
//!
//! A worker's standard input is a socket, on which requests and their answers are lines of JSON. It ends when that
//! closes, so none outlives the tuner. Binaries go from the worker that compiles to those that measure through the cache.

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
    /// One at a time, of the row with that number.
    Measure(usize, Step),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    /// Makes the tensors and the reference, and gives the parameters that this was worked out with, if any.
    Open {
        op: Spec,
        setup: Setup,
    },
    /// Checks a candidate and gives its [`Heat`]. The first that is right becomes the witness.
    Try {
        candidate: Candidate,
        best_us: Option<f64>,
        plant: Option<Plant>,
    },
    /// Checks a candidate that is right at the row's own size at [others](crate::ragged) that the row serves.
    CheckRagged {
        candidate: Candidate,
    },
    /// Lets candidates that are right take turns for about that long, and gives each one's times. With no time given,
    /// they take the fewest and briefest turns.
    Alternate {
        candidates: Vec<Candidate>,
        within: Option<Duration>,
    },
    Close,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Heat {
    pub us: f64,
    /// The worst against the reference, as a share of its tolerance.
    pub error: f64,
}

/// Why a request has no answer.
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
    /// Whether it is a fault of the kernel, the compiler or the device, and not just a schedule that cannot be had.
    pub fn is_alarming(&self) -> bool {
        match self {
            Setback::Error(error) => !error.is_bad_input(),
            other => !matches!(other, Setback::OutOfTime),
        }
    }
}
