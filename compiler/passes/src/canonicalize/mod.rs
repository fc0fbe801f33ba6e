//! Rewrites at the tile level, which give equal maths one form, and each dot one that the target takes.

pub mod chunk_dots;
pub mod dead_code;
pub mod fuse;
pub mod hoist_loads;
pub mod hoist_scales;
pub mod legalize_dots;
pub mod pad_dots;
pub mod reroll;
pub mod simplify;
pub mod split_f32;
