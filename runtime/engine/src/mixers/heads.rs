//! Where a checkpoint has each head of an attention layer, and how a rank's heads become one matrix.

use super::{Attention, Layout};
use crate::checkpoint::{Linear, Stack};
use crate::format::FP8_BLOCK;
use crate::graph::{Builder, Role};
use crate::{Error, Format};
use std::collections::BTreeSet;
use std::ops::Range;

/// Some rows of one of the checkpoint's matrices.
type Piece = (usize, Range<usize>);

/// A rank's query heads, and its KV heads.
pub type Own = [Range<usize>; 2];

pub struct Heads {
    matrices: Vec<Linear>,
    /// The pieces of each query head, of each key head and of each value head.
    pieces: [Vec<Vec<Piece>>; 3],
    /// Those of each head's output gate.
    gates: Vec<Vec<Piece>>,
}

/// The projection of a rank's heads.
pub struct Fused {
    pub parts: Vec<Linear>,
    /// Each head's first row, if they do not simply follow each other.
    pub starts: Option<Vec<usize>>,
}

/// `count` heads of `size` rows that start `pitch` apart.
fn spaced(matrix: usize, first: usize, count: usize, [size, pitch]: [usize; 2]) -> impl Iterator<Item = Vec<Piece>> {
    (0..count).map(move |head| vec![(matrix, first + head * pitch..first + head * pitch + size)])
}

impl Heads {
    pub fn find(builder: &mut Builder, module: &str, attention: &Attention) -> Result<Heads, Error> {
        let &Attention { heads, kv_heads, head_dim, value_dim, qkv_bias, is_gated, .. } = attention;
        let (hidden, source) = (builder.stage.hidden, &mut builder.source);
        if let Layout::Chunked(count) = attention.layout {
            let sizes = [(heads / count, head_dim), (kv_heads / count, head_dim), (kv_heads / count, value_dim)];
            let first = |side: usize| sizes[..side].iter().map(|(count, size)| count * size).sum::<usize>();
            let matrices = source.chunks(&format!("{module}.qkv_proj"), count, [first(3), hidden], qkv_bias)?;
            let side = |side: usize| {
                (0..count).flat_map(|it| spaced(it, first(side), sizes[side].0, [sizes[side].1; 2])).collect()
            };
            return Ok(Heads { matrices, pieces: [0, 1, 2].map(side), gates: Vec::new() });
        }

        let pitch = head_dim * (1 + usize::from(is_gated));
        let mut all = Heads {
            matrices: vec![source.linear(&format!("{module}.q_proj"), [heads * pitch, hidden], qkv_bias)?],
            pieces: [spaced(0, 0, heads, [head_dim, pitch]).collect(), Vec::new(), Vec::new()],
            gates: spaced(0, head_dim, if is_gated { heads } else { 0 }, [head_dim, pitch]).collect(),
        };
        if attention.borrows.is_some() {
            return Ok(all);
        }
        if let Some(by_head) =
            source.headwise(module, [kv_heads, head_dim, value_dim, hidden], attention.window.is_none())?
        {
            for matrices in by_head {
                let [keys, lodged, rest] = [0, 1, 2].map(|it| (all.matrices.len() + it, 0..matrices[it].rows));
                all.pieces[1].push(vec![keys]);
                all.pieces[2].push(vec![lodged, rest]);
                all.matrices.extend(matrices.map(|matrix| Linear { matrix, bias: None }));
            }
            return Ok(all);
        }
        for (side, name, size) in [(1, "k_proj", head_dim), (2, "v_proj", value_dim)] {
            if side == 1 || attention.layout == Layout::Split {
                all.matrices.push(source.linear(&format!("{module}.{name}"), [kv_heads * size, hidden], qkv_bias)?);
            }
            all.pieces[side] = spaced(all.matrices.len() - 1, 0, kv_heads, [size; 2]).collect();
        }
        Ok(all)
    }

    fn own<'a>(&'a self, [heads, kv_heads]: &Own) -> impl Iterator<Item = &'a Vec<Piece>> + use<'a> {
        let [queries, keys, values] = &self.pieces;
        queries[heads.clone()].iter().chain(&keys[kv_heads.clone()]).chain(&values[kv_heads.clone()])
    }

    /// Neighbouring pieces become one part.
    fn joined<'a>(&self, heads: impl Iterator<Item = &'a Vec<Piece>>) -> Vec<Linear> {
        let pieces: Vec<_> = heads.flatten().collect();
        let runs = pieces.chunk_by(|(a, first), (b, next)| a == b && first.end == next.start);
        runs.map(|run| self.matrices[run[0].0].rows(run[0].1.start..run[run.len() - 1].1.end)).collect()
    }

    pub fn gates(&self, heads: Range<usize>) -> Vec<Linear> {
        self.joined(self.gates[heads].iter())
    }

    /// The rows of FP8 blocks that some heads lie in: each one's matrix, and its index there.
    fn bands(&self, own: &Own) -> Vec<(usize, usize)> {
        let covering = |(matrix, rows): &Piece| {
            (rows.start / FP8_BLOCK..rows.end.div_ceil(FP8_BLOCK)).zip(std::iter::repeat(*matrix))
        };
        Vec::from_iter(BTreeSet::from_iter(
            self.own(own).flatten().flat_map(covering).map(|(band, matrix)| (matrix, band)),
        ))
    }

    /// `ranks` has the heads of every rank. Where heads would split FP8 blocks and `may_pad` is set, the projection has
    /// whole blocks in the checkpoint's order, so that nothing is widened or rounded again.
    pub fn fuse(&self, builder: &Builder, ranks: &[Own], may_pad: bool) -> Fused {
        let own = &ranks[builder.shard.rank];
        let parts = self.joined(self.own(own));
        let format = Stack::single(parts.iter().map(|part| part.matrix.clone()).collect()).format;
        let is_in_blocks = self.matrices.iter().all(|it| it.matrix.format() == Format::Fp8Block && it.bias.is_none());
        if !(may_pad && is_in_blocks && builder.format_for(format, Role::Projection) == Format::Widened) {
            return Fused { parts, starts: None };
        }
        let bands = self.bands(own);
        let start = |pieces: &Vec<Piece>| {
            let (matrix, row) = (pieces[0].0, pieces[0].1.start);
            bands.partition_point(|&band| band < (matrix, row / FP8_BLOCK)) * FP8_BLOCK + row % FP8_BLOCK
        };
        // All ranks run the same kernels, so one with fewer blocks repeats some.
        let most = ranks.iter().map(|heads| self.bands(heads).len()).max().unwrap_or(0);
        let band =
            |&(matrix, index): &(usize, usize)| Linear { matrix: self.matrices[matrix].matrix.band(index), bias: None };
        Fused {
            parts: bands.iter().cycle().take(most).map(band).collect(),
            starts: Some(self.own(own).map(start).collect()),
        }
    }
}
