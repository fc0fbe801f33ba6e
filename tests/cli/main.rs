//! Drives the real `tilewright` binary, as a user's scripts do.

mod bad_input;
mod cache;
mod compile;
mod contract;
mod generate;
mod hip;
mod run;
mod sandbox;
mod tables;
mod tune;
mod workers;
