//! The scales of quantised matrices, under each quantisation tool's names and shapes.

use super::layout::{Shape, spellings};
use super::reader::Reader;
use super::tensors::Stored;
use super::view::View;
use crate::Error;
use crate::format::{FP8_BLOCK, MX_BLOCK, NVFP4_BLOCK};
use safetensors::Dtype;

/// ModelOpt's suffix for stacked experts, whose tensor's name does not end in `weight`.
pub const MODELOPT_STACKED: &str = "_weight_scale";
/// The suffixes of a weight's scale tensor. All of them are multipliers, even `_scale_inv`.
const SCALES: [&str; 4] = ["_scale_inv", "_scale", "_scales", MODELOPT_STACKED];

/// Each matrix's scales, and the rows and columns that share one.
pub fn take(reader: &mut Reader, name: &str, codes: Dtype, shape: &Shape) -> Result<(Vec<View>, [usize; 2]), Error> {
    let (&Shape { rows, columns, .. }, scales) = (shape, reader.take(&spellings(name, &SCALES))?);
    if let Some(zeros) = reader.take_any(&spellings(name, &["_zero_point"]))
        && zeros.bytes().iter().any(|&byte| byte != 0)
    {
        return Err(zeros.bad("is not all zeros, and only int4 has zero points"));
    }
    let blocks = match scales.dtype {
        Dtype::U8 | Dtype::F8_E8M0 if codes == Dtype::U8 => vec![[1, MX_BLOCK]],
        Dtype::U8 | Dtype::F8_E8M0 => [&shape.rules.blocks[..], &[[1, MX_BLOCK], [FP8_BLOCK; 2]]].concat(),
        Dtype::F8_E4M3 if codes == Dtype::U8 => vec![[1, NVFP4_BLOCK]],
        Dtype::F32 | Dtype::BF16 | Dtype::F16 if codes != Dtype::U8 => {
            // Stacked experts may share a single scale.
            if let Some(count) = shape.count.filter(|&count| count > 1 && long_axes(&scales.shape).is_empty()) {
                return Ok((vec![View::of(scales, 1); count], [rows, columns]));
            }
            [&shape.rules.blocks[..], &[[FP8_BLOCK; 2], [1, columns], [rows, columns]]].concat()
        }
        other => return Err(scales.bad(format!("is {other}, which no supported format has with {codes} codes"))),
    };
    let grid = |block: [usize; 2]| [rows.div_ceil(block[0]), columns.div_ceil(block[1])];
    let whole = |block: [usize; 2]| shape.whole(grid(block));
    // Tools differ in which axes of length 1 they keep. But if the scales have as many axes as the matrix, [1, N] means
    // one scale per column, and must not be taken for [N, 1].
    let is_squeezed = |block: [usize; 2]| {
        whole(block).len() != scales.shape.len() && long_axes(&whole(block)) == long_axes(&scales.shape)
    };
    let exact = blocks.iter().find(|&&block| whole(block) == scales.shape);
    let block = match exact.or_else(|| blocks.iter().find(|&&block| is_squeezed(block))) {
        Some(&block) => block,
        None => scales.check_shape(&whole(blocks[0])).map(|()| blocks[0])?,
    };
    Ok((shape.each(scales, grid(block)), block))
}

fn long_axes(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&size| size != 1).collect()
}

/// The factor on each of `count` matrices: NVFP4's second scale if their `scales` are e4m3, and otherwise 1.
pub fn take_factors(reader: &mut Reader, name: &str, scales: Dtype, count: usize) -> Result<Vec<f32>, Error> {
    if scales != Dtype::F8_E4M3 {
        return Ok(vec![1.0; count]);
    }
    // ModelOpt's and Quark's multiply, and compressed-tensors' divides.
    let names = spellings(name, &["_scale_2", "_weight_scale_2", "_global_scale"]);
    let multiplies = names[..2].iter().any(|name| reader.checkpoint.has(name));
    let second = reader.take(&names)?;
    let Stored { shape, dtype, .. } = second;
    if ![Dtype::F32, Dtype::BF16, Dtype::F16].contains(dtype) || ![1, count].contains(&shape.iter().product()) {
        return Err(second.bad(format!("is {shape:?} {dtype}; expected one float for each matrix")));
    }
    let numbers = View::of(second, 1).numbers(0).into_iter().map(|x| if multiplies { x } else { x.recip() });
    Ok(numbers.cycle().take(count).collect())
}
