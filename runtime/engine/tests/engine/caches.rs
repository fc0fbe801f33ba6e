//! What layers keep of earlier tokens: quantised KV caches, windows that free their pages, and recurrent states.

use crate::assert_refused;
use crate::families::recorded;
use crate::running::{JIT, Output, alone, relative_error, run, tokens};
use crate::tiny::Tiny;
use serde_json::json;
use std::slice;
use tilewright_engine::{Drafting, Engine, KvFormat, Model, Options, Request};
use tilewright_ir::Elem::{F16, F32};
use tilewright_ops::HostTensor;

/// Recurrent layers round differently in prefill and in decode. In f16 that is this much of the logits at most, and
/// one token too many or too few in a state is many times that.
const ROUNDING: f32 = 0.01;

fn options(max_batch: usize, kv_tokens: usize) -> Options {
    Options { max_batch, chunk: 80, kv_tokens: Some(kv_tokens), only_prompt: None, ..alone(1) }
}

/// Prompts with common prefixes of many lengths.
fn requests(count: usize) -> Vec<Request> {
    let prompt = |i: usize| [tokens([150, 96, 3, 137][i % 4], i % 2), tokens(i * i % 11, i)].concat();
    (0..count).map(|i| Request { logits: true, ..Request::greedy(prompt(i), 5 + i * 37 % 90) }).collect()
}

/// Without experts, whose choice a rounding could change.
fn hybrids() -> [Tiny; 2] {
    let mut mamba = recorded("nemotron_h").model(F16);
    mamba.config["layers_block_type"].as_array_mut().unwrap().pop();
    mamba.tensors.retain(|name, _| !name.contains("layers.4."));
    [recorded("qwen3_5").model(F16), mamba]
}

/// The largest error of any step's logits, against an engine that prefills each step's whole text and shares nothing.
fn error_of(model: &Model, requests: &[Request], outputs: &[Output]) -> f32 {
    let (mut engine, mut worst) = (Engine::new(&JIT, model, &options(1, 256)).unwrap(), 0f32);
    for (request, output) in requests.iter().zip(outputs) {
        for step in (0..output.tokens.len()).rev().step_by(13) {
            let prompt = [&request.prompt[..], &output.tokens[..step]].concat();
            let whole = Request { logits: true, repeatable: true, ..Request::greedy(prompt, 1) };
            worst = worst.max(relative_error(&output.logits[step], &run(&mut engine, &[whole]).unwrap()[0].logits[0]));
        }
    }
    assert_eq!(engine.stats().cached_tokens, 0);
    worst
}

#[test]
fn states_survive_chunks_preemption_and_shared_prefixes() {
    for (model, requests) in hybrids().map(|model| (model.save(), requests(12))) {
        let mut engine = Engine::new(&JIT, &model.open(), &options(4, 272)).unwrap();
        let outputs = run(&mut engine, &requests).unwrap();
        let (stats, error) = (engine.stats(), error_of(&model.open(), &requests, &outputs));
        assert!(stats.cached_tokens > 0 && stats.preemptions > 0 && stats.pages_used == 0, "{stats:?}");
        assert!(error < ROUNDING, "{error}");
        let invariant = Options { batch_invariant: true, ..alone(1) };
        assert_refused(Engine::new(&JIT, &model.open(), &invariant), &["--batch-invariant", "recurrent"]);
    }
}

#[test]
fn a_state_is_cached_at_a_prompts_last_page_and_where_prompts_part() {
    let model = hybrids()[0].save().open().split(2).unwrap();
    let (mut engine, mut all) = (Engine::new(&JIT, &model, &options(4, 1024)).unwrap(), (Vec::new(), Vec::new()));
    let mut computed = |prompts: Vec<Vec<u32>>| {
        let before = engine.stats().prefill_tokens;
        let requests: Vec<_> =
            prompts.into_iter().map(|it| Request { logits: true, ..Request::greedy(it, 2) }).collect();
        all.1.extend(run(&mut engine, &requests).unwrap());
        all.0.extend(requests);
        engine.stats().prefill_tokens - before
    };
    let branch = |stride| vec![[tokens(70, 1), tokens(30, stride)].concat()];
    assert_eq!([vec![tokens(150, 1); 3], branch(5), branch(6)].map(&mut computed), [150 + 6 + 6, 100, 36]);
    assert!(error_of(&model, &all.0, &all.1) < ROUNDING);
}

#[test]
fn rejected_proposals_leave_no_trace_in_a_state() {
    for mut model in hybrids() {
        // The texts then wander among a few tokens, so that n-grams are right some of the time.
        let head = model.tensors.get_mut("lm_head.weight").unwrap();
        let favoured = head.to_f32().into_iter().enumerate().map(|(at, it)| if at < 4 * 128 { 6.0 * it } else { it });
        *head = HostTensor::from_f32(F16, &head.shape, &Vec::from_iter(favoured));
        let model = model.save();
        let sampled = |(seed, request)| Request { temperature: 1.0, top_k: 2, seed, max_tokens: 60, ..request };
        let requests: Vec<_> = (0..).zip(requests(5)).map(sampled).collect();
        let drafting = Drafting { depth: Some(3), ..Drafting::new("ngram") };
        let mut engine = Engine::new(&JIT, &model.open().with_draft(&drafting).unwrap(), &options(3, 1024)).unwrap();
        let outputs = run(&mut engine, &requests).unwrap();
        let (stats, error) = (engine.stats(), error_of(&model.open(), &requests, &outputs));
        assert!(0 < stats.accepted_tokens && stats.accepted_tokens < stats.proposed_tokens, "{stats:?}");
        assert!(error < ROUNDING, "{error}");
    }
}

#[test]
fn windows_latents_and_sparse_blocks_change_no_bit_however_they_are_scheduled() {
    for family in ["gemma4", "mistral", "kimi_k2", "minimax_m3_vl"] {
        let (model, requests) = (recorded(family).model(F16).save(), requests(10));
        let engine = |max_batch, kv_tokens| {
            let options =
                Options { batch_invariant: true, chunk: 24, only_prompt: Some(24), ..options(max_batch, kv_tokens) };
            Engine::new(&JIT, &model.open(), &options).unwrap()
        };
        let (mut fresh, mut crowded) = (engine(1, 256), engine(4, 272));
        let apart =
            |it: &Request| run(&mut fresh, &[Request { cache_salt: [it.max_tokens as u8; 32], ..it.clone() }]).unwrap();
        let expected: Vec<_> = requests.iter().flat_map(apart).collect();
        assert!(run(&mut crowded, &requests).unwrap() == expected, "{family}");
        let stats = crowded.stats();
        assert!(stats.cached_tokens > 0 && stats.preemptions > 0 && stats.pages_used == 0, "{family}: {stats:?}");
    }
}

#[test]
fn a_window_frees_the_pages_that_it_has_left() {
    let windowed = recorded("mistral").model(F16);
    let mut full = Tiny { config: windowed.config.clone(), tensors: windowed.tensors.clone() };
    full.config["sliding_window"] = json!(null);
    let options = Options { chunk: 16, context: Some(1024), ..alone(1000) };
    let [mut windowed, full] = [windowed, full].map(|it| Engine::new(&JIT, &it.save().open(), &options).unwrap());
    assert!(8 * windowed.plan().kv_cache < full.plan().kv_cache, "{} and {}", windowed.plan(), full.plan());
    assert_eq!(run(&mut windowed, &[Request::greedy(tokens(1000, 1), 9)]).unwrap()[0].tokens.len(), 9);
}

fn logits(model: &Model) -> (Vec<f32>, usize) {
    let mut engine = Engine::new(&JIT, model, &Options { kv_tokens: Some(64), chunk: 20, ..alone(41) }).unwrap();
    let request = Request { logits: true, ..Request::greedy(tokens(41, 3), 1) };
    (run(&mut engine, slice::from_ref(&request)).unwrap().remove(0).logits.remove(0), engine.plan().kv_cache)
}

#[test]
fn a_quantised_cache_is_smaller_and_costs_only_its_rounding() {
    for family in ["qwen3", "deepseek_v3", "minimax_m3_vl"] {
        let saved = recorded(family).model(F16).save();
        let (truth, bytes) = logits(&saved.open());
        // e4m3 rounds a number by 3% on average, and e2m1 by 12%.
        for (format, sixteenths, tolerance) in [(KvFormat::Fp8, 8.0, 0.1), (KvFormat::Nvfp4, 4.5, 0.4)] {
            let (found, own_bytes) = logits(&saved.open().with_kv_format(format).unwrap());
            let error = relative_error(&found, &truth);
            assert!(0.0 < error && error < tolerance, "{family} in {format} is off by {error}");
            assert_eq!(own_bytes as f64, bytes as f64 * sixteenths / 16.0);
        }
    }
}

#[test]
fn an_fp8_cache_uses_the_checkpoints_scales() {
    let mut model = recorded("qwen3").model(F16);
    // These values overflow e4m3, and the output projection takes the factor out again.
    for (part, factor) in [("v_proj", 2048.0), ("o_proj", 1.0 / 2048.0)] {
        let tensor = model.tensors.get_mut(&format!("model.layers.0.self_attn.{part}.weight")).unwrap();
        *tensor =
            HostTensor::from_f32(F16, &tensor.shape, &Vec::from_iter(tensor.to_f32().iter().map(|it| it * factor)));
    }
    let in_fp8 = |model: &Tiny| model.save().open().with_kv_format(KvFormat::Fp8);
    let truth = logits(&model.save().open()).0;
    assert!(relative_error(&logits(&in_fp8(&model).unwrap()).0, &truth) > 0.2);
    for name in ["v_scale", "v_proj.v_scale"].map(|name| format!("model.layers.0.self_attn.{name}")) {
        model.tensors.insert(name.clone(), HostTensor::from_f32(F32, &[], &[32.0]));
        let scaled = in_fp8(&model).unwrap();
        assert!(relative_error(&logits(&scaled).0, &truth) < 0.1 && scaled.notes().count() == 0);
        model.tensors.insert(name.clone(), HostTensor::from_f32(F32, &[2, 1], &[32.0; 2]));
        assert_refused(in_fp8(&model), &[&name, "one positive number"]);
        model.tensors.remove(&name);
    }
}
