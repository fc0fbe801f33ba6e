//! The format of a table, and writing one.

use super::refused;
use crate::{Jit, Options, Row, Table, TableId, bucket};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use tempfile::tempdir;
use tilewright_passes::Target;

/// Tables of this version are in users' hands, so this file never changes.
const VERSION_1: &str = include_str!("table-v1.toml");

fn fixture() -> Table {
    Table::parse("t.toml", VERSION_1).unwrap()
}

#[test]
fn version_1_is_read_and_written_back_as_it_is() {
    let table = fixture();
    let Row { key, tokens, schedules, us, .. } = &table.rows[0];
    assert_eq!((key.to_string(), *tokens, *us), ("gemm bias=true format=bf16 k=4096 n=1024".into(), 16, Some(7.25)));
    assert_eq!(schedules["gemm"].to_string(), "BK=64,BM=16,BN=64,stages=8,lag=1,swap=1");
    assert_eq!(table.to_toml(), VERSION_1);
    assert_eq!(Table::parse("t.toml", &format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"))).unwrap(), table);
}

#[test]
fn a_fault_is_named_by_file_and_line() {
    let edited = |from, to| Table::parse("t.toml", &VERSION_1.replacen(from, to, 1));
    refused(edited("version = 1", "version = 2\nnew = true"), "t.toml:1: the table has format version 2");
    refused(edited("stages = 8", "stages = -8"), "t.toml:10: ");
    refused(edited("stages = 8", "stages = \"deep\""), "t.toml:10: ");
    refused(edited("tokens = 4096", "tokens = 0"), "t.toml:18: `tokens`");
    refused(edited("us = 7.250", "us = nan"), "t.toml:6: `us`");
    refused(edited("us = 7.250", "ms = 7.250"), "t.toml:11: unknown field `ms`");
    refused(edited("tokens = 4096\n", ""), "t.toml:18: missing field `tokens`");
    refused(edited("k = 4096", "k = [4096]"), "t.toml:6: `shape.k`");
    refused(edited("[[row]]", "[[row"), "t.toml:6: ");
    let twice = VERSION_1.to_owned() + &VERSION_1[VERSION_1.find("[[row]]").unwrap()..];
    refused(Table::parse("t.toml", &twice), "t.toml:44: line 6 already has a row");
}

#[test]
fn a_path_is_three_plain_parts_whatever_the_names() {
    let path = |toolchain: &str, device: &str| {
        TableId { arch: "x86_64".into(), toolchain: toolchain.into(), device: device.into() }.path(Path::new("t"))
    };
    assert_eq!(
        path("LLVM-22", "Intel(R) Xeon(R) CPU @ 2.20GHz"),
        Path::new("t/x86_64/llvm-22/intel-xeon-cpu-2-20ghz.toml")
    );
    assert_eq!(path("../..", "/"), Path::new("t/x86_64/unnamed/unnamed.toml"));
}

#[test]
fn concurrent_writers_lose_no_row_and_a_new_row_replaces_its_like() {
    let (folder, table) = (tempdir().unwrap(), fixture());
    let write = |tokens, us| {
        let rows = vec![Row { tokens, us: Some(us), ..table.rows[0].clone() }];
        Table { id: table.id.clone(), rows }.merge_into(folder.path()).unwrap()
    };
    std::thread::scope(|scope| (0..12).for_each(|power| _ = scope.spawn(move || write(1 << power, 1.0))));
    let merged = Table::read(&write(1, 9.0)).unwrap();
    let expected: Vec<_> = (0..12).map(|power| (1 << power, if power == 0 { 9.0 } else { 1.0 })).collect();
    assert_eq!(merged.rows.iter().map(|row| (row.tokens, row.us.unwrap())).collect::<Vec<_>>(), expected);
}

#[test]
fn a_write_keeps_what_was_written_by_hand() {
    let (folder, mut table) = (tempdir().unwrap(), fixture());
    let path = table.merge_into(folder.path()).unwrap();
    let edited =
        VERSION_1.replacen("\n[[row]]", "\n# Decode.\n[[row]]", 1).replace("tokens = 4096", "tokens=4096 # mine");
    fs::write(&path, format!("# Ours.\n{edited}")).unwrap();
    table.rows.truncate(1);
    table.rows[0].us = Some(7.0);
    table.merge_into(folder.path()).unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), format!("# Ours.\n{}", edited.replace("7.250", "7.000")));

    let head = &VERSION_1[..VERSION_1.find("[[row]]").unwrap()];
    let inline = |tokens| format!("{{ op = 'gemm', shape = {{}}, tokens = {tokens}, schedule = {{}} }}");
    fs::write(&path, format!("{head}# Above.\nrow = [\n# Inside.\n{}, {}]", inline(1), inline(2))).unwrap();
    assert_eq!(Table::read(&table.merge_into(folder.path()).unwrap()).unwrap().rows.len(), 3);
    assert!(["# Above.", "# Inside."].iter().all(|comment| fs::read_to_string(&path).unwrap().contains(comment)));

    let (start, schedule) = (VERSION_1.find("[[row]]").unwrap(), VERSION_1.find("schedule.").unwrap());
    let by_hand = format!("{head}{}us = 9.0\n[row.schedule.gemm]\nBM = 24\n", &VERSION_1[start..schedule]);
    fs::write(&path, by_hand).unwrap();
    assert_eq!(Table::read(&table.merge_into(folder.path()).unwrap()).unwrap(), table);
    assert!(fs::read_to_string(&path).unwrap().contains("# was: BM = 24"));
}

#[test]
fn a_file_that_is_not_understood_is_not_overwritten() {
    let (folder, table) = (tempdir().unwrap(), fixture());
    let path = table.merge_into(folder.path()).unwrap();
    for (text, why) in [("version = 7".into(), "version 7"), (VERSION_1.replace("13.0", "12.8"), "cuda-12.8")] {
        fs::write(&path, &text).unwrap();
        refused(table.merge_into(folder.path()), why);
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
    }
}

#[test]
fn a_row_that_could_not_be_read_back_is_not_written() {
    let (folder, mut table) = (tempdir().unwrap(), fixture());
    table.rows[0].us = Some(f64::INFINITY);
    refused(table.merge_into(folder.path()), "`us`");
    assert!(!table.id.path(folder.path()).exists());
}

#[test]
fn the_built_in_tables_are_well_formed_and_in_their_places() {
    let jit = Jit::for_target(Target::sm_90a(), None, None, Options::default());
    let built_in: Vec<_> =
        jit.tables().survey().into_iter().filter(|found| found.path.ends_with("(built in)")).collect();
    let folders = |path: &Path| fs::read_dir(path).into_iter().flatten().map(|entry| entry.unwrap().path());
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tuning-tables");
    assert_eq!(built_in.len(), folders(&root).flat_map(|arch| folders(&arch)).flat_map(|it| folders(&it)).count());
    for found in built_in {
        let table = found.table.unwrap();
        assert!(found.path.starts_with(table.id.path(Path::new("tuning-tables")).to_str().unwrap()), "{}", found.path);
        assert!(table.rows.iter().all(|row| bucket(row.tokens) == row.tokens), "{}", found.path);
    }
}

#[test]
fn an_edited_schedule_was_never_measured_and_stays_as_a_comment_when_it_is_replaced() {
    let (folder, table) = (tempdir().unwrap(), fixture());
    let path = table.merge_into(folder.path()).unwrap();
    fs::write(&path, VERSION_1.replacen("stages = 8", "stages = 7", 1)).unwrap();
    let Row { us, compiler, .. } = &Table::read(&path).unwrap().rows[0];
    assert_eq!((us, compiler), (&None, &None));

    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
    assert_eq!(Table::read(&table.merge_into(folder.path()).unwrap()).unwrap(), table);
    assert!(
        fs::read_to_string(&path).unwrap().lines().any(|it| it.starts_with("# was: ") && it.contains("stages = 7"))
    );
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
}
