//! Shows that the tolerances are tight enough. Each fault is injected into the device's inputs but not the reference's,
//! which is equivalent to a kernel that reads them wrongly.

use super::{isolated, op};
use crate::suite::{change, whole_numbers};
use rand::SeedableRng;
use tilewright_device::Device;
use tilewright_jit::{Choice, Jit, Source};
use tilewright_ops::{HostTensors, Op, Settings};
use tilewright_reference::{Random, Reference, Rows, random_inputs};

/// A fault's description, the input that gets it, and the edit to each row of that input.
type Plant<'a> = (&'a str, &'a str, fn(usize, &mut [f32]));

fn runner(op: &Op) -> impl Fn(&HostTensors) -> HostTensors {
    let device = Device::interpreter();
    let ready = op.compile(&Jit::new(&device, isolated()), &Choice::Model).unwrap();
    move |inputs| ready.run(&device, inputs).unwrap()
}

fn outputs(op: &Op, inputs: &HostTensors) -> HostTensors {
    runner(op)(inputs)
}

#[track_caller]
pub(super) fn notices(op: &Op, plants: &[Plant]) {
    notices_in(op, random_inputs(op, 1), plants);
}

#[track_caller]
fn notices_in(op: &Op, inputs: HostTensors, plants: &[Plant]) {
    notices_among(Rows::Sample(4), op, inputs, plants);
}

fn notices_among(rows: Rows, op: &Op, inputs: HostTensors, plants: &[Plant]) {
    let reference = Reference::new(op, &inputs, rows).unwrap();
    let run = runner(op);
    reference.judge(&run(&inputs)).unwrap();
    for (fault, name, plant) in plants {
        let mut spoilt = inputs.clone();
        change(&mut spoilt, name, plant);
        assert!(reference.judge(&run(&spoilt)).is_err(), "{fault} goes unnoticed in {}", op.key());
    }
}

fn drop_last(_: usize, row: &mut [f32]) {
    row[row.len() - 1] = 0.0;
}

#[test]
fn a_gemm_cannot_lose_one_term_in_thousands() {
    let plants: [Plant; 3] = [
        ("a dropped element of K", "a", drop_last),
        ("a dropped tile of one column", "w", |n, row| row[..64 * usize::from(n == 17)].fill(0.0)),
        ("a bias that is 3% off", "bias", |_, bias| bias[0] *= 1.03),
    ];
    for format in ["bf16", "f16"] {
        notices(&op("gemm", &format!("m=4 n=64 k=8192 bias=true format={format}")), &plants);
    }
}

#[test]
fn a_moe_cannot_lose_one_term_of_either_product() {
    let plants: [Plant; 4] = [
        ("a dropped element of H", "x", drop_last),
        ("a dropped element of I", "w2", |_, expert| expert.chunks_mut(512).for_each(|row| drop_last(0, row))),
        ("a dropped expert", "topk_weights", drop_last),
        ("a weight that is 5% off", "topk_weights", |_, row| row[0] *= 1.05),
    ];
    notices(&op("moe", "tokens=4 experts=2 top_k=2 hidden=1024 intermediate=512"), &plants);
}

#[test]
fn a_quantized_gemm_cannot_lose_one_term_or_misread_one_scale() {
    let dropped: Plant = ("a dropped element of K", "a", drop_last);
    let next: Plant = ("one scale that is the next byte or number", "w_scale", |n, row| row[3] += f32::from(n == 17));
    let wider: Plant =
        ("one scale that is an eighth more", "w_scale", |n, row| row[3] *= if n == 17 { 1.125 } else { 1.0 });
    let block: Plant = ("one block's scale that is 10% off", "w_scale", |_, row| row[3] *= 1.1);
    let of_row: Plant =
        ("one row's scale that is 10% off", "w_scale", |n, row| row[0] *= if n == 17 { 1.1 } else { 1.0 });
    for (format, scale) in [
        ("fp8_block", block),
        ("int4", wider),
        ("int8", of_row),
        ("fp8_channel", of_row),
        ("mxfp4", next),
        ("mxfp8", next),
        ("nvfp4", wider),
        ("mxfp8 activations=native", next),
    ] {
        notices(&op("gemm", &format!("m=4 n=64 k=4096 format={format}")), &[dropped, scale]);
    }
}

/// With normal data, which the benchmark is checked on, an FP8 layer has the widest tolerance of all: the activations
/// that may round either way add up to more than one typical term. Integer data closes that gap.
#[test]
fn a_quantized_moe_cannot_lose_one_term_or_misread_one_scale() {
    let layer = |format| op("moe", &format!("tokens=4 experts=2 top_k=2 hidden=1024 intermediate=256 format={format}"));
    let of_h: Plant = ("a dropped element of H", "x", drop_last);
    let of_i: Plant = ("a dropped element of I", "w2", |_, w| w.chunks_mut(256).for_each(|row| drop_last(0, row)));
    let fp8 = layer("fp8_block");
    let up: Plant = ("one scale of w13 for two blocks", "w13_scale", |_, scales| scales[0] = scales[1]);
    let down: Plant = ("one scale of w2 for two blocks", "w2_scale", |_, scales| scales[0] = scales[1]);
    let run: Plant = ("16 dropped elements of I", "w2", |_, w| w.chunks_mut(256).for_each(|row| row[240..].fill(0.0)));
    notices(&fp8, &[run, up, down]);

    let mut inputs = random_inputs(&fp8, 1);
    whole_numbers(&fp8, &mut inputs, &mut Random::seed_from_u64(1));
    notices_in(&fp8, inputs, &[of_h, of_i, ("a scale that is 5% off", "w2_scale", |_, scales| scales[0] *= 1.05)]);
    for format in ["mxfp4", "mxfp4 activations=native"] {
        notices(&layer(format), &[of_h, ("one scale that is doubled", "w2_scale", |_, scales| scales[9] += 1.0)]);
    }
}

#[test]
fn activations_that_are_not_quantized_fail() {
    for format in ["mxfp4", "mxfp8"] {
        let [given, native] = ["given", "native"]
            .map(|activations| op("gemm", &format!("m=4 n=64 k=256 format={format} activations={activations}")));
        let inputs = random_inputs(&given, 1);
        assert!(Reference::new(&native, &inputs, Rows::All).unwrap().judge(&outputs(&given, &inputs)).is_err());
    }
}

#[test]
fn activations_that_are_quantized_by_another_rule_fail() {
    let rules = ["native", "native_even", "native_ceil"];
    let ops = rules.map(|rule| op("gemm", &format!("m=4 n=64 k=256 format=mxfp4 activations={rule}")));
    let inputs = random_inputs(&ops[0], 1);
    for (ran, results) in ops.iter().map(|op| outputs(op, &inputs)).enumerate() {
        for (asked, op) in ops.iter().enumerate() {
            let passes = Reference::new(op, &inputs, Rows::All).unwrap().judge(&results).is_ok();
            assert_eq!(passes, ran == asked, "{} is judged as {}", rules[ran], rules[asked]);
        }
    }
}

#[test]
fn attention_cannot_lose_one_key() {
    let plants: [Plant; 2] = [
        ("a dropped position", "lengths", |_, length| length[0] -= 1.0),
        ("a scale that is 2% off", "q", |_, row| row.iter_mut().for_each(|x| *x *= 1.02)),
    ];
    for name in ["attention_prefill", "attention_decode"] {
        notices(&op(name, "tokens=4 kv_heads=2 group=2 head_dim=64 context=300"), &plants);
    }
}

#[test]
fn attention_cannot_misread_a_cache_or_misplace_a_logit() {
    const HEADS: &str = "tokens=4 kv_heads=1 group=4 head_dim=64 context=100";
    let dropped: Plant = ("a dropped position", "lengths", |_, length| length[0] -= 1.0);
    let sharper: Plant = ("a scale that is 2% off", "q", |_, row| row.iter_mut().for_each(|x| *x *= 1.02));
    let scale: Plant = ("a tensor's scale that is 2% off", "v_scale", |_, scale| scale[0] *= 1.02);
    let block: Plant = ("a neighbouring block's scale", "key_scales", |_, scales| scales.swap(0, 1));
    let decode = |settings| op("attention_decode", &format!("{HEADS} {settings}"));
    notices(&decode("kv_format=fp8 v_scale=true"), &[dropped, scale]);
    notices(&decode("kv_format=nvfp4 v_scale=true"), &[dropped, scale, block]);
    notices(&decode("kv_format=nvfp4 q8kv4=true"), &[block]);
    notices(&op("attention_prefill", &format!("{HEADS} soft_cap=5 causal=false")), &[dropped, sharper]);
    notices(&op("mla_decode", "tokens=4 heads=2 context=100"), &[dropped, sharper]);
    // `out` cannot show so small a change.
    notices(&decode("lse=true sinks=true"), &[("sinks that are 0.1 off", "sinks", |_, sinks| sinks[0] += 0.1)]);

    let rounded = decode("kv_format=nvfp4 q8kv4=true");
    let inputs = random_inputs(&rounded, 1);
    let unrounded = outputs(&decode("kv_format=nvfp4"), &inputs);
    assert!(Reference::new(&rounded, &inputs, Rows::All).unwrap().judge(&unrounded).is_err());
}

#[test]
fn a_cache_cannot_be_written_slightly_off() {
    let larger: Plant = ("values that are 1% off", "qkv", |_, row| row[128..].iter_mut().for_each(|x| *x *= 1.01));
    let latents: Plant = ("latents that are 1% off", "latents", |_, row| row.iter_mut().for_each(|x| *x *= 1.01));
    for format in ["fp8", "nvfp4"] {
        notices(&op("rope", &format!("tokens=4 heads=1 kv_heads=1 d=64 kv_format={format}")), &[larger]);
        notices(&op("mla_rope", &format!("tokens=4 heads=1 kv_format={format}")), &[latents]);
    }
}

#[test]
fn sparse_attention_cannot_lose_one_key_or_take_another_block() {
    const SIZES: &str = "tokens=4 head_dim=32 block=16 top_k=8 context=600";
    let plants: [Plant; 3] = [
        ("a dropped position", "lengths", |_, length| length[0] -= 1.0),
        ("a scale that is 2% off", "q", |_, row| row.iter_mut().for_each(|x| *x *= 1.02)),
        ("a dropped block", "blocks", |_, row| row[0] = -1.0),
    ];
    for name in ["sparse_prefill", "sparse_decode"] {
        notices(&op(name, &format!("{SIZES} kv_heads=2 group=2")), &plants);
    }
    let plants: [Plant; 2] = [
        ("a dropped channel", "keys", drop_last),
        ("a block's last key dropped", "keys", |slot, key| {
            key.iter_mut().for_each(|x| *x *= f32::from(slot % 16 < 15))
        }),
    ];
    for name in ["index_prefill", "index_decode"] {
        notices(&op(name, &format!("{SIZES} heads=4")), &plants);
    }
    let plants: [Plant; 2] = [
        ("a position off by one", "positions", |_, position| position[0] = (position[0] + 1.0) % 100.0),
        ("a key's gain that is 2% off", "gain", |row, gain| gain[40] *= 1.0 + 0.02 * row as f32),
    ];
    notices(&op("index_rope", "tokens=4 heads=2 head_dim=64 rotary_dim=32 positions=100"), &plants);
}

#[test]
fn the_small_ops_cannot_be_slightly_off() {
    let bias: Plant = ("an ignored bias", "bias", |_, bias| bias[0] = 0.0);
    let logits: Plant = ("logits in 16 bits", "logits", |_, row| row.iter_mut().for_each(|x| *x *= 1.0005));
    notices(&op("route", "tokens=4 experts=32 top_k=8 bias=true"), &[bias, logits]);
    notices(&op("rms_norm", "tokens=4 h=1024 scale=1 eps=1e-6"), &[("a 1% gain", "weight", |_, gain| gain[0] *= 1.01)]);
    let windowed = op("attention_decode", "tokens=4 kv_heads=2 group=2 head_dim=64 context=30 window=5 sinks=true");
    notices(&windowed, &[("ignored sinks", "sinks", |_, sinks| sinks.fill(-100.0))]);
    let plants: [Plant; 4] = [
        ("an ignored top-k", "top_k", |_, k| k[0] = 0.0),
        ("an ignored top-p", "top_p", |_, p| p[0] = 1.0),
        ("a temperature that is 20% off", "temperature", |_, t| t[0] *= 1.2),
        ("a fixed random number", "uniform", |_, u| u[0] = 0.5),
    ];
    let sample = op("sample", "tokens=4 vocab=3000");
    let mut inputs = random_inputs(&sample, 1);
    [("temperature", 3.0), ("top_k", 500.0), ("top_p", 0.8)]
        .into_iter()
        .for_each(|(name, value)| change(&mut inputs, name, |_, setting| setting[0] = value));
    notices_in(&sample, inputs, &plants);
    let rope = op("rope", "tokens=4 heads=2 kv_heads=1 d=64 slots=8 positions=100");
    notices(
        &rope,
        &[("a position off by one", "positions", |_, p| p[0] += 1.0), ("no filing", "slots", |_, s| s[0] = -1.0)],
    );
}

#[test]
fn a_verifier_cannot_misjudge_either_distribution() {
    let plants: [Plant; 3] = [
        ("a draft that is 20% sharper", "drafted", |_, row| row.iter_mut().for_each(|x| *x *= 1.2)),
        ("an ignored top-p", "top_p", |_, p| p[0] = 1.0),
        ("a fixed trial", "trial", |_, trial| trial[0] = 0.0),
    ];
    for rule in ["block", "token"] {
        let verify = op("verify", &format!("tokens=64 vocab=3000 rule={rule}"));
        let mut inputs = random_inputs(&verify, 1);
        [("top_p", 0.9), ("trial", 0.95)]
            .into_iter()
            .for_each(|(name, x)| change(&mut inputs, name, |_, it| it[0] = x));
        notices_among(Rows::All, &verify, inputs, &plants);
    }
}

#[test]
fn sums_in_f16_fail() {
    let text = "kernel narrow(a: [4, 512] f16, w: [64, 512] f16, out: mut [4, 64] f16) {
        for _ in tiles(1) {
            var acc: [4, 64] f16 = 0
            for k in range(512 by 16) { acc = f16(acc + a[:, k] @ w[:, k].T) }
            out[:, :] = acc
        }
    }";
    let narrow = Op::from_source(&Source::parse("narrow.tile", text).unwrap(), &Settings::default(), &[]).unwrap();
    let gemm = op("gemm", "m=4 n=64 k=512 format=f16");
    let inputs = random_inputs(&gemm, 1);
    let mismatch = Reference::new(&gemm, &inputs, Rows::All).unwrap().judge(&outputs(&narrow, &inputs)).unwrap_err();
    assert!(
        mismatch.to_string().contains("of 256 elements of `out` [4, 64] are wrong, in rows 0 to 3: ["),
        "{mismatch}"
    );
}

#[test]
fn a_row_outside_the_sample_must_still_be_written() {
    let gemm = op("gemm", "m=100 n=8 k=8");
    let inputs = random_inputs(&gemm, 1);
    let mut found = outputs(&gemm, &inputs);
    change(&mut found, "out", |row, values| values[..usize::from(row == 50)].fill(f32::NAN));
    let mismatch = Reference::new(&gemm, &inputs, Rows::Sample(2)).unwrap().judge(&found).unwrap_err();
    assert_eq!(mismatch.to_string(), "row 50 of `out` holds a NaN, or was not written");
}

#[test]
fn gates_and_scales_cannot_be_slightly_off() {
    let louder: fn(usize, &mut [f32]) = |_, row| row.iter_mut().for_each(|x| *x *= 1.02);
    for norm in ["before", "after", "none"] {
        let settings = format!("tokens=4 groups=2 group_size=64 gate=true weight=true addend=true norm={norm}");
        let plants = ["gate", "weight", "addend"].map(|name| ("an error of 2%", name, louder));
        notices(&op("gated_norm", &settings), &plants);
    }
    let logits: Plant = ("logits in 16 bits", "logits", |_, row| row.iter_mut().for_each(|x| *x *= 1.0005));
    notices(&op("soft_cap", "tokens=4 vocab=64"), &[logits]);
    notices(&op("head_gemm", "m=4 heads=2 n=32 k=512"), &[("a dropped element of K", "a", drop_last)]);
    for (name, settings, input) in [
        ("route", "experts=32 top_k=8 expert_scale=true", "expert_scale"),
        ("rms_norm", "h=64 branch=true residual_scale=true", "residual_scale"),
        ("rms_norm", "h=64 normalize=false", "residual"),
        ("mla_prefill", "heads=2 context=100", "keys"),
        ("moe", "experts=2 top_k=2 hidden=256 intermediate=128 activation=relu2", "w13"),
    ] {
        notices(&op(name, &format!("tokens=4 {settings}")), &[("an error of 2%", input, louder)]);
    }
    let late: Plant = ("a state that is stored too late", "runs", |_, run| run[1] = run[0]);
    notices(&op("mamba2_decode", "tokens=4 heads=2 groups=1 head_dim=8 state_dim=16 runs=true"), &[late]);
}
