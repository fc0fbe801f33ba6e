use crate::model::{Estimate, rank};
use crate::{Error, Hardware, Hints, KernelSpec, PaddedGroups, Source, bucket};
use std::collections::BTreeSet;
use tilewright_cost::{Params, Profile, Space, Subject};
use tilewright_dsl::Bindings;
use tilewright_passes::Target;

fn h100() -> Hardware {
    Hardware::typical(Target::sm_90a(), "cuda-13.0".into())
}

fn eight_cores() -> Hardware {
    let cpu = tilewright_passes::Cpu { model: "x".into(), features: "".into(), vector_bits: 256, vector_registers: 16 };
    Hardware { target: Target::cpu(cpu), processors: 8, l2_bytes: 32 << 20, ..h100() }
}

pub(super) fn gemm(m: u32, n: u32, k: u32) -> KernelSpec {
    let (bindings, hints) = (Bindings::default().with("N", n).with("K", k), Hints::default().with_arg("M", m.into()));
    KernelSpec {
        source: Source::library("gemm"),
        name: "gemm".into(),
        bindings,
        hints,
        pinned: Vec::new(),
        followers: Vec::new(),
    }
}

/// 8 of 128 experts, each 768 by 2048.
fn moe_up(tokens: u32) -> KernelSpec {
    let groups = PaddedGroups { items: tokens.into(), groups: 128.0, chance: 8.0 / 128.0, height: "BM".into() };
    let hints = Hints::default().with_arg("TOKENS", tokens.into()).with_distinct("block_expert", groups.occupied());
    let bindings = Bindings::default().with("E", 128).with("I", 768).with("H", 2048);
    KernelSpec {
        followers: Vec::new(),
        source: Source::library("moe"),
        name: "moe_up".into(),
        bindings,
        hints: hints.with_blocks("used", groups),
        pinned: Vec::new(),
    }
}

fn best(hardware: &Hardware, kernel: &KernelSpec, fixed: &[(&str, u32)]) -> Result<Estimate, Error> {
    let fixed: Vec<_> = fixed.iter().map(|&(name, value)| (name.to_owned(), value)).collect();
    Ok(rank(hardware, kernel, &fixed, &[])?.swap_remove(0))
}

#[test]
fn a_profile_has_the_tiles_the_dots_and_who_shares_each_load() {
    let (kernel, params) = (moe_up(1), Params::from([("BM".into(), 16), ("BN".into(), 64), ("BK".into(), 128)]));
    let profile =
        Profile::of(&tilewright_passes::simplified(kernel.specialize(&params).unwrap()), &kernel.hints, &params);
    assert_eq!((profile.axes.as_slice(), profile.steps), (&[8.0, 12.0][..], 16.0));
    assert_eq!(profile.products(), 2.0 * 16.0 * 64.0 * 2048.0);
    let operands: Vec<_> = profile.loads().filter(|load| load.feeds_dot).collect();
    let places: Vec<_> = operands.iter().map(|load| (load.axes, load.looked_up, load.is_gather)).collect();
    assert_eq!(places, [(0b01, 0b01, true), (0b11, 0b01, false), (0b11, 0b01, false)]);
    let distinct: Vec<_> = operands.iter().map(|load| profile.distinct(load).round()).collect();
    assert_eq!(distinct, [2048.0 * 2.0, 8.0 * 768.0 * 2048.0 * 2.0, 8.0 * 768.0 * 2048.0 * 2.0]);
}

#[test]
fn a_large_product_gets_the_schedule_that_hand_written_kernels_use() {
    let Estimate { schedule, seconds, .. } = best(&h100(), &gemm(4096, 4096, 4096), &[]).unwrap();
    let area = schedule.params["BM"] * schedule.params["BN"];
    assert_eq!((area, schedule.warps, schedule.stages, schedule.cluster), (128 * 256, 8, 4, 2), "{schedule}");
    assert!((160e-6..220e-6).contains(&seconds), "{seconds}");
}

#[test]
fn few_rows_get_short_tiles_and_a_time_near_that_of_reading_the_weights() {
    for (kernel, bytes) in [(gemm(16, 6144, 4096), 50.3e6), (moe_up(16), 519e6)] {
        let Estimate { schedule, seconds, .. } = best(&h100(), &kernel, &[]).unwrap();
        assert!(
            schedule.params["BM"] <= 16 && schedule.swap == 1 && schedule.stages * schedule.resident >= 4,
            "{schedule}"
        );
        assert!((1.0..1.4).contains(&(seconds * 3.1e12 / bytes)), "{seconds}");
    }
    let tile = |m| best(&eight_cores(), &gemm(m, 1024, 1024), &[]).unwrap().schedule.params;
    assert!(tile(1)["BM"] == 1 && tile(1)["BK"] == 1024 && tile(1024)["BM"] >= 64);
}

/// Neighbours' requests for the other operand are merged, if they follow each other along the axis that shares it.
#[test]
fn the_operand_that_fewer_tiles_share_is_the_one_that_is_multicast() {
    let order = |kernel, [rows, columns]: [u32; 2]| {
        let fixed = [("BM", rows), ("BN", columns), ("cluster", 2), ("split", 1)];
        let schedule = best(&h100(), &kernel, &fixed).unwrap().schedule;
        (schedule.cluster_axis, schedule.band)
    };
    assert_eq!(order(gemm(576, 2048, 4096), [144, 64]), (0, 1));
    assert_eq!(order(gemm(1792, 1024, 5120), [112, 128]), (1, 16));
}

#[test]
fn weights_are_evicted_first_if_they_are_large_and_read_by_all_their_tiles_at_once() {
    let stream = |m, n, k| best(&h100(), &gemm(m, n, k), &[("BM", 128), ("BK", 64)]).unwrap().schedule.stream;
    assert_eq!(stream(256, 8192, 4096), 1);
    // Small weights, activations that the L2 cannot keep anyway, and weights that a later band reads again.
    assert_eq!([stream(256, 2048, 2048), stream(512, 4096, 28672), stream(4096, 16384, 1024)], [0; 3]);
}

#[test]
fn weights_that_a_batch_shares_are_not_evicted_first() {
    let text = "dyn B\nkernel k(a: [B, M, K] bf16, w: [N, K] bf16, out: mut [B, M, N] bf16) {
        for (b, m, n) in tiles(B, M by BM, N by BN) {
            var acc: [BM, BN] f32 = 0
            for k in range(K by BK) { acc += a[b, m, k] @ w[n, k].T }
            out[b, m, n] = bf16(acc)
        }
    }";
    let stream = |batch: f64| {
        let kernel = KernelSpec {
            source: Source::parse("k.tile", text).unwrap(),
            name: "k".into(),
            bindings: Bindings::default().with("M", 256).with("N", 32768).with("K", 1024),
            hints: Hints::default().with_arg("B", batch),
            ..gemm(1, 1, 1)
        };
        best(&h100(), &kernel, &[("BM", 128), ("BK", 64)]).unwrap().schedule.stream
    };
    assert_eq!([stream(1.0), stream(16.0)], [1, 0]);
}

#[test]
fn a_scan_passes_over_tiles_that_only_add_padding_unless_the_kernel_needs_them() {
    let heights = |least: u32| {
        let (hardware, kernel) = (h100(), gemm(16, 6144, 4096));
        let specialize = Box::new(|params: &Params| {
            let is_refused = params["BN"] == 256 && params["BM"] < least;
            kernel.specialize(params).ok().filter(|_| !is_refused).map(tilewright_passes::simplified)
        });
        let subject = Subject { params: kernel.params(), hints: &kernel.hints, specialize };
        let mut space = Space::new(hardware.chip(), subject, &[]);
        space.trim(&[]);
        space.scan(1024);
        space.choices().iter().filter(|it| it["BN"] == 256).map(|it| it["BM"]).max()
    };
    assert_eq!(heights(0), Some(64));
    assert!(heights(128) >= Some(128));
}

#[test]
fn token_counts_share_few_schedules() {
    let buckets: BTreeSet<_> = (1..=600).map(bucket).collect();
    for hardware in [h100(), eight_cores()] {
        let schedule = |&tokens: &u32| best(&hardware, &moe_up(tokens), &[]).unwrap().schedule.to_string();
        let schedules: BTreeSet<_> = buckets.iter().map(schedule).collect();
        assert!(schedules.len() <= buckets.len() / 2, "{schedules:#?}");
    }
}

#[test]
fn the_rest_of_a_schedule_gives_way_to_fixed_fields() {
    let kernel = gemm(4096, 4096, 4096);
    for field in [("stages", 1), ("stages", 9), ("BM", 40), ("BK", 16), ("warps", 12), ("swap", 1), ("cluster", 4)] {
        let schedule = best(&h100(), &kernel, &[field]).unwrap().schedule;
        assert_eq!(schedule.get(field.0), Some(field.1), "{schedule}");
    }
    let refusal = best(&h100(), &kernel, &[("BM", 128), ("BN", 256), ("BK", 64), ("stages", 9)]).unwrap_err();
    assert!(refusal.to_string().contains("shared memory"), "{refusal}");
}

#[test]
fn every_value_of_a_shared_parameter_is_offered() {
    let ranked = rank(&h100(), &moe_up(128), &[], &["BM".into()]).unwrap();
    let heights: BTreeSet<_> = ranked.iter().map(|estimate| estimate.schedule.params["BM"]).collect();
    assert_eq!(Vec::from_iter(heights), [8, 16, 32, 48, 64, 80, 96, 128, 144, 192, 256]);
}

#[test]
fn f32_dots_get_the_instructions_that_take_both_operands_from_registers() {
    let mut kernel = gemm(100, 100, 100);
    kernel.bindings = kernel.bindings.with_type("T", tilewright_ir::Elem::F32);
    assert_eq!(best(&h100(), &kernel, &[]).unwrap().schedule.mma_sync, 1);
}
