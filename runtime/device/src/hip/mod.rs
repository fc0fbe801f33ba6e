//! AMD GPUs, through the HIP runtime. It is loaded when a device is first asked for, so one binary runs with ROCm 6,
//! with ROCm 7 and with neither.

mod card;
mod driver;
mod library;
mod version;

pub use card::{open, survey};
pub use library::NO_ROCM;
pub use library::{HIP_VARIABLE, loaded_hip};
