//! A model's weights: finding them among a checkpoint's tensors, and uploading them to a device.
//!
//! Mixers ask a [`Source`] for what they need, and get descriptions that read nothing yet. So every tensor is checked
//! before any is read, and a rank reads only its own slices.

mod dummy;
mod encode;
mod headwise;
mod integer;
mod layout;
mod matrix;
mod nibbles;
mod numbers;
mod reader;
mod scales;
mod source;
mod stack;
mod tensors;
mod upload;
mod view;
mod weights;

pub(crate) use layout::Arrangement;
pub(crate) use matrix::Matrix;
pub(crate) use numbers::{Fill, Numbers};
pub(crate) use reader::{OTHER_MEDIA, PREDICTION, Spare};
pub(crate) use source::{Linear, Source};
pub(crate) use stack::Stack;
pub(crate) use tensors::Checkpoint;
pub(crate) use weights::{Wanted, Weight, Weights};
