//! From settings or tensors to a library op.

use super::{jit, op, refused, settings};
use crate::{Op, Settings, TensorSpec};
use tilewright_device::Device;
use tilewright_ir::Elem::{Bf16, F16, F32, I32};
use tilewright_jit::Choice;

const MOE: &str = "experts=4 hidden=32 intermediate=16 top_k=2";

/// Settings for each library op, and its key. Tables hold these keys, so they must not change.
const EXAMPLES: [(&str, &str); 36] = [
    ("n=24 K=32 bias=TRUE out=f32", "gemm bias=true format=bf16 k=32 n=24 out=f32"),
    (MOE, "moe activation=swiglu experts=4 format=bf16 hidden=32 intermediate=16 top_k=2"),
    ("experts=8 top_k=2 groups=2", "route experts=8 groups=2 renormalize=true scoring=softmax top_groups=2 top_k=2"),
    ("vocab=50 hidden=32 format=F16", "embedding format=f16 hidden=32 vocab=50"),
    ("h=32 branch=true", "rms_norm branch=true format=bf16 hidden=32"),
    ("heads=4 kv_heads=2 head_dim=16", "rope format=bf16 head_dim=16 heads=4 kv_heads=2"),
    ("hidden=32", "gather_rows format=bf16 hidden=32"),
    ("vocab=50", "argmax vocab=50"),
    ("vocab=50", "sample vocab=50"),
    ("kv_heads=2 group=2 head_dim=16", "attention_prefill format=bf16 group=2 head_dim=16 kv_heads=2 page=16"),
    (
        "kv_heads=2 group=2 head_dim=16 context=40",
        "attention_decode format=bf16 group=2 head_dim=16 kv_heads=2 page=16",
    ),
    ("n=48 queries=32 keys=8", "mean_squares keys=8 n=48 queries=32"),
    ("", "gather_pages"),
    ("h=32 taps=3", "tap format=bf16 h=32 taps=3"),
    ("block=3 vocab=50 rank=16", "markov block=3 format=bf16 rank=16 vocab=50"),
    ("block=3 vocab=50 rank=16 h=32", "confidence block=3 format=bf16 h=32 rank=16 vocab=50"),
    ("vocab=50", "verify rule=block vocab=50"),
    ("experts=8 hidden=32 weights=f32", "router experts=8 format=bf16 hidden=32 weights=f32"),
    ("heads=2 context=40", "mla_decode format=bf16 head_dim=576 heads=2 kv_heads=1 page=16 value_dim=512"),
    ("heads=2 query_dim=192", "mla_rope format=bf16 head_dim=576 heads=2 query_dim=192 rotary_dim=64"),
    ("heads=2 head_dim=16 rotary_dim=8", "index_rope format=bf16 head_dim=16 heads=2 rotary_dim=8"),
    (
        "heads=2 head_dim=16 top_k=2",
        "index_prefill block=128 format=bf16 head_dim=16 heads=2 init_blocks=0 local_blocks=1 page=16 top_k=2",
    ),
    (
        "heads=2 head_dim=16 top_k=2",
        "index_decode block=128 format=bf16 head_dim=16 heads=2 init_blocks=0 local_blocks=1 page=16 top_k=2",
    ),
    (
        "kv_heads=2 group=2 head_dim=16 top_k=2",
        "sparse_prefill block=128 format=bf16 group=2 head_dim=16 kv_heads=2 order=auto page=16 top_k=2",
    ),
    (
        "kv_heads=2 group=2 head_dim=16 top_k=2",
        "sparse_decode block=128 format=bf16 group=2 head_dim=16 kv_heads=2 page=16 top_k=2",
    ),
    ("heads=4 key_heads=2 head_dim=16", "gated_delta_prefill format=bf16 head_dim=16 heads=4 key_heads=2"),
    ("heads=4 key_heads=2 head_dim=16", "gated_delta_decode format=bf16 head_dim=16 heads=4 key_heads=2"),
    ("heads=4 groups=2 head_dim=8 state_dim=16", "mamba2_prefill format=bf16 groups=2 head_dim=8 heads=4 state_dim=16"),
    ("heads=4 groups=2 head_dim=8 state_dim=16", "mamba2_decode format=bf16 groups=2 head_dim=8 heads=4 state_dim=16"),
    ("channels=8 width=4", "causal_conv_prefill activation=silu channels=8 format=bf16 width=4"),
    ("channels=8 width=4", "causal_conv_decode activation=silu channels=8 format=bf16 width=4"),
    ("heads=2 context=40", "mla_prefill format=bf16 head_dim=576 heads=2 kv_heads=1 page=16 value_dim=512"),
    ("heads=2 n=24 k=16 kept=8", "head_gemm format=bf16 heads=2 k=16 kept=8 n=24"),
    (
        "groups=2 group_size=8 gate=true",
        "gated_norm activation=silu format=bf16 gate=true group_size=8 groups=2 norm=before",
    ),
    ("vocab=50", "soft_cap vocab=50"),
    ("vocab=50", "mask_logits vocab=50"),
];

#[test]
fn every_op_is_the_same_from_settings_as_from_its_tensors_and_runs() {
    let device = Device::interpreter();
    let jit = jit(&device);
    assert_eq!(Op::NAMES.len(), EXAMPLES.len());
    for (name, (text, key)) in Op::NAMES.iter().zip(EXAMPLES) {
        let sample = op(name, &format!("{text} tokens=7")).unwrap();
        for tokens in [0, 3] {
            let op = sample.with_tokens(tokens).unwrap();
            assert_eq!((op.key().to_string(), op.tokens()), (key.into(), tokens));
            let tensors = [op.inputs(), op.outputs()].concat();
            let unseen = if ["route", "mean_squares"].contains(name) { text } else { "" };
            let inferred = Op::infer(name, &settings(unseen), &tensors).unwrap();
            assert_eq!((inferred.key(), inferred.tokens(), inferred.outputs()), (op.key(), tokens, op.outputs()));

            let zeros =
                |spec: &TensorSpec| crate::HostTensor::from_f32(spec.elem, &spec.shape, &vec![0.0; spec.elements()]);
            let mut inputs: crate::HostTensors =
                op.inputs().iter().map(|spec| (spec.name.clone(), zeros(spec))).collect();
            inputs.entry("slots".into()).and_modify(|slots| slots.bytes.fill(0xff));
            let outputs = op.compile(&jit, &Choice::Best).unwrap().run(&device, &inputs).unwrap();
            assert_eq!(outputs.len(), op.outputs().len());
        }
    }
}

#[test]
fn defaults_and_costs() {
    let decode = op("attention_decode", "tokens=2 kv_heads=2 group=4 head_dim=64").unwrap();
    let values = ["scale", "max_pages", "slots", "seqs"].map(|key| decode.setting(key).unwrap());
    assert_eq!(values, ["0.125", "64", "2048", "2"]);
    let gemm = op("GEMM", "m=2 n=3 k=5").unwrap();
    assert_eq!((gemm.flops(), gemm.bytes(), gemm.setting("bias")), (60.0, 62.0, Some("false".into())));
    // One token reads two experts' weights, and no more.
    let moe = op("moe", &format!("{MOE} tokens=1")).unwrap();
    assert_eq!((moe.flops(), moe.bytes()), (6144.0, 6144.0 + 2.0 * 64.0 + 2.0 * 8.0));
}

#[test]
fn bad_settings_are_named() {
    refused(op("gem", ""), "no op `gem`");
    refused(op("missing.tile", ""), "cannot read missing.tile");
    refused(op("gemm", "m=1 n=1"), "needs a value for `k`");
    refused(op("moe", "tokens=1 experts=2 top_k=1 hidden=8"), "needs a value for `intermediate`");
    refused(op("gemm", "m=1 n=1 k=1 q=2"), "no setting `q`");
    refused(op("gemm", "m=1 n=1 k=-1"), "--set k=-1");
    refused(op("gemm", "m=1 n=1 k=99999999999999999999"), "--set k=");
    refused(op("gemm", "m=1 tokens=2 n=1 k=1"), "`m` and `tokens`");
    refused(op("gemm", "m=1 n=1 k=1 format=int3"), "`int3` is not supported");
    refused(op("gemm", "m=1 n=1 k=1 out=i32"), "`out` is i32");
    refused(op("gemm", "m=1 n=1 k=1 bias=maybe"), "`true` or `false`");
    refused(op("gemm", "m=1 n=1000000000 k=1000000000"), "tensor `w`");
    refused(op("moe", &format!("{MOE} tokens=1 activation=relu")), "swiglu_oai");
    refused(op("moe", &format!("{MOE} tokens=1000000000")), "the limit is");
    refused(op("attention_decode", "tokens=1 kv_heads=1 group=1 head_dim=8 page=0"), "`page` must be at least 1");
    refused(Settings::parse(&["m"]), "KEY=VALUE");
    refused(Settings::parse(&["m=1", "M=2"]), "set twice");
}

#[test]
fn bad_tensors_are_named() {
    let spec = TensorSpec::new;
    let gemm = |text, tensors: &[TensorSpec]| Op::infer("gemm", &settings(text), tensors);
    let (a, w) = (spec("a", Bf16, &[2, 8]), spec("w", Bf16, &[4, 8]));
    let with = |more| [a.clone(), w.clone(), more];
    refused(gemm("", &[]), "tensor `a` is missing");
    refused(gemm("", &[spec("w", Bf16, &[4, 9]), a.clone()]), "tensor `w` is [4, 9] bf16");
    refused(gemm("", &[a.clone(), spec("w", F16, &[4, 8])]), "tensor `w` is [4, 8] f16");
    refused(gemm("", &[spec("a", F32, &[2, 8]), w.clone()]), "should be bf16 or f16");
    refused(gemm("", &[spec("a", Bf16, &[16]), w.clone()]), "rank");
    refused(gemm("", &with(spec("w_scale", F32, &[1, 1]))), "no tensor `w_scale`");
    refused(gemm("bias=false", &with(spec("bias", Bf16, &[4]))), "that tensor is given");
    refused(gemm("bias=true", &[a.clone(), w.clone()]), "that tensor is not given");
    refused(gemm("m=3", &[a.clone(), w.clone()]), "tensor `a`");
    refused(gemm("format=f16", &[a, w]), "tensor `a`");

    let tensors = op("moe", &format!("{MOE} tokens=3")).unwrap().inputs().to_vec();
    for wrong in [spec("w13", Bf16, &[4, 33, 32]), spec("topk_ids", F32, &[3, 2]), spec("topk_ids", I32, &[2, 2])] {
        let tensors: Vec<_> =
            tensors.iter().map(|it| if it.name == wrong.name { &wrong } else { it }).cloned().collect();
        refused(Op::infer("moe", &settings(""), &tensors), &format!("tensor `{}` is {wrong}", wrong.name));
    }
    refused(Op::infer("rms_norm", &settings("tokens=1"), &[spec("weight", Bf16, &[8])]), "`residual` is missing");
}
