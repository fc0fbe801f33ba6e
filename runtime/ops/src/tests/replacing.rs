//! A user's file in the place of a library op.

use super::{jit, op, refused, zeros};
use crate::{HostTensor, Op, Result, Storage};
use tilewright_device::Device;
use tilewright_ir::Elem;
use tilewright_jit::{Choice, Source};
use tilewright_passes::Target;

/// A hard cap, whose results are not those of the library's `soft_cap`.
const CLAMP: &str = "
dyn TOKENS
kernel clamp_logits(logits: mut [TOKENS, VOCAB] f32, cap: f32) {
    for t in tiles(TOKENS) { logits[t, :] = clamp(logits[t, :], -cap, cap) }
}";

/// `gather_rows` through scratch memory.
const GATHER: &str = "
dyn TOKENS, PICKS
kernel pick(x: [TOKENS, H] bf16, rows: [PICKS] i32, picked: mut [PICKS, H] bf16) {
    for i in tiles(PICKS) { picked[i, :] = x[rows[i], :] }
}
kernel copy(picked: [PICKS, H] bf16, out: mut [PICKS, H] bf16) {
    for i in tiles(PICKS) { out[i, :] = picked[i, :] }
}";

fn replaced(name: &str, settings: &str, text: &str) -> Result<Op> {
    op(name, settings)?.replaced_by(&Source::parse("own.tile", text)?)
}

#[test]
fn a_file_takes_the_sizes_and_settings_of_the_op() {
    let (own, device) = (replaced("soft_cap", "tokens=1 vocab=3 cap=2", CLAMP).unwrap(), Device::cpu());
    assert_eq!((own.name(), own.replaced().map(Op::name)), ("own.tile", Some("soft_cap")));
    let logits = [("logits".into(), HostTensor::from_f32(Elem::F32, &[1, 3], &[-5.0, 1.0, 5.0]))].into();
    let outputs = own.compile(&jit(&device), &Choice::Best).unwrap().run(&device, &logits).unwrap();
    assert_eq!(outputs["logits"].to_f32(), [-2.0, 1.0, 2.0]);
}

#[test]
fn its_kernels_serve_other_sizes_as_those_of_the_op_do() {
    let gather = |sizes: &str| replaced("gather_rows", sizes, GATHER).unwrap();
    for device in [Device::cpu(), Device::simulator(Target::sm_90a(), 2, 0)] {
        let first = gather("tokens=64 picks=64 hidden=2").compile(&jit(&device), &Choice::Best).unwrap();
        let other = gather("tokens=3 picks=1 hidden=2");
        let mut inputs = zeros(&other);
        inputs.insert("x".into(), HostTensor::from_f32(Elem::Bf16, &[3, 2], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]));
        inputs.insert("rows".into(), HostTensor::from_i32(&[1], &[2]));
        assert_eq!(other.reuse(&first).unwrap().run(&device, &inputs).unwrap()["out"].to_f32(), [5.0, 6.0]);
        refused(gather("tokens=3 picks=1 hidden=4").reuse(&first), "cannot run on the kernels of");
        refused(other.replaced().unwrap().reuse(&first), "cannot run on the kernels of");
    }
}

#[test]
fn it_keeps_the_strides_of_the_op() {
    let (device, storage) = (Device::cpu(), Storage { strides: vec![4, 1], starts_aligned: true });
    let wide = op("soft_cap", "tokens=2 vocab=2 cap=2").unwrap().with_storage("logits", storage).unwrap();
    let own = wide.replaced_by(&Source::parse("own.tile", CLAMP).unwrap()).unwrap();
    let whole = HostTensor::from_f32(Elem::F32, &[2, 4], &[9.0; 8]).upload(&device).unwrap();
    let logits = whole.buffer().strided(Elem::F32, &[2, 2], &[4, 1]).unwrap();
    let ready = own.compile(&jit(&device), &Choice::Best).unwrap();
    device.run(&ready.bind(&[("logits", &logits)], &device.alloc(0).unwrap()).unwrap()).unwrap();
    assert_eq!(whole.read::<f32>().unwrap(), [2.0, 2.0, 9.0, 9.0, 2.0, 2.0, 9.0, 9.0]);
}

#[test]
fn a_file_with_another_interface_is_refused() {
    let gather = |from: &str, to: &str| replaced("gather_rows", "tokens=3 hidden=2", &GATHER.replace(from, to));
    refused(gather("x: [", "x: mut ["), "`gather_rows` only reads `x`, so it must not be `mut`");
    refused(gather("rows", "ids"), "takes no tensor `rows`");
    refused(gather("bf16", "f16"), "tensor `x`");
    refused(gather("kernel copy(", "kernel copy(bias: [H] f32, "), "tensor `bias` is missing");
    refused(gather("kernel copy(", "kernel copy(gain: f32, "), "`gain`");
    let reads = GATHER.replace("out: mut [PICKS, H] bf16", "out: [PICKS, H] bf16, own: mut [PICKS, H] bf16");
    let reads = replaced("gather_rows", "tokens=3 hidden=2", &reads.replace("out[i", "own[i"));
    refused(reads, "`gather_rows` writes `out`, so it must be `mut`");
}
