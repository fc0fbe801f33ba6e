//! What the passes make of typical kernels.

use crate::{ATTENTION, GEMM, outputs, parse_schedule, prepared, scheduled};
use std::collections::BTreeMap;
use tilewright_ir::{Engine, Op};
use tilewright_passes::{Target, most_stages};

fn engines(source: &str) -> Vec<Engine> {
    let kernel = scheduled(source, "BM=64,BN=64,BK=64").unwrap().kernel;
    // A weight has a second copy, which runs before the previous kernel has ended.
    let copies = kernel
        .ops(kernel.body)
        .filter_map(|op| if let Op::Copy { engine, to, .. } = op { Some((to.buffer, *engine)) } else { None });
    BTreeMap::from_iter(copies).into_values().collect()
}

#[test]
fn an_accumulator_feeds_the_next_dot_from_registers() {
    let kernel = scheduled(ATTENTION, "warps=8,stages=3").unwrap().kernel;
    assert!(!kernel.ops(kernel.body).any(|op| matches!(op, Op::Convert(_) | Op::SharedStore { .. })));
}

#[test]
fn an_instruction_with_short_sums_never_accumulates() {
    let kernel = scheduled(&GEMM.replace("256] bf16", "256] e4m3"), "BM=64,BN=64,BK=128").unwrap().kernel;
    assert!(kernel.ops(kernel.body).any(|op| matches!(op, Op::StripMma { .. })));
    assert!(!kernel.ops(kernel.body).any(|op| matches!(op, Op::Mma { .. })));
}

#[test]
fn each_load_gets_the_fastest_engine_that_can_take_it() {
    let tma = Engine::Tma { multicast: false };
    assert_eq!(engines(GEMM), [tma, tma]);
    assert_eq!(engines(&GEMM.replace("a[m, k]", "a[positions(m) % 7, k]")), [Engine::Async, tma]);
    assert_eq!(engines(&GEMM.replace("range(256", "range(200")), [Engine::Async; 2]);
    assert_eq!(engines(&GEMM.replace("256", "255")), [Engine::Threads; 2]);
}

#[test]
fn a_load_of_what_the_kernel_writes_is_not_staged() {
    assert_eq!(engines(&GEMM.replace("a[m, k]", "out[m, span(n.start + k.start, BK)]")).len(), 1);
}

#[test]
fn the_most_stages_fit_and_one_more_does_not() {
    for tile in ["BM=128,BN=256,BK=64,warps=8", "BM=64,BN=64,BK=128,resident=2", "BM=16,BN=128,BK=64,swap=1,lag=1"] {
        let (schedule, target) = (parse_schedule(&format!("{tile},stages=32")), Target::sm_90a());
        let most = most_stages(&prepared(GEMM, &schedule).unwrap(), target.gpu().unwrap()).unwrap();
        assert!(scheduled(GEMM, &format!("{tile},stages={most}")).is_ok(), "{tile}");
        assert!(scheduled(GEMM, &format!("{tile},stages={}", most + 1)).is_err(), "{tile}");
    }
}

/// Some neighbours look up one matrix, some two, and some none. The last cluster has spare blocks.
#[test]
fn a_cluster_shares_a_copy_just_where_it_looks_up_one_place() {
    let source = "
    dyn B
    kernel grouped(a: [B, 64, 64] bf16, w: [3, 64, 64] bf16, owner: [B] i32, out: mut [B, 64, 64] f32) {
        for b in tiles(B) {
            var acc: [64, 64] f32 = 0
            for k in range(64 by 32) { acc += a[b, :, k] @ w[owner[b / 5 + 1], :, k].T }
            out[b, :, :] = acc
        }
    }";
    let expected = outputs(&prepared(source, &parse_schedule("")).unwrap().kernel, 21).unwrap();
    for schedule in ["stages=3,lag=1,cluster=2,prefetch=1", "stages=2,cluster=4,queue=1"] {
        let kernel = scheduled(source, schedule).unwrap().kernel;
        assert!(kernel.to_string().contains("copy.multicast w["), "{kernel}");
        assert!(outputs(&kernel, 21).unwrap() == expected, "{schedule}");
    }
    let apart = scheduled(&source.replace("owner[b / 5 + 1]", "owner[b] + b"), "cluster=2").unwrap_err();
    assert!(apart.reason.contains("no TMA copy in common"), "{apart}");
}
