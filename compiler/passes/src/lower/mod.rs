//! The passes that carry out a plan, and so take a kernel from the tile level to the scheduled level.

pub mod allocate;
pub mod assign_layouts;
pub mod defer_sums;
pub mod expand_dots;
pub mod lower_tiles;
pub mod order_accesses;
pub mod overlap;
pub mod pipeline;
pub mod realign;
pub mod share_lookups;
pub mod specialize_warps;
pub mod split_loop;
pub mod stage_loads;
pub mod tensor_memory;
mod transposes;
