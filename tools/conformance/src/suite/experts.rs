//! `moe/*` with biases, an expert map and shared experts.

use super::Suite;
use super::case::{change, reference, within};
use super::moe::moe;
use crate::rig::{Rig, Tried, blame};
use crate::suite::case::Case;
use tilewright_ir::Elem;
use tilewright_jit::Choice;
use tilewright_ops::{HostTensor, HostTensors, Op};
use tilewright_reference::{Rows, ints};

const SIZES: &str = "hidden=72 intermediate=40";
const ALL_OPTIONS: &str = "w13_bias=true w2_bias=true expert_map=true global_experts=60 shared_experts=2";

pub(super) fn add(suite: &mut Suite) {
    suite.case("biases", moe(37, SIZES).with("experts=4 top_k=2 w13_bias=true w2_bias=true format=f16"));
    // A single token skips the sort. The ids -1 and 60 are outside the map, which sends 7 to a shared expert.
    let wide = format!("{} intermediate=40", suite.wide());
    for (label, tokens, sizes) in [("1", 1, SIZES), ("37", 37, SIZES), ("1-wide", 1, &wide)] {
        let case = moe(tokens, sizes).with("experts=42 top_k=6").with(ALL_OPTIONS).edit(|_, inputs, _| {
            change(inputs, "expert_map", |id, local| local[0] = if id == 7 { 40.0 } else { local[0] });
            change(inputs, "topk_ids", |token, ids| {
                (ids[0], ids[1]) = if token % 2 == 0 { (-1.0, 7.0) } else { (60.0, ids[2]) };
            });
        });
        suite.case(&format!("all-options/{label}"), case.runs(3));
    }
    suite.case("only-shared", moe(5, SIZES).with("experts=1 top_k=2 shared_experts=1"));
    suite.add("moe/shards", shards);
    suite.add("moe/shared-expert-scale", shared_scale);
}

fn run(rig: &Rig, op: &Op, inputs: &HostTensors) -> Tried<HostTensors> {
    let ready = op.compile(rig.jit, &Choice::Best)?;
    blame(op, &ready, || rig.run(op, &ready, inputs))
}

/// The inputs with these experts' weights and biases, in this order.
fn with_experts(inputs: &HostTensors, experts: &[usize]) -> HostTensors {
    let mut inputs = inputs.clone();
    for (_, tensor) in inputs.iter_mut().filter(|(name, _)| name.starts_with('w')) {
        let each: Vec<_> = tensor.bytes.chunks(tensor.bytes.len() / tensor.shape[0]).collect();
        tensor.bytes = experts.iter().flat_map(|&expert| each[expert]).copied().collect();
        tensor.shape[0] = experts.len();
    }
    inputs
}

/// Two devices' results must add up to the whole layer's. The two routing weights are powers of two, so sharding adds
/// no rounding.
fn shards(rig: &Rig) -> Tried<String> {
    let layer = moe(37, SIZES).with("top_k=2 w2_bias=true");
    let whole = layer.clone().with("experts=6").edit(|_, inputs, _| {
        change(inputs, "topk_weights", |_, row| row.copy_from_slice(&[0.5, 0.25]));
    });
    let inputs = whole.inputs(&whole.op()?, &mut rig.random());
    let shard = layer.with("experts=3 expert_map=true global_experts=6").op()?;
    let mut total = vec![0.0; 37 * 72];
    for own in [[4, 0, 3], [1, 2, 5]] {
        let mut inputs = with_experts(&inputs, &own);
        let local = |id| own.iter().position(|&it| it == id).map_or(-1, |place| place as i32);
        inputs.insert("expert_map".into(), ints(&[6], (0..6).map(local)));
        total.iter_mut().zip(run(rig, &shard, &inputs)?["out"].to_f32()).for_each(|(total, part)| *total += part);
    }
    let total = [("out".into(), HostTensor::from_f32(Elem::F32, &[37, 72], &total))].into();
    Ok(within(reference(&whole.op()?, &inputs, Rows::All)?.judge(&total)?))
}

/// Routed experts that all give v and a shared one that gives s, after `route` with a scale of 2.5, give 2.5 v + s.
fn shared_scale(rig: &Rig) -> Tried<String> {
    let plain = moe(9, SIZES).with("experts=2 top_k=2").edit(|_, inputs, _| {
        change(inputs, "topk_ids", |_, row| row.copy_from_slice(&[0.0, 1.0]));
        change(inputs, "topk_weights", |_, row| row.copy_from_slice(&[2.5, 1.0]));
    });
    let route = Case::new("route", "tokens=9 experts=4 top_k=3 scoring=sigmoid scale=2.5");
    let (fused, mut random) = (moe(9, SIZES).with("experts=5 top_k=3 shared_experts=1").op()?, rig.random());
    fused.compile(rig.jit, &Choice::Best)?;
    let expected = plain.inputs(&plain.op()?, &mut random);
    let mut inputs = with_experts(&expected, &[0, 0, 0, 0, 1]);
    inputs.extend(run(rig, &route.op()?, &route.inputs(&route.op()?, &mut random))?);
    Ok(within(reference(&plain.op()?, &expected, Rows::All)?.judge(&run(rig, &fused, &inputs)?)?))
}
