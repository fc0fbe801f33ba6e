//! The decoder and generation, on the CPU, against the float64 reference.

use crate::drafts::{drafting, dspark};
use crate::families::recorded;
use crate::reference::{Answer, dot, forward, softmax};
use crate::running::{JIT, Output, alone, jit, run, tokens};
use crate::tiny::{Saved, Tiny};
use crate::{assert_refused, model_ops};
use serde_json::json;
use tilewright_engine::{Engine, Error, Event, Finish, Model, Options, Request};
use tilewright_ir::Elem;
use tilewright_jit::{Choice, Jit, Origin, Row, Table};
use tilewright_ops::HostTensor;

/// A request with an 18-token prompt, which reuses the kernels of the long prompt's last chunk.
fn request(max_tokens: usize) -> Request {
    Request { logits: true, ..Request::greedy(tokens(18, 5), max_tokens) }
}

fn generate(saved: &Saved, request: Request) -> Result<Output, Error> {
    let mut engine = Engine::new(&JIT, &saved.open(), &alone(request.prompt.len()))?;
    run(&mut engine, &[request]).map(|mut outputs| outputs.remove(0))
}

/// The RMS error of each step must be within eight roundings of the logits' own RMS: a layer rounds its activations
/// about that many times, and the errors add in quadrature. A step where rounding may pick another expert is not
/// checked.
fn assert_close<'a>(elem: Elem, steps: impl Iterator<Item = (&'a [f32], &'a Answer)>) {
    let tolerance = 8.0 * if elem == Elem::F16 { 0.5f64.powi(11) } else { 0.5f64.powi(8) };
    let (judged, tied): (Vec<_>, Vec<_>) =
        steps.enumerate().partition(|(_, (_, true_))| true_.routing_margin > tolerance);
    assert!(judged.len() > 2 * tied.len(), "only {} steps could be judged", judged.len());
    for (step, (ours, Answer { logits, .. })) in judged {
        assert_eq!(ours.len(), logits.len());
        let misses: Vec<f64> = ours.iter().zip(logits).map(|(&ours, true_)| f64::from(ours) - true_).collect();
        let error = (dot(&misses, &misses) / dot(logits, logits)).sqrt();
        assert!(error < tolerance, "step {step} is off by {error}; the tolerance is {tolerance}");
    }
}

#[test]
fn a_prompt_of_two_chunks_and_then_decoding_match_the_reference() {
    let model = Tiny::new(Elem::Bf16, true);
    let prompt = tokens(530, 7);
    let out = generate(&model.save(), Request { prompt: prompt.clone(), ..request(20) }).unwrap();
    assert_eq!((out.tokens.len(), out.end.clone()), (20, Event::Finished(Finish::Length)));
    let answers = forward(&model, &[&prompt[..], &out.tokens].concat());
    assert_close(Elem::Bf16, out.logits.iter().map(Vec::as_slice).zip(&answers[prompt.len() - 1..]));
    for (&token, logits) in out.tokens.iter().zip(&out.logits) {
        assert!(logits.iter().all(|&logit| logit <= logits[token as usize]));
    }
}

#[test]
fn a_batch_of_prefill_and_decode_sequences_matches_the_reference() {
    let model = Tiny::new(Elem::F16, false);
    let options = Options { max_batch: 4, chunk: 32, only_prompt: Some(32), ..alone(1) };
    let mut engine = Engine::new(&JIT, &model.save_sharded().open(), &options).unwrap();
    let requests = [(20, 3), (1, 7), (70, 11), (33, 2), (9, 1)]
        .map(|(length, stride)| Request { prompt: tokens(length, stride), ..request(14) });
    for (out, Request { prompt, .. }) in run(&mut engine, &requests).unwrap().iter().zip(&requests) {
        let answers = forward(&model, &[&prompt[..], &out.tokens].concat());
        assert_close(Elem::F16, out.logits.iter().map(Vec::as_slice).zip(&answers[prompt.len() - 1..]));
    }
}

#[test]
fn sampling_follows_its_seed_and_its_temperature() {
    let saved = Tiny::new(Elem::Bf16, false).save();
    let sample = |seed, temperature| generate(&saved, Request { temperature, seed, ..request(400) }).unwrap();
    let out = sample(1, 1.5);
    assert_eq!(out, sample(1, 1.5));
    assert_ne!(out.tokens, sample(2, 1.5).tokens);
    let greedy = sample(1, 0.0).tokens;
    assert_eq!(sample(1, 1e-30).tokens, greedy);
    let filtered = |top_k, top_p| generate(&saved, Request { temperature: 9.0, top_k, top_p, ..request(400) }).unwrap();
    assert_eq!([filtered(1, 1.0).tokens, filtered(0, 0.001).tokens], [greedy.clone(), greedy]);
    let few = filtered(3, 1.0);
    let rank = |(&token, logits): (&u32, &Vec<f32>)| logits.iter().filter(|&&it| it > logits[token as usize]).count();
    assert_eq!(few.tokens.iter().zip(&few.logits).map(rank).max(), Some(2));

    // How many standard deviations the chosen logits' sum lies from what a temperature predicts.
    let surprise = |temperature: f64| {
        let (mut excess, mut variance) = (0.0, 0.0);
        for (&token, logits) in out.tokens.iter().zip(&out.logits) {
            let logits: Vec<f64> = logits.iter().map(|&logit| logit.into()).collect();
            let chances = softmax(logits.iter().map(|logit| logit / temperature).collect());
            let mean = dot(&chances, &logits);
            excess += logits[token as usize] - mean;
            variance += chances.iter().zip(&logits).map(|(chance, logit)| chance * (logit - mean).powi(2)).sum::<f64>();
        }
        excess.abs() / variance.sqrt()
    };
    assert!(surprise(1.5) < 4.0, "{}", surprise(1.5));
    assert!(surprise(1.0) > 4.0 && surprise(2.5) > 4.0);
}

#[test]
fn generation_ends_at_a_stop_token_or_a_limit() {
    let mut model = Tiny::new(Elem::Bf16, false);
    let free = generate(&model.save(), request(8)).unwrap().tokens;
    let new = (1..8).find(|&i| !free[..i].contains(&free[i])).unwrap();
    let ending = |saved: &Saved, most| match generate(saved, request(most)).unwrap() {
        Output { tokens, end: Event::Finished(finish), .. } => (tokens, finish),
        other => panic!("{other:?}"),
    };
    assert_eq!(ending(&model.save(), 0), (vec![], Finish::Length));

    model.config["max_position_embeddings"] = json!(21);
    assert_eq!(ending(&model.save(), usize::MAX), (free[..3].to_vec(), Finish::Context));

    model.config["max_position_embeddings"] = json!(600);
    model.config["eos_token_id"] = json!(free[0]);
    let saved = model.save();
    assert_eq!(ending(&saved, 8), (free[..1].to_vec(), Finish::Stop));
    saved.write("generation_config.json", json!({ "eos_token_id": [999, free[new]] }));
    assert_eq!(ending(&saved, 8), (free[..=new].to_vec(), Finish::Stop));
    assert_eq!(generate(&saved, Request { ignore_eos: true, ..request(8) }).unwrap().tokens, free);
}

#[test]
fn bad_requests_are_refused() {
    let saved = Tiny::new(Elem::Bf16, true).save();
    let mut engine = Engine::new(&JIT, &saved.open(), &alone(18)).unwrap();
    let mut with = |prompt| engine.add(Request { prompt, ..request(4) });
    assert_refused(with(vec![]), &["no tokens"]);
    assert_refused(with(vec![0, 131]), &["131", "vocabulary"]);
    assert_refused(with(vec![0; 600]), &["600 tokens", "context of 600"]);
    for temperature in [-1.0, f64::NAN, f64::INFINITY] {
        assert_refused(engine.add(Request { temperature, ..request(4) }), &["temperature"]);
    }
    assert_refused(engine.add(Request { top_p: 1.5, ..request(4) }), &["top_p"]);
}

#[test]
fn what_cannot_fit_is_refused_with_the_numbers() {
    let mut model = Tiny::new(Elem::Bf16, true);
    let start = |model: &Tiny, options| {
        let jit = jit(None);
        let engine = Engine::new(&jit, &Model::dummy(&Saved::with_config(&model.config).files)?, &options);
        assert_eq!(jit.counters().compiled, 0);
        engine
    };
    assert_refused(start(&model, Options { kv_tokens: Some(1 << 30), ..alone(1) }), &["KV cache 274.88 GB"]);
    assert_refused(start(&model, Options { kv_tokens: Some(32), context: Some(33), ..alone(1) }), &["context of 33"]);
    assert_refused(start(&model, Options { context: Some(601), ..alone(1) }), &["--context is 601", "600"]);
    assert_refused(start(&model, Options { max_batch: 0, ..alone(1) }), &["--max-batch"]);
    model.config["num_local_experts"] = json!(1 << 20);
    model.config["intermediate_size"] = json!(1000);
    assert_refused(start(&model, alone(1)), &["does not fit", "weights 906.27 GB"]);
}

#[test]
fn a_weight_that_is_not_finite_is_an_error_and_not_text() {
    let mut model = Tiny::new(Elem::Bf16, true);
    let weight = model.tensors.get_mut("model.layers.0.self_attn.o_proj.weight").unwrap();
    let mut values = weight.to_f32();
    values[5] = f32::NAN;
    *weight = HostTensor::from_f32(Elem::Bf16, &weight.shape, &values);
    let out = generate(&model.save(), request(4)).unwrap();
    assert!(out.tokens.is_empty() && matches!(&out.end, Event::Failed(why) if why.contains("not finite")), "{out:?}");
}

#[test]
fn a_table_of_the_models_ops_covers_every_kernel_that_it_runs() {
    let (tiny, qwen, draft) =
        (Tiny::new(Elem::Bf16, true).save(), recorded("qwen3").model(Elem::F16).save(), dspark().draft().save());
    for (saved, draft, tp, tokens) in [(tiny, None, 1, &[1, 24][..]), (qwen, Some(drafting(&draft)), 4, &[1, 4])] {
        let ops = model_ops((saved.path().to_str().unwrap(), draft.as_ref()), tp, None, tokens);
        let rows = ops.unwrap().into_iter().map(|op| {
            let reports = op.compile(&JIT, &Choice::Model).unwrap().reports();
            let schedules: Vec<_> = reports.into_iter().map(|report| report.schedule).collect();
            Row::new(&op.work(&JIT), &schedules, 1.0, 1.0, 0.0)
        });
        let tables = saved.path().join("tables");
        Table { id: JIT.hardware().table_id(), rows: rows.collect() }.merge_into(&tables).unwrap();

        let model = draft.iter().try_fold(saved.open(), Model::with_draft).unwrap();
        let (model, prompt) = if tp > 1 { (model.split(tp as usize).unwrap(), 4) } else { (model, 18) };
        let origins = |jit: &Jit| -> Vec<Origin> {
            let kernels = Engine::compile(jit, &model, &alone(prompt)).unwrap();
            kernels.iter().flat_map(|ready| ready.reports()).map(|report| report.schedule_from).collect()
        };
        let (tuned, untuned) = (origins(&jit(Some(&tables))), origins(&JIT));
        assert!(untuned.contains(&Origin::Model));
        assert_eq!(tuned, vec![Origin::Table; untuned.len()]);
    }
}

#[test]
fn a_router_in_f32_tells_apart_experts_that_bf16_would_not() {
    let mut tiny = Tiny::new(Elem::Bf16, true);
    for (_, router) in tiny.tensors.iter_mut().filter(|(name, _)| name.contains("router")) {
        let (values, hidden) = (router.to_f32(), router.shape[1]);
        let close = (0..values.len()).map(|at| values[at % hidden] * (1.0 + (at / hidden) as f32 / 16384.0));
        *router = HostTensor::from_f32(Elem::F32, &router.shape, &close.collect::<Vec<_>>());
    }
    let forwards = generate(&tiny.save(), request(1)).unwrap();
    // The same model with its experts reversed. If the router were rounded, they would all tie, and the first would win
    // in each model.
    for (_, tensor) in tiny.tensors.iter_mut().filter(|(name, _)| name.contains("block_sparse_moe")) {
        tensor.bytes = tensor.bytes.chunks(tensor.bytes.len() / tensor.shape[0]).rev().flatten().copied().collect();
    }
    let backwards = generate(&tiny.save(), request(1)).unwrap();
    assert!(crate::running::relative_error(&backwards.logits[0], &forwards.logits[0]) < 0.01);
}
