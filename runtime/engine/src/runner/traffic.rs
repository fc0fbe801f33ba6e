//! The minimum memory traffic of a decode step, which with the device's bandwidth bounds its time from below.

use super::memory::Largest;
use crate::batch::Sequence;
use crate::graph::{DRAFT, Extent, Graph, Place, kinds, row_bytes};
use std::collections::HashSet;

#[derive(Default)]
pub(crate) struct Traffic {
    /// The bytes of the weights that every step reads.
    always: usize,
    /// For each of the graph's routings, the bytes of one expert.
    expert: Vec<usize>,
    /// For each op that reads a KV cache, the bytes of one position and the most positions of a sequence.
    caches: Vec<(usize, usize)>,
    /// The bytes of a sequence's states, which a step reads and writes.
    states: usize,
}

pub(crate) struct StepTraffic {
    pub bytes: usize,
    /// How many distinct experts were chosen, on average over the layers that route.
    pub experts: f64,
}

impl Traffic {
    pub fn new(graph: &Graph, largest: &Largest) -> Traffic {
        let (mut traffic, places) =
            (Traffic { expert: vec![0; graph.routings.len()], ..Traffic::default() }, largest.places());
        for call in graph.calls.iter().filter(|call| !call.label.starts_with(DRAFT)) {
            let (template, tensors) = (&graph.templates[call.template], || call.tensors.iter().map(|(_, place)| place));
            // Of an embedding table, a step reads only a few rows.
            if template.extent == Extent::Prefill || template.is(&kinds::EMBEDDING) {
                continue;
            }
            let weights: usize = tensors().filter(|it| matches!(it, Place::Weight(_))).map(|it| places[it].1).sum();
            match tensors().find(|it| matches!(it, Place::Choices(_)) && template.is(&kinds::MOE)) {
                Some(&Place::Choices(routing)) => traffic.expert[routing] = weights / graph.routings[routing].experts,
                _ => traffic.always += weights,
            }
            let rows = |is_wanted: fn(&&Place) -> bool| {
                tensors().filter(is_wanted).map(|it| row_bytes(places[it].0)).sum::<usize>()
            };
            if template.extent == Extent::Decode {
                traffic
                    .caches
                    .push((rows(|it| matches!(it, Place::Cache { .. })), call.most_keys.unwrap_or(usize::MAX)));
                traffic.states += 2 * rows(|it| matches!(it, Place::State(_)));
            }
        }
        traffic
    }

    /// `choices` gives a routing's `topk_ids`.
    pub fn of<'a>(&self, graph: &Graph, batch: &[Sequence], choices: impl Fn(usize) -> &'a [u32]) -> StepTraffic {
        let rows: usize = batch.iter().map(|sequence| sequence.tokens.len()).sum();
        let keys = |most: usize| batch.iter().map(|sequence| sequence.length().min(most)).sum::<usize>();
        let cached: usize = self.caches.iter().map(|&(bytes, most)| bytes * keys(most)).sum();
        let (mut bytes, mut experts) = (self.always + cached + self.states * batch.len(), 0);
        for (index, routing) in graph.routings.iter().enumerate() {
            let distinct = choices(index)[..rows * routing.top_k].iter().collect::<HashSet<_>>().len();
            (bytes, experts) = (bytes + distinct * self.expert[index], experts + distinct);
        }
        StepTraffic { bytes, experts: experts as f64 / graph.routings.len().max(1) as f64 }
    }
}
