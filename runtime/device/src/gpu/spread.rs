//! One range of addresses whose equal parts lie on several GPUs, and which all of them can access.
//!
//! It is made with the virtual memory calls, which CUDA and HIP spell alike. They are looked up only here, so a driver
//! that lacks them still runs everything else.

use super::{Context, Status, symbol};
use crate::error::Result;
use std::collections::BTreeSet;
use std::sync::Arc;
use tilewright_passes::Vendor;

/// `CU_MEM_ALLOCATION_TYPE_PINNED`, and `hipMemAllocationTypeUncached`, which keeps a peer's writes out of AMD's L2.
const PINNED: u32 = 1;
const UNCACHED: u32 = 0x4000_0000;
const ON_DEVICE: u32 = 1;
const READ_AND_WRITE: u32 = 3;

/// `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: u32,
    export: u32,
    location: [u32; 2],
    unused: [u64; 2],
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Access {
    location: [u32; 2],
    flags: u32,
}

/// Calls the function that CUDA names `cu` and HIP `hip`, followed by `$name`.
macro_rules! call {
    ($api:expr, $name:literal, $($argument:expr => $type:ty),*) => {{
        let name = if $api.vendor == Vendor::Nvidia { concat!("cu", $name) } else { concat!("hip", $name) };
        symbol::<unsafe extern "C" fn($($type),*) -> Status>($api.library, name)
            .and_then(|function| $api.check(name, function($($argument),*)))
    }};
}

pub struct Spread {
    contexts: Vec<Arc<Context>>,
    pub address: u64,
    /// The bytes from one part to the next.
    pub pitch: usize,
    mapped: usize,
}

impl Spread {
    /// At least `bytes` zeroed bytes on each context's GPU. It fails if one of the GPUs cannot reach another.
    pub fn new(contexts: Vec<Arc<Context>>, bytes: usize) -> Result<Spread> {
        let api = contexts[0].api;
        let kind = if api.vendor == Vendor::Nvidia { PINNED } else { UNCACHED };
        let locations: Vec<_> = contexts.iter().map(|context| [ON_DEVICE, context.driver.ordinal()]).collect();
        let properties = |location| Properties { kind, export: 0, location, unused: [0; 2] };
        let readers = BTreeSet::from_iter(&locations).into_iter();
        let readers: Vec<_> = readers.map(|&location| Access { location, flags: READ_AND_WRITE }).collect();
        contexts[0].driver.make_current()?;
        // SAFETY: the types are those of both vendors' headers, a GPU is current, the pointers are to live locals, and each
        // part lies within the reserved range.
        unsafe {
            let (mut granule, mut address) = (1, 0);
            for &location in &locations {
                let (mut own, properties) = (0, properties(location));
                call!(api, "MemGetAllocationGranularity", &mut own => *mut usize, &properties => *const Properties, 0 => u32)?;
                granule = granule.max(own);
            }
            let pitch = bytes.max(1).next_multiple_of(granule);
            let len = pitch * contexts.len();
            call!(api, "MemAddressReserve", &mut address => *mut u64, len => usize, granule => usize, 0 => u64, 0 => u64)?;
            let mut spread = Spread { contexts: contexts.clone(), address, pitch, mapped: 0 };
            for (context, location) in contexts.iter().zip(locations) {
                let (stream, part) = (context.stream()?, spread.part(spread.mapped));
                let (mut memory, properties) = (0, properties(location));
                call!(api, "MemCreate", &mut memory => *mut u64, pitch => usize, &properties => *const Properties, 0 => u64)?;
                let mapped = call!(api, "MemMap", part => u64, pitch => usize, 0 => usize, memory => u64, 0 => u64);
                spread.mapped += usize::from(mapped.is_ok());
                // The mapping keeps the memory alive.
                mapped.and(call!(api, "MemRelease", memory => u64))?;
                let (first, count) = (readers.as_ptr(), readers.len());
                call!(api, "MemSetAccess", part => u64, pitch => usize, first => *const Access, count => usize)?;
                api.fill(part, 0, pitch, stream.raw())?;
                stream.synchronize()?;
            }
            Ok(spread)
        }
    }

    fn part(&self, index: usize) -> u64 {
        self.address + (index * self.pitch) as u64
    }
}

impl Drop for Spread {
    fn drop(&mut self) {
        self.contexts[1..].iter().for_each(|context| context.retire(|_| Ok(())));
        // SAFETY: as in `new`, and no GPU has work left that uses the range.
        self.contexts[0].retire(|api| unsafe {
            for index in 0..self.mapped {
                call!(api, "MemUnmap", self.part(index) => u64, self.pitch => usize)?;
            }
            call!(api, "MemAddressFree", self.address => u64, self.pitch * self.contexts.len() => usize)
        });
    }
}
