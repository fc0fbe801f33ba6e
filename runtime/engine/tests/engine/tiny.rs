//! A tiny GraniteMoE checkpoint with random weights.

use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand_distr::{Distribution, Normal};
use serde_json::{Map, Value, json};
use std::path::Path;
use tempfile::TempDir;
use tilewright_engine::{Config, Model, ModelFiles};
use tilewright_ir::Elem;
use tilewright_ops::{HostTensor, HostTensors, write_safetensors};

// The sizes are all different, so that swapping two is detected.
pub const VOCABULARY: usize = 131;
pub const HIDDEN: usize = 72;
pub const LAYERS: usize = 2;
pub const HEADS: usize = 6;
pub const KV_HEADS: usize = 2;
pub const HEAD_DIM: usize = 16;
pub const EXPERTS: usize = 5;
pub const TOP_K: usize = 3;
pub const INTERMEDIATE: usize = 40;

pub struct Tiny {
    pub config: Value,
    pub tensors: HostTensors,
}

/// A model in a folder that lasts as long as this does.
pub struct Saved {
    pub folder: TempDir,
    pub files: ModelFiles,
}

impl Tiny {
    /// With the config and the names of transformers 4.
    pub fn new(elem: Elem, tied: bool) -> Tiny {
        let config = json!({
            "model_type": "granitemoe", "architectures": ["GraniteMoeForCausalLM"], "hidden_act": "silu",
            "vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "head_dim": HEAD_DIM,
            "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "attention_bias": false,
            "num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K, "intermediate_size": INTERMEDIATE,
            "max_position_embeddings": 600, "rope_theta": 500.0, "rope_scaling": null, "rms_norm_eps": 0.05,
            "embedding_multiplier": 3.0, "attention_multiplier": 0.4, "residual_multiplier": 0.7, "logits_scaling": 0.5,
            "tie_word_embeddings": tied, "torch_dtype": if elem == Elem::F16 { "float16" } else { "bfloat16" },
        });
        let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
        let mut tensors = HostTensors::new();
        let mut add = |name: String, shape: &[usize]| {
            let (mean, spread) = if let [.., _, row] = shape { (0.0, (*row as f32).powf(-0.5)) } else { (1.0, 0.3) };
            let values = Normal::new(mean, spread).unwrap().sample_iter(&mut random).take(shape.iter().product());
            tensors.insert(name + ".weight", HostTensor::from_f32(elem, shape, &values.collect::<Vec<_>>()));
        };
        add("model.embed_tokens".into(), &[VOCABULARY, HIDDEN]);
        add("model.norm".into(), &[HIDDEN]);
        for layer in 0..LAYERS {
            let mut add = |name: &str, shape: &[usize]| add(format!("model.layers.{layer}.{name}"), shape);
            add("input_layernorm", &[HIDDEN]);
            add("self_attn.q_proj", &[HEADS * HEAD_DIM, HIDDEN]);
            add("self_attn.k_proj", &[KV_HEADS * HEAD_DIM, HIDDEN]);
            add("self_attn.v_proj", &[KV_HEADS * HEAD_DIM, HIDDEN]);
            add("self_attn.o_proj", &[HIDDEN, HEADS * HEAD_DIM]);
            add("post_attention_layernorm", &[HIDDEN]);
            add("block_sparse_moe.router.layer", &[EXPERTS, HIDDEN]);
            add("block_sparse_moe.input_linear", &[EXPERTS, 2 * INTERMEDIATE, HIDDEN]);
            add("block_sparse_moe.output_linear", &[EXPERTS, HIDDEN, INTERMEDIATE]);
        }
        if !tied {
            add("lm_head".into(), &[VOCABULARY, HIDDEN]);
        }
        Tiny { config, tensors }
    }

    pub fn save(&self) -> Saved {
        let saved = Saved::with_config(&self.config);
        write_safetensors(&saved.path().join("model.safetensors"), &self.tensors).unwrap();
        saved
    }

    /// With the config and the names of transformers 5, in two shards.
    pub fn save_sharded(&self) -> Saved {
        let mut config = self.config.clone();
        let fields = config.as_object_mut().unwrap();
        let [theta, dtype, _] = ["rope_theta", "torch_dtype", "rope_scaling"].map(|name| fields.remove(name));
        config["rope_parameters"] = json!({ "rope_type": "default", "rope_theta": theta });
        config["dtype"] = json!(dtype);
        let saved = Saved::with_config(&config);

        let (mut shards, mut map) = ([HostTensors::new(), HostTensors::new()], Map::new());
        for (index, (name, tensor)) in self.tensors.iter().enumerate() {
            let name = name.replace("router.layer", "router").replace("input_linear.weight", "experts.gate_up_proj");
            let name = name.replace("output_linear.weight", "experts.down_proj");
            map.insert(name.clone(), json!(format!("part-{}.safetensors", index % 2)));
            shards[index % 2].insert(name, tensor.clone());
        }
        for (index, shard) in shards.iter().enumerate() {
            write_safetensors(&saved.path().join(format!("part-{index}.safetensors")), shard).unwrap();
        }
        saved.write("model.safetensors.index.json", json!({ "weight_map": map }));
        saved
    }
}

impl Saved {
    pub fn with_config(config: &Value) -> Saved {
        let folder = TempDir::with_prefix("a model ").unwrap();
        let saved = Saved { files: ModelFiles::Folder(folder.path().into()), folder };
        saved.write("config.json", config);
        saved
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn write(&self, name: &str, text: impl ToString) {
        std::fs::write(self.path().join(name), text.to_string()).unwrap();
    }

    pub fn open(&self) -> Model {
        Model::open(&self.files).unwrap()
    }

    pub fn config(&self) -> Config {
        Config::load(&self.files).unwrap()
    }
}
