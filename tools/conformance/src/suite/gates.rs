//! `gated_norm/*`, `soft_cap/*` and `mask_logits/*`.

use super::Suite;
use super::case::{Case, change};
use super::route::hostile;

const EVERY_TENSOR: &str = "gate=true weight=true addend=true scale=0.7";

pub(super) fn add(suite: &mut Suite) {
    let norm = |settings| Case::new("gated_norm", settings);
    let usual = move || norm("tokens=5 groups=6 group_size=128").with(EVERY_TENSOR);
    for place in ["before", "after", "none"] {
        suite.both(place, usual().with(&format!("norm={place}")));
        let odd = norm("tokens=3 groups=29 group_size=77 side=f32 eps=0.1").with(EVERY_TENSOR);
        suite.case(&format!("{place}/unaligned"), odd.with(&format!("norm={place}")));
    }
    // The gates reach from zero to where the exponential overflows.
    let sizes = [0.0, 1e-3, 1.0, 6.0, 300.0];
    for activation in ["silu", "sigmoid", "gelu_tanh"] {
        let case =
            norm("tokens=5 groups=1 group_size=520 gate=true norm=none").with(&format!("activation={activation}"));
        suite.case(activation, scaled(case, "gate", sizes));
    }
    let plain = norm("tokens=5 groups=3 group_size=64");
    suite.case("sizes", scaled(plain, "x", [0.0, 1e-4, 1e-3, 1e4, 1e15]));
    suite.case("one-element", norm("tokens=1 groups=1 group_size=1").with(EVERY_TENSOR));
    suite.case("widest-group", norm("tokens=2 groups=2 group_size=16384 norm=after").with(EVERY_TENSOR));
    for (label, sizes) in [
        ("zero-tokens", "tokens=0 groups=2 group_size=8"),
        ("zero-groups", "tokens=2 groups=0 group_size=8"),
        ("empty-groups", "tokens=2 groups=2 group_size=0"),
    ] {
        suite.case(label, norm(sizes).with(EVERY_TENSOR));
    }
    suite.add("gated_norm/nan-token", move |rig| usual().check_isolation(rig, "gate", 3));

    let cap = |settings| Case::new("soft_cap", settings);
    suite.case("vocabulary", cap("tokens=2 vocab=49155"));
    suite.case("hostile", hostile(cap("tokens=17 vocab=37 cap=2.5")));
    suite.case("sizes", scaled(cap("tokens=5 vocab=1024"), "logits", [0.0, 1e-6, 0.02, 0.5, 50.0]));
    suite.case("zero-tokens", cap("tokens=0 vocab=37"));
    suite.case("zero-ids", cap("tokens=3 vocab=0"));

    let mask = |settings| Case::new("mask_logits", settings);
    suite.case("vocabulary", mask("tokens=2 vocab=49155"));
    suite.case("hostile", hostile(mask("tokens=17 vocab=37")));
    suite.case("zero-tokens", mask("tokens=0 vocab=37"));
}

/// Multiplies each token's row of an input by its own size.
fn scaled(case: Case, name: &'static str, sizes: [f32; 5]) -> Case {
    case.edit(move |_, inputs, _| change(inputs, name, |token, row| row.iter_mut().for_each(|x| *x *= sizes[token])))
}
