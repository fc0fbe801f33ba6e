//! gfx1250's quirks: each pattern is there without its pass and gone with it, and results are the same.

use crate::{GEMM, outputs, parse_schedule, prepared_for, scheduled_for, specialized, target};
use proptest::prelude::*;
use tilewright_ir::{Bytes, Kernel, Scalar, Trial, interpret};
use tilewright_passes::{Quirk, Schedule, Target};

/// Block FP8, with rows that wrap around.
const WRAPPED: &str = "
dyn M
kernel wrapped(a: [M, 512] e4m3, scales: [M, 4] f32, w: [64, 512] e4m3, out: mut [M, 64] f32) {
    for m in tiles(M by 64) {
        let rows = (m.start + iota(64)) % M
        var acc: [64, 64] f32 = 0
        for k in range(512 by 128) { acc += a[rows, k] @ w[:, k].T * scales[rows, k.start / 128][:, None] }
        out[m, :] = acc
    }
}";

#[test]
fn each_quirk_removes_its_own_pattern_and_changes_no_result() {
    let with_all = scheduled_for(&target("gfx1250"), WRAPPED, "stages=3").unwrap();
    assert!(Quirk::ALL.iter().all(|quirk| quirk.holds(&with_all.kernel)));
    for off in Quirk::ALL {
        let kernel =
            scheduled_for(&target("gfx1250").without_quirk(off.name()).unwrap(), WRAPPED, "stages=3").unwrap().kernel;
        assert_eq!(Quirk::ALL.map(|quirk| quirk.holds(&kernel)), Quirk::ALL.map(|quirk| quirk != off), "{off}");
        assert!(outputs(&kernel, 70).unwrap() == outputs(&with_all.kernel, 70).unwrap(), "{off}");
    }
}

#[test]
fn registers_count_as_a_stage() {
    let kernel = scheduled_for(&target("gfx942"), GEMM, "BM=64,BN=64,BK=64,stages=2").unwrap().kernel;
    assert!(kernel.pipelines.values().all(|pipeline| pipeline.slots == 1) && !Quirk::SingleStage.holds(&kernel));
}

#[test]
fn they_are_for_the_fp8_dots_of_gfx1250_alone() {
    for name in &Target::NAMES[1..] {
        let quirks = |source, tile| prepared_for(&target(name), source, &parse_schedule(tile)).unwrap().quirks;
        assert_eq!(quirks(WRAPPED, ""), if *name == "gfx1250" { &Quirk::ALL[..] } else { &[] });
        assert_eq!(quirks(GEMM, "BM=64,BN=64,BK=64"), []);
    }
    let refusal = target("gfx1250").without_quirk("single").unwrap_err();
    assert!(refusal.reason.contains("`single`") && refusal.reason.contains("single-stage"), "{refusal}");
}

#[test]
fn any_remainder_is_rewritten_and_changes_no_result() {
    for rows in [
        "let rows = positions(m) - positions(m) / M * M",
        "let rows = (positions(m) % M + 5) % M",
        "let rows = (m.start + 63 - iota(64)) % M",
        "let rows = i32(scales[m, 0] * 1000) % M",
        "let rows = i32(scales[m, 0] * 1000) % 3",
        "var rows = positions(m)\n for j in range(M) { rows = (rows + 1) % M }",
    ] {
        let source = WRAPPED.replace("let rows = (m.start + iota(64)) % M", rows);
        let [with, without] = [target("gfx1250"), target("gfx1250").without_quirk("no-modulo-offsets").unwrap()]
            .map(|target| scheduled_for(&target, &source, "stages=1").unwrap().kernel);
        assert!(Quirk::NoModuloOffsets.holds(&with) && !Quirk::NoModuloOffsets.holds(&without), "{rows}");
        assert!(outputs(&with, 70).unwrap() == outputs(&without, 70).unwrap(), "{rows}");
    }
}

/// Gives the positions that `index` picks from 128, each plus one.
fn picked(kernel: &Kernel, start: i32, size: i32) -> Vec<u8> {
    let (x, mut out) = ((1..=128).collect::<Vec<u8>>(), vec![0; 64]);
    let (codes, mut sums) = ([0; 16 * 32], [0; 16 * 16 * 4]);
    let sized = vec![0; size as usize];
    let mut tensors =
        [Bytes::Read(&x), Bytes::Read(&sized), Bytes::Read(&codes), Bytes::Write(&mut out), Bytes::Write(&mut sums)];
    let args: Vec<_> = kernel.args.values().map(|arg| Scalar::from(if arg.is_dim { size } else { start })).collect();
    interpret(kernel, &mut tensors, &args, &Trial::default()).unwrap();
    out
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, rng_seed: prop::test_runner::RngSeed::Fixed(0), ..ProptestConfig::default() })]

    #[test]
    fn a_wrapped_index_keeps_its_positions(
        start in prop_oneof![-300..300, i32::MAX - 80..=i32::MAX, i32::MIN..i32::MIN + 80],
        size in 0..100,
        index in prop::sample::select(&[
            "(start + iota(64)) % N",
            "(iota(64) * 3 + start) % N",
            "(start + iota(64) + 1 + iota(64) / 8 + start) % N",
            "(start + iota(64)) % 96",
            "(start + iota(64)) % 7",
            "(start - iota(64)) % 32",
            "iota(64) % 40",
            "iota(64) % N",
            "(start - iota(64)) % N",
            "(iota(64) * 123456789) % start & 127",
            "(iota(64) << 26) % (start - iota(64)) & 127",
            "(start + iota(64)) % (iota(64) - 32) & 127",
            "(start - iota(64)) % (iota(64) << 26) >> 25 & 127",
            "i32((i64(start + iota(64)) << 32) % i64(start - 7)) & 127",
        ][..]),
    ) {
        let source = format!(
            "dyn N
            kernel pick(x: [128] u8, sized: [N] u8, codes: [16, 32] e4m3, start: i32, out: mut [64] u8, sums: mut [16, 16] f32) {{
                for _ in tiles(1) {{
                    out[:] = x[{index}]
                    sums[:, :] = codes[:, :] @ codes[:, :].T
                }}
            }}"
        );
        let rewritten = prepared_for(&target("gfx1250"), &source, &Schedule::default()).unwrap().kernel;
        let original = specialized(&source, &Schedule::default());
        prop_assert!(Quirk::NoModuloOffsets.holds(&rewritten) && !Quirk::NoModuloOffsets.holds(&original));
        prop_assert_eq!(picked(&rewritten, start, size), picked(&original, start, size));
    }
}
