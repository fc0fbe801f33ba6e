//! The two ends of a decoder: the embeddings, and the output head with the sampling after it.

use crate::checkpoint::{Matrix, Source, Stack};
use crate::graph::{
    ALLOWED, Builder, DRAFTED, Extent, Field, LOGITS, NORMED, Node, Place, RESIDUAL, Role, SAMPLED, kinds,
};
use crate::{Config, Error, Verification};
use tilewright_ir::Elem;

/// The final hidden states of the rows that need logits.
pub const PICKED: Place = Place::Work("picked");

/// Each weight has its name, because the model and its draft may share it.
#[derive(Clone)]
pub struct Ends {
    pub table: (&'static str, Matrix),
    pub head: (&'static str, Matrix),
    cap: Option<f64>,
}

pub fn embeddings(source: &mut Source, config: &Config) -> Result<Matrix, Error> {
    source.table(&source.module(source.root, config.names.embeddings), [config.vocabulary, config.hidden])
}

impl Ends {
    pub fn find(source: &mut Source, config: &Config) -> Result<Ends, Error> {
        let (table, module) = (("embedding.table", embeddings(source, config)?), source.module("", config.names.heads));
        // A checkpoint may store the head even if it is tied, and transformers then uses it.
        let head = if config.is_tied && !source.has(&format!("{module}.weight")) {
            table.clone()
        } else {
            ("head.w", source.linear(&module, [config.vocabulary, config.hidden], false)?.matrix)
        };
        Ok(Ends { table, head, cap: config.logit_cap })
    }

    pub fn embed(&self, builder: &mut Builder, config: &Config) {
        let (name, table) = self.table.clone();
        let node =
            builder.node().set("vocab", table.rows).set("h", table.columns).set("scale", config.scales.embedding);
        let mut stack = Stack::single(vec![table]);
        stack.deviation = 1.0;
        let node = node.with("ids", Place::Index(Field::Ids)).sharing("table", name, stack);
        builder.emit("embedding", &kinds::EMBEDDING, node.with("out", RESIDUAL));
    }

    /// Emits the logits of the rows that need them. They are f32, because in 16 bits close scores would tie.
    pub fn head(&self, builder: &mut Builder) {
        let (name, matrix) = self.head.clone();
        let node = builder.node().set("h", matrix.columns).with("x", NORMED).with("rows", Place::Index(Field::Picks));
        builder.emit("pick", &kinds::GATHER_ROWS, node.with("out", PICKED));
        let vocabulary = matrix.rows;
        let node = builder.gemm(PICKED, Stack::single(vec![matrix]), Role::Kept, Some(name)).over(Extent::Answers);
        builder.emit("head", &kinds::GEMM, node.set("out", Elem::F32).with("out", LOGITS));
        if let Some(cap) = self.cap {
            builder.emit(
                "cap",
                &kinds::SOFT_CAP,
                Node::default().set("vocab", vocabulary).set("cap", cap).with("logits", LOGITS),
            );
        }
    }
}

/// A node for `sample` or `verify`. `place` gives the part of each index tensor that it reads.
pub fn drawing(vocabulary: usize, place: impl Fn(Place) -> Place) -> Node {
    let draws = [
        ("temperature", Field::Temperature),
        ("top_k", Field::TopK),
        ("top_p", Field::TopP),
        ("uniform", Field::Uniform),
    ];
    let node = Node::default().set("vocab", vocabulary);
    draws.into_iter().fold(node, |node, (name, field)| node.with(name, place(Place::Index(field))))
}

pub fn sample(builder: &mut Builder, config: &Config, verification: Option<Verification>) {
    draw(builder, config, verification, drawing(config.vocabulary, |place| place));
}

fn draw(builder: &mut Builder, config: &Config, verification: Option<Verification>, node: Node) {
    let node = node.with("logits", LOGITS);
    let Some(rule) = verification.and_then(Verification::rule) else {
        return builder.emit("sample", &kinds::SAMPLE, node.with("ids", SAMPLED));
    };
    builder.emit("sample", &kinds::SAMPLE, node.clone().with("ids", Place::Work("drawn")));
    let trial = [
        ("proposed", Field::Proposed),
        ("sources", Field::Sources),
        ("depths", Field::Depths),
        ("trial", Field::Trial),
    ];
    let node = trial.into_iter().fold(node, |node, (name, field)| node.with(name, Place::Index(field)));
    let node = node.set("rule", rule).set("scale", config.scales.logits).with("drawn", Place::Work("drawn"));
    builder.emit("verify", &kinds::VERIFY, node.with("drafted", DRAFTED).with("ids", SAMPLED));
}

/// Emits the graph's `mask_calls`. They are apart from the step, so that the host can compute the masks while it runs.
pub fn sample_masked(builder: &mut Builder, config: &Config, verification: Option<Verification>) {
    let step = std::mem::take(&mut builder.graph.calls);
    let node = Node::default().set("vocab", config.vocabulary).with("logits", LOGITS).with("allowed", ALLOWED);
    builder.emit("mask", &kinds::MASK_LOGITS, node);
    let masked = |place| match place {
        Place::Index(Field::Temperature) => Place::Index(Field::MaskedTemperature),
        other => other,
    };
    draw(builder, config, verification, drawing(config.vocabulary, masked));
    builder.graph.mask_calls = std::mem::replace(&mut builder.graph.calls, step);
}
