//! `invariant/*`: with `batch_invariant=true`, a token has the same bits alone and in any batch.

use super::Suite;
use super::case::{Case, change, reference, same_bits, within};
use crate::rig::{Rig, Tried, blame};
use tilewright_jit::Choice;
use tilewright_ops::{HostTensors, Op, Ready, TensorSpec};
use tilewright_reference::{Random, Rows, ints};

const LARGEST: u32 = 513;
const SMALLER: [u32; 4] = [64, 17, 2, 1];

pub(super) fn add(suite: &mut Suite) {
    let (k, layer) =
        if suite.slow { (1024, "hidden=512 intermediate=32") } else { (4096, "hidden=1024 intermediate=512") };
    // Few tiles and a long K are the case in which a schedule would choose split-K.
    for format in ["bf16", "fp8_block"] {
        let case = Case::new("gemm", &format!("n=64 k={k} out=f32 format={format}"));
        suite.add(format!("invariant/gemm/{format}"), move |rig| check(rig, &case, true));
    }
    for format in ["bf16", "fp8_block", "mxfp4"] {
        let case = Case::new("moe", &format!("experts=4 top_k=2 {layer} format={format}")).edit(cancelling);
        suite.add(format!("invariant/moe/{format}"), move |rig| check(rig, &case, true));
    }
    let router = Case::new("router", "experts=32 hidden=512");
    suite.add("invariant/router", move |rig| check(rig, &router, true));
    for op in ["attention_prefill", "attention_decode"] {
        suite.add(format!("invariant/{op}"), move |rig| check(rig, &attention(op), true));
    }
    for (label, case) in [
        ("attention_decode/nvfp4", attention("attention_decode").with("kv_format=nvfp4")),
        ("gated_norm", Case::new("gated_norm", "groups=3 group_size=520 norm=after gate=true weight=true format=f16")),
        ("head_gemm", Case::new("head_gemm", "heads=2 n=32 k=512 kept=8").edit(cancelling_heads)),
        ("mla_prefill", attention("mla_prefill").with("value_dim=16 lse=true")),
        ("mla_decode", attention("mla_decode").with("value_dim=16")),
        // `lse` is not rounded to 16 bits, and so shows the order of the softmax's sum.
        (
            "attention_prefill/lse",
            Case::new(
                "attention_prefill",
                "kv_heads=8 group=4 head_dim=128 lse=true context=513 max_pages=38 slots=1024",
            ),
        ),
        (
            "mla_decode/wide",
            Case::new("mla_decode", "group=2 head_dim=576 context=80 max_pages=38 slots=1024 lse=true"),
        ),
    ] {
        suite.add(format!("invariant/{label}"), move |rig| check(rig, &case, true));
    }
    for (label, settings) in [
        ("narrow", "heads=5 head_dim=80 value_dim=64"),
        ("wide", "heads=4"),
        ("fp8", "heads=4 kv_format=fp8 k_scale=true"),
    ] {
        suite.add(format!("invariant/mla_prefill/as-decode/{label}"), move |rig| check_phases(rig, settings));
    }
    // Every token is padding, so that all batches leave the same cache. `rows` has what would be written.
    let rope = Case::new("mla_rope", "heads=2 gain=true rows=true slots=1 positions=64");
    let rope = rope.edit(|_, inputs, _| change(inputs, "slots", |_, slot| slot[0] = -1.0));
    suite.add("invariant/mla_rope", move |rig| check(rig, &rope, true));
    for op in ["index_prefill", "index_decode", "sparse_prefill", "sparse_decode"] {
        let heads = if op.starts_with("index") { "heads=2" } else { "kv_heads=1 group=2" };
        let case = Case::new(op, "head_dim=32 block=64 top_k=3 context=600 max_pages=38 slots=1024").with(heads);
        suite.add(format!("invariant/{op}"), move |rig| check(rig, &case, true));
    }
}

/// In decode, each token is its own sequence. In prefill, the tokens are the last positions of one sequence.
fn attention(op: &'static str) -> Case {
    Case::new(op, "kv_heads=1 group=2 head_dim=32 context=600 max_pages=38 slots=1024")
}

/// Makes the first and last quarters of each sum huge and opposite, so that its order shows even in `bf16`.
fn cancelling(_: &Op, inputs: &mut HostTensors, _: &mut Random) {
    change(inputs, "x", |_, row| {
        let quarter = row.len() / 4;
        (0..quarter).for_each(|k| (row[k], row[3 * quarter + k]) = (row[k] * 16384.0, row[k] * -16384.0));
    });
    for (_, tensor) in inputs.iter_mut().filter(|(name, _)| name.starts_with("w13")) {
        let quarter = tensor.shape[2] * tensor.elem.bytes() as usize / 4;
        tensor.bytes.chunks_mut(4 * quarter).for_each(|row| row.copy_within(..quarter, 3 * quarter));
    }
}

/// The same for `head_gemm`, whose heads have 512 channels that are multiplied and 8 that are not.
fn cancelling_heads(_: &Op, inputs: &mut HostTensors, _: &mut Random) {
    change(inputs, "a", |_, row| {
        for head in row.chunks_mut(520) {
            (0..128).for_each(|k| (head[k], head[384 + k]) = (head[k] * 16384.0, head[k] * -16384.0));
        }
    });
    change(inputs, "w", |_, head| head.chunks_mut(512).for_each(|row| row.copy_within(..128, 384)));
}

/// Each query of a chunk of `mla_prefill` must have the bits that `mla_decode` gives it as a sequence of its own.
fn check_phases(rig: &Rig, settings: &str) -> Tried<String> {
    const QUERIES: i32 = 21;
    const LENGTH: i32 = 75;
    let sizes = format!("tokens={QUERIES} context={LENGTH} max_pages=5 slots=80 lse=true batch_invariant=true");
    let [prefill, decode] = ["mla_prefill", "mla_decode"].map(|op| Case::new(op, settings).with(&sizes));
    let (chunk, steps) =
        (prefill.op()?.compile(rig.jit, &Choice::Best)?, decode.op()?.compile(rig.jit, &Choice::Best)?);
    let mut inputs = prefill.inputs(chunk.op(), &mut rig.random());
    let whole = blame(chunk.op(), &chunk, || rig.run(chunk.op(), &chunk, &inputs))?;
    let share = reference(chunk.op(), &inputs, Rows::Sample(4))?.judge(&whole)?;
    inputs.insert("pages".into(), ints(&[QUERIES as usize, 5], inputs["pages"].to_i32().repeat(QUERIES as usize)));
    inputs.insert("lengths".into(), ints(&[QUERIES as usize], LENGTH - QUERIES + 1..=LENGTH));
    blame(steps.op(), &steps, || same_bits(&whole, &rig.run(steps.op(), &steps, &inputs)?, "from those of prefill"))?;
    Ok(format!("{}, the same bits in decode", within(share)))
}

/// Drops the front of each tensor to fit its spec, so that the remaining tokens change their positions.
fn last(tensors: &HostTensors, specs: &[TensorSpec]) -> HostTensors {
    let cut = |spec: &TensorSpec| {
        let mut tensor = tensors[&spec.name].clone();
        tensor.bytes.drain(..tensor.bytes.len() - spec.bytes());
        tensor.shape.clone_from(&spec.shape);
        (spec.name.clone(), tensor)
    };
    specs.iter().map(cut).collect()
}

fn check(rig: &Rig, case: &Case, is_invariant: bool) -> Tried<String> {
    let largest = case.clone().with(&format!("tokens={LARGEST} batch_invariant={is_invariant}")).op()?;
    let compile = |tokens| Ok(largest.with_tokens(tokens)?.compile(rig.jit, &Choice::Best)?);
    let (first, others) = (compile(LARGEST)?, SMALLER.into_iter().map(compile).collect::<Tried<Vec<Ready>>>()?);
    let inputs = case.inputs(&largest, &mut rig.random());
    let reference = reference(&largest, &inputs, Rows::Sample(4))?;
    let all = blame(&largest, &first, || rig.run(&largest, &first, &inputs))?;
    let share = blame(&largest, &first, || Ok(reference.judge(&all)?))?;
    for ready in &others {
        let op = ready.op();
        let read: Vec<_> =
            op.inputs().iter().chain(op.outputs()).filter(|it| inputs.contains_key(&it.name)).cloned().collect();
        let mut own = last(&inputs, &read);
        own.entry("query_counts".into()).and_modify(|counts| *counts = ints(&[1], [op.tokens() as i32]));
        let when = format!("from those in a batch of {LARGEST}");
        blame(op, ready, || same_bits(&last(&all, op.outputs()), &rig.run(op, ready, &own)?, &when))?;
    }
    Ok(format!("{}, the same bits in {} batches", within(share), 1 + others.len()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rig::Stop;
    use tilewright_device::Device;
    use tilewright_jit::Jit;

    #[test]
    fn decoding_without_the_mode_fails() {
        let device = Device::simulator(tilewright_passes::Target::sm_90a(), 4, 0);
        let (jit, options) = (Jit::new(&device, crate::tests::isolated()), crate::Options::default());
        let turns = std::sync::Mutex::new(());
        let rig = Rig::new(&jit, &device, &options, "", &turns, &|_| {});
        let outcome = check(&rig, &attention("attention_decode"), false);
        assert!(matches!(&outcome, Err(Stop::Failed(why)) if why.starts_with("the bits differ")), "{outcome:?}");
    }
}
