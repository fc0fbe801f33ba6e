//! Configs and checkpoints, good and bad.

use crate::running::alone;
use crate::tiny::{HIDDEN, Saved, Tiny};
use crate::{assert_refused, model_ops};
use serde_json::{Value, json};
use std::fs;
use tilewright_engine::{Config, Error, Hub, Model, ModelFiles, Options};
use tilewright_ir::Elem;
use tilewright_ops::{HostTensor, Op};

fn model() -> Tiny {
    Tiny::new(Elem::Bf16, true)
}

fn open(saved: &Saved) -> Result<Model, Error> {
    Model::open(&saved.files)
}

#[test]
fn every_way_to_write_a_config_gives_one_description() {
    let (old, new) = (model().save(), model().save_sharded());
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
        ("sliding_window", json!(128), "not supported"),
        ("is_causal", json!(false), "not supported"),
        ("layer_types", json!(["full_attention", "mamba"]), "not supported"),
        ("quantization_config", json!({ "quant_method": "hqq" }), "hqq"),
        ("quantization_config", json!({ "quant_method": "fp8", "weight_block_size": [128] }), "rows and columns"),
        ("rope_scaling", json!({ "factor": 4.0, "type": "dynamic" }), "dynamic"),
        ("rope_scaling", json!({ "factor": 4.0, "type": "yarn", "mscale": 2 }), "mscale = 2 is not supported"),
        ("rope_parameters", json!({ "rope_type": "longrope" }), "longrope"),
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
    saved.write("model.safetensors.index.json", json!({ "weight_map": { "w": "part-0.safetensors" } }));
    assert_refused(open(&saved), &["index.json", "tensor w should be in part-0.safetensors"]);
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
        (norm, ones(Elem::F16, HIDDEN), "is F16; expected BF16"),
        ("model.embed_tokens.weight", ones(Elem::I32, HIDDEN), "is I32; expected BF16, F16 or F32"),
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
    let ops = |tp, format| model_ops((saved.path().to_str().unwrap(), None), tp, format, &[1, 20, 24]);
    let halves = ops(2, Some("f16")).unwrap();
    let settings = |op: &str, keys: [&str; 2]| -> Vec<_> {
        let named = halves.iter().filter(|one| one.name() == op);
        named.map(|one| keys.map(|key| one.setting(key).unwrap()).join(" ")).collect()
    };
    // 20 and 24 tokens share a row.
    assert_eq!(settings("moe", ["intermediate", "format"]), ["20 f16", "20 f16"]);
    assert_eq!(settings("attention_decode", ["kv_heads", "group"]), ["1 3", "1 3"]);
    assert_eq!(settings("gemm", ["n", "k"])[..3], ["80 72", "72 48", "131 72"]);
    assert_eq!(settings("router", ["experts", "hidden"])[0], "5 72");
    assert_refused(ops(4, None), &["--tp 4", "num_attention_heads (6)"]);
    assert_refused(ops(0, None), &["--tp 0"]);
    assert_refused(ops(1, Some("int3")), &["int3"]);
}

#[test]
fn a_stretched_rotary_embedding_lengthens_the_context() {
    let yarn = json!({ "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768 });
    let llama = json!({
        "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    });
    for (stated, scaling, most) in [
        (40_960, json!(null), 40_960),
        (40_960, yarn.clone(), 131_072),
        (131_072, yarn.clone(), 131_072),
        (200_000, yarn, 200_000),
        (32_768, json!({ "type": "yarn", "factor": 2.0 }), 65_536),
        (4096, json!({ "type": "linear", "factor": 4.0 }), 16_384),
        (131_072, llama, 131_072),
    ] {
        let mut config = model().config;
        (config["max_position_embeddings"], config["rope_scaling"]) = (json!(stated), scaling);
        let model = Model::dummy(&Saved::with_config(&config).files).unwrap();
        let check = |context| Options { context: Some(context), ..alone(1) }.check(&model);
        check(most).unwrap();
        assert_refused(check(most + 1), &["--context", &most.to_string()]);
    }
}

#[test]
fn qwens_window_has_a_default_length() {
    let mut config = json!({
        "model_type": "qwen3", "vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 32,
        "intermediate_size": 64, "max_window_layers": 1, "use_sliding_window": true,
    });
    let by_default = Saved::with_config(&config).config();
    let [same, shorter, none] = [json!(4096), json!(16), json!(null)].map(|window| {
        config["sliding_window"] = window;
        Saved::with_config(&config).config()
    });
    assert_eq!(by_default, same);
    assert!(by_default != shorter && by_default != none);
    config["use_sliding_window"] = json!(false);
    assert_eq!(Saved::with_config(&config).config(), none);
}

#[test]
fn qwen3_30b_has_its_shapes_in_each_format() {
    let mut config = json!({
        "model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 151_936, "hidden_size": 2048,
        "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
        "intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
        "norm_topk_prob": true, "mlp_only_layers": [], "sliding_window": null, "use_sliding_window": false,
        "rope_theta": 1e6, "rope_scaling": null, "torch_dtype": "bfloat16",
    });
    let products = |config: &Value, tp, format| -> Vec<String> {
        let ops = model_ops((Saved::with_config(config).path().to_str().unwrap(), None), tp, format, &[1]).unwrap();
        let shape = |op: &Op| Some(op.setting("format")? + " " + &op.setting("n").or(op.setting("intermediate"))?);
        ops.iter().filter_map(shape).collect()
    };
    assert_eq!(products(&config, 1, None), ["bf16 5120", "bf16 2048", "bf16 768", "bf16 151936"]);
    let halves = ["fp8_block 2560", "fp8_block 2048", "fp8_block 384", "bf16 151936"];
    assert_eq!(products(&config, 2, Some("FP8_block")), halves);
    // With eight ranks, two hold each KV head.
    let eighths = ["bf16 768", "bf16 2048", "mxfp4 96", "bf16 151936"];
    assert_eq!(products(&config, 8, Some("mxfp4")), eighths);

    config["quantization_config"] =
        json!({ "quant_method": "fp8", "weight_block_size": [128, 128], "ignore": ["gate"] });
    assert_eq!(products(&config, 2, None), halves);
    for pattern in ["model.layers.*.self_attn", "re:.*self_attn"] {
        config["quantization_config"] = json!({ "quant_method": "mxfp4", "modules_to_not_convert": [pattern] });
        assert_eq!(products(&config, 8, None), eighths);
    }
}
