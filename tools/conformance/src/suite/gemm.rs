//! `gemm/*` and `head_gemm/*`.

use super::Suite;
use super::case::{Case, change};
use rand::RngExt;

fn gemm(settings: &str) -> Case {
    Case::new("gemm", settings)
}

pub(super) fn add(suite: &mut Suite) {
    for (label, settings) in [
        ("whole-tiles", "m=128 n=256 k=192"),
        ("edges", "m=131 n=200 k=136 bias=true"),
        ("one-row", "m=1 n=264 k=520"),
        // Rows that are not a multiple of 16 bytes, which TMA cannot copy.
        ("unaligned", "m=67 n=45 k=77 bias=true"),
    ] {
        suite.both(label, gemm(settings));
    }
    for (label, settings) in [
        ("one-element", "m=1 n=1 k=1"),
        ("unaligned-k", "m=9 n=64 k=36"),
        ("unaligned-n", "m=70 n=131 k=64 format=f16"),
        ("f32-out", "m=19 n=99 k=264 bias=true out=f32"),
        ("long-k", "m=3 n=16 k=8200 out=f32"),
        ("zero-m", "m=0 n=264 k=520"),
        ("zero-n", "m=5 n=0 k=64"),
        ("zero-k", "m=5 n=24 k=0"),
        ("zero-k-bias", "m=70 n=24 k=0 bias=true"),
    ] {
        suite.case(label, gemm(settings));
    }
    if !suite.slow {
        // More tiles than any device has SMs, so that each CTA's multistage buffers wrap around between tiles.
        suite.both("many-tiles", gemm("m=2500 n=2056 k=264 bias=true").sample(96));
        suite.case("vocabulary", gemm("m=3 n=49155 k=256 out=f32"));
    }
    suite.add("gemm/nan-token", |rig| gemm("m=131 n=200 k=136 bias=true").check_isolation(rig, "a", 64));
    suite.case("repeatable", gemm("m=131 n=200 k=136 bias=true").runs(suite.repeats(100)));
    races(suite);
    heads(suite);
}

fn heads(suite: &mut Suite) {
    let heads = |settings| Case::new("head_gemm", settings);
    suite.both("into-latents", heads("m=70 heads=2 n=512 k=128 kept=64"));
    for (label, settings) in [
        ("out-of-latents", "m=1 heads=3 n=128 k=512"),
        ("edges", "m=131 heads=3 n=72 k=40 kept=24"),
        ("unaligned", "m=19 heads=5 n=45 k=77 kept=3"),
        ("zero-m", "m=0 heads=2 n=16 k=16 kept=8"),
        ("zero-heads", "m=5 heads=0 n=16 k=16 kept=8"),
        ("zero-n", "m=5 heads=2 n=0 k=16 kept=8"),
        ("zero-k", "m=5 heads=2 n=16 k=0 kept=8"),
    ] {
        suite.case(label, heads(settings));
    }
    // A step that reaches past K must not take the channels that pass through, even with weights of zero.
    let infinite = heads("m=9 heads=1 n=24 k=40 kept=24")
        .edit(|_, inputs, _| change(inputs, "a", |_, row| row[40..].fill(f32::INFINITY)));
    suite.case("infinite-kept", infinite);
    suite.add("head_gemm/nan-token", move |rig| heads("m=70 heads=2 n=72 k=40 kept=8").check_isolation(rig, "a", 64));
    if !suite.slow {
        suite.case("many-tiles", heads("m=700 heads=32 n=512 k=128 kept=64").sample(12).runs(3));
    }
}

/// Small integers make every sum exact, so a pipeline stage that is read too early or too late changes the result.
fn races(suite: &mut Suite) {
    let exact = |settings| {
        gemm(settings).with("out=f32").edit(|_, inputs, random| {
            for name in ["a", "w"] {
                change(inputs, name, |_, row| row.fill_with(|| random.random_range(-3..=3) as f32));
            }
        })
    };
    let cube = exact(if suite.slow { "m=256 n=128 k=256" } else { "m=256 n=256 k=256" }).runs(suite.repeats(200));
    let Some(is_async) = suite.gpu.as_ref().map(|gpu| gpu.has_async_mma()) else {
        return suite.case("races", cube);
    };
    for stages in 1..=4 {
        suite.case(&format!("races/stages={stages}"), cube.clone().schedule(&format!("BK=64,stages={stages}")));
    }
    // Each CTA gets several tiles, and the number of stages does not divide their K steps.
    let long =
        exact(if suite.slow { "m=384 n=256 k=320" } else { "m=2048 n=2560 k=320" }).sample(64).runs(suite.repeats(20));
    if !is_async {
        return suite.case("races/tiles", long.schedule("BM=64,BN=64,BK=64,stages=3"));
    }
    for (label, fields) in [("lag", "lag=1,cluster=1"), ("cluster", "lag=0,cluster=2"), ("both", "lag=1,cluster=2")] {
        suite.case(&format!("races/{label}"), long.clone().schedule(&format!("BM=128,BN=64,BK=64,stages=3,{fields}")));
    }
}
