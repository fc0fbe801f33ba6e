//! Key and value projections that were quantised to FP8 head by head, as in MiMo-V2's full-attention layers.
//!
//! Each head's key and value rows were quantised as one matrix, and then saved as separate tensors. So the scale block
//! in which its keys end also covers its first values, and that block's scale is stored with the keys.

use super::checkpoint::Checkpoint;
use super::matrix::{Matrix, check_float};
use super::view::View;
use crate::Error;
use crate::config::Attention;
use crate::format::FP8_BLOCK;
use safetensors::Dtype;

/// Takes the rows of `k_proj` and then of `v_proj`, in pieces that each start at a scale block. Returns `None` and
/// takes nothing, unless the keys' scales have a shape that only this layout gives.
pub fn take(
    checkpoint: &mut Checkpoint,
    module: &str,
    attention: &Attention,
    hidden: usize,
    plain: Dtype,
) -> Result<Option<Vec<Matrix>>, Error> {
    let &Attention { kv_heads, head_dim, value_dim, .. } = attention;
    let blocks = |length: usize| length.div_ceil(FP8_BLOCK);
    let (key_blocks, lodged) = (blocks(head_dim), head_dim.next_multiple_of(FP8_BLOCK) - head_dim);
    let grid = |each: usize| [kv_heads * each, blocks(hidden)];
    let is_headwise = attention.may_be_headwise()
        && checkpoint.has_shape(&format!("{module}.k_proj.weight_scale_inv"), &grid(key_blocks));
    if !is_headwise {
        return Ok(None);
    }

    let value_blocks = blocks(value_dim - lodged);
    let mut views = |name: &str, rows: usize, own_blocks: usize| {
        let codes = checkpoint.take(&[format!("{module}.{name}.weight")])?;
        if codes.dtype != Dtype::F8_E4M3 {
            return Err(codes.bad(format!("is {}; expected F8_E4M3, as the keys' scales imply", codes.dtype)));
        }
        codes.check_shape(&[kv_heads * rows, hidden])?;
        let scales = checkpoint.take(&[format!("{module}.{name}.weight_scale_inv")])?;
        check_float(&scales, plain)?;
        scales.check_shape(&grid(own_blocks))?;
        Ok([View::of(&codes, kv_heads * rows), View::of(&scales, kv_heads * own_blocks)])
    };
    let [keys, key_scales] = views("k_proj", head_dim, key_blocks)?;
    let [values, value_scales] = views("v_proj", value_dim, value_blocks)?;

    let of_keys = (0..kv_heads)
        .map(|head| (keys.select(head * head_dim, 1, head_dim), key_scales.select(head * key_blocks, 1, key_blocks)));
    let of_values = (0..kv_heads).flat_map(|head| {
        let first = head * value_dim;
        let own_scales = value_scales.select(head * value_blocks, 1, value_blocks);
        [
            (values.select(first, 1, lodged), key_scales.select((head + 1) * key_blocks - 1, 1, 1)),
            (values.select(first + lodged, 1, value_dim - lodged), own_scales),
        ]
    });
    Ok(Some(of_keys.chain(of_values).map(|(codes, scales)| Matrix::scaled(codes, scales, [FP8_BLOCK; 2])).collect()))
}
