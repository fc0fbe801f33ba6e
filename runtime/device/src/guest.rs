//! Running inside another library, such as PyTorch: on its streams, and on [borrowed](Device::borrow) memory.

use crate::device::Backend;
use crate::error::Result;
use crate::gpu::{self, Handle};
use crate::graph::gpu_calls;
use crate::{Device, Launch};
use std::ptr;

impl Device {
    /// Does `work`, which may load and bind, so that the other library does not notice: a stream that it is
    /// capturing goes on being captured, and the thread's current GPU stays as it was.
    pub fn as_guest<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        match self.backend() {
            Backend::Gpu(context) => gpu::as_guest(&*context.driver, work),
            _ => Ok(work()),
        }
    }

    /// As [`Device::run`], on a `CUstream` or a `hipStream_t`, which may be under capture. The CPU ignores it.
    ///
    /// # Safety
    /// The stream is 0 or a live one of this GPU. The launches' programs, this device and the tensors' memory outlive
    /// the run, and every replay of a graph that captures it: nothing here waits for that stream.
    pub unsafe fn run_on(&self, stream: usize, launches: &[Launch]) -> Result<()> {
        let Backend::Gpu(context) = self.backend() else { return self.run(launches) };
        self.check_own(launches)?;
        let stream = Handle(ptr::with_exposed_provenance_mut(stream));
        // SAFETY: the caller vouches for both.
        self.as_guest(|| unsafe { context.start_on(stream, gpu_calls(launches)) })?
    }
}
