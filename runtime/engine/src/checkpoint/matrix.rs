//! One matrix of weights, or a part of one, in any format.

use super::nibbles::Nibbles;
use super::view::View;
use crate::Format;
use crate::format::{E2M1, FP8_BLOCK, INT4_STEP, gcd};
use safetensors::Dtype;
use std::ops::Range;
use tilewright_ir::Elem;

/// The zero point of int4 weights that store none.
const MIDDLE: u8 = 8;

#[derive(Clone)]
pub struct Matrix {
    pub rows: usize,
    pub columns: usize,
    /// Rows of zeros that follow it, and fill up its last block of FP8 scales.
    pub padding: usize,
    pub(super) codes: Codes,
    pub(super) scales: Option<View>,
    /// The per-tensor scale.
    pub(super) factor: f32,
    /// The format of the whole that it is part of.
    pub(super) whole: Format,
    /// The rows and columns of weights that share a scale, and how many of those were sliced off its first block.
    pub(super) block: [usize; 2],
    pub(super) skipped: [usize; 2],
    /// Whether it shares a block of scales with rows that were sliced off.
    pub(super) is_ragged: bool,
}

#[derive(Clone)]
pub enum Codes {
    /// Only the config tells of this matrix.
    Unknown,
    Direct(View),
    /// The codes, and the zero points.
    Int4(Nibbles, Option<Nibbles>),
}

impl Matrix {
    pub(super) fn unknown([rows, columns]: [usize; 2], whole: Format) -> Matrix {
        let block = match whole {
            Format::Fp8Block => [FP8_BLOCK; 2],
            Format::Int4 { group, .. } => [1, if group == 0 { columns } else { group }],
            _ => [1, whole.block_columns()],
        };
        let (codes, scales, skipped) = (Codes::Unknown, None, [0, 0]);
        Matrix { rows, columns, padding: 0, codes, scales, factor: 1.0, whole, block, skipped, is_ragged: false }
    }

    pub(super) fn plain(codes: View) -> Matrix {
        let sides = [codes.rows, codes.columns];
        Matrix { codes: Codes::Direct(codes), ..Matrix::unknown(sides, Format::Plain) }
    }

    pub(super) fn scaled(sides: [usize; 2], codes: Codes, scales: View, block: [usize; 2], whole: Format) -> Matrix {
        Matrix { codes, scales: Some(scales), block, ..Matrix::unknown(sides, whole) }
    }

    /// The format in which a kernel takes it.
    pub fn format(&self) -> Format {
        match self.whole {
            // A part of a group gets a copy of its scale.
            Format::Int4 { has_zeros, .. } => match gcd(gcd(self.block[1], self.skipped[1]), self.columns) {
                group if group.is_multiple_of(INT4_STEP) => Format::Int4 { group, has_zeros },
                _ => Format::Widened,
            },
            Format::Fp8Channel | Format::Int8 => self.whole,
            Format::Fp8Block if self.is_ragged => Format::Widened,
            _ if self.skipped[1] > 0 => Format::Widened,
            whole => whole,
        }
    }

    /// The narrowest float type that holds its numbers, if a checkpoint has them.
    pub fn elem(&self) -> Option<Elem> {
        match &self.codes {
            Codes::Unknown => None,
            Codes::Direct(View { dtype: Dtype::BF16, .. }) => Some(Elem::Bf16),
            Codes::Direct(View { dtype: Dtype::F16, .. }) => Some(Elem::F16),
            _ => Some(Elem::F32),
        }
    }

    pub fn cut(&self, ranges: [Range<usize>; 2]) -> Matrix {
        let [rows, columns] = ranges.clone();
        let moved = |axis: usize| self.skipped[axis] + ranges[axis].start..self.skipped[axis] + ranges[axis].end;
        let blocks =
            [0, 1].map(|axis| moved(axis).start / self.block[axis]..moved(axis).end.div_ceil(self.block[axis]));
        let skipped = [0, 1].map(|axis| moved(axis).start % self.block[axis]);
        let codes = match &self.codes {
            Codes::Unknown => Codes::Unknown,
            Codes::Direct(view) => {
                let packing = if view.dtype == Dtype::U8 { 2 } else { 1 };
                Codes::Direct(view.cut([rows.clone(), columns.start / packing..columns.end.div_ceil(packing)]))
            }
            Codes::Int4(codes, zeros) => {
                Codes::Int4(codes.cut(ranges.clone()), zeros.as_ref().map(|zeros| zeros.cut(blocks.clone())))
            }
        };
        // This looks at the length, and not at where the slice ends, so that all ranks come to the same format.
        let is_ragged = self.is_ragged || skipped[0] > 0 || (rows.len() < self.rows && rows.len() % self.block[0] > 0);
        let scales = self.scales.as_ref().map(|view| view.cut(blocks));
        Matrix { rows: rows.len(), columns: columns.len(), codes, scales, skipped, is_ragged, ..*self }
    }

    pub fn cut_rows(&self, rows: Range<usize>) -> Matrix {
        self.cut([rows, 0..self.columns])
    }

    /// One row of a whole matrix's FP8 blocks, padded to its full height.
    pub fn band(&self, index: usize) -> Matrix {
        let band = self.cut_rows(index * FP8_BLOCK..self.rows.min((index + 1) * FP8_BLOCK));
        Matrix { padding: FP8_BLOCK - band.rows, is_ragged: false, ..band }
    }

    /// Splits a whole matrix into its even rows and its odd rows. Returns `None` if a scale block's boundary or a word
    /// of codes would have to be split.
    pub fn alternate_rows(&self) -> Option<[Matrix; 2]> {
        let ([height, width], rows) = (self.block, self.rows / 2);
        let half = |first| Matrix {
            rows,
            codes: if let Codes::Direct(view) = &self.codes {
                Codes::Direct(view.select(first, 2, rows))
            } else {
                Codes::Unknown
            },
            scales: self.scales.clone().map(|view| if height == 1 { view.select(first, 2, rows) } else { view }),
            block: [height.div_ceil(2), width],
            whole: if self.whole == Format::Fp8Block { Format::Widened } else { self.whole },
            ..*self
        };
        ((height == 1 || height.is_multiple_of(2)) && !matches!(self.codes, Codes::Int4(..))).then(|| [0, 1].map(half))
    }

    /// A row's scales, one for each of its blocks.
    pub(super) fn row_scales(&self, row: usize) -> Vec<f32> {
        let own = self.scales.iter().flat_map(|scales| scales.numbers((self.skipped[0] + row) / self.block[0]));
        own.map(|scale| scale * self.factor).collect()
    }

    /// The block of scales that a column is in.
    pub(super) fn block_of(&self, column: usize) -> usize {
        (self.skipped[1] + column) / self.block[1]
    }

    /// A row's int4 zero points, one for each of its blocks.
    pub(super) fn row_zeros(&self, row: usize) -> Vec<u8> {
        match &self.codes {
            Codes::Int4(_, Some(zeros)) => zeros.row(row),
            _ => vec![MIDDLE; self.block_of(self.columns - 1) + 1],
        }
    }

    /// Dequantises one row.
    pub fn row(&self, row: usize) -> Vec<f32> {
        let mut numbers = match &self.codes {
            Codes::Unknown => vec![0.0; self.columns],
            Codes::Direct(view) if view.dtype == Dtype::U8 => {
                let mut bytes = Vec::new();
                view.append_row(row, &mut bytes);
                let number = |code: u8| if code < 8 { E2M1[usize::from(code)] } else { -E2M1[usize::from(code - 8)] };
                bytes.iter().flat_map(|byte| [number(byte & 15), number(byte >> 4)]).collect()
            }
            Codes::Direct(view) => view.numbers(row),
            Codes::Int4(codes, _) => {
                let (zeros, codes) = (self.row_zeros(row), codes.row(row).into_iter().enumerate());
                codes.map(|(column, code)| f32::from(code) - f32::from(zeros[self.block_of(column)])).collect()
            }
        };
        let first = (self.block[1] - self.skipped[1]).min(numbers.len());
        let (first, rest) = numbers.split_at_mut(first);
        for (block, scale) in [first].into_iter().chain(rest.chunks_mut(self.block[1])).zip(self.row_scales(row)) {
            block.iter_mut().for_each(|number| *number *= scale);
        }
        numbers
    }

    /// Stops its pages from counting towards the process's memory.
    pub fn release(&self) {
        match &self.codes {
            Codes::Unknown => {}
            Codes::Direct(view) => view.release(),
            Codes::Int4(codes, zeros) => zeros.iter().chain([codes]).for_each(|nibbles| nibbles.words.release()),
        }
        self.scales.iter().for_each(View::release);
    }

    /// Whether both are the same unquantised numbers.
    pub fn is_copy_of(&self, other: &Matrix) -> bool {
        let (Codes::Direct(a), Codes::Direct(b)) = (&self.codes, &other.codes) else { return false };
        let [first, second] = [a, b].map(|view| (view.dtype, &view.file.bytes()[view.extent()]));
        let is_same = self.scales.is_none() && other.scales.is_none() && first == second;
        [self, other].iter().for_each(|matrix| matrix.release());
        is_same
    }
}
