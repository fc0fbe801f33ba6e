//! What is the same on every GPU: a stream, memory, modules, launches, graphs and events.
//!
//! HIP copies CUDA's driver interface, so most calls differ in name only and are listed in `api.rs`. The rest is a
//! [`Driver`], in `cuda` or `hip`.

mod api;
mod context;
mod graph;
mod guest;
mod memory;
mod module;
mod overlap;
mod pinned;
mod spread;

pub use api::{Api, Handle, Status, symbol, text};
pub use context::{Context, Stream};
pub use graph::{Graph, time};
pub use guest::{GuestGraph, as_guest};
pub use memory::Allocation;
pub use module::{Call, Module, Parameter, Shape};
pub use overlap::overlap;
pub use pinned::Pinned;
pub use spread::Spread;

use crate::Info;
use crate::error::Result;
use std::sync::Arc;
use tilewright_codegen::Assembler;
use tilewright_ir::Elem;
use tilewright_passes::{GpuLaunch, Target, TensorMap};

/// One GPU, through its vendor's library. The last four methods need it to be current on the calling thread.
pub trait Driver: Send + Sync {
    fn api(&self) -> &'static Api;

    /// The driver's number for the GPU.
    fn ordinal(&self) -> u32;

    fn make_current(&self) -> Result<()>;

    /// Whatever is current on the calling thread, in a form that [`Driver::restore`] takes.
    fn current(&self) -> Result<Handle>;

    fn restore(&self, current: Handle) -> Result<()>;

    /// Makes a module of a binary that is aligned to 8 bytes, ends in a NUL and outlives the module.
    fn load(&self, image: &[u8]) -> Result<Handle>;

    /// Prepares a loaded function for launch, and returns the most blocks that its grid should have.
    fn prepare(&self, stream: &Stream, function: Handle, launch: &GpuLaunch) -> Result<u32>;

    /// Encodes the TMA descriptor of a tensor with no empty axis.
    fn tensor_map(&self, map: &TensorMap, elem: Elem, axes: &[(usize, usize)], address: u64) -> Result<Parameter>;

    /// Points such a descriptor at another address.
    fn move_tensor_map(&self, map: &mut Parameter, address: u64) -> Result<()>;

    fn start(&self, stream: &Stream, call: &Call) -> Result<()>;
}

/// A GPU that has just been opened.
pub struct Opened {
    pub driver: Arc<dyn Driver>,
    /// The targets that it runs, the fastest first.
    pub targets: Vec<Target>,
    pub info: Info,
    pub assembler: Assembler,
}
