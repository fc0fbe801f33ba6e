//! A kernel's tensors, and how they lie in memory.

use crate::{Arg, Elem};
use serde::{Deserialize, Serialize};

/// The size of a tensor's axis, or the distance between its positions, from 0 to `MAX_DIM`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Dim {
    Static(u32),
    Dynamic(Arg),
}

/// A tensor whose last axis is contiguous. A mutable one has no element in common with another, or twice in itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorData {
    pub name: String,
    pub elem: Elem,
    pub dims: Vec<Dim>,
    pub mutable: bool,
    /// Without these it is dense and row-major, at an address that is a multiple of 16.
    pub strides: Option<Strides>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Strides {
    /// The caller's axis that has been moved to the end, because its stride is 1. If it has none, an axis of one element has been
    /// added there.
    pub unit_axis: Option<usize>,
    /// The stride in elements of each axis but the last.
    pub pitches: Vec<Dim>,
    /// Whether every row starts at a multiple of 16 bytes.
    pub is_aligned: bool,
}

impl TensorData {
    pub fn dense(name: String, elem: Elem, dims: Vec<Dim>, mutable: bool) -> TensorData {
        TensorData { name, elem, dims, mutable, strides: None }
    }

    /// The factors of an axis's stride, in elements.
    pub fn stride(&self, axis: usize) -> &[Dim] {
        self.strides.as_ref().map_or(&self.dims[axis + 1..], |it| it.pitches.get(axis..=axis).unwrap_or_default())
    }

    /// Whether its rows are aligned as well as their length allows.
    pub fn is_aligned(&self) -> bool {
        self.strides.as_ref().is_none_or(|strides| strides.is_aligned)
    }
}
