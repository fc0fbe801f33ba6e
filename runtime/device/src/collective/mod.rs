//! Collectives: several devices work on one job, each as a *rank*, and all-reduce their results.
//!
//! A [`Group`] is a rank's links to the others: rank 0 has one to each, and they carry commands and heartbeats. A
//! [`Rank`] runs launches and sums (all-reduces) on its device. GPUs sum through NCCL or RCCL, and other devices
//! through the links. The ranks of one process can also be [`Peers`], whose kernels share tensors.

mod group;
mod link;
mod meeting;
mod nccl;
mod peers;
mod rank;
#[cfg(test)]
mod tests;

pub use group::{Group, Health};
pub use meeting::Meeting;
pub use peers::Peers;
pub use rank::{Rank, Recording, Task};
