//! Builds the graph of a model and its draft, from their configs' mixers.

mod draft;
mod ends;
mod layers;

use crate::checkpoint::{Checkpoint, Source};
use crate::families::Network;
use crate::graph::{Builder, Extent, Graph, Shard, Stage};
use crate::{Config, Error, Format, KvFormat, Verification};
pub(crate) use draft::own_ends;
use ends::Ends;
use tilewright_ir::Elem;

/// Everything that determines a graph.
pub(crate) struct Design<'a> {
    pub model: Part<'a>,
    pub draft: Option<(&'a Network, Part<'a>)>,
    /// Set if there is a draft of any kind.
    pub verification: Option<Verification>,
    pub kv_format: KvFormat,
    /// The number of ranks in each all-reduce, or `None` without collectives.
    pub ranks: Option<usize>,
    pub batch_invariant: bool,
}

/// The model, or its draft network.
#[derive(Clone, Copy)]
pub(crate) struct Part<'a> {
    pub config: &'a Config,
    pub checkpoint: Option<&'a Checkpoint>,
    /// The format that the user asks for in place of the checkpoint's.
    pub format: Option<Format>,
}

impl<'a> Part<'a> {
    fn source(self) -> Source<'a> {
        let names = &self.config.names;
        Source::new(self.checkpoint, &self.config.rules, names.roots, &[names.embeddings, names.norms].concat())
    }

    fn stage(self, prefix: &'static str, kv_format: KvFormat) -> Stage {
        let &Config { hidden, norm, .. } = self.config;
        Stage { prefix, extent: Extent::Tokens, hidden, norm, format: self.format, kv_format }
    }

    /// The type of the checkpoint's embeddings, if there is a checkpoint.
    pub fn stored_type(self) -> Result<Option<Elem>, Error> {
        Ok(ends::embeddings(&mut self.source(), self.config)?.elem())
    }
}

impl Design<'_> {
    /// Checks every tensor, but none of the ops. Only rank 0 runs the output head and samples.
    pub fn graph(&self, rank: usize) -> Result<Graph, Error> {
        let config = self.model.config;
        let mut builder = Builder {
            source: self.model.source(),
            stage: self.model.stage("", self.kv_format),
            layer: None,
            pending: None,
            elem: config.elem,
            shard: Shard { rank, ranks: self.ranks.unwrap_or(1) },
            has_collectives: self.ranks.is_some(),
            batch_invariant: self.batch_invariant,
            verifies: self.verification.is_some(),
            is_muted: false,
            graph: Graph::default(),
        };
        let ends = Ends::find(&mut builder.source, config)?;
        ends.embed(&mut builder, config);
        layers::emit(&mut builder, config, self.draft.map_or(&[], |(network, _)| &network.taps))?;
        builder.is_muted = rank > 0;
        ends.head(&mut builder);
        ends::sample(&mut builder, config, self.verification);
        ends::sample_masked(&mut builder, config, self.verification);
        builder.is_muted = false;
        builder.graph.facts.notes.extend(builder.source.finish(&config.names.spare)?);
        if let Some((network, part)) = self.draft {
            draft::emit(&mut builder, network, part, &ends).map_err(|error| error.within("--draft"))?;
        }
        builder.graph.weights.are_random = self.model.checkpoint.is_none();
        Ok(builder.graph)
    }
}
