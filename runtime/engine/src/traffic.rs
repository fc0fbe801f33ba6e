//! The minimum memory traffic of a decode step, which with the device's bandwidth bounds its time from below.

use crate::Config;
use crate::batch::Sequence;
use crate::program::DRAFT;
use crate::weights::Wanted;
use std::collections::HashSet;

pub(crate) struct Traffic {
    /// The bytes of the weights that every step reads.
    always: usize,
    /// For each layer, the bytes of one routed expert.
    expert: Vec<usize>,
}

pub(crate) struct StepTraffic {
    pub bytes: usize,
    /// How many distinct experts were chosen, on average over the layers that route.
    pub experts: f64,
}

impl Traffic {
    pub fn new(config: &Config, weights: &Wanted) -> Traffic {
        let bytes = |prefix: &str| -> usize {
            weights.iter().filter(|(name, _)| name.starts_with(prefix)).map(|(_, (_, spec))| spec.bytes()).sum()
        };
        let (mut always, mut expert) =
            (bytes("") - bytes(DRAFT) - config.head.map_or(0, |_| bytes("embedding.")), Vec::new());
        for (index, layer) in config.layers.iter().enumerate() {
            let routed = layer.experts.router.map_or(0, |_| bytes(&format!("{index}.experts.")));
            always -= routed;
            expert.push(routed / layer.experts.count);
        }
        Traffic { always, expert }
    }

    /// `choices` gives a layer's `topk_ids`.
    pub fn of<'a>(&self, config: &Config, batch: &[Sequence], choices: impl Fn(usize) -> &'a [u32]) -> StepTraffic {
        let (mut bytes, mut experts, mut layers) = (self.always, 0, 0);
        let rows: usize = batch.iter().map(|sequence| sequence.tokens.len()).sum();
        for (index, layer) in config.layers.iter().enumerate() {
            let attention = &layer.attention;
            let keys: usize = batch.iter().map(|it| it.length().min(attention.window.unwrap_or(usize::MAX))).sum();
            bytes +=
                keys * attention.kv_heads * (attention.head_dim + attention.value_dim) * config.elem.bytes() as usize;
            if let Some(router) = layer.experts.router {
                let distinct = choices(index)[..rows * router.top_k].iter().collect::<HashSet<_>>().len();
                (bytes, experts, layers) = (bytes + distinct * self.expert[index], experts + distinct, layers + 1);
            }
        }
        StepTraffic { bytes, experts: experts as f64 / f64::from(layers.max(1)) }
    }
}
