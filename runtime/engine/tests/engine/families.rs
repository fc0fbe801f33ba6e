//! Each family against transformers in float32. `tools/fidelity/families.py --record` wrote the fixture: the configs
//! and the tensors' names and shapes as transformers saved them, and its outputs on weights that are seeded by their
//! names.

use crate::assert_refused;
use crate::running::{JIT, alone, run};
use crate::tiny::{Saved, Tiny};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use tilewright_device::Device;
use tilewright_engine::{Config, Engine, Model, Options, Request};
use tilewright_ir::Elem;
use tilewright_jit::Jit;
use tilewright_ops::HostTensor;
use tilewright_passes::Target;

/// Logits spread by about 1, and eight roundings of f16 are 0.004 of that. The rest is margin for the worst of hundreds
/// of values.
pub const TOLERANCE: f32 = 0.016;

pub type Shapes = BTreeMap<String, Vec<usize>>;

#[derive(Deserialize)]
pub struct Recorded {
    pub config: Value,
    pub tensors: Shapes,
    prompt: Vec<u32>,
    /// The log-probability of each of the prompt's later tokens, and of every token after its last.
    next: Vec<f32>,
    last: Vec<f32>,
}

fn all() -> impl Iterator<Item = Recorded> {
    include_str!("families.jsonl").lines().map(|line| serde_json::from_str(line).unwrap())
}

pub fn recorded(family: &str) -> Recorded {
    all().find(|recorded| recorded.config["model_type"] == family).unwrap()
}

/// For each index, a number that is uniform from 0 to 63.
pub fn six_bits(name: &str) -> impl Fn(usize) -> u8 {
    let seed = name.bytes().fold(0, |seed: u64, byte| seed.wrapping_mul(257).wrapping_add(byte.into()));
    let mix = |state: u64| state.wrapping_mul(0x9E37_79B9_7F4A_7C15) ^ state.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32;
    move |index| (mix(mix((index as u64).wrapping_mul(0x2545_F491_4F6C_DD1D).wrapping_add(seed))) >> 58) as u8
}

/// A model whose weights are seeded by their names.
pub fn from_names(config: &Value, shapes: &Shapes, elem: Elem) -> Tiny {
    // These families store their norms' weights as offsets from 1.
    let is_centred = ["MiniMaxM3", "DSparkMiniMax", "Qwen3Next", "Qwen3_5"]
        .iter()
        .any(|family| config["architectures"][0].as_str().is_some_and(|name| name.starts_with(family)));
    let tensor = |(name, shape): (&String, &Vec<usize>)| {
        let units = (0..shape.iter().product()).map(six_bits(name)).map(|bits| (f32::from(bits) - 31.5) / 32.0);
        let (offset, factor) = match shape.len() {
            _ if name.contains("norm") && is_centred && !name.contains("linear_attn") => (0.0, 0.5),
            _ if name.contains("norm") || name.contains("scalar") => (1.0, 0.5),
            _ if name.contains("conv1d") => (0.0, 1.0),
            1 if !name.contains("correction") => (0.0, 1.0),
            _ => (0.0, 0.125),
        };
        let values: Vec<_> = units.map(|unit| offset + factor * unit).collect();
        (name.clone(), HostTensor::from_f32(elem, shape, &values))
    };
    Tiny { config: config.clone(), tensors: shapes.iter().map(tensor).collect() }
}

impl Recorded {
    pub fn model(&self, elem: Elem) -> Tiny {
        from_names(&self.config, &self.tensors, elem)
    }

    /// The largest error in a log-probability. The prompt is prefilled in chunks of 20, on the kernels for 24, and its
    /// last token is decoded.
    fn error(&self, model: &Tiny) -> f32 {
        self.error_of(&JIT, &model.save().open())
    }

    pub fn error_of(&self, jit: &Jit, model: &Model) -> f32 {
        let options = Options { max_batch: 20, chunk: 24, ..alone(24) };
        let mut engine = Engine::new(jit, model, &options).unwrap();
        let request = Request { score_prompt: true, logits: true, ..Request::greedy(self.prompt.clone(), 1) };
        let out = run(&mut engine, &[request]).unwrap().remove(0);
        let total = out.logits[0].iter().map(|logit| logit.exp()).sum::<f32>().ln();
        let ours = out.scores.iter().map(|it| it.chosen).chain(out.logits[0].iter().map(|logit| logit - total));
        assert_eq!(ours.clone().count(), self.next.len() + self.last.len());
        ours.zip(self.next.iter().chain(&self.last)).map(|(ours, theirs)| (ours - theirs).abs()).fold(0.0, f32::max)
    }
}

#[test]
fn every_family_gives_the_answers_of_transformers() {
    let errors: Vec<_> = all().map(|it| (it.config["model_type"].clone(), it.error(&it.model(Elem::F16)))).collect();
    assert!(errors.len() == 20 && errors.iter().all(|(_, error)| *error < TOLERANCE), "{errors:?}");
}

#[test]
fn a_checkpoint_in_bf16_can_run_in_f16() {
    let recorded = recorded("gpt_oss");
    let model = recorded.model(Elem::Bf16).save().open().with_dtype("F16").unwrap();
    assert_eq!(recorded.error_of(&JIT, &model), recorded.error(&recorded.model(Elem::F16)));
    assert_refused(model.with_dtype("f64"), &["--dtype", "f64"]);
}

#[test]
fn a_checkpoint_in_f32_runs_in_either_type() {
    // The first has a tied head, and the second transposed experts.
    for recorded in ["granitemoe", "gpt_oss"].map(recorded) {
        let mut model = recorded.model(Elem::F32);
        model.config["dtype"] = json!("float32");
        let saved = model.save();
        assert!(saved.open().notes().any(|note| note.contains("f32")));
        assert_eq!(recorded.error_of(&JIT, &saved.open()), recorded.error(&recorded.model(Elem::Bf16)));
        assert!(recorded.error_of(&JIT, &saved.open().with_dtype("f16").unwrap()) < TOLERANCE);
    }
}

#[test]
fn each_way_to_state_yarns_gain_gives_the_answers_of_transformers() {
    let (recorded, usual) = (recorded("qwen3_moe"), 1.0 + 0.1 * 8f64.ln());
    let error = |settings: Value| {
        let mut model = recorded.model(Elem::F16);
        model.config["rope_parameters"].as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
        recorded.error(&model)
    };
    // The ratio of these two is 1, so the factor alone makes the gain.
    assert!(error(json!({ "mscale": 0.7, "mscale_all_dim": 0.7, "attn_factor": usual })) < TOLERANCE);
    assert!(error(json!({ "attn_factor": 1.0, "extrapolation_factor": 1, "finetuned": true })) < TOLERANCE);
    assert!(error(json!({ "attention_factor": usual, "attn_factor": 0.5 })) < TOLERANCE);
    // This is how DeepSeek-R1-0528-Qwen3-8B cancels the gain.
    let (cancelled, none) = (error(json!({ "attn_factor": 1.0 / usual })), error(json!({ "attention_factor": 1.0 })));
    assert!(cancelled == none && none > TOLERANCE, "{cancelled} and {none}");
}

#[test]
fn the_kernels_of_a_gpu_give_them_too() {
    let (recorded, device) = (recorded("mimo_v2_flash"), Device::simulator(Target::sm_90a(), 4, 0));
    let jit = Jit::new(&device, tilewright_jit::Options { isolated: true, ..Default::default() });
    let error = recorded.error_of(&jit, &recorded.model(Elem::F16).save().open());
    assert!(error < TOLERANCE, "{error}");
}

#[test]
fn an_option_that_is_slightly_off_shows() {
    for (family, field, value) in [
        ("gpt_oss", "/rope_parameters/truncate", json!(true)),
        ("llama", "/rope_parameters/high_freq_factor", json!(3.0)),
        ("mimo_v2_flash", "/attention_value_scale", json!(0.68)),
        ("mimo_v2_flash", "/routed_scaling_factor", json!(1.4)),
        ("minimax_m3_vl", "/text_config/index_topk_blocks", json!(4)),
        ("deepseek_v3", "/rope_parameters/mscale_all_dim", json!(0.8)),
        ("gemma4", "/text_config/final_logit_softcapping", json!(3.2)),
        ("nemotron_h", "/time_step_limit/0", json!(0.5)),
    ] {
        let recorded = recorded(family);
        let mut model = recorded.model(Elem::F16);
        *model.config.pointer_mut(field).unwrap() = value;
        assert!(recorded.error(&model) > TOLERANCE, "{field} goes unnoticed");
    }
}

#[test]
fn mimo_reads_the_same_as_its_makers_spell_it() {
    let mut config = recorded("mimo_v2_flash").config;
    let saved = Saved::with_config(&config).config();
    for field in ["layer_types", "mlp_layer_types", "rope_parameters", "rms_norm_eps", "sliding_window"] {
        config.as_object_mut().unwrap().remove(field).unwrap();
    }
    let published = json!({
        "hybrid_layer_pattern": [0, 1], "moe_layer_freq": [0, 1], "rope_theta": 5_000_000, "swa_rope_theta": 10_000,
        "partial_rotary_factor": 0.334, "layernorm_epsilon": 0.01, "sliding_window": 8, "sliding_window_size": 8,
        "swa_num_key_value_heads": 4, "swa_head_dim": 48, "add_swa_attention_sink_bias": true, "n_shared_experts": null,
    });
    config.as_object_mut().unwrap().extend(published.as_object().unwrap().clone());
    assert_eq!(Saved::with_config(&config).config(), saved);
    let scaled = |scale| {
        let mut config = config.clone();
        config["attention_value_scale"] = scale;
        Saved::with_config(&config).config()
    };
    assert_eq!(scaled(json!(null)), scaled(json!(1.0)));
}

#[test]
fn minimax_m3_and_gemma_4_read_the_same_as_their_makers_spell_them() {
    let sparse = json!({
        "sparse_attention_freq": [0, 1, 1], "sparse_num_index_heads": 2, "sparse_index_dim": 32, "sparse_block_size": 16,
        "sparse_topk_blocks": 3, "sparse_local_block": 1, "sparse_init_block": 0, "sparse_disable_index_value": [0, 1, 1],
    });
    let minimax = json!({
        "sparse_attention_config": sparse, "moe_layer_freq": [0, 0, 1], "hidden_act": "swigluoai", "rotary_dim": 32,
        "rope_theta": 500.0, "layer_types": null, "mlp_layer_types": null, "rope_parameters": null, "index_n_heads": null,
    });
    for (family, published) in
        [("minimax_m3_vl", minimax), ("gemma4", json!({ "per_layer_config": null, "global_head_dim": 32 }))]
    {
        let mut config = recorded(family).config;
        let saved = Saved::with_config(&config).config();
        config["text_config"].as_object_mut().unwrap().extend(published.as_object().unwrap().clone());
        assert_eq!(Saved::with_config(&config).config(), saved);
    }
}

#[test]
fn nemotron_reads_the_same_with_a_pattern_and_pythons_infinity() {
    let mut config = recorded("nemotron_h").config;
    let saved = Saved::with_config(&config);
    let usual = saved.config();
    (config["layers_block_type"], config["hybrid_override_pattern"]) = (json!(null), json!("M*-ME"));
    (config["time_step_limit"], config["_name_or_path"]) = (json!([0.0, "bare"]), json!("to Infinity"));
    saved.write("config.json", config.to_string().replace("\"bare\"", "Infinity"));
    assert_eq!(saved.config(), usual);
}

#[test]
fn an_option_that_no_mixer_has_is_refused_by_name() {
    for (family, path, value) in [
        ("minimax_m3_vl", "text_config.attention_output_gate", json!(true)),
        ("minimax_m3_vl", "text_config.sparse_attention_config.sparse_score_type", json!("lse")),
        ("minimax_m3_vl", "text_config.sparse_attention_config.sparse_disable_index_value", json!([0, 0, 1])),
        ("deepseek_v3", "index_topk", json!(2048)),
        ("deepseek_v3", "rope_interleave", json!(false)),
        ("deepseek_v3", "rope_interleave", json!(null)),
        ("gemma4_text", "partial_rotary_factor", json!(0.5)),
        ("gemma4_text", "rope_scaling", json!({ "rope_type": "linear", "factor": 2 })),
        ("gemma4_text", "rope_parameters.sliding_attention.partial_rotary_factor", json!(0.5)),
        ("mimo_v2_flash", "rope_parameters.full_attention.rope_type", json!("linear")),
        ("kimi_k2", "topk_method", json!("greedy")),
        ("qwen3_next", "attn_output_gate", json!(false)),
        ("gemma4_text", "use_bidirectional_attention", json!("all")),
        ("gemma4_text", "num_kv_shared_layers", json!(2)),
        ("nemotron_h", "time_step_limit", json!([0.0, 0.1])),
        ("mimo_v2_flash", "attention_projection_layout", json!("by_head")),
    ] {
        let mut config = recorded(family).config;
        *path.split('.').fold(&mut config, |outer, key| &mut outer[key]) = value;
        assert_refused(Config::load(&Saved::with_config(&config).files), &["config.json", path]);
    }
}
