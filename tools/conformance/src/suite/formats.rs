//! `gemm/FORMAT/*` and `moe/FORMAT/*`, for the quantised formats.

use super::Suite;
use super::case::{Case, change, reference, settings, within};
use super::moe::{SOME_TOKEN_COUNTS, moe, sweep};
use crate::rig::{Rig, Stop, Tried, blame};
use rand::RngExt;
use tilewright_ir::Elem;
use tilewright_jit::{Choice, Error};
use tilewright_ops::{HostTensor, HostTensors, Op};
use tilewright_reference::{Random, Rows, ints, make_exact};

/// Each format, with what it needs for sizes that are only multiples of 32.
const QUANTIZED: [&str; 7] = ["fp8_block", "mxfp4", "mxfp8", "nvfp4", "int4 group_size=32", "int8", "fp8_channel"];

/// No size is a multiple of 128, and one block of FP8 scales holds both gate and up rows.
const RAGGED: &str = "experts=4 top_k=2 hidden=160 intermediate=224";
const BIASES: &str = "w13_bias=true w2_bias=true";

fn gemm(settings: &str) -> Case {
    Case::new("gemm", settings)
}

pub(super) fn add(suite: &mut Suite) {
    let wide = suite.wide();
    for format in QUANTIZED {
        let name = format.split(' ').next().unwrap_or(format);
        let mut add = |label: &str, case: Case| {
            suite.case(&format!("{name}/{label}"), case.with(&format!("format={format}")).edit(whole_numbers));
        };
        add("edges", moe(37, RAGGED).with(BIASES).with("activation=swiglu_oai").runs(3));
        add("gelu_tanh", moe(9, RAGGED).with("activation=gelu_tanh"));
        add("relu2", moe(37, RAGGED).with(BIASES).with("activation=relu2"));
        add("relu2/one-token", moe(1, RAGGED).with("activation=relu2 shared_experts=1"));
        add("one-token", moe(1, "experts=4 top_k=2 hidden=256 intermediate=128"));
        add("two-tokens-wide", moe(2, "experts=64 top_k=2 intermediate=160").with(wide).with(BIASES));
        suite.case(&format!("{name}/edges"), gemm(&format!("m=67 n=200 k=288 bias=true format={format}")));
        suite.case(&format!("{name}/one-row"), gemm(&format!("m=1 n=264 k=1024 out=f32 format={format}")));
        suite.case(&format!("{name}/every-code"), every_code(format));
    }
    for format in ["mxfp4", "mxfp8"] {
        let native = format!("format={format} activations=native");
        suite.case(&format!("{format}/extreme-scales"), extreme_scales(format));
        suite.case(&format!("{format}/native"), hostile(gemm("m=19 n=72 k=160 out=f32").with(&native)));
        suite.case(&format!("{format}/native"), moe(9, "experts=4 top_k=2 hidden=96 intermediate=160").with(&native));
        for rule in ["even", "ceil"] {
            let (label, native) = (format!("{format}/native-{rule}"), format!("{native}_{rule}"));
            suite.case(&label, peaks(hostile(gemm("m=19 n=72 k=160 out=f32").with(&native))));
            if format == "mxfp4" {
                suite.case(&label, moe(9, "experts=4 top_k=2 hidden=96 intermediate=160").with(&native));
            }
        }
    }
    for format in
        ["mxfp4 activations=native", "mxfp8 activations=native", "mxfp4 activations=mxfp8", "nvfp4 activations=native"]
    {
        // K is whole block-scaled instructions.
        let (label, settings) = (format!("{}/deep", format.replace(" activations=", "/")), format!("format={format}"));
        suite.case(&label, hostile(gemm("m=35 n=72 k=384 out=f32").with(&settings)));
        suite.case(&label, moe(9, "experts=4 top_k=2 hidden=256 intermediate=128").with(&settings));
    }
    suite.case("nvfp4/native", hostile(gemm("m=19 n=72 k=176 out=f32 format=nvfp4 activations=native")));
    suite.case("nvfp4/native", moe(1, "experts=4 top_k=2 hidden=96 intermediate=144 format=nvfp4 activations=native"));
    suite.case("mxfp4/mxfp8", peaks(hostile(gemm("m=19 n=72 k=160 out=f32 format=mxfp4 activations=mxfp8"))));
    for format in ["fp8_block", "fp8_channel"] {
        let (label, settings) = (format!("{format}/fnuz"), format!("format={format} fnuz=1"));
        suite.case(&label, moe(37, RAGGED).with(BIASES).with(&settings).edit(whole_numbers));
        suite.case(&label, hostile(gemm("m=67 n=200 k=288 bias=true").with(&settings)));
        suite.case(&format!("{label}/given-codes"), gemm("m=3 n=264 k=512 a_scale=true").with(&settings));
    }
    suite.add("moe/mxfp4/nan-token", |rig| {
        moe(37, RAGGED).with(BIASES).with("activation=swiglu_oai format=mxfp4").check_isolation(rig, "x", 5)
    });
    for (label, count) in [("one-second-scale", 1), ("a-second-scale-each", 4)] {
        suite.add(format!("moe/nvfp4/{label}"), move |rig| second_scales(rig, count, "activation=swiglu_oai"));
        suite.add(format!("moe/nvfp4/relu2/{label}"), move |rig| second_scales(rig, count, "activation=relu2"));
    }
    fp8(suite);
    int4(suite);
    row_scales(suite);
}

fn int4(suite: &mut Suite) {
    let wide = suite.wide();
    for (label, case) in [
        ("zero-points", gemm("m=67 n=200 k=384 w_zero=true bias=true")),
        ("f16", gemm("m=9 n=131 k=192 w_zero=true group_size=64 dtype=f16")),
        ("one-group", gemm("m=20 n=72 k=480 w_zero=true group_size=480")),
        ("odd-groups", gemm("m=20 n=72 k=480 group_size=96")),
        ("zero-points", moe(37, "experts=4 top_k=2 hidden=256 intermediate=128 w13_zero=true w2_zero=true")),
        ("relu2/zero-points", moe(9, "experts=4 top_k=2 hidden=256 intermediate=128 w13_zero=true activation=relu2")),
        ("one-token-wide", moe(1, "experts=4 top_k=2 intermediate=64 group_size=32 w2_zero=true dtype=f16").with(wide)),
    ] {
        suite.case(&format!("int4/{label}"), case.with("format=int4"));
    }
}

fn row_scales(suite: &mut Suite) {
    for format in ["int8", "fp8_channel"] {
        let setting = format!("format={format}");
        for (label, case) in [
            ("given-scales", gemm("m=131 n=264 k=400 a_scale=true")),
            ("unaligned-f16", gemm("m=9 n=131 k=141 bias=true dtype=f16")),
            ("hostile-tokens", hostile(gemm("m=67 n=200 k=288 bias=true"))),
            ("long-rows", gemm("m=3 n=24 k=8300")),
            ("zero-k", gemm("m=5 n=24 k=0")),
            ("unaligned-f16", moe(21, "experts=5 top_k=3 hidden=141 intermediate=75 dtype=f16")),
        ] {
            suite.case(&format!("{format}/{label}"), case.with(&setting));
        }
        suite.add(format!("moe/{format}/nan-token"), move |rig| {
            moe(37, RAGGED).with(&setting).check_isolation(rig, "x", 5)
        });
    }
}

fn fp8(suite: &mut Suite) {
    const FP8: &str = "format=fp8_block";
    for (label, case) in [
        ("given-scales", gemm("m=131 n=264 k=400 a_scale=true")),
        ("unaligned-f16", gemm("m=9 n=131 k=141 bias=true dtype=f16")),
        ("hostile-tokens", hostile(gemm("m=67 n=200 k=288 bias=true"))),
        ("zero-m", gemm("m=0 n=264 k=1024 out=f32")),
        ("zero-k", gemm("m=5 n=24 k=0")),
        ("unaligned-f16", moe(21, "experts=5 top_k=3 hidden=141 intermediate=75 dtype=f16").edit(whole_numbers)),
        ("two-tokens", moe(2, "experts=40 top_k=2 hidden=128 intermediate=48").edit(whole_numbers)),
        ("normal-numbers", moe(37, RAGGED)),
    ] {
        suite.case(&format!("fp8_block/{label}"), case.with(FP8));
    }
    suite.add("gemm/fp8_block/nan-token", |rig| {
        gemm("m=67 n=200 k=288 bias=true").with(FP8).check_isolation(rig, "a", 64)
    });
    suite.add("moe/fp8_block/nan-token", |rig| moe(37, RAGGED).with(FP8).check_isolation(rig, "x", 5));
    suite.add("gemm/fp8_block/one-step-of-two-blocks", two_blocks);
    if suite.gpu.as_ref().is_some_and(|gpu| gpu.has_async_mma()) {
        // Both strips have one scale, and start from zero.
        let case = gemm("m=8 n=256 k=256 format=fp8_block a_scale=true");
        suite.case("fp8_block/twin-strips", case.schedule("BM=8,BN=128,BK=256,warps=4,swap=1,lag=0,split=1"));
    }
    let layer = moe(600, "experts=8 top_k=2").with(FP8).edit(whole_numbers);
    if suite.slow {
        let layer = layer.with("hidden=128 intermediate=32");
        suite.add("moe/fp8_block/some-token-counts", move |rig| sweep(rig, &layer, &SOME_TOKEN_COUNTS));
        return;
    }
    let layer = layer.with("hidden=256 intermediate=256");
    suite.add("moe/fp8_block/every-token-count", move |rig| sweep(rig, &layer, &Vec::from_iter(0..=600)));
    suite.add("moe/fp8_block/large-offsets", far_expert);
    // More tiles than any device has SMs, so that the scales' multistage buffers wrap around between tiles.
    for format in [FP8, "format=mxfp4"] {
        let label = format!("{}/many-tiles", &format["format=".len()..]);
        suite.case(&label, gemm("m=2500 n=2056 k=384").with(format).sample(48));
        let layer = moe(700, "experts=16 top_k=4 hidden=1024 intermediate=256");
        suite.case(&label, layer.with(format).edit(whole_numbers).sample(12));
    }
}

pub(crate) fn whole_numbers(op: &Op, inputs: &mut HostTensors, random: &mut Random) {
    inputs.iter_mut().for_each(|(name, tensor)| _ = make_exact(op, name, tensor, random.random()));
}

/// Sets each byte of a matrix from its row, its column and itself.
fn change_bytes(inputs: &mut HostTensors, name: &str, mut byte: impl FnMut(usize, usize, u8) -> u8) {
    let Some(tensor) = inputs.get_mut(name) else { panic!("there is no input `{name}`") };
    let width = tensor.shape[tensor.shape.len() - 1];
    tensor.bytes.iter_mut().enumerate().for_each(|(i, old)| *old = byte(i / width, i % width, *old));
}

/// `a` is the identity, so each output is one decoded weight.
fn every_code(format: &str) -> Case {
    gemm(&format!("m=64 n=256 k=64 out=f32 format={format}")).edit(|_, inputs, _| {
        change(inputs, "a", |m, row| row.iter_mut().enumerate().for_each(|(k, x)| *x = f32::from(m == k)));
        // A NaN would mask the rest of its row, so only two rows keep their NaN codes.
        let has_nans = inputs["w"].elem == Elem::E4m3;
        change_bytes(inputs, "w", |n, k, _| match (n + 9 * k) as u8 {
            0x7f | 0xff if has_nans && k > 0 => 0,
            byte => byte,
        });
        match inputs["w_scale"].elem {
            Elem::E4m3 => change_bytes(inputs, "w_scale", |n, group, _| (n + 64 * group) as u8),
            Elem::U8 => change_bytes(inputs, "w_scale", |n, group, _| (n + group).clamp(16, 240) as u8),
            _ => {}
        }
    })
}

/// The E8M0 bytes 0, 1, 254 and 255. Each token is non-zero in only one scale group, with values that bring the sum
/// back into range.
fn extreme_scales(format: &str) -> Case {
    const SCALES: [(u8, i32); 4] = [(0, 100), (1, 100), (254, -100), (127, 0)];
    gemm(&format!("m=8 n=40 k=128 out=f32 format={format}")).edit(|_, inputs, _| {
        change(inputs, "a", |m, row| {
            let factor = |k: usize| if k / 32 == m % 4 { 2f32.powi(SCALES[m % 4].1) } else { 0.0 };
            row.iter_mut().enumerate().for_each(|(k, x)| *x *= factor(k));
        });
        change_bytes(inputs, "w_scale", |n, group, _| if (n, group) == (5, 3) { 255 } else { SCALES[group].0 });
        // Codes below 2, which the largest scale does not take past the largest `bf16`.
        let (group, small) = if inputs["w"].elem == Elem::U8 { (16, 0xbb) } else { (32, 0xbf) };
        change_bytes(inputs, "w", |_, k, byte| if k / group == 2 { byte & small } else { byte });
    })
}

/// Tokens that stress a quantiser: zeros, an infinity, huge, tiny, one outlier, and the ties of e4m3 and E2M1.
fn hostile(case: Case) -> Case {
    case.edit(|_, inputs, _| {
        change(inputs, "a", |token, row| match token {
            0 => row.fill(0.0),
            1 => row[40] = f32::NEG_INFINITY,
            2 => row.iter_mut().for_each(|x| *x *= 1e30),
            3 => row.iter_mut().for_each(|x| *x *= 1e-11),
            4 => row[3] = 3000.0,
            5 => row.iter_mut().enumerate().for_each(|(k, x)| *x = (k % 32) as f32 / 4.0),
            _ => {}
        });
    })
}

/// Tokens whose block maxima lie on both sides of each point where a rule doubles the scale: just past a power of two,
/// and at the last tie of E2M1 and of e4m3.
fn peaks(case: Case) -> Case {
    const PEAKS: [f32; 6] = [8.0, 8.0625, 13.9375, 14.0, 15.4375, 15.5];
    case.edit(|_, inputs, _| {
        change(inputs, "a", |token, row| {
            if let Some(&peak) = token.checked_sub(8).and_then(|index| PEAKS.get(index)) {
                row.iter_mut().skip(token).step_by(32).zip([peak, -peak].iter().cycle()).for_each(|(x, to)| *x = *to);
            }
        });
    })
}

/// A step of 256 spans two blocks of scales: 128 × 1 × 1 + 128 × 2 × 4.
fn two_blocks(rig: &Rig) -> Tried<String> {
    let op = gemm("m=16 n=128 k=256 format=fp8_block a_scale=true").op()?;
    let ready = match op.compile(rig.jit, &Choice::parse("BK=256")?) {
        Err(Error::Refused(_)) => return Ok("the schedule is refused".into()),
        ready => ready?,
    };
    let values = [("a", &[1.0][..]), ("w", &[1.0]), ("a_scale", &[1.0, 2.0]), ("w_scale", &[1.0, 4.0])];
    let mut inputs = tilewright_reference::random_inputs(&op, 0);
    for (name, pattern) in values {
        change(&mut inputs, name, |_, row| row.copy_from_slice(&pattern.repeat(row.len() / pattern.len())));
    }
    blame(&op, &ready, || match rig.run(&op, &ready, &inputs)?["out"].to_f32().into_iter().find(|&it| it != 1152.0) {
        Some(found) => Err(Stop::Failed(format!("`out` holds {found}, not 1152"))),
        None => Ok(within(0.0)),
    })
}

/// NVFP4's second scales, in the shapes that can only be inferred from tensors and not set.
fn second_scales(rig: &Rig, count: usize, activation: &str) -> Tried<String> {
    let case = moe(37, RAGGED).with(BIASES).with(activation).with("format=nvfp4");
    let mut inputs = case.inputs(&case.op()?, &mut rig.random());
    for (_, tensor) in inputs.iter_mut().filter(|(name, _)| name.ends_with("_scale_2")) {
        *tensor = HostTensor::from_f32(Elem::F32, &[count], &tensor.to_f32()[..count]);
    }
    let specs: Vec<_> = inputs.iter().map(|(name, tensor)| tensor.spec(name)).collect();
    let op = Op::infer("moe", &settings(activation)?, &specs)?;
    let (ready, reference) = (op.compile(rig.jit, &Choice::Best)?, reference(&op, &inputs, Rows::All)?);
    blame(&op, &ready, || Ok(within(reference.judge(&rig.run(&op, &ready, &inputs)?)?)))
}

/// Expert 128 of 129 starts at element 2³¹ of `w13`, and must give the same result as on its own. The other experts are
/// never written, so on the CPU they take no physical memory.
fn far_expert(rig: &Rig) -> Tried<String> {
    const LAYER: &str = "top_k=1 hidden=4096 intermediate=2048 format=fp8_block";
    if rig.jit.device().is_none_or(|device| device.info().memory_bytes < 4 << 30) {
        return Err(Stop::Skipped("it needs a device with 4 GiB".into()));
    }
    // One token skips the sort, and three do not.
    let compile = |tokens| Ok(moe(tokens, LAYER).with("experts=129").op()?.compile(rig.jit, &Choice::Best)?);
    let compiled = [1, 3].into_iter().map(compile).collect::<Tried<Vec<_>>>()?;
    let alone = moe(3, LAYER).with("experts=1").edit(whole_numbers);
    let mut inputs = alone.inputs(&alone.op()?, &mut rig.random());
    let reference = reference(&alone.op()?, &inputs, Rows::All)?;
    inputs.insert("topk_ids".into(), ints(&[3, 1], [128; 3]));

    let (device, mut worst) = (rig.device(), 0.0);
    for ready in &compiled {
        let (op, mut tensors) = (ready.op(), Vec::new());
        for spec in op.inputs().iter().chain(op.outputs()) {
            let tensor = device.zeros(spec.elem, &spec.shape)?;
            if let Some(HostTensor { bytes, .. }) = inputs.get(&spec.name) {
                let length = bytes.len().min(spec.bytes());
                tensor.buffer().slice(spec.bytes() - length, length)?.write(&bytes[..length])?;
            }
            tensors.push((spec.name.as_str(), tensor));
        }
        let named: Vec<_> = tensors.iter().map(|(name, tensor)| (*name, tensor)).collect();
        let judged = || {
            device.run(&ready.bind(&named, &device.alloc(ready.scratch_bytes())?)?)?;
            let out = HostTensor::download(named[named.len() - 1].1)?;
            Ok(reference.first(op.tokens() as usize).judge(&[("out".into(), out)].into())?)
        };
        worst = blame(op, ready, judged)?.max(worst);
    }
    Ok(within(worst))
}
