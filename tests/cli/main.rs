//! Drives the real `tilewright` binary, as a user's scripts do.

mod bad_input;
mod cache;
mod chat;
mod check;
mod check_model;
mod check_server;
mod compile;
mod contract;
mod drafts;
mod explain;
mod generate;
mod hip;
mod http;
mod limits;
mod ranks;
mod run;
mod sandbox;
mod serve;
mod serve_limits;
mod serve_requests;
mod spellings;
mod stress;
mod tables;
mod tune;
mod tune_checks;
mod workers;
