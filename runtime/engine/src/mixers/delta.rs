//! Gated DeltaNet: a short convolution, the gated delta rule, and a gated norm of each head.

use super::recurrent::{by_head, convolve};
use super::{Modules, rows_of};
use crate::Error;
use crate::checkpoint::{Fill, Linear};
use crate::graph::{BRANCH, Branch, Builder, NORMED, Output, Role, kinds};
use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Delta {
    /// The value heads. Neighbouring ones share a key head.
    pub heads: usize,
    pub key_heads: usize,
    pub head_dim: usize,
    pub value_dim: usize,
    /// The taps of the convolution.
    pub width: usize,
    /// Whether the checkpoint has `in_proj_qkvz` and `in_proj_ba`, whose rows go key head by key head.
    pub is_packed: bool,
}

impl Delta {
    /// The sizes of the queries, keys and values of one key head.
    fn sizes(&self) -> [usize; 3] {
        [self.head_dim, self.head_dim, self.heads / self.key_heads * self.value_dim]
    }

    /// Some key heads' channels in a row of all the queries, then the keys, then the values.
    fn channels(&self, own: &Range<usize>) -> Vec<Range<usize>> {
        (0..3).map(|side| rows_of(own, self.sizes()[side], side * self.key_heads * self.head_dim)).collect()
    }

    /// The rows of some key heads in the projections of `qkv`, `z`, `b` and `a`.
    fn inputs(&self, builder: &mut Builder, module: &str, own: &Range<usize>) -> Result<[Vec<Linear>; 4], Error> {
        let ([q, k, v], group, hidden) = (self.sizes(), self.heads / self.key_heads, builder.stage.hidden);
        let mut linear = |name: &str, each: usize| {
            builder.source.linear(&format!("{module}.in_proj_{name}"), [self.key_heads * each, hidden], false)
        };
        if !self.is_packed {
            let qkv = linear("qkv", q + k + v)?;
            let mut part = |name, each| linear(name, each).map(|whole| vec![whole.rows(rows_of(own, each, 0))]);
            let qkv = self.channels(own).into_iter().map(|rows| qkv.rows(rows)).collect();
            return Ok([qkv, part("z", v)?, part("b", group)?, part("a", group)?]);
        }
        let (qkvz, ba) = (linear("qkvz", q + k + 2 * v)?, linear("ba", 2 * group)?);
        let part = |whole: &Linear, first: usize, size: usize| {
            let pitch = whole.matrix.rows / self.key_heads;
            own.clone().map(|head| whole.rows(head * pitch + first..head * pitch + first + size)).collect::<Vec<_>>()
        };
        let qkv = [part(&qkvz, 0, q), part(&qkvz, q, k), part(&qkvz, q + k, v)].concat();
        Ok([qkv, part(&qkvz, q + k + v, v), part(&ba, 0, group), part(&ba, group, group)])
    }

    pub(super) fn emit(&self, builder: &mut Builder, modules: &Modules) -> Result<Branch, Error> {
        let (module, key_heads) =
            (modules.of("linear_attn"), builder.shard.share("linear_num_key_heads", self.key_heads)?);
        let heads = rows_of(&key_heads, self.heads / self.key_heads, 0);
        let [qkv, z, b, a] = self.inputs(builder, &module, &key_heads)?;
        let small = |name, parts| Output { role: Role::Kept, ..Output::new(name, parts) };
        let outputs = [Output::new("in", qkv), Output::new("in_z", z), small("in_b", b), small("in_a", a)];
        let [qkv, z, b, a] =
            builder.project(&NORMED, builder.elem, &outputs).try_into().expect("each output has a place");

        let all = self.key_heads * self.sizes().iter().sum::<usize>();
        let qkv = convolve(builder, &module, qkv, [all, self.width], &self.channels(&key_heads), false)?;
        let node = builder.node().set("heads", heads.len()).set("key_heads", key_heads.len());
        let node = node.set("head_dim", self.head_dim).set("value_dim", self.value_dim).with("qkv", qkv);
        let [a_log, dt_bias] = ["A_log", "dt_bias"].map(|name| by_head(builder, &module, name, self.heads, &heads));
        let node = node.with("a", a).with("b", b).with("a_log", a_log?).with("dt_bias", dt_bias?);
        let scanned = builder.recur("scan", &kinds::GATED_DELTA, node);

        // This norm's weights are the factors themselves, also in a model whose others are offsets from 1.
        let weight = builder.source.numbers(&[format!("{module}.norm.weight")], &[self.value_dim], Fill::Signs(1.0))?;
        let node = builder.grouped(scanned, [heads.len(), self.value_dim], Some(weight.repeat(heads.len())));
        let gated = builder.gated_norm("gated", node.maybe("gate", Some(z)));
        let sides = [builder.stage.hidden, self.heads * self.value_dim];
        let out = builder.source.linear(&format!("{module}.out_proj"), sides, false)?;
        builder.project_out(gated, out, rows_of(&heads, self.value_dim, 0), BRANCH).map(Branch::from)
    }
}
