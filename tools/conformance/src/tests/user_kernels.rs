//! The kernels in `tests/kernels` compile for every target with no table, and get the fast paths that their list expects.

use super::isolated;
use super::listing::listing;
use std::path::Path;
use tilewright_codegen::target_named;
use tilewright_jit::{Choice, Jit};
use tilewright_ops::{Op, Settings};

/// Parts of the instructions for matrix products, and of those that move 16 bytes or more of global memory.
fn instructions(target: &str, expectation: &str) -> &'static [&'static str] {
    match (expectation, &target[..3]) {
        ("matrix", "sm_") => &["wgmma.mma_async", "mma.sync", "tcgen05.mma"],
        ("matrix", "gfx") => &["v_mfma", "v_wmma"],
        ("wide", "sm_") => &["global.v4.", "global.nc.v4.", "256B.v4.", "cp.async.cg", "cp.async.bulk.tensor"],
        ("wide", "gfx") => &[
            "load_dwordx4",
            "store_dwordx4",
            "buffer_load_b128",
            "global_load_b128",
            "buffer_store_b128",
            "async_to_lds_b128",
            "tensor_load_to_lds",
        ],
        ("matrix", "cpu") => &["vfmadd"],
        // With AVX2 a vector has eight elements, which in 16 bits fill only an `xmm`.
        ("wide", "cpu") => &["%ymm", "%zmm", "vmovups\t("],
        _ => panic!("there is no expectation `{expectation}`"),
    }
}

fn check(jit: &Jit, folder: &Path, line: &str) -> Result<(), String> {
    let (words, expectations) = line.split_once('|').unwrap();
    let words: Vec<_> = words.split_whitespace().collect();
    let file = folder.join(format!("{}.tile", words[0]));
    let op = Op::new(file.to_str().unwrap(), &Settings::parse(&words[1..]).unwrap()).unwrap();
    let reports = op.compile(jit, &Choice::Model).map_err(|error| error.to_string())?.reports();
    let kernels = op.work(jit).kernels.into_iter().zip(reports);
    let text: String = kernels.map(|(kernel, it)| listing(jit, &kernel, &it.schedule)).collect();
    let is_met = |expectation: &&str| {
        instructions(jit.hardware().target.name, expectation).iter().any(|instruction| text.contains(instruction))
    };
    expectations.split_whitespace().find(|it| !is_met(it)).map_or(Ok(()), |it| Err(format!("it is not `{it}`")))
}

fn all_compile(target: &str) {
    let jit = Jit::for_target(target_named(target).unwrap(), None, None, isolated());
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/kernels");
    let lines = include_str!("../../../../tests/kernels/sizes.txt")
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'));
    let faults: String =
        lines.filter_map(|line| Some(format!("{line}: {}\n", check(&jit, &folder, line).err()?))).collect();
    assert!(faults.is_empty(), "{faults}");
}

macro_rules! for_targets {
    ($($name:ident),*) => {
        $(
            #[test]
            fn $name() {
                all_compile(stringify!($name));
            }
        )*

        #[test]
        fn no_target_is_left_out() {
            assert_eq!([$(stringify!($name)),*], tilewright_passes::Target::NAMES);
        }
    };
}

for_targets!(
    cpu, sm_80, sm_89, sm_90a, sm_100a, sm_120a, sm_121a, gfx90a, gfx942, gfx950, gfx1100, gfx1150, gfx1151, gfx1201,
    gfx1250
);
