//! Key and value projections that were quantised to FP8 head by head, as in MiMo-V2-Flash's full-attention layers.
//!
//! Each head's key and value rows were quantised as one matrix, and then saved as separate tensors. So the scale block
//! in which its keys end also covers its first values, and that block's scale is stored with the keys.

use super::Source;
use super::layout::check_float;
use super::matrix::{Codes, Matrix};
use super::view::View;
use crate::format::FP8_BLOCK;
use crate::{Error, Format};
use safetensors::Dtype;

impl Source<'_> {
    /// For each KV head of the attention `module`: its keys, and its values in two parts. Returns `None` and takes
    /// nothing, unless the keys' scales have a shape that only this layout gives. Without a checkpoint, the layout is
    /// assumed of a layer that `is_full`.
    pub fn headwise(
        &mut self,
        module: &str,
        [kv_heads, head_dim, value_dim, hidden]: [usize; 4],
        is_full: bool,
    ) -> Result<Option<Vec<[Matrix; 3]>>, Error> {
        let blocks = |length: usize| length.div_ceil(FP8_BLOCK);
        let (key_blocks, lodged) = (blocks(head_dim), head_dim.next_multiple_of(FP8_BLOCK) - head_dim);
        if lodged >= value_dim || value_dim >= head_dim || kv_heads * key_blocks == blocks(kv_heads * head_dim) {
            return Ok(None);
        }
        let (plain, stated) = (self.plain, self.stated(&format!("{module}.k_proj"), &[]));
        let Some(reader) = &mut self.reader else {
            let head =
                [head_dim, lodged, value_dim - lodged].map(|rows| Matrix::unknown([rows, hidden], Format::Widened));
            return Ok((is_full && stated == Format::Fp8Block).then(|| vec![head; kv_heads]));
        };
        let grid = |each: usize| [kv_heads * each, blocks(hidden)];
        let key_scales = reader.checkpoint.get(&format!("{module}.k_proj.weight_scale_inv"));
        if key_scales.is_none_or(|scales| scales.shape != grid(key_blocks)) {
            return Ok(None);
        }

        let value_blocks = blocks(value_dim - lodged);
        let mut views = |name: &str, rows: usize, own_blocks: usize| {
            let codes = reader.take(&[format!("{module}.{name}.weight")])?;
            if codes.dtype != Dtype::F8_E4M3 {
                return Err(codes.bad(format!("is {}; expected F8_E4M3, as the keys' scales imply", codes.dtype)));
            }
            codes.check_shape(&[kv_heads * rows, hidden])?;
            let scales = reader.take(&[format!("{module}.{name}.weight_scale_inv")])?;
            check_float(scales, plain)?;
            scales.check_shape(&grid(own_blocks))?;
            Ok([View::of(codes, kv_heads * rows), View::of(scales, kv_heads * own_blocks)])
        };
        let [keys, key_scales] = views("k_proj", head_dim, key_blocks)?;
        let [values, value_scales] = views("v_proj", value_dim, value_blocks)?;
        let head = |head: usize| {
            let (first, own_scales) = (head * value_dim, value_scales.select(head * value_blocks, 1, value_blocks));
            [
                (keys.select(head * head_dim, 1, head_dim), key_scales.select(head * key_blocks, 1, key_blocks)),
                (values.select(first, 1, lodged), key_scales.select((head + 1) * key_blocks - 1, 1, 1)),
                (values.select(first + lodged, 1, value_dim - lodged), own_scales),
            ]
            .map(|(codes, scales)| {
                Matrix::scaled([codes.rows, hidden], Codes::Direct(codes), scales, [FP8_BLOCK; 2], Format::Widened)
            })
        };
        Ok(Some((0..kv_heads).map(head).collect()))
    }
}
