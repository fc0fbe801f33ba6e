//! The layers of a decoder, from the embeddings in the residual stream to the final norm.

use crate::checkpoint::Fill;
use crate::families::Block;
use crate::graph::{Branch, Builder, DRAFT, Place, RESIDUAL, kinds};
use crate::mixers::{Mixer, Modules};
use crate::{Config, Error};

/// The states of the residual stream that a draft reads.
pub const TAPS: Place = Place::Work("taps");

pub fn modules(builder: &Builder, config: &Config, layer: usize) -> Modules {
    Modules { root: builder.source.root, suffix: config.names.layer_suffix, layer }
}

/// `taps` has the numbers of layers after which the residual stream is saved for a draft.
pub fn emit(builder: &mut Builder, config: &Config, taps: &[usize]) -> Result<(), Error> {
    let inputs = config.mixers().find_map(|it| if let Mixer::LayerInputs(inputs) = it { Some(inputs) } else { None });
    inputs.into_iter().try_for_each(|inputs| inputs.prepare(builder))?;
    for (index, layer) in config.layers.iter().enumerate() {
        let modules = modules(builder, config, index);
        builder.layer = Some(index);
        for (place, Block { norm, mixer, post_norm }) in layer.blocks.iter().enumerate() {
            let gain = norm.map(|name| builder.gain(&modules.of(name), config.hidden)).transpose()?;
            builder.normalise(mixer.norm_label(), gain.clone());
            if place == 0 {
                tap(builder, taps, index);
            }
            let mut branch = mixer.emit(builder, &modules, gain)?;
            if let Some(name) = post_norm {
                assert!(branch.second.is_none() && branch.scale == 1.0, "a branch that is normalised is one tensor");
                let gain = builder.gain(&modules.of(name), config.hidden)?;
                branch = builder.gated_norm(name, builder.grouped(branch.first, [1, config.hidden], Some(gain))).into();
            }
            let scalar = layer.scalar.filter(|_| place + 1 == layer.blocks.len());
            let factor = scalar
                .map(|name| builder.source.numbers(&[modules.of(name)], &[1], Fill::Constant(1.0)))
                .transpose()?;
            builder.pending = Some(Branch { scale: branch.scale * config.scales.residual, factor, ..branch });
        }
    }
    builder.layer = None;
    let gain = builder.gain(&builder.source.module(builder.source.root, config.names.norms), config.hidden)?;
    builder.normalise("norm", Some(gain));
    tap(builder, taps, config.layers.len());
    Ok(())
}

fn tap(builder: &mut Builder, taps: &[usize], layers: usize) {
    let Some(index) = taps.iter().position(|&tap| tap == layers) else { return };
    let node = builder.node().set("h", builder.stage.hidden).set("taps", taps.len()).set("index", index);
    let layer = builder.layer.take();
    builder.emit(&format!("{DRAFT}tap"), &kinds::TAP, node.with("residual", RESIDUAL).with("out", TAPS));
    builder.layer = layer;
}
