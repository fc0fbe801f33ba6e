//! Devices that work on one job, each as a *rank*, and add up their results.
//!
//! A [`Group`] is a rank's links to the others: rank 0 has one to each, and they carry orders and signs of life. A
//! [`Rank`] runs launches and sums on its device. GPUs sum through NCCL or RCCL, and other devices through the links.

mod group;
mod link;
mod meeting;
mod nccl;
mod rank;
#[cfg(test)]
mod tests;

pub use group::{Group, Health};
pub use meeting::Meeting;
pub use rank::{Rank, Recording, Task};
