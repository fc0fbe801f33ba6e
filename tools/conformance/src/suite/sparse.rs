//! `index_*/*` and `sparse_*/*`, over shuffled pages with NaN in every slot that is not in use. Most have small
//! blocks, so that a token attends to a small part of a short sequence.

use super::Suite;
use super::attention::{decode, prefill, with_entries};
use super::case::{Case, change};
use tilewright_reference::{ints, make_exact};

const INDEX: &str = "heads=2 head_dim=32 block=16 top_k=4";
const HEADS: &str = "kv_heads=2 group=4 head_dim=32 block=16 top_k=4";
const M3_INDEX: &str = "heads=4 head_dim=128 top_k=16";
const M3_HEADS: &str = "kv_heads=4 group=16 head_dim=128 top_k=16";

/// A whole prompt, one token, no tokens, and a later chunk, as `(queries, length)`.
const CHUNKS: [(usize, usize); 4] = [(70, 70), (1, 1), (0, 9), (21, 330)];
const LENGTHS: [usize; 6] = [1, 0, 64, 65, 300, 17];

const CACHES: [(&str, &str); 3] =
    [("fp8", "kv_format=fp8 k_scale=true"), ("nvfp4", "kv_format=nvfp4"), ("q8kv4", "kv_format=nvfp4 q8kv4=true")];

fn as_op(op: &'static str, mut case: Case) -> Case {
    case.op = op;
    case
}

fn index_prefill(settings: &str, page: usize, sizes: &[(usize, usize)]) -> Case {
    as_op("index_prefill", prefill(settings, page, sizes))
}

fn index_decode(settings: &str, page: usize, lengths: &[usize]) -> Case {
    as_op("index_decode", decode(settings, page, lengths))
}

fn sparse_prefill(settings: &str, page: usize, sizes: &[(usize, usize)]) -> Case {
    as_op("sparse_prefill", prefill(settings, page, sizes))
}

fn sparse_decode(settings: &str, page: usize, lengths: &[usize]) -> Case {
    as_op("sparse_decode", decode(settings, page, lengths))
}

/// Queries and keys of -1, 0 and 1, whose scores are exact and often equal.
fn tied(case: Case) -> Case {
    case.edit(|_, inputs, _| {
        for name in ["q", "keys"] {
            change(inputs, name, |_, row| row.iter_mut().for_each(|x| *x = x.clamp(-1.0, 1.0).trunc()));
        }
    })
}

/// Every score is negative, so a key that wrongly reads as zero would win.
fn negative(case: Case) -> Case {
    case.edit(|_, inputs, _| {
        change(inputs, "q", |_, row| row.iter_mut().for_each(|x| *x = -x.abs()));
        change(inputs, "keys", |_, row| row.iter_mut().for_each(|x| *x = x.abs()));
    })
}

/// Adds cases with page ids, lengths and starts out of range, from `case` for sequences of `(queries, length)`. Each
/// must spoil the rows that depend on it, and no others.
fn add_strays(suite: &mut Suite, prefix: &str, case: impl Fn(&[(usize, usize)]) -> Case) {
    // Four sequences have 8 entries each in a table over 31 pages. Times 16, the third id wraps around to page 1.
    const PAGES: [(usize, i32); 3] = [(2, -1), (8 + 2, 31), (16 + 2, (1 << 28) + 1)];
    const WRONG: [(usize, i32); 4] = [(0, i32::MAX), (1, 49), (2, -1), (3, i32::MIN)];
    suite.case(&format!("{prefix}stray-pages"), with_entries(case(&[(72, 100); 4]), "pages", &PAGES));
    suite.case(&format!("{prefix}stray-lengths"), with_entries(case(&[(1, 20); 5]), "lengths", &WRONG));
    let starts = case(&[(5, 20); 3]);
    if starts.op.ends_with("prefill") {
        suite.case(&format!("{prefix}stray-starts"), with_entries(starts, "query_starts", &[(0, -1), (2, 13)]));
    }
}

fn lengths(sizes: &[(usize, usize)]) -> Vec<usize> {
    sizes.iter().map(|&(_, length)| length).collect()
}

/// Gives wrong blocks to each head of three tokens in block 6, and leaves a fourth as it is.
fn stray_blocks(case: Case) -> Case {
    const ROWS: [[i32; 4]; 6] =
        [[0, 1, 7, 6], [0, -2, 1, 6], [3, 1, 3, 6], [-1; 4], [i32::MAX, 0, 1, 2], [6, 0, i32::MIN, (1 << 28) + 1]];
    case.edit(|_, inputs, _| {
        let ids = ROWS.concat().into_iter().chain(inputs["blocks"].to_i32().split_off(24));
        inputs.insert("blocks".into(), ints(&inputs["blocks"].shape, ids));
    })
}

fn add_rope(suite: &mut Suite) {
    let case = |settings| Case::new("index_rope", "tokens=9 slots=12 positions=50").with(settings);
    let m3 = case("heads=4 head_dim=128 rotary_dim=64");
    suite.both("m3", m3.clone());
    suite.case("unrounded", m3.clone().with("projected=f32"));
    for (label, settings) in &CACHES[..2] {
        suite.case(label, m3.clone().with(settings));
    }
    suite.case("unaligned", case("heads=3 head_dim=10"));
    let strays = with_entries(m3, "positions", &[(0, -1), (1, 50)]);
    suite.case("strays", with_entries(strays, "slots", &[(2, -1), (3, 12), (4, -2)]));
}

fn add_index(suite: &mut Suite) {
    let (chunks, batch) = (|| index_prefill(INDEX, 16, &CHUNKS), || index_decode(INDEX, 16, &LENGTHS));
    for case in [chunks(), batch()] {
        suite.both("batch", case.clone());
        suite.case("ties", tied(case.clone()));
        suite.case("negative", negative(case.clone()));
        suite.case("forced-blocks", case.clone().with("init_blocks=1 local_blocks=2"));
        suite.case("repeatable", case.clone().with("round=5 splits=3").runs(suite.repeats(30)));
        for (label, settings) in CACHES {
            suite.case(label, case.clone().with(settings));
        }
        suite.add(format!("{}/nan-token", case.op), move |rig| {
            case.check_isolation(rig, "q", if case.op == "index_decode" { 4 } else { 60 })
        });
    }
    const ODD: &str = "heads=3 head_dim=20 block=6 top_k=3";
    suite.case("unaligned", index_prefill(ODD, 7, &[(40, 75), (3, 500)]));
    suite.case("unaligned", index_decode(ODD, 7, &[75, 6, 500]));
    suite.case("pages-of-many-blocks", index_decode(INDEX, 128, &[700, 129]));
    // One block is forced, and the choice of the other takes five passes.
    suite.case("many-blocks", tied(index_decode("heads=2 head_dim=16 block=2 top_k=2", 16, &[2100, 1026, 1024])));
    suite.case("more-than-most-queries", index_prefill(&format!("{INDEX} most_queries=10"), 16, &[(300, 310), (7, 7)]));
    suite.case("zero-tokens", index_prefill(INDEX, 16, &[(0, 0)]));
    suite.case("zero-tokens", index_decode(INDEX, 16, &[]));
    add_strays(suite, "", |sizes| index_prefill(INDEX, 16, sizes));
    add_strays(suite, "", |sizes| index_decode(INDEX, 16, &lengths(sizes)));

    suite.case("m3", index_prefill(M3_INDEX, 128, &[(5, 2690)]));
    suite.case("m3", index_decode(M3_INDEX, 16, &[2700]));
    for (label, settings) in CACHES {
        suite.case(&format!("m3/{label}"), index_decode(M3_INDEX, 128, &[2400]).with(settings));
    }
    // The stray page is past the 256 that are looked at first.
    suite.case(
        "late-stray-page",
        with_entries(index_decode(INDEX, 1, &[400; 2]).with("splits=1"), "pages", &[(300, -1)]),
    );
    if !suite.slow {
        let exact = |case: Case| {
            case.edit(|op, inputs, _| inputs.iter_mut().for_each(|(name, tensor)| _ = make_exact(op, name, tensor, 0)))
        };
        for page in [16, 128] {
            let chunks = index_prefill(M3_INDEX, page, &[(3000, 3000), (700, 20000)]).with("round=1500");
            suite.case(&format!("long/page={page}"), exact(chunks).sample(48));
            suite.case(&format!("long/page={page}"), index_decode(M3_INDEX, page, &[131_072, 1, 2049, 40000]));
        }
        suite.case("million", index_decode(M3_INDEX, 128, &[1 << 20]));
    }
}

/// The cases of either kernel of prefill.
fn add_prefill(suite: &mut Suite, order: &str) {
    let ordered = |settings, page, sizes: &[_]| sparse_prefill(settings, page, sizes).with(&format!("order={order}"));
    let (chunks, name) = (ordered(HEADS, 16, &CHUNKS), |label: &str| format!("by-{order}/{label}"));
    suite.both(&name("batch"), chunks.clone());
    suite.case(&name("peaked"), chunks.clone().with("scale=12"));
    suite.case(&name("repeatable"), chunks.clone().with("round=40").runs(suite.repeats(30)));
    for (label, settings) in CACHES {
        suite.case(&name(label), ordered(HEADS, 16, &[(21, 130)]).with(settings));
    }
    suite.case(&name("unaligned"), ordered("kv_heads=3 group=3 head_dim=20 block=6 top_k=3", 7, &[(20, 75)]));
    suite.case(&name("large-group"), ordered("kv_heads=1 group=71 head_dim=16 block=16 top_k=2", 1, &[(5, 66)]));
    let narrow = "kv_heads=1 group=2 head_dim=192 value_dim=128 block=32 top_k=3";
    suite.case(&name("narrow-values"), ordered(narrow, 128, &[(9, 260)]));
    suite.case(&name("zero-tokens"), ordered(HEADS, 16, &[(0, 0)]));
    suite.case(&name("stray-blocks"), stray_blocks(ordered(HEADS, 16, &[(4, 100)])));
    suite.case(&name("m3"), ordered("kv_heads=1 group=16 head_dim=128 top_k=16", 16, &[(3, 2690)]));
    add_strays(suite, &name(""), |sizes| ordered(HEADS, 16, sizes));
    suite.add(format!("sparse_prefill/{}", name("nan-token")), move |rig| chunks.check_isolation(rig, "q", 30));
    if !suite.slow {
        for page in [16, 128] {
            let long = ordered(M3_HEADS, page, &[(700, 9000)]).with("round=300").sample(12);
            suite.case(&name(&format!("long/page={page}")), long);
        }
    }
}

fn add_decode(suite: &mut Suite) {
    let batch = sparse_decode(HEADS, 16, &LENGTHS);
    suite.both("batch", batch.clone());
    suite.case("peaked", batch.clone().with("scale=12"));
    suite.case("repeatable", batch.clone().with("round=4").runs(suite.repeats(30)));
    for splits in [1, 3, 9] {
        suite.case(&format!("splits={splits}"), batch.clone().with(&format!("splits={splits}")));
    }
    for (label, settings) in CACHES {
        suite.case(label, batch.clone().with(settings));
    }
    suite.case("fp8-scales", batch.clone().with("kv_format=fp8 k_scale=true v_scale=true"));
    suite.case("unaligned", sparse_decode("kv_heads=3 group=3 head_dim=20 block=6 top_k=3", 7, &[75, 6]));
    suite.case("zero-tokens", sparse_decode(HEADS, 16, &[]));
    suite.case("stray-blocks", stray_blocks(sparse_decode(HEADS, 16, &[100; 4])));
    add_strays(suite, "", |sizes| sparse_decode(HEADS, 16, &lengths(sizes)));
    suite.add("sparse_decode/nan-token", move |rig| batch.check_isolation(rig, "q", 2));
    suite.case("m3", sparse_decode("kv_heads=1 group=16 head_dim=128 top_k=16", 128, &[2700]));
    for (label, settings) in CACHES {
        let wide = sparse_decode("kv_heads=1 group=16 head_dim=128 top_k=2", 128, &[400]);
        suite.case(&format!("wide-heads/{label}"), wide.with(settings));
    }
    if !suite.slow {
        suite.case("long", sparse_decode(M3_HEADS, 16, &[40000, 1, 2049]));
    }
}

pub(super) fn add(suite: &mut Suite) {
    suite.both("f32-gain", Case::new("index_rope", "tokens=5 heads=3 head_dim=32 rotary_dim=16 norm=f32"));
    add_rope(suite);
    add_index(suite);
    add_prefill(suite, "token");
    add_prefill(suite, "block");
    add_decode(suite);
}
