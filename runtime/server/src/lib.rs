//! An OpenAI-compatible HTTP server.
//!
//! One thread owns the [`Engine`](tilewright_engine::Engine) and does nothing but step it. Parsing, tokenising and
//! turning tokens into text happen on others, and a request that is dropped there is cancelled at the next step.

mod answer;
mod choice;
mod connections;
mod error;
mod forms;
mod intake;
mod journal;
mod json;
mod load;
mod messages;
mod metrics;
mod neutral;
mod params;
mod prompts;
mod reply;
mod routes;
mod server;
mod stops;
mod tokens;
mod tools;
mod worker;

pub use answer::Parsers;
pub use journal::RequestLog;
pub use load::{Load, Measured};
pub use server::{Port, Server, Settings, outlast_signal};
