//! The decoder and generation, on the CPU, against the float64 reference.

use crate::assert_refused;
use crate::reference::{Answer, dot, forward, softmax};
use crate::tiny::{Saved, Tiny, VOCABULARY};
use serde_json::json;
use std::path::Path;
use std::sync::LazyLock;
use tilewright_device::Device;
use tilewright_engine::{Decoder, Error, Finish, Generation, Limits, Request, Sequence, Weights, model_ops};
use tilewright_ir::Elem;
use tilewright_jit::{Choice, Jit, Options, Origin, Row, Table};
use tilewright_ops::HostTensor;

/// Shared, so that the tests compile each kernel once.
static JIT: LazyLock<Jit> = LazyLock::new(|| jit(None));

fn jit(tables: Option<&Path>) -> Jit {
    Jit::new(&Device::cpu(), Options { isolated: true, tables: tables.map(Into::into), ..Options::default() })
}

fn tokens(count: usize, stride: usize) -> Vec<u32> {
    (0..count).map(|i| ((i * i + i * stride) % VOCABULARY) as u32).collect()
}

/// Its 18 tokens compile no kernel that the last chunk of the long prompt does not.
fn request(max_tokens: usize) -> Request {
    Request { prompt: tokens(18, 5), max_tokens, temperature: 0.0, seed: 0, batch_invariant: false }
}

#[derive(Debug, PartialEq)]
struct Output {
    tokens: Vec<u32>,
    logits: Vec<Vec<f32>>,
    finish: Finish,
}

fn generate(saved: &Saved, request: Request) -> Result<Output, Error> {
    let mut generation = Generation::new(&JIT, &saved.files, &saved.config(), request)?;
    let (mut tokens, mut logits) = (Vec::new(), Vec::new());
    while let Some(token) = generation.next_token()? {
        tokens.push(token);
        logits.push(generation.logits()?);
    }
    Ok(Output { tokens, logits, finish: generation.finish().unwrap() })
}

/// The RMS error of each step must be within eight roundings of the logits' own RMS: a layer rounds its
/// activations about that many times, and the errors add in squares. A step where rounding may pick another
/// expert has no one right answer.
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
    assert_eq!((out.tokens.len(), out.finish), (20, Finish::Length));
    let answers = forward(&model, &[&prompt[..], &out.tokens].concat());
    assert_close(Elem::Bf16, out.logits.iter().map(Vec::as_slice).zip(&answers[prompt.len() - 1..]));
    for (&token, logits) in out.tokens.iter().zip(&out.logits) {
        assert!(logits.iter().all(|&logit| logit <= logits[token as usize]));
    }
}

#[test]
fn a_batch_on_scattered_pages_matches_the_reference() {
    let model = Tiny::new(Elem::F16, false);
    let saved = model.save_sharded();
    let limits = Limits { tokens: 32, sequences: 2, context: 64, pages: 9 };
    let weights = Weights::open(&saved.files, &saved.config()).unwrap();
    let mut decoder = Decoder::new(&JIT, &saved.config(), &weights, limits).unwrap();
    let (texts, pages) = ([tokens(64, 3), tokens(64, 11)], [[7, 0, 4, 2], [1, 8, 3, 6]]);
    let answers = texts.each_ref().map(|text| forward(&model, text));

    // Prefill beside prefill, prefill beside decode, and decode across the end of a page.
    let (mut past, mut steps) = ([0, 0], Vec::new());
    for counts in [[20, 9], [1, 30], [25, 5], [1, 1], [1, 1], [1, 1], [1, 1], [1, 1]] {
        let batch =
            [0, 1].map(|s| Sequence { past: past[s], tokens: &texts[s][past[s]..][..counts[s]], pages: &pages[s] });
        decoder.step(&batch).unwrap();
        let (logits, best) = (decoder.logits().unwrap(), decoder.best_tokens().unwrap());
        for (s, logits) in logits.chunks(VOCABULARY).enumerate() {
            past[s] += counts[s];
            assert!(logits.iter().all(|&logit| logit <= logits[best[s] as usize]));
            steps.push((logits.to_vec(), &answers[s][past[s] - 1]));
        }
    }
    assert_close(Elem::F16, steps.iter().map(|(logits, answer)| (&logits[..], *answer)));

    let good = Sequence { past: 16, tokens: &[1], pages: &[0, 1] };
    assert_refused(decoder.step(&[Sequence { pages: &[0], ..good }]), &["needs 2 pages"]);
    assert_refused(decoder.step(&[Sequence { pages: &[0, 9], ..good }]), &["below 9"]);
    assert_refused(decoder.step(&[Sequence { past: 64, ..good }]), &["65 positions"]);
    assert_refused(decoder.step(&[Sequence { tokens: &[], ..good }]), &["no tokens"]);
    assert_refused(decoder.step(&[good; 3]), &["3 sequences"]);
    assert_refused(decoder.step(&[]), &["0 tokens"]);
}

#[test]
fn sampling_follows_its_seed_and_its_temperature() {
    let saved = Tiny::new(Elem::Bf16, false).save();
    let sample = |seed, temperature| generate(&saved, Request { temperature, seed, ..request(400) }).unwrap();
    let out = sample(1, 1.5);
    assert_eq!(out, sample(1, 1.5));
    assert_ne!(out.tokens, sample(2, 1.5).tokens);
    assert_eq!(sample(1, 1e-30).tokens, sample(1, 0.0).tokens);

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
    let ending = |saved: &Saved, most| generate(saved, request(most)).map(|out| (out.tokens, out.finish)).unwrap();
    assert_eq!(ending(&model.save(), 0), (vec![], Finish::Length));

    model.config["max_position_embeddings"] = json!(21);
    assert_eq!(ending(&model.save(), usize::MAX), (free[..3].to_vec(), Finish::Context));

    model.config["max_position_embeddings"] = json!(600);
    model.config["eos_token_id"] = json!(free[0]);
    let saved = model.save();
    assert_eq!(ending(&saved, 8), (free[..1].to_vec(), Finish::Stop));
    saved.write("generation_config.json", json!({ "eos_token_id": [999, free[new]] }));
    assert_eq!(ending(&saved, 8), (free[..=new].to_vec(), Finish::Stop));
}

#[test]
fn bad_requests_are_refused() {
    let mut model = Tiny::new(Elem::Bf16, true);
    let saved = model.save();
    let with = |prompt| generate(&saved, Request { prompt, ..request(4) });
    assert_refused(with(vec![]), &["no tokens"]);
    assert_refused(with(vec![0, 131]), &["131", "vocabulary"]);
    assert_refused(with(vec![0; 600]), &["600 tokens", "max_position_embeddings"]);
    for temperature in [-1.0, f64::NAN, f64::INFINITY] {
        assert_refused(generate(&saved, Request { temperature, ..request(4) }), &["temperature"]);
    }
    model.config["max_position_embeddings"] = json!(i32::MAX);
    assert_refused(generate(&model.save(), request(usize::MAX)), &["KV cache", "GB"]);
}

#[test]
fn a_weight_that_is_not_finite_is_an_error_and_not_text() {
    let mut model = Tiny::new(Elem::Bf16, true);
    let weight = model.tensors.get_mut("model.layers.0.self_attn.o_proj.weight").unwrap();
    let mut values = weight.to_f32();
    values[5] = f32::NAN;
    *weight = HostTensor::from_f32(Elem::Bf16, &weight.shape, &values);
    let saved = model.save();
    let error = Generation::new(&JIT, &saved.files, &saved.config(), request(4)).unwrap().next_token().unwrap_err();
    assert!(error.to_string().contains("a logit is NaN"), "{error}");
}

#[test]
fn a_table_of_the_models_ops_covers_every_kernel_that_it_runs() {
    let saved = Tiny::new(Elem::Bf16, true).save();
    let rows = model_ops(saved.path().to_str().unwrap(), 1, None, &[1, 24]).unwrap().into_iter().map(|op| {
        let reports = op.compile(&JIT, &Choice::Model).unwrap().reports();
        let schedules: Vec<_> = reports.into_iter().map(|report| report.schedule).collect();
        Row::new(&op.work(&JIT), &schedules, 1.0, 1.0, 0.0)
    });
    let tables = saved.path().join("tables");
    Table { id: JIT.hardware().table_id(), rows: rows.collect() }.merge_into(&tables).unwrap();

    let origins = |jit: &Jit| -> Vec<Origin> {
        let generation = Generation::new(jit, &saved.files, &saved.config(), request(4)).unwrap();
        generation.kernels().iter().map(|kernel| kernel.report.schedule_from).collect()
    };
    let (tuned, untuned) = (origins(&jit(Some(&tables))), origins(&JIT));
    assert!(untuned.contains(&Origin::Model));
    assert_eq!(tuned, vec![Origin::Table; untuned.len()]);
}
