//! Matrices that a kernel takes as one tensor: for each expert, several parts concatenated along the rows.
//!
//! Parts that are already in the wanted format and fit together are copied. Others are dequantised and rounded to it, a
//! few rows at a time, to bound the host's memory use.

use super::encode::{self, Encoded};
use super::matrix::Matrix;
use super::upload::{Upload, copy};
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
    pub experts: Vec<Vec<Matrix>>,
    /// How many of NVFP4's second scales the kernel takes for each expert.
    pub factors: usize,
}

impl Stack {
    /// The format in which the parts can be joined as they are, if there is one.
    pub fn format(&self) -> Option<Format> {
        let format = self.experts[0][0].format()?;
        let fits = |parts: &Vec<Matrix>| {
            let cuts_a_block = parts.iter().rev().skip(1).any(|part| !part.rows().is_multiple_of(FP8_BLOCK));
            parts.iter().all(|part| part.format() == Some(format))
                && !(format == Format::Fp8Block && cuts_a_block)
                && (parts.len() <= self.factors || parts.iter().all(|part| part.factor == parts[0].factor))
        };
        self.experts.iter().all(fits).then_some(format)
    }

    pub fn is_quantized(&self) -> bool {
        self.parts().any(|part| part.scales.is_some())
    }

    fn parts(&self) -> impl Iterator<Item = &Matrix> {
        self.experts.iter().flatten()
    }

    /// Uploads the tensors `specs`: the codes, and then the scales and the second scales if `format` has them.
    pub fn place(&self, device: &Device, format: Format, specs: &[&TensorSpec]) -> Result<Vec<Buffer>, Error> {
        let plain = match specs[0].elem {
            Elem::F32 => Dtype::F32,
            Elem::F16 => Dtype::F16,
            _ => Dtype::BF16,
        };
        if self.format() != Some(format) || self.parts().any(|part| part.scales.is_none() && part.codes.dtype != plain)
        {
            return self.convert(device, format, specs);
        }
        let mut buffers = vec![copy(device, self.parts().map(|part| &part.codes).collect())?];
        let scales: Vec<_> = self.parts().filter_map(|part| Some(&part.scales.as_ref()?.0)).collect();
        let floats = |numbers: Vec<f32>| Upload::whole(device, &encode::plain(&numbers, Elem::F32));
        match format {
            Format::Plain => {}
            Format::Fp8Block => buffers
                .push(floats(scales.iter().flat_map(|it| (0..it.rows).flat_map(|row| it.numbers(row))).collect())?),
            _ => buffers.push(copy(device, scales)?),
        }
        if format == Format::Nvfp4 {
            let each = self.experts.iter().flat_map(|parts| parts.iter().cycle().take(self.factors));
            buffers.push(floats(each.map(|part| part.factor).collect())?);
        }
        Ok(buffers)
    }

    fn convert(&self, device: &Device, format: Format, specs: &[&TensorSpec]) -> Result<Vec<Buffer>, Error> {
        let encode = |band: &&[(&Matrix, usize)]| -> Result<Encoded, Error> {
            let rows: Vec<_> = band.iter().map(|(part, row)| part.row(*row)).collect();
            match format {
                Format::Plain => Ok([encode::plain(&rows.concat(), specs[0].elem), Vec::new()]),
                Format::Fp8Block => Ok(encode::fp8_block(&rows)),
                Format::Mxfp4 => Ok(encode::mxfp4(&rows)),
                _ => Err(Error::Input(format!("weights cannot be quantised to {format}; use fp8_block or mxfp4"))),
            }
        };
        let mut uploads: Vec<_> =
            specs.iter().map(|spec| Upload::new(device, spec.bytes())).collect::<Result<_, _>>()?;
        for parts in &self.experts {
            let rows: Vec<_> = parts.iter().flat_map(|part| (0..part.rows()).map(move |row| (part, row))).collect();
            let bands: Vec<_> = rows.chunks(FP8_BLOCK).collect();
            for batch in bands.chunks(BATCH.div_ceil(FP8_BLOCK * parts[0].codes.columns)) {
                for encoded in batch.par_iter().map(encode).collect::<Result<Vec<_>, _>>()? {
                    uploads.iter_mut().zip(encoded).try_for_each(|(upload, bytes)| upload.push(&bytes))?;
                }
            }
            parts.iter().for_each(|part| part.codes.release());
        }
        // Release the pages again, because reading a page also maps its neighbours.
        self.parts().for_each(|part| part.codes.release());
        uploads.into_iter().map(Upload::finish).collect()
    }
}
