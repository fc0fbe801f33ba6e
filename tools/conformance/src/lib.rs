//! The conformance suite, which is the same on every device.

mod report;
mod rig;
mod runner;
mod suite;

pub use report::{Counts, Outcome, Progress, Report, Status};
pub use runner::{Options, run, run_guarded};

#[cfg(test)]
mod tests;
