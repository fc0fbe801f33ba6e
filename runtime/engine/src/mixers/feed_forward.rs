//! Feed-forward networks: an MLP, or routed experts with an optional shared one.

use super::{Experts, Modules, Router};
use crate::Error;
use crate::checkpoint::{Fill, Numbers};
use crate::graph::{BRANCH, Branch, Builder, NORMED, Norm, Place, kinds};

const EVERY_TOKEN: [Place; 2] = [Place::Zeros, Place::Ones];

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FeedForward {
    pub experts: Experts,
    /// One more expert, which every token passes through.
    pub shared: Option<Experts>,
    /// The module with one row, whose sigmoid weighs the shared expert.
    pub shared_gate: Option<&'static str>,
    /// The narrower width that the routed experts work in, and whether the projections to it and back have biases.
    pub latent: Option<(usize, bool)>,
}

impl From<Experts> for FeedForward {
    fn from(experts: Experts) -> FeedForward {
        FeedForward { experts, shared: None, shared_gate: None, latent: None }
    }
}

impl FeedForward {
    pub(super) fn emit(
        &self,
        builder: &mut Builder,
        modules: &Modules,
        gain: Option<Numbers>,
    ) -> Result<Branch, Error> {
        let (layer, hidden) = (modules.of(""), builder.stage.hidden);
        let choice = self.experts.route(builder, &layer, gain.clone())?;
        let first = if let Some((width, has_bias)) = self.latent {
            let (block, _) = self.experts.locate(&builder.source, &layer)?;
            let narrowing = builder.source.linear(&format!("{block}fc1_latent_proj"), [width, hidden], has_bias)?;
            let x = builder.project_one("narrowed", &NORMED, narrowing);
            let sum = self.experts.emit(builder, ("experts", &layer), (x, width), choice, Place::Work("experts"))?;
            let widening = builder.source.linear(&format!("{block}fc2_latent_proj"), [hidden, width], has_bias)?;
            builder.project_one("widened", &sum, widening)
        } else {
            self.experts.emit(builder, ("experts", &layer), (NORMED, hidden), choice, BRANCH)?
        };
        let Some(shared) = &self.shared else { return Ok(first.into()) };

        let mut choice = EVERY_TOKEN;
        if let (Some(module), Some(router), Some(gain)) = (self.shared_gate, self.experts.router, gain) {
            let gate = Router {
                top_k: 1,
                scoring: "sigmoid",
                renormalize: false,
                groups: 1,
                top_groups: 1,
                scale: 1.0,
                ..router
            };
            let logit = gate.score(builder, "shared_gate", &modules.of(module), 1, gain)?;
            choice = [Place::Work("shared_ids"), Place::Work("shares")];
            builder.emit("shared_route", &kinds::ROUTE, gate.choose(1, logit, &choice));
        }
        let second = shared.emit(builder, ("shared", &layer), (NORMED, hidden), choice, Place::Work("shared"))?;
        Ok(Branch { second: Some(second), ..first.into() })
    }
}

/// Gemma 4's MLP with routed experts beside it. Each has its own norm before it and after it, and so has the router.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Parallel {
    pub dense: Experts,
    pub experts: Experts,
}

impl Parallel {
    pub(super) fn emit(&self, builder: &mut Builder, modules: &Modules) -> Result<Branch, Error> {
        let (layer, hidden) = (modules.of(""), builder.stage.hidden);
        let dense = self.dense.emit(builder, ("shared", &layer), (NORMED, hidden), EVERY_TOKEN, BRANCH)?;
        let gain = builder.gain(&modules.of("post_feedforward_layernorm_1"), hidden)?;
        let dense = builder.gated_norm("shared_norm", builder.grouped(dense, [1, hidden], Some(gain)));

        let gain = builder.gain(&modules.of("pre_feedforward_layernorm_2"), hidden)?;
        builder.normalise("routed_norm", Some(gain));
        let gain = builder.source.numbers(&[modules.of("router.scale")], &[hidden], Fill::Signs(1.0))?;
        let gain = gain.map(move |factor| factor / (hidden as f32).sqrt());
        // This gain is a product, which needs f32 as a centred one does.
        let usual = builder.stage.norm;
        builder.stage.norm = Norm { is_centred: true, ..usual };
        let choice = self.experts.route(builder, &layer, Some(gain));
        builder.stage.norm = usual;
        let routed = self.experts.emit(builder, ("experts", &layer), (NORMED, hidden), choice?, BRANCH)?;
        let gain = builder.gain(&modules.of("post_feedforward_layernorm_2"), hidden)?;
        let node = builder.grouped(routed, [1, hidden], Some(gain)).maybe("addend", Some(dense));
        Ok(builder.gated_norm("joined", node).into())
    }
}
