//! GPU memory. Copies and fills go through the context's stream, in order with launches, but for a write out of turn.

use super::{Context, Stream};
use crate::error::Result;
use std::sync::Arc;

pub struct Allocation {
    context: Arc<Context>,
    address: u64,
    len: usize,
}

impl Allocation {
    /// `len` zeroed bytes, at least one.
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Allocation> {
        let mut address = 0;
        let stream = context.stream()?;
        // SAFETY: the context is current, and the pointer is to a live local.
        unsafe { context.api.alloc(&mut address, len) }?;
        drop(stream);
        let allocation = Allocation { context: context.clone(), address, len };
        allocation.fill(0, len, 0)?;
        Ok(allocation)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    /// Calls `copy` with the address of a range, unless that is empty.
    fn with_range(&self, offset: usize, len: usize, copy: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        assert!(offset + len <= self.len);
        if len == 0 { Ok(()) } else { copy(self.address + offset as u64) }
    }

    pub fn fill(&self, offset: usize, len: usize, byte: u8) -> Result<()> {
        let stream = self.context.stream()?;
        // SAFETY: the range is in bounds, and is not freed until the stream has drained.
        self.with_range(offset, len, |to| unsafe { self.context.api.fill(to, byte, len, stream.raw()) })
    }

    pub fn copy(&self, to: usize, source: &Allocation, from: usize, len: usize) -> Result<()> {
        let stream = self.context.stream()?;
        // SAFETY: as in `fill`, for both ranges.
        let copy = |from| self.with_range(to, len, |to| unsafe { self.context.api.copy(to, from, len, stream.raw()) });
        source.with_range(from, len, copy)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.write_on(&self.context.stream()?, offset, bytes)
    }

    pub fn write_out_of_turn(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.write_on(&self.context.side_stream()?, offset, bytes)
    }

    fn write_on(&self, stream: &Stream, offset: usize, bytes: &[u8]) -> Result<()> {
        self.with_range(offset, bytes.len(), |to| {
            // SAFETY: both ranges are in bounds, and `bytes` is borrowed until the stream has drained.
            unsafe { self.context.api.write(to, bytes.as_ptr(), bytes.len(), stream.raw()) }
        })?;
        stream.synchronize()
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let stream = self.context.stream()?;
        self.with_range(offset, bytes.len(), |from| {
            // SAFETY: as in `write`.
            unsafe { self.context.api.read(bytes.as_mut_ptr(), from, bytes.len(), stream.raw()) }
        })?;
        stream.synchronize()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is this allocation's, and no work that uses it is left.
        self.context.retire(|api| unsafe { api.free(self.address) });
    }
}
