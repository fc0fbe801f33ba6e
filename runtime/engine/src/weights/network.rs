//! Finds a draft network's weights, under the names that DeepSpec gives them.

use super::checkpoint::Checkpoint;
use super::matrix::{Matrix, is_stored};
use super::names::Finder;
use super::{Weight, Weights};
use crate::Error;
use crate::config::Network;
use crate::program::DRAFT;

impl Weights {
    /// Adds a draft's weights to the model's, and sets `network`'s formats from them.
    pub fn add_network(&mut self, checkpoint: Checkpoint, network: &mut Network) -> Result<(), Error> {
        let (vocabulary, hidden) = (network.config.vocabulary, network.config.hidden);
        let mut finder = Finder::new(checkpoint, "norm.weight", &network.config)?;
        finder.layers("", &mut network.config)?;
        for index in 0..network.config.layers.len() {
            for (whole, part) in [("qkv.w", "kv.w"), ("qkv.bias", "kv.bias"), ("rope.gain", "kv_rope.gain")] {
                let weight = finder.weights.stored[&format!("{index}.{whole}")].clone();
                finder.weights.stored.insert(format!("{index}.{part}"), weight);
            }
        }
        let fusion = finder.matrices("fc.weight", None, [hidden, network.taps.len() * hidden], false)?;
        network.fusion = finder.stacks([("fusion.w".into(), vec![fusion])]);
        finder.vector("fusion_norm.weight".into(), &["hidden_norm.weight".into()], hidden)?;

        // DeepSpec saves copies of the model's embeddings and head. Those are not loaded twice.
        let head = if self.stored.contains_key("head.w") { "head.w" } else { "embedding.table" };
        let mut own = |name: &str, models: &str, label: &str| -> Result<_, Error> {
            let is_saved = is_stored(&finder.checkpoint, name);
            let matrix = is_saved.then(|| finder.matrices(name, None, [vocabulary, hidden], false)).transpose()?;
            let matrix = matrix.filter(|matrix| !self.holds(models, &matrix[0]));
            Ok(matrix.map(|matrix| finder.stacks([(label.into(), vec![matrix])])))
        };
        network.has_embedding = own("embed_tokens.weight", "embedding.table", "embedding.table")?.is_some();
        network.config.head = own("lm_head.weight", head, "head.w")?;

        for side in ["w1", "w2"] {
            let (own, name) = (format!("markov.{side}"), format!("markov_head.markov_{side}.weight"));
            if network.rank == 0 {
                finder.weights.stored.insert(own, Weight::Numbers(Vec::new()));
            } else {
                let matrix = finder.matrices(&name, None, [vocabulary, network.rank], false)?;
                finder.stacks([(own, vec![matrix])]);
            }
        }
        if let Some(channels) = network.confidence {
            let weight = finder.numbers(&["confidence_head.proj.weight".into()], &[1, hidden + channels])?;
            finder.weights.stored.insert("confidence.weight".into(), Weight::Numbers(vec![weight]));
            finder.vector("confidence.bias".into(), &["confidence_head.proj.bias".into()], 1)?;
        }
        let found = finder.finish()?;
        self.stored.extend(found.stored.into_iter().map(|(name, weight)| (format!("{DRAFT}{name}"), weight)));
        self.notes.extend(found.notes);
        Ok(())
    }

    /// Whether the weight `name` is this very matrix.
    fn holds(&self, name: &str, matrix: &Matrix) -> bool {
        let Some(Weight::Matrices(stack)) = self.stored.get(name) else { return false };
        let [own, other] = [&stack.experts[0][0], matrix];
        let [a, b] = [own, other].map(|it| (it.codes.dtype, &it.codes.file.bytes()[it.codes.extent()]));
        let is_same = own.scales.is_none() && other.scales.is_none() && a == b;
        [own, other].iter().for_each(|it| it.codes.release());
        is_same
    }
}
