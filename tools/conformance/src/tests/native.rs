//! The native paths of Ada and Blackwell: their self-test in the scheduled interpreter, and what the cost model makes of them.

use super::assembly::assembling;
use super::{isolated, op};
use crate::runner::in_parallel;
use crate::{Options, run};
use tilewright_codegen::Stage;
use tilewright_device::Device;
use tilewright_jit::{Choice, Jit};
use tilewright_passes::Target;

#[test]
fn the_self_test_and_the_drawn_gemms_pass_in_the_scheduled_interpreter() {
    for name in ["sm_89", "sm_100a", "sm_120a"] {
        let jit = Jit::new(&Device::simulator(Target::gpu_named(name).unwrap(), 4, 0), isolated());
        let is_wanted = |check: &str| check.starts_with("native/") || check.starts_with("drawn/gemm/");
        let report = run(&jit, &Options { small: true, ..Options::default() }, &is_wanted, &|_| {});
        assert!(report.passed(), "{name}: {report}");
    }
}

#[test]
fn a_large_gemm_gets_the_instruction_of_its_format_by_default() {
    let cases = [
        ("sm_89", "format=fp8_block", "m16n8k32.row.col.f32.e4m3.e4m3"),
        ("sm_120a", "", "cp.async.bulk.tensor"),
        ("sm_120a", "format=mxfp8 activations=native", "kind::mxf8f6f4"),
        ("sm_120a", "format=mxfp4 activations=mxfp8", "kind::mxf8f6f4"),
        ("sm_121a", "format=mxfp4 activations=native", "kind::mxf4"),
        ("sm_120a", "format=nvfp4 activations=native", "kind::mxf4nvf4"),
        ("sm_100a", "", "tcgen05.mma.cta_group::2.kind::f16"),
        ("sm_100a", "format=fp8_block", "kind::f8f6f4"),
        ("sm_100a", "format=mxfp8 activations=native", "kind::mxf8f6f4"),
        ("sm_100a", "format=nvfp4 activations=native", "kind::mxf4nvf4"),
    ];
    in_parallel(&cases, |(target, format, instruction)| {
        let jit = assembling(Target::gpu_named(target).unwrap());
        let op = op("gemm", &format!("m=4096 n=4096 k=4096 {format}"));
        let report = op.compile(&jit, &Choice::Model).unwrap().reports().pop().unwrap();
        let text = jit.emit(op.work(&jit).kernels.last().unwrap(), &report.schedule, Stage::Asm).unwrap();
        let has_plain_products = *target == "sm_100a" && text.contains("mma.sync");
        assert!(text.contains(instruction) && !has_plain_products, "{target} {format}: {}", report.schedule);
    });
}
