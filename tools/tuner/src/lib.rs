//! The autotuner and the benchmark. Both check a result before they believe its time.
//!
//! A [`workload`] puts an op's tensors on the device, several sets of them so that no call finds its weights in
//! cache, and knows the right answer. [`bench`] times fixed workloads. [`tune`] holds a [`contest`] for each op that it is
//! given, and writes the winners to a table.

mod bench;
mod cases;
mod compare;
mod contest;
mod interpreted;
mod latency;
mod reference;
mod search;
mod shortlist;
mod timer;
mod tune;
mod workload;

pub use bench::{Measured, bench};
pub use cases::{Case, cases};
pub use contest::{Finding, Trial};
pub use tune::{Job, Outcome, Status, Tuning, tune};
