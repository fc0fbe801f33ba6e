//! A builder for MLIR's upstream `llvm`, `arith`, `math`, `scf` and `nvvm` dialects.
//!
//! Values and types are plain `Copy` handles and every method takes `&self`, so closures can nest while the caller
//! holds state of its own. Attributes are given as MLIR text. Nothing is checked until the module is lowered.

mod arith;
mod builder;
mod control;
mod memory;
mod types;

pub use arith::{Guard, Predicate};
pub use builder::{Attributes, Builder};
pub use types::{Lane, Type, Value};
