//! Buffers with a type and a shape.

use crate::error::Result;
use crate::{Buffer, Device, Error};
use bytemuck::Pod;
use std::ops::Range;
use tilewright_ir::{Elem, MAX_DIM};

/// A dense row-major tensor on a device. A clone or a view shares its memory.
#[derive(Clone, Debug)]
pub struct Tensor {
    buffer: Buffer,
    elem: Elem,
    shape: Vec<usize>,
}

/// The size of a tensor, or why there can be no such tensor.
pub fn tensor_bytes(elem: Elem, shape: &[usize]) -> Result<usize> {
    if shape.iter().any(|&size| size > MAX_DIM as usize) {
        return Err(Error::Input(format!("the shape {shape:?} has an axis longer than the limit of {MAX_DIM}")));
    }
    if shape.contains(&0) {
        return Ok(0);
    }
    // No machine addresses more, and sums of a few such sizes cannot overflow.
    let bytes = shape.iter().try_fold(elem.bytes() as usize, |bytes, &size| bytes.checked_mul(size));
    let bytes = bytes.filter(|&bytes| bytes <= 1 << 48);
    bytes.ok_or_else(|| Error::Input(format!("a tensor of {shape:?} {elem} is larger than the limit of 2^48 bytes")))
}

impl Device {
    pub fn zeros(&self, elem: Elem, shape: &[usize]) -> Result<Tensor> {
        self.alloc(tensor_bytes(elem, shape)?)?.tensor(elem, shape)
    }

    pub fn upload(&self, elem: Elem, shape: &[usize], bytes: &[u8]) -> Result<Tensor> {
        let tensor = self.zeros(elem, shape)?;
        tensor.write(bytes)?;
        Ok(tensor)
    }
}

impl Tensor {
    pub(crate) fn over(buffer: &Buffer, elem: Elem, shape: &[usize]) -> Result<Tensor> {
        let (bytes, len) = (tensor_bytes(elem, shape)?, buffer.len());
        if bytes > len {
            return Err(Error::Input(format!("{shape:?} {elem} needs {bytes} bytes, and the buffer has {len}")));
        }
        Ok(Tensor { buffer: buffer.slice(0, bytes)?, elem, shape: shape.to_vec() })
    }

    pub fn elem(&self) -> Elem {
        self.elem
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Exactly the tensor's bytes.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    pub fn reshape(&self, shape: &[usize]) -> Result<Tensor> {
        if tensor_bytes(self.elem, shape)? != self.buffer.len() {
            return Err(Error::Input(format!("a tensor of {:?} cannot be viewed as {shape:?}", self.shape)));
        }
        Ok(Tensor { shape: shape.to_vec(), ..self.clone() })
    }

    /// A range of the first axis. It must start at a multiple of [`ALIGNMENT`](crate::ALIGNMENT) bytes.
    pub fn rows(&self, range: Range<usize>) -> Result<Tensor> {
        match self.shape.split_first() {
            Some((&rows, rest)) if range.start <= range.end && range.end <= rows => {
                let row = tensor_bytes(self.elem, rest)?;
                let buffer = self.buffer.slice(range.start * row, range.len() * row)?;
                buffer.tensor(self.elem, &[&[range.len()], rest].concat())
            }
            _ => Err(Error::Input(format!("a tensor of {:?} has no rows {range:?}", self.shape))),
        }
    }

    /// Overwrites all of it with elements, or with their bytes.
    pub fn write<T: Pod>(&self, values: &[T]) -> Result<()> {
        let (given, bytes) = (size_of_val(values), self.buffer.len());
        if given != bytes {
            return Err(Error::Input(format!("{:?} {} is {bytes} bytes, not {given}", self.shape, self.elem)));
        }
        self.buffer.write(bytemuck::cast_slice(values))
    }

    /// Its elements, or with `u8` their bytes.
    pub fn read<T: Pod>(&self) -> Result<Vec<T>> {
        if ![1, self.elem.bytes() as usize].contains(&size_of::<T>()) {
            return Err(Error::Input(format!("{} cannot be read as {}", self.elem, std::any::type_name::<T>())));
        }
        let mut values = vec![T::zeroed(); self.buffer.len() / size_of::<T>()];
        self.buffer.read_into(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }
}
