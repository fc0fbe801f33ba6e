//! The GPUs that HIP sees, and the target of each.

use super::driver::Gpu;
use super::library::Hip;
use crate::error::Result;
use crate::gpu::{Opened, text};
use crate::{Info, Kind};
use std::sync::Arc;
use tilewright_codegen::Assembler;
use tilewright_passes::{Target, Vendor};

/// The cards that have fewer chiplets than their target when they are whole.
const SMALLER_CARDS: [(&str, u32); 2] = [("MI300A", 6), ("MI308X", 4)];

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

    /// On RDNA this counts workgroup processors (pairs of compute units), which is what a block is placed on.
    fn processors(&self) -> u32 {
        self.field(388)
    }

    /// A partition has its card's name, and wants other schedules. Tables go by the name, so it gains the partition's size.
    fn name_with(&self, chiplets: u32) -> String {
        let name = self.name();
        let smaller = SMALLER_CARDS.iter().find(|(model, _)| name.contains(model)).map(|&(_, whole)| whole);
        let whole = smaller.unwrap_or_else(|| chiplets_of(amd_target(&self.arch()).as_ref()));
        if chiplets < whole { format!("{name} ({} CUs)", self.processors()) } else { name }
    }

    fn info(&self, hip: &Hip, chiplets: u32) -> Info {
        Info {
            kind: Kind::Hip,
            name: self.name_with(chiplets),
            processors: self.processors(),
            memory_bytes: self.field(288),
            // HIP gives the L2 of one chiplet.
            l2_bytes: u64::from(self.field::<u32>(616)) * u64::from(chiplets),
            driver: Some(hip.version.to_string()),
            toolchain: hip.version.toolchain(),
        }
    }
}

fn amd_target(arch: &str) -> Option<Target> {
    Target::gpu_named(arch).filter(|target| target.gpu().is_some_and(|gpu| gpu.vendor == Vendor::Amd))
}

fn chiplets_of(target: Option<&Target>) -> u32 {
    target.and_then(Target::gpu).map_or(1, |gpu| gpu.chiplets)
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
    let target = amd_target(&properties.arch()).map(|target| target.on_processors(properties.processors()));
    let info = properties.info(hip, chiplets_of(target.as_ref()));
    Ok(Opened {
        driver: Arc::new(Gpu { hip, ordinal }),
        targets: target.into_iter().collect(),
        info,
        assembler: Assembler::None,
    })
}
