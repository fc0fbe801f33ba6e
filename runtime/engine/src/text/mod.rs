//! Text in and out: the tokenizer, and chat templates.

mod template;
mod tokenizer;

pub use template::ChatTemplate;
pub use tokenizer::{Rendered, TextStream, Tokenizer};
