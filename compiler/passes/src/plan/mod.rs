//! Decisions: the instruction and warp grid of each dot, the engine and buffer of each copy, and their explanation.

pub mod choose_loads;
pub mod copies;
pub mod explain;
pub mod tiling;
pub mod transposes;
