//! How tuning behaves when a candidate, a worker or the tuner itself dies.

use crate::sandbox::{Ran, Sandbox};
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use tilewright_device::Device;
use tilewright_jit::{Jit, Options, Table};
use tilewright_ops::{Op, Settings};
use tilewright_tuner::{Job, Task, Workers, tune};

const WIDE: &str = "
dyn M
tune WIDTH in [16, 32, 64, 128, 256, 512]
kernel wide(x: [M, 512] f32, y: mut [M, 512] f32) {
    for (m, n) in tiles(M, 512 by WIDTH) { y[m, n] = x[m, n] + 1 }
}";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("wide.tile", WIDE);
    sandbox
}

fn planted(sandbox: &Sandbox, faults: &str, line: &str) -> Ran {
    Ran::of(sandbox.command(line).env("TILEWRIGHT_PLANT", faults))
}

/// The number of processes whose working directory is the sandbox.
fn processes(sandbox: &Sandbox) -> usize {
    let folders = fs::read_dir("/proc").unwrap().filter_map(|entry| fs::read_link(entry.ok()?.path().join("cwd")).ok());
    folders.filter(|folder| *folder == sandbox.path("")).count()
}

fn wait_until(what: &str, is_so: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(60), "{what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn kill(sandbox: &Sandbox, mut tuner: Child) {
    tuner.kill().unwrap();
    tuner.wait().unwrap();
    wait_until("a worker outlives the tuner", || processes(sandbox) == 0);
}

#[test]
fn a_crash_a_hang_or_a_stray_write_costs_that_candidate_alone() {
    let sandbox = sandbox();
    let ran = planted(&sandbox, "compiler,crash,fault,hang", "tune wide.tile --tokens 4 --timeout 3 --json");
    assert_eq!(ran.status, Some(0), "{}", ran.stderr);
    let row = &ran.json()["rows"][0];
    let (failed, timed): (Vec<_>, Vec<_>) =
        row["candidates"].as_array().unwrap().iter().partition(|it| it["us"].is_null());
    let reasons = [
        "crash: while compiling, the worker ended with signal: 6",
        "crash: the worker ended with signal: 6",
        "crash: the worker ended with signal: 11",
        "hang: no answer in 3.0s",
    ];
    assert!(failed.len() == reasons.len() && timed.len() >= 2, "{row}");
    let table = sandbox.read(ran.json()["table"].as_str().unwrap());
    for (trial, reason) in failed.iter().zip(reasons) {
        assert!(trial["failed"].as_str().unwrap().starts_with(reason), "{trial}");
        assert!(ran.stderr.contains(reason) && table.contains(reason), "{}\n{table}", ran.stderr);
    }
    assert_eq!(processes(&sandbox), 0);
}

#[test]
fn the_budget_holds_while_a_candidate_hangs() {
    let ran = planted(&sandbox(), "hang", "tune wide.tile --tokens 4 --timeout 600 --budget 3 --json");
    assert!(ran.json()["seconds"].as_f64().unwrap() < 5.0, "{}", ran.stdout);
}

#[test]
fn a_killed_tuner_loses_no_row_and_the_same_command_goes_on() {
    let (sandbox, line) = (sandbox(), "tune wide.tile --tables tables");
    let mut tuner = sandbox.command(line).stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(tuner.stderr.take().unwrap()).lines();
    assert!(said.next().unwrap().unwrap().contains(" at 1 tokens: "));
    kill(&sandbox, tuner);
    let finished = sandbox.json("tables show --tables tables")["tables"][0]["rows"].take();
    let finished = finished.as_array().unwrap();
    assert!((1..18).contains(&finished.len()), "{finished:?}");

    let tuning = sandbox.json(line);
    assert_eq!(tuning["rows"].as_array().unwrap().len(), 18);
    for (number, row) in tuning["rows"].as_array().unwrap().iter().enumerate() {
        assert_eq!(row["status"], if number < finished.len() { "kept" } else { "tuned" });
        assert!(finished.get(number).is_none_or(|before| before["us"] == row["us"]));
    }
    assert_eq!(sandbox.json(&format!("{line} --tokens 1 --force"))["rows"][0]["status"], "tuned");
}

#[test]
fn a_compile_that_is_killed_holds_up_no_later_one() {
    let sandbox = Sandbox::new();
    let line = "compile moe --set tokens=24 experts=4 top_k=2 hidden=128 intermediate=64 --cache cache -o out";
    let builder = sandbox.command(line).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    wait_until("nothing is compiled", || sandbox.path("cache/v1/binaries").exists());
    kill(&sandbox, builder);
    assert_eq!(sandbox.json(line)["kernels"].as_array().unwrap().len(), 4);
}

#[test]
fn two_tuners_on_one_table_lose_nothing() {
    let sandbox = sandbox();
    let tune = |shard| sandbox.json(&format!("tune wide.tile --tokens 1,2,4,8,16 --tables tables --shard {shard}/2"));
    let parts =
        std::thread::scope(|scope| [1, 2].map(|shard| scope.spawn(move || tune(shard))).map(|it| it.join().unwrap()));
    assert_eq!(parts.map(|part| part["rows"].as_array().unwrap().len()), [3, 2]);
    assert_eq!(sandbox.json("tables show --tables tables")["tables"][0]["rows"].as_array().unwrap().len(), 5);
}

/// The CPU stands in for both GPUs, so only the bookkeeping is tested. Each worker logs its start, and the first worker
/// on the second GPU is killed at once.
#[test]
fn two_gpus_share_the_rows_and_each_has_several_open() {
    let sandbox = sandbox();
    let script = "cd \"$1\"; gpu=$2; shift 2; echo >> started-$gpu; [ $gpu = 1 ] && mkdir once 2>&- && kill -9 $$
        exec \"$0\" worker --device cpu --target cpu --gpu 0 \"$@\"";
    let home = sandbox.path("").display().to_string();
    let command = |gpu| ["sh", "-c", script, env!("CARGO_BIN_EXE_tilewright"), &home, gpu].map(Into::into).to_vec();
    let workers = Workers { commands: vec![command("0"), command("1")], are_gpus: true, deadline: None, timeout: None };
    let task = |name: &str, sizes: &[&str], tokens: u32| {
        Task::new(Op::new(name, &Settings::parse(sizes).unwrap().with("tokens", tokens)).unwrap(), None, None).unwrap()
    };
    let wide = sandbox.path("wide.tile").display().to_string();
    let both = |tokens| [task(&wide, &[], tokens), task("embedding", &["vocab=50", "hidden=64"], tokens)];
    let tasks = [1, 2, 4, 8, 16, 32, 64].into_iter().flat_map(both).collect();
    let job = Job { tasks, tables: sandbox.path("tables"), shard: (1, 1), force: false, exhaustive: false };
    let jit =
        Jit::new(&Device::cpu(), Options { cache: Some(sandbox.path("cache")), isolated: true, ..Options::default() });

    let tuning = tune(&jit, &job, &workers, |_| ()).unwrap();
    assert!(tuning.rows.iter().flat_map(|row| &row.candidates).all(|trial| trial.us.is_some()), "{tuning:?}");
    assert_eq!(Table::read(&tuning.table.unwrap()).unwrap().rows.len(), 14);
    // The first device's command also starts the compiler.
    assert_eq!(["started-0", "started-1"].map(|name| sandbox.read(name).len()), [2, 2]);
}
