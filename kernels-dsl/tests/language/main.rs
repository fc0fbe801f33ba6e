//! The language, through its public interface. Kernels run in the IR's interpreter.

mod diagnostics;
mod docs;
mod editor;
mod harness;
mod integers;
mod library;
mod limits;
mod mutation;
mod prelude;
mod semantics;
mod signature;
