//! The choice of each token's experts. Every rank makes all of it.

use super::Experts;
use crate::checkpoint::{Fill, Numbers, Stack};
use crate::graph::{Builder, Node, Place, RESIDUAL, Routing, kinds};
use crate::{Error, Format};
use tilewright_ir::Elem;

/// The settings of the op `route`, and of the router's GEMM before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Router {
    /// The type of the router's weights in a published checkpoint. They are never rounded.
    pub elem: Elem,
    pub top_k: usize,
    pub scoring: &'static str,
    pub renormalize: bool,
    pub groups: usize,
    pub top_groups: usize,
    pub scale: f64,
    pub logit_bias: bool,
    pub choice_bias: bool,
    /// Whether each expert's weight is multiplied by a learned scale.
    pub scales_experts: bool,
}

impl Experts {
    /// Emits the choice of experts, from the residual stream normalised with `gain`.
    pub(super) fn route(&self, builder: &mut Builder, layer: &str, gain: Option<Numbers>) -> Result<[Place; 2], Error> {
        let Some((router, gain)) = self.router.zip(gain) else { return Ok([Place::Zeros, Place::Ones]) };
        let (block, _) = self.locate(&builder.source, layer)?;
        let module = builder.source.module(&block, &["gate", "router", "router.layer", "router.proj"]);
        let logits = router.score(builder, "router", &module, self.count, gain)?;
        let mut vector = |is_there: bool, names: &[&str], fill: f32| {
            let names = Vec::from_iter(names.iter().map(|name| format!("{block}{name}")));
            is_there.then(|| builder.source.numbers(&names, &[self.count], Fill::Constant(fill))).transpose()
        };
        let bias = vector(router.choice_bias, &["gate.e_score_correction_bias", "e_score_correction_bias"], 0.0)?;
        let scales = vector(router.scales_experts, &["router.per_expert_scale"], 1.0)?;
        let choice = [Place::Choices(builder.graph.routings.len()), Place::Work("shares")];
        builder.graph.routings.push(Routing { experts: self.count, top_k: router.top_k });
        let node = router.choose(self.count, logits, &choice).maybe("bias", bias).maybe("expert_scale", scales);
        builder.emit("route", &kinds::ROUTE, node);
        Ok(choice)
    }
}

impl Router {
    /// Emits the logits of `count` experts, with the weights of `module`.
    pub(super) fn score(
        &self,
        builder: &mut Builder,
        part: &str,
        module: &str,
        count: usize,
        gain: Numbers,
    ) -> Result<Place, Error> {
        let hidden = builder.stage.hidden;
        let matrix = builder.source.matrix(module, [count, hidden], Format::Plain)?;
        let weights = if matrix.elem().unwrap_or(self.elem) == builder.elem { builder.elem } else { Elem::F32 };
        let node = builder.norming().set("weights", weights).set("experts", count).set("hidden", hidden);
        let node = node
            .with("residual", RESIDUAL)
            .with("gain", gain)
            .with("w", Stack::single(vec![matrix]).taken_as(Format::Plain));
        let node = node.maybe("bias", builder.source.bias(module, count, self.logit_bias)?);
        builder.emit(part, &kinds::ROUTER, node.with("logits", Place::Work("scores")));
        Ok(Place::Work("scores"))
    }

    /// A node for `route`.
    pub(super) fn choose(&self, count: usize, logits: Place, [ids, weights]: &[Place; 2]) -> Node {
        let node = Node::default().set("experts", count).set("top_k", self.top_k).set("scoring", self.scoring);
        let node =
            node.set("renormalize", self.renormalize).set("groups", self.groups).set("top_groups", self.top_groups);
        node.set("scale", self.scale)
            .with("logits", logits)
            .with("topk_ids", ids.clone())
            .with("topk_weights", weights.clone())
    }
}
