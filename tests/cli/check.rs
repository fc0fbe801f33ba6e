//! `check` on kernels and tables: each kind of injected fault makes it fail, and so does a run that checks nothing.

use crate::sandbox::{Ran, Sandbox};
use safetensors::Dtype;
use serde_json::{Value, json};
use std::fs;

/// The JSON of a run, whose exit status agrees with its verdict.
pub struct Checked(pub Value);

impl Checked {
    #[track_caller]
    pub fn run(sandbox: &Sandbox, flags: &str, verdict: &str) -> Checked {
        let ran = sandbox.run(&format!("check {flags} --json"));
        let found = (ran.json()["verdict"].take(), ran.status);
        assert_eq!(found, (json!(verdict), Some((verdict == "FAIL").into())), "{flags}\n{}", ran.stderr);
        Checked(ran.json())
    }

    /// Asserts the status and the message of the check whose name starts with `start`.
    #[track_caller]
    pub fn has(&self, start: &str, status: &str, said: &str) -> &Checked {
        let checks = self.0["checks"].as_array().unwrap();
        let exact = checks.iter().find(|check| check["name"] == start);
        let check = exact.or_else(|| checks.iter().find(|check| check["name"].as_str().unwrap().starts_with(start)));
        let check = check.unwrap_or_else(|| panic!("no {start} in {}", self.0));
        assert!(check["status"] == status && check["detail"].as_str().unwrap().contains(said), "{check}");
        self
    }
}

#[test]
fn short_sums_fail_a_canary_and_the_command_that_is_printed_repeats_it() {
    let sandbox = Sandbox::new();
    Checked::run(&sandbox, "--only canary", "PASS").has("canary/f16-overflow", "PASS", "wrong with f16 sums");
    let ran = sandbox.run("check --only canary --set accumulate=f16");
    assert!(ran.status == Some(1) && ran.stdout.starts_with("FAIL canary/f16-overflow: "), "{}", ran.stdout);
    assert!(ran.stdout.contains("512") && ran.stdout.contains(" 0 skipped"), "{}", ran.stdout);

    let command = ran.stdout.lines().find(|line| line.contains("--only")).unwrap();
    let words = shlex::split(command).unwrap();
    let again = Ran::of(sandbox.command("").args(&words[1..]));
    assert!(words[0] == "tilewright" && again.stdout.ends_with("FAIL: 0 passed, 1 failed, 0 skipped\n"), "{command}");
}

#[test]
fn a_wrong_row_a_slow_row_and_a_missing_baseline_are_red() {
    let sandbox = Sandbox::new();
    let tuned = sandbox.json("tune hasty.tile --set m=16 n=64 k=512 --tables tables");
    let (table, flags) = (tuned["table"].as_str().unwrap(), "--tables tables --baseline b.json --only");
    Checked::run(&sandbox, &format!("{flags} ^table"), "PASS").has("table/hasty", "PASS", "tolerance");
    let both = Checked::run(&sandbox, &format!("{flags} ^table/|^speed/"), "FAIL");
    assert_eq!(both.has("speed", "SKIP", "no baseline").0["counts"], json!({ "pass": 1, "fail": 0, "skip": 1 }));

    // Other tests run concurrently and disturb timings, so this test sets the baseline's times itself.
    let is_recorded = |_| {
        sandbox.run(&format!("check {flags} ^speed --record --set speed.margin=1"));
        sandbox.path("b.json").exists()
    };
    assert!((0..20).any(is_recorded), "the times were never steady enough");
    let mut baseline: Value = serde_json::from_str(&sandbox.read("b.json")).unwrap();
    for (factor, verdict) in [(1e3, "PASS"), (1e-6, "FAIL")] {
        let row = &mut baseline["speed"].as_object_mut().unwrap().values_mut().next().unwrap()[0];
        (row["us"], row["noise"]) = (json!(row["us"].as_f64().unwrap() * factor), json!(0.01));
        sandbox.write("b.json", baseline.to_string());
        Checked::run(&sandbox, &format!("{flags} ^speed"), verdict).has("speed/hasty", verdict, "the limit is 1.10");
    }

    let (good, before) = (sandbox.read(table), sandbox.read("b.json"));
    sandbox.write(table, good.replace("SKIP = 0", "SKIP = 1"));
    Checked::run(&sandbox, &format!("{flags} ^table|^speed --record"), "FAIL").has("table/", "FAIL", "wrong result");
    assert_eq!(sandbox.read("b.json"), before);
    sandbox.write(table, good.replace("llvm-22", "llvm-21"));
    Checked::run(&sandbox, &format!("{flags} ^table"), "FAIL").has("table/llvm-22", "FAIL", "cannot be used");

    // An edit makes the row stale, and its replacement is still compared with the baseline.
    sandbox.write(table, good);
    sandbox.write("hasty.tile", sandbox.read("hasty.tile").replace("[0, 1, 6]", "[0]"));
    Checked::run(&sandbox, &format!("{flags} ^table|^speed"), "FAIL").has("speed/hasty", "FAIL", "the limit is");

    // As when the GPU is lost, and the CPU is the best device.
    sandbox.write("b.json", before.replace("x86_64/", "sm_90a/"));
    Checked::run(&sandbox, "--baseline b.json --only ^speed/|last-term", "FAIL").has("speed", "SKIP", "is of sm_90a/");
    Checked::run(&sandbox, "--tables typo --strict-tables --only ^table/", "FAIL").has("table", "SKIP", "typo");
}

#[test]
fn a_current_table_elsewhere_hides_no_rows_that_an_upgrade_left_behind() {
    let sandbox = Sandbox::new();
    let tune = |flags: &str| sandbox.json(&format!("tune hasty.tile --set m=16 k=512 {flags}"))["table"].take();
    let table = tune("n=64 --tables tables");
    let table = table.as_str().unwrap();
    sandbox.write(&table.replace("llvm-22", "llvm-21"), sandbox.read(table).replace("llvm-22", "llvm-21"));
    let flags = "--tables tables --strict-tables --only ^table/";
    Checked::run(&sandbox, flags, "PASS");
    fs::remove_file(sandbox.path(table)).unwrap();
    tune("n=32");
    Checked::run(&sandbox, flags, "FAIL").has("table/llvm-21", "SKIP", "tables upgrade");
    tune("n=64");
    Checked::run(&sandbox, flags, "PASS");
}

#[test]
fn two_kernels_of_one_name_are_both_checked() {
    let sandbox = Sandbox::new();
    sandbox.write("other/hasty.tile", sandbox.read("hasty.tile").replace("[0, 1, 6]", "[0, 2]"));
    let tune = |file| sandbox.json(&format!("tune {file} --set m=16 n=64 k=512 --tables tables"))["table"].take();
    let [table, _] = ["hasty.tile", "other/hasty.tile"].map(tune);
    let (table, good) = (table.as_str().unwrap(), sandbox.read(table.as_str().unwrap()));
    for (at, _) in good.match_indices("SKIP = 0") {
        sandbox.write(table, format!("{}{}", &good[..at], good[at..].replacen("SKIP = 0", "SKIP = 2", 1)));
        let checked = Checked::run(&sandbox, "--tables tables --only ^table", "FAIL");
        assert_eq!(checked.0["counts"], json!({ "pass": 1, "fail": 1, "skip": 0 }));
    }
    assert_eq!(good.matches("SKIP = 0").count(), 2);
}

#[test]
fn a_kernel_of_ones_own_is_held_to_the_interpreter_or_to_its_recorded_output() {
    let sandbox = Sandbox::new();
    sandbox.product(Dtype::BF16, [5, 24, 64]);
    sandbox.ok("run scaled.tile --input in.st --output out.st --set scale=2");
    sandbox.write("racy.tile", "kernel racy(x: [M] f32, y: mut [1] f32) { for m in tiles(M) { y[0] = x[m] } }");
    sandbox.write(
        "profiles/p.toml",
        "\u{feff}checks = ['^own/']\r\n\
         own.drawn = { op = '../scaled.tile', set = { m = 9, n = 40, k = 96, scale = 0.5 } }\r\n\
         own.kept = { op = '../scaled.tile', set.scale = 2, input = '../in.st', output = '../out.st' }\r\n\
         own.library = { op = 'gemm', input = '../in.st' }\r\n",
    );
    let flags = "--profile profiles/p.toml";
    let all = Checked::run(&sandbox, flags, "PASS");
    all.has("own/drawn", "PASS", "interpreter").has("own/kept", "PASS", "recorded").has("own/library", "PASS", "64");

    sandbox.write("scaled.tile", sandbox.read("scaled.tile").replace("acc * scale", "acc * scale * 1.01"));
    let racy = "--set own.racy={op='../racy.tile',set.m=64}";
    let edited = Checked::run(&sandbox, &format!("{flags} {racy}"), "FAIL");
    edited
        .has("own/kept", "FAIL", "column 9 is 40.4, not 40.0")
        .has("own/drawn", "PASS", "")
        .has("own/racy", "FAIL", "");
    sandbox.refuses(&format!("check {flags} --set own.kept.output=../in.st"), &["own/kept", "`out`"]);

    sandbox
        .write("a/b/nan.tile", "kernel k(x: [M] f32, y: mut [M] f32) { for m in tiles(M) { y[m] = sqrt(x[m] - 99) } }");
    let nan = "--only ^own -o out --set own.nan.op=a/b/nan.tile own.nan.set.m=8";
    Checked::run(&sandbox, nan, "FAIL").has("own/nan", "SKIP", "no finite number");
    assert!(sandbox.read(&format!("out/{}", sandbox.list("out")[0])).contains("own.nan.op=nan.tile"));
}

#[test]
fn a_run_that_shows_nothing_does_not_pass() {
    let sandbox = Sandbox::new();
    let with = |profile: &str, verdict| {
        sandbox.write("p.toml", profile);
        Checked::run(&sandbox, "--profile p.toml", verdict)
    };
    with("checks = ['^nothing']", "FAIL");
    with("checks = ['^fidelity']", "FAIL").has("fidelity", "SKIP", "no --model");
    let some = "checks = ['last-term', '^fidelity']\n";
    with(some, "PASS");
    Checked::run(&sandbox, "--profile p.toml --baseline absent.json", "FAIL").has("baseline", "SKIP", "absent.json");
    with(&format!("{some}[on.'cpu/llvm-22']\nrequire = ['^fidelity']"), "FAIL");
    with(&format!("{some}[on.'cpu/llvm-21']\nrequire = ['^fidelity']"), "PASS");
    with(&format!("{some}require = ['^fidelity']\n[on.cpu]\nrequire = ['last-term']"), "FAIL");
    with(&format!("{some}require = ['^fidelty']"), "FAIL").has("profile", "SKIP", "matches no check");
    with("checks = ['last-term', '^tabel/']", "FAIL").has("profile", "SKIP", "`^tabel/`");
    with(&format!("{some}waive.canary = 'not today'"), "FAIL").has("canary/last-term", "SKIP", "not today");

    let records = sandbox.list("home/.local/state/tilewright/records");
    sandbox.refuses("check --only ^nothing", &["matches no check"]);
    sandbox.refuses("check --set colour=red", &["colour"]);
    sandbox.refuses("check --profile absent.toml", &["absent.toml"]);
    sandbox.refuses("check --baseline p.toml", &["p.toml", "not a baseline"]);
    let record = format!("home/.local/state/tilewright/records/{}", records[0]);
    sandbox.refuses(&format!("check --baseline {record} --record"), &["not a baseline"]);
    sandbox.refuses("check --set prompt=[{text='a',contains=['']}]", &["empty string"]);
    assert_eq!((records.len(), &records), (20, &sandbox.list("home/.local/state/tilewright/records")));
}

#[test]
fn a_kernel_that_hangs_ends_the_run_with_a_record() {
    let sandbox = Sandbox::new();
    let kernel = "kernel slow(x: [1] f32, y: mut [1] f32) { for m in tiles(1) { var rest = x[m]\n\
                  for i in range(2000000000) { for j in range(2000000000) { rest = rest * 0.5 + 1 } }\n y[m] = rest } }";
    sandbox.write("slow.tile", kernel);
    sandbox.save("in.st", &[("x", &crate::sandbox::Tensor::small(Dtype::F32, &[1]))]);
    sandbox.save("out.st", &[("y", &crate::sandbox::Tensor::small(Dtype::F32, &[1]))]);
    sandbox.write("p.toml", "timeout = 2\nown.slow = { op = 'slow.tile', input = 'in.st', output = 'out.st' }");
    Checked::run(&sandbox, "--profile p.toml --only own/ -o out", "FAIL").has("own/slow", "FAIL", "no progress");
    assert!(sandbox.read(&format!("out/{}", sandbox.list("out")[1])).contains("failures=\"1\""));
}

#[test]
fn a_record_names_what_ran_it_and_no_path_and_makes_a_matrix() {
    let sandbox = Sandbox::new();
    let tables = sandbox.path("my tables");
    let tune = "tune hasty.tile --set m=16 n=64 k=512 --json --tables";
    let table = Ran::of(sandbox.command(tune).arg(&tables)).json()["table"].as_str().unwrap().to_owned();
    sandbox.write(&table, sandbox.read(&table).replace("SKIP = 0", "SKIP = 1"));
    let ran = Ran::of(sandbox.command("check --only ^table|last-term -o out --tables").arg(&tables));
    assert!(ran.status == Some(1) && ran.stdout.contains(&table), "{}", ran.stdout);

    let [json, xml] = [0, 1].map(|file| sandbox.read(&format!("out/{}", sandbox.list("out")[file])));
    let folder = sandbox.path("").file_name().unwrap().to_str().unwrap().to_owned();
    assert!([&json, &xml].iter().all(|text| text.contains(".toml:6") && !text.contains(&folder)), "{json}\n{xml}");
    let record: Value = serde_json::from_str(&json).unwrap();
    let fields = ["version", "ran_on", "target", "toolchain", "verdict"].map(|name| &record[name]);
    assert_eq!(json!(fields), json!([1, "hardware", "cpu", "llvm-22", "FAIL"]));
    assert_eq!(record["tables"][0]["sha256"].as_str().unwrap().len(), 64);

    sandbox.write("page.md", "Before\r\n<!-- matrix -->\r\n<!-- end of matrix -->\r\nAfter\r\n");
    assert_eq!(sandbox.run("check matrix out --into page.md --verify").status, Some(1));
    sandbox.ok("check matrix out --into page.md");
    sandbox.ok("check matrix out --into page.md --verify");
    let page = sandbox.read("page.md");
    assert!(
        page.contains("| 1 passed | **1 failed** | not run | 0.")
            && page.contains("|\r\n")
            && page.ends_with("After\r\n"),
        "{page}"
    );
    sandbox.refuses("check matrix out --into hasty.tile", &["hasty.tile", "<!-- matrix -->"]);
    sandbox.refuses("check matrix page.md", &["page.md", "not a record"]);
}

#[test]
fn the_docs_have_the_matrix_of_the_records() {
    let root = fs::canonicalize(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
    let sandbox = Sandbox::new();
    let ran = Ran::of(sandbox.command("check matrix docs/records --into docs/targets.md --verify").current_dir(root));
    assert_eq!(ran.status, Some(0), "{}{}", ran.stdout, ran.stderr);
}
