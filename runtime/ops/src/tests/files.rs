//! Users' files: kernels and tensors.

use super::{jit, refused, settings};
use crate::{HostTensor, HostTensors, Op, read_safetensors, write_safetensors};
use std::fs;
use tilewright_device::Device;
use tilewright_ir::Elem;
use tilewright_jit::{Choice, Source};

const PIPELINE: &str = "
dyn ROWS
const OFFSET = 0
tune WIDTH in [4, 8]
kernel scale(x: [ROWS, N] f32, gain: f32, bias?: [N] f32, middle: mut [ROWS, N] f32) {
    for (r, n) in tiles(ROWS, N by WIDTH) {
        var value = x[r, n] * gain + OFFSET
        if has(bias) { value += bias[n] }
        middle[r, n] = value
    }
}
kernel add(middle: [ROWS, COLUMNS] f32, total: mut [ROWS, KEPT] f32) {
    for (r, n) in tiles(ROWS, COLUMNS by WIDTH) { total[r, n] = total[r, n] + middle[r, n] }
}";

fn tensors(list: &[(&str, &[usize], &[f32])]) -> HostTensors {
    list.iter()
        .map(|(name, shape, values)| (name.to_string(), HostTensor::from_f32(Elem::F32, shape, values)))
        .collect()
}

fn run(text: &str, inputs: &HostTensors) -> crate::Result<Vec<(String, Vec<f32>)>> {
    let (device, specs) = (Device::cpu(), inputs.iter().map(|(name, it)| it.spec(name)).collect::<Vec<_>>());
    let op = Op::from_source(&Source::parse("pipeline.tile", PIPELINE)?, &settings(text), &specs)?;
    let outputs = op.compile(&jit(&device), &Choice::Best)?.run(&device, inputs)?;
    Ok(outputs.into_iter().map(|(name, tensor)| (name, tensor.to_f32())).collect())
}

#[test]
fn a_file_runs_its_kernels_in_order_on_tensors_matched_by_name() {
    let x: (_, &[_], &[_]) = ("x", &[2, 2], &[1.0, 2.0, 3.0, 4.0]);
    let outputs = run("gain=2 offset=1 kept=1", &tensors(&[x])).unwrap();
    assert_eq!(outputs, [("middle".into(), vec![3.0, 5.0, 7.0, 9.0]), ("total".into(), vec![3.0, 7.0])]);
    let given = tensors(&[x, ("bias", &[2], &[10.0, 20.0]), ("total", &[2, 1], &[100.0, 200.0])]);
    assert_eq!(run("gain=1", &given).unwrap()[1].1, [111.0, 213.0]);

    refused(run("gain=2", &tensors(&[x])), "`KEPT`");
    refused(run("kept=1", &tensors(&[x])), "--set gain=");
    refused(run("gain=2 kept=1 columns=3", &tensors(&[x])), "tensor `middle`");
    refused(run("gain=2 kept=1 width=4", &tensors(&[x])), "no setting `width`");
}

#[test]
fn a_file_is_keyed_by_its_name_and_text() {
    let open = |name: &str, text: &str| {
        Op::from_source(&Source::parse(name, text).unwrap(), &settings("tokens=20 n=2 kept=1"), &[]).unwrap()
    };
    let op = open("some/where/pipeline.tile", PIPELINE);
    let key = op.key().to_string();
    assert!(key.starts_with("pipeline.tile@") && key.ends_with(" COLUMNS=2 KEPT=1 N=2 OFFSET=0"), "{key}");
    assert_eq!(open("pipeline.tile", PIPELINE).key(), op.key());
    assert_ne!(open("pipeline.tile", &PIPELINE.replace("* gain", "/ gain")).key(), op.key());
    let work = op.work(&jit(&Device::interpreter()));
    assert_eq!((work.tokens, work.shared), (24, vec!["WIDTH".to_owned()]));
}

#[test]
fn safetensors_files_come_back_as_they_were_written() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("t.safetensors");
    let mut written = tensors(&[("empty", &[0, 3], &[]), ("scalar", &[], &[1.5])]);
    written.insert("ids".into(), HostTensor::from_i32(&[2], &[-1, i32::MAX]));
    written
        .extend([Elem::Bf16, Elem::F16, Elem::U8].map(|it| (it.to_string(), HostTensor::from_f32(it, &[1], &[3.0]))));
    write_safetensors(&path, &written).unwrap();
    let read = read_safetensors(&path).unwrap();
    assert_eq!(read, written);
    assert_eq!((read["ids"].to_i32(), read["f16"].to_f32()), (vec![-1, i32::MAX], vec![3.0]));
    refused(write_safetensors(&folder.path().join("no/t.safetensors"), &written), "cannot write");
    refused(write_safetensors(folder.path(), &written), "cannot write");

    let whole = fs::read(&path).unwrap();
    for damaged in [&[][..], b"plain text, of some length", &whole[..whole.len() - 1]] {
        fs::write(&path, damaged).unwrap();
        refused(read_safetensors(&path), "t.safetensors is not a whole safetensors file");
    }
    let header = br#"{"ids":{"dtype":"F64","shape":[1],"data_offsets":[0,8]}}"#;
    fs::write(&path, [&(header.len() as u64).to_le_bytes()[..], header, &[0; 8]].concat()).unwrap();
    refused(read_safetensors(&path), "tensor `ids` is f64");
    refused(read_safetensors(folder.path()), "cannot read");
}
