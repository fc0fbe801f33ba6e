//! Device memory: allocations, and ranges of them.
//!
//! A buffer's bytes are only touched in its device's queue, so handles can be shared freely between threads. The
//! exception is a launch on a tensor that ranks share: on the host it runs outside the queue, so that its peers can run too.

use crate::device::Backend;
use crate::error::Result;
use crate::{Device, Error, MappedFile, Tensor, gpu};
use memmap2::{MmapMut, MmapRaw};
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, ptr};
use tilewright_ir::Elem;

/// Unless it was compiled for another placement, a GPU kernel needs a tensor to start at a multiple of this many bytes.
pub const ALIGNMENT: usize = 16;

/// The chunk size for copying a file. Only one chunk at a time counts twice towards the process's memory.
const FILE_PIECE: usize = 16 << 20;

pub(crate) enum Memory {
    Host(MmapRaw),
    Gpu(gpu::Allocation),
    /// Another library's, at this address.
    Borrowed(usize),
    /// The memory of several GPUs. Buffers refer to it only through a `Shared`.
    Spread(gpu::Spread),
    Shared(Share),
}

/// One rank's hold on memory that all its peers use.
pub(crate) struct Share {
    pub memory: Arc<Memory>,
    /// What the interpreter knows of the order of the ranks' accesses.
    pub order: Arc<tilewright_ir::Peers>,
    pub rank: u32,
}

impl Memory {
    fn address(&self) -> usize {
        match self {
            Memory::Host(pages) => pages.as_mut_ptr().expose_provenance(),
            Memory::Gpu(allocation) => allocation.address() as usize,
            Memory::Borrowed(address) => *address,
            Memory::Spread(spread) => spread.address as usize,
            Memory::Shared(share) => share.memory.address(),
        }
    }
}

/// A range of bytes on a device. The memory lives as long as any buffer, tensor or launch refers to it.
#[derive(Clone)]
pub struct Buffer {
    device: Device,
    memory: Arc<Memory>,
    offset: usize,
    len: usize,
}

impl Device {
    /// Zeroed memory.
    pub fn alloc(&self, bytes: usize) -> Result<Buffer> {
        let info = self.info();
        let full = |why: String| Error::Failed(format!("cannot allocate {bytes} bytes on {}: {why}", info.name));
        if bytes as u64 > info.memory_bytes {
            return Err(full(format!("it has {} in all", info.memory_bytes)));
        }
        let padded = bytes.max(1).next_multiple_of(ALIGNMENT);
        let memory = match self.backend() {
            Backend::Gpu(context) => {
                Memory::Gpu(gpu::Allocation::new(context, padded).map_err(|e| full(e.to_string()))?)
            }
            // Fresh pages cost nothing until they are written, which suits a KV cache.
            _ => Memory::Host(MmapMut::map_anon(padded).map_err(|error| full(error.to_string()))?.into()),
        };
        Ok(Buffer::new(self, memory, bytes))
    }

    /// Copies a range of a file to the device. Using the mapped pages directly would let a rewrite of the file change
    /// them during a run.
    pub fn copy_file(&self, file: &MappedFile, range: Range<usize>) -> Result<Buffer> {
        let Some(bytes) = file.bytes().get(range.clone()) else {
            return Err(Error::Input(format!("bytes {range:?} are not in a file of {}", file.bytes().len())));
        };
        let buffer = self.alloc(bytes.len())?;
        for (offset, piece) in (0..).step_by(FILE_PIECE).zip(bytes.chunks(FILE_PIECE)) {
            buffer.slice(offset, piece.len())?.write(piece)?;
            file.release(range.start + offset..range.start + offset + piece.len());
        }
        Ok(buffer)
    }

    /// Memory that another library owns, for kernels alone: it cannot be read or written from here.
    ///
    /// # Safety
    /// Whenever a launch on it runs, the range is memory of this device, holds whole aligned elements, and is
    /// touched by nothing else in a way that conflicts.
    pub unsafe fn borrow(&self, address: usize, len: usize) -> Buffer {
        Buffer::new(self, Memory::Borrowed(address), len)
    }
}

impl Buffer {
    pub(crate) fn new(device: &Device, memory: Memory, len: usize) -> Buffer {
        Buffer { device: device.clone(), memory: Arc::new(memory), offset: 0, len }
    }

    pub(crate) fn into_memory(self) -> Arc<Memory> {
        self.memory
    }

    pub(crate) fn share(&self) -> Option<&Share> {
        if let Memory::Shared(share) = &*self.memory { Some(share) } else { None }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn slice(&self, offset: usize, len: usize) -> Result<Buffer> {
        if !offset.is_multiple_of(ALIGNMENT) {
            return Err(Error::Input(format!("a slice must start at a multiple of {ALIGNMENT} bytes, not {offset}")));
        }
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(Error::Input(format!("{len} bytes at {offset} do not fit in a buffer of {}", self.len)));
        }
        Ok(Buffer { offset: self.offset + offset, len, ..self.clone() })
    }

    /// A tensor over the front of the buffer.
    pub fn tensor(&self, elem: Elem, shape: &[usize]) -> Result<Tensor> {
        Tensor::over(self, elem, shape)
    }

    /// The same with a stride for each axis, in elements.
    pub fn strided(&self, elem: Elem, shape: &[usize], strides: &[usize]) -> Result<Tensor> {
        Tensor::strided(self, elem, shape, strides)
    }

    /// Overwrites the front of the buffer, after the launches that have been started.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        self.slice(0, bytes.len())?.check_own()?;
        if let Memory::Gpu(allocation) = &*self.memory {
            return allocation.write(self.offset, bytes);
        }
        let _queue = self.device.queue();
        // SAFETY: the range is writable and in bounds, nothing else touches it while the queue is held, and no
        // reference to it is ever handed out, so `bytes` lies elsewhere.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.host(), bytes.len()) };
        Ok(())
    }

    /// As [`Buffer::write`], but on a GPU it runs beside the queued work, and is over when it returns. None of that
    /// work may use the buffer.
    pub fn write_out_of_turn(&self, bytes: &[u8]) -> Result<()> {
        let Memory::Gpu(allocation) = &*self.memory else { return self.write(bytes) };
        self.slice(0, bytes.len())?.check_own()?;
        allocation.write_out_of_turn(self.offset, bytes)
    }

    /// Sets every byte. `0xFF` makes NaN in each float type and -1 in `i32`.
    pub fn fill(&self, byte: u8) -> Result<()> {
        self.check_own()?;
        if let Memory::Gpu(allocation) = &*self.memory {
            return allocation.fill(self.offset, self.len, byte);
        }
        let _queue = self.device.queue();
        // SAFETY: as in `write`.
        unsafe { ptr::write_bytes(self.host(), byte, self.len) };
        Ok(())
    }

    /// Overwrites the front of the buffer with another of the same device, after the launches that have been started.
    pub fn copy_from(&self, from: &Buffer) -> Result<()> {
        let to = self.slice(0, from.len)?;
        to.check_own().and(from.check_own())?;
        if !from.device.is(&self.device) || to.overlaps(from) {
            return Err(Error::Input("a copy needs two separate ranges of one device".into()));
        }
        if let (Memory::Gpu(own), Memory::Gpu(other)) = (&*self.memory, &*from.memory) {
            return own.copy(self.offset, other, from.offset, from.len);
        }
        let _queue = self.device.queue();
        // SAFETY: both ranges are in bounds and apart, and nothing else touches them while the queue is held.
        unsafe { ptr::copy_nonoverlapping(from.host(), self.host(), from.len) };
        Ok(())
    }

    /// Copies `len` bytes to another part of the buffer, as [`Buffer::copy_from`] does. The parts need not be aligned.
    ///
    /// # Panics
    /// If either part lies outside the buffer, or they overlap.
    pub fn copy_within(&self, from: usize, to: usize, len: usize) -> Result<()> {
        assert!(len <= self.len && from.max(to) <= self.len - len && from.abs_diff(to) >= len);
        let part = |start: usize| Buffer { offset: self.offset + start, len, ..self.clone() };
        part(to).copy_from(&part(from))
    }

    /// The contents, once the launches that have been started are over.
    pub fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len];
        self.read_into(&mut bytes)?;
        Ok(bytes)
    }

    /// As [`Buffer::read`], but reads the first `bytes.len()` bytes into `bytes`.
    ///
    /// # Panics
    /// If `bytes` is longer than the buffer.
    pub fn read_into(&self, bytes: &mut [u8]) -> Result<()> {
        assert!(bytes.len() <= self.len);
        self.check_own()?;
        if let Memory::Gpu(allocation) = &*self.memory {
            return allocation.read(self.offset, bytes);
        }
        let _queue = self.device.queue();
        // SAFETY: the range is in bounds, and nothing writes it while the queue is held.
        unsafe { ptr::copy_nonoverlapping(self.host(), bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    pub(crate) fn check_own(&self) -> Result<()> {
        if matches!(*self.memory, Memory::Borrowed(_)) {
            return Err(Error::Input("the buffer is borrowed, and only kernels can touch it".into()));
        } else if self.share().is_some() {
            return Err(Error::Input("the buffer is shared among ranks, and only kernels can touch it".into()));
        }
        Ok(())
    }

    /// Where it starts, in the device's address space.
    pub fn address(&self) -> usize {
        self.offset + self.memory.address()
    }

    /// The same as a pointer, for a device that works in the host's memory.
    pub(crate) fn host(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address())
    }

    /// Whether both are parts of one allocation, or of one borrowed range.
    pub(crate) fn shares_memory(&self, other: &Buffer) -> bool {
        Arc::ptr_eq(&self.memory, &other.memory)
    }

    /// Whether two buffers of the same device overlap.
    pub fn overlaps(&self, other: &Buffer) -> bool {
        let (a, b) = (self.address(), other.address());
        a.max(b) < (a + self.len).min(b + other.len)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes on {}", self.len, self.device.info().kind)
    }
}
