//! The all-reduce kernel in the engine, against the sockets that CPU ranks otherwise sum through.

use crate::families::recorded;
use crate::running::{JIT, alone, relative_error, run, tokens};
use crate::tiny::{Saved, VOCABULARY};
use serde_json::json;
use tilewright_engine::AllReduceMode::{self, Auto, Int4, Int8, Library};
use tilewright_engine::{Engine, Model, ModelFiles, Options, Reading, Request};
use tilewright_ir::Elem::F16;

fn generate(model: &Model, all_reduce: AllReduceMode, length: usize, meters: bool) -> (Vec<f32>, Vec<Reading>) {
    let mut engine = Engine::new(&JIT, model, &Options { all_reduce, ..alone(length) }).unwrap();
    assert_eq!(JIT.take_notes().into_iter().find(|note| note.contains("all-reduce")), None);
    if meters {
        engine.start_meter();
    }
    let output = run(&mut engine, &[Request { logits: true, ..Request::greedy(tokens(length, 3), 4) }]).unwrap();
    (output[0].logits.concat(), engine.stop_meter().map(|meter| meter.readings).unwrap_or_default())
}

/// These have a scaled branch with a shared expert, a sum of two f32s, and sums that no residual add follows.
#[test]
fn fusing_the_norm_changes_no_logit_and_no_reading_of_the_meter() {
    for family in ["granitemoeshared", "minimax_m2", "gemma4"] {
        let saved = recorded(family).model(F16).save();
        let model = saved.open().split(2).unwrap();
        let expected = generate(&model, Library, 5, true);
        assert_eq!(generate(&model, Auto, 5, true), expected, "{family}");
        assert_eq!(generate(&model, Auto, 5, false).0, expected.0, "{family}");
    }
}

/// The prompt's messages are just over 512 KiB, and those of the decode steps go in one shot.
#[test]
fn two_shots_change_no_logit_and_codecs_change_them_a_little() {
    let saved = Saved::with_config(&json!({
        "model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": 2048, "intermediate_size": 128,
        "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32, "eos_token_id": null,
    }));
    let model = Model::dummy(&ModelFiles::Folder(saved.path().into())).unwrap().split(4).unwrap();
    let [expected, exact, int8, int4] = [Library, Auto, Int8, Int4].map(|mode| generate(&model, mode, 130, false).0);
    assert_eq!(exact, expected);
    let [int8, int4] = [int8, int4].map(|logits| relative_error(&logits[..VOCABULARY], &expected[..VOCABULARY]));
    assert!(0.0 < int8 && int8 < 0.02 && int8 < int4 && int4 < 0.3, "{int8} {int4}");
}
