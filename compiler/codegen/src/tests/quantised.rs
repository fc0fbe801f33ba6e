//! `dequantize` and `e4m3` dots, on every byte of codes and scales.

use super::harness::{Case, exactly, load, processors, schedule};
use tilewright_dsl::Module;

const SOURCE: &str = "
type Code = u8
type Scale = u8

kernel decode(codes: [256, C] Code, scales: [256, S] Scale, out: mut [256, K] bf16, turned: mut [K, 256] bf16) {
    for r in tiles(256 by 19) {
        out[r, :] = dequantize(codes[r, :], scales[r, :])
        turned[:, r] = dequantize(codes[r, :], scales[r, :]).T
    }
}

kernel scaled(a: [M, K] bf16, codes: [N, C] Code, scales: [N, S] Scale, out: mut [M, N] f32) {
    for (m, n) in tiles(M by BM, N by BN) { out[m, n] = a[m, :] @ dequantize(codes[n, :], scales[n, :]).T }
}

kernel plain(a: [M, K] e4m3, w: [N, K] e4m3, out: mut [M, N] f32) {
    for (m, n) in tiles(M by BM, N by BN) { out[m, n] = a[m, :] @ w[n, :].T }
}";

fn check(name: &str, settings: &str, fields: &str, fill: impl Fn(Case) -> Case) {
    let schedule = schedule(fields);
    let case = fill(Case::new(&Module::parse("test.tile", SOURCE).unwrap(), name, settings, &schedule));
    for processor in processors() {
        let label = format!("{settings} with {fields} on {}", processor.model);
        case.check(&load(&case.kernel, &processor, &schedule), &label, exactly);
    }
}

#[test]
fn every_code_under_every_scale_is_exact() {
    for (types, numbers, groups) in [
        ("Code=u8 Scale=u8", 512, 16),
        ("Code=u8 Scale=e4m3", 512, 32),
        ("Code=e4m3 Scale=u8", 256, 8),
        ("Code=e4m3 Scale=e4m3", 256, 16),
    ] {
        // A row has every code. Its scales differ, and over the rows each group meets every scale.
        let scales = || (0..).map(move |i| (i / groups + i % groups * 37) % 256);
        let fill = |case: Case| case.with("codes", (0..256).cycle()).with("scales", scales());
        check("decode", &format!("{types} C=256 S={groups} K={numbers}"), "", fill);
    }
}

/// Tiles for the inner- and the outer-product dot. The tests use so few significant bits that sums are exact in any
/// order.
const TILES: [&str; 2] = ["BM=2 BN=6", "BM=9 BN=18"];

#[test]
fn dots_decode_their_weights() {
    let signs = || (0..).map(|i: u32| [0x3f80, 0xbf80, 0x4000][(i * i % 7 % 3) as usize]);
    for (types, first_scale) in [("Scale=u8 C=48 S=3 K=96", 125), ("Scale=e4m3 C=24 S=3 K=48", 0x36)] {
        let scales = || (0..).map(|i| first_scale + i % 5);
        let fill = |case: Case| case.with("a", signs()).with("codes", (0..256).cycle()).with("scales", scales());
        TILES.iter().for_each(|tile| check("scaled", &format!("M=10 N=23 {types}"), tile, fill));
    }
}

#[test]
fn e4m3_dots_take_every_byte() {
    // Each row of `a` is a single 1, which picks one byte from each row of `w`. A NaN spoils its whole row,
    // so only the first rows have any.
    let ones = || (0..).map(|i| if i % 70 == i / 70 { 0x38 } else { 0 });
    let byte =
        |i: u32| Some((i % 70 + i / 70 * 29) % 256).filter(|byte| byte & 0x7f != 0x7f || i < 8 * 70).unwrap_or(0);
    let fill = |case: Case| case.with("a", ones()).with("w", (0..).map(byte));
    TILES.iter().for_each(|tile| check("plain", "M=70 N=40 K=70", tile, fill));
}
