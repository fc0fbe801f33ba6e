//! Requests, and the scheduler that batches them into steps.

mod engine;
mod host_draw;
mod job;
mod masks;
mod overlap;
mod request;
mod sampling;
mod stats;

pub use engine::{Engine, Ticket};
pub(crate) use job::Job;
pub use request::{Event, Finish, Logprobs, Penalties, Proposed, Request};
pub use sampling::Sampling;
pub use stats::Stats;
