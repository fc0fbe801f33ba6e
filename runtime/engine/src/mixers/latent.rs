//! Multi-head latent attention (MLA). The cache holds one latent for each token, which every rank keeps whole.
//!
//! The projections of keys and values are *absorbed*: each head's query is taken into the latent space, and its result
//! out of it. So no key or value is ever expanded.

use super::{Modules, rows_of};
use crate::Error;
use crate::Format;
use crate::checkpoint::{Fill, Matrix, Numbers, Stack};
use crate::config::Rotary;
use crate::graph::{BRANCH, Branch, Builder, NORMED, Node, Output, Place, kinds};
use std::ops::Range;

/// The two norms inside the layer have this, whatever the config says of the others.
const EPSILON: f64 = 1e-6;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Latent {
    pub heads: usize,
    /// The ranks of the queries, if they are compressed, and of the keys and values.
    pub query_rank: Option<usize>,
    pub rank: usize,
    /// The channels of a query that do not rotate. The `rotary` ones follow them.
    pub still_dim: usize,
    pub value_dim: usize,
    pub rotary: Rotary,
    pub scale: f64,
    pub has_bias: bool,
}

impl Latent {
    pub(super) fn emit(&self, builder: &mut Builder, modules: &Modules) -> Result<Branch, Error> {
        let &Latent { rank, still_dim, value_dim, has_bias, .. } = self;
        let (module, hidden, turning) = (modules.of("self_attn"), builder.stage.hidden, self.rotary.channels);
        let (name, heads) =
            (|part: &str| format!("{module}.{part}"), builder.shard.share("num_attention_heads", self.heads)?);
        let (query_dim, own_rows) = (still_dim + turning, rows_of(&heads, still_dim + turning, 0));

        let latents = builder.source.linear(&name("kv_a_proj_with_mqa"), [rank + turning, hidden], has_bias)?;
        let latents = Output::new("kv_a", vec![latents]);
        let (queries, latents) = if let Some(query_rank) = self.query_rank {
            let first =
                Output::new("q_a", vec![builder.source.linear(&name("q_a_proj"), [query_rank, hidden], has_bias)?]);
            let mut places = builder.project(&NORMED, builder.elem, &[first, latents]);
            let gain = builder.gain(&name("q_a_layernorm"), query_rank)?;
            let node = builder.grouped(places.remove(0), [1, query_rank], Some(gain)).set("eps", EPSILON);
            let normed = builder.gated_norm("q_norm", node);
            let second = builder.source.linear(&name("q_b_proj"), [self.heads * query_dim, query_rank], false)?;
            (builder.project_one("q", &normed, second.rows(own_rows)), places.remove(0))
        } else {
            let whole = builder.source.linear(&name("q_proj"), [self.heads * query_dim, hidden], false)?;
            let queries = builder.project_one("q", &NORMED, whole.rows(own_rows));
            (queries, builder.project(&NORMED, builder.elem, &[latents]).remove(0))
        };

        let cache = builder.cache(builder.label("latents"), 1, None, Some(&module))?;
        let gain = builder.gain(&name("kv_a_layernorm"), rank)?;
        let shape = builder.node().set("heads", heads.len()).set("head_dim", rank + turning);
        let node = shape.clone().set("query_dim", query_dim).set("eps", EPSILON).maybe("gain", Some(gain));
        builder.write_cache(
            "rope",
            &kinds::MLA_ROPE,
            node.with("q", queries.clone()).with("latents", latents),
            &cache,
            &self.rotary,
        );

        let both =
            builder.source.linear(&name("kv_b_proj"), [self.heads * (still_dim + value_dim), rank], false)?.matrix;
        let of_head = |head: usize, rows: Range<usize>| {
            let first = head * (still_dim + value_dim);
            both.cut_rows(first + rows.start..first + rows.end)
        };
        let by_head =
            |builder: &Builder, n: usize, k: usize| builder.node().set("heads", heads.len()).set("n", n).set("k", k);
        let to_keys =
            Numbers::concat(heads.clone().map(|head| transposed(of_head(head, 0..still_dim), head)).collect());
        let node = by_head(builder, rank, still_dim).set("kept", turning).with("a", queries).with("w", to_keys);
        let absorbed = head_gemm(builder, "absorbed", node);

        let node = shape.set("value_dim", rank).set("scale", self.scale).with("q", absorbed);
        builder.read_cache("attention", &kinds::MLA, node.with("out", Place::Work("attended")), &cache);

        let to_values = heads.clone().map(|head| of_head(head, still_dim..still_dim + value_dim)).collect();
        let node = by_head(builder, value_dim, rank).with("a", Place::Work("attended"));
        let values = head_gemm(builder, "values", node.with("w", Stack::single(to_values).taken_as(Format::Plain)));
        let out = builder.source.linear(&name("o_proj"), [hidden, self.heads * value_dim], has_bias)?;
        builder.project_out(values, out, rows_of(&heads, value_dim, 0), BRANCH).map(Branch::from)
    }
}

fn head_gemm(builder: &mut Builder, part: &'static str, node: Node) -> Place {
    builder.emit(part, &kinds::HEAD_GEMM, node.with("out", Place::Work(part)));
    Place::Work(part)
}

/// The dequantised numbers of one head's matrix, column by column.
fn transposed(matrix: Matrix, head: usize) -> Numbers {
    let count = matrix.rows * matrix.columns;
    if matrix.elem().is_none() {
        return Numbers::random(&head.to_string(), count, Fill::Signs((matrix.columns as f32).sqrt().recip()));
    }
    Numbers::computed(count, move || {
        let rows: Vec<_> = (0..matrix.rows).map(|row| matrix.row(row)).collect();
        matrix.release();
        (0..matrix.columns).flat_map(|column| rows.iter().map(move |row| row[column])).collect()
    })
}
