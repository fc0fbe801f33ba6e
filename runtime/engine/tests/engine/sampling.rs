//! Penalties and `min_p`, which the host applies, and the defaults in `generation_config.json`.

use crate::assert_refused;
use crate::reference::softmax;
use crate::running::{JIT, Output, alone, run, tokens};
use crate::tiny::{Saved, Tiny};
use serde_json::{Value, json};
use tilewright_engine::{Engine, Options, Penalties, Request, Sampling};
use tilewright_ir::Elem;

const PROMPT: usize = 18;

fn engine() -> Engine {
    let options = Options { max_batch: 11, chunk: 24, batch_invariant: true, ..alone(24) };
    Engine::new(&JIT, &Tiny::new(Elem::Bf16, false).save().open(), &options).unwrap()
}

fn request(temperature: f64) -> Request {
    Request { temperature, seed: 5, logits: true, ..Request::greedy(tokens(PROMPT, 5), 60) }
}

/// The logits of each step, with the penalties applied from their definitions.
fn penalized(out: &Output, penalties: Penalties) -> impl Iterator<Item = Vec<f64>> {
    out.logits.iter().enumerate().map(move |(step, logits)| {
        let each = |(id, &logit): (u32, &f32)| {
            let (logit, times) = (f64::from(logit), out.tokens[..step].iter().filter(|&&it| it == id).count());
            let factor = if times > 0 || tokens(PROMPT, 5).contains(&id) { penalties.repetition } else { 1.0 };
            let scaled = if logit > 0.0 { logit / factor } else { logit * factor };
            scaled - penalties.frequency * times as f64 - penalties.presence * times.min(1) as f64
        };
        (0..).zip(logits).map(each).collect()
    })
}

#[test]
fn penalties_follow_their_definitions_and_touch_no_other_request() {
    let mut engine = engine();
    let all = [(1.5, 0.0, 0.0), (0.7, 0.0, 0.0), (1.0, 0.3, 0.0), (1.0, 0.0, 1.5), (1.2, 0.4, -0.5), (1.0, 0.0, 0.0)];
    let all = all.map(|(repetition, frequency, presence)| Penalties { repetition, frequency, presence });
    // The rows that score a prompt come before the row that is sampled.
    let requests = all.map(|penalties| Request { penalties, score_prompt: true, ..request(0.0) });
    let (outputs, plain) = (run(&mut engine, &requests).unwrap(), run(&mut engine, &[request(0.0)]).unwrap().remove(0));
    for (out, penalties) in outputs.iter().zip(all) {
        for (&token, logits) in out.tokens.iter().zip(penalized(out, penalties)) {
            assert!(logits.iter().all(|&other| other < logits[token as usize] + 1e-5), "{penalties:?}");
        }
        assert_eq!(out.tokens == plain.tokens, penalties == Penalties::default(), "{penalties:?}");
        assert_eq!(out.scores, outputs[0].scores);
    }
    let penalties = Penalties { repetition: 0.0, ..Penalties::default() };
    assert_refused(engine.add(Request { penalties, ..request(1.0) }), &["repetition_penalty"]);
}

#[test]
fn the_host_draws_as_the_device_does_and_min_p_drops_the_unlikely() {
    let mut engine = engine();
    for (top_k, top_p) in [(0, 1.0), (7, 1.0), (0, 0.6), (20, 0.8), (500, 0.0)] {
        let device = Request { top_k, top_p, ..request(1.5) };
        let outputs = run(&mut engine, &[Request { min_p: 1e-30, ..device.clone() }, device]).unwrap();
        assert_eq!(outputs[0].tokens, outputs[1].tokens, "top_k {top_k}, top_p {top_p}");
    }
    let mut least_share = |min_p| {
        let out = run(&mut engine, &[Request { min_p, ..request(2.0) }]).unwrap().remove(0);
        let share = |(&token, logits): (&u32, &Vec<f32>)| {
            let chances = softmax(logits.iter().map(|&logit| f64::from(logit) / 2.0).collect());
            chances[token as usize] / chances.iter().copied().fold(0.0, f64::max)
        };
        out.tokens.iter().zip(&out.logits).map(share).fold(1.0, f64::min)
    };
    let (without, with) = (least_share(0.0), least_share(0.3));
    assert!(without < 0.3 && (0.3..0.4).contains(&with), "{without} and {with}");
}

#[test]
fn a_models_defaults_are_read_and_bad_ones_refused() {
    let saved = Saved::with_config(&json!({}));
    assert_eq!(Sampling::load(&saved.files).unwrap(), Sampling::default());
    let load = |config: Value| {
        saved.write("generation_config.json", config);
        Sampling::load(&saved.files)
    };
    let idle = json!({ "top_k": -1, "top_p": null, "do_sample": true, "typical_p": 1.0, "eos_token_id": [1] });
    assert_eq!(load(idle).unwrap(), Sampling::default());
    let read = load(json!({
        "temperature": 0.6, "top_k": 20.0, "top_p": 0.95, "min_p": 0.1, "repetition_penalty": 1.05,
        "frequency_penalty": 0.5, "presence_penalty": 1.5, "max_new_tokens": 2048, "no_repeat_ngram_size": 3,
    }));
    let penalties = Penalties { repetition: 1.05, frequency: 0.5, presence: 1.5 };
    let (max_tokens, unapplied) = (Some(2048), vec!["no_repeat_ngram_size"]);
    let expected = Sampling { temperature: 0.6, top_k: 20, top_p: 0.95, min_p: 0.1, penalties, max_tokens, unapplied };
    assert_eq!(read.unwrap(), expected);
    for (key, value) in
        [("temperature", json!("hot")), ("top_k", json!(1.5)), ("top_p", json!(2)), ("min_p", json!(-1))]
    {
        assert_refused(load(json!({ key: value })), &["generation_config.json", key]);
    }
}
