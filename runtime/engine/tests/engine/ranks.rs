//! Tensor parallelism on CPU ranks, which run the sharding code that GPUs do.

use crate::assert_refused;
use crate::families::{TOLERANCE, from_names, recorded};
use crate::formats::{FP8, FP8_ACTIVATIONS, GPT_OSS, SAME_WEIGHTS, difference, rewrite, rewritten};
use crate::makers::assert_foreseen;
use crate::running::{JIT, alone};
use crate::tiny::Tiny;
use serde_json::json;
use tilewright_engine::{Engine, Format};
use tilewright_ir::Elem::{Bf16, F16};
use tilewright_ops::HostTensor;

/// With four ranks, two share each KV head.
#[test]
fn ranks_give_the_answers_of_transformers() {
    let by_four = ["gpt_oss", "minimax_m2", "minimax_m3_vl", "deepseek_v3", "gemma4_text"].map(|family| (family, 4));
    let by_two = ["mimo_v2_flash", "granitemoeshared", "qwen3_next", "qwen3_5", "gemma4", "nemotron_h"];
    for (family, tp) in by_four.into_iter().chain(by_two.map(|family| (family, 2))) {
        let recorded = recorded(family);
        let error = recorded.error_of(&JIT, &recorded.model(F16).save().open().split(tp).unwrap());
        assert!(error < TOLERANCE, "{family} is off by {error}");
    }
}

/// Two ranks then have whole FP8 blocks: 128 rows of each of attention's projections, and of each expert.
fn wide() -> Tiny {
    let mut recorded = recorded("mixtral");
    (recorded.config["intermediate_size"], recorded.config["num_key_value_heads"]) = (json!(256), json!(4));
    for (name, shape) in &mut recorded.tensors {
        if ["w1", "w2", "w3", "k_proj", "v_proj"].iter().any(|part| name.contains(part)) {
            shape[usize::from(name.contains("w2"))] = 256;
        }
    }
    from_names(&recorded.config, &recorded.tensors, Bf16)
}

#[test]
fn quantised_shards_give_the_logits_of_the_whole() {
    let [plain, fp8] = rewritten(wide, &[("_proj", FP8), ("experts", FP8)]);
    let [_, mxfp4] = rewritten(|| recorded("gpt_oss").model(Bf16), &[("experts", GPT_OSS)]);
    // Where sums differ by a rounding, an activation may get the next FP8 code. That must cost less than FP8 itself does.
    let of_fp8 = difference(&plain.save().open(), &fp8.save().open());
    assert!(of_fp8 < FP8_ACTIVATIONS, "{of_fp8}");
    for (model, tp, tolerance) in [(fp8.save(), 2, of_fp8), (mxfp4.save(), 4, SAME_WEIGHTS)] {
        let split = model.open().split(tp).unwrap();
        let error = difference(&model.open(), &split);
        assert!(error < tolerance && split.notes().count() == 0, "{tp} ranks are off by {error}");
    }
    assert_refused(fp8.save().open().split(4), &["--tp 4 would cut a scale block", "128"]);
}

#[test]
fn heads_that_cut_an_fp8_block_stay_in_fp8() {
    let narrow_heads = || {
        let mut model = wide();
        model.config["num_key_value_heads"] = json!(2);
        model.tensors.extend(recorded("mixtral").model(Bf16).tensors.into_iter().filter(|it| it.0.contains("attn")));
        model
    };
    let [_, quantised] = rewritten(narrow_heads, &[("q_proj", FP8), ("k_proj", FP8), ("v_proj", FP8)]);
    let split = quantised.save().open().split(2).unwrap();
    let error = difference(&quantised.save().open(), &split);
    assert!(error < FP8_ACTIVATIONS / 5.0 && split.notes().count() == 0, "{error}");
}

/// MiMo-V2.5, whose `qkv_proj` is two chunks that were each quantised by themselves. A chunk ends within a block.
#[test]
fn chunks_of_a_fused_projection_stay_in_fp8_on_any_number_of_ranks() {
    let split = recorded("mimo_v2_flash");
    let mut models = [(); 2].map(|()| split.model(Bf16));
    let [plain, fused] = &mut models;
    for layer in 0..2 {
        let name = |side: &str| format!("model.layers.{layer}.self_attn.{side}_proj.weight");
        let rows = ["q", "k", "v"].map(|side| fused.tensors.remove(&name(side)).unwrap().shape[0] / 2);
        for chunk in ["first", "second"] {
            let all = rows.iter().sum();
            fused.tensors.insert(chunk.into(), HostTensor::from_f32(Bf16, &[all, 128], &vec![0.0; all * 128]));
            rewrite(chunk, FP8, plain, fused);
        }
        let joined = |[first, second]: [HostTensor; 2]| HostTensor {
            shape: vec![2 * first.shape[0], first.shape[1]],
            bytes: [first.bytes, second.bytes].concat(),
            ..first
        };
        for suffix in ["", "_scale_inv"] {
            let chunks = ["first", "second"].map(|chunk| fused.tensors.remove(&format!("{chunk}{suffix}")).unwrap());
            fused.tensors.insert(name("qkv") + suffix, joined(chunks));
        }
        let mut chunks = ["first", "second"].map(|chunk| plain.tensors.remove(chunk).unwrap().bytes);
        for (side, rows) in ["q", "k", "v"].into_iter().zip(rows) {
            let own = |bytes: &mut Vec<u8>| HostTensor {
                elem: Bf16,
                shape: vec![rows, 128],
                bytes: bytes.drain(..rows * 256).collect(),
            };
            plain.tensors.insert(name(side), joined(chunks.each_mut().map(own)));
        }
    }
    (fused.config["attention_projection_layout"], fused.config["dtype"]) = (json!("fused_qkv"), json!("bfloat16"));
    fused.config["quantization_config"] =
        json!({ "quant_method": "fp8", "weight_block_size": [128, 128], "ignored_layers": ["o_proj", "mlp"] });
    let [plain, saved] = models.each_ref().map(Tiny::save);
    assert_foreseen(&saved, &["bf16", "fp8_block"]);
    for tp in [1, 2, 4] {
        let model = saved.open().split(tp).unwrap();
        let error = difference(&plain.open(), &model);
        assert!(0.0 < error && error < FP8_ACTIVATIONS && model.notes().count() == 0, "{tp} ranks are off by {error}");
    }
    let scales = models[1].tensors.iter_mut().filter(|(name, _)| name.ends_with("_scale_inv"));
    scales.for_each(|(_, scales)| scales.bytes.rotate_left(4));
    assert!(difference(&plain.open(), &models[1].save().open()) > FP8_ACTIVATIONS);
}

#[test]
fn each_rank_holds_only_its_share() {
    let model = wide();
    let bytes = |parts: &[&str]| -> usize {
        model
            .tensors
            .iter()
            .filter(|(name, _)| parts.iter().any(|it| name.contains(it)))
            .map(|it| it.1.bytes.len())
            .sum()
    };
    // A router has its own copy of the norm before it.
    let (all, shared, head) =
        (bytes(&[""]) + bytes(&["post_attention_layernorm"]), bytes(&["_proj", "experts"]), bytes(&["lm_head"]));
    let engine = Engine::new(&JIT, &model.save().open().split(2).unwrap(), &alone(1)).unwrap();
    assert_eq!(engine.rank_weight_bytes(), [all - shared / 2, all - shared / 2 - head]);
}

#[test]
fn what_cannot_be_shared_is_refused_before_loading() {
    let saved = recorded("mixtral").model(Bf16).save();
    assert_refused(saved.open().split(0), &["--tp 0"]);
    assert_refused(saved.open().split(3), &["--tp 3", "num_attention_heads (4)"]);
    assert_refused(Tiny::new(Bf16, true).save().open().split(3), &["--tp 3", "num_key_value_heads (2)"]);
    let quantised = saved.open().quantize(Format::Fp8Block).unwrap();
    assert_refused(quantised.split(2), &["cut a scale block", "64 of the 128 columns of intermediate_size"]);
}
