//! Runs language models on JIT-compiled kernels.
//!
//! [`ModelFiles`] finds a model, and a [`Model`] is its [`Config`] with checked weights. An [`Engine`] loads it and
//! answers [`Request`]s, many at a time. Nothing here prints, except the progress of a download or a load.

mod batch;
mod config;
mod decoder;
mod draft;
mod engine;
mod files;
mod format;
mod host_draw;
mod hub;
mod indices;
mod job;
mod kernels;
mod memory;
mod meter;
mod model;
mod options;
mod pages;
mod program;
mod ranks;
mod request;
mod retry;
mod sampling;
mod stats;
mod template;
mod tokenizer;
mod traffic;
mod weights;

pub use batch::Limits;
pub use config::Config;
pub use draft::{Drafting, Verification};
pub use engine::{Engine, Ticket};
pub use files::ModelFiles;
pub use format::{Format, ScaleRule};
pub use hub::Hub;
pub use kernels::model_ops;
pub use memory::MemoryPlan;
pub use meter::{Meter, Reading};
pub use model::Model;
pub use options::Options;
pub use request::{Event, Finish, Logprobs, Penalties, Proposed, Request};
pub use sampling::Sampling;
pub use stats::Stats;
pub use template::ChatTemplate;
pub use tilewright_device::{Health, Meeting};
pub use tilewright_jit::Error;
pub use tokenizer::{Rendered, TextStream, Tokenizer};
