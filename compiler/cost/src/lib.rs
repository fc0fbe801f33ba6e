//! The cost model and the search space: a good schedule for any kernel, with no measurement.
//!
//! A kernel is specialised for candidate parameters, and a [`Profile`] of its work is read off the IR. Each setting of the knobs
//! is then planned as the compiler would, and `price` turns the profile and the plan into a time. Nothing here guesses what the
//! passes will do. The same question always gets the same answer.

mod floor;
mod guesses;
mod hints;
mod knobs;
mod price;
mod profile;
mod rates;
mod space;

pub use floor::floor;
pub use guesses::{Guess, estimate};
pub use hints::{Hints, PaddedGroups};
pub use price::{fusion_gain, spill_slowdown};
pub use profile::Profile;
pub use rates::Rates;
pub use space::{Space, Subject};

use std::collections::BTreeMap;
use tilewright_passes::{Schedule, Target};

/// A value for each of a kernel's tuning parameters.
pub type Params = BTreeMap<String, u32>;

/// What the model knows of a device.
#[derive(Clone, Copy)]
pub struct Chip<'a> {
    pub target: &'a Target,
    pub processors: u32,
    pub l2_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Estimate {
    pub schedule: Schedule,
    pub seconds: f64,
    /// The registers that a thread is expected to need, over those that it has. Above 1, `seconds` allows for a spill.
    pub pressure: f64,
}
