//! This crate's tests, in one binary because each links all of LLVM.

mod assembler;
mod builder;
mod cpu;
mod elementwise;
mod harness;
mod library;
mod programs;
mod quantised;
