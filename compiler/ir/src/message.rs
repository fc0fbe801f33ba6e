//! What a kernel prints and asserts.
//!
//! Neither is an instruction. The front end turns both into atomics and stores on one more tensor, the *log*, which the host
//! reads after the launch. A *record* there is a message's number, the index of the tile along each axis, and the words of its values.

use crate::Elem;
use serde::{Deserialize, Serialize};

/// The log's name, and its length in `i32`s.
pub const LOG: &str = "__log";
pub const LOG_WORDS: u32 = 1 << 20;
/// Its first word counts the words that have been printed, and its second the assertions that have failed.
pub const PRINTED: u32 = 0;
pub const FAILED: u32 = 1;
/// Where the record of the first failure starts, and where the printed records do.
pub const FAILURE: u32 = 2;
pub const RECORDS: u32 = 16;

/// One `print` or `assert`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    /// The file and the line.
    pub place: String,
    /// The names of the indices of `tiles`.
    pub indices: Vec<String>,
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Part {
    Text(String),
    /// A scalar or a tile of `bool`, `i32`, `i64` or `f32`. An `i64` has all its low words first.
    Value(Elem, Vec<u32>),
    /// The row-major place of an element in a tile of this shape.
    Position(Vec<u32>),
}

impl Part {
    pub fn words(&self) -> u32 {
        match self {
            Part::Text(_) => 0,
            Part::Value(elem, shape) => shape.iter().product::<u32>() * elem.bytes().div_ceil(4),
            Part::Position(_) => 1,
        }
    }
}

impl Message {
    /// The length of a record.
    pub fn words(&self) -> u32 {
        1 + self.indices.len() as u32 + self.parts.iter().map(Part::words).sum::<u32>()
    }
}
