//! The conformance suite, which is the same on every device, and the float64 references that it judges by.

mod inputs;
mod reference;
mod report;
mod rig;
mod runner;
mod suite;

pub use inputs::{Random, drawn, make_exact, random_inputs, random_inputs_where};
pub use reference::{Mismatch, Reference, Rows};
pub use report::{Counts, Outcome, Progress, Report, Status};
pub use runner::{Options, run, run_guarded};

#[cfg(test)]
mod tests;
