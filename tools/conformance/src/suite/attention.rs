//! `attention_prefill/*` and `attention_decode/*`, over shuffled pages with NaN in every slot that is not in use.

use super::Suite;
use super::case::{Case, change};
use tilewright_reference::{Sequence, ints, set_sequences};

/// The cache of sequences of these lengths, with pages to spare.
fn cache(settings: &str, lengths: impl Iterator<Item = usize> + Clone, page: usize) -> String {
    let pitch = settings.split(' ').find_map(|pair| pair.strip_prefix("page_pitch=")?.parse().ok()).unwrap_or(page);
    let pages = lengths.map(|length| length.div_ceil(page));
    let (widest, all) = (pages.clone().max().unwrap_or(0), pages.sum::<usize>());
    format!("page={page} max_pages={} slots={}", widest + 1, (all + 3) * pitch)
}

/// Sequences of `(queries, length)`. Between two of them lies a row of `q` that belongs to neither, unless
/// the settings ask for `bounds`.
pub(super) fn prefill(settings: &str, page: usize, sizes: &[(usize, usize)]) -> Case {
    let gap = usize::from(!settings.contains("bounds"));
    let place = |next: &mut usize, &(queries, length): &(usize, usize)| {
        Some(Sequence { start: std::mem::replace(next, *next + queries + gap), queries, length })
    };
    let sequences: Vec<_> = sizes.iter().scan(0, place).collect();
    let tokens = sequences.last().map_or(0, |last| last.start + last.queries);
    let most = sizes.iter().map(|&(queries, _)| queries).max().unwrap_or(0);
    let most = if settings.contains("most_queries") { String::new() } else { format!("most_queries={most}") };
    Case::new("attention_prefill", settings)
        .with(&format!("tokens={tokens} seqs={} {most}", sizes.len()))
        .with(&cache(settings, sizes.iter().map(|&(_, length)| length), page))
        .edit(move |op, inputs, random| set_sequences(op, inputs, &sequences, random))
}

pub(super) fn decode(settings: &str, page: usize, lengths: &[usize]) -> Case {
    let sequence = |(start, &length): (usize, &usize)| Sequence { start, queries: 1, length };
    let sequences: Vec<_> = lengths.iter().enumerate().map(sequence).collect();
    Case::new("attention_decode", settings)
        .with(&format!("tokens={} {}", lengths.len(), cache(settings, lengths.iter().copied(), page)))
        .edit(move |op, inputs, random| set_sequences(op, inputs, &sequences, random))
}

/// Logits of many hundreds, which overflow a softmax that does not subtract the largest.
pub(super) fn peaked(case: Case) -> Case {
    case.edit(|_, inputs, _| change(inputs, "q", |_, row| row.iter_mut().for_each(|x| *x *= 64.0)))
}

/// Sets some elements of an index tensor, given by their row-major places.
pub(super) fn with_entries(case: Case, name: &'static str, entries: &'static [(usize, i32)]) -> Case {
    case.edit(move |_, inputs, _| {
        let mut ids = inputs[name].to_i32();
        entries.iter().for_each(|&(place, id)| ids[place] = id);
        inputs.insert(name.into(), ints(&inputs[name].shape, ids));
    })
}

/// Page ids, lengths and counts that are out of range. Each must give NaN in the rows that depend on it, and in no
/// others.
fn add_strays(suite: &mut Suite) {
    const HEADS: &str = "kv_heads=1 group=2 head_dim=32";
    // Four sequences have 8 entries each in a table over 31 pages. Times 16, the third id wraps around to page 1.
    const PAGES: [(usize, i32); 3] = [(2, -1), (8 + 2, 31), (16 + 2, (1 << 28) + 1)];
    suite.case("stray-pages", with_entries(prefill(HEADS, 16, &[(100, 100); 4]), "pages", &PAGES));
    suite.case("stray-pages", with_entries(decode(HEADS, 16, &[100; 4]), "pages", &PAGES));
    // An engine may free the pages that lie before the window.
    suite.case("freed-pages", with_entries(prefill(HEADS, 16, &[(9, 100); 4]), "pages", &PAGES).with("window=44"));
    suite.case("freed-pages", with_entries(decode(HEADS, 16, &[100; 4]), "pages", &PAGES).with("window=52 splits=2"));

    const LENGTHS: [(usize, i32); 4] = [(0, i32::MAX), (1, 49), (2, -1), (3, i32::MIN)];
    suite
        .case("stray-lengths", with_entries(prefill(HEADS, 16, &[(1, 20); 5]), "lengths", &LENGTHS).with("sinks=true"));
    suite.case("stray-lengths", with_entries(decode(HEADS, 16, &[20; 5]), "lengths", &LENGTHS));
    let starts = with_entries(prefill(HEADS, 16, &[(5, 20); 3]), "query_starts", &[(0, -1), (2, 13)]);
    suite.case("stray-starts", starts);
    suite.case("more-than-most-queries", prefill(&format!("{HEADS} most_queries=10"), 16, &[(300, 310), (7, 7)]));
}

/// The soft cap, attention that is not causal, the log-sum-exp, and the widest heads.
fn add_options(suite: &mut Suite) {
    const HEADS: &str = "kv_heads=2 group=2 head_dim=32 lse=true";
    let batches = || [prefill(HEADS, 16, &[(70, 70), (0, 9), (3, 150)]), decode(HEADS, 16, &[1, 0, 65, 300])];
    for batch in batches() {
        suite.case("lse", batch.clone());
        suite.case("lse/peaked-with-sinks", peaked(batch.clone()).with("sinks=true window=37"));
        suite.case("soft-cap", batch.clone().with("soft_cap=2.5"));
        suite.case("soft-cap/peaked", peaked(batch).with("soft_cap=50"));
    }
    let crossed = || prefill(HEADS, 16, &[(70, 70), (5, 0), (90, 20), (3, 150)]).with("causal=false");
    suite.case("not-causal", crossed());
    suite.case("not-causal/strays", with_entries(with_entries(crossed(), "pages", &[(4, -1)]), "lengths", &[(2, -1)]));
    for sizes in ["head_dim=512", "head_dim=576", "head_dim=570 value_dim=330"] {
        let (label, heads) = (sizes.replace(' ', "/"), format!("kv_heads=1 group=2 {sizes}"));
        suite.case(&label, prefill(&heads, 16, &[(9, 70)]));
        suite.case(&label, decode(&heads, 16, &[70, 3]));
    }
}

/// Caches and queries as serving engines describe them.
fn add_layouts(suite: &mut Suite) {
    for (label, layout) in [
        ("joined", "joined=true"),
        ("joined/fp8", "joined=true kv_format=fp8 k_scale=true v_scale=true"),
        ("gaps", "page_pitch=40"),
        ("head-major", "head_major=true page_pitch=32 joined=true"),
        ("head-major/nvfp4", "head_major=true page_pitch=64 kv_format=nvfp4"),
    ] {
        let sizes = if label == "joined" { "head_dim=24 value_dim=40" } else { "head_dim=64 value_dim=32" };
        let heads = format!("kv_heads=2 group=2 {sizes} {layout}");
        // The cache has 15 pages, and each sequence has 6 entries in the table.
        const STRAYS: &[(usize, i32)] = &[(6 + 1, 15)];
        suite.case(label, with_entries(prefill(&heads, 16, &[(20, 70), (30, 30), (1, 80)]), "pages", STRAYS));
        suite.case(label, with_entries(decode(&heads, 16, &[70, 30, 80]), "pages", STRAYS));
    }
    let bounded = || prefill("kv_heads=1 group=2 head_dim=32 bounds=5", 1, &[(70, 70), (0, 9), (1, 1), (3, 50)]);
    suite.case("bounds", bounded());
    suite.case("bounds/strays", with_entries(bounded(), "query_bounds", &[(0, -1), (4, 75)]));
}

pub(super) fn add(suite: &mut Suite) {
    const GROUPED: &str = "kv_heads=2 group=2 head_dim=64";
    const NARROW: &str = "kv_heads=1 group=2 head_dim=192 value_dim=128 window=129";
    let batch = || prefill(GROUPED, 16, &[(70, 70), (1, 1), (0, 9), (33, 150)]);
    suite.both("batch", batch());
    suite.case("peaked", peaked(batch()));
    suite.case("repeatable", batch().runs(suite.repeats(30)));
    suite.case("wide-heads", prefill("kv_heads=1 group=2 head_dim=128 scale=0.015625", 32, &[(130, 131)]));
    suite.case("heads-of-80", prefill("kv_heads=1 group=3 head_dim=80", 1, &[(5, 70), (17, 17)]));
    suite.case("unaligned", prefill("kv_heads=3 group=1 head_dim=20", 7, &[(40, 75)]));
    suite.case("window-and-sinks", batch().with("window=37 sinks=true"));
    suite.case("narrow-values", prefill(NARROW, 16, &[(20, 140)]));
    suite.case("zero-tokens", prefill(GROUPED, 16, &[(0, 0)]));
    suite.add("attention_prefill/nan-token", move |rig| batch().check_isolation(rig, "q", 30));

    let batch = || decode(GROUPED, 16, &[1, 0, 64, 65, 300, 17]);
    suite.both("batch", batch());
    suite.case("peaked", peaked(batch()));
    suite.case("repeatable", batch().runs(suite.repeats(30)));
    for splits in [1, 3] {
        suite.case(&format!("splits={splits}"), batch().with(&format!("splits={splits}")));
    }
    suite.case("wide-heads", decode("kv_heads=2 group=8 head_dim=128 scale=0.015625", 32, &[200, 31]));
    suite.case("large-group", decode("kv_heads=1 group=71 head_dim=64", 1, &[90]));
    suite.case("unaligned", decode("kv_heads=3 group=3 head_dim=20", 7, &[75, 6]));
    suite.case("window-and-sinks", batch().with("window=37 sinks=true splits=2"));
    suite.case("narrow-values", decode(NARROW, 16, &[300, 129, 5]));
    suite.case("zero-tokens", decode(GROUPED, 16, &[]));
    suite.add("attention_decode/nan-token", move |rig| batch().check_isolation(rig, "q", 2));

    suite.case(
        "nan-before-the-window",
        decode(GROUPED, 16, &[75]).with("window=8").edit(|_, inputs, _| {
            let pages = inputs["pages"].to_i32();
            let is_early = |row: usize| {
                pages[..4].contains(&((row / 2 / 16) as i32)) || (0..3).any(|it| row / 2 == pages[4] as usize * 16 + it)
            };
            change(inputs, "values", |row, values| {
                values.iter_mut().filter(|_| is_early(row)).for_each(|x| *x = f32::NAN)
            });
        }),
    );
    add_strays(suite);
    add_options(suite);
    add_layouts(suite);

    if !suite.slow {
        const GRANITE: &str = "kv_heads=8 group=2 head_dim=64";
        suite.case("long", prefill(GRANITE, 16, &[(1100, 1500)]).sample(24));
        suite.case("long", decode(GRANITE, 16, &[4099, 1, 2048]));
    }
}
