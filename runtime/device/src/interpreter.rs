//! The IR interpreter as a device, so that whatever runs on a real one can run on it.

use crate::arguments::Arguments;
use crate::error::Result;
use crate::{Device, Error, Tensor};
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

    /// `arguments` were checked against the kernel, and the device's queue is held unless they have peers. Such a launch
    /// runs on copies of its own tensors, and holds the queue only to copy them.
    pub fn run(&self, device: &Device, kernel: &Kernel, arguments: &Arguments) -> Result<()> {
        let has_peers = arguments.has_peers();
        let queue = || has_peers.then(|| device.queue());
        // SAFETY: the memory is the host's and alive, and nothing else touches any of it while the queue is held.
        let bytes = |tensor: &Tensor| unsafe { slice::from_raw_parts(tensor.buffer().host(), tensor.buffer().len()) };
        // Another tensor may lie between the elements of one that is not dense, so the kernel runs on a copy of that.
        let needs_copy = |tensor: &Tensor| tensor.buffer().share().is_none() && (has_peers || !tensor.is_dense());
        let copy = |tensor: &Tensor| needs_copy(tensor).then(|| [(); 2].map(|()| bytes(tensor).to_vec()));
        let held = queue();
        let mut copies: Vec<_> = arguments.tensors.iter().map(copy).collect();
        drop(held);
        let memory = kernel.tensors.values().zip(&arguments.tensors).zip(&mut copies).map(|((data, tensor), copy)| {
            match copy {
                Some([copy, _]) => Bytes::Write(copy),
                None if let Some(share) = tensor.buffer().share() => {
                    // SAFETY: the memory is the host's and alive, and interpreters touch it only as atomic bytes.
                    let bytes = unsafe { slice::from_raw_parts(tensor.buffer().host().cast(), tensor.buffer().len()) };
                    Bytes::Shared(bytes, &share.order, share.rank)
                }
                // SAFETY: as above, and a mutable tensor is writable and overlaps no other.
                None if data.mutable => {
                    Bytes::Write(unsafe { slice::from_raw_parts_mut(tensor.buffer().host(), tensor.buffer().len()) })
                }
                None => Bytes::Read(bytes(tensor)),
            }
        });
        let blocks = (self.processors / kernel.cluster).max(1) * kernel.cluster;
        let trial = Trial { seed: self.seed.fetch_add(1, Ordering::Relaxed), blocks, races: true };
        let outcome = tilewright_ir::interpret(kernel, &mut memory.collect::<Vec<_>>(), &arguments.scalars, &trial);
        let _held = queue();
        for (tensor, [after, before]) in arguments.tensors.iter().zip(copies).filter_map(|(it, copy)| Some((it, copy?)))
        {
            for place in (0..after.len()).filter(|&place| after[place] != before[place]) {
                // SAFETY: as above, since only a mutable tensor has changed.
                unsafe { tensor.buffer().host().add(place).write(after[place]) };
            }
        }
        outcome.map_err(|fault| Error::Failed(fault.to_string()))
    }
}
