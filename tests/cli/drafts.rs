//! `--draft`, on the counting model of `generate.rs`.

use crate::generate::counting_model;
use crate::http::Server;
use crate::sandbox::{Sandbox, Tensor};
use safetensors::Dtype;
use serde_json::{Value, json};

/// Adds `d`, a DFlash draft whose seven proposals are always right. Its anchor's row predicts the anchor itself, so
/// with `--draft-offset 0` each proposal comes one row late. The masks' rows are empty, and its Markov head does the
/// counting.
pub fn with_perfect_draft(sandbox: Sandbox) -> Sandbox {
    let config = json!({
        "architectures": ["DFlashDraftModel"], "vocab_size": 8, "hidden_size": 16, "intermediate_size": 8, "head_dim": 16,
        "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "block_size": 8,
        "dflash_config": { "target_layer_ids": [0], "mask_token_id": 7, "markov_rank": 16 },
    });
    sandbox.write("d/config.json", config.to_string());
    let filled = |shape: &[usize], value| Tensor::new(Dtype::BF16, shape, &vec![value; shape.iter().product()]);
    let diagonal = |rows: usize, below: usize| {
        let values: Vec<f32> =
            (0..8 * 16).map(|at| f32::from(at / 16 < rows && (at / 16 + 8 - below) % 8 == at % 16)).collect();
        Tensor::new(Dtype::BF16, &[8, 16], &values)
    };
    let (square, norm, wide) = (filled(&[16, 16], 0.0), filled(&[16], 1.0), filled(&[8, 16], 0.0));
    let tensors = [
        ("embed_tokens.weight", &diagonal(7, 0)),
        ("fc.weight", &square),
        ("hidden_norm.weight", &norm),
        ("layers.0.input_layernorm.weight", &norm),
        ("layers.0.self_attn.q_proj.weight", &square),
        ("layers.0.self_attn.k_proj.weight", &square),
        ("layers.0.self_attn.v_proj.weight", &square),
        ("layers.0.self_attn.o_proj.weight", &square),
        ("layers.0.self_attn.q_norm.weight", &norm),
        ("layers.0.self_attn.k_norm.weight", &norm),
        ("layers.0.post_attention_layernorm.weight", &norm),
        ("layers.0.mlp.gate_proj.weight", &wide),
        ("layers.0.mlp.up_proj.weight", &wide),
        ("layers.0.mlp.down_proj.weight", &filled(&[16, 8], 0.0)),
        ("norm.weight", &norm),
        ("lm_head.weight", &diagonal(8, 0)),
        ("markov_head.markov_w1.weight", &diagonal(8, 0)),
        ("markov_head.markov_w2.weight", &diagonal(8, 1)),
    ];
    sandbox.save("d/model.safetensors", &tensors);
    sandbox
}

#[test]
fn a_perfect_draft_has_an_accept_length_of_eight_and_a_late_one_only_the_same_text() {
    let sandbox = with_perfect_draft(counting_model());
    // After `end` all logits are equal, and the count starts again.
    sandbox.write("m/generation_config.json", json!({ "eos_token_id": [] }).to_string());
    let generate = |flags: &str| sandbox.json(&format!("generate --model m --prompt-ids 0 --draft d {flags}"));
    let counted = |length: u32| json!((1..=length).map(|id| id % 8).collect::<Vec<_>>());
    let perfect = generate("--max-tokens 100 --draft-depth 7 --logits logits.st");
    assert_eq!([&perfect["token_ids"], &perfect["accept_length"]], [&counted(100), &json!(8.0)]);
    // Stop before the anchor is 7, which is also the mask token, and so would hide the shift.
    let late = generate("--max-tokens 7 --draft-offset 0 --draft-queries 7");
    assert_eq!([&late["token_ids"], &late["draft"]["accepted"]], [&counted(7), &json!(0)]);
    assert_eq!(late["draft"]["steps"], 5);
    assert_eq!(sandbox.load("logits.st", "draft_ids").values[..7], [2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 0.0]);

    sandbox.refuses("generate --model m --prompt one --draft ./absent", &["--draft", "./absent"]);
    sandbox.refuses("generate --model m --prompt one --draft d --draft-verify some", &["block, token or match"]);
    sandbox.refuses("generate --model m --prompt one --draft ngram --draft-depth 0", &["--draft-depth is 0"]);
}

#[test]
fn a_text_can_end_inside_an_accepted_run() {
    let sandbox = counting_model();
    let server =
        Server::start(&sandbox, "--model m --max-batch 1 --chunk 1 --context 64 --draft ngram --draft-depth 7");
    let complete = |field: &str, value: Value| {
        let mut body = json!({ "prompt": [0, 1, 2, 3, 4, 5, 6, 7, 0], "temperature": 0 });
        body[field] = value;
        let answer = server.complete(&body).json();
        json!([
            answer["choices"][0]["text"],
            answer["choices"][0]["finish_reason"],
            answer["usage"]["completion_tokens"]
        ])
    };
    assert_eq!(complete("max_tokens", json!(4)), json!([" one two three four", "length", 4]));
    assert_eq!(complete("stop", json!("ee fo")), json!([" one two thr", "stop", 4]));
    assert_eq!(complete("logprobs", json!(1)), json!([" one two three four five six", "stop", 7]));
    server.wait_for("kv_pages_used", 0.0);
    assert_eq!(["drafts_total", "accept_length"].map(|name| server.metric(name)), [3.0, 8.0]);
}
