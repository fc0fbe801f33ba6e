//! Runs language models on JIT-compiled kernels.
//!
//! [`ModelFiles`] finds a model, [`Config`] describes it and [`Weights`] checks its tensors. A [`Decoder`] runs steps
//! over batches of sequences, and [`Generation`] drives it for one prompt. Nothing here prints, except the progress
//! of a download.

mod activations;
mod batch;
mod checkpoint;
mod config;
mod decoder;
mod files;
mod generation;
mod hub;
mod step;
mod template;
mod tokenizer;
mod weights;

pub use batch::{Limits, PAGE, Sequence};
pub use config::{Config, Scales};
pub use decoder::Decoder;
pub use files::ModelFiles;
pub use generation::{Finish, Generation, Request};
pub use hub::Hub;
pub use step::model_ops;
pub use template::{ChatTemplate, Message};
pub use tilewright_jit::Error;
pub use tokenizer::{TextStream, Tokenizer};
pub use weights::Weights;
