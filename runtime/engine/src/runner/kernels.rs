//! A graph's kernels, compiled for each bucket of token counts. A step uses the smallest bucket that holds it, so
//! nothing is compiled after start-up.

use super::fusions::{self, MOST_FUSED_ROWS, Rewrite};
use crate::batch::Sizes;
use crate::graph::{Extent, Graph, Template};
use crate::options::MOST_DRAFTED_ROWS;
use crate::{Error, Limits, Model, Options};
use rayon::prelude::{ParallelBridge, ParallelIterator};
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use tilewright_jit::{Choice, Jit, bucket};
use tilewright_ops::{Fusion, Op, Ready};

/// `tune --model` tunes a token count up to this as a decode batch too, and a larger one only as a prefill.
const MOST_TUNED_SEQUENCES: usize = 256;

pub(crate) struct Kernels {
    /// For each of the graph's templates, its buckets in order of size, each with its compiled op.
    buckets: Vec<Vec<(usize, Ready)>>,
    /// For a decode step of each small number of rows.
    pub rewrites: BTreeMap<usize, Rewrite>,
}

/// The buckets that ops of an extent need, given the most decode rows and draft blocks. `buckets` must be ascending.
fn buckets_for(extent: Extent, buckets: &[usize], [rows, blocks]: [usize; 2]) -> Vec<usize> {
    let up_to = |most| buckets.iter().copied().filter(|&count| count < most).chain([most]).collect();
    match extent {
        Extent::Tokens => buckets.to_vec(),
        Extent::Prefill => buckets.iter().copied().filter(|&count| count > 1).collect(),
        Extent::Decode | Extent::Picking | Extent::Answers => up_to(rows),
        Extent::Blocks => up_to(blocks),
    }
}

impl Kernels {
    pub fn compile(jit: &Jit, graph: &Graph, options: &Options, model: &Model) -> Result<Kernels, Error> {
        let (limits, buckets) = (options.limits(model), options.buckets(model));
        let counts = |template: &Template| buckets_for(template.extent, &buckets, [limits.rows, limits.blocks()]);
        let templates = graph.templates.iter().enumerate();
        let mut jobs: Vec<_> =
            templates.flat_map(|(index, it)| counts(it).into_iter().map(move |count| (index, count))).collect();
        // Attention's kernels take several times as long to compile as the others, so they start first.
        let is_attention = |index: usize| matches!(graph.templates[index].extent, Extent::Prefill | Extent::Decode);
        jobs.sort_by_key(|&(index, count)| Reverse((is_attention(index), count)));
        let compile = |(index, count): (usize, usize)| {
            Ok(((index, count), graph.templates[index].typical(count)?.compile(jit, &Choice::Best)?))
        };
        let compiled: BTreeMap<_, _> = jobs.into_iter().par_bridge().map(compile).collect::<Result<_, Error>>()?;
        let mut kernels = vec![Vec::new(); graph.templates.len()];
        compiled.into_iter().for_each(|((index, count), ready)| kernels[index].push((count, ready)));
        let kernels = Kernels { buckets: kernels, rewrites: BTreeMap::new() };
        Ok(Kernels { rewrites: fusions::plan(jit, graph, &kernels, limits.rows)?, ..kernels })
    }

    /// What is compiled of a template for a decode step of so many rows, if it runs in that.
    pub fn for_decoding(&self, graph: &Graph, index: usize, rows: usize) -> Option<&Ready> {
        let runs = !matches!(graph.templates[index].extent, Extent::Prefill | Extent::Blocks);
        self.buckets[index].iter().find(|(bucket, _)| runs && *bucket >= rows).map(|(_, ready)| ready)
    }

    /// The fused kernels, of the graph and of users' files.
    pub fn fusions(&self) -> impl Iterator<Item = &Fusion> {
        self.rewrites.values().flat_map(|it| &it.fusions).chain(self.all().flat_map(Ready::fusions))
    }

    /// A template's op at one step's sizes, or `None` if it has no rows in that step.
    pub fn at(&self, graph: &Graph, index: usize, sizes: &Sizes) -> Result<Option<Ready>, Error> {
        let count = graph.templates[index].extent.count(sizes);
        match self.buckets[index].iter().find(|(bucket, _)| *bucket >= count) {
            _ if count == 0 => Ok(None),
            Some((_, compiled)) => graph.templates[index].at(sizes)?.reuse(compiled).map(Some),
            None => Err(Error::Failed(format!("no kernel was compiled for a step of {count} tokens"))),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Ready> {
        self.buckets.iter().flatten().map(|(_, ready)| ready)
    }

    /// The most scratch memory that any op needs. An op's scratch peaks at its bucket's largest size.
    pub fn scratch_bytes(&self, graph: &Graph, limits: Limits) -> Result<usize, Error> {
        let mut most = 0;
        for (template, buckets) in graph.templates.iter().zip(&self.buckets) {
            for (count, compiled) in buckets {
                let sizes = template.extent.at_most(*count, limits);
                // Neighbours that may be fused take turns with two halves.
                let halves = if *count < 2 * MOST_FUSED_ROWS { 2 } else { 1 };
                most = most.max(halves * template.at(&sizes)?.reuse(compiled)?.scratch_bytes());
            }
        }
        Ok(most)
    }

    /// The compiled ops, one for each tuning table row.
    pub fn distinct(&self) -> Vec<Ready> {
        let mut rows = HashSet::new();
        self.all().filter(|ready| rows.insert((ready.op().key(), bucket(ready.op().tokens())))).cloned().collect()
    }
}

/// The distinct ops that a graph runs at each of these token counts.
pub(crate) fn tuned_ops(graph: &Graph, has_draft: bool, tokens: &[u32]) -> Result<Vec<Op>, Error> {
    let (mut known, mut ops) = (HashSet::new(), Vec::new());
    let most_rows = if has_draft { MOST_DRAFTED_ROWS } else { MOST_TUNED_SEQUENCES };
    for count in tokens.iter().map(|&count| count as usize).filter(|&count| count > 0) {
        let sizes = [most_rows, MOST_TUNED_SEQUENCES].map(|most| if count <= most { count } else { 1 });
        for template in &graph.templates {
            for count in buckets_for(template.extent, &[count], sizes) {
                let op = template.typical(count)?;
                if known.insert((op.key(), bucket(op.tokens()))) {
                    ops.push(op);
                }
            }
        }
    }
    Ok(ops)
}
