//! What the CPU back end promises besides right values.

use super::harness::{Case, exactly, load, processors, schedule};
use crate::{Assembler, BinaryKind, Compiled, CpuArguments, CpuKernel, Error, Stage, compile, emit, target_named};
use tilewright_dsl::{Bindings, Module, library};
use tilewright_ir::{Kernel, Line, Scalar};
use tilewright_passes::{Launch, Schedule};

fn kernel(source: &str) -> Kernel {
    let module = Module::parse("test.tile", source).unwrap();
    module.specialize("k", &Bindings::default(), &Default::default()).unwrap()
}

fn gemm(settings: &str, schedule: &Schedule) -> Case {
    Case::new(library::module("gemm").unwrap(), "gemm", settings, schedule)
}

fn build(kernel: &Kernel, schedule: &Schedule) -> Result<Compiled, Error> {
    compile(kernel.clone(), &target_named("CPU").unwrap(), schedule, &Assembler::None)
}

fn link(kernel: &Kernel, schedule: &Schedule) -> CpuKernel {
    let compiled = build(kernel, schedule).unwrap();
    CpuKernel::load(&compiled.binary, &compiled.plan.launches[0]).unwrap()
}

fn scratch_bytes(kernel: &Kernel, schedule: &Schedule) -> u64 {
    match build(kernel, schedule).unwrap().plan.launches[..] {
        [Launch::Cpu { scratch_bytes, .. }] => scratch_bytes,
        ref other => panic!("{other:?}"),
    }
}

#[test]
fn a_row_has_the_same_bits_anywhere_in_a_tile_and_beside_any_others() {
    let (m, n, k) = (13, 21, 250);
    for schedule in ["BM=13 BN=21 BK=250", "BM=13 BN=21 BK=50"].map(schedule) {
        let mut case = gemm(&format!("M={m} N={n} K={k} T=f32"), &schedule);
        let row = case.tensors[0][..k].to_vec();
        for processor in processors() {
            let code = load(&case.kernel, &processor, &schedule);
            let mut alone_at = |place: usize| {
                case.tensors[0].fill(f32::NAN.into());
                case.tensors[0][place * k..][..k].copy_from_slice(&row);
                case.executed(&code)[2][place * n..][..n].to_vec()
            };
            let first = alone_at(0);
            assert!(first.iter().all(|sum| sum.to_f32().is_finite()));
            (1..m).for_each(|place| assert_eq!(alone_at(place), first, "row {place} on {}", processor.model));
        }
    }
}

#[test]
fn tiles_are_visited_in_bands() {
    let source = "kernel k(clock: mut [1] i32, when: mut [2, 3, 2] i32) {
        for (s, m, n) in tiles(2, 3, 2) { when[s, m, n] = atomic_add(clock[0], 1) }
    }";
    let code = link(&kernel(source), &schedule("band=2"));
    let (mut clock, mut when) = ([0], [-1; 12]);
    let arguments = CpuArguments::new([clock.as_mut_ptr().cast(), when.as_mut_ptr().cast()], &[]);
    // SAFETY: the arrays have the kernel's shapes.
    unsafe { code.run(&arguments, 0..code.count(&arguments).unwrap()) }.unwrap();
    assert_eq!(when, [0, 2, 1, 3, 4, 5, 6, 8, 7, 9, 10, 11]);
}

#[test]
fn the_count_of_tiles_never_wraps() {
    let source = "kernel k(a: i32, b: i32, out: mut [1] i32) { for (i, _, _, _) in tiles(a, a, a, b) { out[i] = 1 } }";
    let code = link(&kernel(source), &Schedule::default());
    let mut out = [0];
    // SAFETY: the array has the kernel's shape.
    let mut count = |args: [i32; 2]| {
        unsafe { code.count(&CpuArguments::new([out.as_mut_ptr().cast()], &args.map(Scalar::from))) }.unwrap()
    };
    assert_eq!([count([3, 2]), count([-3, -2]), count([1 << 30, 0])], [54, 0, 0]);
    assert!(count([1 << 16, 1 << 16]) > tilewright_ir::MAX_DIM.into());
}

#[test]
fn offsets_pass_four_gibibytes() {
    let source = "kernel k(x: mut [65600, 65536] u8, out: mut [3, 20] u8) {
        for _ in tiles(1) {
            out[0, :] = x[65599, span(0, 20)]
            out[1, :] = x[span(65580, 20), 0]
            out[2, :] = x[65599 - iota(20), 0]
            x[65599, span(1, 20)] = u8(9)
        }
    }";
    // Pages that are never touched take no memory.
    let (mut x, mut out, last) = (vec![0u8; 65_600 << 16], [[0u8; 20]; 3], 65_599 << 16);
    x[last] = 7;
    let code = link(&kernel(source), &Schedule::default());
    // SAFETY: the arrays have the kernel's shapes.
    unsafe { code.run(&CpuArguments::new([x.as_mut_ptr(), out.as_mut_ptr().cast()], &[]), 0..1) }.unwrap();
    assert_eq!([out[0][0], out[1][19], out[2][0], x[last + 20]], [7, 7, 7, 9]);
}

#[test]
fn positions_that_wrap_are_out_of_bounds() {
    let source = "dyn N
    kernel k(x: [N] f32, start: i32, end: i32, y: mut [N] f32, out: mut [40] f32) {
        for _ in tiles(1) {
            out[:] = x[span(start, 40, end)]
            y[span(start, 40, end)] = f32(iota(40))
        }
    }";
    let (module, schedule) = (Module::parse("test.tile", source).unwrap(), Schedule::default());
    let case = |start: i32, end: i32| Case::new(&module, "k", &format!("N=30 start={start} end={end}"), &schedule);
    for processor in processors() {
        let code = load(&case(0, 0).kernel, &processor, &schedule);
        for start in [i32::MIN, -39, -3, 0, 29, i32::MAX - 5] {
            for end in [i32::MIN, -1, 17, i32::MAX] {
                case(start, end).check(&code, &format!("{start}..{end} on {}", processor.model), exactly);
            }
        }
    }
}

#[test]
fn a_decoding_gemm_keeps_only_its_row_and_its_sums() {
    let schedule = schedule("BM=1 BN=64 BK=512");
    let bytes = scratch_bytes(&gemm("M=1 N=64 K=1024", &schedule).kernel, &schedule);
    assert!(bytes <= 4 * (512 + 16 + 64), "{bytes} bytes");
}

#[test]
fn a_long_chain_is_cut_and_updated_in_place() {
    let source = "kernel k(x: mut [256] i32) {
        for _ in tiles(1) {
            var v = x[:]
            for i in unroll(200) { v = v * v + i }
            x[:] = v
        }
    }";
    let case = Case::new(&Module::parse("test.tile", source).unwrap(), "k", "", &Schedule::default());
    assert_eq!(scratch_bytes(&case.kernel, &Schedule::default()), 4 * 256);
    case.check(&link(&case.kernel, &Schedule::default()), "chain", exactly);
}

#[test]
fn carried_tiles_may_swap_and_transpose() {
    let source = "kernel k(x: mut [3, 20, 20] f32) {
        for _ in tiles(1) {
            var (a, b, c) = (x[0, :, :], x[1, :, :], x[2, :, :])
            for _ in range(3) {
                let old = a
                a = b
                b = old
                c = c.T - 2 * c
            }
            x[0, :, :] = a
            x[1, :, :] = b
            x[2, :, :] = c
        }
    }";
    let case = Case::new(&Module::parse("test.tile", source).unwrap(), "k", "", &Schedule::default());
    case.check(&link(&case.kernel, &Schedule::default()), "swap", exactly);
}

#[test]
fn too_much_scratch_is_refused_at_the_line_that_passes_the_limit() {
    let source = "kernel k(x: mut [5, 1024, 1024] f32) { for _ in tiles(1) {
        let (a, b, c, d) = (x[0, :, :], x[1, :, :], x[2, :, :], x[3, :, :])
        let e = x[4, :, :]
        x[0, :, :] = a + b + c + d + e
    } }";
    let Err(Error::Refused(refusal)) = build(&kernel(source), &Schedule::default()) else { panic!("not refused") };
    assert_eq!(refusal.line, Some(Line(3)));
    assert!(
        refusal.reason.contains("20480 KiB of scratch memory") && refusal.reason.contains("16384 KiB"),
        "{refusal}"
    );
}

#[test]
fn too_much_code_is_refused() {
    let source = "kernel k(a: [64, 999] f32, out: mut [64, 64] f32) { for _ in tiles(1) {
        for i in unroll(500) { out[:, :] = a[:, span(i, 64)] @ a[:, span(i, 64)].T }
    } }";
    let Err(Error::Refused(refusal)) = build(&kernel(source), &Schedule::default()) else { panic!("not refused") };
    assert!(refusal.reason.contains("limit of 100000 operations"), "{refusal}");
}

#[test]
fn knobs_for_gpus_are_refused_by_name() {
    let kernel = gemm("M=1 N=1 K=1", &schedule("BM=1 BN=1 BK=1")).kernel;
    for field in ["warps=8", "stages=2", "lag=1", "cluster=2", "cluster_axis=1", "swap=1", "resident=2", "band=0"] {
        let Err(Error::Refused(refusal)) = build(&kernel, &schedule(field)) else { panic!("{field} is accepted") };
        assert!(refusal.reason.contains(&format!("`{}`", field.split('=').next().unwrap())), "{refusal}");
    }
}

#[test]
fn threads_compile_the_same_bytes_and_load_them_at_once() {
    let schedule = schedule("BM=2 BN=8 BK=32");
    let case = gemm("M=3 N=9 K=40", &schedule);
    let work = || (build(&case.kernel, &schedule).unwrap(), link(&case.kernel, &schedule));
    let results = std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(work)).map(|thread| thread.join().unwrap()));
    for (compiled, code) in &results {
        assert_eq!((compiled, compiled.kind), (&results[0].0, BinaryKind::Object));
        assert_eq!(case.executed(code), case.executed(&results[0].1));
    }
}

#[test]
fn what_is_not_the_plans_object_fails_to_load() {
    let schedule = schedule("BM=1 BN=1 BK=1");
    let Compiled { binary, plan, .. } = build(&gemm("M=1 N=1 K=1", &schedule).kernel, &schedule).unwrap();
    let other = build(&kernel("kernel k(x: mut [1] i32) { for i in tiles(1) { x[i] = 1 } }"), &Schedule::default());
    for object in [&[][..], b"not an object", &binary[..binary.len() / 2], &other.unwrap().binary] {
        assert!(matches!(CpuKernel::load(object, &plan.launches[0]), Err(Error::Load(_))));
    }
}

#[test]
fn every_stage_prints() {
    let schedule = schedule("BM=1 BN=8 BK=32");
    let (kernel, target) = (gemm("M=1 N=8 K=64", &schedule).kernel, target_named("cpu").unwrap());
    let stages = [Stage::Tile, Stage::Scheduled, Stage::Mlir, Stage::Llvm, Stage::Asm];
    for (stage, mark) in stages.into_iter().zip(["dot", "dot", "scf.for", "define void", "prefetcht0"]) {
        assert!(emit(kernel.clone(), &target, &schedule, stage).unwrap().contains(mark), "{stage:?} lacks {mark}");
    }
}
