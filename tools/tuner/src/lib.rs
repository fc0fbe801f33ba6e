//! The autotuner and the benchmark. Both check a result before they trust its time.
//!
//! A [`workload`] holds an op's tensors on the device, in several copies so that no call finds its weights in cache,
//! and the expected result. [`bench`] times fixed workloads in its own process.
//!
//! [`tune`] and [`audit`] run no kernel in their own process. They use a [`worker_pool`] of [`worker`] processes: one
//! compiles, and one for each device measures. For each row, [`search`] proposes candidates and [`contest`] picks the
//! winner.
//!
//! [`check_replacements`] judges users' files that are to run in the place of library ops, by their [`probe`]s.

mod audit;
mod bench;
mod builder;
mod cases;
mod check;
mod compare;
mod contest;
mod data;
mod imports;
mod interpreted;
mod latency;
mod probe;
mod ragged;
mod reference;
mod replacement;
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
mod worker_pool;
mod workload;

pub use audit::{Audited, Verdict, audit};
pub use bench::{Measured, bench};
pub use cases::{Case, cases};
pub use compare::{compare, tolerance};
pub use contest::{Finding, Trial};
pub use data::index_tensors;
pub use imports::Import;
pub use reference::Reference;
pub use replacement::{check_replacements, describe_use};
pub use report::report;
pub use task::Task;
pub use tune::{Job, Outcome, Status, Tuning, tune};
pub use worker::serve;
pub use worker_pool::Workers;
