//! An op that is compiled for the shapes and strides of a call, and binding it to borrowed memory.

use std::collections::BTreeSet;
use tilewright_device::{Device, Sequence, Tensor, dense_strides, is_dense, strided_bytes};
use tilewright_jit::{Choice, Error, Jit};
use tilewright_ops::{Op, Ready, Storage, TensorSpec};

/// One of an op's tensors in a call.
pub struct Slot {
    pub spec: TensorSpec,
    strides: Vec<usize>,
    pub origin: Origin,
    pub is_written: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Given,
    /// A dense and aligned copy of an input.
    Copied,
    Uninitialized,
    Zeros,
}

pub struct Plan {
    pub ready: Ready,
    /// The tensors that were given, in their order, and then the outputs that were not.
    pub slots: Vec<Slot>,
}

impl Plan {
    /// Compiles all that it needs. `op` is for dense tensors.
    pub fn new(jit: &Jit, op: &Op, given: Vec<(TensorSpec, Storage)>, choice: &Choice) -> Result<Plan, Error> {
        let placed = |but: &BTreeSet<String>| {
            let mut own = given.iter().filter(|(spec, _)| !but.contains(&spec.name));
            own.try_fold(op.clone(), |op, (spec, storage)| op.with_storage(&spec.name, storage.clone()))
        };
        // A copy costs a GPU far less than what a dense input loses by an odd address: its wide accesses and TMA.
        let is_shifted = |(spec, storage): &&(TensorSpec, Storage)| {
            !storage.starts_aligned && is_dense(&spec.shape, &storage.strides) && op.inputs().contains(spec)
        };
        let shifted = given.iter().filter(|_| jit.hardware().target.gpu().is_some()).filter(is_shifted);
        let mut copied: BTreeSet<_> = shifted.map(|(spec, _)| spec.name.clone()).collect();
        copied.extend(placed(&copied)?.needs_dense(jit));
        if let Some(TensorSpec { name, .. }) = op.outputs().iter().find(|spec| copied.contains(&spec.name)) {
            return Err(Error::Input(format!(
                "tensor `{name}` should be contiguous, since `{}` merges its axes",
                op.name()
            )));
        }
        let ready = placed(&copied)?.compile_bucket(jit, choice)?;

        let is_missing = |output: &&TensorSpec| given.iter().all(|(spec, _)| spec.name != output.name);
        let missing: Vec<_> = op.outputs().iter().filter(is_missing).cloned().collect();
        // The library's kernels write all of their outputs, but a user's may not.
        let overwritten = op.source().filter(|_| !missing.is_empty()).map(|_| ready.overwritten(jit)).transpose()?;
        let slot = |spec: TensorSpec, strides: Option<Vec<usize>>, origin| {
            let is_written = op.outputs().iter().any(|output| output.name == spec.name);
            Slot { strides: strides.unwrap_or_else(|| dense_strides(&spec.shape)), spec, origin, is_written }
        };
        let given = given.into_iter().map(|(spec, storage)| match copied.contains(&spec.name) {
            true => slot(spec, None, Origin::Copied),
            false => slot(spec, Some(storage.strides), Origin::Given),
        });
        let fresh =
            missing.into_iter().map(|spec| match overwritten.as_ref().is_none_or(|names| names.contains(&spec.name)) {
                true => slot(spec, None, Origin::Uninitialized),
                false => slot(spec, None, Origin::Zeros),
            });
        Ok(Plan { slots: given.chain(fresh).collect(), ready })
    }

    /// `addresses` has one for each slot, and then the scratch memory's.
    ///
    /// # Safety
    /// The launches run only while such tensors, and that much scratch memory, are at these addresses.
    pub unsafe fn bind(&self, device: &Device, addresses: &[usize]) -> Result<Sequence, Error> {
        // SAFETY: the caller vouches for the memory.
        let scratch = unsafe { device.borrow(addresses[self.slots.len()], self.ready.scratch_bytes()) };
        let mut tensors: Vec<Tensor> = Vec::with_capacity(self.slots.len());
        for (Slot { spec, strides, is_written, .. }, &address) in self.slots.iter().zip(addresses) {
            let (name, bytes) = (&spec.name, strided_bytes(spec.elem, &spec.shape, strides)?);
            if bytes > 0 && (address == 0 || !address.is_multiple_of(spec.elem.bytes() as usize)) {
                let why = if address == 0 { "has no memory" } else { "does not start at a whole element" };
                return Err(Error::Input(format!("tensor `{name}` {why}")));
            }
            // SAFETY: as above.
            let tensor = unsafe { device.borrow(address, bytes) }.strided(spec.elem, &spec.shape, strides)?;
            // Each launch checks its own tensors for overlap, but one kernel's output could overlap another's input.
            let clashes =
                |(other, earlier): &(&Slot, &Tensor)| (*is_written || other.is_written) && earlier.overlaps(&tensor);
            if let Some((other, _)) = self.slots.iter().zip(&tensors).find(clashes) {
                return Err(Error::Input(format!(
                    "tensors `{}` and `{name}` overlap, and one of them is written",
                    other.spec.name
                )));
            }
            tensors.push(tensor);
        }
        let named: Vec<_> = self.slots.iter().map(|slot| slot.spec.name.as_str()).zip(&tensors).collect();
        let launches = self.ready.bind(&named, &scratch)?;
        let regions: Vec<_> = tensors.iter().map(|tensor| tensor.buffer().clone()).chain([scratch]).collect();
        Ok(device.sequence(launches, &regions)?)
    }
}
