//! Sharing a GPU with another library in the process, which has streams of its own and may be capturing them.

use super::{Call, Context, Driver, Handle, Stream};
use crate::error::Result;
use std::collections::hash_map::Entry;
use std::sync::PoisonError;

/// A thread's capture mode: it may allocate and load while a stream is captured.
const RELAXED: u32 = 2;
/// A stream's capture status.
const NOT_CAPTURED: u32 = 0;

/// Does `work` without ending anyone's capture, and leaves the thread's current GPU as it was.
pub fn as_guest<T>(driver: &dyn Driver, work: impl FnOnce() -> T) -> Result<T> {
    let (current, mut mode) = (driver.current()?, RELAXED);
    driver.make_current()?;
    // SAFETY: the pointer is to a live local.
    let mut exchange = || unsafe { driver.api().exchange_capture_mode(&mut mode) };
    let result = exchange().map(|()| work()).and_then(|result| exchange().map(|()| result));
    driver.restore(current).and(result)
}

impl Context {
    /// Starts calls on another library's stream. To be called [`as_guest`].
    ///
    /// # Safety
    /// The stream is null or a live one of this GPU, and all that the calls refer to outlives their runs.
    pub unsafe fn start_on<'a>(&self, handle: Handle, calls: impl Iterator<Item = &'a Call>) -> Result<()> {
        let mut stream = Stream { handle, queue: 0, api: self.api, _held: None };
        for call in calls {
            if call.queue.is_some() && stream.queue == 0 {
                // SAFETY: the caller vouches for the stream.
                stream.queue = unsafe { self.queue_of(handle) }?;
            }
            self.driver.start(&stream, call)?;
        }
        Ok(())
    }

    /// Kernels that may run together must not share a counter. So each stream has one, and so has each part of a
    /// graph that was captured from one stream, since graphs can be replayed anywhere.
    unsafe fn queue_of(&self, stream: Handle) -> Result<u64> {
        let (mut status, mut capture) = (NOT_CAPTURED, 0);
        // The default stream cannot be captured, and HIP takes the question for an error.
        if !stream.0.is_null() {
            // SAFETY: the stream is live, and the pointers are to live locals.
            unsafe { self.api.capture_info(stream, &mut status, &mut capture) }?;
        }
        let mut queues = self.guest_queues.lock().unwrap_or_else(PoisonError::into_inner);
        match queues.entry((stream.0.addr(), (status != NOT_CAPTURED).then_some(capture))) {
            Entry::Occupied(known) => Ok(*known.get()),
            Entry::Vacant(place) => {
                let mut queue = 0;
                // SAFETY: the GPU is current, and the fill is of the new memory, ahead of its first use.
                unsafe { self.api.alloc(&mut queue, 4).and_then(|()| self.api.fill(queue, 0, 4, stream)) }?;
                Ok(*place.insert(queue))
            }
        }
    }
}
