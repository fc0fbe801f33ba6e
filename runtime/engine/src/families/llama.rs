//! Llama.

use super::base::{Base, USUAL, depth, mlp, no_windows};
use super::{Config, Family, Layer};
use crate::Error;
use crate::config::Fields;
use crate::mixers::{Experts, Mixer};

pub const LLAMA: Family = Family { model_types: &["llama"], architectures: &["LlamaForCausalLM"], describe };

fn describe(fields: &Fields) -> Result<Config, Error> {
    let (base, depth) = (Base::rotating(fields, USUAL, None)?, depth(fields)?);
    let dense = Experts { has_bias: fields.flag("mlp_bias", false)?, ..mlp(fields, "intermediate_size", None)? };
    no_windows(fields, depth)?;
    Ok(base.stack(depth, |_, attention| Layer::usual(Mixer::Attention(attention), dense.clone())))
}
