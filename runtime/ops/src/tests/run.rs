//! Scratch memory, and how much is compiled.

use super::{jit, op, refused};
use crate::{HostTensor, Op, Ready, TensorSpec};
use tilewright_device::{Device, Tensor};
use tilewright_jit::Choice;
use tilewright_passes::Target;

fn moe(experts: usize, top_k: usize, tokens: usize) -> Op {
    op("moe", &format!("experts={experts} top_k={top_k} tokens={tokens} hidden=16 intermediate=8")).unwrap()
}

/// Runs a MoE whose experts all give 1 in each channel, on scratch memory full of NaN. Gives each token's sum.
fn count_experts(device: &Device, ready: &Ready, ids: &[i32]) -> Vec<f32> {
    let tensor = |spec: &TensorSpec| match spec.name.as_str() {
        "topk_ids" => HostTensor::from_i32(&spec.shape, ids),
        // Each gate is 16, where silu is almost the identity.
        "w2" => HostTensor::from_f32(spec.elem, &spec.shape, &vec![1.0 / 2048.0; spec.elements()]),
        _ => HostTensor::from_f32(spec.elem, &spec.shape, &vec![1.0; spec.elements()]),
    };
    let tensors: Vec<_> =
        ready.op().tensors().map(|spec| (&*spec.name, tensor(spec).upload(device).unwrap())).collect();
    let named: Vec<_> = tensors.iter().map(|(name, tensor)| (*name, tensor)).collect();
    let scratch = device.alloc(ready.scratch_bytes()).unwrap();
    scratch.fill(0xff).unwrap();
    device.run(&ready.bind(&named, &scratch).unwrap()).unwrap();
    HostTensor::download(named[5].1).unwrap().to_f32().into_iter().skip(15).step_by(16).collect()
}

#[test]
fn the_worst_routing_fits_in_scratch_memory() {
    for device in [Device::interpreter(), Device::cpu()] {
        let jit = jit(&device);
        // Padding is worst when each expert has one pair more than whole blocks. The second size needs `moe_count`.
        for (tokens, kernels) in [(5 * 9, 4), (5 * 209, 5)] {
            let ready = moe(5, 1, tokens).compile(&jit, &Choice::parse("BM=8").unwrap()).unwrap();
            assert_eq!(ready.kernels().len(), kernels);
            let blocks = ready.scratch().iter().find(|spec| spec.name == "block_expert").unwrap();
            assert_eq!(blocks.shape, [5 * (tokens / 5).div_ceil(8)]);
            let ids: Vec<_> = (0..tokens as i32).map(|token| token % 5).collect();
            assert_eq!(count_experts(&device, &ready, &ids), vec![1.0; tokens]);
        }
    }
}

#[test]
fn a_moe_with_no_valid_expert_gives_zeros() {
    for device in [Device::interpreter(), Device::cpu(), Device::simulator(Target::sm_90a(), 2, 0)] {
        let run = |op: Op, ids: &[i32]| count_experts(&device, &op.compile(&jit(&device), &Choice::Best).unwrap(), ids);
        assert_eq!(run(moe(4, 2, 3), &[0, -1, -1, 4, 3, 3]), [1.0, 0.0, 2.0]);
        assert_eq!(run(moe(4, 3, 1), &[4, 2, -1]), [1.0]);
        assert_eq!(run(moe(0, 1, 2), &[0, 1]), [0.0; 2]);
        assert_eq!(run(moe(4, 0, 2), &[]), [0.0; 2]);
        assert_eq!(run(moe(4, 2, 0), &[]), [0.0; 0]);
    }
}

#[test]
fn six_hundred_token_counts_take_a_few_dozen_kernels() {
    let granite = op("moe", "experts=32 top_k=8 tokens=1 hidden=1024 intermediate=512").unwrap();
    for device in [Device::interpreter(), Device::simulator(Target::sm_90a(), 132, 0)] {
        let jit = jit(&device);
        (0..=600).for_each(|tokens| _ = granite.with_tokens(tokens).unwrap().compile(&jit, &Choice::Best).unwrap());
        assert!(jit.counters().compiled <= 36, "{:?} on {device:?}", jit.counters());
    }
}

#[test]
fn binding_checks_the_tensors_and_the_scratch_memory() {
    let device = Device::interpreter();
    let ready = moe(2, 1, 4).compile(&jit(&device), &Choice::Best).unwrap();
    let zeros = |spec: &TensorSpec| device.zeros(spec.elem, &spec.shape).unwrap();
    let tensors: Vec<_> = ready.op().tensors().chain(ready.scratch()).map(|it| (it.name.as_str(), zeros(it))).collect();
    let all: Vec<(&str, &Tensor)> = tensors.iter().map(|(name, tensor)| (*name, tensor)).collect();
    let (none, scratch) = (device.alloc(0).unwrap(), device.alloc(ready.scratch_bytes()).unwrap());
    assert_eq!(ready.bind(&all, &none).unwrap().len(), 4);
    refused(ready.bind(&all[..6], &none), "bytes of scratch memory");
    refused(ready.bind(&all[1..6], &scratch), "tensor `x` is missing");
    let with_x = |x: Tensor| ready.bind(&[&[("x", &x)], &all[1..6]].concat(), &scratch);
    refused(with_x(all[0].1.reshape(&[16, 4]).unwrap()), "should be [4, 16] bf16");
    refused(with_x(scratch.tensor(all[0].1.elem(), &[4, 16]).unwrap()), "`x` overlaps the scratch memory");
}
