//! Drives the real `tilewright` binary, as a user's scripts do.

mod bad_input;
mod cache;
mod compile;
mod contract;
mod generate;
mod hip;
mod http;
mod run;
mod sandbox;
mod serve;
mod stress;
mod tables;
mod tune;
mod workers;
