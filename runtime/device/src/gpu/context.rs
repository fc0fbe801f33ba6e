//! An open GPU, and its own streams.

use super::{Api, Driver, Handle};
use crate::error::Result;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tilewright_passes::Param;

/// `CU_STREAM_NON_BLOCKING`: the stream does not synchronise with the default stream.
const NON_BLOCKING: u32 = 1;

pub struct Context {
    pub driver: Arc<dyn Driver>,
    pub api: &'static Api,
    stream: Mutex<Handle>,
    /// Null until it is needed, since on AMD every stream takes one of a few hardware queues.
    side_stream: Mutex<Handle>,
    scratch: Mutex<HashMap<(usize, Scratch), u64>>,
}

/// Memory that a stream's kernels share, and that those which may run concurrently must not.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Scratch {
    /// Each kernel leaves them at zero. A capture has its own, since a graph can be replayed on any stream.
    Counters { capture: Option<u64> },
    /// Its size is a power of two, so that a stream has few.
    Workspace { bytes: usize },
}

impl Scratch {
    pub fn workspace(bytes: usize) -> Scratch {
        Scratch::Workspace { bytes: bytes.next_power_of_two() }
    }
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
        let (stream, side_stream) = (Mutex::new(stream), Mutex::new(Handle::NULL));
        Ok(Arc::new(Context { driver, api, stream, side_stream, scratch: Mutex::default() }))
    }

    /// The address of a stream's `scratch`, which lasts as long as the context.
    ///
    /// # Safety
    /// The GPU is current, and the stream is null or a live one of it.
    pub(super) unsafe fn scratch_of(&self, stream: Handle, scratch: Scratch) -> Result<u64> {
        match self.scratch.lock().unwrap_or_else(PoisonError::into_inner).entry((stream.0.addr(), scratch)) {
            Entry::Occupied(known) => Ok(*known.get()),
            Entry::Vacant(place) => {
                let mut address = 0;
                // SAFETY: the GPU is current, and the fill is of the new memory, ahead of its first use.
                unsafe {
                    match scratch {
                        Scratch::Workspace { bytes } => self.api.alloc(&mut address, bytes)?,
                        Scratch::Counters { .. } => {
                            self.api.alloc(&mut address, Param::COUNTER_BYTES)?;
                            self.api.fill(address, 0, Param::COUNTER_BYTES, stream)?;
                        }
                    }
                }
                Ok(*place.insert(address))
            }
        }
    }

    pub fn stream(&self) -> Result<Stream<'_>> {
        self.driver.make_current()?;
        let held = self.stream.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(Stream { handle: *held, api: self.api, _held: Some(held) })
    }

    /// For copies that do not wait for the other stream. Its user leaves it empty.
    pub fn side_stream(&self) -> Result<Stream<'_>> {
        self.driver.make_current()?;
        let mut held = self.side_stream.lock().unwrap_or_else(PoisonError::into_inner);
        if held.0.is_null() {
            // SAFETY: the GPU is current, and the pointer is to a live handle.
            unsafe { self.api.create_stream(&mut *held, NON_BLOCKING) }?;
        }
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
        let streams =
            [&mut self.stream, &mut self.side_stream].map(|it| *it.get_mut().unwrap_or_else(PoisonError::into_inner));
        let mut streams = streams.into_iter().filter(|it| !it.0.is_null());
        let mut scratch = std::mem::take(self.scratch.get_mut().unwrap_or_else(PoisonError::into_inner)).into_values();
        // SAFETY: all that was made in the context holds it, so nothing is left to use that memory or the streams.
        self.retire(|api| unsafe {
            scratch.try_for_each(|address| api.free(address)).and(streams.try_for_each(|it| api.destroy_stream(it)))
        });
    }
}
