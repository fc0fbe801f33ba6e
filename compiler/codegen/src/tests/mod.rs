//! This crate's tests, in one binary because each links all of LLVM.

mod builder;
mod elementwise;
mod harness;
mod programs;
