//! `moe/*`.

use super::Suite;
use super::case::{Case, change, reference, same_bits, within};
use crate::rig::{POISON, Rig, Stop, Tried, blame};
use crate::runner::in_parallel;
use std::collections::BTreeSet;
use tilewright_device::Kind;
use tilewright_jit::{Choice, bucket};
use tilewright_ops::{HostTensor, HostTensors, Op, Ready};
use tilewright_reference::{Rows, ints, shape};

const SMALL: &str = "experts=4 top_k=2 hidden=136 intermediate=72";
/// The most kernels that all token counts up to 600 may need together.
const MOST_KERNELS: usize = 48;

pub(super) const SOME_TOKEN_COUNTS: [u32; 7] = [0, 1, 2, 3, 17, 129, 600];

pub(super) fn moe(tokens: u32, settings: &str) -> Case {
    Case::new("moe", &format!("tokens={tokens} {settings}"))
}

pub(super) fn add(suite: &mut Suite) {
    let sizes = if suite.slow { "hidden=64 intermediate=32" } else { "hidden=256 intermediate=128" };
    let layer = moe(600, "experts=8 top_k=2").with(sizes);
    if suite.small {
        suite.add("moe/some-token-counts", move |rig| sweep(rig, &layer, &SOME_TOKEN_COUNTS));
    } else {
        suite.add("moe/every-token-count", move |rig| sweep(rig, &layer, &Vec::from_iter(0..=600)));
    }
    if !suite.slow {
        suite.case("granite", moe(200, "experts=32 top_k=8 hidden=1024 intermediate=512").sample(12));
        suite.case("many-pairs", moe(5000, "experts=24 top_k=6 hidden=64 intermediate=64").sample(400));
        suite.add("moe/large-offsets", large_offsets);
    }
    for activation in ["swiglu", "swiglu_oai", "gelu", "gelu_tanh", "relu2"] {
        // Large enough to reach the clamps of `swiglu_oai`, and the saturated ends of the other activations.
        let loud =
            moe(37, SMALL).edit(|_, inputs, _| change(inputs, "x", |_, row| row.iter_mut().for_each(|x| *x *= 4.0)));
        suite.both(activation, loud.with(&format!("activation={activation}")));
    }
    suite.both("unaligned", moe(21, "experts=5 top_k=3 hidden=45 intermediate=27"));
    suite
        .case("relu2/unaligned", moe(21, "experts=5 top_k=3 hidden=45 intermediate=27 activation=relu2 w13_bias=true"));
    suite.add("moe/relu2/nan-token", |rig| moe(37, SMALL).with("activation=relu2").check_isolation(rig, "x", 5));
    suite.case("one-expert", moe(70, "experts=1 top_k=1 hidden=64 intermediate=8"));
    suite.case("many-experts", moe(5, "experts=257 top_k=8 hidden=32 intermediate=16"));
    suite.case("zero-tokens", moe(0, SMALL));
    suite.case("zero-intermediate", moe(3, "experts=4 top_k=2 hidden=24 intermediate=0"));
    suite.case("zero-hidden", moe(3, "experts=4 top_k=2 hidden=0 intermediate=24"));
    suite.add("moe/nan-token", |rig| moe(37, SMALL).check_isolation(rig, "x", 5));
    suite.case("repeatable", moe(37, SMALL).runs(suite.repeats(100)));
    suite.add("moe/dirty-scratch", dirty_scratch);
    if suite.gpu.as_ref().is_some_and(|gpu| gpu.max_cluster > 1) {
        // Some pairs of neighbouring CTAs have the same expert, and some have different ones.
        let schedule = "BM=16,BN=64,BK=64,warps=4,swap=1,split=1,cluster=2,cluster_axis=0";
        suite.case(
            "shared-weights",
            moe(75, "experts=5 top_k=3 hidden=192 intermediate=128").schedule(schedule).runs(3),
        );
    }

    for (label, ids) in [
        ("negative-ids", &[0, -1, -1, -1, 3, 1][..]),
        ("wild-ids", &[4, 2, i32::MAX, i32::MIN, 1, 1 << 16, -4, 260, 0, -2]),
        ("no-valid-ids", &[-1, 4]),
        ("duplicate-ids", &[2, 2, 1, 3, 0, 0]),
        ("all-to-one-expert", &[3, 3]),
    ] {
        suite.case(label, routed(ids).runs(3));
    }
}

/// Routes by `pattern`, over and over. The weight of an id that names no expert is NaN.
fn routed(pattern: &'static [i32]) -> Case {
    moe(37, SMALL).edit(move |op, inputs, _| {
        let ids = ints(shape(op, "topk_ids"), pattern.iter().copied().cycle().take(37 * 2));
        inputs.insert("topk_ids".into(), ids);
        let mut ids = pattern.iter().cycle();
        change(inputs, "topk_weights", |_, row| {
            row.iter_mut().zip(ids.by_ref()).filter(|(_, id)| !(0..4).contains(*id)).for_each(|(x, _)| *x = f32::NAN);
        });
    })
}

/// The inputs of the first `tokens` tokens.
fn first(inputs: &HostTensors, tokens: usize) -> HostTensors {
    let mut inputs = inputs.clone();
    for (_, tensor) in inputs.iter_mut().filter(|(name, _)| !name.starts_with('w')) {
        tensor.bytes.truncate(tensor.bytes.len() / tensor.shape[0] * tokens);
        tensor.shape[0] = tokens;
    }
    inputs
}

/// A token's result depends on that token alone, so one reference serves every count.
pub(super) fn sweep(rig: &Rig, case: &Case, counts: &[u32]) -> Tried<String> {
    let (jit, largest) = (rig.jit, case.op()?);
    let compile = |&tokens: &u32| -> Tried<(Op, Ready)> {
        let op = largest.with_tokens(tokens)?;
        let ready = op.compile(jit, &Choice::Best)?;
        Ok((op, ready))
    };
    // This fills the cache on all cores.
    in_parallel(&Vec::from_iter(BTreeSet::from_iter(counts.iter().copied().map(bucket))), compile);
    let compiled = counts.iter().map(compile).collect::<Tried<Vec<_>>>()?;

    let inputs = case.inputs(&largest, &mut rig.random());
    let reference = reference(&largest, &inputs, Rows::All)?;
    let (mut kernels, mut worst) = (BTreeSet::new(), 0.0);
    for (op, ready) in &compiled {
        let specs = op.work(jit).kernels.into_iter().zip(ready.reports());
        kernels.extend(specs.map(|(spec, report)| (spec.name, spec.bindings.to_string(), report.schedule)));
        let tokens = op.tokens() as usize;
        let judged = || Ok(reference.first(tokens).judge(&rig.run(op, ready, &first(&inputs, tokens))?)?);
        worst = blame(op, ready, judged)?.max(worst);
    }
    let found = format!("{} token counts with {} kernels", counts.len(), kernels.len());
    if kernels.len() > MOST_KERNELS {
        return Err(Stop::Failed(format!("{found}, and the limit is {MOST_KERNELS}")));
    }
    Ok(format!("{found}, {}", within(worst)))
}

/// One token must give the same result on a fresh workspace, on one that a large batch has just used, and on one full
/// of NaN.
fn dirty_scratch(rig: &Rig) -> Tried<String> {
    let case = moe(512, "experts=8 top_k=2 hidden=64 intermediate=64");
    let (large, mut random) = (case.op()?, rig.random());
    let small = large.with_tokens(1)?;
    let (before, ready) = (large.compile(rig.jit, &Choice::Best)?, small.compile(rig.jit, &Choice::Best)?);
    let (crowd, inputs) = (case.inputs(&large, &mut random), case.inputs(&small, &mut random));
    let device = rig.device();
    let workspace = device.alloc(before.scratch_bytes().max(ready.scratch_bytes()))?;
    let run = |ready: &Ready, inputs: &HostTensors| -> Tried<HostTensors> {
        let tensors = inputs.values().map(|tensor| tensor.upload(device)).collect::<Result<Vec<_>, _>>()?;
        let out = device.zeros(inputs["x"].elem, &inputs["x"].shape)?;
        let named: Vec<_> = inputs.keys().map(String::as_str).zip(&tensors).chain([("out", &out)]).collect();
        device.run(&ready.bind(&named, &workspace)?)?;
        Ok([("out".into(), HostTensor::download(&out)?)].into())
    };
    blame(&small, &ready, || {
        let fresh = run(&ready, &inputs)?;
        let share = reference(&small, &inputs, Rows::All)?.judge(&fresh)?;
        reference(&large, &crowd, Rows::All)?.judge(&run(&before, &crowd)?)?;
        same_bits(&fresh, &run(&ready, &inputs)?, "after a large batch")?;
        workspace.fill(POISON)?;
        same_bits(&fresh, &run(&ready, &inputs)?, "on scratch memory full of NaN").map(|()| within(share))
    })
}

/// The experts' results are more than 2³¹ elements, and the last token's lie at their very end.
fn large_offsets(rig: &Rig) -> Tried<String> {
    let info = rig.jit.device().map(|device| device.info());
    if info.is_none_or(|info| info.kind == Kind::Cpu || info.memory_bytes < 16 << 30) {
        return Err(Stop::Skipped("it needs a GPU with 16 GiB".into()));
    }
    moe(131_073, "experts=8 top_k=8 hidden=2048 intermediate=128").sample(8).check(rig)
}
