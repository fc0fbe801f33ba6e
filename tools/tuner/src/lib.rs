//! The autotuner and the benchmark. Both check a result before they believe its time.
//!
//! A [`workload`] puts an op's tensors on the device, several sets of them so that no call finds its weights in
//! cache, and knows the right answer. [`bench`] times fixed workloads in its own process.
//!
//! [`tune`] and [`audit`] run nothing in theirs. A [`crew`] of [`worker`] processes does: one compiles, and one for
//! each device measures. For each row, `tune` holds a [`contest`] among the candidates of a [`search`].

mod audit;
mod bench;
mod builder;
mod cases;
mod check;
mod compare;
mod contest;
mod crew;
mod data;
mod imports;
mod interpreted;
mod latency;
mod ragged;
mod reference;
mod report;
mod roles;
mod routing;
mod search;
mod seeds;
mod session;
mod shortlist;
mod surrogate;
mod task;
mod timer;
mod tune;
mod worker;
mod workload;

pub use audit::{Audited, Verdict, audit};
pub use bench::{Measured, bench};
pub use cases::{Case, cases};
pub use compare::{compare, tolerance};
pub use contest::{Finding, Trial};
pub use crew::Workers;
pub use data::index_tensors;
pub use imports::Import;
pub use reference::Reference;
pub use report::report;
pub use task::Task;
pub use tune::{Job, Outcome, Status, Tuning, tune};
pub use worker::serve;
