//! Page-locked host memory, which a GPU copies to and from in the order of its stream.

use super::Context;
use super::graph::Event;
use crate::error::Result;
use std::ptr;
use std::sync::Arc;

pub struct Pinned {
    context: Arc<Context>,
    address: usize,
    len: usize,
    /// It is recorded after a read. If a write was queued later, `is_recorded` is false.
    copied: Event,
    is_recorded: bool,
}

impl Pinned {
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Pinned> {
        let (copied, mut pointer) = (Event::new(context)?, ptr::null_mut());
        // SAFETY: making the event left the context current. The pointer is to a live local, and then to `len` bytes.
        unsafe {
            context.api.alloc_pinned(&mut pointer, len, 0)?;
            pointer.write_bytes(0, len);
        }
        Ok(Pinned { context: context.clone(), address: pointer.expose_provenance(), len, copied, is_recorded: false })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= self.len);
        ptr::with_exposed_provenance_mut(self.address + offset)
    }

    /// Puts `bytes` at `offset`, and queues their copy to the GPU.
    ///
    /// # Safety
    /// No queued copy uses that range, and `to` is an allocation of this GPU that holds them.
    pub unsafe fn send(&mut self, offset: usize, bytes: &[u8], to: u64) -> Result<()> {
        self.is_recorded = false;
        let (from, stream) = (self.at(offset, bytes.len()), self.context.stream()?);
        // SAFETY: the caller's promise. Both memories are freed only once the stream has drained.
        unsafe {
            from.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            self.context.api.write(to, from, bytes.len(), stream.raw())
        }
    }

    /// Queues a copy from the GPU to `offset`.
    ///
    /// # Safety
    /// As for [`Pinned::send`].
    pub unsafe fn fetch(&mut self, offset: usize, len: usize, from: u64) -> Result<()> {
        self.is_recorded = false;
        // SAFETY: as in `send`.
        unsafe { self.context.api.read(self.at(offset, len), from, len, self.context.stream()?.raw()) }?;
        self.copied.record()?;
        self.is_recorded = true;
        Ok(())
    }

    /// The memory, once all its copies are over.
    pub fn wait(&mut self) -> Result<&[u8]> {
        if !self.is_recorded {
            self.copied.record()?;
        }
        self.copied.wait()?;
        // SAFETY: the memory is initialised, and no copy can be queued while it is borrowed.
        Ok(unsafe { std::slice::from_raw_parts(self.at(0, self.len), self.len) })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory is this one's, and no copy is left.
        self.context.retire(|api| unsafe { api.free_pinned(self.at(0, 0)) });
    }
}
