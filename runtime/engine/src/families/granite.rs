//! Granite with experts, and optionally a shared one.

use super::base::{Base, USUAL, depth, mlp, no_windows, routed};
use super::config::Scales;
use super::{Config, Family, Layer};
use crate::Error;
use crate::config::Fields;
use crate::mixers::{Experts, FeedForward, Mixer};
use serde_json::json;

pub const GRANITE_MOE: Family = Family {
    model_types: &["granitemoe", "granitemoeshared"],
    architectures: &["GraniteMoeForCausalLM", "GraniteMoeSharedForCausalLM"],
    describe,
};

fn describe(fields: &Fields) -> Result<Config, Error> {
    fields.only("position_embedding_type", &[json!("rope")])?;
    let (mut base, depth) = (Base::rotating(fields, USUAL, None)?, depth(fields)?);
    base.config.scales = Scales {
        embedding: fields.positive("embedding_multiplier", 1.0)?,
        residual: fields.positive("residual_multiplier", 1.0)?,
        logits: 1.0 / fields.positive("logits_scaling", 1.0)?,
    };
    base.attention.scale = fields.positive("attention_multiplier", 1.0)?;
    let named = |modules, experts| Experts { modules, matrices: Experts::GRANITE, ..experts };
    let experts =
        named(&["block_sparse_moe", "mlp"], routed(fields, mlp(fields, "intermediate_size", None)?, [8, 2], Ok)?);
    let shared =
        fields.optional_size("shared_intermediate_size")?.map(|size| named(&["shared_mlp"], Experts::dense(size)));
    let network = FeedForward { shared, ..experts.into() };
    no_windows(fields, depth)?;
    Ok(base.stack(depth, |_, attention| Layer::usual(Mixer::Attention(attention), network.clone())))
}
