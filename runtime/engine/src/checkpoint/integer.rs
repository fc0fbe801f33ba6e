//! The tensors of int4 weights, as AWQ, GPTQ and compressed-tensors name and pack them.

use super::layout::Shape;
use super::matrix::{Codes, Matrix};
use super::nibbles::{AWQ_ORDER, IN_ORDER, Nibbles};
use super::reader::Reader;
use super::tensors::Stored;
use super::view::View;
use crate::config::quantization::Packing;
use crate::{Error, Format};
use safetensors::Dtype;

/// Takes the weight `name`, if it is stored as integers in words.
pub fn take(reader: &mut Reader, name: &str, shape: &Shape) -> Result<Option<Matrix>, Error> {
    let Some(module) = name.strip_suffix(".weight").filter(|_| shape.count.is_none()) else { return Ok(None) };
    let named = |part: &str| [format!("{module}.{part}")];
    if let Some(codes) = reader.take_any(&named("qweight")) {
        return transposed(reader, module, codes, shape).map(Some);
    }
    if reader.checkpoint.get(&named("weight_packed")[0]).is_none_or(|codes| codes.dtype != Dtype::I32) {
        return Ok(None);
    }
    let &Shape { rows, columns, .. } = shape;
    let codes = words(reader.take(&named("weight_packed"))?, [rows, columns.div_ceil(8)])?;
    let scales = reader.take(&named("weight_scale"))?;
    let (group, groups) = group_of(scales, 1, shape)?;
    scales.check_shape(&[rows, groups])?;
    let zeros = reader.take_any(&named("weight_zero_point")).map(|zeros| words(zeros, [rows.div_ceil(8), groups]));
    let zeros = zeros.transpose()?.map(|zeros| Nibbles::down(zeros, IN_ORDER, 0));
    reader.take_any(&named("weight_shape"));
    check_groups(reader.take_any(&named("weight_g_idx")), group, columns)?;
    Ok(Some(matrix(Nibbles::across(codes), View::of(scales, rows), zeros, group, shape)))
}

/// AWQ and GPTQ store every tensor with K as its first axis.
fn transposed(reader: &mut Reader, module: &str, codes: &Stored, shape: &Shape) -> Result<Matrix, Error> {
    let (&Shape { rows, columns, .. }, named) = (shape, |part: &str| [format!("{module}.{part}")]);
    let packing =
        shape.rules.packing.ok_or_else(|| codes.bad("needs a quantization_config whose method is awq or gptq"))?;
    let (codes, order, offset) = match packing {
        Packing::Awq => {
            (Nibbles::down(words(codes, [columns, rows.div_ceil(8)])?.transposed(), AWQ_ORDER, 0), AWQ_ORDER, 0)
        }
        Packing::Gptq { zero_offset } => {
            (Nibbles::across(words(codes, [columns.div_ceil(8), rows])?.transposed()), IN_ORDER, zero_offset)
        }
    };
    let scales = reader.take(&named("scales"))?;
    let (group, groups) = group_of(scales, 0, shape)?;
    scales.check_shape(&[groups, rows])?;
    let zeros = words(reader.take(&named("qzeros"))?, [groups, rows.div_ceil(8)])?.transposed();
    check_groups(reader.take_any(&named("g_idx")), group, columns)?;
    // Some versions of GPTQ's tools give every layer a bias of zeros.
    if reader.checkpoint.get(&named("bias")[0]).is_some_and(|bias| bias.bytes().iter().all(|&byte| byte == 0)) {
        reader.take_any(&named("bias"));
    }
    Ok(matrix(codes, View::of(scales, groups).transposed(), Some(Nibbles::down(zeros, order, offset)), group, shape))
}

fn matrix(codes: Nibbles, scales: View, zeros: Option<Nibbles>, group: usize, shape: &Shape) -> Matrix {
    let format = Format::Int4 { group, has_zeros: zeros.is_some() };
    Matrix::scaled([shape.rows, shape.columns], Codes::Int4(codes, zeros), scales, [1, group], format)
}

fn words(stored: &Stored, shape: [usize; 2]) -> Result<View, Error> {
    if stored.dtype != Dtype::I32 {
        return Err(stored.bad(format!("is {}; expected I32", stored.dtype)));
    }
    stored.check_shape(&shape).map(|()| View::of(stored, shape[0]))
}

/// The size and the number of a row's groups: as the config states, or else as an axis of the scales implies.
fn group_of(scales: &Stored, axis: usize, shape: &Shape) -> Result<(usize, usize), Error> {
    if ![Dtype::F32, Dtype::BF16, Dtype::F16].contains(&scales.dtype) {
        return Err(scales.bad(format!("is {}; expected a float", scales.dtype)));
    }
    let group = match shape.stated {
        Format::Int4 { group: group @ 1.., .. } => group,
        _ => shape.columns.div_ceil(scales.shape.get(axis).map_or(1, |&groups| groups.max(1))),
    };
    Ok((group, shape.columns.div_ceil(group)))
}

fn check_groups(indices: Option<&Stored>, group: usize, columns: usize) -> Result<(), Error> {
    let Some(indices) = indices else { return Ok(()) };
    let in_order = (0..columns).flat_map(|column| ((column / group) as i32).to_le_bytes());
    if indices.bytes().iter().copied().eq(in_order) {
        return Ok(());
    }
    Err(indices.bad("scatters each group's columns, as desc_act and actorder do, which is not supported"))
}
