//! Writes a graph, call by call. It also keeps the residual stream, to which the next norm adds the last branch.

use super::kinds::{self, Kind};
use super::node::Operand;
use super::{Call, Extent, Graph, NORMED, Node, Place, RESIDUAL, Shard, Template};
use crate::checkpoint::{Fill, Numbers, Source, Weight};
use crate::{Error, Format, KvFormat};
use tilewright_ir::Elem;

/// How all of a model's RMS norms work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Norm {
    pub epsilon: f64,
    /// Whether their weights are stored as offsets from 1.
    pub is_centred: bool,
}

/// The layers that are being written: the model's or its draft's.
#[derive(Clone, Copy)]
pub(crate) struct Stage {
    /// The prefix of its calls' labels.
    pub prefix: &'static str,
    /// The extent of the ops that process all of its rows.
    pub extent: Extent,
    pub hidden: usize,
    pub norm: Norm,
    /// The format that the user asks for in place of the checkpoint's.
    pub format: Option<Format>,
    pub kv_format: KvFormat,
}

/// What a mixer adds to the residual stream: the sum of one or two tensors, times `scale`.
pub(crate) struct Branch {
    pub first: Place,
    pub second: Option<Place>,
    pub scale: f64,
    /// A factor on the whole stream, after the sum.
    pub factor: Option<Numbers>,
}

impl From<Place> for Branch {
    fn from(first: Place) -> Branch {
        Branch { first, second: None, scale: 1.0, factor: None }
    }
}

pub(crate) struct Builder<'a> {
    pub source: Source<'a>,
    pub stage: Stage,
    /// The layer that is being written.
    pub layer: Option<usize>,
    /// The branch that the residual stream does not have yet.
    pub pending: Option<Branch>,
    /// The type of the activations.
    pub elem: Elem,
    pub shard: Shard,
    /// Whether partial sums go through an all-reduce, which they may do even on one rank.
    pub has_collectives: bool,
    pub batch_invariant: bool,
    /// Whether a decode sequence may have several rows.
    pub verifies: bool,
    /// Whether the current calls run only on another rank, and so are left out. All ranks have the same templates.
    pub is_muted: bool,
    /// The calls go to its `calls`.
    pub graph: Graph,
}

impl Builder<'_> {
    /// A node whose activations have the model's type.
    pub fn node(&self) -> Node {
        Node::default().set("format", self.elem)
    }

    pub fn label(&self, part: &str) -> String {
        format!("{}{}{part}", self.stage.prefix, self.layer.map(|layer| format!("{layer}.")).unwrap_or_default())
    }

    pub fn emit(&mut self, part: &str, kind: &'static Kind, node: Node) {
        let (label, mut tensors) = (self.label(part), Vec::new());
        for (name, operand) in node.tensors {
            let (weight_name, weight) = match operand {
                Operand::Place(place) => {
                    tensors.push((name.to_owned(), place));
                    continue;
                }
                Operand::Numbers(numbers) => (format!("{label}.{name}"), Weight::Numbers(numbers)),
                Operand::Matrices(stack) => (format!("{label}.{name}"), Weight::Matrices(stack)),
                Operand::Shared(weight_name, stack) => (weight_name, Weight::Matrices(stack)),
            };
            let suffixes = if let Weight::Matrices(stack) = &weight { stack.format.suffixes() } else { &[""] };
            tensors
                .extend(suffixes.iter().map(|it| (format!("{name}{it}"), Place::Weight(format!("{weight_name}{it}")))));
            if !self.is_muted {
                self.graph.weights.named.entry(weight_name).or_insert(weight);
            }
        }
        let pool = |(_, place): &(_, Place)| if let Place::Cache { pool, .. } = place { Some(*pool) } else { None };
        let pitch = |(name, place): &(String, Place)| match place {
            Place::Columns { pitch, .. } => Some((name.clone(), *pitch)),
            _ => None,
        };
        let template = Template {
            kind,
            settings: node.settings.with("batch_invariant", self.batch_invariant),
            extent: node.extent.or(kind.extent).unwrap_or(self.stage.extent),
            pool: tensors.iter().find_map(pool).unwrap_or(0),
            pitches: tensors.iter().filter_map(pitch).collect(),
            replacement: None,
        };
        let templates = &mut self.graph.templates;
        let template = templates.iter().position(|other| other.is_like(&template)).unwrap_or_else(|| {
            templates.push(template);
            templates.len() - 1
        });
        if !self.is_muted {
            self.graph.calls.push(Call { label, template, tensors, sum: None, most_keys: node.most_keys });
        }
    }

    /// Emits a call whose `out` is summed over the ranks.
    pub fn emit_summed(&mut self, part: &str, kind: &'static Kind, node: Node, out: Place) -> Place {
        self.emit(part, kind, node.with("out", if self.has_collectives { Place::Work("part") } else { out.clone() }));
        self.graph.calls.last_mut().expect("all ranks make it").sum = self.has_collectives.then(|| out.clone());
        out
    }

    /// The bias of a result that is summed over the ranks. Rank 0 adds it, and the others get zeros.
    pub fn once(&self, bias: Option<Numbers>) -> Option<Numbers> {
        bias.map(|bias| if self.shard.rank == 0 { bias } else { Numbers::constant(bias.len(), 0.0) })
    }

    /// The factors of the norm `module`. Random ones have random signs, or a tied head would repeat its input.
    pub fn gain(&mut self, module: &str, length: usize) -> Result<Numbers, Error> {
        let weight = self.source.numbers(&[format!("{module}.weight")], &[length], Fill::Signs(1.0))?;
        Ok(if self.stage.norm.is_centred && self.source.has_checkpoint() { weight.map(|it| 1.0 + it) } else { weight })
    }

    /// A node for an op that takes a [gain](Builder::gain).
    pub fn norming(&self) -> Node {
        let Norm { epsilon, is_centred } = self.stage.norm;
        self.node().set("eps", epsilon).set("norm", if is_centred { Elem::F32 } else { self.elem })
    }

    /// Adds the pending branch to the residual stream, and writes that to `NORMED`: normalised if there is a `gain`.
    pub fn normalise(&mut self, part: &str, gain: Option<Numbers>) {
        let mut node = self.norming().set("h", self.stage.hidden).set("normalize", gain.is_some());
        if let Some(Branch { first, second, scale, factor }) = self.pending.take() {
            node = node.set("scale", scale).maybe("branch", Some(first)).maybe("shared", second);
            node = node.maybe("residual_scale", factor);
        }
        let gain = gain.unwrap_or_else(|| Numbers::constant(self.stage.hidden, 1.0));
        self.emit(part, &kinds::RMS_NORM, node.with("residual", RESIDUAL).with("weight", gain).with("out", NORMED));
    }

    /// A node for `gated_norm`, which normalises each of the `groups` of `x` if it has a `weight`.
    pub fn grouped(&self, x: Place, [groups, size]: [usize; 2], weight: Option<Numbers>) -> Node {
        let node = self.node().set("groups", groups).set("group_size", size).set("eps", self.stage.norm.epsilon);
        node.set("norm", if weight.is_some() { "before" } else { "none" }).with("x", x).maybe("weight", weight)
    }

    /// Emits `gated_norm`, into the work buffer that is called as the call is.
    pub fn gated_norm(&mut self, part: &'static str, node: Node) -> Place {
        self.emit(part, &kinds::GATED_NORM, node.with("out", Place::Work(part)));
        Place::Work(part)
    }
}
