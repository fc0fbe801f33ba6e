//! A compiled CPU kernel with its arguments.

use super::Job;
use crate::Error;
use crate::arguments::Arguments;
use crate::error::Result;
use std::ops::Range;
use std::sync::Arc;
use tilewright_codegen::{CpuArguments, CpuKernel};
use tilewright_ir::MAX_DIM;

/// To be run only while its device's queue is held.
#[derive(Clone)]
pub struct Call(Arc<Bound>);

struct Bound {
    name: String,
    kernel: Arc<CpuKernel>,
    words: CpuArguments,
    /// Keeps alive what `words` points at.
    _arguments: Arc<Arguments>,
}

impl Call {
    /// `arguments` were checked against the kernel's plan.
    pub fn new(name: &str, kernel: &Arc<CpuKernel>, arguments: &Arc<Arguments>) -> Call {
        let words =
            CpuArguments::new(arguments.tensors.iter().map(|tensor| tensor.buffer().host()), &arguments.scalars);
        Call(Arc::new(Bound { name: name.to_owned(), kernel: kernel.clone(), words, _arguments: arguments.clone() }))
    }
}

impl Job for Call {
    fn tiles(&self) -> Result<u64> {
        // SAFETY: the arguments match the plan and are alive.
        let tiles = unsafe { self.0.kernel.count(&self.0.words) };
        if tiles > MAX_DIM.into() {
            return Err(Error::too_many_tiles(&self.0.name));
        }
        Ok(tiles)
    }

    fn run(&self, tiles: Range<u64>) {
        // SAFETY: as above. The queue is held, so only this launch's tiles are touching the device's memory.
        unsafe { self.0.kernel.run(&self.0.words, tiles) }
    }
}
