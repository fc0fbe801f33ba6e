//! `rope/FORMAT/*` and `attention_*/FORMAT/*`: writing and reading each quantised KV cache.

use super::Suite;
use super::attention::{decode, prefill};
use super::case::{Case, change};

/// The label and settings of each way to read a quantised cache.
pub(super) const READERS: [(&str, &str); 3] =
    [("fp8", "kv_format=fp8"), ("nvfp4", "kv_format=nvfp4"), ("q8kv4", "kv_format=nvfp4 q8kv4=true")];

/// Tokens that stress a quantiser: zeros, numbers that flush or saturate, ties between codes and between scales, and NaN.
pub(super) fn extremes(case: Case, name: &'static str) -> Case {
    const TIES: [f32; 8] = [6.0, 0.25, -0.75, 1.25, 1.75, -2.5, 3.5, 5.0];
    case.edit(move |_, inputs, _| {
        change(inputs, name, |token, row| match token {
            0..4 => row.iter_mut().for_each(|x| *x *= [0.0, 1e-3, 1e-2, 3e3][token]),
            4 => row.iter_mut().zip(TIES.iter().cycle()).for_each(|(x, tie)| *x = tie * 1.75),
            5 => row.iter_mut().enumerate().for_each(|(i, x)| *x = 6.0 * (1.0625 + (i / 16 % 8) as f32 / 8.0)),
            6 => row.iter_mut().step_by(37).for_each(|x| *x = f32::NAN),
            _ => {}
        });
    })
}

pub(super) fn add(suite: &mut Suite) {
    for (label, format) in &READERS[..2] {
        let rope = |settings| Case::new("rope", settings).with("slots=48 positions=100").with(format);
        let padded = rope("tokens=19 heads=4 kv_heads=2 d=64")
            .edit(|_, inputs, _| change(inputs, "slots", |i, slot| slot[0] = if i == 9 { -1.0 } else { slot[0] }));
        suite.both(&format!("{label}/extremes"), extremes(padded, "qkv"));
        let scaled = "tokens=5 heads=2 kv_heads=3 d=128 rotary_dim=64 value_dim=48 gain=true k_scale=true v_scale=true";
        suite.case(&format!("{label}/scaled"), rope(scaled));
    }
    for (label, format) in READERS {
        let grouped = format!("kv_heads=2 group=4 head_dim=128 {format}");
        let scaled = format!("kv_heads=1 group=3 head_dim=80 value_dim=48 k_scale=true v_scale=true {format}");
        suite.both(&format!("{label}/batch"), prefill(&grouped, 16, &[(40, 70), (1, 1), (0, 9), (9, 150)]));
        suite.both(&format!("{label}/batch"), decode(&grouped, 16, &[1, 0, 64, 65, 300, 17]));
        suite.case(&format!("{label}/scaled"), prefill(&scaled, 7, &[(20, 75)]).with("window=37 sinks=true"));
        suite.case(&format!("{label}/scaled"), decode(&scaled, 1, &[75, 6]).with("window=37 sinks=true splits=2"));
    }
    suite.case("fp8/unaligned", decode("kv_heads=3 group=3 head_dim=20 kv_format=fp8", 7, &[75, 6]));
}
