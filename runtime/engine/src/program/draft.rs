//! The op calls of a draft network.
//!
//! The draft's keys and values for a position are computed from the model's hidden states there. So the model's step
//! writes them, to the same slots of the draft's own KV caches, and shared or freed pages need no extra handling. A
//! draft pass writes its block past the sequence's end, where the model's next step overwrites it.

use super::Place::{self, Index, Weight, Work};
use super::layers::{PICKED, RESIDUAL};
use super::{CONFIDENCE, DRAFT, DRAFTED, Extent, LOGITS, PROPOSED, Stack, Writer};
use crate::config::{Attention, Network, Projection};
use crate::{Config, Error};
use tilewright_ops::Settings;

const TAPS: Place = Work("taps");

impl<'a> Writer<'a> {
    /// Saves the model's residual stream after this many layers (a *tap*), if the draft reads it.
    pub(super) fn tap(&mut self, layers: usize) -> Result<(), Error> {
        let taps = self.design.network.as_ref().filter(|_| self.stack.prefix != DRAFT).map_or(&[][..], |it| &it.taps);
        let Some(index) = taps.iter().position(|&tap| tap == layers) else { return Ok(()) };
        let &Config { hidden, elem, .. } = self.stack.config;
        let settings = settings!(format = elem, h = hidden, taps = taps.len(), index = index);
        self.call(&format!("{DRAFT}tap"), ("tap", Extent::Tokens), settings, &[("residual", RESIDUAL), ("out", TAPS)])
    }

    /// Computes the keys and values of each draft layer from the taps.
    pub(super) fn context(&mut self, network: &'a Network) -> Result<(), Error> {
        let (config, first_cache) = (&network.config, self.stack.config.layers.len());
        self.stack = Stack { config, prefix: DRAFT, first_cache, extent: Extent::Tokens };
        let sides = [config.hidden, network.taps.len() * config.hidden];
        let product = self.product(sides, Projection { format: network.fusion, bias: false });
        self.call("fusion", ("gemm", Extent::Tokens), product, &[("a", TAPS), ("out", RESIDUAL)])?;
        self.norm("fusion_norm")?;
        config.layers.iter().enumerate().try_for_each(|(index, layer)| {
            self.file(index, &Attention { heads: 0, ..layer.attention.clone() }, ["kv", "kv_rope"])
        })
    }

    /// Computes the proposals from the draft blocks. Each proposal depends on the previous one only through the Markov
    /// head.
    pub(super) fn block(&mut self, network: &Network) -> Result<(), Error> {
        let &Config { vocabulary, hidden, elem, head, .. } = &network.config;
        self.stack.extent = Extent::Decode;
        self.layers(&format!("{}embedding.table", if network.has_embedding { DRAFT } else { "" }))?;
        self.on_leader(|writer| {
            writer.shared_head(head.is_some())?;
            let (rows, mut previous) = (network.block.proposals(), Index("anchors"));
            for row in 0..rows {
                let slab = |place| Place::Slab(Box::new(place), row);
                let shape = settings!(format = elem, vocab = vocabulary, rank = network.rank, block = rows, row = row);
                let before = [("previous", previous), ("w1", Weight(format!("{DRAFT}markov.w1")))];
                let tensors = [&before[..], &[("logits", LOGITS), ("out", slab(DRAFTED))]].concat();
                writer.call("markov", ("markov", Extent::Blocks), shape.clone(), &tensors)?;

                let draws = ["temperature", "top_k", "top_p", "uniform"].map(|name| (name, slab(Index(name))));
                let tensors = [&draws[..], &[("logits", slab(DRAFTED)), ("ids", slab(PROPOSED))]].concat();
                writer.call("sample", ("sample", Extent::Blocks), settings!(vocab = vocabulary), &tensors)?;
                if let Some(rank) = network.confidence {
                    let tensors = [&before[..], &[("hidden", PICKED), ("out", slab(CONFIDENCE))]].concat();
                    let settings = shape.with("h", hidden).with("rank", rank);
                    writer.call("confidence", ("confidence", Extent::Blocks), settings, &tensors)?;
                }
                previous = slab(PROPOSED);
            }
            Ok(())
        })
    }

    /// Computes logits with the draft's own output head, or else with the model's.
    fn shared_head(&mut self, is_own: bool) -> Result<(), Error> {
        let (stack, model) = (self.stack, &self.design.config);
        if is_own {
            return self.head(&format!("{DRAFT}head.w"), stack.config.head);
        }
        self.stack = Stack { config: model, prefix: "", ..stack };
        self.head(if model.head.is_some() { "head.w" } else { "embedding.table" }, model.head)?;
        self.stack = stack;
        Ok(())
    }
}
