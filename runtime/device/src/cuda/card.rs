//! The cards that the driver sees, and the targets that each runs.

use super::library::{Cuda, NO_GPU};
use super::{Gpu, check, link};
use crate::error::Result;
use crate::gpu::{Opened, text};
use crate::{Error, Info, Kind};
use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute as Attribute};
use std::sync::Arc;
use tilewright_codegen::{Release, oldest_assembler};
use tilewright_passes::{Card, Target};

/// For each GPU, the reason it cannot be used, or `None` if it can. Fails if there is no GPU.
pub fn survey() -> Result<Vec<Option<String>>> {
    Cuda::get()?;
    let mut count = 0;
    // SAFETY: the driver is initialised, and the pointer is to a live local.
    check("cuDeviceGetCount", unsafe { sys::cuDeviceGetCount(&mut count) })?;
    if count <= 0 {
        return Err(Error::Unavailable(NO_GPU.into()));
    }
    let flaw = |ordinal| {
        let device = device(ordinal)?;
        let (card, name) = (card(device)?, name(device)?);
        let (major, minor) = (card.capability / 10, card.capability % 10);
        let why = format!("{name} has compute capability {major}.{minor}, and 8.0 or later is needed");
        Ok(targets(card).is_empty().then_some(why))
    };
    (0..count).map(flaw).collect()
}

pub fn open(ordinal: i32) -> Result<Opened> {
    let (cuda, device) = (Cuda::get()?, device(ordinal)?);
    let card = card(device)?;
    let gpu = Arc::new(Gpu::new(cuda, device, card.capability)?);
    let (assembler, release) = link::assembler(&gpu, oldest_assembler(&targets(card)))?;
    let mut memory = 0;
    // SAFETY: the device is valid, and the pointer is to a live local.
    check("cuDeviceTotalMem", unsafe { sys::cuDeviceTotalMem_v2(&mut memory, device) })?;
    let info = Info {
        kind: Kind::Cuda,
        name: name(device)?,
        processors: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        memory_bytes: memory as u64,
        l2_bytes: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?.into(),
        driver: Some(gpu.driver()),
        toolchain: format!("cuda-{release}"),
    };
    let is_assembled = |target: &Target| Release::parse(&release) >= Some(oldest_assembler([target]));
    let targets = targets(card).into_iter().chain(Target::native(card).into_iter().filter(is_assembled)).collect();
    Ok(Opened { driver: gpu, targets, info, assembler })
}

/// The targets with no native paths that a card runs, the fastest first. `sm_90a` is for Hopper alone; later cards lack `wgmma`.
fn targets(card: Card) -> Vec<Target> {
    match card.capability {
        ..80 => Vec::new(),
        90 => vec![Target::sm_90a(), Target::sm_80(card)],
        _ => vec![Target::sm_80(card)],
    }
}

fn device(ordinal: i32) -> Result<CUdevice> {
    let mut device = 0;
    // SAFETY: the driver is initialised, and the pointer is to a live local.
    check("cuDeviceGet", unsafe { sys::cuDeviceGet(&mut device, ordinal) })?;
    Ok(device)
}

fn card(device: CUdevice) -> Result<Card> {
    let major = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(Card {
        capability: 10 * major + minor,
        shared_bytes: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        processor_shared_bytes: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
    })
}

fn attribute(device: CUdevice, attribute: Attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: the device is valid, and the pointer is to a live local.
    check("cuDeviceGetAttribute", unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) })?;
    Ok(value.cast_unsigned())
}

fn name(device: CUdevice) -> Result<String> {
    let mut name = [0u8; 256];
    // SAFETY: the device is valid, and the driver writes no more than the length it is given.
    check("cuDeviceGetName", unsafe { sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device) })?;
    Ok(text(&name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_card_is_assembled_for_as_what_it_is() {
        let of = |capability| {
            let describe = |target: &Target| format!("{} as {}", target.name, target.gpu().unwrap().processor);
            targets(Card { capability, ..Card::A100 }).iter().map(describe).collect::<Vec<_>>()
        };
        assert!(of(75).is_empty());
        assert_eq!(of(89), ["sm_80 as sm_89"]);
        assert_eq!(of(90), ["sm_90a as sm_90a", "sm_80 as sm_90"]);
        assert_eq!(of(120), ["sm_80 as sm_120"]);
    }
}
