//! `qualify`, on a device that works and on one that does not.

use crate::mock_hip::Mock;
use crate::sandbox::Sandbox;
use serde_json::Value;

const CASE: &str = "causal-conv-decode/256";

#[test]
fn it_leaves_a_record_a_table_and_the_times() {
    let sandbox = Sandbox::new();
    let summary =
        sandbox.json(&format!("qualify --device cpu -o out --only last-term --cases {CASE} --budget 30 --python none"));
    assert!(summary["peers"]["aiter"]["skipped"].as_str().unwrap().starts_with("cannot start none"), "{summary}");
    assert_eq!(summary, serde_json::from_str::<Value>(&sandbox.read("out/summary.json")).unwrap());
    for (when, from) in [("before", "model"), ("after", "table")] {
        let case = &summary[when][CASE];
        assert!(case["us"].as_f64().unwrap() > 0.0 && case["kernels"][0]["schedule_from"] == from, "{case}");
    }
    assert!(sandbox.read(&format!("out/{}", sandbox.list("out")[0])).contains(r#""verdict":"PASS""#));
    assert_eq!(sandbox.list("out/tables/x86_64/llvm-22").len(), 1);
}

#[test]
fn a_card_that_computes_nothing_fails_every_step_and_still_leaves_its_record() {
    let mock = Mock::new();
    let ran = mock.run(&format!("qualify -o out --only ^argmax --cases {CASE} --budget 5 --python none --json"), &[]);
    let steps = ran.json()["steps"].as_array().unwrap().iter().map(|step| step["passed"] == true).collect::<Vec<_>>();
    assert_eq!((ran.status, steps), (Some(1), vec![false; 4]), "{}", ran.stderr);
    assert!(mock.0.read(&format!("out/{}", mock.0.list("out")[0])).contains(r#""verdict":"FAIL""#));
    assert!(mock.0.list("out/tables/gfx942/rocm-7.2").is_empty());
}

#[test]
fn bad_input_is_refused_before_anything_is_measured() {
    let sandbox = Sandbox::new();
    sandbox.refuses("qualify -o out --cases nonesuch", &["matches no case"]);
    sandbox.refuses("qualify -o out --cases latency", &["nothing to tune"]);
    sandbox.refuses("qualify -o out --only nonesuch", &["matches no check"]);
    sandbox.refuses("qualify -o out --tables mine", &["--tables"]);
    sandbox.refuses("qualify -o scaled.tile", &["cannot write in scaled.tile"]);
}
