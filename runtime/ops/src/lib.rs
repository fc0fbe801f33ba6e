//! Operations: which kernels run, in what order, on which tensors and scratch memory.
//!
//! An [`Op`] is a library op or a user's file with all its sizes known. It says what tensors it takes and what it
//! needs compiled; compiling it gives a [`Ready`], which binds tensors to launches. Every tool and the engine go
//! through these two, and a library op differs from a user's file only by the data in `library/`.
//!
//! This is also the crate for other programs to use. Its root has all that they need, `docs/rust.md` lists what is
//! stable, and `examples/launch.rs` goes from source to result.

mod all_reduce;
mod fusion;
mod host;
mod interface;
mod interpreted;
mod library;
mod op;
mod placing;
mod ready;
mod recipe;
mod replacing;
mod settings;
#[cfg(test)]
mod tests;
mod values;

pub use all_reduce::{AllReduce, FusedNorm, Method, Reduction, Team};
pub use fusion::{Fusion, Step, fuse};
pub use host::{HostTensor, HostTensors, TensorSpec, read_safetensors, write_safetensors};
pub use op::Op;
pub use placing::Storage;
pub use ready::Ready;
pub use settings::Settings;
pub use tilewright_device::{Buffer, Device, Launch, Peers, Tensor};
pub use tilewright_ir::Elem;
pub use tilewright_jit::{Choice, Error, Jit, Options, Source};

type Result<T> = std::result::Result<T, Error>;
