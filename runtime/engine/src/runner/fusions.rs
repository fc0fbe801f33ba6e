//! Fuses neighbouring kernels of a decode step, across ops. It reads only the graph, so it serves every family.

use super::Kernels;
use crate::Error;
use crate::graph::{Call, Graph};
use rayon::prelude::{IntoParallelIterator, ParallelIterator};
use std::collections::{BTreeMap, HashMap};
use tilewright_device::{Launch, Task};
use tilewright_jit::{Freedom, Jit};
use tilewright_ops::{Fusion, fuse};

/// With more rows, a launch's own cost is too small a part of a step to repay more kernels.
pub const MOST_FUSED_ROWS: usize = 8;

/// The rewrite of the decode steps of one size.
pub(crate) struct Rewrite {
    pub fusions: Vec<Fusion>,
    /// For each launch that may be fused or passed, its place in the sequence, by the index of its call and its own index in that.
    places: HashMap<[usize; 2], usize>,
    length: usize,
}

/// A rewrite for each number of rows.
pub(crate) fn plan(
    jit: &Jit,
    graph: &Graph,
    kernels: &Kernels,
    most_rows: usize,
) -> Result<BTreeMap<usize, Rewrite>, Error> {
    let plan = |rows| Ok((rows, Rewrite::plan(jit, graph, kernels, rows)?));
    (1..=most_rows.min(MOST_FUSED_ROWS)).into_par_iter().map(plan).collect()
}

impl Rewrite {
    fn plan(jit: &Jit, graph: &Graph, kernels: &Kernels, rows: usize) -> Result<Rewrite, Error> {
        let (mut steps, mut places, mut works) = (Vec::new(), HashMap::new(), HashMap::new());
        for (index, call @ Call { template, tensors, .. }) in graph.calls.iter().enumerate() {
            let Some(ready) = kernels.for_decoding(graph, *template, rows) else { continue };
            let memory = |name: &str| match tensors.iter().find(|(own, _)| own == name) {
                Some((_, place)) => format!("{:?}", place.whole()),
                None => format!("{index} {name}"),
            };
            // An all-reduce follows a call that is summed, and may take the next one's place.
            let is_summed = call.sum.is_some() || index.checked_sub(1).is_some_and(|it| graph.calls[it].sum.is_some());
            let work = works.entry(template).or_insert_with(|| ready.op().work(jit));
            match ready.steps(work, memory).filter(|_| !is_summed && !graph.templates[*template].is_replaced()) {
                Some(own) => {
                    places.extend((0..own.len()).map(|launch| ([index, launch], steps.len() + launch)));
                    steps.extend(own.into_iter().map(Some));
                }
                None => steps.push(None),
            }
        }
        Ok(Rewrite { fusions: fuse(jit, &steps, Freedom::All)?, places, length: steps.len() })
    }

    /// `tasks` are those of each call, with its index.
    pub fn apply(&self, tasks: Vec<(usize, Vec<Task>)>) -> Result<Vec<Task>, Error> {
        let (mut launches, mut order): (Vec<Option<Launch>>, _) = (vec![None; self.length], Vec::new());
        for (call, own) in tasks {
            for (index, task) in own.into_iter().enumerate() {
                order.push(match (self.places.get(&[call, index]), task) {
                    (Some(&place), Task::Launch(launch)) => {
                        launches[place] = Some(launch);
                        Ok(place)
                    }
                    (_, task) => Err(task),
                });
            }
        }
        self.fusions.iter().try_for_each(|fusion| fusion.apply(&mut launches))?;
        Ok(order
            .into_iter()
            .filter_map(|it| it.map_or_else(Some, |place| launches[place].take().map(Task::Launch)))
            .collect())
    }
}
