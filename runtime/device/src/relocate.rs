//! Points bound GPU launches at other memory, which costs the host far less than binding them again.

use crate::error::Result;
use crate::gpu::{Call, Driver, Parameter, overlap};
use crate::{ALIGNMENT, Buffer, Launch};
use std::sync::{Mutex, PoisonError};

/// The calls of some launches, and where their parameters refer to each of some regions of memory.
pub struct Relocatable {
    /// The calls, and the address of each region as they have it now.
    current: Mutex<(Vec<Call>, Vec<usize>)>,
    regions: Vec<Region>,
}

struct Region {
    len: usize,
    /// The launches were checked for an address with this remainder by [`ALIGNMENT`].
    remainder: usize,
    is_written: bool,
    references: Vec<Reference>,
}

struct Reference {
    call: usize,
    parameter: usize,
    offset: usize,
    is_map: bool,
}

impl Relocatable {
    /// A tensor that is part of no region stays where it is.
    pub fn new(launches: &[Launch], buffers: &[Buffer]) -> Relocatable {
        let region = |it: &Buffer| Region {
            len: it.len(),
            remainder: it.address() % ALIGNMENT,
            is_written: false,
            references: Vec::new(),
        };
        let (mut regions, mut calls): (Vec<_>, _) = (buffers.iter().map(region).collect(), Vec::new());
        for (launch, call) in launches.iter().flat_map(|launch| launch.0.gpu.iter().map(move |call| (launch, call))) {
            for &(parameter, tensor, is_map) in &call.tensors {
                let buffer = launch.0.arguments.tensors[tensor].buffer();
                if let Some(place) = buffers.iter().position(|region| region.shares_memory(buffer)) {
                    let offset = buffer.address() - buffers[place].address();
                    regions[place].is_written |= launch.plan().tensors[tensor].mutable;
                    regions[place].references.push(Reference { call: calls.len(), parameter, offset, is_map });
                }
            }
            calls.push(call.duplicate());
        }
        // No move makes a region that is written overlap another, so what is settled stays so.
        overlap(&mut calls, true);
        Relocatable { current: Mutex::new((calls, buffers.iter().map(Buffer::address).collect())), regions }
    }

    /// Whether the checks that the launches have passed surely hold with the regions at these addresses too.
    pub fn suits(&self, addresses: &[usize]) -> bool {
        let placed = || self.regions.iter().zip(addresses.iter().copied()).filter(|(region, _)| region.len > 0);
        placed().enumerate().all(|(place, (region, at))| {
            let clashes = |(other, start): (&Region, usize)| {
                (region.is_written || other.is_written) && at.max(start) < (at + region.len).min(start + other.len)
            };
            at != 0 && at % ALIGNMENT == region.remainder && !placed().take(place).any(clashes)
        })
    }

    /// Gives `work` the calls for the regions at these addresses. The GPU must be current.
    pub fn at<T>(
        &self,
        driver: &dyn Driver,
        addresses: &[usize],
        work: impl FnOnce(&[Call]) -> Result<T>,
    ) -> Result<T> {
        let (calls, current) = &mut *self.current.lock().unwrap_or_else(PoisonError::into_inner);
        for ((region, &address), current) in self.regions.iter().zip(addresses).zip(current) {
            // After a failure the region has no one address, so the next run sets all its references.
            if std::mem::take(current) != address {
                for &Reference { call, parameter, offset, is_map } in &region.references {
                    let (parameter, address) = (&mut calls[call].parameters[parameter], (address + offset) as u64);
                    match is_map {
                        true => driver.move_tensor_map(parameter, address)?,
                        false => *parameter = Parameter::new(&address.to_le_bytes()),
                    }
                }
            }
            *current = address;
        }
        work(calls)
    }
}
