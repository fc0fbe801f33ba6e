//! The host's own processor.

mod call;
mod facts;
mod pool;

pub use call::Call;
pub use facts::info;
pub use pool::{Job, Pool};
