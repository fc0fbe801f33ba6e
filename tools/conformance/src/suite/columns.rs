//! `columns/*`: ops whose inputs are some of the columns of a wider tensor, as the parts of a fused projection are.

use super::Suite;
use super::case::{Case, reference, within};
use super::strides::Strides;
use crate::rig::{POISON, Rig, Tried, blame};
use tilewright_jit::Choice;
use tilewright_ops::HostTensor;
use tilewright_reference::Rows;

/// An op, its settings, and those of its inputs that are parts of wider rows.
const OPS: [(&str, &str, &[&str]); 11] = [
    ("gated_norm", "groups=3 group_size=64 gate=true weight=true addend=true", &["x", "gate", "addend"]),
    ("head_gemm", "heads=3 n=40 k=32 kept=16", &["a"]),
    ("rope", "heads=2 kv_heads=1 head_dim=32 gain=true", &["qkv"]),
    ("mla_rope", "heads=2 head_dim=80 rotary_dim=16 gain=true", &["latents"]),
    ("index_rope", "heads=2 head_dim=32 rotary_dim=16", &["qk"]),
    ("causal_conv_prefill", "seqs=2 channels=64 width=4", &["x"]),
    ("causal_conv_decode", "channels=64 width=4 runs=true", &["x"]),
    ("gated_delta_prefill", "seqs=2 heads=4 key_heads=2 head_dim=32", &["a", "b"]),
    ("gated_delta_decode", "heads=4 key_heads=2 head_dim=32 runs=true", &["a", "b"]),
    ("mamba2_prefill", "seqs=2 heads=4 groups=2 head_dim=16 state_dim=32", &["dt"]),
    ("mamba2_decode", "heads=4 groups=2 head_dim=16 state_dim=32", &["dt"]),
];

pub(super) fn add(suite: &mut Suite) {
    for (op, settings, names) in OPS {
        for (label, other) in [("aligned", 48), ("unaligned", 3)] {
            let case = Case::new(op, settings).with("tokens=9");
            suite.add(format!("columns/{op}/{label}"), move |rig| check(rig, &case, names, other));
        }
    }
}

fn check(rig: &Rig, case: &Case, names: &[&str], other: usize) -> Tried<String> {
    let dense = case.op()?;
    let strides = Strides::of_columns(&dense, names, other);
    let (op, mut tensors) = (strides.of(&dense)?, case.inputs(&dense, &mut rig.random()));
    let (ready, reference) = (op.compile(rig.jit, &Choice::Best)?, reference(&op, &tensors, Rows::All)?);
    for spec in op.outputs() {
        let poison = HostTensor { elem: spec.elem, shape: spec.shape.clone(), bytes: vec![POISON; spec.bytes()] };
        tensors.entry(spec.name.clone()).or_insert(poison);
    }
    blame(&op, &ready, || Ok(within(reference.judge(&strides.run(rig, &ready, &tensors)?)?)))
}
