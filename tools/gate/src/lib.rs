//! The regression gate, which is what `tilewright check` runs.
//!
//! A [`Profile`] chooses the checks and their limits, and a [`Baseline`] holds what an earlier run measured. [`run`]
//! takes them through the conformance suite and then through [`checks`], to one verdict. A [`Record`] is what is kept
//! of a run, and the support [`matrix`] is made of records.

mod baseline;
mod checks;
mod client;
mod gate;
mod gsm8k;
mod junit;
mod matrix;
mod privacy;
mod profile;
mod record;
mod stored;

pub use baseline::Baseline;
pub use gate::{Plan, Remote, Subject, run};
pub use matrix::{matrix, splice};
pub use privacy::Secrets;
pub use profile::Profile;
pub use record::Record;
pub use tilewright_conformance::{Outcome, Progress, Report, Status};
