//! What can be known of a kernel. Nothing here changes one.

pub mod alignment;
pub mod coverage;
pub mod dependence;
pub mod liveness;
pub mod masks;
pub mod order;
pub mod outline;
pub mod races;
pub mod runs;
pub mod sharing;
pub mod slice;
