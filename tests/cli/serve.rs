//! `serve`'s API, on the counting model of `generate.rs`; and `bundle`.

use crate::generate::counting_model;
use crate::http::{Response, Server};
use serde_json::{Value, json};

pub const SMALL: &str = "--model m --max-batch 2 --chunk 2";

#[test]
fn the_api_answers_as_openais_does() {
    let sandbox = counting_model();
    let server = Server::start(&sandbox, &format!("{SMALL} --context 32"));
    assert!(
        ["no tuned row: moe", "tilewright tune --model 'm' --tokens 1,2", "KV cache"]
            .iter()
            .all(|it| server.log.contains(it))
    );
    chats(&server);
    completions(&server);
    refusals(&server);
    server.wait_for("kv_pages_used", 0.0);
    assert_eq!(server.metric("responses_total{status=\"413\"}"), 1.0);
    assert_eq!(server.metric("first_token_seconds_bucket{le=\"+Inf\"}"), server.metric("first_token_seconds_count"));
    let port = server.address().rsplit(':').next().unwrap();
    sandbox.refuses(&format!("serve --model m --port {port}"), &["cannot listen", port]);
}

fn chats(server: &Server) {
    assert_eq!(server.ask("GET /v1/models", "").json()["data"][0]["id"], "m");
    let messages = json!([{ "role": "user", "content": [{ "type": "text", "text": "one" }] }]);
    let mut body =
        json!({ "model": "m", "messages": messages, "temperature": 0, "n": 2, "logprobs": true, "top_logprobs": 2 });
    let whole = server.ask("POST /v1/chat/completions", &body.to_string()).json();
    assert_eq!(
        whole["usage"],
        json!({ "prompt_tokens": 2, "completion_tokens": 8, "total_tokens": 10, "prompt_tokens_details": { "cached_tokens": 0 } })
    );
    let choice = &whole["choices"][1];
    let message = json!({ "role": "assistant", "content": "four five six" });
    assert_eq!([&choice["index"], &choice["message"], &choice["finish_reason"]], [&json!(1), &message, &json!("stop")]);
    // One logit is 2, and seven are 0.
    let (first, total) = (&choice["logprobs"]["content"][0], (2f64.exp() + 7.0).ln());
    let near = |entry: &Value, logit: f64| (entry["logprob"].as_f64().unwrap() - (logit - total)).abs() < 1e-5;
    assert!(first["token"] == " four" && near(first, 2.0) && near(&first["top_logprobs"][1], 0.0), "{first}");

    (body["stream"], body["stream_options"]) = (json!(true), json!({ "include_usage": true }));
    let mut events = server.ask("POST /v1/chat/completions", &body.to_string()).events();
    assert_eq!(events.pop().unwrap()["usage"], whole["usage"]);
    let own: Vec<_> = events.iter().map(|event| &event["choices"][0]).filter(|choice| choice["index"] == 1).collect();
    assert_eq!(own.iter().map(|it| it["delta"]["content"].as_str().unwrap()).collect::<String>(), "four five six");
    assert_eq!([&own[0]["delta"]["role"], &own[own.len() - 1]["finish_reason"]], ["assistant", "stop"]);
}

fn completions(server: &Server) {
    for stream in [false, true] {
        let text = |stop: Value| {
            server.complete(&json!({ "prompt": "one", "temperature": 0, "stop": stop, "stream": stream })).text()
        };
        // A stop string that spans tokens; the earlier of two; and a partial match that never completes.
        assert_eq!(
            [json!("ee fo"), json!(["four", "e f"]), json!("six!")].map(text),
            [" two thr", " two thre", " two three four five six"]
        );
    }
    let two = server.complete(&json!({ "prompt": [[1], [4, 5]], "max_tokens": 1, "temperature": 0 })).json();
    assert_eq!(
        [&two["choices"][0]["text"], &two["choices"][1]["text"], &two["choices"][1]["finish_reason"]],
        [" two", " six", "length"]
    );

    let scored =
        server.complete(&json!({ "prompt": "one two five", "max_tokens": 0, "echo": true, "logprobs": 0 })).json();
    let scores = &scored["choices"][0]["logprobs"]["token_logprobs"];
    assert!(
        scores[0].is_null() && (scores[1].as_f64().unwrap() - scores[2].as_f64().unwrap() - 2.0).abs() < 1e-5,
        "{scored}"
    );

    let sampled = |seed: i64| {
        let body = json!({ "prompt": "one", "temperature": 9, "seed": seed, "n": 2, "ignore_eos": true, "min_p": 0.0 });
        server.complete(&body).json()["choices"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["text"].clone())
            .collect::<Vec<_>>()
    };
    assert!(sampled(-1) == sampled(-1) && sampled(-1) != sampled(2) && sampled(2)[0] != sampled(2)[1]);
    let twice =
        server.complete(&json!({ "prompt": ["one", "one"], "temperature": 9, "seed": 2, "ignore_eos": true })).json();
    assert_ne!(twice["choices"][0]["text"], twice["choices"][1]["text"]);
}

fn refusals(server: &Server) {
    for (field, value, cause) in [
        ("max_tokens", json!(32), "context of 32"),
        ("max_tokens", json!(-1), "`max_tokens`"),
        ("prompt", json!("one ".repeat(100_000)), "context of 32"),
        ("prompt", json!([8]), "vocabulary"),
        ("prompt", json!([]), "no tokens"),
        ("prompt", json!(null), "`prompt`"),
        ("temperature", json!("hot"), "`temperature`"),
        ("top_p", json!(1.5), "`top_p`"),
        ("n", json!(0), "`n`"),
        ("stop", json!([""]), "`stop`"),
        ("presence_penalty", json!(2.5), "`presence_penalty` should be"),
        ("logit_bias", json!({ "8": 5 }), "`logit_bias` gives 5 to the token 8"),
        ("bad_words", json!(["two"]), "`bad_words` is not supported"),
        ("temprature", json!(0), "`temprature` is not supported"),
    ] {
        let mut body = json!({ "prompt": "one" });
        body[field] = value;
        server.complete(&body).assert_error(400, cause);
    }
    server.complete(&json!({ "prompt": "one", "model": "other" })).assert_error(404, "`other`");
    let image = json!({ "messages": [{ "role": "user", "content": [{ "type": "image_url" }] }] });
    server.ask("POST /v1/chat/completions", &image.to_string()).assert_error(400, "`messages`");
    for body in ["", "{", "[]", &format!("{{\"prompt\":{}", "[".repeat(100_000))] {
        server.ask("POST /v1/completions", body).assert_error(400, "not a JSON object");
    }
    server.ask("POST /v1/completions", &" ".repeat((16 << 20) + 1)).assert_error(413, "16 MiB");
    server.ask("GET /v1/completions", "").assert_error(405, "method");
    server.ask("GET /v2", "").assert_error(404, "route");
}

#[test]
fn a_key_a_full_queue_a_signal_and_a_hang_are_each_met() {
    let sandbox = counting_model();
    let mut config: Value = serde_json::from_str(&sandbox.read("m/config.json")).unwrap();
    config["max_position_embeddings"] = json!(1 << 20);
    sandbox.write("m/config.json", config.to_string());
    let long = |tokens: u32| json!({ "prompt": "one", "max_tokens": tokens, "ignore_eos": true }).to_string();

    let mut server = Server::start(&sandbox, &format!("{SMALL} --max-queue 1 --api-key secret"));
    for head in ["GET /v1/models", "GET /v1/models\nAuthorization: Bearer secre"] {
        server.ask(head, "").assert_error(401, "API key");
    }
    assert_eq!(server.ask("GET /health", "").status, 200);
    let post = "POST /v1/completions\nAuthorization: Bearer secret";
    let mut endless: Vec<_> = (0..3).map(|_| server.send(post, &long(1_000_000))).collect();
    server.wait_for("sequences_waiting", 1.0);
    server.ask(post, &long(1)).assert_error(429, "queue is full");
    // A client that disconnects frees its queue slot.
    endless.pop();
    server.wait_for("sequences_waiting", 0.0);
    server.wait_for("sequences_running", 2.0);
    let queued = server.send(post, &long(50));
    server.wait_for("sequences_waiting", 1.0);
    server.terminate();
    server.read_until("draining");
    endless.clear();
    assert_eq!(Response::read(queued).json()["usage"]["completion_tokens"], 50);
    assert_eq!(server.exit_status(), Some(0));

    // Prefilling this prompt in one step takes far longer than the limit.
    let mut server = Server::start(&sandbox, "--model m --max-batch 1 --chunk 65536 --step-timeout 0.05");
    server.complete(&json!({ "prompt": vec![1; 65_536] })).assert_error(503, "--step-timeout");
    server.read_until("error: the engine had stopped");
    assert_eq!(server.exit_status(), Some(1));
}

#[test]
fn a_bundle_serves_with_nothing_compiled() {
    let sandbox = counting_model();
    sandbox.ok(&format!("bundle {SMALL} --target cpu -o model.bundle"));
    let server = Server::start(&sandbox, &format!("{SMALL} --bundle model.bundle --cache empty"));
    assert_eq!(server.complete(&json!({ "prompt": "one two three", "temperature": 0 })).text(), " four five six");
    assert!(server.log.contains("0 compiled") && !sandbox.path("empty").exists(), "{}", server.log);

    let serve = |flags: &str| format!("serve --model m --port 0 --max-batch 2 {flags}");
    sandbox.refuses(&serve("--chunk 4 --bundle model.bundle"), &["the bundle has no", "at 4 tokens"]);
    let whole = std::fs::read(sandbox.path("model.bundle")).unwrap();
    sandbox.write("cut.bundle", &whole[..whole.len() - 1]);
    sandbox.refuses(&serve("--bundle cut.bundle"), &["cut.bundle", "cut short"]);
    sandbox.refuses(&serve("--bundle m/config.json"), &["not a bundle"]);
    sandbox.write("old.bundle", include_str!("bundle-v1.txt"));
    sandbox.refuses(&serve("--bundle old.bundle"), &["0.0.1", "bundle again"]);
    sandbox.ok("bundle --model m --max-batch 1 --chunk 1 --target sm_90a -o hopper.bundle");
    sandbox.refuses(&serve("--bundle hopper.bundle"), &["is for sm_90a"]);
}
