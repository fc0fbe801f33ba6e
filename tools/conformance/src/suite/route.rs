//! `router/*`, and `route/*`: each rule on ordinary rows, and on rows of ties, infinities and NaN.

use super::Suite;
use super::case::{Case, change};
use rand::RngExt;

/// Overwrites the first rows of `logits` with what a model gives when something has gone wrong, or has masked experts.
pub(super) fn hostile(case: Case) -> Case {
    case.edit(|_, inputs, random| {
        change(inputs, "logits", |number, row| {
            let mut sprinkle =
                |value: f32| row.iter_mut().filter(|_| random.random_ratio(1, 3)).for_each(|x| *x = value);
            match number {
                0 => row.fill(0.0),
                1 => row.fill(f32::NAN),
                2 => row.fill(f32::NEG_INFINITY),
                3 => row.fill(f32::INFINITY),
                4 => sprinkle(f32::NAN),
                5 => sprinkle(f32::NEG_INFINITY),
                6 => sprinkle(f32::INFINITY),
                7 => sprinkle(f32::MAX),
                8 => sprinkle(f32::MIN),
                9 => row.iter_mut().for_each(|x| *x = x.round()),
                10 => row.iter_mut().for_each(|x| *x *= 100.0),
                11 => row.iter_mut().for_each(|x| *x += 1000.0),
                12 => row.iter_mut().for_each(|x| *x -= 1000.0),
                13 => row.iter_mut().for_each(|x| *x = 0.0f32.copysign(*x)),
                14 => row.iter_mut().rev().skip(1).for_each(|x| *x = f32::NEG_INFINITY),
                _ => {}
            }
        });
    })
}

pub(super) fn add(suite: &mut Suite) {
    // On a GPU, the two sizes take different kernels.
    for (size, sizes) in [("few", "tokens=3 experts=9 hidden=333"), ("many", "tokens=70 experts=40 hidden=200")] {
        suite.both(size, Case::new("router", sizes));
        suite.case(&format!("{size}/f32"), Case::new("router", sizes).with("weights=f32 bias=true eps=0.1"));
        suite.case(&format!("{size}/f32-gain"), Case::new("router", sizes).with("norm=f32"));
    }
    suite.case("long-rows", Case::new("router", "tokens=2 experts=3 hidden=8200"));
    suite.case("zero-tokens", Case::new("router", "tokens=0 experts=9 hidden=64"));
    for (label, settings) in [
        ("softmax", "experts=32 top_k=8"),
        ("softmax-plain", "experts=60 top_k=4 renormalize=false"),
        ("softmax-bias", "experts=128 top_k=8 bias=true scale=2"),
        ("softmax-groups", "experts=160 top_k=6 groups=8 top_groups=3 renormalize=false scale=16"),
        ("sigmoid", "experts=384 top_k=8 scoring=sigmoid"),
        ("sigmoid-bias-groups", "experts=256 top_k=8 scoring=sigmoid bias=true groups=8 top_groups=4 scale=2.5"),
        ("groups-of-one", "experts=6 top_k=2 scoring=sigmoid bias=true groups=6 top_groups=3"),
        ("expert-scale", "experts=128 top_k=8 expert_scale=true"),
        ("expert-scale-bias", "experts=37 top_k=3 scoring=sigmoid bias=true expert_scale=true scale=2.5"),
        ("every-expert", "experts=7 top_k=7"),
        ("one-expert", "experts=1 top_k=1"),
    ] {
        suite.case(label, hostile(Case::new("route", settings).with("tokens=61")));
    }
    let usual = |tokens: u32| Case::new("route", &format!("experts=32 top_k=8 tokens={tokens}"));
    suite.case("zero-tokens", usual(0));
    suite.case("repeatable", usual(61).runs(suite.repeats(100)));
    suite.add("route/nan-token", move |rig| usual(61).check_isolation(rig, "logits", 2));
}
