//! Runs language models on JIT-compiled kernels.
//!
//! [`ModelFiles`] finds a model, and a [`Model`] is its [`Config`] with checked weights. An [`Engine`] loads it and
//! answers [`Request`]s, many at a time. Nothing here prints, except the progress of a download or a load.
//!
//! A model passes through these folders in order: `files`, `config`, `checkpoint`, `graph`, `mixers`, `families`,
//! `forward`, `runner` and `schedule`. `docs/architecture.md` says what each does.

mod batch;
mod cache;
mod checkpoint;
mod config;
mod draft;
mod families;
mod files;
mod format;
mod forward;
mod grammar;
mod graph;
mod mixers;
mod model;
mod options;
mod runner;
mod schedule;
mod text;

pub use batch::Limits;
pub use draft::{Drafting, Verification};
pub use families::Config;
pub use files::{Hub, ModelFiles};
pub use format::{Format, KvFormat, ScaleRule};
pub use grammar::{Grammar, Grammars, Schema, Shape};
pub use model::Model;
pub use options::Options;
pub use runner::{AllReduceMode, MemoryPlan, Meter, Reading};
pub use schedule::{Engine, Event, Finish, Logprobs, Penalties, Proposed, Request, Sampling, Stats, Ticket};
pub use text::{ChatTemplate, Rendered, TextStream, Tokenizer};
pub use tilewright_device::{Health, Meeting};
pub use tilewright_jit::Error;
