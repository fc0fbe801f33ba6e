//! The same checks on every device that this machine has.

use crate::{Device, Error, Kind, Launch, MappedFile, Program, Tensor};
use std::fmt::Debug;
use tilewright_dsl::{Bindings, Module};
use tilewright_ir::Elem;
use tilewright_passes::{Schedule, Target};

const AXPY: &str = "
dyn ROWS
kernel axpy(x: [ROWS, 8] f32, a: f32, y: mut [ROWS, 8] f32) {
    for r in tiles(ROWS) { y[r, :] = a * x[r, :] + y[r, :] }
}";

fn devices() -> Vec<Device> {
    let open = |kind| Device::gpu(kind, 0).inspect_err(|why| eprintln!("skipped on {kind}: {why}")).ok();
    let gpus = [Kind::Cuda, Kind::Hip].into_iter().filter_map(open);
    [Device::cpu(), Device::interpreter(), Device::simulator(Target::sm_90a(), 3, 1)].into_iter().chain(gpus).collect()
}

fn axpy(device: &Device) -> Program {
    let kernel =
        Module::parse("axpy.tile", AXPY).unwrap().specialize("axpy", &Bindings::default(), &[].into()).unwrap();
    if device.interprets() {
        return device.load_ir(kernel, &Schedule::default()).unwrap();
    }
    let compiled =
        tilewright_codegen::compile(kernel, device.target(), &Schedule::default(), device.assembler()).unwrap();
    device.load(&compiled.binary, &compiled.plan).unwrap()
}

fn bind(program: &Program, x: &Tensor, y: &Tensor) -> Result<Launch, Error> {
    program.bind(&[("y", y), ("x", x)], &[("a", 2.0f32.into())])
}

fn counting(rows: usize, step: f32) -> Vec<f32> {
    (0..rows * 8).map(|i| i as f32 * step).collect()
}

fn rows(device: &Device, rows: usize) -> Tensor {
    device.zeros(Elem::F32, &[rows, 8]).unwrap()
}

#[track_caller]
fn refused(result: Result<impl Debug, Error>, expected: &str) {
    let error = result.unwrap_err();
    assert!(error.is_bad_input() && error.to_string().contains(expected), "{error}");
}

#[test]
fn slices_share_memory_and_keep_to_their_range() {
    for device in devices() {
        let buffer = device.alloc(40).unwrap();
        buffer.slice(16, 20).unwrap().fill(7).unwrap();
        buffer.slice(16, 24).unwrap().slice(16, 8).unwrap().write(&[1, 2]).unwrap();
        assert_eq!(buffer.read().unwrap(), [&[0; 16][..], &[7; 16], &[1, 2, 7, 7], &[0; 4]].concat());
        refused(buffer.slice(8, 8), "multiple of 16");
        refused(buffer.slice(32, 9), "do not fit");
        refused(buffer.slice(32, usize::MAX), "do not fit");
        refused(buffer.write(&[0; 41]), "do not fit");
        refused(buffer.tensor(Elem::F32, &[11]), "needs 44 bytes");
        refused(device.zeros(Elem::F32, &[1 << 30; 3]), "larger than the limit");
        refused(rows(&device, 2).reshape(&[15]), "cannot be viewed");
        refused(rows(&device, 2).rows(1..3), "has no rows");
        assert!(!device.alloc(1 << 47).unwrap_err().is_bad_input());
    }
}

#[test]
fn a_copy_within_a_slice_follows_the_launches_before_it() {
    for device in devices() {
        let (x, y) = (rows(&device, 3), rows(&device, 3));
        x.write(&counting(3, 1.0)).unwrap();
        device.run(&[bind(&axpy(&device), &x, &y).unwrap()]).unwrap();
        let slice = y.buffer().slice(32, 64).unwrap();
        for (from, to, len) in [(4, 52, 12), (32, 0, 4), (64, 0, 0)] {
            slice.copy_within(from, to, len).unwrap();
        }
        let mut expected = counting(3, 2.0);
        expected.copy_within(9..12, 21);
        expected[8] = expected[16];
        assert_eq!(y.read::<f32>().unwrap(), expected);
    }
}

#[test]
fn a_copy_within_a_buffer_may_neither_leave_it_nor_overlap() {
    let buffer = Device::cpu().alloc(64).unwrap().slice(16, 32).unwrap();
    for (from, to, len) in [(0, 25, 8), (25, 0, 8), (0, 7, 8), (7, 0, 8), (0, 0, 33), (0, usize::MAX, 2)] {
        let copy = std::panic::AssertUnwindSafe(|| buffer.copy_within(from, to, len));
        assert!(std::panic::catch_unwind(copy).is_err(), "{len} bytes from {from} to {to}");
    }
}

#[test]
fn a_graph_keeps_its_tensors_and_runs_in_order_on_what_they_hold() {
    for device in devices() {
        for count in [0, 1, 37] {
            let (x, z) = (rows(&device, count), rows(&device, count));
            let graph = {
                let (program, y) = (axpy(&device), rows(&device, count));
                device.graph(vec![bind(&program, &x, &y).unwrap(), bind(&program, &y, &z).unwrap()]).unwrap()
            };
            x.write(&counting(count, 1.0)).unwrap();
            device.time(|| graph.run()).unwrap();
            assert_eq!(z.read::<f32>().unwrap(), counting(count, 4.0));
            device.run(graph.launches()).unwrap();
            assert_eq!(z.read::<f32>().unwrap(), counting(count, 12.0));
        }
    }
}

#[test]
fn binding_refuses_whatever_the_plan_does_not_say() {
    for device in devices() {
        let (program, x, y) = (axpy(&device), rows(&device, 4), rows(&device, 4));
        refused(bind(&program, &x, &rows(&device, 5)), "`y` must be [ROWS=4, 8] f32, not [5, 8] f32");
        refused(bind(&program, &x.reshape(&[8, 4]).unwrap(), &y), "tensor `x` must be");
        refused(bind(&program, &x.reshape(&[4, 8, 1]).unwrap(), &y), "tensor `x` must be");
        refused(bind(&program, &x.buffer().tensor(Elem::I32, &[4, 8]).unwrap(), &y), "not [4, 8] i32");
        refused(bind(&program, &x.rows(0..2).unwrap(), &x.rows(1..3).unwrap()), "overlap");
        bind(&program, &x.rows(0..2).unwrap(), &x.rows(2..4).unwrap()).unwrap();
        refused(bind(&program, &rows(&Device::cpu(), 4), &y), "on another device");
        refused(Device::cpu().run(&[bind(&program, &x, &y).unwrap()]), "on another device");
        refused(program.bind(&[("x", &x)], &[]), "tensor `y` is missing");
        refused(program.bind(&[("x", &x), ("x", &y)], &[]), "given twice");
        refused(program.bind(&[("w", &x)], &[]), "no tensor `w`");
        let both = [("x", &x), ("y", &y)];
        refused(program.bind(&both, &[]), "scalar `a` is missing");
        refused(program.bind(&both, &[("a", 2.into())]), "must be f32");
        refused(program.bind(&both, &[("a", 2.0f32.into()), ("ROWS", 9.into())]), "ROWS=9");
    }
}

#[test]
fn a_file_is_copied_from_any_offset_and_may_then_change() {
    for device in devices() {
        for offset in [0, 8, 4, 3] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, [&vec![0; offset], bytemuck::cast_slice(&counting(3, 1.0))].concat()).unwrap();
            let mapped = MappedFile::open(file.path()).unwrap();
            refused(device.copy_file(&mapped, offset..offset + 97), "not in a file");
            let x = device.copy_file(&mapped, offset..offset + 96).unwrap().tensor(Elem::F32, &[3, 8]).unwrap();
            std::fs::write(&file, vec![0; offset + 96]).unwrap();
            let (program, y) = (axpy(&device), rows(&device, 3));
            device.run(&[bind(&program, &x, &y).unwrap()]).unwrap();
            assert_eq!(y.read::<f32>().unwrap(), counting(3, 2.0));
        }
    }
}

#[test]
fn threads_can_share_a_device() {
    for device in devices() {
        let (program, x, y) = (axpy(&device), rows(&device, 9), rows(&device, 9));
        x.write(&counting(9, 1.0)).unwrap();
        let launches = [bind(&program, &x, &y).unwrap()];
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..25).for_each(|_| device.run(&launches).unwrap()));
            }
        });
        assert_eq!(y.read::<f32>().unwrap(), counting(9, 200.0));
    }
}

#[test]
fn a_device_that_is_not_there_is_refused_by_name() {
    refused(Device::named("tpu"), "no device `tpu`");
    refused(Device::gpu(Kind::Cpu, 0), "not a kind of GPU");
    let present = [Kind::Cuda, Kind::Hip].into_iter().find(|&kind| Device::count(kind) > 0);
    assert_eq!(Device::best().unwrap().info().kind, present.unwrap_or(Kind::Cpu));
    for kind in [Kind::Cuda, Kind::Hip] {
        assert!(Device::gpu(kind, Device::count(kind)).unwrap_err().is_bad_input());
    }
}

#[test]
fn a_device_stays_the_same_under_another_target_or_fewer_quirks() {
    let quirks = |device: &Device| device.target().gpu().unwrap().quirks.len();
    let device = Device::simulator(Target::gpu_named("gfx1250").unwrap(), 1, 0);
    let bare = device.without_quirk("single-stage").unwrap();
    assert!(bare.is(&device) && quirks(&bare) + 1 == quirks(&device));
    assert_eq!(bare.with_target("GFX1250").unwrap().target(), device.target());
    refused(device.without_quirk("none-such"), "none-such");
    refused(device.with_target("sm_80"), "cannot run sm_80; its target is gfx1250");
}
