//! An open GPU, and its own stream.

use super::{Api, Driver, Handle};
use crate::error::Result;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tilewright_passes::Workspace;

/// `CU_STREAM_NON_BLOCKING`: the stream does not synchronise with the default stream.
const NON_BLOCKING: u32 = 1;

pub struct Context {
    pub driver: Arc<dyn Driver>,
    pub api: &'static Api,
    stream: Mutex<Handle>,
    /// The addresses of the tile counters and workspaces, keyed by stream, capture id and size.
    scratch: Mutex<HashMap<(usize, Option<u64>, usize), u64>>,
}

/// A stream, with proof that the GPU is current on this thread. If it is the context's own stream, this holds its lock.
/// Dropping an allocation, module or graph takes that lock too, so none may be dropped while this is held.
pub struct Stream<'a> {
    pub(super) handle: Handle,
    pub(super) api: &'static Api,
    pub(super) _held: Option<MutexGuard<'a, Handle>>,
}

impl Stream<'_> {
    pub fn raw(&self) -> Handle {
        self.handle
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { self.api.synchronize(self.raw()) }
    }
}

impl Context {
    pub fn new(driver: Arc<dyn Driver>) -> Result<Arc<Context>> {
        let (api, mut stream) = (driver.api(), Handle::NULL);
        driver.make_current()?;
        // SAFETY: the GPU is current, and the pointer is to a live local.
        unsafe { api.create_stream(&mut stream, NON_BLOCKING) }?;
        Ok(Arc::new(Context { driver, api, stream: Mutex::new(stream), scratch: Mutex::default() }))
    }

    /// Memory of at least `bytes` for a kernel's tile counter or its workspace. It starts with counters, which each kernel leaves at
    /// zero. Kernels that may run concurrently must not share it. So each stream has its own, and so does each stream within each
    /// capture, since a graph can be replayed on any stream.
    ///
    /// # Safety
    /// The GPU is current, and the stream is null or a live one of it.
    pub(super) unsafe fn scratch_of(&self, stream: Handle, capture: Option<u64>, bytes: usize) -> Result<u64> {
        let (mut known, bytes) =
            (self.scratch.lock().unwrap_or_else(PoisonError::into_inner), bytes.next_power_of_two());
        match known.entry((stream.0.addr(), capture, bytes)) {
            Entry::Occupied(known) => Ok(*known.get()),
            Entry::Vacant(place) => {
                let (mut address, counters) = (0, bytes.min(Workspace::COUNTER_BYTES as usize));
                // SAFETY: the GPU is current, and the fill is of the new memory, ahead of its first use.
                unsafe {
                    self.api.alloc(&mut address, bytes).and_then(|()| self.api.fill(address, 0, counters, stream))
                }?;
                Ok(*place.insert(address))
            }
        }
    }

    pub fn stream(&self) -> Result<Stream<'_>> {
        self.driver.make_current()?;
        let held = self.stream.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(Stream { handle: *held, api: self.api, _held: Some(held) })
    }

    /// Frees something once the work that may be using it has finished. A GPU fault is left for the next fallible call
    /// to report.
    pub fn retire(&self, free: impl FnOnce(&Api) -> Result<()>) {
        if let Ok(stream) = self.stream() {
            let _ = stream.synchronize();
            let _ = free(self.api);
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let stream = *self.stream.get_mut().unwrap_or_else(PoisonError::into_inner);
        let mut scratch = std::mem::take(self.scratch.get_mut().unwrap_or_else(PoisonError::into_inner)).into_values();
        // SAFETY: all that was made in the context holds it, so nothing is left to use that memory or the stream.
        self.retire(|api| unsafe { scratch.try_for_each(|address| api.free(address)).and(api.destroy_stream(stream)) });
    }
}
