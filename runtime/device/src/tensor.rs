//! Buffers with a type and a shape.

use crate::error::Result;
use crate::strides::{Footprint, dense_strides, extent, is_dense, may_repeat, viewed_strides};
use crate::{Buffer, Device, Error};
use bytemuck::Pod;
use std::ops::Range;
use tilewright_ir::{Elem, MAX_DIM};

/// A tensor on a device. A clone or a view shares its memory.
#[derive(Clone, Debug)]
pub struct Tensor {
    buffer: Buffer,
    elem: Elem,
    shape: Vec<usize>,
    /// In elements. Without them it is dense and row-major.
    strides: Option<Vec<usize>>,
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

/// The bytes from the first element of such a tensor to the end of its last, or why there can be no such tensor.
pub fn strided_bytes(elem: Elem, shape: &[usize], strides: &[usize]) -> Result<usize> {
    let is_long = |(&size, &stride): (&usize, &usize)| size > 1 && stride > MAX_DIM as usize;
    if strides.len() != shape.len() || shape.iter().zip(strides).any(is_long) {
        return Err(Error::Input(format!(
            "{shape:?} cannot have the strides {strides:?}; the limit of one is {MAX_DIM}"
        )));
    }
    Ok(extent(shape, strides).saturating_mul(elem.bytes() as usize))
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
        Ok(Tensor { buffer: buffer.slice(0, bytes)?, elem, shape: shape.to_vec(), strides: None })
    }

    pub(crate) fn strided(buffer: &Buffer, elem: Elem, shape: &[usize], strides: &[usize]) -> Result<Tensor> {
        if tensor_bytes(elem, shape).is_err() || is_dense(shape, strides) {
            return Tensor::over(buffer, elem, shape);
        }
        let buffer = buffer.slice(0, strided_bytes(elem, shape, strides)?)?;
        Ok(Tensor { buffer, elem, shape: shape.to_vec(), strides: Some(strides.to_vec()) })
    }

    pub fn is_dense(&self) -> bool {
        self.strides.is_none()
    }

    /// In elements.
    pub fn strides(&self) -> Vec<usize> {
        self.strides.clone().unwrap_or_else(|| dense_strides(&self.shape))
    }

    /// False only if the two, which are on one device, have no byte in common.
    pub fn overlaps(&self, other: &Tensor) -> bool {
        self.buffer.overlaps(&other.buffer) && !self.footprint().interleaves(&other.footprint())
    }

    /// False only if no two of its positions are the same element.
    pub fn overlaps_itself(&self) -> bool {
        self.strides.as_ref().is_some_and(|strides| may_repeat(&self.shape, strides))
    }

    fn footprint(&self) -> Footprint {
        let element_bytes = self.elem.bytes() as usize;
        let axes = self.shape.iter().zip(self.strides()).map(|(&size, stride)| (size, stride * element_bytes));
        Footprint { address: self.buffer.address(), element_bytes, axes: axes.filter(|axis| axis.0 > 1).collect() }
    }

    fn check_dense(&self) -> Result<()> {
        self.is_dense().then_some(()).ok_or_else(|| Error::Input("the tensor is not dense".into()))
    }

    pub fn elem(&self) -> Elem {
        self.elem
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The bytes from its first element to the end of its last.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    pub fn reshape(&self, shape: &[usize]) -> Result<Tensor> {
        let refuse = || Error::Input(format!("a tensor of {:?} cannot be viewed as {shape:?}", self.shape));
        if tensor_bytes(self.elem, shape)? != tensor_bytes(self.elem, &self.shape)? {
            return Err(refuse());
        }
        let strides =
            self.strides.as_ref().map(|it| viewed_strides(&self.shape, it, shape).ok_or_else(refuse)).transpose()?;
        Ok(Tensor { buffer: self.buffer.clone(), elem: self.elem, shape: shape.to_vec(), strides })
    }

    /// A range of the first axis. It must start at a multiple of [`ALIGNMENT`](crate::ALIGNMENT) bytes.
    pub fn rows(&self, range: Range<usize>) -> Result<Tensor> {
        self.check_dense()?;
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
        self.check_dense()?;
        let (given, bytes) = (size_of_val(values), self.buffer.len());
        if given != bytes {
            return Err(Error::Input(format!("{:?} {} is {bytes} bytes, not {given}", self.shape, self.elem)));
        }
        self.buffer.write(bytemuck::cast_slice(values))
    }

    /// Its elements, or with `u8` their bytes.
    pub fn read<T: Pod>(&self) -> Result<Vec<T>> {
        self.check_dense()?;
        if ![1, self.elem.bytes() as usize].contains(&size_of::<T>()) {
            return Err(Error::Input(format!("{} cannot be read as {}", self.elem, std::any::type_name::<T>())));
        }
        let mut values = vec![T::zeroed(); self.buffer.len() / size_of::<T>()];
        self.buffer.read_into(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }
}
