//! The passes from the tile level to the scheduled level.

pub mod allocate;
pub mod assign_layouts;
pub mod bulk_stores;
pub mod expand_dots;
pub mod lower_tiles;
pub mod order_accesses;
pub mod overlap_launch;
pub mod place_waits;
pub mod share_lookups;
pub mod skew_loops;
pub mod split_loop;
pub mod split_roles;
pub mod stage_loads;
