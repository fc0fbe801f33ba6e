//! One safe interface to the CPU, NVIDIA and AMD GPUs, and the IR interpreter.
//!
//! A [`Device`] holds [`Buffer`]s and loads [`Program`]s. Binding a program to [`Tensor`]s checks them against its
//! plan once and gives a [`Launch`], which is cheap to repeat, alone or in a [`Graph`].

#![allow(unsafe_code)]

mod arguments;
mod buffer;
mod collective;
mod cpu;
mod cuda;
mod device;
mod error;
mod exit;
mod file;
mod gpu;
mod graph;
mod guest;
mod hip;
mod interpreter;
mod log;
mod open;
mod program;
mod relocate;
mod staging;
mod strides;
mod tensor;
#[cfg(test)]
mod tests;

pub use buffer::{ALIGNMENT, Buffer};
pub use collective::{Group, Health, Meeting, Peers, Rank, Recording, Task};
pub use device::{Device, Info, Kind};
pub use error::Error;
pub use exit::exit_at_once;
pub use file::MappedFile;
pub use graph::Graph;
pub use guest::Sequence;
pub use hip::{HIP_VARIABLE, loaded_hip};
pub use program::{Launch, Program};
pub use staging::Staging;
pub use strides::{dense_strides, is_dense, viewed_strides};
pub use tensor::{Tensor, strided_bytes, tensor_bytes};
