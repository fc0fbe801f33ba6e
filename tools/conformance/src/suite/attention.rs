//! `attention_prefill/*` and `attention_decode/*`, over shuffled pages with NaN in every slot that is not in use.

use super::Suite;
use super::case::{Case, change};
use crate::inputs::{Sequence, set_sequences};
use crate::rig::{Rig, Stop, Tried};
use tilewright_jit::Choice;
use tilewright_ops::HostTensor;

/// The cache of sequences of these lengths, with pages to spare.
fn cache(lengths: impl Iterator<Item = usize> + Clone, page: usize) -> String {
    let pages = lengths.map(|length| length.div_ceil(page));
    let (widest, all) = (pages.clone().max().unwrap_or(0), pages.sum::<usize>());
    format!("page={page} max_pages={} slots={}", widest + 1, (all + 3) * page)
}

/// Sequences of `(queries, length)`. Between two of them lies a row of `q` that belongs to neither.
pub(super) fn prefill(settings: &str, page: usize, sizes: &[(usize, usize)]) -> Case {
    let place = |next: &mut usize, &(queries, length): &(usize, usize)| {
        Some(Sequence { start: std::mem::replace(next, *next + queries + 1), queries, length })
    };
    let sequences: Vec<_> = sizes.iter().scan(0, place).collect();
    let tokens = sequences.last().map_or(0, |last| last.start + last.queries);
    let most = sizes.iter().map(|&(queries, _)| queries).max().unwrap_or(0);
    Case::new("attention_prefill", settings)
        .with(&format!("tokens={tokens} seqs={} most_queries={most}", sizes.len()))
        .with(&cache(sizes.iter().map(|&(_, length)| length), page))
        .edit(move |op, inputs, random| set_sequences(op, inputs, &sequences, random))
}

pub(super) fn decode(settings: &str, page: usize, lengths: &[usize]) -> Case {
    let sequence = |(start, &length): (usize, &usize)| Sequence { start, queries: 1, length };
    let sequences: Vec<_> = lengths.iter().enumerate().map(sequence).collect();
    Case::new("attention_decode", settings)
        .with(&format!("tokens={} {}", lengths.len(), cache(lengths.iter().copied(), page)))
        .edit(move |op, inputs, random| set_sequences(op, inputs, &sequences, random))
}

/// Logits of many hundreds, which overflow a softmax that does not subtract the largest.
fn peaked(case: Case) -> Case {
    case.edit(|_, inputs, _| change(inputs, "q", |_, row| row.iter_mut().for_each(|x| *x *= 64.0)))
}

/// A sequence that is longer than its pages gives NaN, and not what page 0 holds. The others are none the worse.
fn past_the_table(rig: &Rig) -> Tried<String> {
    let case = decode("kv_heads=1 group=1 head_dim=32", 16, &[16, 16]);
    let op = case.op()?;
    let mut inputs = case.inputs(&op, &mut rig.random());
    inputs.insert("lengths".into(), HostTensor::from_i32(&[2], &[33, 16]));
    let out = rig.run(&op, &op.compile(rig.jit, &Choice::Best)?, &inputs)?["out"].to_f32();
    match out.iter().enumerate().find(|(at, x)| x.is_nan() != (*at < 32)) {
        Some((at, x)) => {
            Err(Stop::Failed(format!("element {at} of `out` is {x}, and only the first sequence should be NaN")))
        }
        None => Ok("NaN for that sequence alone".into()),
    }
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
    suite.add("attention_decode/past-the-page-table", past_the_table);

    if !suite.slow {
        const GRANITE: &str = "kv_heads=8 group=2 head_dim=64";
        suite.case("long", prefill(GRANITE, 16, &[(1100, 1500)]).sample(24));
        suite.case("long", decode(GRANITE, 16, &[4099, 1, 2048]));
    }
}
