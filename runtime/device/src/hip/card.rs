//! The GPUs that HIP sees, and the target of each.

use super::driver::Gpu;
use super::library::Hip;
use crate::error::Result;
use crate::gpu::{Opened, text};
use crate::{Info, Kind};
use std::sync::Arc;
use tilewright_codegen::Assembler;
use tilewright_passes::{Target, Vendor};

/// `hipDeviceProp_tR0600`, which is fixed from ROCm 6 on.
#[repr(C, align(8))]
pub struct Properties([u8; 1472]);

impl Properties {
    fn of(hip: &Hip, ordinal: i32) -> Result<Properties> {
        let mut properties = Properties([0; _]);
        // SAFETY: the runtime is started, and the pointer is to a live local of the structure's size.
        hip.api.check("hipGetDeviceProperties", unsafe { (hip.properties)(&mut properties, ordinal) })?;
        Ok(properties)
    }

    fn field<T: bytemuck::Pod>(&self, offset: usize) -> T {
        bytemuck::pod_read_unaligned(&self.0[offset..][..size_of::<T>()])
    }

    /// `gcnArchName` without its feature suffixes, as in `gfx942:sramecc+:xnack-`. Our code runs with them on or off.
    fn arch(&self) -> String {
        text(&self.0[1160..][..256]).split(':').next().unwrap_or_default().to_owned()
    }

    /// In a container with no list of product names, the runtime gives none.
    fn name(&self) -> String {
        let name = text(&self.0[..256]);
        if name.trim().is_empty() { format!("AMD {}", self.arch()) } else { name.trim().to_owned() }
    }

    fn info(&self, hip: &Hip) -> Info {
        Info {
            kind: Kind::Hip,
            name: self.name(),
            // On RDNA this counts workgroup processors (pairs of compute units), which is what a block is placed on.
            processors: self.field(388),
            memory_bytes: self.field(288),
            l2_bytes: self.field::<u32>(616).into(),
            driver: Some(hip.version.to_string()),
            toolchain: hip.version.toolchain(),
        }
    }
}

fn amd_target(arch: &str) -> Option<Target> {
    Target::gpu_named(arch).filter(|target| target.gpu().is_some_and(|gpu| gpu.vendor == Vendor::Amd))
}

/// For each GPU, the reason it cannot be used, or `None` if it can. There is at least one GPU.
pub fn survey() -> Result<Vec<Option<String>>> {
    let hip = Hip::get()?;
    let known: Vec<_> = Target::NAMES.iter().copied().filter(|name| amd_target(name).is_some()).collect();
    let flaw = |ordinal| {
        let properties = Properties::of(hip, ordinal)?;
        let (name, arch) = (properties.name(), properties.arch());
        Ok(amd_target(&arch).is_none().then(|| format!("{name} is a {arch}, and the targets are {}", known.join(", "))))
    };
    (0..hip.count).map(flaw).collect()
}

pub fn open(ordinal: i32) -> Result<Opened> {
    let hip = Hip::get()?;
    let properties = Properties::of(hip, ordinal)?;
    let targets = amd_target(&properties.arch()).into_iter().collect();
    Ok(Opened {
        driver: Arc::new(Gpu { hip, ordinal }),
        targets,
        info: properties.info(hip),
        assembler: Assembler::None,
    })
}
