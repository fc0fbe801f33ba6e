//! Matrices that a kernel takes as one tensor: for each expert, several parts concatenated along the rows.
//!
//! Parts that are already in the wanted format and fit together are copied. Others are repacked, or dequantised and
//! rounded to it, a few rows at a time, to bound the host's memory use.

use super::encode::{self, Encoded};
use super::matrix::{Codes, Matrix};
use super::upload::{Change, Upload, copy};
use crate::format::FP8_BLOCK;
use crate::{Error, Format};
use rayon::prelude::{IntoParallelRefIterator, ParallelIterator};
use safetensors::Dtype;
use tilewright_device::{Buffer, Device};
use tilewright_ir::Elem;
use tilewright_ops::TensorSpec;

/// How many weights are converted at once.
const BATCH: usize = 1 << 25;

#[derive(Clone)]
pub struct Stack {
    /// Without a checkpoint, one expert may stand for all.
    pub experts: Vec<Vec<Matrix>>,
    /// The format that the op takes.
    pub format: Format,
    /// How many of NVFP4's second scales the op takes for each expert.
    factors: usize,
    /// The standard deviation of random weights.
    pub deviation: f32,
}

impl Stack {
    /// It has the format in which its parts can be joined as they are.
    pub fn new(experts: Vec<Vec<Matrix>>, factors: usize) -> Stack {
        let deviation = (experts[0][0].columns as f32).sqrt().recip();
        let stack = Stack { experts, format: Format::Plain, factors, deviation };
        Stack { format: stack.own_format(), ..stack }
    }

    pub fn single(parts: Vec<Matrix>) -> Stack {
        Stack::new(vec![parts], 1)
    }

    pub fn taken_as(self, format: Format) -> Stack {
        Stack { format, ..self }
    }

    /// The rows and columns of one expert.
    pub fn sides(&self) -> [usize; 2] {
        [self.experts[0].iter().map(|part| part.rows + part.padding).sum(), self.experts[0][0].columns]
    }

    fn own_format(&self) -> Format {
        let format = self.parts().map(Matrix::format).reduce(Format::join).unwrap_or(Format::Plain);
        let fits = |parts: &Vec<Matrix>| match format {
            Format::Fp8Block => parts.iter().rev().skip(1).all(|it| (it.rows + it.padding).is_multiple_of(FP8_BLOCK)),
            _ => parts.len() <= self.factors || parts.iter().all(|part| part.factor == parts[0].factor),
        };
        if self.experts.iter().all(fits) { format } else { Format::Widened }
    }

    fn parts(&self) -> impl Iterator<Item = &Matrix> {
        self.experts.iter().flatten()
    }

    /// Uploads the tensors `specs`, one for each of the format's suffixes.
    pub(super) fn place(&self, device: &Device, specs: &[&TensorSpec]) -> Result<Vec<Buffer>, Error> {
        let plain = match specs[0].elem {
            Elem::F32 => Dtype::F32,
            Elem::F16 => Dtype::F16,
            _ => Dtype::BF16,
        };
        let format = self.format.stored();
        let direct = self.parts().map(|part| match &part.codes {
            Codes::Direct(view) if format != Format::Plain || view.dtype == plain => Some((view, part.padding)),
            _ => None,
        });
        let Some(codes) = direct.collect::<Option<_>>().filter(|_| self.own_format().stored() == format) else {
            return self.convert(device, specs);
        };
        let floats = |numbers: Vec<f32>| {
            let mut bytes = encode::plain(&numbers, Elem::F32);
            change(specs, 1).iter().for_each(|change| change(&mut bytes));
            Upload::whole(device, &bytes)
        };
        let scales = |step: usize| {
            self.parts()
                .flat_map(move |part| (0..part.rows).step_by(step).flat_map(|row| part.row_scales(row)))
                .collect()
        };
        let mut buffers = vec![copy(device, codes, change(specs, 0))?];
        match format {
            Format::Plain => {}
            Format::Fp8Block => buffers.push(floats(scales(FP8_BLOCK))?),
            Format::Fp8Channel | Format::Int8 => buffers.push(floats(scales(1))?),
            _ => buffers.push(copy(
                device,
                self.parts().flat_map(|part| &part.scales).map(|it| (it, 0)).collect(),
                None,
            )?),
        }
        if format == Format::Nvfp4 {
            let each = self.experts.iter().flat_map(|parts| parts.iter().cycle().take(self.factors));
            buffers.push(floats(each.map(|part| part.factor).collect())?);
        }
        self.parts().for_each(Matrix::release);
        Ok(buffers)
    }

    fn convert(&self, device: &Device, specs: &[&TensorSpec]) -> Result<Vec<Buffer>, Error> {
        let encode = |band: &&[(&Matrix, usize)]| -> Result<Encoded, Error> {
            let rows = || band.iter().map(|(part, row)| part.row(*row)).collect::<Vec<_>>();
            match self.format.stored() {
                Format::Plain => Ok([encode::plain(&rows().concat(), specs[0].elem), Vec::new(), Vec::new()]),
                Format::Fp8Block => Ok(encode::fp8_block(&rows())),
                Format::Mxfp4 => Ok(encode::mxfp4(&rows())),
                format => repack(band, format, specs[1].elem).ok_or_else(|| {
                    Error::Input(format!("weights cannot be quantised to {format}; use fp8_block or mxfp4"))
                }),
            }
        };
        let mut uploads: Vec<_> = specs
            .iter()
            .enumerate()
            .map(|(i, spec)| Upload::new(device, spec.bytes(), change(specs, i)))
            .collect::<Result<_, _>>()?;
        for parts in &self.experts {
            let rows: Vec<_> = parts.iter().flat_map(|part| (0..part.rows).map(move |row| (part, row))).collect();
            let bands: Vec<_> = rows.chunks(FP8_BLOCK).collect();
            for batch in bands.chunks(BATCH.div_ceil(FP8_BLOCK * parts[0].columns)) {
                for encoded in batch.par_iter().map(encode).collect::<Result<Vec<_>, _>>()? {
                    uploads.iter_mut().zip(encoded).try_for_each(|(upload, bytes)| upload.push(&bytes))?;
                }
                parts.iter().for_each(Matrix::release);
            }
        }
        // Release the pages again, because reading a page also maps its neighbours.
        self.parts().for_each(Matrix::release);
        uploads.into_iter().map(Upload::finish).collect()
    }
}

/// What turns the codes (0) or the scales (1) of `e4m3` weights into those of `e4m3fnuz`, if the op takes that.
fn change(specs: &[&TensorSpec], tensor: usize) -> Option<Change> {
    (specs[0].elem == Elem::E4m3Fnuz).then(|| [encode::halve_codes, encode::double_scales][tensor])
}

/// Rows of int4 in the ops' layout, with scales of the type `elem`. Returns `None` for any other format.
fn repack(rows: &[(&Matrix, usize)], format: Format, elem: Elem) -> Option<Encoded> {
    let [mut codes, mut scales, mut zeros] = Encoded::default();
    for &(part, row) in rows {
        let (Codes::Int4(own, _), Format::Int4 { group, .. }) = (&part.codes, format) else { return None };
        let blocks = (0..part.columns).step_by(group).map(|column| part.block_of(column));
        let (row_scales, row_zeros) = (part.row_scales(row), part.row_zeros(row));
        codes.extend(own.packed_row(row));
        scales.extend(encode::plain(&blocks.clone().map(|block| row_scales[block]).collect::<Vec<_>>(), elem));
        zeros.extend(blocks.map(|block| row_zeros[block]));
    }
    Some([codes, scales, zeros])
}
