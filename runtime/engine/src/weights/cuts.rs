//! Which slice of each stored weight a rank loads. The rest is never read.

use super::matrix::Matrix;
use super::stack::Stack;
use crate::Config;
use crate::config::Layer;
use std::collections::HashMap;
use std::ops::Range;

/// A segment of `whole` rows or columns, and the range of it that this rank keeps.
#[derive(Clone)]
pub struct Share {
    whole: usize,
    own: Range<usize>,
}

#[derive(Clone)]
pub enum Cut {
    /// Consecutive segments of rows, repeated for each expert. A vector's elements count as rows.
    Rows(Vec<Share>),
    Columns(Share),
    /// The bias of an all-reduced result. Rank 0 adds it, and the other ranks get zeros.
    Zeros,
}

/// Keyed by the weight's name. A weight that is not listed is loaded whole.
pub type Cuts = HashMap<String, Cut>;

/// The slices for the layers whose weights' names start with `prefix`. `part` is `whole`'s shard among `tp` ranks.
pub fn of_layers(prefix: &str, [whole, part]: [&Config; 2], rank: usize, tp: usize) -> Cuts {
    // With fewer pieces than ranks, neighbouring ranks get the same piece.
    let share = |whole: usize, own: usize| {
        let start = rank * (whole / own) / tp * own;
        Share { whole, own: start..start + own }
    };
    let mut cuts = Cuts::new();
    for (index, (whole, Layer { attention, experts, shared })) in whole.layers.iter().zip(&part.layers).enumerate() {
        let mut cut = |names: &[&str], cut: Cut| {
            cuts.extend(names.iter().map(|name| (format!("{prefix}{index}.{name}"), cut.clone())));
        };
        let [q, k, v] = [0, 1, 2].map(|which| share(whole.attention.rows()[which], attention.rows()[which]));
        let no_q = Share { own: 0..0, ..q };
        cut(&["kv.w", "kv.bias"], Cut::Rows(vec![no_q.clone(), k.clone(), v.clone()]));
        cut(&["kv_rope.gain"], Cut::Rows(vec![no_q, k.clone()]));
        if tp == 1 {
            continue;
        }
        cut(&["rope.gain"], Cut::Rows(vec![q.clone(), k.clone()]));
        cut(&["qkv.w", "qkv.bias"], Cut::Rows(vec![q, k, v]));
        let (all_heads, heads, width) = (whole.attention.heads, attention.heads, attention.value_dim);
        cut(&["attention.sinks"], Cut::Rows(vec![share(all_heads, heads)]));
        cut(&["out.w"], Cut::Columns(share(all_heads * width, heads * width)));
        for (name, own) in [("experts", Some(experts)), ("shared", shared.as_ref())] {
            let Some(inner) = own.map(|own| share(own.intermediate * tp, own.intermediate)) else { continue };
            cut(&[&format!("{name}.w13"), &format!("{name}.w13_bias")], Cut::Rows(vec![inner.clone()]));
            cut(&[&format!("{name}.w2")], Cut::Columns(inner));
        }
        if rank > 0 {
            cut(&["out.bias", "experts.w2_bias", "shared.w2_bias"], Cut::Zeros);
        }
    }
    cuts
}

/// The ranges to keep out of `length` rows, which must be a whole number of segments.
fn kept(shares: &[Share], length: usize) -> Vec<Range<usize>> {
    let (mut shares, mut ranges, mut start) = (shares.iter().cycle(), Vec::new(), 0);
    while start < length
        && let Some(Share { whole, own }) = shares.next()
    {
        ranges.extend((!own.is_empty()).then(|| start + own.start..start + own.end));
        start += whole;
    }
    ranges
}

impl Cut {
    pub fn numbers(&self, all: Vec<f32>) -> Vec<f32> {
        let Cut::Rows(shares) = self else { return vec![0.0; all.len()] };
        kept(shares, all.len()).into_iter().flat_map(|range| &all[range]).copied().collect()
    }

    pub fn stack(&self, whole: &Stack) -> Stack {
        let expert = |parts: &Vec<Matrix>| match self {
            Cut::Rows(shares) => {
                let ranges = kept(shares, parts.iter().map(Matrix::rows).sum());
                let (mut pieces, mut start) = (Vec::new(), 0);
                for part in parts {
                    let within = |row: usize| row.saturating_sub(start).min(part.rows());
                    let own = ranges.iter().map(|range| within(range.start)..within(range.end));
                    pieces.extend(own.filter(|rows| !rows.is_empty()).map(|rows| part.cut([rows, 0..part.columns()])));
                    start += part.rows();
                }
                pieces
            }
            Cut::Columns(share) => parts.iter().map(|part| part.cut([0..part.rows(), share.own.clone()])).collect(),
            Cut::Zeros => parts.clone(),
        };
        Stack { experts: whole.experts.iter().map(expert).collect(), factors: whole.factors }
    }
}
