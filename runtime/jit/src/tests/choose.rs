//! Which of the table, the model and the flag has its way.

use super::{flagged, open, options, refused, schedule, work};
use crate::Origin::{Flag, Model, Table as FromTable};
use crate::{CacheUse, Choice, Chosen, Jit, Options, Origin, Row, Table, model};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use tempfile::tempdir;
use tilewright_codegen::{Assembled, Assembler};
use tilewright_device::Device;
use tilewright_passes::{Schedule, Target};

fn origins(chosen: &[Chosen]) -> Vec<Origin> {
    chosen.iter().map(|kernel| kernel.report.schedule_from).collect()
}

fn field(chosen: &[Chosen], name: &str) -> Vec<Option<u32>> {
    chosen.iter().map(|kernel| kernel.report.schedule.get(name)).collect()
}

/// Writes a row whose tiles no model would pick.
fn tune(device: &Device, folder: &Path, tokens: u32, edit: impl FnOnce(&mut Row)) -> PathBuf {
    let matrix = schedule(&[("BM", tokens + 2), ("BN", 24)]);
    let mut row = Row::new(&work(tokens), &[matrix.clone(), matrix, schedule(&[("WIDTH", 5)])], 1.0, 2.0, 0.0);
    edit(&mut row);
    Table { id: open(device, folder).hardware().table_id(), rows: vec![row] }.merge_into(folder).unwrap()
}

#[test]
fn a_flag_sets_knobs_on_matrix_kernels_and_parameters_wherever_they_are() {
    let folder = tempdir().unwrap();
    let jit = open(&Device::interpreter(), folder.path());
    assert_eq!(origins(&flagged(&jit, "").unwrap()), [Model; 3]);
    let chosen = flagged(&jit, " band = 3, bm=7").unwrap();
    assert_eq!(origins(&chosen), [Flag, Flag, Model]);
    assert_eq!(field(&chosen, "BM"), [Some(7), Some(7), None]);
    assert_eq!(field(&chosen, "band"), [Some(3), Some(3), Some(1)]);
    assert_eq!(origins(&flagged(&jit, "WIDTH=8").unwrap()), [Model, Model, Flag]);

    let mut alone = work(16);
    alone.kernels.drain(..2);
    assert_eq!(field(&jit.choose(&alone, &Choice::parse("band=3").unwrap()).unwrap(), "band"), [Some(3)]);
}

#[test]
fn an_impossible_flag_is_an_error_with_its_reason() {
    let folder = tempdir().unwrap();
    let jit = open(&Device::cpu(), folder.path());
    refused(flagged(&jit, "stagez=3"), "no field `stagez`");
    refused(flagged(&jit, "stages"), "not `stages`");
    refused(flagged(&jit, "stages=-1"), "not `stages=-1`");
    refused(flagged(&jit, "BM=8,bm=16"), "two values");
    refused(flagged(&jit, "cluster=2"), "cluster=2");
    refused(flagged(&jit, "BM=0"), "BM");
    refused(flagged(&open(&Device::simulator(Target::sm_90a(), 4, 0), folder.path()), "warps=1000"), "warps");
}

#[test]
fn exact_schedules_must_be_whole_and_agree() {
    let folder = tempdir().unwrap();
    let jit = open(&Device::interpreter(), folder.path());
    let (tiles, plain) = (|rows| schedule(&[("BM", rows), ("BN", 8)]), schedule(&[("WIDTH", 8)]));
    let exact = |schedules: &[Schedule]| jit.choose(&work(1), &Choice::Exact(schedules.to_vec()));
    exact(&[tiles(8), tiles(8), plain.clone()]).unwrap();
    refused(exact(&[tiles(8), tiles(16), plain.clone()]), "must share one `BM`");
    refused(exact(&[tiles(8), plain.clone(), plain]), "no value for `BM`");
    refused(exact(&[tiles(8)]), "has 3 kernels");
}

#[test]
fn a_row_serves_its_own_bucket_and_near_ones_only() {
    let (folder, device) = (tempdir().unwrap(), Device::interpreter());
    let path = [1, 8, 32].map(|tokens| tune(&device, folder.path(), tokens, |_| ()))[0].display().to_string();
    let jit = open(&device, folder.path());
    for (tokens, row) in [(0, 1), (2, 1), (3, 8), (8, 8), (9, 32), (24, 32), (64, 32)] {
        let chosen = jit.choose(&work(tokens), &Choice::Best).unwrap();
        assert_eq!((origins(&chosen), field(&chosen, "BM")[0]), (vec![FromTable; 3], Some(row + 2)));
        assert_eq!(chosen[0].table.as_ref(), Some(&path));
    }
    assert_eq!(origins(&jit.choose(&work(8), &Choice::Model).unwrap()), [Model; 3]);
    assert_eq!(jit.take_notes(), [""; 0]);
    assert_eq!(origins(&jit.choose(&work(2048), &Choice::Best).unwrap()), [Model; 3]);
    assert_eq!(origins(&jit.choose(&work(512), &Choice::Best).unwrap()), [Model; 3]);
    assert!(matches!(&jit.take_notes()[..], [note] if note.contains("uncovered at 2048 tokens")));
}

#[test]
fn a_near_row_that_breaks_the_pins_of_this_bucket_gives_way_to_the_next() {
    let (folder, device) = (tempdir().unwrap(), Device::interpreter());
    for tokens in [4, 16] {
        tune(&device, folder.path(), tokens, |_| ());
    }
    let jit = open(&device, folder.path());
    let pinned = |tokens, rows| {
        let mut work = work(tokens);
        work.kernels[0].pinned = vec![("BM".into(), rows)];
        jit.choose(&work, &Choice::Best)
    };
    for rows in [4 + 2, 16 + 2] {
        assert_eq!(origins(&pinned(8, rows).unwrap()), [FromTable; 3]);
    }
    assert_eq!(origins(&pinned(8, 8).unwrap()), [Model; 3]);
    refused(pinned(16, 8), "the op's settings need `BM` to be 8");
}

#[test]
fn a_flag_overrides_a_row_and_the_model_fills_its_gaps() {
    let (folder, device) = (tempdir().unwrap(), Device::interpreter());
    tune(&device, folder.path(), 16, |row| _ = row.schedules.remove("second"));
    let jit = open(&device, folder.path());
    let chosen = flagged(&jit, "").unwrap();
    assert_eq!(origins(&chosen), [FromTable, Model, FromTable]);
    assert_eq!(field(&chosen, "BM"), [Some(18), Some(18), None]);
    let chosen = flagged(&jit, "band=2").unwrap();
    assert_eq!((origins(&chosen), field(&chosen, "BN")[0]), (vec![Flag, Flag, FromTable], Some(24)));
}

#[test]
fn an_impossible_row_is_an_error_unless_the_source_has_changed_since() {
    let (folder, device) = (tempdir().unwrap(), Device::cpu());
    let clustered = |row: &mut Row| row.schedules.get_mut("first").unwrap().cluster = 2;
    let path = tune(&device, folder.path(), 16, clustered);
    let choose = || flagged(&open(&device, folder.path()), "");
    refused(choose(), &format!("{}:6: ", path.display()));
    refused(choose(), "cluster=2");
    tune(&device, folder.path(), 16, |row| _ = row.schedules.insert("frist".into(), schedule(&[])));
    refused(choose(), "no kernel `frist`");
    tune(&device, folder.path(), 16, |row| {
        _ = row.schedules.insert("plain".into(), schedule(&[("WIDTH", 4), ("stage", 2)]))
    });
    refused(choose(), "no field `stage`");

    tune(&device, folder.path(), 16, |row| {
        clustered(row);
        row.source = Some("older".into());
    });
    let jit = open(&device, folder.path());
    assert_eq!(origins(&flagged(&jit, "").unwrap()), [Model; 3]);
    assert!(jit.take_notes()[0].contains("measured with other source"));
}

#[test]
fn a_row_is_found_in_any_letter_case_and_one_for_no_op_is_reported() {
    let (folder, device) = (tempdir().unwrap(), Device::interpreter());
    let path = tune(&device, folder.path(), 16, |_| ());
    let text = fs::read_to_string(&path).unwrap().replace("{ k = ", "{ K = ");
    let with_op = |op: &str| {
        fs::write(&path, text.replace("three", op)).unwrap();
        let jit = open(&device, folder.path());
        (origins(&jit.choose(&work(16), &Choice::Best).unwrap()), jit.take_notes().join("\n"))
    };
    assert_eq!(with_op("THREE "), (vec![Origin::Table; 3], String::new()));
    assert_eq!(with_op("other.tile@0123"), (vec![Model; 3], String::new()));
    let (from, notes) = with_op("tree");
    assert!(from == [Model; 3] && notes.contains(".toml:6: not using the row: there is no op `tree`"), "{notes}");
}

#[test]
fn a_table_of_another_toolchain_is_passed_over_and_reported_once() {
    let (folder, device) = (tempdir().unwrap(), Device::interpreter());
    let path = tune(&device, folder.path(), 16, |_| ());
    let passed_over = |why: &str| {
        let jit = open(&device, folder.path());
        for tokens in [16, 24] {
            assert_eq!(origins(&jit.choose(&work(tokens), &Choice::Best).unwrap()), [Model; 3]);
        }
        let notes = jit.take_notes();
        assert!(notes.len() == 1 && notes[0].contains(why), "{notes:?}");
        assert!(notes[0].contains("run `tilewright tables upgrade --tables /"), "{notes:?}");
        refused(flagged(&Jit::new(&device, Options { strict_tables: true, ..options(folder.path()) }), ""), why);
    };
    let mut table = Table::read(&path).unwrap();
    table.id.toolchain = "llvm-3".into();
    fs::write(&path, table.to_toml()).unwrap();
    passed_over("its path says otherwise");
    fs::remove_file(&path).unwrap();
    table.merge_into(folder.path()).unwrap();
    passed_over("it is for the toolchain llvm-3");

    // Once its row has been carried forward, it is no news.
    tune(&device, folder.path(), 16, |_| ());
    let jit = Jit::new(&device, Options { strict_tables: true, ..options(folder.path()) });
    assert_eq!((origins(&flagged(&jit, "").unwrap()), jit.take_notes()), (vec![FromTable; 3], Vec::new()));
}

/// Its assembler reports a spill for the first so many kernels.
fn spilling_in(cache: &Path, times: u32) -> Jit {
    let options = Options { cache: Some(cache.into()), isolated: true, ..Options::default() };
    let (mut jit, calls) = (Jit::for_target(Target::sm_90a(), None, None, options), AtomicU32::new(0));
    let link = move |_: &str, _: &str| {
        let bytes = if calls.fetch_add(1, Ordering::Relaxed) < times { 64 } else { 0 };
        Ok(Assembled { cubin: Vec::new(), log: format!("{bytes} bytes spill stores, used 255 registers") })
    };
    jit.assembler = Ok(Assembler::Driver { version: "test".into(), link: Arc::new(link) });
    jit
}

#[test]
fn one_spill_does_not_rule_out_every_schedule_that_needs_as_many_registers() {
    let folder = tempdir().unwrap();
    let jit = spilling_in(folder.path(), 1);
    let mut single = work(65536);
    (single.kernels, single.shared) = (vec![super::model::gemm(4096, 4096, 4096)], Vec::new());
    let guesses = model::rank(jit.hardware(), &single.kernels[0], &[], &[]).unwrap();
    assert!(guesses[1].pressure >= guesses[0].pressure, "{guesses:#?}");
    assert_eq!(jit.choose(&single, &Choice::Best).unwrap()[0].report.schedule, guesses[1].schedule);
}

#[test]
fn a_guess_that_spills_gives_way_to_the_next_unless_all_spill_or_it_was_stated() {
    let folder = tempdir().unwrap();
    let spilling = |times| spilling_in(folder.path(), times);
    let mut single = work(65536);
    single.kernels = vec![single.kernels.remove(1)];
    let jit = spilling(1);
    let guesses = model::rank(jit.hardware(), &single.kernels[0], &[], &single.shared).unwrap();
    for choice in [Choice::Exact(vec![guesses[0].schedule.clone()]), Choice::Best] {
        let mut always = spilling(u32::MAX);
        always.store = None;
        let report = always.choose(&single, &choice).unwrap().remove(0).report;
        assert_eq!(report.schedule, guesses[0].schedule);
        assert!(report.remarks.iter().any(|it| it.is_serious && it.line > 0 && it.reason.contains("spills 64 bytes")));
    }
    let report = jit.choose(&single, &Choice::Best).unwrap().remove(0).report;
    let lighter = model::lighter(jit.hardware(), &single.kernels[0], &[], guesses[0].pressure);
    assert!(guesses[1..].iter().chain(&lighter).any(|it| it.schedule == report.schedule), "{}", report.schedule);
    assert!(report.cache == CacheUse::Miss && report.remarks.iter().all(|it| !it.is_serious));

    // The choice is remembered, so a later run does not compile the first guess again.
    let later = spilling(0);
    assert_eq!(later.choose(&single, &Choice::Best).unwrap()[0].report.schedule, report.schedule);
    assert_eq!(later.counters().misses, 0);
}
