//! Rows of numbers in a mapped file, at any strides.

use super::tensors::Stored;
use half::{bf16, f16};
use safetensors::Dtype;
use std::ops::Range;
use std::sync::LazyLock;
use tilewright_device::MappedFile;
use tilewright_ir::{Elem, Scalar};

static E4M3: LazyLock<[f32; 256]> =
    LazyLock::new(|| std::array::from_fn(|bits| Scalar { elem: Elem::E4m3, bits: bits as u64 }.to_f32()));

#[derive(Clone)]
pub struct View {
    pub file: MappedFile,
    pub dtype: Dtype,
    pub rows: usize,
    pub columns: usize,
    start: usize,
    /// The row and column strides, in bytes.
    strides: [usize; 2],
}

impl View {
    /// Views a tensor as this many rows, which must divide it. Its elements must be whole bytes.
    pub fn of(stored: &Stored, rows: usize) -> View {
        let (size, width) = (stored.dtype.bitsize() / 8, stored.range.len() / rows);
        let (file, start) = (stored.file.clone(), stored.range.start);
        View { file, dtype: stored.dtype, rows, columns: width / size, start, strides: [width, size] }
    }

    /// `count` rows, `step` apart.
    pub fn select(&self, first: usize, step: usize, count: usize) -> View {
        let [row, column] = self.strides;
        View { rows: count, start: self.start + first * row, strides: [row * step, column], ..self.clone() }
    }

    pub fn cut(&self, [rows, columns]: [Range<usize>; 2]) -> View {
        let start = self.start + rows.start * self.strides[0] + columns.start * self.strides[1];
        View { rows: rows.len(), columns: columns.len(), start, ..self.clone() }
    }

    pub fn transposed(self) -> View {
        View { rows: self.columns, columns: self.rows, strides: [self.strides[1], self.strides[0]], ..self }
    }

    fn size(&self) -> usize {
        self.dtype.bitsize() / 8
    }

    pub fn len(&self) -> usize {
        self.rows * self.columns * self.size()
    }

    /// The range of bytes that it spans.
    pub fn extent(&self) -> Range<usize> {
        self.start..self.start + (self.rows - 1) * self.strides[0] + (self.columns - 1) * self.strides[1] + self.size()
    }

    pub fn is_contiguous(&self) -> bool {
        self.strides == [self.columns * self.size(), self.size()]
    }

    /// Stops its pages from counting towards the process's memory.
    pub fn release(&self) {
        self.file.release(self.extent());
    }

    pub fn append_row(&self, row: usize, out: &mut Vec<u8>) {
        let (bytes, size) = (&self.file.bytes()[self.start + row * self.strides[0]..], self.size());
        if self.strides[1] == size {
            out.extend_from_slice(&bytes[..self.columns * size]);
        } else {
            bytes.chunks(self.strides[1]).take(self.columns).for_each(|rest| out.extend_from_slice(&rest[..size]));
        }
    }

    /// A row of floats, of `i8` codes, or of E8M0 scales.
    pub fn numbers(&self, row: usize) -> Vec<f32> {
        let mut bytes = Vec::new();
        self.append_row(row, &mut bytes);
        let halves = bytes.as_chunks().0.iter();
        match self.dtype {
            Dtype::F32 => bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect(),
            Dtype::BF16 => halves.map(|&half| bf16::from_le_bytes(half).to_f32()).collect(),
            Dtype::F16 => halves.map(|&half| f16::from_le_bytes(half).to_f32()).collect(),
            Dtype::F8_E4M3 => bytes.iter().map(|&byte| E4M3[usize::from(byte)]).collect(),
            Dtype::I8 => bytes.iter().map(|&byte| f32::from(byte.cast_signed())).collect(),
            _ => bytes
                .iter()
                .map(|&byte| if byte == 255 { f32::NAN } else { (f32::from(byte) - 127.0).exp2() })
                .collect(),
        }
    }
}
