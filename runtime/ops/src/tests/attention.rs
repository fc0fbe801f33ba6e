//! How the attention ops recognise a cache's format and layout, and what they refuse.

use super::{jit, op, refused, settings};
use crate::{HostTensor, HostTensors, Op};
use tilewright_device::Device;
use tilewright_jit::Choice;

const HEADS: &str = "tokens=3 kv_heads=2 group=2 head_dim=32";

fn zeros(op: &Op) -> HostTensors {
    let inputs = op.inputs().iter();
    inputs.map(|it| (it.name.clone(), HostTensor::from_f32(it.elem, &it.shape, &vec![0.0; it.elements()]))).collect()
}

#[test]
fn a_caches_format_and_channels_are_inferred_from_its_tensors() {
    let narrow = format!("{HEADS} value_dim=16");
    for (name, sizes, told) in [
        ("attention_decode", &*narrow, ""),
        ("attention_prefill", &narrow, "head_major=true page_pitch=40"),
        ("mla_decode", "tokens=3 heads=2", ""),
        ("rope", "tokens=3 heads=2 kv_heads=1 head_dim=32 value_dim=16", ""),
        ("mla_rope", "tokens=3 heads=2", ""),
    ] {
        for format in ["fp8", "nvfp4"] {
            let set = op(name, &format!("{sizes} {told} kv_format={format} k_scale=true")).unwrap();
            let inferred = Op::infer(name, &settings(told), &[set.inputs(), set.outputs()].concat()).unwrap();
            assert_eq!((inferred.key(), &*inferred.key().shape["kv_format"]), (set.key(), format));
            assert_eq!(Op::library_key(&set.key()).unwrap(), set.key());
        }
    }
    let joined = op("attention_decode", &format!("{narrow} joined=true")).unwrap();
    assert_eq!(Op::infer("attention_decode", &settings("joined=true"), joined.inputs()).unwrap().key(), joined.key());
}

#[test]
fn settings_that_cannot_go_together_are_named() {
    let prefill = |more| op("attention_prefill", &format!("{HEADS} {more}"));
    refused(prefill("kv_format=int4"), "`nvfp4`");
    refused(prefill("kv_format=fp8 q8kv4=true"), "needs `kv_format=nvfp4`");
    refused(prefill("kv_format=nvfp4 value_dim=24"), "tensor `values` has heads of 24 channels");
    refused(prefill("kv_format=nvfp4 joined=true"), "`joined=true`");
    refused(prefill("causal=false window=4"), "needs `causal=true`");
    refused(prefill("soft_cap=-1"), "`soft_cap` must be a positive number");
    refused(prefill("head_major=true page_pitch=31"), "a page takes 32 slots");
    refused(prefill("seqs=2 bounds=2"), "one more than the 2 sequences");
    refused(op("mla_decode", "tokens=1 heads=2 head_dim=512"), "`value_dim` is 512");
    refused(op("mla_rope", "tokens=1 heads=2 query_dim=32"), "`rotary_dim` is 64");
    refused(op("rope", "tokens=1 heads=1 kv_heads=1 head_dim=32 rotary_dim=16 kv_format=nvfp4"), "a multiple of 32");
}

#[test]
fn run_names_a_bound_or_a_page_that_is_out_of_range() {
    let device = Device::interpreter();
    let op = op("attention_prefill", &format!("{HEADS} bounds=3 head_major=true max_pages=1 slots=63")).unwrap();
    let ready = op.compile(&jit(&device), &Choice::Best).unwrap();
    let run = |bounds: [i32; 3], lengths: [i32; 2], page: i32| {
        let mut inputs = zeros(&op);
        inputs.insert("query_bounds".into(), HostTensor::from_i32(&[3], &bounds));
        inputs.insert("lengths".into(), HostTensor::from_i32(&[2], &lengths));
        inputs.insert("pages".into(), HostTensor::from_i32(&[2, 1], &[0, page]));
        ready.run(&device, &inputs).map(drop)
    };
    // The second head of page 1 lacks its last slot.
    run([0, 2, 3], [2, 15], 1).unwrap();
    refused(run([0, 2, 3], [2, 16], 1), "`pages[1, 0]` is 1");
    refused(run([0, 2, 1], [2, 15], 1), "`query_bounds[2]` is 1");
    refused(run([0, 2, 4], [2, 15], 1), "`query_bounds[2]` is 4");
    refused(run([0, 2, 3], [1, 15], 1), "`lengths[0]` is 1");
}

#[test]
fn run_refuses_sequences_that_share_rows() {
    let device = Device::interpreter();
    let op = op("attention_prefill", &format!("{HEADS} seqs=2 max_pages=1")).unwrap();
    let ready = op.compile(&jit(&device), &Choice::Best).unwrap();
    let run = |starts: [i32; 2], counts: [i32; 2]| {
        let mut inputs = zeros(&op);
        inputs.insert("query_starts".into(), HostTensor::from_i32(&[2], &starts));
        inputs.insert("query_counts".into(), HostTensor::from_i32(&[2], &counts));
        inputs.insert("lengths".into(), HostTensor::from_i32(&[2], &[4, 4]));
        ready.run(&device, &inputs).map(drop)
    };
    run([1, 0], [2, 1]).unwrap();
    run([0, 1], [3, 0]).unwrap();
    refused(run([1, 0], [2, 2]), "`query_starts[0]` is 1");
}
