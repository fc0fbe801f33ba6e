//! Why a kernel cannot be compiled with a schedule for a target.

use tilewright_ir::Line;

/// The fault of the kernel or the schedule, never of the compiler.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Refusal {
    pub reason: String,
    /// The source line that it is about, if it is about one.
    pub line: Option<Line>,
    /// The schedule fields whose values are together to blame, whatever the other knobs are. A search tries those no more.
    pub fields: &'static [&'static str],
}

impl Refusal {
    /// The fields that are blamed where a kernel has no weight to give the cache a hint about.
    pub const CACHE_HINTS: &[&str] = &["stream"];

    pub fn new(reason: impl Into<String>) -> Refusal {
        Refusal { reason: reason.into(), line: None, fields: &[] }
    }

    pub fn at(line: Line, reason: impl Into<String>) -> Refusal {
        Refusal { reason: reason.into(), line: (line.0 > 0).then_some(line), fields: &[] }
    }

    pub fn of_fields(fields: &'static [&'static str], reason: impl Into<String>) -> Refusal {
        Refusal { fields, ..Refusal::new(reason) }
    }
}
