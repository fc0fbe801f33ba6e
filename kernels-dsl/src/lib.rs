//! The tile language: from the text of a `.tile` file to tile-level IR, and the kernel library written in it.
//!
//! [`Module::parse`] finds every error that does not depend on sizes or types, and gives each kernel a
//! [`Signature`]. [`Module::specialize`] takes values for a kernel's compile-time parameters, checks types and
//! shapes, and gives the IR. Both are pure, and neither panics on any input. `docs/language.md` is the reference.

mod ast;
mod bindings;
mod builtin;
mod check;
mod diagnostic;
mod editor;
mod foreign;
mod infer;
mod lexer;
pub mod library;
mod lower;
mod module;
mod parser;
mod signature;

pub use bindings::{Bindings, Call, Constant};
pub use diagnostic::Diagnostic;
pub use editor::{Problem, Survey};
pub use module::Module;
pub use signature::{ConstParam, ElemRef, ScalarParam, Signature, Size, TensorParam, TuneParam, TypeParam};

/// The longest source file, in bytes.
pub const MAX_SOURCE_BYTES: usize = 1 << 20;

/// The tuning parameters that need no declaration. Their candidates come from the target.
pub const TILE_SIZES: [&str; 3] = ["BM", "BN", "BK"];

/// The deepest nesting of brackets, blocks, operators and inlined calls. It bounds every recursion in this crate.
const MAX_NESTING: u32 = 128;

/// The most axes of a tensor or a tile.
const MAX_RANK: usize = 8;
