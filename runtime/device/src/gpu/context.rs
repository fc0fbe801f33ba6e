//! An open GPU, and the one stream that all its work goes through.

use super::{Api, Driver, Handle};
use crate::error::Result;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// A stream's flag: it does not wait for the default stream.
const NON_BLOCKING: u32 = 1;

pub struct Context {
    pub driver: Arc<dyn Driver>,
    pub api: &'static Api,
    stream: Mutex<Handle>,
    /// The counter from which kernels take tiles. Each leaves it zero, and one stream runs one at a time.
    pub queue: u64,
}

/// Proof that the GPU is current on this thread, and that no other thread is using its stream. Dropping an
/// allocation, module or graph takes the stream too, so none may be dropped while this is held.
pub struct Stream<'a> {
    handle: MutexGuard<'a, Handle>,
    api: &'static Api,
}

impl Stream<'_> {
    pub fn raw(&self) -> Handle {
        *self.handle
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
        Ok(Arc::new(Context { driver, api, stream: Mutex::new(stream), queue }))
    }

    pub fn stream(&self) -> Result<Stream<'_>> {
        self.driver.make_current()?;
        Ok(Stream { handle: self.stream.lock().unwrap_or_else(PoisonError::into_inner), api: self.api })
    }

    /// Frees something once the work that may be using it is over. If the GPU has faulted, the next call that can
    /// report it will.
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
        // SAFETY: all that was made in the context holds it, so nothing is left to use the queue or the stream.
        self.retire(|api| unsafe { api.free(self.queue).and(api.destroy_stream(stream)) });
    }
}
