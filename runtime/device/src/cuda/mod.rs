//! NVIDIA GPUs, through the driver alone. It is loaded when a device is first asked for.

mod card;
mod driver;
mod library;
mod link;
mod tensor_map;

pub use card::{open, survey};

use driver::Gpu;
pub use library::NO_DRIVER;
use library::check;
