//! Nemotron-H, whose layers each have one mixer: Mamba-2, attention with no rotation, an MLP, or experts.

use super::base::{Base, Defaults, MOST_LAYERS, USUAL, grouped, routed};
use super::{Block, Config, Family, Layer};
use crate::Error;
use crate::config::{Fields, Rotary};
use crate::mixers::{Attention, Experts, FeedForward, Mamba, Mixer, Router};
use serde_json::{Value, json};
use tilewright_ir::Elem;

pub const NEMOTRON_H: Family =
    Family { model_types: &["nemotron_h"], architectures: &["NemotronHForCausalLM"], describe };

/// The kinds of layers, each with its letter in the published pattern and its names in transformers' list.
const KINDS: [(char, &[&str]); 4] =
    [('M', &["linear_attention", "mamba"]), ('*', &["full_attention", "attention"]), ('-', &["mlp"]), ('E', &["moe"])];

fn describe(fields: &Fields) -> Result<Config, Error> {
    fields.fixed([
        ("mlp_hidden_act", json!("relu2")),
        ("mamba_hidden_act", json!("silu")),
        ("attention_bias", json!(false)),
    ])?;
    fields.only("sliding_window", &[])?;
    let head_dim = Some(fields.size("attention_head_dim", Some(128))?);
    let epsilon_names = &["layer_norm_epsilon"];
    let mut base = Base::read(
        fields,
        Defaults { epsilon_names, context: 4096, epsilon: 1e-5, kv_heads: Some(8), head_dim, ..USUAL },
    )?;
    base.attention = Attention { module: "mixer", rotary: Rotary::still(base.attention.head_dim), ..base.attention };
    let names = &mut base.config.names;
    (names.roots, names.embeddings, names.norms) =
        (&["backbone.", "model."], &["embeddings", "embedding"], &["norm_f"]);

    let (kinds, mamba) = (kinds(fields)?, mamba(fields)?);
    let dense = FeedForward::from(mlp(fields, "intermediate_size", 21_504, &["mixer"])?);
    let sparse = kinds.contains(&'E').then(|| sparse(fields)).transpose()?;
    Ok(base.stack(kinds.len(), |index, attention| {
        let mixer = match kinds[index] {
            'M' => Mixer::Mamba(mamba.clone()),
            '*' => Mixer::Attention(attention),
            kind => Mixer::FeedForward(sparse.as_ref().filter(|_| kind == 'E').unwrap_or(&dense).clone()),
        };
        Layer { blocks: vec![Block::new("norm", mixer)], scalar: None }
    }))
}

/// Each layer's letter.
fn kinds(fields: &Fields) -> Result<Vec<char>, Error> {
    let name = fields.spelling(&["layers_block_type", "layer_types", "hybrid_override_pattern"]);
    let named =
        |entry: &Value| KINDS.iter().find(|(_, names)| names.iter().any(|name| entry == name)).map(|kind| kind.0);
    let kinds: Option<Vec<_>> = match fields.get(name) {
        Some(Value::Array(list)) => list.iter().map(named).collect(),
        Some(Value::String(pattern)) => {
            pattern.chars().map(|it| KINDS.iter().any(|kind| kind.0 == it).then_some(it)).collect()
        }
        _ => None,
    };
    let kinds = kinds.filter(|kinds| (1..=MOST_LAYERS as usize).contains(&kinds.len()));
    kinds.ok_or_else(|| {
        fields.expected(name, &format!("1 to {MOST_LAYERS} layers, each Mamba, attention, an MLP or experts"))
    })
}

fn mamba(fields: &Fields) -> Result<Mamba, Error> {
    let size = |names: &[&str], default| fields.size(fields.spelling(names), Some(default));
    let limits = fields.spelling(&["mamba_dt_limit", "time_step_limit"]);
    let min_step = match fields.get(limits).map(|list| (list[0].as_f64(), &list[1])) {
        None => 0.0,
        Some((Some(least), most)) if most == "Infinity" || most["__float__"] == "Infinity" => least,
        Some(_) => return Err(fields.expected(limits, "a least step, and Infinity")),
    };
    Ok(Mamba {
        heads: size(&["mamba_num_heads"], 128)?,
        head_dim: size(&["mamba_head_dim"], 64)?,
        groups: size(&["mamba_n_groups", "n_groups"], 8)?,
        state_dim: size(&["ssm_state_size"], 128)?,
        width: size(&["mamba_d_conv", "conv_kernel"], 4)?,
        conv_bias: fields.flag(fields.spelling(&["mamba_conv_bias", "use_conv_bias"]), true)?,
        has_bias: fields.flag("use_bias", false)?,
        min_step,
    })
}

fn mlp(fields: &Fields, name: &str, default: usize, modules: &'static [&'static str]) -> Result<Experts, Error> {
    let (plain, has_bias) = (Experts::dense(fields.size(name, Some(default))?), fields.flag("mlp_bias", false)?);
    Ok(Experts { modules, matrices: Experts::UNGATED, activation: "relu2", has_bias, ..plain })
}

fn sparse(fields: &Fields) -> Result<FeedForward, Error> {
    fields.only("n_shared_experts", &[json!(1)])?;
    let shared = mlp(fields, "moe_shared_expert_intermediate_size", 7688, &["mixer.shared_experts"])?;
    let each = Experts { has_bias: false, ..mlp(fields, "moe_intermediate_size", 7688, &[])? };
    let experts =
        routed(fields, each, [8, 2], |router| grouped(fields, Router { elem: Elem::F32, ..router }, [1, 1], 1.0))?;
    let latent = fields.optional_size("moe_latent_size")?.map(|width| (width, shared.has_bias));
    Ok(FeedForward { shared: Some(shared), latent, ..Experts { modules: &["mixer"], ..experts }.into() })
}
