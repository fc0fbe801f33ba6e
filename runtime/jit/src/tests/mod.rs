//! A small op of two matrix kernels and a plain one, and what the tests do with it.

mod cache;
mod choose;
mod model;
mod tables;

use crate::{Choice, Chosen, Error, Hints, Jit, KernelSpec, OpKey, Options, PaddedGroups, Source, Work, bucket};
use std::fmt::Debug;
use std::path::Path;
use tilewright_device::Device;
use tilewright_dsl::Bindings;
use tilewright_passes::Schedule;

const SOURCE: &str = "
dyn M
tune WIDTH in [16, 32]
kernel first(a: [M, K] bf16, b: mut [M, K] bf16) {
    for (m, n) in tiles(M by BM, K by BN) { b[m, n] = bf16(a[m, :] @ a[n, :].T) }
}
kernel second(b: [M, K] bf16, c: mut [M, K] f32) {
    for (m, n) in tiles(M by BM, K by BN) { c[m, n] = b[m, :] @ b[n, :].T }
}
kernel plain(c: [M, K] f32, d: mut [M, K] f32) {
    for (m, n) in tiles(M, K by WIDTH) { d[m, n] = c[m, n] + 1 }
}";

fn work(tokens: u32) -> Work {
    let (source, tokens) = (Source::parse("three.tile", SOURCE).unwrap(), bucket(tokens));
    let kernels = ["first", "second", "plain"].map(|name| KernelSpec {
        followers: Vec::new(),
        source: source.clone(),
        name: name.into(),
        bindings: Bindings::default().with("K", 64),
        hints: Hints::default().with_arg("M", tokens.into()),
        pinned: Vec::new(),
    });
    let key = OpKey { op: "three".into(), shape: [("k".into(), "64".into())].into() };
    Work { key, tokens, kernels: kernels.into(), shared: vec!["BM".into()] }
}

/// With its cache and tables in `folder`.
fn open(device: &Device, folder: &Path) -> Jit {
    Jit::new(device, options(folder))
}

fn options(folder: &Path) -> Options {
    let library_key = |key: &OpKey| match key.op.as_str() {
        "three" => Ok(key.clone()),
        other => Err(Error::Input(format!("there is no op `{other}`"))),
    };
    let (cache, tables) = (Some(folder.join("cache")), Some(folder.into()));
    Options { cache, tables, isolated: true, strict_tables: false, library_key: Some(library_key) }
}

fn schedule(params: &[(&str, u32)]) -> Schedule {
    Schedule { params: params.iter().map(|&(name, value)| (name.into(), value)).collect(), ..Schedule::default() }
}

fn flagged(jit: &Jit, flag: &str) -> Result<Vec<Chosen>, Error> {
    jit.choose(&work(16), &Choice::parse(flag)?)
}

#[track_caller]
fn refused(result: Result<impl Debug, Error>, expected: &str) {
    let error = result.unwrap_err();
    assert!(error.is_bad_input() && error.to_string().contains(expected), "{error}");
}

#[test]
fn buckets_are_few_and_hold_their_counts() {
    let mut buckets: Vec<_> = (0..=8192).map(bucket).collect();
    assert!(buckets.iter().zip(0..).all(|(&size, count)| size >= count && bucket(size) == size));
    buckets.dedup();
    let large = [256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192];
    assert_eq!(buckets, [[1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192].as_slice(), &large].concat());
    assert_eq!(bucket(u32::MAX), 1 << 30);
}

#[test]
fn the_expected_blocks_are_those_of_the_binomial_distribution() {
    for (items, height) in [(1, 16), (16, 16), (64, 16), (256, 64), (300, 64), (600, 8), (600, 128)] {
        let (mut chance, mut exact) = (0.75f64.powi(items), 0.0);
        for size in 1..=items {
            chance *= f64::from(items - size + 1) / f64::from(size) / 3.0;
            exact += 32.0 * chance * f64::from(size.cast_unsigned().div_ceil(height));
        }
        let groups = PaddedGroups { groups: 32.0, items: items.into(), chance: 0.25, height: "BM".into() };
        let blocks = Hints::default().with_blocks("used", groups).loaded("used", &[("BM".into(), height)].into());
        assert!((blocks.unwrap() / exact - 1.0).abs() < 0.03, "{items} by {height}: {blocks:?}, not {exact}");
    }
}
