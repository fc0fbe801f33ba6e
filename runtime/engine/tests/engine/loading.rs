//! Configs and checkpoints, good and bad.

use crate::assert_refused;
use crate::tiny::{HIDDEN, Saved, Tiny};
use serde_json::json;
use std::fs;
use tilewright_engine::{Config, Error, Hub, ModelFiles, Weights, model_ops};
use tilewright_ir::Elem;
use tilewright_ops::HostTensor;

fn model() -> Tiny {
    Tiny::new(Elem::Bf16, true)
}

fn open(saved: &Saved) -> Result<Weights, Error> {
    Weights::open(&saved.files, &saved.config())
}

#[test]
fn every_way_to_write_a_config_gives_one_description() {
    let (old, new) = (model().save(), model().save_sharded());
    assert_eq!((old.config().rope_theta, old.config().elem), (500.0, Some(Elem::Bf16)));
    assert_eq!(old.config(), new.config());
    old.write("config.json", format!("\u{feff}{:#}", model().config).replace('\n', "\r\n"));
    assert_eq!(old.config(), new.config());
}

#[test]
fn a_bad_or_unsupported_field_is_named() {
    for (field, value, message) in [
        ("model_type", json!("mamba"), "\"mamba\"; expected a supported family: granitemoe"),
        ("model_type", json!(null), "missing"),
        ("architectures", json!(["GraniteMoeForSequenceClassification"]), "not supported"),
        ("hidden_act", json!("relu"), "\"relu\" is not supported"),
        ("attention_bias", json!(true), "not supported"),
        ("sliding_window", json!(128), "not supported"),
        ("layer_types", json!(["full_attention", "mamba"]), "not supported"),
        ("quantization_config", json!({ "quant_method": "awq" }), "awq"),
        ("rope_scaling", json!({ "factor": 4.0, "type": "yarn" }), "yarn"),
        ("rope_parameters", json!({ "rope_type": "llama3" }), "llama3"),
        ("rope_parameters", json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        ("hidden_size", json!(null), "missing"),
        ("hidden_size", json!("72"), "whole number"),
        ("num_attention_heads", json!(0), "whole number"),
        ("num_hidden_layers", json!(1u64 << 40), "whole number"),
        ("num_key_value_heads", json!(4), "must divide"),
        ("num_experts_per_tok", json!(6), "more than"),
        ("head_dim", json!(15), "even"),
        ("logits_scaling", json!(0), "positive"),
        ("tie_word_embeddings", json!("yes"), "true or false"),
        ("eos_token_id", json!([2, -1]), "token id"),
    ] {
        let mut config = model().config;
        config[field] = value;
        assert_refused(Config::load(&Saved::with_config(&config).files), &["config.json", field, message]);
    }
}

#[test]
fn a_missing_or_damaged_file_is_named() {
    let saved = model().save_sharded();
    let shard = saved.path().join("part-1.safetensors");
    let whole = fs::read(&shard).unwrap();
    for length in [0, 5, 100, whole.len() - 1] {
        fs::write(&shard, &whole[..length]).unwrap();
        assert_refused(open(&saved), &["part-1.safetensors", "cut short"]);
    }
    saved.write("part-1.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    assert_refused(open(&saved), &["part-1.safetensors", "git lfs pull"]);
    fs::copy(saved.path().join("part-0.safetensors"), &shard).unwrap();
    assert_refused(open(&saved), &["part-1.safetensors", "part-0.safetensors too"]);
    fs::remove_file(&shard).unwrap();
    assert_refused(open(&saved), &["has no part-1.safetensors"]);
    saved.write("model.safetensors.index.json", json!({ "weight_map": { "w": "../part-0.safetensors" } }));
    assert_refused(open(&saved), &["index.json", "../part-0.safetensors"]);
    assert_refused(open(&Saved::with_config(&model().config)), &["has no model.safetensors"]);
    saved.write("config.json", "{ \"model_type\": ");
    assert_refused(Config::load(&saved.files), &["config.json", "line 1"]);

    let locate = |model: &str| ModelFiles::locate(model, Hub::from_env());
    assert_refused(locate(saved.path().join("config.json").to_str().unwrap()), &["expected the folder"]);
    for model in ["", "./absent", "/absent/folder", "a/b/c", "owner/na me"] {
        assert_refused(locate(model), &["neither a folder nor"]);
    }
}

#[test]
fn a_wrong_tensor_is_named() {
    let norm = "model.layers.1.input_layernorm.weight";
    let ones = |elem, size| Some(HostTensor::from_f32(elem, &[size], &vec![1.0; size]));
    for (name, tensor, message) in [
        (norm, None, "is missing"),
        (norm, ones(Elem::Bf16, 71), "has shape [71]; config.json implies [72]"),
        (norm, ones(Elem::F16, HIDDEN), "is f16; expected bf16"),
        ("model.embed_tokens.weight", ones(Elem::F32, HIDDEN), "is F32; expected BF16 or F16"),
        ("model.layers.0.self_attn.o_proj.bias", ones(Elem::Bf16, HIDDEN), "has no place"),
    ] {
        let mut model = model();
        model.tensors.remove(name);
        model.tensors.extend(tensor.map(|tensor| (name.to_owned(), tensor)));
        assert_refused(open(&model.save()), &["model.safetensors", name, message]);
    }
    let mut untied = model();
    untied.config["tie_word_embeddings"] = json!(false);
    assert_refused(open(&untied.save()), &["lm_head.weight is missing"]);
}

#[test]
fn a_config_alone_gives_the_shapes_of_one_rank() {
    let saved = Saved::with_config(&model().config);
    let ops = |tp, format| model_ops(saved.path().to_str().unwrap(), tp, format, &[1, 20, 24]);
    let halves = ops(2, Some("f16")).unwrap();
    let settings = |op: &str, keys: [&str; 2]| -> Vec<_> {
        let named = halves.iter().filter(|one| one.name() == op);
        named.map(|one| keys.map(|key| one.setting(key).unwrap()).join(" ")).collect()
    };
    // 20 and 24 tokens share a row.
    assert_eq!(settings("moe", ["intermediate", "format"]), ["20 f16", "20 f16"]);
    assert_eq!(settings("attention_decode", ["kv_heads", "group"]), ["1 3"]);
    assert_eq!(settings("gemm", ["n", "k"])[..4], ["80 72", "72 48", "5 72", "131 72"]);
    assert_refused(ops(4, None), &["--tp 4", "num_attention_heads (6)"]);
    assert_refused(ops(0, None), &["--tp 0"]);
    assert_refused(ops(1, Some("int3")), &["int3"]);
}
