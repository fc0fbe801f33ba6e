//! How quantised formats are recognised, and what they refuse.

use super::{jit, op, refused, settings};
use crate::{Op, TensorSpec};
use tilewright_device::Device;
use tilewright_ir::Elem::{Bf16, E4m3, F16, F32, U8};
use tilewright_jit::{Choice, model};
use tilewright_passes::Target;

const MOE: &str = "tokens=3 experts=4 hidden=160 intermediate=96 top_k=2";

fn shapes(op: &Op, prefix: &str) -> String {
    let own = op.inputs().iter().filter(|spec| spec.name.starts_with(prefix));
    own.map(|spec| format!("{} {spec}", spec.name)).collect::<Vec<_>>().join("; ")
}

/// Infers an op from the tensors of `op`, with those in `changed` replaced.
fn with(op: &Op, changed: &[TensorSpec]) -> crate::Result<Op> {
    let kept = op.inputs().iter().filter(|spec| changed.iter().all(|other| other.name != spec.name));
    Op::infer(op.name(), &settings(""), &kept.chain(changed).cloned().collect::<Vec<_>>())
}

#[test]
fn each_format_has_its_tensors_and_is_inferred_from_them() {
    for (format, w13) in [
        ("fp8_block", "w13 [4, 192, 160] e4m3; w13_scale [4, 2, 2] f32"),
        ("mxfp4", "w13 [4, 192, 80] u8; w13_scale [4, 192, 5] u8"),
        ("mxfp8", "w13 [4, 192, 160] e4m3; w13_scale [4, 192, 5] u8"),
        ("nvfp4", "w13 [4, 192, 80] u8; w13_scale [4, 192, 10] e4m3; w13_scale_2 [4, 2] f32"),
    ] {
        let moe = op("moe", &format!("{MOE} format={}", format.to_uppercase())).unwrap();
        assert_eq!(shapes(&moe, "w13"), w13);
        let key = format!("moe activation=swiglu experts=4 format={format} hidden=160 intermediate=96 top_k=2");
        assert_eq!(with(&moe, &[]).unwrap().key().to_string(), key);
        let gemm = op("gemm", &format!("m=1 n=5 k=64 format={format}")).unwrap();
        assert_eq!(with(&gemm, &[]).unwrap().key().to_string(), format!("gemm format={format} k=64 n=5"));
    }
    let given = op("gemm", "m=2 n=5 k=130 format=fp8_block a_scale=true").unwrap();
    assert_eq!(shapes(&given, "a"), "a [2, 130] e4m3; a_scale [2, 2] f32");
    assert_eq!(with(&given, &[]).unwrap().key().to_string(), "gemm a_scale=true format=fp8_block k=130 n=5");
    let half = op("gemm", "m=2 n=5 k=8 format=fp8_block dtype=f16 batch_invariant=true").unwrap();
    assert_eq!(half.key().to_string(), "gemm batch_invariant=true dtype=f16 format=fp8_block k=8 n=5");
}

#[test]
fn what_fits_no_format_is_named() {
    let spec = TensorSpec::new;
    let gemm = |format: &str| op("gemm", &format!("m=2 n=4 k=64 format={format}")).unwrap();
    refused(with(&gemm("bf16"), &[spec("w", E4m3, &[4, 64])]), "tensor `w_scale` is missing");
    refused(with(&gemm("mxfp4"), &[spec("w_scale", F32, &[4, 2])]), "should be u8 for mxfp4 or e4m3 for nvfp4");
    refused(with(&gemm("mxfp4"), &[spec("w_scale", E4m3, &[4, 4])]), "tensor `w_scale_2` is missing");
    refused(with(&gemm("mxfp4"), &[spec("w", U8, &[4, 64])]), "tensor `w` is [4, 64] u8");
    refused(with(&gemm("mxfp8"), &[spec("a", F16, &[2, 64])]), "tensor `a` is f16, but should be bf16");
    refused(with(&gemm("fp8_block"), &[spec("w_scale", F32, &[3, 1])]), "tensor `w_scale` is [3, 1] f32");
    refused(with(&gemm("fp8_block"), &[spec("a", E4m3, &[2, 64])]), "tensor `a_scale` is missing");
    refused(with(&gemm("fp8_block"), &[spec("a_scale", F32, &[2, 1])]), "tensor `a` is [2, 64] bf16");
    refused(op("gemm", "m=1 n=1 k=48 format=mxfp4"), "tensor `w` has rows of 48 weights");
    refused(op("gemm", "m=1 n=1 k=64 format=nvfp4 activations=native_even"), "needs the format mxfp4 or mxfp8");
    refused(op("rms_norm", "tokens=1 hidden=8 format=mxfp4"), "one of bf16, f16");
    refused(op("moe", &format!("{MOE} shared_experts=5")), "from 0 to the 4 experts");

    let moe = op("moe", &format!("{MOE} format=nvfp4")).unwrap();
    for shape in [&[1][..], &[4], &[4, 2]] {
        assert_eq!(with(&moe, &[spec("w13_scale_2", F32, shape)]).unwrap().key(), moe.key());
    }
    refused(with(&moe, &[spec("w13_scale_2", F32, &[3])]), "tensor `w13_scale_2` is 3 long");
    refused(with(&moe, &[spec("w2_bias", Bf16, &[4, 96])]), "tensor `w2_bias` is [4, 96] bf16");
}

/// NVIDIA's GPUs take the activations of 4-bit weights permuted in runs of 32.
#[test]
fn a_step_that_cuts_a_permuted_run_is_refused_and_searched_past() {
    let ops = [("gemm", "m=7 n=24 k=96"), ("moe", MOE)];
    let ops = ops.map(|(name, sizes)| op(name, &format!("{sizes} format=int4 group_size=32")).unwrap());
    for (op, target) in ops.iter().flat_map(|op| ["sm_90a", "sm_80"].map(|target| (op, target))) {
        let jit = jit(&Device::simulator(Target::gpu_named(target).unwrap(), 4, 0));
        for step in [16, 48] {
            refused(op.compile(&jit, &Choice::Flag(vec![("BK".into(), step)])).map(drop), "a multiple of 32");
        }
        op.compile(&jit, &Choice::Model).unwrap();
        for kernel in op.work(&jit).kernels.iter().filter(|kernel| kernel.is_matrix()) {
            let tried = model::candidates(jit.hardware(), kernel, &[]);
            assert!(!tried.is_empty() && tried.iter().all(|it| it.schedule.params["BK"] % 32 == 0));
        }
    }
    ops[0].compile(&jit(&Device::interpreter()), &Choice::Flag(vec![("BK".into(), 16)])).unwrap();
}
