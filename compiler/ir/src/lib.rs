//! The tile IR: one arena of SSA values with nested regions, used at two levels.
//!
//! The *tile level* has sequential semantics and knows nothing of hardware. The *scheduled level* adds thread layouts,
//! shared-memory buffers, warp-specialised partitions and multistage pipelines. [`Op`] documents the semantics of every
//! instruction at both.

mod builder;
mod facts;
mod fault;
mod interpret;
mod kernel;
mod layout;
pub mod message;
mod mma;
mod op;
mod operands;
mod parse;
mod placement;
mod print;
mod scalar;
mod shape;
mod shared;
mod tensor;
mod tmem;
mod types;
mod verify;

pub use builder::Builder;
pub use facts::{Fact, Facts};
pub use fault::Fault;
pub use interpret::{Bytes, Peers, Trial, interpret};
pub use kernel::{Arg, ArgData, Def, Inst, InstData, Kernel, Line, Region, RegionData, Tensor, Value};
pub use layout::{Digit, Layout, Owner};
pub use mma::{MmaPlan, Strip};
pub use op::{
    AccessMode, AtomicOp, BinaryOp, CompareOp, Engine, Index, Op, Operand, Partition, ReduceOp, Slot, UnaryOp, View,
    workspace_slots,
};
pub use parse::parse;
pub use placement::{PlacedAxis, Placement};
pub use scalar::Scalar;
pub use shape::Shape;
pub use shared::{Buffer, BufferData, Pipeline, PipelineData};
pub use tensor::{Dim, Strides, TensorData};
pub use tmem::{Columns, Role, TmemOp, TmemOperand};
pub use types::{Elem, Type};
pub use verify::{verify, verify_between_passes};

/// A list that is nearly always short, and then needs no allocation.
pub type Few<T> = smallvec::SmallVec<[T; 4]>;

/// The largest size of one tensor axis. Indices along an axis are `i32`; offsets into a tensor are 64-bit.
pub const MAX_DIM: u32 = 1 << 30;

/// The most elements that one tile may have, on any target.
pub const MAX_TILE_ELEMENTS: u64 = 1 << 20;

/// The longest K of one dot of `i8`s. Its sums are then exact in `f32` too, so a target with no such instruction can use `bf16`.
pub const MAX_INTEGER_DEPTH: u32 = 1024;
