//! What the conformance suite does not see of block-sparse attention: refusals, scratch memory, and how ops agree.

use super::{jit, op, refused};
use crate::{HostTensor, HostTensors, Op, Result, TensorSpec};
use tilewright_device::Device;
use tilewright_jit::{Choice, Jit, Options};
use tilewright_passes::Target;

const HEADS: &str = "kv_heads=1 group=2 head_dim=32 max_pages=20 slots=320";
const M3: &str = "kv_heads=4 group=16 head_dim=128 top_k=16";

/// Runs an op on one sequence with reversed pages. A float depends on its position alone.
fn run(device: &Device, op: &Op, given: &[(&str, &[i32])]) -> Result<Vec<u8>> {
    let tensor = |spec: &TensorSpec| match given.iter().find(|(name, _)| *name == spec.name) {
        Some((_, values)) => HostTensor::from_i32(&spec.shape, values),
        None if spec.name == "pages" => HostTensor::from_i32(&spec.shape, &Vec::from_iter((0..20).rev())),
        None => {
            let noise = (20..).map(|index: usize| (index * index % 1009) as f32 / 1009.0 - 0.45);
            HostTensor::from_f32(spec.elem, &spec.shape, &Vec::from_iter(noise.take(spec.elements())))
        }
    };
    let inputs: HostTensors = op.inputs().iter().map(|spec| (spec.name.clone(), tensor(spec))).collect();
    Ok(op.compile(&jit(device), &Choice::Best)?.run(device, &inputs)?.remove("out").unwrap().bytes)
}

#[test]
fn bad_blocks_and_settings_are_named() {
    let (device, decode) = (Device::interpreter(), op("sparse_decode", &format!("tokens=1 {HEADS} block=64 top_k=3")));
    let with = |blocks: &[i32]| run(&device, decode.as_ref().unwrap(), &[("lengths", &[129]), ("blocks", blocks)]);
    assert!(with(&[2, -1, 0]).is_ok());
    refused(with(&[0, 3, 1]), "`blocks[0, 0, 1]` is 3, but should be -1, or a block from 0 to the token's own, 2");
    refused(with(&[-2, 0, 1]), "`blocks[0, 0, 0]` is -2");
    refused(with(&[1, 0, 1]), "`blocks[0, 0, 2]` is 1");
    refused(with(&[-1; 3]), "`blocks[0, 0]` is all -1");

    let index = |settings: &str| op("index_decode", &format!("tokens=2 heads=2 head_dim=16 top_k=3 {settings}"));
    refused(index("init_blocks=3"), "come to 4, but `top_k` is 3");
    refused(index("local_blocks=0"), "`local_blocks` must be at least 1");
    refused(index("block=0"), "`block` must be at least 1");
    refused(index("round=0"), "`round` must be at least 1");
    refused(index("seqs=3"), "not 2 for 3");
    refused(op("sparse_prefill", &format!("tokens=1 {M3} order=block batch_invariant=true")), "`order=block`");
}

#[test]
fn invariant_prefill_and_decode_agree_with_each_other_and_on_all_blocks_with_dense_attention() {
    for device in [Device::cpu(), Device::simulator(Target::sm_90a(), 4, 0)] {
        let out = |name, settings: &str, given: &[_]| {
            run(&device, &op(name, &format!("{settings} {HEADS} batch_invariant=true")).unwrap(), given).unwrap()
        };
        let decode = |blocks| out("sparse_decode", "tokens=1 top_k=2", &[("lengths", &[201]), ("blocks", blocks)]);
        assert_eq!(decode(&[0, 1]), out("attention_decode", "tokens=1", &[("lengths", &[201])]));
        assert_ne!(decode(&[0, 1]), decode(&[1, -1]));
        // The first query of the chunk is at position 200.
        let blocks = [1, -1].repeat(9);
        let chunk = [("lengths", &[209][..]), ("query_starts", &[0]), ("query_counts", &[9]), ("blocks", &blocks)];
        assert!(out("sparse_prefill", "tokens=9 top_k=2", &chunk).starts_with(&decode(&[1, -1])));
    }
}

#[test]
fn scratch_memory_does_not_grow_with_the_prompt() {
    let jit = jit(&Device::interpreter());
    for context in [1 << 17, 1 << 20] {
        let mib = |name, heads| {
            let op = op(name, &format!("tokens=131072 context={context} {heads}")).unwrap();
            op.compile(&jit, &Choice::Model).unwrap().scratch_bytes() >> 20
        };
        assert_eq!(mib("index_prefill", "heads=4 head_dim=128 top_k=16"), 256);
        assert!((1024..1050).contains(&mib("sparse_prefill", M3)));
    }
}

#[test]
fn prefill_sorts_only_where_tokens_share_blocks() {
    let jit = Jit::for_target(Target::sm_90a(), None, None, Options { isolated: true, ..Options::default() });
    let sorts = |settings: &str| {
        let work = op("sparse_prefill", &format!("{settings} {M3}")).unwrap().work(&jit);
        work.kernels.iter().any(|kernel| kernel.name == "sparse_by_block")
    };
    assert!(
        sorts("tokens=131072") && sorts("tokens=8192 context=1048576") && sorts("tokens=8292 seqs=101 context=65536")
    );
    assert!(!sorts("tokens=8") && !sorts("tokens=256 seqs=64 most_queries=4 context=131072"));
    assert!(!sorts("tokens=131072 batch_invariant=true"));
}
