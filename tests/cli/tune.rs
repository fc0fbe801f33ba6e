//! `tune`: what may win, and that what wins is found again.

use crate::sandbox::{Sandbox, Tensor};
use safetensors::Dtype::{BF16, F32, I32};
use serde_json::{Value, json};
use std::time::{Duration, Instant};

const FILES: &str = "--input in.st --output out.st";

fn candidates(row: &Value) -> &[Value] {
    row["candidates"].as_array().unwrap()
}

#[test]
fn a_run_uses_the_tuned_row_and_says_so() {
    let sandbox = Sandbox::new();
    let tuning = sandbox.json("tune gemm --set n=64 k=64 --tokens 1,16 --tables tables --budget 8");
    let (table, rows) = (tuning["table"].as_str().unwrap(), tuning["rows"].as_array().unwrap());
    assert!(table.starts_with("tables/x86_64/llvm-22/") && table.ends_with(".toml"), "{table}");
    assert_eq!(rows.iter().map(|row| row["tokens"].as_u64().unwrap()).collect::<Vec<_>>(), [1, 16]);
    assert!(rows.iter().all(|row| row["us"].as_f64().unwrap() <= row["default_us"].as_f64().unwrap()));
    assert!(candidates(&rows[1]).iter().all(|trial| trial["predicted_us"].is_f64() && trial["us"].is_f64()));

    let expected = sandbox.product(BF16, [16, 64, 64]);
    let ran = sandbox.ok(&format!("run gemm {FILES} --tables tables --json"));
    let kernel = &ran.json()["kernels"][0];
    assert!(kernel["schedule_from"] == "table" && kernel["schedule"] == rows[1]["schedules"]["gemm"], "{kernel}");
    assert!(ran.stderr.contains(table), "{}", ran.stderr);
    assert_eq!(sandbox.load("out.st", "out"), expected);

    let origin = |flags: &str| sandbox.json(&format!("run gemm {FILES} {flags}"))["kernels"][0]["schedule_from"].take();
    assert_eq!(origin(""), "model");
    assert_eq!(origin("--tables tables --schedule BM=2"), "flag");
    sandbox.product(BF16, [2048, 64, 64]);
    assert_eq!(origin("--tables tables"), "model");

    let shown = sandbox.json("tables show --tables tables");
    assert!(shown["tables"][0]["path"] == table && shown["tables"][0]["rows"][1]["us"] == rows[1]["us"], "{shown}");
}

#[test]
fn a_users_file_is_tuned_into_the_users_folder_until_it_changes() {
    let sandbox = Sandbox::new();
    let row = sandbox.json("tune scaled.tile --set n=64 k=64 scale=2 --tokens 8 --budget 5")["rows"][0].take();
    assert!(row["schedules"]["scaled"]["DEPTH"].is_u64(), "{row}");
    let expected: Vec<_> = sandbox.product(BF16, [8, 64, 64]).values.iter().map(|value| value * 3.0).collect();
    let kernel = || sandbox.json(&format!("run scaled.tile {FILES} --set scale=3"))["kernels"][0].take();
    assert!(kernel()["schedule_from"] == "table" && kernel()["schedule"] == row["schedules"]["scaled"]);
    assert_eq!(sandbox.load("out.st", "out").values, expected);
    sandbox.write("scaled.tile", sandbox.read("scaled.tile").replace("acc * scale", "acc + scale"));
    assert_eq!(kernel()["schedule_from"], "model");
    sandbox.refuses(&format!("run scaled.tile {FILES} --set scale=3 --strict-tables"), &["edited or renamed"]);
}

#[test]
fn a_fast_but_wrong_candidate_is_dropped() {
    let sandbox = Sandbox::new();
    // The interpreter runs all tiles of the first size, and a sample of the second's.
    for size in ["m=16 n=128", "m=2048 n=1024"] {
        let ran = sandbox.ok(&format!("tune hasty.tile --set {size} k=512 --tables tables --json"));
        let row = &ran.json()["rows"][0];
        assert_eq!(row["schedules"]["hasty"]["SKIP"], 0);
        let (honest, hasty): (Vec<_>, Vec<_>) =
            candidates(row).iter().partition(|it| it["schedules"]["hasty"]["SKIP"] == 0);
        assert!(honest.iter().all(|trial| trial["us"].is_f64()));
        assert!(hasty.iter().all(|trial| trial["failed"].as_str().unwrap().starts_with("wrong result")), "{row}");
        assert!(hasty.iter().any(|trial| trial["schedules"]["hasty"]["SKIP"] == 6));
        assert!(ran.stderr.contains("warning: dropped hasty: SKIP=6"), "{}", ran.stderr);
    }
}

#[test]
fn a_kernel_with_indices_is_tuned_on_given_tensors() {
    let sandbox = Sandbox::new();
    let ids = Tensor::new(I32, &[3], &[2.0, -1.0, 0.0]);
    sandbox.save("in.st", &[("ids", &ids), ("table", &Tensor::small(F32, &[3, 100]))]);
    let row = sandbox.json("tune lookup.tile --input in.st")["rows"][0].take();
    assert!(candidates(&row).len() == 2 && candidates(&row).iter().all(|trial| trial["us"].is_f64()), "{row}");
    assert_eq!(sandbox.json(&format!("run lookup.tile {FILES}"))["kernels"][0]["schedule_from"], "table");
}

#[test]
fn the_kernels_of_a_layer_keep_one_block_height_and_the_budget_holds() {
    let (sandbox, start) = (Sandbox::new(), Instant::now());
    let moe = "moe --set experts=4 hidden=128 intermediate=64 top_k=2 tokens=24 --tables tables";
    let row = sandbox.json(&format!("tune {moe} --budget 6 --routing skewed"))["rows"][0].take();
    // The margin is for a busy machine.
    assert!(start.elapsed() < Duration::from_secs(9));
    for trial in candidates(&row) {
        assert_eq!(trial["schedules"]["moe_up"]["BM"], trial["schedules"]["moe_down"]["BM"]);
        assert!(trial["us"].is_f64(), "{trial}");
    }
    for kernel in sandbox.json(&format!("compile {moe}"))["kernels"].as_array().unwrap() {
        assert_eq!(kernel["schedule_from"], "table");
        assert_eq!(kernel["schedule"], row["schedules"][kernel["name"].as_str().unwrap()]);
    }
}

#[test]
fn a_model_is_tuned_from_its_config_alone() {
    let sandbox = Sandbox::new();
    let config = json!({
        "model_type": "granitemoe", "vocab_size": 50, "hidden_size": 64, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2,
        "intermediate_size": 32,
    });
    sandbox.write("model/config.json", config.to_string());
    sandbox.refuses("tune --model ./model --tp 3", &["--tp 3"]);
    let tuning = sandbox.json("tune --model ./model --tp 2 --format f16 --tokens 1 --tables tables --budget 20");
    let rows = tuning["rows"].as_array().unwrap();
    assert!(rows.iter().any(|row| row["op"] == "attention_decode" && row["shape"]["kv_heads"] == "1"), "{tuning}");
    let moe = "compile moe --set tokens=1 experts=4 top_k=2 hidden=64 intermediate=16 format=f16 --tables tables";
    assert_eq!(sandbox.json(moe)["kernels"][0]["schedule_from"], "table");
}

#[test]
fn rows_past_the_budget_are_listed_as_skipped() {
    let ran = Sandbox::new().run("tune gemm --set n=64 k=64 --tokens 1,16,256 --budget 0.000001 --json");
    assert_eq!((ran.status, &ran.json()["table"]), (Some(1), &Value::Null));
    assert!((0..3).all(|row| ran.json()["rows"][row]["status"] == "skipped"), "{}", ran.stdout);
}

#[test]
fn a_table_that_cannot_be_read_is_named_and_left_alone() {
    let sandbox = Sandbox::new();
    let tune = "tune hasty.tile --set m=1 n=64 k=512 --tables tables";
    let table = sandbox.json(tune)["table"].as_str().unwrap().to_owned();
    let damaged = sandbox.read(&table).replace("tokens = 1", "tokens = one");
    sandbox.write(&table, &damaged);
    let line = 1 + damaged.lines().position(|line| line == "tokens = one").unwrap();
    sandbox.refuses(tune, &[&format!("{table}:{line}:")]);
    sandbox.refuses("tables show --tables tables", &[&format!("{table}:{line}:")]);
    assert_eq!(sandbox.read(&table), damaged);
}

#[test]
fn a_recorded_routing_is_checked_and_sets_the_floor() {
    let sandbox = Sandbox::new();
    let moe = "tune moe --set experts=64 hidden=128 intermediate=64 top_k=2 tokens=4 --routing ids.st";
    let record = |shape: &[usize], ids: &[f32]| sandbox.save("ids.st", &[("topk_ids", &Tensor::new(I32, shape, ids))]);
    sandbox.refuses(moe, &["ids.st", "skewed"]);
    record(&[1, 3], &[0.0, 1.0, 2.0]);
    sandbox.refuses(moe, &["[tokens, 2]"]);
    record(&[1, 2], &[0.0, 64.0]);
    sandbox.refuses(moe, &["holds 64"]);
    record(&[1, 2], &[0.0, 63.0]);
    let floor =
        |line: &str| sandbox.run(&format!("{line} --budget 0.000001 --json")).json()["rows"][0]["floor_us"].as_f64();
    assert!(floor(moe).unwrap() < floor(&moe.replace("ids.st", "uniform")).unwrap());
}

#[test]
fn the_report_is_one_page_in_which_names_stay_text() {
    let sandbox = Sandbox::new();
    sandbox.write("<b>.tile", sandbox.read("hasty.tile"));
    let ran = sandbox.ok("tune <b>.tile --set n=64 k=512 --tokens 1,16 --exhaustive --report page.html");
    assert!(ran.stdout.contains("of the limit") && ran.stderr.contains("by an exhaustive search"), "{}", ran.stderr);
    let page = sandbox.read("page.html");
    assert!(page.contains("&#60;b&#62;.tile") && page.matches("<circle").count() == 6, "{page}");
    assert!(["<b>", "http", "<script", "NaN"].iter().all(|text| !page.contains(text)), "{page}");
    sandbox.refuses("tune hasty.tile --set m=1 n=64 k=512 --report nowhere/page.html", &["nowhere/page.html"]);
}

#[test]
fn a_gain_that_the_model_cannot_see_is_taken_and_a_loss_is_found_by_an_audit() {
    let sandbox = Sandbox::new();
    sandbox.write("dawdle.tile", include_str!("kernels/dawdle.tile"));
    let tuning = sandbox.json("tune dawdle.tile --tokens 1");
    let (row, table) = (&tuning["rows"][0], tuning["table"].as_str().unwrap());
    assert!(
        candidates(row)[0]["schedules"]["dawdle"]["HIDDEN"] == 1 && row["schedules"]["dawdle"]["HIDDEN"] == 0,
        "{row}"
    );
    assert!(row["default_us"].as_f64().unwrap() > 2.0 * row["us"].as_f64().unwrap(), "{row}");
    sandbox.write(table, sandbox.read(table).replace("HIDDEN = 0", "HIDDEN = 20"));
    let audited = sandbox.json("tables audit")["rows"][0].take();
    assert!(
        audited["status"] == "slower" && audited["reasons"].to_string().contains("the default's time"),
        "{audited}"
    );
}

#[test]
fn the_first_value_of_a_parameter_says_what_is_right_where_the_reference_does_not_look() {
    let sandbox = Sandbox::new();
    let source = "dyn M
    tune ROWS in [1, 16]
    kernel edge(x: [M, 16] f32, out: mut [M, 16] f32) {
        for m in tiles(M by ROWS) {
            var y = x[m, :]
            for _ in range(64) { y = tanh(y) + 0.5 * y }
            out[m, :] = if ROWS > 1 { where(m.start == 16, y, 2 * y) } else { 2 * y }
        }
    }";
    sandbox.write("edge.tile", source);
    let row = sandbox.json("tune edge.tile --set m=32768 --tables tables")["rows"][0].take();
    assert_eq!([&row["schedules"]["edge"]["ROWS"], &candidates(&row)[0]["schedules"]["edge"]["ROWS"]], [1, 16]);
    assert!(candidates(&row)[0]["failed"].as_str().unwrap().contains("the first schedule that passed"), "{row}");
}
