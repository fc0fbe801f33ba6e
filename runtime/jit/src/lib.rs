//! From kernels to loaded programs: choosing schedules, tuning tables and the binary cache.
//!
//! An op describes itself as [`Work`]. [`Jit::choose`] gives each of its kernels a schedule, from a table, the cost
//! [`model`] or the user, and builds them. Choices and binaries are kept in memory and on disk, each under a hash of
//! all that decides it, so a second run neither specialises nor compiles anything.

mod atomic;
mod bucket;
mod built;
mod bundle;
mod choice;
mod choose;
mod context;
mod error;
mod fusion;
mod hardware;
pub mod model;
mod notes;
mod source;
mod store;
mod tables;
#[cfg(test)]
mod tests;
mod work;

pub use atomic::write_atomically;
pub use bucket::{bucket, bucket_distance, bucket_part, bucket_parts, bucket_range, served_range};
pub use built::{Built, CacheUse, Counters};
pub use bundle::Bundle;
pub use choice::{Choice, Chosen, Origin, Report};
pub use context::{Jit, Options};
pub use error::Error;
pub use fusion::Freedom;
pub use hardware::{Hardware, target_named};
pub use notes::lock;
pub use source::{Source, read_text};
pub use store::{Store, Stored};
pub use tables::{Found, Row, Setup, Table, TableId, Tables};
pub use tilewright_codegen::Stage;
pub use tilewright_cost::{Hints, PaddedGroups};
pub use work::{Follower, KernelSpec, OpKey, Work};
