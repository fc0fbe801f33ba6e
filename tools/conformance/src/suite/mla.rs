//! `mla_prefill/*`, `mla_decode/*` and `mla_rope/*`, and `attention_prefill` at the sizes of latent attention.

use super::Suite;
use super::attention::{decode, peaked, prefill, with_entries};
use super::cache::{READERS, extremes};
use super::case::{Case, change};
use super::layers::straying;

/// Small heads keep the interpreters quick.
const SMALL: &str = "heads=5 head_dim=80 value_dim=64";

fn latent(settings: &str, page: usize, lengths: &[usize]) -> Case {
    let mut case = decode(settings, page, lengths);
    case.op = "mla_decode";
    case
}

pub(super) fn chunks(settings: &str, page: usize, sizes: &[(usize, usize)]) -> Case {
    let mut case = prefill(settings, page, sizes);
    case.op = "mla_prefill";
    case
}

fn add_prefill(suite: &mut Suite) {
    let batch = || chunks(SMALL, 16, &[(70, 70), (1, 1), (0, 9), (13, 150)]).with("lse=true");
    suite.both("batch", batch());
    suite.case("peaked", peaked(batch()));
    suite.case("repeatable", batch().runs(suite.repeats(30)));
    suite.case("window", batch().with("window=37 soft_cap=2.5"));
    suite.case("not-causal", chunks(SMALL, 16, &[(20, 9), (3, 0)]).with("causal=false lse=true"));
    suite.case("bounds", chunks(&format!("{SMALL} bounds=3"), 1, &[(20, 20), (3, 50)]));
    suite.case("more-than-most-queries", chunks(&format!("{SMALL} most_queries=10"), 16, &[(150, 160), (7, 7)]));
    suite.case("16-heads", chunks("heads=16 scale=0.072", 64, &[(9, 70), (3, 3)]));
    suite.case("128-heads", chunks("heads=128 scale=0.072", 1, &[(2, 40)]));
    suite.case("unaligned", chunks("heads=3 head_dim=30 value_dim=20 page_pitch=9", 7, &[(40, 75), (6, 6)]));
    suite.case("zero-tokens", chunks(SMALL, 16, &[(0, 0)]));
    // Five sequences have 8 entries each in a table over 38 pages.
    let strays = with_entries(chunks(SMALL, 16, &[(9, 100); 5]), "pages", &[(2, -1), (8 + 6, 38)]);
    suite.case("strays", with_entries(with_entries(strays, "lengths", &[(2, 8)]), "query_starts", &[(4, 41)]));
    suite.add("mla_prefill/nan-token", move |rig| batch().check_isolation(rig, "q", 30));
    for (label, format) in READERS {
        suite.case(&format!("{label}/batch"), batch().with(format).with("k_scale=true"));
        suite.case(&format!("{label}/16-heads"), chunks("heads=16 scale=0.072", 64, &[(5, 70)]).with(format));
    }
    if !suite.slow {
        suite.case("long", chunks("heads=16 scale=0.072", 16, &[(300, 1100)]).sample(8));
    }
}

pub(super) fn add(suite: &mut Suite) {
    add_prefill(suite);
    let batch = || latent(SMALL, 16, &[1, 0, 64, 65, 300, 17]).with("lse=true");
    suite.both("batch", batch());
    suite.case("peaked", peaked(batch()));
    suite.case("repeatable", batch().runs(suite.repeats(30)));
    for splits in [1, 3] {
        suite.case(&format!("splits={splits}"), batch().with(&format!("splits={splits}")));
        let strays = latent(&format!("{SMALL} splits={splits} lse=true"), 16, &[100; 6]);
        let strays = with_entries(strays, "pages", &[(2, -1), (8 + 2, 45), (16 + 2, (1 << 28) + 1)]);
        suite.case(&format!("strays/splits={splits}"), with_entries(strays, "lengths", &[(3, i32::MAX), (4, -1)]));
    }
    suite.case("16-heads", latent("heads=16 scale=0.072", 64, &[150, 3]));
    suite.case("128-heads", latent("heads=128 scale=0.072", 1, &[70]));
    suite.case("unaligned", latent("heads=3 head_dim=30 value_dim=20 page_pitch=9", 7, &[75, 6]));
    suite.case("zero-tokens", latent(SMALL, 16, &[]));
    suite.add("mla_decode/nan-token", move |rig| batch().check_isolation(rig, "q", 2));
    for (label, format) in READERS {
        suite.both(&format!("{label}/batch"), batch().with(format).with("k_scale=true"));
        suite.case(&format!("{label}/16-heads"), latent("heads=16 scale=0.072", 64, &[150, 3]).with(format));
    }
    // Prefill expands the latents into keys and values. Earlier chunks are not masked, and are merged by their `lse`.
    const EXPANDED: &str = "kv_heads=2 group=1 head_dim=192 value_dim=128 lse=true";
    suite.case("mla", prefill(EXPANDED, 1, &[(70, 70), (3, 3)]));
    suite.case("mla-context", prefill(EXPANDED, 1, &[(20, 90), (3, 0)]).with("causal=false"));

    let rope = |settings| Case::new("mla_rope", settings).with("slots=48 positions=100");
    let unfiled = |case: Case| {
        case.edit(|_, inputs, _| change(inputs, "slots", |i, slot| slot[0] = *[-1.0, 48.0].get(i).unwrap_or(&slot[0])))
    };
    suite.both("absorbed", unfiled(rope("tokens=5 heads=16 gain=true")));
    suite.case("expanded", rope("tokens=3 heads=128 query_dim=192 gain=true rows=true"));
    suite
        .case("unaligned", straying(rope("tokens=9 heads=3 head_dim=27 rotary_dim=6 query_dim=6"), "positions", 100.0));
    suite.case("zero-tokens", rope("tokens=0 heads=16"));
    for (label, format) in &READERS[..2] {
        suite.case(&format!("{label}/extremes"), extremes(rope("tokens=9 heads=2").with(format), "latents"));
        suite.case(&format!("{label}/scaled"), rope("tokens=5 heads=2 gain=true k_scale=true").with(format));
    }
}
