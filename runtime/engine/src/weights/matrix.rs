//! One matrix of a checkpoint, in any quantisation format. The format is inferred from its tensors alone.

use super::checkpoint::{Checkpoint, Stored};
use super::scales::{self, MODELOPT_STACKED};
use super::view::View;
use crate::format::{E2M1, FP8_BLOCK, MX_BLOCK};
use crate::{Error, Format};
use safetensors::Dtype;
use std::ops::Range;

/// The suffixes of the tensor that holds a weight's codes.
const CODES: [&str; 3] = ["", "_packed", "_blocks"];

#[derive(Clone)]
pub struct Matrix {
    pub codes: View,
    /// The scales, and the rows and columns of weights that share each one.
    pub scales: Option<(View, [usize; 2])>,
    /// The per-tensor scale.
    pub factor: f32,
    /// How many rows and columns of its first scale block were sliced off.
    skipped: [usize; 2],
}

/// Matrices of one size, in one tensor.
pub struct Shape<'a> {
    /// The number of matrices, if the tensor has a leading axis for them.
    pub count: Option<usize>,
    pub rows: usize,
    pub columns: usize,
    /// Whether they are stored as `[columns, rows]`, unless a quantiser has transposed them.
    pub transposed: bool,
    /// The scale block sizes, as rows and columns, that the config states for FP8 weights.
    pub blocks: &'a [[usize; 2]],
}

impl Shape<'_> {
    fn turned(&self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        if self.transposed { [columns, rows] } else { [rows, columns] }
    }

    /// The shape of a tensor that has this many rows and columns for each matrix.
    pub fn whole(&self, sides: [usize; 2]) -> Vec<usize> {
        [self.count.as_slice(), &self.turned(sides)].concat()
    }

    /// Each matrix's part of such a tensor.
    pub fn each(&self, stored: &Stored, sides: [usize; 2]) -> Vec<View> {
        let (count, [rows, _]) = (self.count.unwrap_or(1), self.turned(sides));
        let all = View::of(stored, count * rows);
        let parts = (0..count).map(|index| all.select(index * rows, 1, rows));
        parts.map(|view| if self.transposed { view.transposed() } else { view }).collect()
    }
}

pub fn spellings(name: &str, suffixes: &[&str]) -> Vec<String> {
    suffixes.iter().map(|suffix| format!("{name}{suffix}")).collect()
}

pub fn is_stored(checkpoint: &Checkpoint, name: &str) -> bool {
    spellings(name, &CODES).iter().any(|name| checkpoint.has(name))
}

/// Takes the matrices of the weight `name`. Unquantised ones must be `plain` or f32.
pub fn take(checkpoint: &mut Checkpoint, name: &str, shape: &Shape, plain: Dtype) -> Result<Vec<Matrix>, Error> {
    let &Shape { rows, columns, .. } = shape;
    let codes = checkpoint.take_any(&spellings(name, &CODES)).ok_or_else(|| checkpoint.missing(&[name.into()]))?;
    if ![Dtype::F8_E4M3, Dtype::U8].contains(&codes.dtype) {
        check_float(&codes, plain)?;
        codes.check_shape(&shape.whole([rows, columns]))?;
        return Ok(shape.each(&codes, [rows, columns]).into_iter().map(Matrix::plain).collect());
    }
    // Only ModelOpt keeps quantised matrices transposed, and only it has this name for their scales.
    let shape =
        &Shape { transposed: shape.transposed && checkpoint.has(&format!("{name}{MODELOPT_STACKED}")), ..*shape };
    let packed = if codes.dtype == Dtype::U8 { columns.div_ceil(2) } else { columns };
    let in_groups = [shape.count.as_slice(), &[rows, columns / MX_BLOCK, MX_BLOCK / 2]].concat();
    if codes.shape != in_groups || packed * 2 != columns.next_multiple_of(MX_BLOCK) || shape.transposed {
        codes.check_shape(&shape.whole([rows, packed]))?;
    }
    let (scales, block) = scales::take(checkpoint, name, codes.dtype, shape)?;
    let factors = scales::take_factors(checkpoint, name, scales[0].dtype, scales.len())?;
    let parts = shape.each(&codes, [rows, packed]).into_iter().zip(scales).zip(factors);
    Ok(parts.map(|((codes, scales), factor)| Matrix { factor, ..Matrix::scaled(codes, scales, block) }).collect())
}

pub fn check_float(stored: &Stored, plain: Dtype) -> Result<(), Error> {
    if [plain, Dtype::F32].contains(&stored.dtype) {
        return Ok(());
    }
    Err(stored.bad(format!("is {}; expected {plain}, as the embeddings are", stored.dtype)))
}

impl Matrix {
    pub fn plain(codes: View) -> Matrix {
        Matrix { codes, scales: None, factor: 1.0, skipped: [0, 0] }
    }

    pub fn scaled(codes: View, scales: View, block: [usize; 2]) -> Matrix {
        Matrix { scales: Some((scales, block)), ..Matrix::plain(codes) }
    }

    pub fn rows(&self) -> usize {
        self.codes.rows
    }

    /// The number of weights in one stored element.
    fn packing(&self) -> usize {
        if self.codes.dtype == Dtype::U8 { 2 } else { 1 }
    }

    pub fn columns(&self) -> usize {
        self.codes.columns * self.packing()
    }

    /// Some rows and columns of a whole matrix.
    pub fn cut(&self, ranges: [Range<usize>; 2]) -> Matrix {
        let covering = |[height, width]: [usize; 2]| {
            [(&ranges[0], height), (&ranges[1], width)]
                .map(|(range, size)| range.start / size..range.end.div_ceil(size))
        };
        let block = self.scales.as_ref().map_or([1, 1], |(_, block)| *block);
        Matrix {
            codes: self.codes.cut(covering([1, self.packing()])),
            scales: self.scales.as_ref().map(|(view, _)| (view.cut(covering(block)), block)),
            factor: self.factor,
            skipped: [0, 1].map(|axis| ranges[axis].start % block[axis]),
        }
    }

    /// The matrix's format, or `None` if no kernel takes it without conversion.
    pub fn format(&self) -> Option<Format> {
        let Some((scales, block)) = &self.scales else { return Some(Format::Plain) };
        match (self.codes.dtype, scales.dtype, *block) {
            _ if self.skipped != [0, 0] => None,
            (Dtype::U8, Dtype::F8_E4M3, _) => Some(Format::Nvfp4),
            (Dtype::U8, ..) => Some(Format::Mxfp4),
            (_, Dtype::U8 | Dtype::F8_E8M0, [1, MX_BLOCK]) => Some(Format::Mxfp8),
            (_, _, [FP8_BLOCK, FP8_BLOCK]) => Some(Format::Fp8Block),
            _ => None,
        }
    }

    /// Splits it into its even rows and its odd rows. Returns `None` if a scale block's boundary falls within a pair.
    pub fn alternate_rows(&self) -> Option<Vec<Matrix>> {
        let half = |first| {
            let scales = self.scales.as_ref().map(|(view, block)| match *block {
                [1, _] => (view.select(first, 2, view.rows / 2), *block),
                [height, width] => (view.clone(), [height / 2, width]),
            });
            Matrix { codes: self.codes.select(first, 2, self.rows() / 2), scales, ..*self }
        };
        self.scales
            .as_ref()
            .is_none_or(|(_, block)| block[0] == 1 || block[0].is_multiple_of(2))
            .then(|| vec![half(0), half(1)])
    }

    /// Dequantises one row.
    pub fn row(&self, row: usize) -> Vec<f32> {
        let mut numbers = if self.codes.dtype == Dtype::U8 {
            let mut bytes = Vec::new();
            self.codes.append_row(row, &mut bytes);
            let number = |code: u8| if code < 8 { E2M1[usize::from(code)] } else { -E2M1[usize::from(code - 8)] };
            bytes.iter().flat_map(|byte| [number(byte & 15), number(byte >> 4)]).collect()
        } else {
            self.codes.numbers(row)
        };
        if let Some((scales, [height, width])) = &self.scales {
            let [above, before] = self.skipped;
            let first = (width - before).min(numbers.len());
            let (first, rest) = numbers.split_at_mut(first);
            let blocks = [first].into_iter().chain(rest.chunks_mut(*width));
            for (block, scale) in blocks.zip(scales.numbers((above + row) / height)) {
                block.iter_mut().for_each(|number| *number *= scale * self.factor);
            }
        }
        numbers
    }
}
