//! `tables`, and what runs do with tables that are edited, stale or wrong.

use crate::sandbox::{Ran, Sandbox};
use serde_json::{Value, json};
use std::fs;

const HASTY: &str = "hasty.tile --set m=16 n=64 k=512 --tables tables";

/// Gives the table's path.
fn tune_hasty(sandbox: &Sandbox) -> String {
    sandbox.json(&format!("tune {HASTY}"))["table"].as_str().unwrap().to_owned()
}

fn origin(sandbox: &Sandbox, op: &str) -> (Value, String) {
    let ran = sandbox.ok(&format!("compile {op} -o out --json"));
    (ran.json()["kernels"][0]["schedule_from"].take(), ran.stderr)
}

#[test]
fn an_audit_lists_the_wrong_the_slower_and_the_stale() {
    let sandbox = Sandbox::new();
    let table = tune_hasty(&sandbox);
    let text = sandbox.read(&table);
    let with = |field: &str, value: &str| {
        let edit = |line: &str| if line.starts_with(field) { format!("{field}{value}\n") } else { format!("{line}\n") };
        text.replace("\nus = ", "\nus = 9999").lines().map(edit).collect::<String>()
    };
    for (field, value, status, listed, why) in [
        ("tokens = ", "16", 0, "ok", ""),
        ("schedule.hasty = ", "{ SKIP = 1 }", 1, "wrong", "wrong result"),
        ("schedule.hasty = ", "{ SKIP = 0, cluster = 2 }", 1, "wrong", "cluster"),
        ("us = ", "0.001", 0, "slower", "its recorded time"),
        ("compiler = ", "'0.0.1'", 0, "stale", "compiler 0.0.1"),
    ] {
        sandbox.write(&table, with(field, value));
        let ran = sandbox.run("tables audit --tables tables --json");
        let row = &ran.json()["rows"][0];
        assert!(ran.status == Some(status) && row["status"] == listed && row["line"] == 6, "{row}");
        assert!(row["reasons"].to_string().contains(why), "{row}");
    }
    assert_eq!(sandbox.run("tables audit --tables tables --strict-tables").status, Some(1));
    assert_eq!(origin(&sandbox, &format!("{HASTY} --strict-tables")).0, "table");
    fs::remove_file(sandbox.path("hasty.tile")).unwrap();
    let ran = sandbox.run("tables audit --tables tables");
    assert!(ran.status == Some(1) && ran.stdout.contains(":6: unchecked: "), "{}", ran.stdout);
}

#[test]
fn an_old_table_is_not_used_until_the_command_that_is_named_carries_it_forward() {
    let sandbox = Sandbox::new();
    let table = tune_hasty(&sandbox);
    let old = sandbox.read(&table).replace("llvm-22", "llvm-21").replace("{ SKIP = 0", "{ SKIP = 0, band = 5 } #");
    // Put the old table in its own folder, and then at the new table's path.
    for place in [table.replace("llvm-22", "llvm-21"), table.clone()] {
        fs::remove_dir_all(sandbox.path("tables")).unwrap();
        sandbox.write(&place, &old);
        let (from, said) = origin(&sandbox, HASTY);
        assert!(from == "model" && said.matches("not using").count() == 1, "{said}");
        sandbox.refuses(&format!("compile {HASTY} --strict-tables -o out"), &[&place, "llvm-21"]);
        assert_eq!(sandbox.json("tables audit --tables tables")["counts"]["stale"], 1);

        let command = said.split('`').nth(1).unwrap().strip_prefix("tilewright ").unwrap();
        let row = sandbox.json(command)["rows"][0].take();
        let mut timed = row["candidates"].as_array().unwrap().iter().filter(|trial| trial["us"].is_f64());
        assert_eq!(timed.nth(1).unwrap()["schedules"]["hasty"]["band"], 5, "{row}");
        let (from, said) = origin(&sandbox, &format!("{HASTY} --strict-tables"));
        assert!(from == "table" && !said.contains("not using"), "{said}");
        assert_eq!(sandbox.json(command)["rows"][0]["status"], "kept");
    }
}

#[test]
fn a_row_may_be_written_by_hand_and_a_misspelt_one_is_named() {
    let sandbox = Sandbox::new();
    let table = tune_hasty(&sandbox);
    let (text, gemm) = (sandbox.read(&table), "gemm --set m=4 n=32 k=64 --tables tables");
    let row = "\n[[row]]\nop = 'gemm'\nshape = { N = 32, k = 64 }\ntokens = 3\nschedule.gemm = { BM = 2, BN = 32, BK = 64 }\n";
    sandbox.write(&table, text.clone() + row);
    assert_eq!(origin(&sandbox, gemm).0, "table");
    let (from, said) = origin(&sandbox, &gemm.replace("m=4", "m=2048"));
    assert!(from == "model" && said.contains("uncovered at 2048 tokens"), "{said}");

    sandbox.write(
        &table,
        text.clone() + row + &row.replace("N = 32, k", "format = 'bf16', N = 32, k").replace("BM = 2", "BM = 3"),
    );
    let said = origin(&sandbox, gemm).1;
    assert!(said.contains("BM=3") && said.contains("has the same shape"), "{said}");

    sandbox.write(&table, text.replace("K = 512", "KK = 512") + &row.replace("k = 64", "kk = 64"));
    for (op, line, name) in [(gemm, text.lines().count() + 2, "`kk`"), (HASTY, 6, "`KK`")] {
        let (from, said) = origin(&sandbox, op);
        let note = said.lines().find(|note| note.contains(&format!("{table}:{line}: not using the row")));
        assert!(from == "model" && note.is_some_and(|note| note.contains(name)), "{said}");
    }
    sandbox.refuses(&format!("compile {gemm} --strict-tables -o out"), &["`kk`"]);
}

#[test]
fn shards_are_merged_and_compared() {
    let sandbox = Sandbox::new();
    for (shard, folder) in [(1, "a"), (2, "b")] {
        sandbox.ok(&format!("tune hasty.tile --set n=64 k=512 --tokens 1,4,16 --shard {shard}/2 --tables {folder}"));
    }
    let merged = sandbox.json("tables merge a b --tables all")["tables"][0].take();
    let diff = sandbox.json("tables diff a all");
    assert_eq!((&merged["rows"], &diff["same"]), (&json!(3), &json!(2)));
    assert!(diff["rows"][0]["change"] == "added" && diff["rows"][0]["new"]["tokens"] == 4, "{diff}");

    let path = merged["path"].as_str().unwrap();
    sandbox.write("slow.toml", sandbox.read(path).replace("\nus = ", "\nus = 9999"));
    sandbox.ok("tables merge slow.toml --tables all");
    assert_eq!(sandbox.json(&format!("tables diff slow.toml {path}"))["rows"][2]["change"], "retimed");
    sandbox.write(&path.replace("all/x86_64/llvm-22", "c/x86_64/llvm-21"), sandbox.read(path));
    sandbox.refuses("tables merge c --tables all", &["its path says otherwise"]);
    sandbox.refuses("tables diff a nowhere", &["nowhere"]);
}

#[test]
fn an_imported_file_gives_a_shape_its_token_counts_and_first_candidates() {
    let sandbox = Sandbox::new();
    let config = json!({ "BLOCK_SIZE_M": 3, "BLOCK_SIZE_N": 48, "BLOCK_SIZE_K": 64, "num_warps": 8, "num_stages": 3 });
    sandbox.write("theirs/v1/N=96,K=64,device_name=Some_GPU.json", json!({ "24": config }).to_string());
    sandbox.write("theirs/v1/E=4,N=32,device_name=Some_GPU.json", json!({ "1": config }).to_string());
    sandbox.write("theirs/other.json", "[]");
    let files = sandbox.json("tables import theirs --tables tables")["files"].take();
    assert_eq!((&files[0]["missing"], &files[1]["missing"]), (&json!(["hidden", "top_k"]), &json!([])));
    assert_eq!(origin(&sandbox, "gemm --set m=24 n=96 k=64 --tables tables").0, "model");

    let ran = sandbox.ok("tune --imported --tables tables --budget 6 --json");
    let rows = &ran.json()["rows"];
    assert!(rows[0]["tokens"] == 24 && rows[1].is_null() && ran.stderr.contains("hidden=..."), "{}", ran.stderr);
    let first = rows[0]["candidates"].as_array().unwrap().iter().filter(|trial| trial["us"].is_f64()).nth(1).unwrap();
    assert!(first["schedules"]["gemm"]["BM"] == 3 && first["schedules"]["gemm"]["BN"] == 48, "{first}");
    assert_eq!(
        sandbox.json("tables import theirs --tables tables --set hidden=64 top_k=2")["files"][0]["missing"],
        json!([])
    );
    sandbox.refuses("tables import theirs --tables tables --set hiden=64", &["`hiden`"]);
    sandbox.refuses("tables import theirs/other.json", &["other.json", "E=...,N=..."]);
}

#[test]
fn the_built_in_tables_can_be_left_out() {
    let sandbox = Sandbox::new();
    let line = "compile gemm --set m=4096 n=4096 k=4096 --target sm_90a --toolchain cuda-13.0 -o out --json";
    let origin = |ran: Ran| ran.json()["kernels"][0]["schedule_from"].clone();
    assert_eq!(origin(sandbox.run(line)), "table");
    assert_eq!(origin(Ran::of(sandbox.command(line).env("TILEWRIGHT_BUILT_IN_TABLES", "none"))), "model");
}
