//! `regression/*`: layers of real models, at shapes that have broken other libraries. They keep few of their experts.

use super::Suite;
use super::case::Case;
use super::formats::whole_numbers;
use super::moe::moe;

const LAYERS: [(&str, &str); 4] = [
    // At TP4. This is the shape at which other libraries hit the faults behind gfx1250's quirks.
    ("mimo-v2.5-pro/fp8_block", "top_k=8 hidden=6144 intermediate=512 format=fp8_block"),
    // At TP8, where the down projection has only two blocks along K.
    ("deepseek-v3/fp8_block", "top_k=8 hidden=7168 intermediate=256 format=fp8_block"),
    // 2880 is no multiple of 128, and a row of its scales is no multiple of four bytes.
    (
        "gpt-oss-20b/mxfp4",
        "top_k=4 hidden=2880 intermediate=2880 format=mxfp4 activation=swiglu_oai w13_bias=true w2_bias=true experts=4",
    ),
    ("qwen3-30b-a3b/bf16", "top_k=8 hidden=2048 intermediate=768"),
];

pub(super) fn add(suite: &mut Suite) {
    let (layers, experts, counts): (_, u32, &[u32]) = match (suite.interprets, suite.slow) {
        (true, _) => return,
        (false, true) => (&LAYERS[..1], 8, &[1]),
        (false, false) => (&LAYERS[..], 16, &[1, 17, 400]),
    };
    let mut add = |name: String, case: Case| suite.add(format!("regression/{name}"), move |rig| case.check(rig));
    for ((name, shape), &tokens) in layers.iter().flat_map(|layer| counts.iter().map(move |count| (layer, count))) {
        let own = if shape.contains("experts=") { String::new() } else { format!("experts={experts}") };
        add(format!("{name}/tokens={tokens}"), moe(tokens, shape).with(&own).edit(whole_numbers).sample(4));
    }
    if layers.len() > 1 {
        // Its 2112 rows end in half a block of scales.
        let projection = Case::new("gemm", "m=67 n=2112 k=7168 format=fp8_block");
        add("deepseek-v3/fp8_block/kv-projection".into(), projection.sample(4));
    }
}
