//! What schedules are chosen for.

use crate::{Error, TableId};
use tilewright_cost::{Chip, Rates};
use tilewright_device::Device;
use tilewright_passes::Target;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hardware {
    pub target: Target,
    /// As `cuda-13.0` or `llvm-22`.
    pub toolchain: String,
    /// The device's name.
    pub device: String,
    pub processors: u32,
    pub l2_bytes: u64,
}

impl Hardware {
    pub fn of(device: &Device) -> Hardware {
        let info = device.info();
        Hardware {
            target: device.target().clone(),
            toolchain: info.toolchain.clone(),
            device: info.name.clone(),
            processors: info.processors,
            l2_bytes: info.l2_bytes,
        }
    }

    /// The device that stands for a GPU target on a machine that has none.
    pub(crate) fn typical(target: Target, toolchain: String) -> Hardware {
        let Rates { device, processors, l2_mebibytes, .. } = Rates::of(&target);
        Hardware { target, toolchain, device: device.into(), processors, l2_bytes: l2_mebibytes << 20 }
    }

    pub(crate) fn chip(&self) -> Chip<'_> {
        Chip { target: &self.target, processors: self.processors, l2_bytes: self.l2_bytes }
    }

    pub fn table_id(&self) -> TableId {
        TableId { arch: self.target.arch.to_owned(), toolchain: self.toolchain.clone(), device: self.device.clone() }
    }
}

/// A target by the name that a user gives it.
pub fn target_named(name: &str) -> Result<Target, Error> {
    tilewright_codegen::target_named(name.trim()).ok_or_else(|| {
        Error::Input(format!("the target `{name}` is not supported; the targets are {}", Target::NAMES.join(", ")))
    })
}
