//! A compiled CPU kernel with its arguments.

use super::Job;
use crate::Error;
use crate::arguments::Arguments;
use crate::error::Result;
use std::ops::Range;
use std::sync::Arc;
use tilewright_codegen::{CpuArguments, CpuKernel};
use tilewright_ir::{Line, MAX_DIM};

/// To be run only while its device's queue is held, unless it has peers.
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

    fn too_many_steps(&self, Line(line): Line) -> Error {
        let (name, limit) = (&self.0.name, i32::MAX - 1);
        Error::Input(format!("the loop in line {line} of kernel `{name}` has more than the limit of {limit} steps"))
    }
}

impl Job for Call {
    fn tiles(&self) -> Result<u64> {
        // SAFETY: the arguments match the plan and are alive.
        let tiles = unsafe { self.0.kernel.count(&self.0.words) }.map_err(|line| self.too_many_steps(line))?;
        if tiles > MAX_DIM.into() {
            return Err(Error::too_many_tiles(&self.0.name));
        }
        Ok(tiles)
    }

    fn run(&self, tiles: Range<u64>) -> Result<()> {
        // SAFETY: as above. The queue is held, so only this launch's tiles are touching the device's memory. A launch
        // with peers checks its indices as any other does, so what they write cannot lead it out of its tensors.
        unsafe { self.0.kernel.run(&self.0.words, tiles) }.map_err(|line| self.too_many_steps(line))
    }
}
