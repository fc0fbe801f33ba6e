//! Scheduling must not change any output. With batch invariance that holds bit for bit, so any misplaced page is
//! detected.

use crate::families::recorded;
use crate::running::{JIT, alone, jit, run, tokens};
use crate::text::byte_tokenizer;
use crate::tiny::{Saved, Tiny, VOCABULARY};
use serde_json::json;
use tilewright_engine::{Engine, Event, Finish, Grammars, Model, Options, Request};
use tilewright_ir::Elem;

fn options(kv_tokens: usize) -> Options {
    let kv_tokens = Some(kv_tokens);
    Options { max_batch: 11, chunk: 24, kv_tokens, batch_invariant: true, only_prompt: Some(24), ..alone(1) }
}

fn request(prompt: Vec<u32>, seed: usize) -> Request {
    Request { temperature: 1.0, seed: seed as u64, logits: true, ..Request::greedy(prompt, 5 + seed * 7 % 40) }
}

#[test]
fn sharing_chunking_and_preemption_change_no_bit_and_compile_nothing() {
    let (model, jit) = (Tiny::new(Elem::Bf16, false).save(), jit(None));
    // Prompts with common prefixes, some of which end exactly at a page boundary.
    let requests: Vec<_> = (0..30)
        .map(|i| {
            let prompt = [tokens([48, 16, 1, 37][i % 4], i % 2), tokens(i * i % 11, i)].concat();
            Request { score_prompt: i % 7 == 3, logprobs: Some(2), ..request(prompt, i) }
        })
        .collect();
    let one_by_one = Options { max_batch: 1, ..options(1024) };
    let fresh = |request: &Request| {
        run(&mut Engine::new(&jit, &model.open(), &one_by_one).unwrap(), std::slice::from_ref(request))
            .unwrap()
            .remove(0)
    };
    let expected: Vec<_> = requests.iter().map(fresh).collect();
    assert_eq!(expected[3].scores.len(), requests[3].prompt.len() - 1);

    for kv_tokens in [4096, 112] {
        let mut engine = Engine::new(&jit, &model.open(), &options(kv_tokens)).unwrap();
        let counters = jit.counters();
        for _ in 0..2 {
            assert!(run(&mut engine, &requests).unwrap() == expected, "with a cache of {kv_tokens}");
        }
        let stats = engine.stats();
        assert_eq!((jit.counters(), stats.pages_used), (counters, 0));
        assert!(stats.cached_tokens > 0 && (stats.preemptions > 0) == (kv_tokens == 112), "{stats:?}");
    }
}

#[test]
fn a_repeated_prompt_is_computed_once_and_a_cancelled_one_frees_its_pages() {
    let mut engine = Engine::new(&JIT, &Tiny::new(Elem::Bf16, false).save().open(), &options(256)).unwrap();
    let mut computed = |prompt| {
        let before = engine.stats().prefill_tokens;
        run(&mut engine, &[Request::greedy(prompt, 1)]).unwrap();
        engine.stats().prefill_tokens - before
    };
    // The last page is recomputed to get its logits. The same tokens after a different prefix are a different page.
    let other = [&[9][..], &tokens(64, 1)[1..]].concat();
    assert_eq!([tokens(70, 1), tokens(70, 1), tokens(64, 1), other].map(&mut computed), [70, 6, 16, 64]);
    // A long prompt evicts the least recently used pages.
    assert_eq!([tokens(250, 2), tokens(70, 1)].map(&mut computed), [250, 70]);

    let before = engine.stats().prefill_tokens;
    run(&mut engine, &vec![Request::greedy(tokens(18, 3), 4); 4]).unwrap();
    assert_eq!(engine.stats().prefill_tokens - before, 18 + 3 * 2, "prompts that come together share too");

    let tickets = [0, 1].map(|stride| engine.add(Request::greedy(tokens(200, stride + 5), 9)).unwrap());
    engine.step().unwrap();
    assert_eq!((engine.stats().running, engine.stats().waiting, engine.stats().pages_used), (1, 1, 13));
    tickets.into_iter().for_each(|ticket| engine.cancel(ticket));
    assert!(engine.is_idle() && engine.stats().pages_used == 0);
}

#[test]
fn requests_of_different_salts_neither_share_pages_nor_wait_for_each_other() {
    let mut engine = Engine::new(&JIT, &Tiny::new(Elem::Bf16, false).save().open(), &options(256)).unwrap();
    let salted = |salt| Request { cache_salt: [salt; 32], ..Request::greedy(tokens(18, 3), 4) };
    engine.add_together(vec![salted(1), salted(2)]).unwrap();
    engine.step().unwrap();
    assert_eq!(engine.stats().running, 2);
    run(&mut engine, &[salted(3)]).unwrap();
    assert_eq!(engine.stats().cached_tokens, 0);
    run(&mut engine, &[salted(2)]).unwrap();
    assert_eq!(engine.stats().cached_tokens, 16);
}

#[test]
fn a_repeatable_request_takes_others_pages_only_where_that_changes_no_bit() {
    let (model, plain) = (Tiny::new(Elem::Bf16, false).save().open(), request(tokens(49, 1), 3));
    let repeatable = [Request { repeatable: true, ..plain.clone() }];
    for (batch_invariant, cached_tokens) in [(false, 0), (true, 48)] {
        let options = Options { max_batch: 1, batch_invariant, ..options(256) };
        let mut engine = Engine::new(&JIT, &model, &options).unwrap();
        let first = run(&mut engine, &repeatable).unwrap();
        run(&mut engine, std::slice::from_ref(&plain)).unwrap();
        let before = engine.stats().cached_tokens;
        assert!(run(&mut engine, &repeatable).unwrap() == first);
        assert_eq!(engine.stats().cached_tokens - before, cached_tokens);
    }
}

#[test]
fn dummy_weights_spread_tokens_over_the_experts_as_chance_does() {
    let mut config = Tiny::new(Elem::Bf16, true).config;
    for (field, size) in
        [("num_local_experts", 64), ("hidden_size", 256), ("vocab_size", 5000), ("num_hidden_layers", 8)]
    {
        config[field] = json!(size);
    }
    let model = Model::dummy(&Saved::with_config(&config).files).unwrap();
    let mut engine = Engine::new(&JIT, &model, &Options { max_batch: 16, ..alone(1) }).unwrap();
    let requests: Vec<_> = (0..16).map(|id| Request::greedy(vec![id], 64)).collect();
    run(&mut engine, &requests).unwrap();
    let stats = engine.stats();
    let (found, by_chance) =
        (stats.sampled_experts / stats.sampled_steps as f64, 64.0 * (1.0 - (61f64 / 64.0).powi(16)));
    assert!((found / by_chance - 1.0).abs() < 0.05, "{found} experts, and by chance {by_chance}");
}

/// As on a GPU. The families have experts, windows, sparse blocks and recurrent states.
#[test]
fn overlapped_steps_and_recorded_pieces_change_no_token() {
    for family in ["minimax_m3_vl", "gemma4", "qwen3_5"] {
        let mut model = recorded(family).model(Elem::F16);
        model.config["eos_token_id"] = json!([3, 40, 77, 101]);
        let (model, batch_invariant) = (model.save(), family != "qwen3_5");
        let prompt = |i: usize| [tokens([48, 1, 37][i % 3], i % 2), tokens(i * i % 11, i)].concat();
        let plain = |i| Request { logits: i == 4, ..request(prompt(i), i) };
        let requests: Vec<_> = (0..14).map(plain).collect();
        // Without batch invariance, a lone sequence whose prompt comes token by token takes the same kernels either way.
        let (max_batch, chunk) = if batch_invariant { (4, 24) } else { (1, 1) };
        let outputs = |is_on: bool, kv_tokens| {
            let options = Options { max_batch, chunk, batch_invariant, only_prompt: None, ..options(kv_tokens) };
            let options = Options { overlaps_steps: is_on, recorded_prefill: 20 * usize::from(is_on), ..options };
            let mut engine = Engine::new(&JIT, &model.open(), &options).unwrap();
            (run(&mut engine, &requests).unwrap(), engine.stats())
        };
        let (expected, _) = outputs(false, 1024);
        assert!(expected.iter().any(|it| it.end == Event::Finished(Finish::Stop)), "{family}");
        for kv_tokens in [1024, 144] {
            let (found, stats) = outputs(true, kv_tokens);
            assert!(found == expected && stats.pages_used == 0, "{family} with a cache of {kv_tokens}");
        }
    }
}

/// Each token's mask differs from the last one's, so a mask on the wrong row or step breaks the pattern.
#[test]
fn a_grammar_holds_under_overlap_and_preemption_and_leaves_other_requests_alone() {
    let mut model = Tiny::new(Elem::Bf16, false);
    model.config["eos_token_id"] = json!(3);
    let (model, grammars) = (model.save().open(), Grammars::new(&byte_tokenizer(), VOCABULARY, &[3]).unwrap());
    let held = |i: usize| {
        let grammar = grammars.compile(format!("start: /([0-9][A-Z]){{{}}}/", 3 + 2 * i)).unwrap();
        let plain = Request { logits: false, max_tokens: 50, ..request(tokens(20 + i, i), i) };
        Request { grammar: (!i.is_multiple_of(3)).then_some(grammar), ignore_eos: i.is_multiple_of(3), ..plain }
    };
    let requests: Vec<_> = (0..8).map(held).collect();
    let outputs = |overlaps_steps, kv_tokens, requests: &[Request]| {
        let mut engine = Engine::new(&JIT, &model, &Options { overlaps_steps, ..options(kv_tokens) }).unwrap();
        (run(&mut engine, requests).unwrap(), engine.stats().preemptions)
    };
    let (expected, _) = outputs(false, 1024, &requests);
    for (i, out) in expected.iter().enumerate().filter(|(i, _)| i % 3 > 0) {
        let (&last, text) = out.tokens.split_last().unwrap();
        let fits = |pair: &[u32]| (pair[0] as u8).is_ascii_digit() && (pair[1] as u8).is_ascii_uppercase();
        assert!(last == 3 && text.len() == 6 + 4 * i && text.chunks(2).all(fits), "{out:?}");
    }
    assert_eq!(outputs(false, 1024, &requests[3..4]).0[0], expected[3]);
    let (tight, preemptions) = outputs(true, 144, &requests);
    assert!(outputs(true, 1024, &requests).0 == expected && tight == expected && preemptions > 0);
}

#[test]
fn a_step_in_flight_survives_a_cancellation_and_an_arrival() {
    let model = Tiny::new(Elem::Bf16, false).save().open();
    let requests = [1, 2, 3].map(|seed| Request { logits: false, ignore_eos: true, ..request(tokens(20, seed), 5) });
    let expected = run(&mut Engine::new(&JIT, &model, &options(256)).unwrap(), &requests).unwrap();
    let mut engine = Engine::new(&JIT, &model, &Options { overlaps_steps: true, ..options(256) }).unwrap();
    let [first, second] = [0, 1].map(|index| engine.add(requests[index].clone()).unwrap());
    let mut events: Vec<_> = (0..8).flat_map(|_| engine.step().unwrap()).collect();
    engine.cancel(first);
    let third = engine.add(requests[2].clone()).unwrap();
    // The step that is in flight has no row for the newcomer.
    events.extend(engine.step().unwrap());
    assert_eq!(engine.stats().waiting, 1);
    while !engine.is_idle() {
        events.extend(engine.step().unwrap());
    }
    for (ticket, expected) in [second, third].into_iter().zip(&expected[1..]) {
        let id = |(own, event): &(_, Event)| {
            if let Event::Token { id, .. } = event
                && *own == ticket
            {
                Some(*id)
            } else {
                None
            }
        };
        assert_eq!(Vec::from_iter(events.iter().filter_map(id)), expected.tokens);
    }
}
