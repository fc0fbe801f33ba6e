//! `serve` under many clients, some of which misbehave, with a KV cache that is too small for them; and `bench-serve`.

use crate::http::Server;
use crate::sandbox::Sandbox;
use serde_json::{Value, json};
use std::io::Read;

const CLIENTS: usize = 256;
/// Distinct good requests. With batch invariance, each has one right answer.
const KINDS: usize = 61;

/// Random weights, so that an answer depends on every token before it.
const MODEL: &str = "--model m --dummy-weights --batch-invariant --max-batch 16 --chunk 16";

fn request(kind: usize, stream: bool) -> Value {
    let prompt: Vec<_> = (0..1 + kind % 47).map(|at| if at < 20 { at + kind % 3 } else { at * kind % 200 }).collect();
    // The few long answers outgrow the pages that they started with.
    let tokens = if kind.is_multiple_of(10) { 80 } else { 1 + kind % 6 };
    json!({ "prompt": prompt, "max_tokens": tokens, "seed": kind, "top_p": 0.9, "stream": stream })
}

pub fn random_model() -> Sandbox {
    let sandbox = Sandbox::new();
    let config = json!({
        "model_type": "mixtral", "vocab_size": 200, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1,
    });
    sandbox.write("m/config.json", config.to_string());
    sandbox
}

#[test]
fn every_good_request_is_answered_and_nothing_leaks() {
    stress(3 * CLIENTS);
}

#[test]
#[ignore = "the same at length"]
fn five_thousand_requests() {
    stress(20 * CLIENTS);
}

fn stress(requests: usize) {
    let sandbox = random_model();
    let server = Server::start(&sandbox, &format!("{MODEL} --kv-tokens 400"));
    let answers: Vec<_> = (0..KINDS).map(|kind| server.complete(&request(kind, false)).text()).collect();

    let one = |number: usize| match number % 11 {
        0 => server.ask("POST /v1/completions", "{\"prompt\": [1, 2").assert_error(400, "JSON"),
        1 => server.complete(&json!({ "prompt": vec![1; 400] })).assert_error(400, "context"),
        // Leaves at once, or in the middle of its answer.
        2 => {
            let body = json!({ "prompt": [number % 200], "max_tokens": 300, "stream": true });
            let mut stream = server.send("POST /v1/completions", &body.to_string());
            stream.read_exact(&mut vec![0; number % 2 * 500]).unwrap();
        }
        _ => assert_eq!(
            server.complete(&request(number % KINDS, number.is_multiple_of(2))).text(),
            answers[number % KINDS]
        ),
    };
    let round = |numbers: std::ops::Range<usize>| {
        std::thread::scope(|scope| {
            for client in 0..CLIENTS {
                let own = numbers.clone().skip(client).step_by(CLIENTS);
                scope.spawn(|| own.for_each(one));
            }
        });
        ["sequences_waiting", "sequences_running", "kv_pages_used"].iter().for_each(|name| server.wait_for(name, 0.0));
        server.resident_megabytes()
    };
    let (early, late) = (round(0..requests / 3), round(requests / 3..requests));
    eprintln!("resident: {early} MB, then {late} MB; {} pre-emptions", server.metric("preemptions_total"));
    assert!(late < early + 8.0, "memory grew from {early} MB to {late} MB");
    assert!(server.metric("preemptions_total") > 0.0 && server.metric("cached_tokens_total") > 0.0);

    // Test `bench-serve` here, where its kernels are compiled already.
    let report = sandbox
        .json(&format!("bench-serve {MODEL} --streams 1,4 --prompt-tokens 20 --output-tokens 40 --bandwidth 10"));
    let (one, four) = (&report["loads"][0], &report["loads"][1]);
    // Two of eight experts for each token; the weights that it reads are 38,720 bytes, and each position 128 more.
    // How far four such short streams overlap depends on timing, so their experts are judged by the sequences in a step.
    let [experts, sequences] = ["step_experts", "step_sequences"].map(|name| four[name].as_f64().unwrap());
    let expected = 2.0 + (sequences - 1.0) / 3.0..=2.0 * sequences;
    assert!(one["step_experts"] == 2.0 && expected.contains(&experts), "{report}");
    let positions = (one["step_bytes"].as_f64().unwrap() - 38_720.0) / 128.0;
    assert!((20.0..60.0).contains(&positions) && one["floor_share"].as_f64().unwrap() > 0.0, "{report}");
}
