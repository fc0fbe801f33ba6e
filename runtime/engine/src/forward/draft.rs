//! The calls of a draft network.
//!
//! The draft's keys and values for a position are computed from the model's hidden states there. So the model's step
//! writes them, to the draft's own KV caches, and shared or freed pages need no extra handling. A draft pass writes its
//! block past the sequence's end, where the model's next step overwrites it.

use super::Part;
use super::ends::{self, Ends, PICKED};
use super::layers::{self, TAPS};
use crate::checkpoint::{Fill, Matrix, Numbers, Source, Stack};
use crate::families::Network;
use crate::graph::{
    Builder, CONFIDENCE, DRAFT, DRAFTED, Extent, Field, LOGITS, Node, PROPOSED, Place, RESIDUAL, Role, kinds,
};
use crate::mixers::Mixer;
use crate::{Config, Error, Format, KvFormat};
use tilewright_ir::Elem;

/// The draft's own embeddings and output head, if its checkpoint has them.
fn saved_ends(source: &mut Source, config: &Config) -> Result<[Option<Matrix>; 2], Error> {
    let [table, head] = ["embed_tokens", "lm_head"].map(|name| {
        let (module, sides) = (format!("{}{name}", source.root), [config.vocabulary, config.hidden]);
        source.has(&format!("{module}.weight")).then(|| source.matrix(&module, sides, Format::Plain)).transpose()
    });
    Ok([table?, head?])
}

/// Whether a draft needs embeddings and a head of its own. DeepSpec saves copies of the model's, which are not loaded
/// twice. With random weights, only another format tells them apart.
pub fn own_ends(model: Part, draft: Part) -> Result<[bool; 2], Error> {
    let Ends { table, head, .. } = Ends::find(&mut model.source(), model.config)?;
    let differs = |own: Matrix, models: Matrix| match model.checkpoint {
        Some(_) => !own.is_copy_of(&models),
        None => own.format() != models.format(),
    };
    let [own_table, own_head] = saved_ends(&mut draft.source(), draft.config)?;
    Ok([own_table.is_some_and(|own| differs(own, table.1)), own_head.is_some_and(|own| differs(own, head.1))])
}

/// Adds the draft's part to the model's step, and emits its own pass. `ends` are the model's.
pub fn emit<'a>(builder: &mut Builder<'a>, network: &Network, part: Part<'a>, ends: &Ends) -> Result<(), Error> {
    (builder.source, builder.stage) = (part.source(), part.stage(DRAFT, KvFormat::Auto));
    context(builder, network)?;
    let step = std::mem::take(&mut builder.graph.calls);

    let ([table, head], mut ends) = (saved_ends(&mut builder.source, part.config)?, ends.clone());
    ends.table = table.filter(|_| network.has_embedding).map_or(ends.table, |own| ("draft.embedding.table", own));
    ends.head = head.filter(|_| network.has_head).map_or(ends.head, |own| ("draft.head.w", own));
    builder.stage.extent = Extent::Decode;
    ends.embed(builder, part.config);
    layers::emit(builder, part.config, &[])?;
    builder.is_muted = builder.shard.rank > 0;
    ends.head(builder);
    propose(builder, network)?;

    builder.graph.draft_calls = std::mem::replace(&mut builder.graph.calls, step);
    builder.graph.facts.notes.extend(builder.source.finish(&part.config.names.spare)?);
    Ok(())
}

/// Computes the keys and values of each draft layer from the taps.
fn context(builder: &mut Builder, network: &Network) -> Result<(), Error> {
    let (config, root) = (&network.config, builder.source.root);
    let sides = [config.hidden, network.taps.len() * config.hidden];
    let fusion = Stack::single(vec![builder.source.matrix(&format!("{root}fc"), sides, Format::Plain)?]);
    let node = builder.gemm(TAPS, fusion, Role::Kept, None).set("out", Elem::F32);
    builder.emit("fusion", &kinds::GEMM, node.with("out", RESIDUAL));
    let gain = builder.gain(&format!("{root}hidden_norm"), config.hidden)?;
    builder.normalise("fusion_norm", Some(gain));
    for (index, layer) in config.layers.iter().enumerate() {
        builder.layer = Some(index);
        if let Mixer::Attention(attention) = &layer.blocks[0].mixer {
            attention.remember(builder, &layers::modules(builder, config, index))?;
        }
    }
    builder.layer = None;
    Ok(())
}

/// Samples the proposals from the blocks' logits. Each depends on the previous one only through the Markov head.
fn propose(builder: &mut Builder, network: &Network) -> Result<(), Error> {
    let (&Config { vocabulary, hidden, .. }, root, source) =
        (&network.config, builder.source.root, &mut builder.source);
    let mut markov = |side: &'static str| {
        let (name, module) = (format!("{DRAFT}markov.{side}"), format!("{root}markov_head.markov_{side}"));
        let matrix = (network.rank > 0)
            .then(|| source.matrix(&module, [vocabulary, network.rank], Format::Plain))
            .transpose()?;
        Ok::<_, Error>(move |node: Node| match matrix.clone() {
            Some(matrix) => node.sharing(side, &name, Stack::single(vec![matrix]).taken_as(Format::Plain)),
            None => node.with(side, Numbers::constant(0, 0.0)),
        })
    };
    let (with_first, with_second) = (markov("w1")?, markov("w2")?);
    let mut confidence = None;
    if let Some(channels) = network.confidence {
        let (module, fill) = (format!("{root}confidence_head.proj"), Fill::Signs((hidden as f32).sqrt().recip()));
        let weight = source.numbers(&[format!("{module}.weight")], &[1, hidden + channels], fill)?;
        confidence = Some((channels, weight, source.numbers(&[format!("{module}.bias")], &[1], Fill::Constant(0.0))?));
    }

    let (rows, mut previous) = (network.block.proposals(), Place::Index(Field::Anchors));
    for row in 0..rows {
        let slab = |place| Place::Slab(Box::new(place), row);
        let node = builder.node().set("vocab", vocabulary).set("rank", network.rank).set("block", rows).set("row", row);
        let node = with_first(node.with("previous", previous));
        builder.emit(
            "markov",
            &kinds::MARKOV,
            with_second(node.clone()).with("logits", LOGITS).with("out", slab(DRAFTED)),
        );
        let draw = ends::drawing(vocabulary, slab).with("logits", slab(DRAFTED)).with("ids", slab(PROPOSED));
        builder.emit("sample", &kinds::SAMPLE, draw.over(Extent::Blocks));
        if let Some((channels, weight, bias)) = confidence.clone() {
            let node = node.set("h", hidden).set("rank", channels).with("hidden", PICKED).with("weight", weight);
            builder.emit("confidence", &kinds::CONFIDENCE, node.with("bias", bias).with("out", slab(CONFIDENCE)));
        }
        previous = slab(PROPOSED);
    }
    Ok(())
}
