//! A host tensor's rows as `f64`, decoded as they are asked for: weights can be gigabytes.

use half::f16;
use std::sync::LazyLock;
use tilewright_ir::Elem;
use tilewright_ops::HostTensor;

static HALVES: LazyLock<Vec<f32>> =
    LazyLock::new(|| (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32()).collect());

static E4M3S: LazyLock<[f64; 256]> = LazyLock::new(|| std::array::from_fn(|byte| e4m3(byte as u8)));

#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    bytes: &'a [u8],
    pub elem: Elem,
    pub rows: usize,
    pub columns: usize,
}

impl<'a> Matrix<'a> {
    /// With the last axis as the columns.
    pub fn of(tensor: &'a HostTensor) -> Matrix<'a> {
        Matrix::split(tensor, tensor.shape.len().saturating_sub(1))
    }

    pub fn by_first_axis(tensor: &'a HostTensor) -> Matrix<'a> {
        Matrix::split(tensor, tensor.shape.len().min(1))
    }

    fn split(tensor: &'a HostTensor, axis: usize) -> Matrix<'a> {
        let (rows, columns) = tensor.shape.split_at(axis);
        Matrix {
            bytes: &tensor.bytes,
            elem: tensor.elem,
            rows: rows.iter().product(),
            columns: columns.iter().product(),
        }
    }

    pub fn row_bytes(&self, row: usize) -> &'a [u8] {
        let size = self.columns * self.elem.bytes() as usize;
        &self.bytes[row * size..][..size]
    }

    pub fn row(&self, row: usize) -> Vec<f64> {
        let bytes = self.row_bytes(row);
        let halves = bytes.as_chunks().0.iter().map(|&bytes| u16::from_le_bytes(bytes));
        let words = bytes.as_chunks().0.iter().copied();
        match self.elem {
            Elem::Bool | Elem::U8 => bytes.iter().map(|&byte| byte.into()).collect(),
            Elem::E4m3 => {
                let table = &*E4M3S;
                bytes.iter().map(|&byte| table[usize::from(byte)]).collect()
            }
            Elem::E4m3Fnuz => {
                let number = |byte: u8| match byte {
                    0x80 => f64::NAN,
                    0x7f | 0xff => 240.0 - 480.0 * f64::from(byte >> 7),
                    _ => E4M3S[usize::from(byte)] / 2.0,
                };
                bytes.iter().map(|&byte| number(byte)).collect()
            }
            Elem::Bf16 => halves.map(|bits| f32::from_bits(u32::from(bits) << 16).into()).collect(),
            Elem::F16 => {
                let table = HALVES.as_slice();
                halves.map(|bits| table[usize::from(bits)].into()).collect()
            }
            Elem::E5m2 => bytes.iter().map(|&byte| HALVES[usize::from(byte) << 8].into()).collect(),
            Elem::I8 => bytes.iter().map(|byte| byte.cast_signed().into()).collect(),
            Elem::I64 => bytes.as_chunks().0.iter().map(|&long| i64::from_le_bytes(long) as f64).collect(),
            Elem::I32 => words.map(|word| i32::from_le_bytes(word).into()).collect(),
            Elem::F32 => words.map(|word| f32::from_le_bytes(word).into()).collect(),
        }
    }

    /// A gathered row: zeros for the padding index -1, and NaN for any other index that is out of range.
    pub fn picked(&self, row: i64) -> Vec<f64> {
        match usize::try_from(row) {
            Ok(row) if row < self.rows => self.row(row),
            _ => vec![if row == -1 { 0.0 } else { f64::NAN }; self.columns],
        }
    }
}

/// Decodes e4m3 from the format's definition, independently of the compiler's conversion.
fn e4m3(byte: u8) -> f64 {
    let (exponent, fraction) = (i32::from(byte >> 3 & 15), f64::from(byte & 7) / 8.0);
    let magnitude = match exponent {
        _ if byte & 0x7f == 0x7f => f64::NAN,
        0 => fraction * 2f64.powi(-6),
        _ => (1.0 + fraction) * 2f64.powi(exponent - 7),
    };
    if byte < 0x80 { magnitude } else { -magnitude }
}
