//! The cache: its keys, and entries that are damaged, raced for or cannot be written.

use super::{SOURCE, open, options, schedule, work};
use crate::CacheUse::{Hit, Miss};
use crate::{Choice, Counters, KernelSpec, Source, Store};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use tempfile::tempdir;
use tilewright_device::Device;
use tilewright_passes::Schedule;

fn plain() -> (KernelSpec, Schedule) {
    (work(1).kernels.remove(2), schedule(&[("WIDTH", 16)]))
}

fn entries(folder: &Path, kind: &str) -> Vec<PathBuf> {
    fs::read_dir(folder.join("cache/v1").join(kind)).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_second_context_compiles_nothing_and_gets_the_same_bytes() {
    let (folder, device) = (tempdir().unwrap(), Device::cpu());
    let [cold, warm] = [0, 1].map(|_| open(&device, folder.path()));
    let [first, second] = [&cold, &warm].map(|jit| jit.choose(&work(16), &Choice::Best).unwrap());
    assert_eq!(cold.counters(), Counters { compiled: 3, hits: 0, misses: 3 });
    assert_eq!(warm.counters(), Counters { compiled: 0, hits: 3, misses: 0 });
    assert_eq!(entries(folder.path(), "choices").len(), 1);
    for (first, second) in first.iter().zip(&second) {
        assert_eq!((first.report.cache, second.report.cache), (Miss, Hit));
        assert_eq!(first.built.compiled(), second.built.compiled());
        second.built.program().unwrap();
    }
}

#[test]
fn the_key_holds_all_that_decides_a_binary_and_nothing_else() {
    let (folder, (kernel, narrow)) = (tempdir().unwrap(), plain());
    let build =
        |kernel: &KernelSpec, schedule| open(&Device::cpu(), folder.path()).build(kernel, schedule).unwrap().cache;
    let source = |name, text: &str| KernelSpec { source: Source::parse(name, text).unwrap(), ..kernel.clone() };
    let (wide, banded) = (schedule(&[("WIDTH", 32)]), Schedule { band: 2, ..narrow.clone() });
    assert_eq!([&narrow, &wide, &banded].map(|schedule| build(&kernel, schedule)), [Miss; 3]);
    assert_eq!(build(&source("three.tile", &SOURCE.replace("+ 1", "+ 2")), &narrow), Miss);
    assert_eq!(build(&KernelSpec { bindings: kernel.bindings.clone().with("K", 48), ..kernel.clone() }, &narrow), Miss);
    assert_eq!(build(&source("moved.tile", &SOURCE.replace('\n', "\r\n")), &narrow), Hit);
    assert_eq!(build(&work(512).kernels[2], &narrow), Hit);
}

#[test]
fn a_damaged_entry_is_rebuilt() {
    let (folder, (kernel, narrow)) = (tempdir().unwrap(), plain());
    let build = |schedule| open(&Device::cpu(), folder.path()).build(&kernel, schedule).unwrap().cache;
    build(&narrow);
    let path = entries(folder.path(), "binaries").remove(0);
    let wide = schedule(&[("WIDTH", 32)]);
    build(&wide);
    let another = entries(folder.path(), "binaries").into_iter().find(|other| *other != path).unwrap();
    let good = fs::read(&path).unwrap();
    let flipped = |at: usize| [&good[..at], &[good[at] ^ 1], &good[at + 1..]].concat();
    let cut = good[..good.len() / 2].to_vec();
    for damaged in [vec![], cut, flipped(0), flipped(40), flipped(good.len() - 1), fs::read(another).unwrap()] {
        fs::write(&path, damaged).unwrap();
        assert_eq!(build(&narrow), Miss);
        assert_eq!(fs::read(&path).unwrap(), good);
    }
}

#[test]
fn racing_builders_leave_one_whole_entry() {
    let (folder, (kernel, narrow)) = (tempdir().unwrap(), plain());
    let build = || open(&Device::cpu(), folder.path()).build(&kernel, &narrow).unwrap();
    std::thread::scope(|scope| (0..16).for_each(|_| _ = scope.spawn(|| build().program().unwrap())));
    assert_eq!((entries(folder.path(), "binaries").len(), build().cache), (1, Hit));
}

#[test]
fn a_batch_compiles_each_kernel_once() {
    let (folder, (kernel, narrow)) = (tempdir().unwrap(), plain());
    let (jit, wrong) = (open(&Device::cpu(), folder.path()), Schedule { warps: 8, ..narrow.clone() });
    let built = jit.build_all(&[(&kernel, &narrow), (&kernel, &wrong), (&kernel, &narrow)]);
    assert_eq!(built.into_iter().map(|it| Some(it.ok()?.cache)).collect::<Vec<_>>(), [Some(Miss), None, Some(Hit)]);
    assert_eq!(jit.counters().compiled, 1);
}

#[test]
fn a_cache_that_cannot_be_written_costs_only_speed() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("cache"), "a file, not a folder").unwrap();
    let jit = open(&Device::cpu(), folder.path());
    let caches = [0, 1].map(|_| jit.choose(&work(1), &Choice::Best).unwrap()[0].report.cache);
    let notes = jit.take_notes();
    assert_eq!((caches, notes.len()), ([Miss, Hit], 1));
    assert!(notes[0].contains("cannot write to the cache"), "{notes:?}");
}

#[test]
fn keys_do_not_depend_on_the_order_of_building() {
    let (kernel, _) = plain();
    let keys = |widths: [u32; 2]| {
        let folder = tempdir().unwrap();
        let jit = open(&Device::cpu(), folder.path());
        widths.iter().for_each(|&width| _ = jit.build(&kernel, &schedule(&[("WIDTH", width)])).unwrap());
        let named = |path: PathBuf| (path.file_name().unwrap().to_owned(), fs::read(&path).unwrap());
        entries(folder.path(), "binaries").into_iter().map(named).collect::<std::collections::BTreeMap<_, _>>()
    };
    let first = keys([16, 32]);
    assert!(first.len() == 2 && first == keys([32, 16]));
}

#[test]
fn what_was_used_longest_ago_makes_room_and_nothing_else_is_removed() {
    let folder = tempdir().unwrap();
    let store = Store::of(&options(folder.path())).unwrap();
    let key = |number: u32| crate::store::Key::of(&[number.to_le_bytes()]);
    let age = |path: &Path| fs::File::open(path).unwrap().set_modified(SystemTime::now() - Duration::from_secs(3600));
    store.set_limit(10_000).unwrap();
    for number in 0..8 {
        store.write("binaries", key(number), &number, &[0; 1000]).unwrap();
    }
    let [notes, dead, live] =
        ["notes.txt", ".tmpdead", ".tmplive"].map(|name| folder.path().join("cache/v1/binaries").join(name));
    [&notes, &dead].iter().for_each(|path| fs::write(path, "half").unwrap());
    entries(folder.path(), "binaries").iter().for_each(|path| age(path).unwrap());
    fs::write(&live, "half").unwrap();
    store.read::<u32>("binaries", key(0)).unwrap();
    for number in 8..15 {
        store.write("binaries", key(number), &number, &[0; 1000]).unwrap();
        assert!(store.list().iter().map(|entry| entry.bytes).sum::<u64>() <= 10_000);
    }
    let left: Vec<_> = (0..15).filter(|&number| store.read::<u32>("binaries", key(number)).is_some()).collect();
    assert_eq!(left, [0, 8, 9, 10, 11, 12, 13, 14]);
    assert_eq!((store.clear().unwrap().0, store.list().len()), (8, 0));
    assert_eq!([notes, dead, live].map(|path| path.exists()), [true, false, true]);
}
