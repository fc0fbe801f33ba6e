//! Tensor parallelism: each rank has an equal share of the attention heads and of every expert's width.

use super::{Attention, Config, Layer};
use crate::format::FP8_BLOCK;
use crate::{Error, Format};

impl Config {
    /// One rank's shard, which has the same shapes on all ranks. With fewer KV heads than ranks, KV heads are
    /// replicated.
    pub(crate) fn shard(&self, tp: usize) -> Result<Config, Error> {
        let share = |name: &str, size: usize| {
            (tp > 0 && size.is_multiple_of(tp))
                .then(|| size / tp)
                .ok_or_else(|| Error::Input(format!("--tp {tp} does not divide the model's {name} ({size})")))
        };
        let whole_blocks = |what: &str, columns: usize, format: Format| match format.block_columns() {
            block if tp == 1 || columns.is_multiple_of(block) => Ok(()),
            block => Err(Error::Input(format!(
                "--tp {tp} would cut a scale block: each rank would have {columns} of the {} columns of {what}, and \
                 {format} has one scale for {block}",
                columns * tp
            ))),
        };
        let mut part = self.clone();
        for Layer { attention, experts, shared } in &mut part.layers {
            attention.heads = share("num_attention_heads", attention.heads)?;
            let kv_heads = if tp.is_multiple_of(attention.kv_heads) { tp } else { attention.kv_heads };
            attention.kv_heads = share("num_key_value_heads", kv_heads)?;
            whole_blocks("attention's output projection", attention.heads * attention.value_dim, attention.out.format)?;
            // Models that are meant for several GPUs have heads of 192 channels, which split FP8 scale blocks. Widen
            // those weights, which loses nothing.
            let cuts_rows = attention.rows().iter().any(|rows| !rows.is_multiple_of(FP8_BLOCK));
            if tp > 1 && cuts_rows && attention.qkv.format == Format::Fp8Block {
                attention.qkv.format = Format::Plain;
            }
            for experts in shared.iter_mut().chain([experts]) {
                experts.intermediate = share("intermediate_size", experts.intermediate)?;
                whole_blocks("intermediate_size", experts.intermediate, experts.projections.format)?;
            }
        }
        Ok(part)
    }

    /// Whether sharding has widened a projection that is quantised in `whole`.
    pub(crate) fn widens(&self, whole: &Config) -> bool {
        self.layers.iter().zip(&whole.layers).any(|(part, whole)| part.attention.qkv != whole.attention.qkv)
    }
}

impl Attention {
    /// The row counts of the query, key and value projections.
    pub fn rows(&self) -> [usize; 3] {
        [self.heads * self.head_dim, self.kv_heads * self.head_dim, self.kv_heads * self.value_dim]
    }

    /// Whether the checkpoint may use the per-head FP8 layout: a head's last scale block of keys has room for some of
    /// its values, and the number of key scales would reveal that layout.
    pub fn may_be_headwise(&self) -> bool {
        let &Attention { kv_heads, head_dim, value_dim, .. } = self;
        head_dim.next_multiple_of(FP8_BLOCK) - head_dim < value_dim
            && value_dim < head_dim
            && kv_heads * head_dim.div_ceil(FP8_BLOCK) != (kv_heads * head_dim).div_ceil(FP8_BLOCK)
    }
}
