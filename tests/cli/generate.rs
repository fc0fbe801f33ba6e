//! `generate`, on the *counting model*: its layer adds nothing, and its head maps each token to the next.

use crate::sandbox::{Sandbox, Tensor};
use safetensors::Dtype;
use serde_json::{Map, json};

const WORDS: [&str; 8] = ["zero", "one", "two", "three", "four", "five", "six", "end"];

pub fn counting_model() -> Sandbox {
    let sandbox = Sandbox::new();
    let config = json!({
        "model_type": "granitemoe", "vocab_size": 8, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1,
        "num_attention_heads": 1, "num_local_experts": 2, "logits_scaling": 2.0, "eos_token_id": 7,
    });
    sandbox.write("m/config.json", config.to_string());
    let vocab: Map<_, _> = WORDS.iter().zip(0..).map(|(word, id)| (word.to_string(), json!(id))).collect();
    let model = json!({ "type": "WordLevel", "vocab": vocab, "unk_token": "zero" });
    sandbox.write("m/tokenizer.json", json!({ "model": model, "pre_tokenizer": { "type": "Whitespace" } }).to_string());
    sandbox.write("m/chat_template.jinja", "{{ messages[0].content }} three");

    let filled = |shape: &[usize], value| Tensor::new(Dtype::BF16, shape, &vec![value; shape.iter().product()]);
    let diagonal = |below: usize| {
        let values: Vec<f32> = (0..8 * 16).map(|at| f32::from(at / 16 == at % 16 + below)).collect();
        Tensor::new(Dtype::BF16, &[8, 16], &values)
    };
    let (square, norm) = (filled(&[16, 16], 0.0), filled(&[16], 1.0));
    let tensors = [
        ("model.embed_tokens.weight", &diagonal(0)),
        ("model.layers.0.input_layernorm.weight", &norm),
        ("model.layers.0.self_attn.q_proj.weight", &square),
        ("model.layers.0.self_attn.k_proj.weight", &square),
        ("model.layers.0.self_attn.v_proj.weight", &square),
        ("model.layers.0.self_attn.o_proj.weight", &square),
        ("model.layers.0.post_attention_layernorm.weight", &norm),
        ("model.layers.0.block_sparse_moe.router.weight", &filled(&[2, 16], 0.0)),
        ("model.layers.0.block_sparse_moe.experts.gate_up_proj", &filled(&[2, 16, 16], 0.0)),
        ("model.layers.0.block_sparse_moe.experts.down_proj", &filled(&[2, 16, 8], 0.0)),
        ("model.norm.weight", &norm),
        ("lm_head.weight", &diagonal(1)),
    ];
    sandbox.save("m/model.safetensors", &tensors);
    sandbox
}

#[test]
fn it_streams_text_and_reports_tokens_logits_and_tables() {
    let sandbox = counting_model();
    let ran = sandbox.ok("generate --model m --prompt one");
    assert_eq!(ran.stdout, "four five six\n");
    assert!(ran.stderr.contains("from the cost model") && ran.stderr.contains("tokens/s"), "{}", ran.stderr);

    let report = sandbox.json("generate --model m --prompt one");
    let fields = ["prompt_ids", "token_ids", "text", "finish_reason"].map(|name| &report[name]);
    assert_eq!(json!(fields), json!([[1, 3], [4, 5, 6, 7], "four five six", "stop"]));
    assert_eq!(sandbox.json("generate --model m --prompt one --raw --max-tokens 2")["text"], " two three");

    let sampled = sandbox.json("generate --model m --prompt one --temperature 5");
    let again = sandbox.json(&format!("generate --model m --prompt one --temperature 5 --seed {}", sampled["seed"]));
    assert_eq!(sampled["token_ids"], again["token_ids"]);

    std::fs::remove_file(sandbox.path("m/tokenizer.json")).unwrap();
    assert_eq!(sandbox.ok("generate --model m --prompt-ids 5,0 --max-tokens 2 --logits logits.st").stdout, "1,2\n");
    // A one-hot row of 16 has a norm of 1/4, and the logits are halved.
    let expected: Vec<f32> = (0..16).map(|at| if at % 8 == at / 8 + 1 { 2.0 } else { 0.0 }).collect();
    assert_eq!(sandbox.load("logits.st", "logits"), Tensor::new(Dtype::F32, &[2, 8], &expected));

    sandbox.ok("tune --model m --tokens 1 --budget 5 --tables tables");
    let ran = sandbox.ok("generate --model m --prompt-ids 4 --tables tables");
    assert!(ran.stdout == "5,6,7\n" && ran.stderr.contains("from the table tables/"), "{}", ran.stderr);
}

#[test]
fn bad_input_is_named() {
    let sandbox = counting_model();
    sandbox.refuses("generate --model m", &["--prompt"]);
    sandbox.refuses("generate --model m --prompt-ids 1,8", &["token id 8"]);
    sandbox.refuses("generate --model m --prompt one --temperature -1", &["temperature"]);
    sandbox.refuses("generate --model m --prompt one --logits absent/logits.st", &["absent/logits.st"]);
    sandbox.refuses("generate --model ./absent --prompt one", &["./absent"]);
    sandbox.write("m/model.safetensors", "short");
    sandbox.refuses("generate --model m --prompt one", &["model.safetensors", "cut short"]);
    std::fs::remove_file(sandbox.path("m/chat_template.jinja")).unwrap();
    sandbox.refuses("generate --model m --prompt one", &["no chat template", "--raw"]);
}

#[test]
fn a_model_runs_in_its_checkpoints_type_unless_told_otherwise() {
    let sandbox = counting_model();
    let untuned =
        |flags: &str| sandbox.ok(&format!("bundle --model m -o m.bundle --max-batch 1 --chunk 1 {flags}")).stderr;
    assert!(untuned("--target cpu --dtype f16").contains("format=f16"));
    assert!(!untuned("--target cpu").contains("format=f16"));
}
