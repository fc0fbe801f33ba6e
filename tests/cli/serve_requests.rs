//! How `serve` handles a request's fields: defaults, seeds, cache isolation, ignored fields and log-probabilities.

use crate::generate::counting_model;
use crate::http::Server;
use crate::serve::SMALL;
use crate::stress::random_model;
use serde_json::{Map, Value, json};
use std::collections::HashSet;

const CHAT: &str = "POST /v1/chat/completions";

fn with(mut body: Value, more: &Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

fn chat(more: &Value) -> String {
    with(json!({ "messages": [{ "role": "user", "content": "one" }] }), more).to_string()
}

#[test]
fn the_models_defaults_fill_what_a_request_leaves_out() {
    let sandbox = counting_model();
    let defaults = json!({ "temperature": 50, "top_k": 1, "max_new_tokens": 2, "num_beams": 4 });
    sandbox.write("m/generation_config.json", defaults.to_string());
    let server = Server::start(&sandbox, &format!("{SMALL} --context 32"));
    assert!(server.log.contains("top_k=1") && server.log.contains("not applied: num_beams"), "{}", server.log);
    let texts = |more: Value| -> HashSet<_> {
        let answer = server.complete(&with(json!({ "prompt": "one", "n": 16, "seed": 1 }), &more)).json();
        answer["choices"].as_array().unwrap().iter().map(|it| it["text"].as_str().unwrap().to_owned()).collect()
    };
    assert_eq!(texts(json!({ "top_k": null })), [" two three".into()].into());
    assert_eq!(texts(json!({ "max_tokens": 3 })), [" two three four".into()].into());
    assert!(texts(json!({ "top_k": -1 })).len() > 8);
    assert_eq!(texts(json!({ "top_k": 0, "min_p": 0.99 })), [" two three".into()].into());
    assert_eq!(server.ask(CHAT, &chat(&json!({}))).json()["choices"][0]["message"]["content"], "four five");
    let generate =
        |flags: &str| sandbox.json(&format!("generate --model m --raw --max-tokens 5 {flags}"))["text"].clone();
    assert_eq!(generate("--prompt one --temperature 50"), " two three four five six");

    // The next number has a logit of 2, and the rest 0. Only a penalty lets those pass `min_p`.
    sandbox.write("m/generation_config.json", r#"{"repetition_penalty": 100, "min_p": 0.9}"#);
    let server = Server::start(&sandbox, &format!("{SMALL} --context 32"));
    let kinds = |more: Value| {
        let answer = server.complete(&with(json!({ "prompt": "two one", "n": 16, "seed": 1, "max_tokens": 1 }), &more));
        answer.json()["choices"].as_array().unwrap().iter().map(|it| &it["text"]).collect::<HashSet<_>>().len()
    };
    assert!(kinds(json!({})) > 3);
    assert_eq!([json!({ "repetition_penalty": 1 }), json!({ "prompt": "one" })].map(kinds), [1, 1]);

    sandbox.write("m/generation_config.json", r#"{"top_p": 7}"#);
    sandbox.refuses("serve --model m --port 0", &["generation_config.json", "top_p"]);
}

#[test]
fn users_share_no_pages_and_a_seed_repeats() {
    let sandbox = random_model();
    let server = Server::start(&sandbox, "--model m --dummy-weights --max-batch 4 --chunk 64");
    let prompt: Vec<_> = (0..49).map(|at| at * at % 199).collect();
    let cached = |more: Value| {
        let before = server.metric("cached_tokens_total");
        server.complete(&with(json!({ "prompt": prompt, "max_tokens": 1 }), &more)).json();
        server.metric("cached_tokens_total") - before
    };
    let mut users = vec![json!({}), json!({ "user": "b" }), json!({ "user": "a", "cache_salt": "b" })];
    users.extend(
        ["user", "prompt_cache_key", "cache_salt", "safety_identifier", "extra_key"].map(|it| json!({ it: "a" })),
    );
    for expected in [0.0, 48.0] {
        users.iter().for_each(|user| assert_eq!(cached(user.clone()), expected, "{user}"));
    }

    // Log-probabilities reveal differences in the last bits long before those change a token. The stop strings end some
    // choices early.
    for more in [json!({}), json!({ "n": 6 }), json!({ "n": 4, "stop": ["7 ", "11"] })] {
        let body = with(json!({ "prompt": prompt, "max_tokens": 24, "seed": 3, "logprobs": 1, "user": "c" }), &more);
        let first = server.complete(&body).json()["choices"].clone();
        cached(json!({ "user": "c" }));
        for _ in 0..3 {
            assert_eq!(server.complete(&body).json()["choices"], first, "{more}");
        }
    }
    server.wait_for("kv_pages_used", 0.0);
}

#[test]
fn a_field_that_changes_nothing_is_taken() {
    let sandbox = counting_model();
    let server = Server::start(&sandbox, &format!("{SMALL} --context 32"));
    let idle = json!({
        "max_tokens": 2.0, "n": 1.0, "seed": 4.0, "top_k": -1.0, "temperature": 0, "best_of": 1, "stop": [],
        "logprobs": false, "top_logprobs": 0, "service_tier": "auto", "modalities": ["text"], "store": false,
        "tools": [], "tool_choice": "auto", "functions": [], "function_call": "none", "parallel_tool_calls": true,
        "response_format": { "type": "text", "json_schema": null }, "verbosity": "medium", "metadata": { "a": "b" },
        "logit_bias": {}, "suffix": "", "prompt_cache_retention": "24h", "echo": false, "audio": null,
    });
    let extensions = json!({
        "stop_token_ids": [], "bad_words": [], "use_beam_search": false, "length_penalty": 1.0, "min_tokens": 0,
        "include_stop_str_in_output": false, "spaces_between_special_tokens": true, "priority": 0, "request_id": "r",
        "add_generation_prompt": true, "continue_final_message": false, "include_reasoning": true, "min_p": 0,
        "repetition_penalty": 1, "return_token_ids": false, "chat_template_kwargs": {}, "no_stop_trim": false,
        "separate_reasoning": true, "stream_reasoning": true, "return_hidden_states": false, "rid": "r",
    });
    let idle = with(idle, &extensions);
    let completion = with(json!({ "prompt": [1.0], "add_special_tokens": true }), &idle);
    assert_eq!(server.complete(&completion).text(), " two three");
    let answer = server.ask(CHAT, &chat(&with(json!({ "add_special_tokens": false }), &idle))).json();
    assert_eq!(answer["choices"][0]["message"]["content"], "four five");

    let active = json!({
        "max_tokens": 2.5, "bad_words": ["two"], "modalities": ["text", "audio"], "tool_choice": "required",
        "best_of": 3, "suffix": "x", "add_special_tokens": false, "return_token_ids": true, "priority": 1,
        "response_format": { "type": "structural_tag" }, "include_stop_str_in_output": true, "prompt": [1.5],
    });
    for (name, value) in active.as_object().unwrap() {
        server.complete(&with(completion.clone(), &json!({ name: value }))).assert_error(400, &format!("`{name}`"));
    }

    let options =
        json!({ "stream": true, "stream_options": { "include_usage": true, "continuous_usage_stats": true } });
    assert_eq!(server.complete(&with(completion, &options)).events()[0]["usage"]["completion_tokens"], 1);
}

#[test]
fn no_two_alternatives_have_one_name() {
    // With byte fallback `A` has two tokens, 128 tokens are parts of characters, and the last 20 ids have no text.
    let sandbox = random_model();
    let names = (0x80..=0xFF).chain(0x41..=0x5A).map(|byte| format!("<0x{byte:02X}>"));
    let vocab: Map<_, _> = names.chain(('A'..='Z').map(String::from)).zip((0..).map(Value::from)).collect();
    let model = json!({ "type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true });
    sandbox.write("m/tokenizer.json", json!({ "model": model, "decoder": { "type": "ByteFallback" } }).to_string());
    sandbox.write("m/chat_template.jinja", "{{ messages[0].content }}");
    let server = Server::start(&sandbox, "--model m --dummy-weights --max-batch 1 --chunk 2 --context 64");
    let mut seen = HashSet::new();
    for stream in [false, true] {
        let logprobs = |head: &str, body: Value| {
            let body = with(json!({ "max_tokens": 1, "seed": 1, "ignore_eos": true, "stream": stream }), &body);
            let response = server.ask(head, &body.to_string());
            let objects = if stream { response.events() } else { vec![response.json()] };
            objects.into_iter().map(|object| object["choices"][0]["logprobs"].clone()).collect::<Vec<_>>()
        };
        let list = |parts: &[Value], name: &str| -> Vec<_> {
            parts.iter().flat_map(|part| part[name].as_array().unwrap().clone()).collect()
        };
        let parts = logprobs(
            "POST /v1/completions",
            json!({ "prompt": "中文THEQUICKBROWNFOXJUMPSOVERTHELAZYDOG", "logprobs": 20, "echo": true }),
        );
        let [tokens, chosen, tops] = ["tokens", "token_logprobs", "top_logprobs"].map(|name| list(&parts, name));
        assert_eq!(tokens[..3], [r"bytes:\xe4", r"bytes:\xb8", r"bytes:\xad"]);
        assert_eq!(tops.len(), 42);
        for ((token, chosen), top) in tokens.iter().zip(&chosen).zip(&tops).skip(1) {
            let top = top.as_object().unwrap();
            assert!(top.len() == 20 && top.get(token.as_str().unwrap()).is_none_or(|it| it == chosen), "{top:?}");
            seen.extend(top.keys().cloned());
        }

        let messages = json!([{ "role": "user", "content": "中文" }]);
        let parts = logprobs(CHAT, json!({ "messages": messages, "logprobs": true, "top_logprobs": 20 }));
        let content = list(&parts, "content");
        assert_eq!(content.len(), 1);
        for entry in content {
            let names: HashSet<_> = entry["top_logprobs"].as_array().unwrap().iter().map(|it| &it["token"]).collect();
            assert_eq!(names.len(), 20, "{entry}");
        }
    }
    let has_id = |mut ids: std::ops::Range<u32>| ids.any(|id| seen.contains(&format!("token_id:{id}")));
    assert!(has_id(128..180) && has_id(180..200), "{seen:?}");
}

#[test]
fn biases_stop_tokens_and_grammars_steer_the_answer_with_any_draft() {
    let sandbox = crate::drafts::with_perfect_draft(counting_model());
    for draft in ["", "--draft d --draft-depth 4", "--draft d --draft-depth 4 --draft-verify token"] {
        let server = Server::start(&sandbox, &format!("--model m --max-batch 2 --chunk 16 --context 32 {draft}"));
        let ask = |more: Value| server.complete(&with(json!({ "prompt": "one", "temperature": 0 }), &more));
        assert_eq!(ask(json!({ "logit_bias": { "4": -100, "6": 1 } })).text(), " two three six");
        assert_eq!(ask(json!({ "stop_token_ids": [4], "ignore_eos": true })).text(), " two three");
        assert_eq!(ask(json!({ "prompt": "five", "min_tokens": 2, "max_tokens": 3 })).text(), " six zero one");
        assert_eq!(ask(json!({ "stop": "three", "min_tokens": 2 })).text(), " two three four five six");

        // The draft proposes `five` after `four`. With `logprobs` the host applies the mask, and reports raw values.
        let (regex, before) = (" two three four (one|six) two three", server.metric("accepted_tokens_total"));
        assert_eq!(ask(json!({ "guided_regex": regex })).text(), " two three four one two three");
        assert_eq!(server.metric("accepted_tokens_total") > before, !draft.is_empty());
        let scored = ask(json!({ "guided_regex": regex, "logprobs": 1 }));
        assert_eq!(scored.text(), " two three four one two three");
        assert!(scored.json()["choices"][0]["logprobs"]["top_logprobs"][3][" five"].is_number());
        let hot = ask(json!({ "guided_regex": "( (two|three|five)){6}", "temperature": 2, "n": 8, "seed": 1 })).json();
        let texts: HashSet<_> =
            hot["choices"].as_array().unwrap().iter().map(|it| it["text"].as_str().unwrap()).collect();
        let fits = |text: &&str| text.split(' ').filter(|it| ["two", "three", "five"].contains(it)).count() == 6;
        assert!(texts.len() > 3 && texts.iter().all(|it| fits(it) && it.matches(' ').count() == 6), "{texts:?}");
        // No token can go on from here.
        ask(json!({ "guided_regex": " two seven" })).assert_error(500, "pattern cannot be used");
    }
}

#[test]
fn vllms_spellings_get_ours_as_suggestions() {
    let sandbox = counting_model();
    for (theirs, ours) in [
        ("--max-model-len 8", "'--context'"),
        ("--tensor_parallel_size=2", "'--tp'"),
        ("--tool-call-parser hermes", "'--tool-parser'"),
        ("--reasoning-parser qwen3", "similar value exists: 'think'"),
    ] {
        sandbox.refuses(&format!("serve --model m {theirs}"), &[ours]);
    }
}
