//! The parts of `config.json` that all families spell alike.

mod fields;
pub(crate) mod quantization;
mod rotary;

pub(crate) use fields::Fields;
pub(crate) use rotary::{MOST_POSITIONS, Rotary};
