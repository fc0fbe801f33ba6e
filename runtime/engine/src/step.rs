//! The ops of one forward step, with their shapes.
//!
//! The decoder runs these very ops and `tune --model` tunes them, so a tuned row is always found.

use crate::batch::{Limits, NARROWEST_TABLE, PAGE, Step};
use crate::{Config, Error, Hub, ModelFiles};
use tilewright_ir::Elem;
use tilewright_ops::{Op, Settings};

/// What an op is for. Every layer runs the same ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Embedding,
    /// The first norm, before any branch has joined the residual stream.
    Norm,
    AddNorm,
    Qkv,
    Rope,
    Attention,
    AttentionOut,
    Router,
    Route,
    Moe,
    /// Picks each sequence's last row. A decode step has no other rows.
    LastRows,
    Head,
    Argmax,
}

/// The distinct ops that a model runs at each of these token counts, on one of `tp` ranks. One token is a decode
/// step, and more are a chunk of a prompt. Reads `config.json` alone; `format` defaults to the type that it names.
pub fn model_ops(model: &str, tp: u32, format: Option<&str>, tokens: &[u32]) -> Result<Vec<Op>, Error> {
    let config = shard(Config::load(&ModelFiles::locate(model, Hub::from_env())?)?, tp as usize)?;
    let format = format.map_or(config.elem.unwrap_or(Elem::Bf16).name().into(), |name| name.trim().to_lowercase());
    let mut ops: Vec<Op> = Vec::new();
    for &count in tokens.iter().filter(|&&count| count > 0) {
        let step = Step::single(count as usize);
        let limits = Limits::single(step.tokens, step.tokens.max(NARROWEST_TABLE));
        for (_, op) in step_ops(&config, &format, &limits, step, false)? {
            let row = |op: &Op| (op.key(), tilewright_jit::bucket(op.tokens()));
            if ops.iter().all(|other| row(other) != row(&op)) {
                ops.push(op);
            }
        }
    }
    Ok(ops)
}

/// One rank's part: its share of the heads and of each expert's width. With fewer KV heads than ranks, several
/// ranks hold the same one.
fn shard(config: Config, tp: usize) -> Result<Config, Error> {
    let kv_heads = if tp.is_multiple_of(config.kv_heads) { tp } else { config.kv_heads };
    let share = |name: &str, size: usize| {
        (tp > 0 && size.is_multiple_of(tp))
            .then(|| size / tp)
            .ok_or_else(|| Error::Input(format!("--tp {tp} does not divide the model's {name} ({size})")))
    };
    Ok(Config {
        heads: share("num_attention_heads", config.heads)?,
        kv_heads: share("num_key_value_heads", kv_heads)?,
        intermediate: share("intermediate_size", config.intermediate)?,
        ..config
    })
}

/// `format` is that of the attention projections and the experts. The other weights, and the activations, are f16 if
/// those are, and otherwise bf16.
pub(crate) fn step_ops(
    config: &Config,
    format: &str,
    limits: &Limits,
    step: Step,
    batch_invariant: bool,
) -> Result<Vec<(Role, Op)>, Error> {
    let &Config { vocabulary, hidden, heads, kv_heads, head_dim, experts, top_k, intermediate, scales, .. } = config;
    let Step { tokens, sequences, most_queries } = step;
    let sized = |tokens: usize, sizes: &[(&str, usize)]| {
        sizes
            .iter()
            .fold(Settings::default().with("tokens", tokens), |settings, &(name, size)| settings.with(name, size))
    };
    let plain = if format == Elem::F16.name() { Elem::F16 } else { Elem::Bf16 };
    let typed = |tokens, sizes: &[(&str, usize)]| sized(tokens, sizes).with("format", plain);
    let gemm = |m, n, k| typed(m, &[("n", n), ("k", k)]);
    let norm = || typed(tokens, &[("h", hidden)]).with("eps", config.norm_epsilon).with("scale", scales.residual);
    let cache = [("kv_heads", kv_heads), ("slots", limits.slots())];
    let rope = [("heads", heads), ("d", head_dim), ("positions", limits.context)];
    let paging =
        [("group", heads / kv_heads), ("head_dim", head_dim), ("page", PAGE), ("max_pages", limits.table_width())];
    let attention = typed(tokens, &[&cache[..], &paging].concat()).with("scale", scales.attention);
    let mixture = [("experts", experts), ("top_k", top_k), ("hidden", hidden), ("intermediate", intermediate)];

    let mut ops = vec![
        (
            Role::Embedding,
            "embedding",
            typed(tokens, &[("vocab", vocabulary), ("h", hidden)]).with("scale", scales.embedding),
        ),
        (Role::Norm, "rms_norm", norm().with("branch", false)),
        (Role::AddNorm, "rms_norm", norm().with("branch", true)),
        (Role::Qkv, "gemm", gemm(tokens, (heads + 2 * kv_heads) * head_dim, hidden).with("format", format)),
        (Role::Rope, "rope", typed(tokens, &[&cache[..], &rope].concat())),
        (Role::AttentionOut, "gemm", gemm(tokens, hidden, heads * head_dim).with("format", format)),
        // Rounded to 16 bits, close scores would tie, and the wrong expert or token would win.
        (Role::Router, "gemm", gemm(tokens, experts, hidden).with("out", "f32")),
        (Role::Head, "gemm", gemm(sequences, vocabulary, hidden).with("out", "f32")),
        (Role::Route, "route", sized(tokens, &mixture[..2])),
        (Role::Moe, "moe", typed(tokens, &mixture).with("format", format)),
        (Role::Argmax, "argmax", sized(sequences, &[("vocab", vocabulary)])),
    ];
    if step.is_decode() {
        ops.push((Role::Attention, "attention_decode", attention));
    } else {
        ops.push((
            Role::Attention,
            "attention_prefill",
            attention.with("seqs", sequences).with("most_queries", most_queries),
        ));
        ops.push((Role::LastRows, "gather_rows", typed(tokens, &[("h", hidden), ("picks", sequences)])));
    }
    ops.into_iter()
        .map(|(role, name, settings)| Ok((role, Op::new(name, &settings.with("batch_invariant", batch_invariant))?)))
        .collect()
}
