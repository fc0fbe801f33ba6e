//! What can be known of a kernel. Nothing here changes one.

pub mod dependence;
pub mod races;
