//! Errors, sorted by whose fault they are.

use serde::{Deserialize, Serialize};
use tilewright_dsl::Diagnostic;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    /// A bad file, setting, type or shape.
    #[error("{0}")]
    Input(String),
    /// A schedule that the kernel or the target cannot honour, and why. Another may work.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Failed(String),
}

impl Error {
    /// Whether the request is at fault, rather than the run.
    pub fn is_bad_input(&self) -> bool {
        !matches!(self, Error::Failed(_))
    }

    /// The same kind of error, said of `place`.
    pub fn within(mut self, place: impl std::fmt::Display) -> Error {
        let (Error::Input(message) | Error::Refused(message) | Error::Failed(message)) = &mut self;
        *message = format!("{place}: {message}");
        self
    }
}

impl From<Diagnostic> for Error {
    fn from(diagnostic: Diagnostic) -> Error {
        Error::Input(diagnostic.to_string())
    }
}

impl From<tilewright_device::Error> for Error {
    fn from(error: tilewright_device::Error) -> Error {
        match error {
            tilewright_device::Error::Refused(refusal) => Error::Refused(refusal.reason),
            _ if error.is_bad_input() => Error::Input(error.to_string()),
            _ => Error::Failed(error.to_string()),
        }
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
