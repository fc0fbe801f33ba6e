//! Gemma 4's per-layer embeddings: each layer has a small input of its own for each token, which it gates and adds.

use super::Modules;
use crate::Error;
use crate::checkpoint::Stack;
use crate::graph::{Branch, Builder, Field, NORMED, Output, Place, Role, kinds};
use tilewright_ir::Elem;

const INPUTS: &str = "layer_inputs";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LayerInputs {
    /// The channels of one layer's input.
    pub width: usize,
    pub layers: usize,
    pub vocabulary: usize,
}

impl LayerInputs {
    /// Emits all layers' inputs, while the residual stream holds the tokens' embeddings.
    pub fn prepare(&self, builder: &mut Builder) -> Result<(), Error> {
        let &LayerInputs { width, layers, vocabulary } = self;
        let (root, hidden, all) = (builder.source.root, builder.stage.hidden, layers * width);
        let table = builder.source.table(&format!("{root}embed_tokens_per_layer"), [vocabulary, all])?;
        let node = builder.node().set("vocab", vocabulary).set("h", all).set("scale", (width as f64).sqrt());
        let node = node.with("ids", Place::Index(Field::Ids)).with("table", Stack::single(vec![table]));
        builder.emit("layer_embedding", &kinds::EMBEDDING, node.with("out", Place::Work("layer_embedding")));

        builder.normalise("embedding_cast", None);
        let projection = builder.source.linear(&format!("{root}per_layer_model_projection"), [all, hidden], false)?;
        let output = Output { role: Role::Kept, ..Output::new("layer_projection", vec![projection]) };
        let projected = builder.project(&NORMED, builder.elem, &[output]).remove(0);
        let gain = builder.gain(&format!("{root}per_layer_projection_norm"), width)?.repeat(layers);
        // The projection is divided by the root of the hidden size before its norm, which only changes the epsilon.
        let node = builder
            .grouped(projected, [layers, width], Some(gain))
            .set("eps", builder.stage.norm.epsilon * hidden as f64);
        let node = node.set("side", Elem::F32).maybe("addend", Some(Place::Work("layer_embedding")));
        builder.gated_norm(INPUTS, node.set("scale", 0.5f64.sqrt()));
        Ok(())
    }

    pub(super) fn emit(&self, builder: &mut Builder, modules: &Modules) -> Result<Branch, Error> {
        let (width, hidden) = (self.width, builder.stage.hidden);
        let project = |builder: &mut Builder, name, input: &Place, module: &str, sides| {
            let linear = builder.source.linear(&modules.of(module), sides, false)?;
            let output = Output { role: Role::Kept, ..Output::new(name, vec![linear]) };
            Ok::<_, Error>(builder.project(input, builder.elem, &[output]).remove(0))
        };
        let gate = project(builder, "input_gate", &NORMED, "per_layer_input_gate", [width, hidden])?;
        let own =
            Place::Columns { of: Place::Work(INPUTS).into(), first: modules.layer * width, pitch: self.layers * width };
        let node = builder.grouped(own, [1, width], None).set("activation", "gelu_tanh").maybe("gate", Some(gate));
        let gated = builder.gated_norm("input_gated", node);
        project(builder, "input_out", &gated, "per_layer_projection", [hidden, width]).map(Branch::from)
    }
}
