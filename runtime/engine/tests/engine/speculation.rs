//! A draft must change neither the output nor its distribution. With a vocabulary of four tokens, even a random draft
//! is often right.

use crate::drafts::{drafting, dspark};
use crate::families::{Shapes, from_names, recorded};
use crate::reference::softmax;
use crate::running::{JIT, Output, alone, run};
use crate::tiny::Saved;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use tilewright_engine::{Drafting, Engine, Event, Finish, Model, Options, Penalties, Request, Verification};
use tilewright_ir::Elem;

const VOCABULARY: usize = 4;

/// A MoE that scales its logits, and a DSpark draft for it.
fn pair() -> [Saved; 2] {
    let narrow = |mut config: Value, mut shapes: Shapes| {
        (config["vocab_size"], config["eos_token_id"], config["mask_token_id"]) =
            (json!(VOCABULARY), json!(3), json!(0));
        shapes.values_mut().filter(|shape| shape[0] == 131).for_each(|shape| shape[0] = VOCABULARY);
        from_names(&config, &shapes, Elem::F16).save()
    };
    let (mut model, draft) = (recorded("granitemoe"), dspark());
    // A tied head would only repeat the last token.
    model.config["tie_word_embeddings"] = json!(false);
    model.tensors.insert("lm_head.weight".into(), vec![131, 128]);
    [narrow(model.config, model.tensors), narrow(draft.config, draft.tensors)]
}

fn engine(model: &Model, kv_tokens: usize) -> Engine {
    let (kv_tokens, context) = (Some(kv_tokens), Some(72));
    Engine::new(
        &JIT,
        model,
        &Options { max_batch: 4, chunk: 16, kv_tokens, context, batch_invariant: true, ..alone(16) },
    )
    .unwrap()
}

/// Greedy and sampled requests, with common prefixes, and with every finish reason.
fn requests() -> Vec<Request> {
    let text =
        |length: usize, stride: usize| (0..length).map(move |i| ((i * i / 3 + i * stride) % 7 % VOCABULARY) as u32);
    let request = |i: usize| Request {
        temperature: [0.0, 3.0][i % 2],
        top_k: i % 4,
        // These are sampled on the host.
        penalties: Penalties { frequency: [0.0, 0.0, 0.0, 0.0, 0.05][i % 5], ..Penalties::default() },
        seed: i as u64,
        ignore_eos: !i.is_multiple_of(3),
        score_prompt: i % 7 == 3,
        logprobs: Some(2),
        logits: true,
        ..Request::greedy(text([32, 1, 37][i % 3], 1).chain(text(i * i % 11, i)).collect(), 1 + i * 7 % 45)
    };
    (0..24).map(request).collect()
}

#[test]
fn a_draft_changes_no_token_logit_or_ending_whatever_the_batch_and_the_cache() {
    let ([model, draft], requests) = (pair(), requests());
    let expected = run(&mut engine(&model.open(), 1024), &requests).unwrap();
    for finish in [Finish::Stop, Finish::Length, Finish::Context] {
        assert!(expected.iter().any(|out| out.end == Event::Finished(finish)), "none ends with {finish:?}");
    }
    let (ngram, network) = (Drafting::new("ngram"), drafting(&draft));
    let fixed = |drafting: &Drafting| Drafting { depth: Some(3), ..drafting.clone() };
    for (drafting, kv_tokens) in [(fixed(&ngram), 96), (fixed(&network), 96), (ngram, 1024), (network, 1024)] {
        let mut engine = engine(&model.open().with_draft(&drafting).unwrap(), kv_tokens);
        assert!(run(&mut engine, &requests).unwrap() == expected, "with {drafting:?}");
        let stats = engine.stats();
        assert!(
            stats.pages_used == 0 && stats.cached_tokens > 0 && (stats.preemptions > 0) == (kv_tokens == 96),
            "{stats:?}"
        );
        let is_mixed = (20..stats.proposed_tokens).contains(&stats.accepted_tokens);
        assert!(drafting.depth.is_none() || is_mixed, "{stats:?}");
    }
}

/// Otherwise the depth adapts to the observed acceptance rates and step times, which change with every run.
#[test]
fn a_repeatable_request_gets_the_same_steps_whatever_the_draft_has_learnt() {
    let [model, draft] = pair();
    let sampled = Request { temperature: 1.5, ignore_eos: true, repeatable: true, ..Request::greedy(vec![1, 2], 60) };
    let rule = |verification| Drafting { verification: Some(verification), ..drafting(&draft) };
    for drafting in [Drafting::new("ngram"), rule(Verification::Block), rule(Verification::Token)] {
        let mut engine = engine(&model.open().with_draft(&drafting).unwrap(), 1024);
        let mut once = || {
            let before = engine.stats().proposed_tokens;
            let tokens = run(&mut engine, std::slice::from_ref(&sampled)).unwrap().remove(0).tokens;
            let proposed = engine.stats().proposed_tokens - before;
            run(&mut engine, &requests()[..6]).unwrap();
            (tokens, proposed)
        };
        let first = once();
        assert!(first.1 > 0 && [once(), once()] == [first.clone(), first], "with {drafting:?}");
    }
}

#[test]
fn a_penalty_holds_under_a_rule_that_samples() {
    let [model, draft] = pair();
    let penalties = Penalties { frequency: 0.3, ..Penalties::default() };
    let request = [Request { temperature: 1.5, penalties, ignore_eos: true, ..Request::greedy(vec![1, 2], 60) }];
    let drafting = Drafting { depth: Some(3), verification: Some(Verification::Block), ..drafting(&draft) };
    let mut drafted = engine(&model.open().with_draft(&drafting).unwrap(), 1024);
    assert_eq!(run(&mut drafted, &request).unwrap(), run(&mut engine(&model.open(), 1024), &request).unwrap());
    assert!(drafted.stats().accepted_tokens > 0);
}

/// The draft's KV cache is written by prompts, by accepted and rejected proposals, and by other requests.
#[test]
fn a_pass_of_the_draft_depends_on_the_text_alone() {
    let [model, draft] = pair();
    let model = model.open().with_draft(&Drafting { depth: Some(3), ..drafting(&draft) }).unwrap();
    let greedy =
        |prompt: Vec<u32>, most| Request { proposals: true, ignore_eos: true, ..Request::greedy(prompt, most) };
    let requests: Vec<_> = requests().into_iter().map(|request| greedy(request.prompt, 18)).collect();
    let mut crowded = engine(&model, 1024);
    for (out, request) in run(&mut crowded, &requests).unwrap().iter().zip(&requests).skip(14) {
        let (last, text) = (out.proposals.last().unwrap(), [&request.prompt[..], &out.tokens].concat());
        let afresh = run(&mut engine(&model, 80), &[greedy(text[..last.anchor].into(), 3)]).unwrap();
        assert_eq!(&afresh[0].proposals[0], last);
    }
    assert!(crowded.stats().accepted_tokens > 20 && crowded.stats().cached_tokens > 0, "{:?}", crowded.stats());
}

const PROMPT: [u32; 2] = [1, 2];
const TEMPERATURE: f64 = 1.5;
const TOP_K: usize = 3;
const LENGTH: usize = 5;
const TEXTS: usize = 6000;

/// The probability of every text, from the logits of plain decoding.
fn chances(model: &Model) -> BTreeMap<Vec<u32>, f64> {
    let mut engine = engine(model, 1024);
    let mut longer = |(text, chance): (Vec<u32>, f64)| {
        let request = Request { logits: true, ..Request::greedy([&PROMPT[..], &text].concat(), 1) };
        let mut ranked: Vec<_> = (0..).zip(run(&mut engine, &[request]).unwrap().remove(0).logits.remove(0)).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let shares = softmax(ranked[..TOP_K].iter().map(|&(_, logit)| f64::from(logit) / TEMPERATURE).collect());
        ranked.into_iter().zip(shares).map(move |((id, _), share)| ([&text[..], &[id]].concat(), chance * share))
    };
    (0..LENGTH).fold([(Vec::new(), 1.0)].into(), |texts, _| texts.into_iter().flat_map(&mut longer).collect())
}

/// Pearson's statistic, in standard deviations above its mean. Texts that are too rare to count alone are pooled.
fn surprise(texts: impl Iterator<Item = Vec<u32>>, chances: &BTreeMap<Vec<u32>, f64>) -> f64 {
    let cell = |text: &Vec<u32>| chances.get_key_value(text).filter(|it| it.1 * TEXTS as f64 >= 5.0).map(|it| it.0);
    let mut cells = BTreeMap::<_, [f64; 2]>::new();
    chances.iter().for_each(|(text, chance)| cells.entry(cell(text)).or_default()[0] += chance * TEXTS as f64);
    texts.for_each(|text| cells.entry(cell(&text)).or_default()[1] += 1.0);
    let statistic: f64 = cells.values().map(|[expected, seen]| (seen - expected).powi(2) / expected).sum();
    let freedom = cells.len() as f64 - 1.0;
    assert!(freedom > 50.0, "only {freedom} degrees of freedom");
    (statistic - freedom) / (2.0 * freedom).sqrt()
}

#[test]
fn sampling_keeps_the_models_distribution_and_blocks_accept_more() {
    let [model, draft] = pair();
    let chances = chances(&model.open());
    let request = |seed| Request {
        temperature: TEMPERATURE,
        top_k: TOP_K,
        seed,
        ignore_eos: true,
        proposals: true,
        ..Request::greedy(PROMPT.into(), LENGTH)
    };
    let accept_length = |verification| {
        let drafting = Drafting { depth: Some(3), verification: Some(verification), ..drafting(&draft) };
        let options = Options {
            max_batch: 32,
            chunk: 128,
            kv_tokens: Some(1024),
            context: Some(72),
            batch_invariant: true,
            ..alone(128)
        };
        let mut engine = Engine::new(&JIT, &model.open().with_draft(&drafting).unwrap(), &options).unwrap();
        let requests: Vec<_> = (0..TEXTS as u64).map(request).collect();
        let outputs: Vec<_> = requests.chunks(32).flat_map(|few| run(&mut engine, few).unwrap()).collect();
        assert!(outputs.iter().all(|out| chances.contains_key(&out.tokens)), "a token is outside the top-k");
        let honest = surprise(outputs.iter().map(|out| out.tokens.clone()), &chances);

        // A faulty verifier, which accepts one first block in five as long as its tokens are within the top-k.
        let careless = |(index, out): (usize, &Output)| {
            let text = [&out.tokens[..1], &out.proposals[0].tokens, &out.tokens[4..]].concat();
            if index.is_multiple_of(5) && chances.contains_key(&text) { text } else { out.tokens.clone() }
        };
        let biased = surprise(outputs.iter().enumerate().map(careless), &chances);
        assert!(honest.abs() < 4.0 && biased > 4.0, "{verification:?}: {honest}, and with a bias {biased}");
        engine.stats().accept_length()
    };
    let [token, block] = [Verification::Token, Verification::Block].map(accept_length);
    assert!(1.5 < token && token < block, "{token} and {block}");
}

#[test]
fn a_batch_too_large_for_one_pass_of_the_draft_still_verifies() {
    let [model, draft] = pair();
    let drafting = Drafting { depth: Some(3), queries: Some(64), ..drafting(&draft) };
    let options = Options { max_batch: 9, chunk: 16, kv_tokens: Some(1024), context: Some(96), ..alone(16) };
    let mut engine = Engine::new(&JIT, &model.open().with_draft(&drafting).unwrap(), &options).unwrap();
    for _ in 0..9 {
        engine.add(Request { ignore_eos: true, ..Request::greedy(vec![1], 20) }).unwrap();
    }
    (0..2).for_each(|_| drop(engine.step().unwrap()));
    assert_eq!((engine.stats().running, engine.stats().drafts), (9, 8));
}
