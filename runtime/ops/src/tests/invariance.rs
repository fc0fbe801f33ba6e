//! In batch-invariant mode a token has the same bits in any batch.

use super::{jit, op, refused};
use crate::{HostTensor, HostTensors, Op, TensorSpec};
use tilewright_device::Device;
use tilewright_ir::Elem;
use tilewright_jit::Choice;
use tilewright_passes::Target;

/// An element depends on its position alone, so a batch starts with the rows of any smaller one.
fn filled(spec: &TensorSpec) -> HostTensor {
    let noise = |index: usize| (index * index % 1009) as f32 / 1009.0;
    let value = |index| if spec.elem == Elem::I32 { noise(index + 20) * 4.0 } else { noise(index + 20) - 0.45 };
    HostTensor::from_f32(spec.elem, &spec.shape, &(0..spec.elements()).map(value).collect::<Vec<_>>())
}

fn output(device: &Device, op: &Op, given: &[(&str, &[i32])]) -> Vec<u8> {
    let tensor = |spec: &TensorSpec| match given.iter().find(|(name, _)| *name == spec.name) {
        Some((_, values)) => HostTensor::from_i32(&spec.shape, values),
        None => filled(spec),
    };
    let inputs: HostTensors = op.inputs().iter().map(|spec| (spec.name.clone(), tensor(spec))).collect();
    op.compile(&jit(device), &Choice::Best).unwrap().run(device, &inputs).unwrap().remove("out").unwrap().bytes
}

#[test]
fn products_agree_across_batches() {
    let device = Device::cpu();
    for (name, settings) in [
        ("gemm", "n=40 k=1500 out=f32"),
        ("gemm", "n=40 k=700 out=f32 format=fp8_block"),
        ("moe", "experts=4 top_k=2 hidden=600 intermediate=40"),
    ] {
        let run = |tokens| {
            output(&device, &op(name, &format!("{settings} tokens={tokens} batch_invariant=true")).unwrap(), &[])
        };
        let alone = run(1);
        assert!(alone.iter().any(|&byte| byte != 0));
        assert!([17, 513].into_iter().all(|tokens| run(tokens).starts_with(&alone)), "{name} {settings}");
    }
}

#[test]
fn prefill_and_decode_agree() {
    const SIZES: &str = "kv_heads=1 group=2 head_dim=32 max_pages=20 slots=320 batch_invariant=true";
    let pages: Vec<_> = (0..20).rev().collect();
    for device in [Device::cpu(), Device::simulator(Target::sm_90a(), 4, 0)] {
        // The first query of the chunk is at position 200.
        let chunk = [("pages", &pages[..]), ("lengths", &[300]), ("query_starts", &[0]), ("query_counts", &[100])];
        let prefill = output(&device, &op("attention_prefill", &format!("tokens=100 {SIZES}")).unwrap(), &chunk);
        let decode = op("attention_decode", &format!("tokens=1 {SIZES}")).unwrap();
        assert!(prefill.starts_with(&output(&device, &decode, &[("pages", &pages), ("lengths", &[201])])));
    }
}

#[test]
fn a_schedule_cannot_undo_it() {
    let (gemm, jit) = (op("gemm", "m=1 n=8 k=64 batch_invariant=true").unwrap(), jit(&Device::interpreter()));
    refused(gemm.compile(&jit, &Choice::parse("BK=64").unwrap()), "need `BK` to be 512");
    let mut schedule = gemm.compile(&jit, &Choice::Best).unwrap().reports().remove(0).schedule;
    schedule.set("BM", 16).unwrap();
    refused(gemm.compile(&jit, &Choice::Exact(vec![schedule])), "need `BM` to be 4");
    refused(op("attention_decode", "tokens=1 kv_heads=1 group=1 head_dim=8 splits=2 batch_invariant=true"), "`splits`");
}
