//! The IR interpreter as a device, so that whatever runs on a real one can run on it.

use crate::Error;
use crate::arguments::Arguments;
use crate::error::Result;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};
use tilewright_ir::{Bytes, Kernel, Trial};

pub struct Interpreter {
    processors: u32,
    /// Incremented on each launch, so that repeating a launch tries other orders.
    seed: AtomicU64,
}

impl Interpreter {
    pub fn new(processors: u32, seed: u64) -> Interpreter {
        Interpreter { processors, seed: seed.into() }
    }

    /// `arguments` were checked against the kernel, and their device's queue is held.
    pub fn run(&self, kernel: &Kernel, arguments: &Arguments) -> Result<()> {
        let memory = kernel.tensors.values().zip(&arguments.tensors).map(|(data, tensor)| {
            let (start, len) = (tensor.buffer().host(), tensor.buffer().len());
            // SAFETY: the memory is the host's and alive, a mutable tensor is writable and overlaps no other, and
            // nothing else touches any of it while the queue is held.
            unsafe {
                if data.mutable {
                    Bytes::Write(slice::from_raw_parts_mut(start, len))
                } else {
                    Bytes::Read(slice::from_raw_parts(start, len))
                }
            }
        });
        let blocks = (self.processors / kernel.cluster).max(1) * kernel.cluster;
        let trial = Trial { seed: self.seed.fetch_add(1, Ordering::Relaxed), blocks, races: true };
        tilewright_ir::interpret(kernel, &mut memory.collect::<Vec<_>>(), &arguments.scalars, &trial)
            .map_err(|fault| Error::Failed(fault.to_string()))
    }
}
