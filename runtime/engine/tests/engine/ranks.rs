//! Tensor parallelism on CPU ranks, which run the sharding code that GPUs do.

use crate::assert_refused;
use crate::families::{TOLERANCE, from_names, recorded};
use crate::formats::{FP8, FP8_ACTIVATIONS, GPT_OSS, SAME_WEIGHTS, difference, rewritten};
use crate::running::{JIT, alone};
use crate::tiny::Tiny;
use serde_json::json;
use tilewright_engine::{Engine, Format};
use tilewright_ir::Elem::{Bf16, F16};

/// With four ranks, two share each KV head.
#[test]
fn ranks_give_the_answers_of_transformers() {
    for (family, tp) in [("gpt_oss", 4), ("minimax_m2", 4), ("mimo_v2_flash", 2), ("granitemoeshared", 2)] {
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
fn heads_that_cut_an_fp8_block_are_widened_with_a_note() {
    let narrow_heads = || {
        let mut model = wide();
        model.config["num_key_value_heads"] = json!(2);
        model.tensors.extend(recorded("mixtral").model(Bf16).tensors.into_iter().filter(|it| it.0.contains("attn")));
        model
    };
    let [plain, quantised] = rewritten(narrow_heads, &[("q_proj", FP8), ("k_proj", FP8), ("v_proj", FP8)]);
    let split = quantised.save().open().split(2).unwrap();
    assert!(split.notes().any(|note| note.contains("widened")));
    assert_eq!(difference(&plain.save().open().split(2).unwrap(), &split), 0.0);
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
    let (all, shared, head) = (bytes(&[""]), bytes(&["_proj", "experts"]), bytes(&["lm_head"]));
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
