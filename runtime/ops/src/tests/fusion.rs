//! Which kernels of a file run as one launch.

use super::{jit, settings};
use crate::{HostTensor, HostTensors, Op};
use tilewright_device::Device;
use tilewright_ir::Elem;
use tilewright_jit::{Choice, Source};
use tilewright_passes::Target;

const FIRST: &str = "
dyn M
tune ROWS in [4]
kernel first(x: [M, 32] f32, middle: mut [M, 32] f32) {
    for m in tiles(M by ROWS) { middle[m, :] = 2 * x[m, :] + 1 }
}";

/// The number of launches on a GPU, after checking that they give the CPU's results.
fn launches(rest: &str) -> usize {
    let source = Source::parse("file.tile", &format!("{FIRST}\n{rest}")).unwrap();
    let op = Op::from_source(&source, &settings("m=10"), &[]).unwrap();
    let x = HostTensor::from_f32(Elem::F32, &[10, 32], &Vec::from_iter((0..320u16).map(f32::from)));
    let inputs = HostTensors::from([("x".into(), x)]);
    let (cpu, gpu) = (Device::cpu(), Device::simulator(Target::sm_90a(), 4, 0));
    let [plain, ready] = [&cpu, &gpu].map(|device| op.compile(&jit(device), &Choice::Best).unwrap());
    assert_eq!(ready.run(&gpu, &inputs).unwrap(), plain.run(&cpu, &inputs).unwrap(), "{rest}");
    let tensors: Vec<_> = op.tensors().map(|it| (it.name.as_str(), gpu.zeros(it.elem, &it.shape).unwrap())).collect();
    let named: Vec<_> = tensors.iter().map(|(name, tensor)| (*name, tensor)).collect();
    ready.bind(&named, &gpu.alloc(0).unwrap()).unwrap().len()
}

fn second(body: &str) -> String {
    format!("kernel second(middle: [M, 32] f32, out: mut [M, 32] f32) {{ {body} }}")
}

#[test]
fn kernels_whose_tiles_own_the_same_rows_are_fused() {
    for value in ["middle[m, :] + 1", "middle[m, 31 - iota(32)]", "middle[m, :] - sum(middle[m, :], 1)[:, None]"] {
        assert_eq!(launches(&second(&format!("for m in tiles(M by ROWS) {{ out[m, :] = {value} }}"))), 1, "{value}");
    }
}

#[test]
fn a_kernel_that_reads_another_tiles_rows_runs_alone() {
    for body in [
        "for m in tiles(M by ROWS) { out[m, :] = middle[span(m.start + 1, ROWS), :] }",
        "for m in tiles(M by ROWS) { out[m, :] = middle[M - 1 - positions(m), :] }",
        "for m in tiles(M by ROWS) { out[m, :] = middle[m, :] - middle[0, :] }",
        "for m in tiles(M by 8) { out[m, :] = middle[m, :] }",
    ] {
        assert_eq!(launches(&second(body)), 2, "{body}");
    }
}

#[test]
fn a_kernel_does_not_move_up_past_one_that_it_depends_on() {
    let reversed = second("for m in tiles(M by ROWS) { out[m, :] = middle[M - 1 - positions(m), :] }");
    let third = |written: &str| {
        format!(
            "{reversed}\nkernel third(x: [M, 32] f32, {written}) {{
                for m in tiles(M by ROWS) {{ last[m, :] = middle[m, :] + x[m, :] }}
            }}"
        )
    };
    assert_eq!(launches(&third("middle: [M, 32] f32, last: mut [M, 32] f32")), 2);
    // This one overwrites what the second reads.
    assert_eq!(launches(&third("middle: mut [M, 32] f32").replace("last[", "middle[")), 3);
}

#[test]
fn a_kernel_that_overwrites_what_two_fused_ones_read_runs_alone() {
    let rest = "
kernel second(x: [M, 32] f32, middle: [M, 32] f32, out: mut [M, 32] f32) {
    for m in tiles(M by ROWS) { out[m, :] = middle[m, :] + x[span(m.start - 4, 4), :] }
}
kernel third(out: [M, 32] f32, x: mut [M, 32] f32) {
    for m in tiles(M by ROWS) { x[m, :] = 2 * out[m, :] }
}";
    assert_eq!(launches(rest), 2);
}
