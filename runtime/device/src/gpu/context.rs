//! An open GPU, and its own stream.

use super::{Api, Driver, Handle};
use crate::error::Result;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// `CU_STREAM_NON_BLOCKING`: the stream does not synchronise with the default stream.
const NON_BLOCKING: u32 = 1;

pub struct Context {
    pub driver: Arc<dyn Driver>,
    pub api: &'static Api,
    stream: Mutex<Handle>,
    queue: u64,
    /// The tile counters of other libraries' streams, keyed by stream and capture id.
    pub(super) guest_queues: Mutex<HashMap<(usize, Option<u64>), u64>>,
}

/// A stream, with proof that the GPU is current on this thread. If it is the context's own stream, this holds its lock.
/// Dropping an allocation, module or graph takes that lock too, so none may be dropped while this is held.
pub struct Stream<'a> {
    pub(super) handle: Handle,
    /// The address of the dynamic tile scheduler's counter. Each kernel leaves it at zero, and only one kernel of a
    /// stream uses it at a time.
    pub queue: u64,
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
        let (api, mut stream, mut queue) = (driver.api(), Handle::NULL, 0);
        driver.make_current()?;
        // SAFETY: the GPU is current, and the pointers are to live locals.
        unsafe {
            api.create_stream(&mut stream, NON_BLOCKING)?;
            api.alloc(&mut queue, 4)?;
            api.fill(queue, 0, 4, stream)?;
        }
        Ok(Arc::new(Context { driver, api, stream: Mutex::new(stream), queue, guest_queues: Mutex::default() }))
    }

    pub fn stream(&self) -> Result<Stream<'_>> {
        self.driver.make_current()?;
        let held = self.stream.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(Stream { handle: *held, queue: self.queue, api: self.api, _held: Some(held) })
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
        let guests = std::mem::take(self.guest_queues.get_mut().unwrap_or_else(PoisonError::into_inner));
        let mut queues = guests.into_values().chain([self.queue]);
        // SAFETY: all that was made in the context holds it, so nothing is left to use the queues or the stream.
        self.retire(|api| unsafe { queues.try_for_each(|queue| api.free(queue)).and(api.destroy_stream(stream)) });
    }
}
