//! Finds matrices among a checkpoint's tensors, and infers their format from those.

use super::integer;
use super::matrix::{Codes, Matrix};
use super::reader::Reader;
use super::scales::{self, MODELOPT_STACKED};
use super::tensors::{Checkpoint, Stored};
use super::view::View;
use crate::config::quantization::Rules;
use crate::format::{FP8_BLOCK, MX_BLOCK};
use crate::{Error, Format};
use safetensors::Dtype;

/// The suffixes of the tensor that holds a weight's codes.
const CODES: [&str; 3] = ["", "_packed", "_blocks"];

/// How a tensor holds several matrices.
#[derive(Clone, Copy, PartialEq)]
pub enum Arrangement {
    /// It has a leading axis for them.
    Stacked,
    /// The same, with each as `[columns, rows]`, unless a quantiser has transposed it.
    Transposed,
    /// Their rows follow each other, and so do those of their scales.
    Concatenated,
}

/// Matrices of one size, in one tensor.
#[derive(Clone, Copy)]
pub struct Shape<'a> {
    /// `None` for a tensor that is one matrix.
    pub count: Option<usize>,
    pub arrangement: Arrangement,
    pub rows: usize,
    pub columns: usize,
    /// The config's rules, and the format that they give these matrices.
    pub rules: &'a Rules,
    pub stated: Format,
}

impl Shape<'_> {
    fn is_transposed(&self) -> bool {
        self.arrangement == Arrangement::Transposed
    }

    fn turned(&self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        if self.is_transposed() { [columns, rows] } else { [rows, columns] }
    }

    /// The shape of a tensor that has this many rows and columns for each matrix.
    pub fn whole(&self, sides: [usize; 2]) -> Vec<usize> {
        match self.arrangement {
            Arrangement::Concatenated => vec![self.count.unwrap_or(1) * sides[0], sides[1]],
            _ => [self.count.as_slice(), &self.turned(sides)].concat(),
        }
    }

    /// Each matrix's part of such a tensor.
    pub fn each(&self, stored: &Stored, sides: [usize; 2]) -> Vec<View> {
        let (count, [rows, _]) = (self.count.unwrap_or(1), self.turned(sides));
        let all = View::of(stored, count * rows);
        let parts = (0..count).map(|index| all.select(index * rows, 1, rows));
        parts.map(|view| if self.is_transposed() { view.transposed() } else { view }).collect()
    }
}

pub fn spellings(name: &str, suffixes: &[&str]) -> Vec<String> {
    suffixes.iter().map(|suffix| format!("{name}{suffix}")).collect()
}

pub fn is_stored(checkpoint: &Checkpoint, name: &str) -> bool {
    let in_words = name.strip_suffix("weight").map(|module| format!("{module}qweight"));
    spellings(name, &CODES).into_iter().chain(in_words).any(|name| checkpoint.has(&name))
}

/// Takes the matrices of the weight `name`. Unquantised ones must be `plain` or f32.
pub fn take(reader: &mut Reader, name: &str, shape: &Shape, plain: Dtype) -> Result<Vec<Matrix>, Error> {
    if let Some(matrix) = integer::take(reader, name, shape)? {
        return Ok(vec![matrix]);
    }
    let &Shape { rows, columns, .. } = shape;
    let codes = reader.take_any(&spellings(name, &CODES)).ok_or_else(|| reader.checkpoint.missing(&[name.into()]))?;
    if ![Dtype::F8_E4M3, Dtype::U8, Dtype::I8].contains(&codes.dtype) {
        check_float(codes, plain)?;
        codes.check_shape(&shape.whole([rows, columns]))?;
        return Ok(shape.each(codes, [rows, columns]).into_iter().map(Matrix::plain).collect());
    }
    // Only ModelOpt keeps quantised matrices transposed, and only it has this name for their scales.
    let is_turned_back = shape.is_transposed() && !reader.checkpoint.has(&format!("{name}{MODELOPT_STACKED}"));
    let shape = &Shape { arrangement: if is_turned_back { Arrangement::Stacked } else { shape.arrangement }, ..*shape };
    let packed = if codes.dtype == Dtype::U8 { columns.div_ceil(2) } else { columns };
    let in_groups = [shape.count.as_slice(), &[rows, columns / MX_BLOCK, MX_BLOCK / 2]].concat();
    if codes.shape != in_groups || packed * 2 != columns.next_multiple_of(MX_BLOCK) || shape.is_transposed() {
        codes.check_shape(&shape.whole([rows, packed]))?;
    }
    let (scales, block) = scales::take(reader, name, codes.dtype, shape)?;
    let factors = scales::take_factors(reader, name, scales[0].dtype, scales.len())?;
    let format = format_of(codes.dtype, &scales[0], block, shape.stated);
    let matrix = |((codes, scales), factor)| Matrix {
        factor,
        ..Matrix::scaled([rows, columns], Codes::Direct(codes), scales, block, format)
    };
    Ok(shape.each(codes, [rows, packed]).into_iter().zip(scales).zip(factors).map(matrix).collect())
}

/// Tensors do not show how activations are quantised, so the `stated` format decides that.
fn format_of(codes: Dtype, scales: &View, block: [usize; 2], stated: Format) -> Format {
    let is_by_rows = scales.columns == 1;
    match (codes, scales.dtype, block) {
        (Dtype::U8, Dtype::F8_E4M3, _) => Format::Nvfp4,
        (Dtype::U8, ..) if matches!(stated, Format::Mxfp4Inputs(_)) => stated,
        (Dtype::U8, ..) => Format::Mxfp4,
        (Dtype::F8_E4M3, Dtype::U8 | Dtype::F8_E8M0, [1, MX_BLOCK]) => Format::Mxfp8,
        _ if stated == Format::Widened => stated,
        (Dtype::I8, ..) if is_by_rows && stated != Format::Plain => Format::Int8,
        (Dtype::F8_E4M3, _, [FP8_BLOCK, FP8_BLOCK]) if !(is_by_rows && stated == Format::Fp8Channel) => {
            Format::Fp8Block
        }
        (Dtype::F8_E4M3, ..) if is_by_rows && stated != Format::Plain => Format::Fp8Channel,
        _ => Format::Widened,
    }
}

pub fn check_float(stored: &Stored, plain: Dtype) -> Result<(), Error> {
    if [plain, Dtype::F32].contains(&stored.dtype) {
        return Ok(());
    }
    Err(stored.bad(format!("is {}; expected {plain}, as the embeddings are", stored.dtype)))
}
