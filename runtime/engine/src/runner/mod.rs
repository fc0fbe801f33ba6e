//! Runs a graph on devices: its kernels, its memory and its ranks.

mod decoder;
mod fusions;
mod indices;
mod kernels;
mod memory;
mod meter;
pub(crate) mod ranks;
mod sums;
mod traffic;

pub(crate) use decoder::{Decoder, shared};
pub(crate) use kernels::{Kernels, tuned_ops};
pub use memory::MemoryPlan;
pub use meter::{Meter, Reading};
pub use sums::AllReduceMode;
pub(crate) use traffic::StepTraffic;
