//! The benchmark's cases. Those that have a peer are named and shaped as in tools/peers/cases.py.

use crate::latency::Latency;
use tilewright_jit::{Error, Source};
use tilewright_ops::{HostTensors, Op, Settings};

/// M, N and K.
const BF16_GEMMS: [[u32; 3]; 6] =
    [[16, 6144, 4096], [128, 6144, 4096], [1024, 6144, 4096], [4096; 3], [4096, 28672, 4096], [8192; 3]];
const FP8_HEIGHTS: [u32; 2] = [64, 4096];
/// N and K.
const FP8_WEIGHTS: [[u32; 2]; 4] = [[2112, 7168], [24576, 1536], [7168, 16384], [7168, 2048]];
const LAYERS: [(&str, &str); 5] = [
    ("qwen3-30b-a3b", "experts=128 intermediate=768 hidden=2048 top_k=8"),
    ("mixtral-tp2", "experts=8 intermediate=7168 hidden=4096 top_k=2"),
    ("mimo-v2.5-pro-tp4", "experts=384 intermediate=512 hidden=6144 top_k=8 format=fp8_block"),
    ("deepseek-v3-tp8", "experts=256 intermediate=256 hidden=7168 top_k=8 format=fp8_block"),
    (
        "gpt-oss-20b",
        "experts=32 intermediate=2880 hidden=2880 top_k=4 format=mxfp4 activation=swiglu_oai w13_bias=true w2_bias=true",
    ),
];
const TOKENS: [u32; 5] = [1, 16, 128, 1024, 8192];
const HEADS: &str = "kv_heads=4 group=8 head_dim=128 page=16";
/// MiniMax-M3's indexer and attention.
const M3_INDEX: &str = "heads=4 head_dim=128 top_k=16 page=128";
const M3_HEADS: &str = "kv_heads=4 group=16 head_dim=128 top_k=16 page=128";
const RECURRENT: [(&str, [&str; 2], &str); 3] = [
    ("gated-delta", ["gated_delta_prefill", "gated_delta_decode"], "heads=16 key_heads=16 head_dim=128"),
    ("mamba2", ["mamba2_prefill", "mamba2_decode"], "heads=64 groups=8 head_dim=64 state_dim=128"),
    ("causal-conv", ["causal_conv_prefill", "causal_conv_decode"], "channels=8192 width=4"),
];
/// The ops here that are users' files, and not the library's.
const FILES: [(&str, &str); 2] = [
    ("read.tile", include_str!("read.tile")),
    ("gemm_bias_gelu.tile", include_str!("../../../examples/gemm_bias_gelu.tile")),
];

pub struct Case {
    pub name: String,
    pub op: Op,
    /// If set, this host latency is timed instead of the op on the device.
    pub(crate) latency: Option<Latency>,
    /// Tensors to use instead of random ones.
    pub(crate) given: Option<HostTensors>,
}

impl Case {
    pub fn of(op: Op, given: Option<HostTensors>) -> Case {
        Case { name: op.name().to_owned(), op, latency: None, given }
    }

    /// Its op, if a table's row would change its time.
    pub fn tunable(self) -> Option<Op> {
        (self.latency.is_none() && self.op.source().is_none()).then_some(self.op)
    }
}

/// The cases whose name is `wanted`. It is an error if there are none.
pub fn cases(wanted: impl Fn(&str) -> bool, batch_invariant: bool) -> Result<Vec<Case>, Error> {
    let (chosen, others): (Vec<_>, Vec<_>) = all().into_iter().partition(|(name, ..)| wanted(name));
    if chosen.is_empty() {
        let names: Vec<_> = others.into_iter().map(|(name, ..)| name).collect();
        return Err(Error::Input(format!("the pattern matches no case; the cases are {}", names.join(", "))));
    }
    let case = |(name, op, settings, latency): (String, &str, String, _)| {
        let settings = Settings::parse(&settings.split(' ').collect::<Vec<_>>())?;
        let op = match FILES.iter().find(|(file, _)| *file == op) {
            Some((file, text)) => Op::from_source(&Source::parse(file, text)?, &settings, &[])?,
            None if batch_invariant => Op::new(op, &settings.with("batch_invariant", true))?,
            None => Op::new(op, &settings)?,
        };
        Ok(Case { name, op, latency, given: None })
    };
    chosen.into_iter().map(case).collect()
}

/// Each case's name, op and settings.
fn all() -> Vec<(String, &'static str, String, Option<Latency>)> {
    let mut all = Vec::new();
    let mut add = |name: &str, op, settings: &str| all.push((name.to_owned(), op, settings.to_owned(), None));
    add("gemm-bias-gelu/4096", "gemm_bias_gelu.tile", "m=4096 n=4096 k=4096");
    for [m, n, k] in BF16_GEMMS {
        add(&format!("gemm-bf16/{m}x{n}x{k}"), "gemm", &format!("m={m} n={n} k={k}"));
    }
    for (m, [n, k]) in FP8_HEIGHTS.into_iter().flat_map(|m| FP8_WEIGHTS.map(|weights| (m, weights))) {
        add(&format!("gemm-fp8/{m}x{n}x{k}"), "gemm", &format!("m={m} n={n} k={k} format=fp8_block a_scale=true"));
    }
    for ((layer, shape), tokens) in LAYERS.into_iter().flat_map(|layer| TOKENS.map(|tokens| (layer, tokens))) {
        add(&format!("moe/{layer}/{tokens}"), "moe", &format!("tokens={tokens} {shape}"));
    }
    add("attention-prefill/8192", "attention_prefill", &format!("tokens=8192 {HEADS}"));
    add("attention-decode/64x4096", "attention_decode", &format!("tokens=64 context=4096 {HEADS}"));
    for format in ["fp8", "nvfp4"] {
        let settings = format!("tokens=64 context=4096 kv_format={format} {HEADS}");
        add(&format!("attention-decode-{format}/64x4096"), "attention_decode", &settings);
    }
    for heads in [16, 128] {
        add(
            &format!("mla-decode/64x4096/{heads}"),
            "mla_decode",
            &format!("tokens=64 context=4096 page=64 heads={heads}"),
        );
    }
    for (op, prefill, decode, heads) in
        [("index", "index_prefill", "index_decode", M3_INDEX), ("sparse", "sparse_prefill", "sparse_decode", M3_HEADS)]
    {
        add(&format!("{op}-prefill/8192-of-131072"), prefill, &format!("tokens=8192 context=131072 {heads}"));
        for seqs in [1, 8] {
            add(&format!("{op}-decode/{seqs}x131072"), decode, &format!("tokens={seqs} context=131072 {heads}"));
        }
    }
    for (name, op, shape) in RECURRENT {
        add(&format!("{name}-prefill/4x4096"), op[0], &format!("tokens=16384 seqs=4 {shape}"));
        add(&format!("{name}-decode/256"), op[1], &format!("tokens=256 {shape}"));
    }
    add("read-bandwidth", "read.tile", "rows=131072");

    let (layer, tiny) = (format!("tokens=1024 {}", LAYERS[0].1), "m=1 n=64 k=64".to_owned());
    all.extend([
        ("latency/compile".into(), "moe", layer.clone(), Some(Latency::Compile)),
        ("latency/disk-cache".into(), "moe", layer, Some(Latency::DiskCache)),
        ("latency/launch".into(), "gemm", tiny.clone(), Some(Latency::Launch)),
        ("latency/bind-and-launch".into(), "gemm", tiny, Some(Latency::BindAndLaunch)),
    ]);
    all
}
