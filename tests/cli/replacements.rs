//! `--kernel`: a user's file in the place of a library op, on a tiny model with random weights.

use crate::http::Server;
use crate::sandbox::Sandbox;
use serde_json::{Value, json};

const NORM: &str = include_str!("../../examples/replacements/rms_norm.tile");
const GEMM: &str = include_str!("kernels/own_gemm.tile");
const DECODE: &str = include_str!("kernels/own_decode.tile");
const GENERATE: &str = "generate --model m --dummy-weights --prompt-ids 3,1,4,1,5,9 --max-tokens 6";
const ALL: &str = "--kernel rms_norm=norm.tile --kernel gemm=gemm.tile --kernel attention_decode=decode.tile";

/// Its two layers differ only in their window, which is longer than the context that schedules are chosen for. Only
/// its queries, keys and values have a bias.
fn model() -> Sandbox {
    let sandbox = Sandbox::new();
    let config = json!({
        "model_type": "qwen2", "vocab_size": 48, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-6,
        "max_position_embeddings": 4096, "use_sliding_window": true, "sliding_window": 2100, "max_window_layers": 1,
    });
    sandbox.write("m/config.json", config.to_string());
    sandbox.write("norm.tile", NORM);
    sandbox.write("gemm.tile", GEMM);
    sandbox.write("decode.tile", DECODE);
    sandbox
}

#[track_caller]
fn edited(text: &str, from: &str, to: &str) -> String {
    assert!(text.contains(from), "{from}");
    text.replace(from, to)
}

fn kernels<'a>(report: &'a Value, name: &'a str) -> Vec<&'a Value> {
    report["kernels"].as_array().unwrap().iter().filter(|kernel| kernel["name"] == name).collect()
}

#[test]
fn right_files_give_the_tokens_and_logits_of_the_library() {
    let sandbox = model();
    for ranks in ["", "--tp 2"] {
        let usual = sandbox.json(&format!("{GENERATE} {ranks} --logits usual.st"));
        let ran = sandbox.ok(&format!("{GENERATE} {ranks} {ALL} --logits own.st --json"));
        let own = ran.json();
        assert_eq!(own["token_ids"], usual["token_ids"]);
        let [got, want] = ["own.st", "usual.st"].map(|name| sandbox.load(name, "logits").values);
        let largest = want.iter().fold(0.0, |most, it| it.abs().max(most));
        assert!(got.iter().zip(&want).all(|(a, b)| (a - b).abs() < largest / 64.0), "{got:?}\n{want:?}");
        assert!(["add_and_norm", "multiply", "narrow", "decode"].iter().all(|name| !kernels(&own, name).is_empty()));
        assert!(["rms_norm", "attention_decode"].iter().all(|name| kernels(&own, name).is_empty()));
        for said in [
            "norm.tile takes 2 of the model's 2 uses of `rms_norm`",
            "decode.tile takes 2 of the model's 2 uses of `attention_decode`",
            "gemm.tile takes 2 of the model's 3 uses of `gemm`",
            "which gemm.tile does not fit: `gemm.tile` takes no tensor `bias`",
            "match the float64 reference",
        ] {
            assert!(ran.stderr.contains(said), "{said}\n{}", ran.stderr);
        }
    }
}

#[test]
fn a_file_runs_on_some_columns_of_a_wider_projection() {
    let sandbox = Sandbox::new();
    // Latent attention normalises its compressed queries where they lie, beside the keys.
    let config = json!({
        "model_type": "deepseek_v3", "vocab_size": 48, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
        "first_k_dense_replace": 1, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        "n_group": 1, "topk_group": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 32,
        "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16,
    });
    sandbox.write("m/config.json", config.to_string());
    let text = "dyn M
        kernel norm(x: [M, 1, D] bf16, weight: [1, D] f32, eps: f32, out: mut [M, 1, D] bf16) {
            for t in tiles(M) {
                let y = f32(x[t, 0, :])
                out[t, 0, :] = bf16(y * rsqrt(sum(y * y, 0) / D + eps) * weight[0, :])
            }
        }";
    let generate = format!("{GENERATE} --kernel gated_norm=norm.tile");
    sandbox.write("norm.tile", text);
    assert_eq!(sandbox.ok(&generate).stdout, sandbox.ok(GENERATE).stdout);
    sandbox.write("norm.tile", edited(text, "x[t, 0, :]", "x[0, 0, :]"));
    sandbox.refuses(&generate, &["does not compute gated_norm", "in rows 1 to 5"]);
}

#[test]
fn a_subtly_wrong_file_is_refused_with_the_element() {
    let sandbox = model();
    let last_row = "Out(sums[m, :] * where(m == M - 1 && M % 2 == 1 && M > 1, 1.05, 1.0))";
    let unwritten = "if m > 0 { out[m, :] = Out(sums[m, :]) }";
    let cases: [(_, _, &[&str]); 7] = [
        ("rms_norm", edited(NORM, " + eps", ""), &["eps=0.000001", "numbers near 1e-3", "of `out`", "[0, "]),
        ("rms_norm", edited(NORM, "residual[t, :] = x", ""), &["branch=true", "of `residual`"]),
        ("gemm", edited(GEMM, "Out(sums[m, :])", last_row), &["at 5 tokens", "in rows 4 to 4", "[4, "]),
        ("gemm", edited(GEMM, "out[m, :] = Out(sums[m, :])", unwritten), &["in rows 0 to 0", "is NaN"]),
        // The scratch tensor holds nothing from the start.
        ("gemm", edited(GEMM, "sums[m, n] = acc", "sums[m, n] = sums[m, n] + acc"), &["is NaN"]),
        ("attention_decode", edited(DECODE, " * scale", ""), &["of `out`"]),
        // It cannot see the window, so it has the same kernels in both layers.
        ("attention_decode", edited(DECODE, "WINDOW", "SPAN"), &["window=2100", "of `out`"]),
    ];
    for (op, text, causes) in cases {
        sandbox.write("wrong.tile", text);
        let blame = format!("--kernel {op}=wrong.tile does not compute {op} ");
        sandbox.refuses(&format!("{GENERATE} --kernel {op}=wrong.tile"), &[&[&*blame], causes].concat());
    }
}

#[test]
fn every_command_refuses_a_wrong_file() {
    let sandbox = model();
    sandbox.write("wrong.tile", edited(NORM, " + eps", ""));
    let (flags, small) = ("--model m --kernel rms_norm=wrong.tile", "--dummy-weights --max-batch 1 --chunk 2");
    for command in ["bench-serve", "bundle --target sm_90a -o m.bundle"] {
        sandbox.refuses(&format!("{command} {flags} {small}"), &["does not compute rms_norm"]);
    }
    assert!(!sandbox.path("m.bundle").exists());

    let sandbox = crate::generate::counting_model();
    sandbox.write("wrong.tile", edited(NORM, " + eps", ""));
    sandbox.refuses(&format!("serve --port 0 {flags} --max-batch 1 --chunk 2"), &["does not compute rms_norm"]);
    let checked = sandbox.run(&format!("check {flags} --max-batch 1 --chunk 2 --only ^fidelity"));
    assert!(checked.status != Some(0) && (checked.stdout + &checked.stderr).contains("does not compute rms_norm"));
    let tuned = sandbox.run(&format!("tune {flags} --tokens 1 --tables tables --shard 2/99"));
    assert!(tuned.status == Some(1) && tuned.stderr.contains("numbers near"), "{}", tuned.stderr);
}

#[test]
fn bad_flags_and_signatures_are_refused() {
    let sandbox = model();
    let refuses = |flags: &str, causes: &[&str]| sandbox.refuses(&format!("{GENERATE} --kernel {flags}"), causes);
    for flag in ["norm.tile", "rms_norm=", "=norm.tile"] {
        refuses(flag, &["--kernel takes OP=FILE.tile", flag]);
    }
    refuses("layer_norm=norm.tile", &["--kernel layer_norm", "no such op", "rms_norm"]);
    refuses("rms_norm=absent.tile", &["cannot read absent.tile"]);
    refuses("rms_norm=norm.tile --kernel rms_norm=norm.tile", &["twice"]);
    refuses("rms_norm=norm.tile --batch-invariant", &["--batch-invariant cannot be used with --kernel"]);
    for (op, text, cause) in [
        ("rms_norm", edited(NORM, "weight", "gain"), "takes no tensor `weight`"),
        ("rms_norm", edited(NORM, "weight: [H] T", "weight: [H] f32"), "tensor `weight`"),
        ("rms_norm", edited(NORM, "dyn TOKENS", ""), "axis 0 of `residual` changes"),
        ("attention_decode", edited(DECODE, "dyn SEQS, SLOTS,", "dyn SEQS,"), "axis 0 of `keys` changes"),
        ("attention_decode", edited(DECODE, "WINDOW", "CONTEXT"), "`CONTEXT` changes"),
    ] {
        sandbox.write("bad.tile", text);
        refuses(&format!("{op}=bad.tile"), &[cause]);
    }
}

#[test]
fn a_bundle_holds_the_files_kernels_and_they_are_checked_again() {
    let sandbox = model();
    let bundle = format!("bundle --model m --dummy-weights --max-batch 1 --chunk 4 --target cpu -o m.bundle {ALL}");
    assert!(sandbox.ok(&bundle).stderr.contains("match the float64 reference"));
    let generate = format!("{GENERATE} --chunk 4 --bundle m.bundle --cache empty {ALL}");
    let ran = sandbox.ok(&generate);
    assert!(ran.stderr.contains("match the float64 reference") && !sandbox.path("empty").exists(), "{}", ran.stderr);
    assert_eq!(ran.stdout, sandbox.ok(GENERATE).stdout);
    sandbox.write("norm.tile", edited(NORM, " + eps", ""));
    sandbox.refuses(&generate, &["the bundle has no norm.tile"]);
}

#[test]
fn a_server_answers_with_a_file() {
    let sandbox = crate::generate::counting_model();
    sandbox.write("norm.tile", NORM);
    let server = Server::start(&sandbox, "--model m --max-batch 2 --chunk 2 --kernel rms_norm=norm.tile");
    assert_eq!(server.complete(&json!({ "prompt": "one two three", "temperature": 0 })).text(), " four five six");
    assert!(server.log.contains("match the float64 reference"), "{}", server.log);
}

#[test]
fn files_are_tuned_into_rows_that_are_used_and_audited() {
    let sandbox = model();
    let tuned = sandbox.json(&format!("tune --model m {ALL} --tokens 1 --tables tables"));
    let rows = tuned["rows"].as_array().unwrap();
    let count = |file: &str| rows.iter().filter(|row| row["op"].as_str().unwrap().starts_with(file)).count();
    assert_eq!(["norm.tile@", "gemm.tile@", "decode.tile@"].map(count), [2, 2, 2]);

    let flags = "--model m --dummy-weights --prompt-ids 3 --max-tokens 4";
    let own = sandbox.json(&format!("generate {flags} {ALL} --tables tables --strict-tables"));
    assert_eq!(own["token_ids"], sandbox.json(&format!("generate {flags}"))["token_ids"]);
    for name in ["add_and_norm", "multiply", "narrow", "decode"] {
        assert_eq!(Vec::from_iter(kernels(&own, name).iter().map(|it| &it["schedule_from"])), ["table"; 2], "{name}");
    }

    let audited = sandbox.json("tables audit --tables tables");
    let audited = audited["rows"].as_array().unwrap();
    assert!(audited.len() == rows.len() && audited.iter().all(|row| row["error"].is_number()), "{audited:?}");
    let upgraded = sandbox.json("tables upgrade --tables tables");
    assert!(upgraded["rows"].as_array().unwrap().iter().all(|row| row["status"] == "kept"), "{upgraded}");
    assert_eq!(upgraded["left_behind"], json!([]));
    let checked = sandbox.ok("check --tables tables --only ^table/decode").stdout;
    assert_eq!(checked.trim(), "PASS: 2 passed, 0 failed, 0 skipped", "{checked}");
}
