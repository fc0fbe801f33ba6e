//! What the small ops of a decoder infer, and what they refuse.

use super::{jit, op, refused, settings, zeros};
use crate::{HostTensor, Op};
use tilewright_device::Device;
use tilewright_ir::Elem;
use tilewright_jit::Choice;

#[test]
fn the_format_comes_from_the_inputs_whichever_type_a_norm_has() {
    for (name, text) in [
        ("rms_norm", "hidden=8"),
        ("rms_norm", "hidden=8 branch=true norm=f32"),
        ("router", "hidden=8 experts=4"),
        ("router", "hidden=8 experts=4 norm=f32"),
        ("index_rope", "heads=2 head_dim=16 projected=f32"),
        ("index_rope", "heads=2 head_dim=16 norm=f32"),
    ] {
        let given = op(name, &format!("{text} tokens=3 format=f16")).unwrap();
        let read: Vec<_> =
            given.tensors().filter(|it| given.inputs().contains(it) || it.name == "residual").cloned().collect();
        assert_eq!(Op::infer(name, &settings(""), &read).unwrap().outputs(), given.outputs(), "{name} {text}");
    }
    refused(op("rms_norm", "tokens=1 hidden=8 norm=i32"), "`norm` is i32, but should be bf16 or f16 or f32");
}

#[test]
fn impossible_settings_are_refused() {
    refused(op("gated_norm", "tokens=1 groups=1 group_size=16385"), "the limit is 16384");
    for cap in ["0", "-1"] {
        refused(op("soft_cap", &format!("tokens=1 vocab=8 cap={cap}")), "`cap` must be a positive number");
    }
    refused(op("head_gemm", "m=1 heads=1 n=8 k=8 kept=-1"), "`kept`");
    refused(op("rope", "tokens=1 heads=1 kv_heads=1 head_dim=8 spare=-1"), "`spare`");
    refused(op("mla_prefill", "tokens=1 heads=2 head_dim=512"), "`value_dim` is 512");
    let scaled = op("rms_norm", "tokens=1 hidden=8 residual_scale=true").unwrap();
    refused(scaled.compile(&jit(&Device::interpreter()), &Choice::Model), "`residual_scale` needs `branch`");
}

#[test]
fn a_head_outside_the_projection_is_refused_by_name() {
    let op = op("rope", "tokens=1 heads=1 kv_heads=1 head_dim=8 value_dim=4 starts=true spare=3").unwrap();
    let device = Device::interpreter();
    let ready = op.compile(&jit(&device), &Choice::Model).unwrap();
    let run = |starts: [i32; 3]| {
        let mut inputs = zeros(&op);
        inputs.insert("starts".into(), HostTensor::from_i32(&[3], &starts));
        ready.run(&device, &inputs)
    };
    assert_eq!(run([0, 15, 19]).unwrap()["q"].elem, Elem::Bf16);
    refused(run([-1, 0, 0]), "`starts[0]` is -1, but should be from 0 to 15");
    refused(run([0, 16, 0]), "`starts[1]` is 16, but should be from 0 to 15");
    refused(run([0, 0, 20]), "`starts[2]` is 20, but should be from 0 to 19");
}
