//! NVIDIA GPUs, through the driver alone. It is loaded when a device is first asked for.

mod context;
mod graph;
mod link;
mod memory;
mod module;
mod tensor_map;

pub use context::Context;
pub use graph::{Graph, time};
pub use link::assembler;
pub use memory::Allocation;
pub use module::{Call, Module};
