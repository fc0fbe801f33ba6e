//! A schedule that cannot be honoured is refused with its reason, and never quietly changed.

use crate::{GEMM, scheduled};

const COPY: &str = "
kernel copy(x: [4096, 4096] f32, out: mut [4096, 4096] f32) {
    for m in tiles(4096 by BM) { out[m, :] = x[m, :] }
}";

#[test]
fn each_impossible_schedule_names_its_cause() {
    let gathered = GEMM.replace("w[n, k]", "w[positions(n) * 3, k]");
    let rescaled = GEMM.replace("acc += a[m, k] @ w[n, k].T", "acc = acc * 0.5 + a[m, k] @ w[n, k].T");
    let unrolled =
        COPY.replace("out[m, :] = x[m, :]", "var y = x[m, :]; for _ in unroll(4000) { y *= y }; out[m, :] = y");
    for (source, schedule, cause) in [
        (GEMM, "BM=128,BN=256,BK=64,warps=8,stages=5", "bytes of shared memory"),
        (GEMM, "BM=256,BN=256,BK=64,warps=8", "too large for the target"),
        (GEMM, "BM=100,BN=128,BK=64", "rows in multiples of 64, not 100"),
        (GEMM, "BM=128,BN=100,BK=64,swap=1", "columns in multiples of 64, not 100"),
        (GEMM, "BM=256,BN=128,BK=4", "a depth in multiples of 16"),
        (GEMM, "BM=64,BN=64,BK=64,warps=6", "`warps` in multiples of 4"),
        (GEMM, "BM=64,BN=64,BK=64,warps=32", "28 is the most"),
        (GEMM, "BM=64,BN=64,BK=64,stages=0", "`stages` is 0"),
        (GEMM, "BM=64,BN=64,BK=64,lag=1", "`stages` of 2 or more"),
        (GEMM, "BM=64,BN=64,BK=64,cluster=2,cluster_axis=2", "`tiles` has 2 axes"),
        (&gathered, "BM=64,BN=64,BK=64,cluster=2", "no TMA copy in common"),
        (&rescaled, "BM=64,BN=64,BK=64,stages=2,lag=1", "only add to their accumulators"),
        (&rescaled, "BM=64,BN=64,BK=64,split=2", "one loop that only adds dots"),
        (GEMM, "BM=64,BN=64,BK=64,split=2,cluster=2,queue=1", "`queue` must be 0"),
        (&gathered, "BM=64,BN=64,BK=64,stream=1", "no dynamic dimension"),
        (COPY, "BM=64", "too large for the target"),
        (&unrolled, "BM=1", "too long for the target"),
        (COPY, "BM=1,stages=2", "nothing to stage"),
        (COPY, "BM=1,swap=1", "`swap` needs a dot"),
        (COPY, "BM=1,band=4", "only one axis"),
    ] {
        let reason = scheduled(source, schedule).expect_err(schedule).reason;
        assert!(reason.contains(cause), "{schedule}: {reason}");
    }
}

#[test]
fn a_launch_whose_count_of_tiles_would_wrap_around_is_noticed() {
    let source = "kernel k(p: i32, q: i32, out: mut [4, 4] i32) { for (i, j) in tiles(p, q) { out[i, j] = 7 } }";
    let grid = scheduled(source, "").unwrap().grid;
    let overflows = |p: i32, q: i32| grid.overflows(&[p.into(), q.into()]);
    assert!(overflows(1 << 16, 1 << 16) && overflows(1 << 15, (1 << 15) + 1));
    assert!(!overflows(1 << 15, 1 << 15) && !overflows(-1 << 16, -1 << 16) && !overflows(i32::MAX, 0));
}

#[test]
fn the_language_keeps_every_knobs_name_from_tuning_parameters() {
    let parses =
        |name: &str| tilewright_dsl::Module::parse("test.tile", &format!("tune {name} in [1]\n{GEMM}")).is_ok();
    assert!(parses("other") && !tilewright_passes::Schedule::KNOBS.into_iter().any(parses));
}

#[test]
fn a_race_that_can_be_shown_is_refused() {
    let verdict = |body: &str| {
        let tensors =
            "x: [M, 64] f32, y: [B, S] f32, at: [M] i32, count: i32, out: mut [M] f32, square: mut [64, 64] f32";
        scheduled(&format!("dyn M, B, S\nkernel k({tensors}) {{\n{body}\n}}"), "")
            .map(drop)
            .map_err(|refusal| refusal.reason)
    };
    for body in [
        "for m in tiles(M) { out[0] += sum(x[m, :], 0) }",
        "for m in tiles(M) { out[0] += 1 }",
        "for m in tiles(M) { out[at[0]] = x[m, 0] }",
        "for (m, n) in tiles(M by 8, 64 by 16) { out[m] = sum(x[m, n], 1) }",
        "for (m, _) in tiles(M by 8, at[0]) { out[positions(m)] += 1 }",
        "for m in tiles(M) { out[m / 2] = x[m, 0] }",
        "for m in tiles(M) { if m < count { out[0] += x[m, 0] } }",
        "for m in tiles(M) { if m > 0 && m % 2 == 0 { out[m & 3] += 1 } else { out[0] += 1 } }",
        "for m in tiles(M) { out[m % 10] += x[m, 0] }",
        "for m in tiles(200) { out[m & 7] = x[m, 0] }",
        "for m in tiles(M) { out[m] = out[m - 2] + 1 }",
        "for m in tiles(M) { out[span(m, 2)] = x[m, 0] }",
        "for m in tiles(M) { out[m] -= out[m + 1] }",
        "for m in tiles(M) { if m == 0 { out[0] = 0 }; atomic_add(out[0], x[m, 0]) }",
        "for m in tiles(M) { for k in range(at[0]) { if at[1] > 0 { square[k, :] += x[m, :] } } }",
        "for m in tiles(64) { square[m, :] = square[63 - m, :] }",
        "for (m, n) in tiles(64 by 16, 64 by 16) { square[m, n] = square[n, m].T }",
    ] {
        assert!(verdict(body).expect_err(body).contains("`atomic_add`"), "{body}");
    }
    for body in [
        "for m in tiles(M) { atomic_add(out[0], sum(x[m, :], 0)) }",
        "for m in tiles(M) { out[m] += 1; square[0, :] = x[0, :] }",
        "for m in tiles(M) { out[at[m]] += 1 }",
        "for m in tiles(M) { out[m % 1024] = x[m, 0] }",
        "for m in tiles(M) { if m < count && m + 1 >= count { out[0] = x[m, 0] } }",
        "for (b, m, s) in tiles(B, M, S) { out[(b * M + m) * S + s] = y[b, s] }",
        "for (b, s) in tiles(B, S) { out[span(b * S * 4096 + s * 4096, 4096)] = y[b, s] }",
        "for s in tiles(S) { out[span(s * (M / S), 8)] = y[0, s] }",
        "for m in tiles(M) { if m == at[0] { out[0] = x[m, 0] } }",
        "for m in tiles(M) { if M == 1 { out[0] += x[m, 0] } }",
        "for m in tiles(M) { out[where(m == M - 1, iota(2), -1)] = x[m, 0] }",
        "for (m, n) in tiles(M by 8, 64 by 16) { if n.start == 0 { out[m] = sum(x[m, n], 1) } }",
        "for (m, n) in tiles(M by 8, 64 by 64) { out[m] = sum(x[m, n], 1) }",
        "for (b, m) in tiles(4, M by 8) { out[span(b * 8 + m.start, 8)] = x[m, b] }",
    ] {
        assert_eq!(verdict(body), Ok(()), "{body}");
    }
}
