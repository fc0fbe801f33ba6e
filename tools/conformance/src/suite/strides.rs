//! Draws strides for an op's tensors, and runs it on tensors that have them. The bytes between elements are poison, and must stay so.

use crate::rig::{POISON, Rig, Stop, Tried};
use rand::RngExt;
use rand::seq::{IndexedRandom, SliceRandom};
use std::collections::BTreeMap;
use tilewright_device::strided_bytes;
use tilewright_ops::{HostTensor, HostTensors, Op, Ready, Storage, TensorSpec};
use tilewright_reference::Random;

/// In elements, for each tensor.
#[derive(Debug)]
pub(super) struct Strides(BTreeMap<String, Vec<usize>>);

impl Strides {
    /// Axes come in any order. Rows are padded, mostly to whole 16-byte units, and a few tensors have no stride of 1.
    pub fn drawn(op: &Op, random: &mut Random) -> Strides {
        let draw = |TensorSpec { name, shape, .. }: &TensorSpec| {
            let mut order = Vec::from_iter((0..shape.len()).rev());
            if random.random_bool(0.4) {
                order.shuffle(random);
            }
            let (mut strides, mut stride) = (vec![0; shape.len()], if random.random_bool(0.1) { 2 } else { 1 });
            for axis in order {
                let (multiple, gap) =
                    *[(1, 0), (16, 0), (16, 32), (16, 16), (1, 3)].choose(random).expect("there are some");
                (strides[axis], stride) = (stride, (stride * shape[axis].max(1)).next_multiple_of(multiple) + gap);
            }
            (name.clone(), strides)
        };
        Strides(op.inputs().iter().chain(op.outputs()).map(draw).collect())
    }

    /// The rows of the tensors in `names` are followed by this many `other` columns. The other tensors are dense.
    pub fn of_columns(op: &Op, names: &[&str], other: usize) -> Strides {
        let widened = |TensorSpec { name, shape, .. }: &TensorSpec| {
            let mut strides = Vec::from_iter((1..=shape.len()).map(|axis| shape[axis..].iter().product::<usize>()));
            strides[0] += if names.contains(&name.as_str()) { other } else { 0 };
            (name.clone(), strides)
        };
        Strides(op.inputs().iter().chain(op.outputs()).map(widened).collect())
    }

    /// The op for such tensors.
    pub fn of(&self, op: &Op) -> Tried<Op> {
        let placed = |op: Op, (name, strides): (&String, &Vec<usize>)| {
            op.with_storage(name, Storage { strides: strides.clone(), starts_aligned: true })
        };
        Ok(self.0.iter().try_fold(op.clone(), placed)?)
    }

    /// `inputs` has the outputs too, as they start.
    pub fn run(&self, rig: &Rig, ready: &Ready, inputs: &HostTensors) -> Tried<HostTensors> {
        let (device, mut tensors, mut outputs) = (rig.device(), Vec::new(), HostTensors::new());
        for (name, tensor) in inputs {
            let bytes = self.spread(name, tensor)?;
            let buffer = device.alloc(bytes.len())?;
            buffer.write(&bytes)?;
            tensors.push((name.as_str(), buffer.strided(tensor.elem, &tensor.shape, &self.0[name])?));
        }
        let named: Vec<_> = tensors.iter().map(|(name, tensor)| (*name, tensor)).collect();
        device.run(&ready.bind(&named, &device.alloc(ready.scratch_bytes())?)?)?;
        for (name, tensor) in tensors {
            let (bytes, size) = (tensor.buffer().read()?, tensor.elem().bytes() as usize);
            let elements =
                self.offsets(name, &inputs[name]).into_iter().flat_map(|offset| &bytes[offset..offset + size]);
            let dense = HostTensor { bytes: elements.copied().collect(), ..inputs[name].clone() };
            let is_output = ready.op().outputs().iter().any(|spec| spec.name == name);
            if bytes != self.spread(name, if is_output { &dense } else { &inputs[name] })? {
                return Err(Stop::Failed(format!("a stray write changed the memory of `{name}`, with {self:?}")));
            }
            outputs.extend(is_output.then(|| (name.to_owned(), dense)));
        }
        Ok(outputs)
    }

    /// The first byte of each element, in row-major order.
    fn offsets(&self, name: &str, tensor: &HostTensor) -> Vec<usize> {
        let size = tensor.elem.bytes() as usize;
        tensor.shape.iter().zip(&self.0[name]).fold(vec![0], |rows, (&len, &stride)| {
            rows.into_iter().flat_map(|row| (0..len).map(move |at| row + at * stride * size)).collect()
        })
    }

    fn spread(&self, name: &str, tensor: &HostTensor) -> Tried<Vec<u8>> {
        let mut bytes = vec![POISON; strided_bytes(tensor.elem, &tensor.shape, &self.0[name])?];
        for (offset, element) in
            self.offsets(name, tensor).into_iter().zip(tensor.bytes.chunks(tensor.elem.bytes() as usize))
        {
            bytes[offset..offset + element.len()].copy_from_slice(element);
        }
        Ok(bytes)
    }
}
