//! What can go wrong on a device.

use tilewright_passes::Refusal;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The machine lacks the device, and this says what is missing.
    #[error("{0}")]
    Unavailable(String),
    /// The caller's names, types, shapes or ranges are wrong.
    #[error("{0}")]
    Input(String),
    /// There is no such quirk, or the simulator's target cannot run a kernel with that schedule.
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("{0}")]
    Failed(String),
}

impl Error {
    /// Whether the request is at fault, rather than the run.
    pub fn is_bad_input(&self) -> bool {
        !matches!(self, Error::Failed(_))
    }

    pub(crate) fn too_many_tiles(kernel: &str) -> Error {
        Error::Input(format!("kernel `{kernel}` has more than the limit of {} tiles", tilewright_ir::MAX_DIM))
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
