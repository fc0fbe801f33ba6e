//! Copies between the host and a device that the host does not wait for.

use crate::device::Backend;
use crate::error::Result;
use crate::{Buffer, Device, Error, gpu};

/// Host memory for the copies of one batch of work. On a GPU it is pinned, so the copies are queued with the launches. Any
/// other device copies at once.
pub struct Staging {
    device: Device,
    pinned: Option<gpu::Pinned>,
    /// How much of the pinned memory the queued copies use, and the parts of it that are being read into.
    used: usize,
    reads: Vec<[usize; 2]>,
    read: Vec<Vec<u8>>,
}

impl Staging {
    pub fn new(device: &Device, bytes: usize) -> Result<Staging> {
        let pinned = match device.backend() {
            Backend::Gpu(context) => Some(gpu::Pinned::new(context, bytes.max(1))?),
            _ => None,
        };
        Ok(Staging { device: device.clone(), pinned, used: 0, reads: Vec::new(), read: Vec::new() })
    }

    /// As [`Buffer::write`], and it waits as that does if the bytes do not fit.
    pub fn write(&mut self, to: &Buffer, bytes: &[u8]) -> Result<()> {
        self.check(&to.slice(0, bytes.len())?)?;
        let Some(pinned) = self.pinned.as_mut().filter(|it| self.used + bytes.len() <= it.len() / 2) else {
            return to.write(bytes);
        };
        // SAFETY: no queued copy uses the memory from `used` on. The buffer is this GPU's, and holds the bytes.
        unsafe { pinned.send(self.used, bytes, to.address() as u64) }?;
        self.used += bytes.len();
        Ok(())
    }

    /// Queues a read of a buffer. Writes leave half of the memory for reads, and more is an error.
    pub fn read(&mut self, from: &Buffer) -> Result<()> {
        self.check(from)?;
        let Some(pinned) = &mut self.pinned else { return from.read().map(|bytes| self.read.push(bytes)) };
        if self.used + from.len() > pinned.len() {
            return Err(Error::Input(format!("{from:?} do not fit in the memory for staging")));
        }
        // SAFETY: as in `write`.
        unsafe { pinned.fetch(self.used, from.len(), from.address() as u64) }?;
        self.reads.push([self.used, from.len()]);
        self.used += from.len();
        Ok(())
    }

    /// Waits for the copies, but for no work that was queued after the last. Returns what each read found.
    pub fn finish(&mut self) -> Result<Vec<Vec<u8>>> {
        if let Some(pinned) = &mut self.pinned {
            let bytes = pinned.wait()?;
            self.read.extend(self.reads.drain(..).map(|[start, len]| bytes[start..][..len].to_vec()));
        }
        self.used = 0;
        Ok(std::mem::take(&mut self.read))
    }

    fn check(&self, buffer: &Buffer) -> Result<()> {
        if !buffer.device().is(&self.device) {
            return Err(Error::Input("the buffer is another device's".into()));
        }
        buffer.check_own()
    }
}
