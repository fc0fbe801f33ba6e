//! Shows that the recurrent layers' tolerances are tight enough.

use super::op;
use super::sensitivity::notices;

fn nudge(_: usize, row: &mut [f32]) {
    row.iter_mut().for_each(|x| *x += 0.05);
}

fn forget(_: usize, state: &mut [f32]) {
    state.fill(0.0);
}

#[test]
fn a_lost_token_a_lost_state_or_a_gate_that_is_a_twentieth_off_fails() {
    let op = |name: &str, settings: &str| op(name, &format!("tokens=200 heads=4 {settings}"));
    notices(
        &op("gated_delta_prefill", "key_heads=2 head_dim=64"),
        &[
            ("a token that writes nothing", "b", |row, b| b.iter_mut().filter(|_| row == 127).for_each(|x| *x = -99.0)),
            ("a faster decay", "a_log", nudge),
            ("a start from zero", "states", forget),
        ],
    );
    notices(
        &op("mamba2_prefill", "groups=2 head_dim=32 state_dim=64"),
        &[
            ("a token that writes nothing", "dt", |row, dt| {
                dt.iter_mut().filter(|_| row == 127).for_each(|x| *x = -99.0)
            }),
            ("a faster decay", "a_log", nudge),
            ("a longer step", "dt_bias", nudge),
            ("a start from zero", "states", forget),
        ],
    );
}

#[test]
fn a_step_with_a_state_in_bf16_fails() {
    let truncate = |_, state: &mut [f32]| state.iter_mut().for_each(|x| *x = f32::from_bits(x.to_bits() & !0xffff));
    for (name, settings) in [
        ("gated_delta_decode", "heads=2 key_heads=1 head_dim=64"),
        ("mamba2_decode", "heads=2 groups=1 head_dim=32 state_dim=64"),
        ("causal_conv_decode", "channels=64 width=4"),
    ] {
        notices(&op(name, &format!("tokens=2 {settings}")), &[("a rounded state", "states", truncate)]);
    }
}

#[test]
fn a_convolution_without_its_oldest_input_fails() {
    let op = op("causal_conv_prefill", "tokens=20 channels=64 width=4");
    notices(&op, &[("a lost tap", "weight", |_, taps| taps[0] = 0.0), ("a start from zero", "states", forget)]);
}
