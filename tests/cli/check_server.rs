//! `check --server`, against a mock server whose answers each test supplies.

use crate::check::Checked;
use crate::sandbox::Sandbox;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

/// With `None` the mock keeps the connection open and stalls. An empty answer is reported as aborted.
type Answer = fn(&str) -> Option<String>;

/// Starts the mock, and returns its URL.
fn server(answer: Answer) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let _silent: Vec<_> = listener.incoming().filter_map(|stream| respond(stream.unwrap(), answer)).collect();
    });
    url
}

fn respond(mut stream: TcpStream, answer: Answer) -> Option<TcpStream> {
    let mut reader = BufReader::new(&stream);
    let head: Vec<_> = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let request: Value = serde_json::from_reader(reader.take(length.unwrap_or(0))).unwrap_or_default();
    // The gate must leave none of these to the model's defaults.
    let is_sampled = request["temperature"].as_f64().is_some_and(|temperature| temperature > 0.0);
    assert!(request.is_null() || (request["repetition_penalty"] == 1 && (!is_sampled || request["top_k"] == -1)));
    let body = match request["messages"][0]["content"].as_str().map(answer) {
        None => json!({ "data": [{ "id": "stand-in" }, { "id": "org/M" }] }).to_string(),
        Some(None) => return Some(stream),
        Some(Some(text)) => {
            let reason = if text.is_empty() { "abort" } else { "stop" };
            let event = |delta, reason| {
                format!("data: {}\n\n", json!({ "choices": [{ "delta": delta, "finish_reason": reason }] }))
            };
            // With tools, `name arguments` is a call, which arrives in two parts.
            match text.split_once(' ').filter(|_| request["tools"][0]["function"]["parameters"].is_object()) {
                Some((name, arguments)) => {
                    let part = |function| json!({ "tool_calls": [{ "index": 0, "function": function }] });
                    event(part(json!({ "name": name })), None)
                        + &event(part(json!({ "arguments": arguments })), Some(reason))
                }
                None => event(json!({ "content": text }), Some(reason)),
            }
        }
    };
    let _ = write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{body}");
    None
}

fn number(question: &str) -> u32 {
    question.split_whitespace().next().unwrap().parse().unwrap()
}

/// Each of the 40 questions is a number, which is its answer too.
fn check(sandbox: &Sandbox, answer: Answer, flags: &str, verdict: &str) -> Checked {
    let line = |n| format!("{}\n", json!({ "question": format!("{n} ?"), "answer": format!("So.\n#### {n}") }));
    sandbox.write("test.jsonl", (1..=40).map(line).collect::<String>());
    Checked::run(sandbox, &format!("--server {} --data . {flags}", server(answer)), verdict)
}

fn right_if(question: &str, is_right: impl Fn(u32) -> bool) -> Option<String> {
    Some(format!("Answer: {}", if is_right(number(question)) { number(question) } else { 0 }))
}

#[test]
fn a_loss_that_is_no_chance_fails_though_the_score_holds() {
    let (sandbox, only) = (Sandbox::new(), "--only ^accuracy --set accuracy.threshold=0.5");
    check(&sandbox, |it| right_if(it, |n| n <= 32), &format!("{only} --record"), "PASS");
    check(&sandbox, |it| right_if(it, |n| n > 8), only, "PASS").has(
        "accuracy/gsm8k-",
        "PASS",
        "8 of 40 were lost and 8",
    );
    let worse = check(&sandbox, |it| right_if(it, |n| n <= 24), only, "FAIL");
    worse.has("accuracy/gsm8k", "PASS", "24 of 40").has("accuracy/gsm8k-", "FAIL", "and 0 gained: p = 0.004");
    check(&sandbox, |it| right_if(it, |n| n <= 19), only, "FAIL").has("accuracy/gsm8k", "FAIL", "19 of 40");
    let hotter = check(&sandbox, |it| right_if(it, |_| true), &format!("{only} --set accuracy.temperature=1"), "FAIL");
    hotter.has("accuracy/gsm8k-", "SKIP", "sampled otherwise");
}

#[test]
fn a_server_that_stalls_fails_and_says_after_how_many_questions() {
    let flags = "--only gsm8k$ --set timeout=3 --set accuracy.streams=1";
    let stalled = check(&Sandbox::new(), |it| right_if(it, |_| true).filter(|_| number(it) <= 7), flags, "FAIL");
    stalled.has("accuracy/gsm8k", "FAIL", "stalled after 7 of 40 questions");
}

#[test]
fn the_named_model_is_asked_and_neither_an_aborted_answer_nor_a_useless_baseline_counts() {
    let (sandbox, right): (_, Answer) = (crate::generate::counting_model(), |it| right_if(it, |_| true));
    check(&sandbox, right, "--only gsm8k$ --model m", "PASS").has("accuracy/gsm8k", "PASS", "server's org/M");
    let aborts: Answer = |it| if number(it) == 9 { Some(String::new()) } else { right_if(it, |_| true) };
    check(&sandbox, aborts, "--only gsm8k$", "FAIL").has("accuracy/gsm8k", "FAIL", "ended with `abort`");
    check(&sandbox, |it| right_if(it, |n| n < 4), "--only paired --record --baseline b.json", "FAIL");
    assert!(!sandbox.path("b.json").exists());
}

#[test]
fn ones_own_prompts_have_floors() {
    let sandbox = Sandbox::new();
    let prompts =
        r#"prompt = [{ text = '{"a": 1}', json = true }, { text = '{"b": 2', json = true, contains = ["b"] }]"#;
    sandbox.write("p.toml", prompts);
    let (echo, flags): (Answer, _) = (|it| Some(it.into()), "--profile p.toml --only ^prompts");
    check(&sandbox, echo, flags, "FAIL").has("prompts/json", "FAIL", "prompt 2 is not JSON").has(
        "prompts/c",
        "PASS",
        "",
    );
    check(&sandbox, echo, &format!("{flags} --set floors.json=0.5"), "PASS");
    check(&sandbox, |_| Some("{}".into()), flags, "FAIL").has("prompts/contains", "FAIL", "lacks \"b\"");
}

#[test]
fn schemas_and_tool_calls_have_floors() {
    let sandbox = Sandbox::new();
    let schema = r#"{ type = "object", properties = { a = { type = "integer" }, b = { type = "string" } } }"#;
    let tools = format!(r#"tools = [{{ name = "f", parameters = {schema} }}]"#);
    let call = r#"calls = [{ name = "f", arguments = { a = 1 } }]"#;
    sandbox
        .write("p.toml", format!("prompt = [{{ text = 'S', schema = {schema} }}, {{ text = 'T', {tools}, {call} }}]"));
    let flags = "--profile p.toml --only ^prompts";
    let right: Answer = |it| Some(if it == "S" { r#"{"b": "", "a": 1}"# } else { r#"f {"b": "", "a": 1}"# }.into());
    check(&sandbox, right, flags, "PASS").has("prompts/schema", "PASS", "1 of 1").has(
        "prompts/tools",
        "PASS",
        "1 of 1",
    );
    let wrong: Answer = |it| Some(if it == "S" { r#"{"a": "1"}"# } else { r#"f {"a": 2}"# }.into());
    let failed = check(&sandbox, wrong, flags, "FAIL");
    failed.has("prompts/schema", "FAIL", "does not fit").has("prompts/tools", "FAIL", "lacks the call f");
    check(&sandbox, wrong, &format!("{flags} --set floors.schema=0 --set floors.tools=0"), "PASS");
    check(&sandbox, |_| Some(r#"f {"a": 1, "b": 2}"#.into()), flags, "FAIL").has(
        "prompts/tools",
        "FAIL",
        "fits no tool",
    );
    sandbox.write("p.toml", format!("prompt = [{{ text = 'T', {call} }}]"));
    sandbox.refuses(&format!("check {flags}"), &["both `tools` and `calls`"]);
}
