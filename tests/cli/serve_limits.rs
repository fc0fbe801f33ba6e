//! What bounds `serve`'s memory and connections, and what it answers before it has an engine.

use crate::generate::counting_model;
use crate::http::{Response, Server};
use crate::serve::SMALL;
use crate::stress::random_model;
use serde_json::json;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::process::Command;

const COMPLETE: &str = "POST /v1/completions";
const MIB: usize = 1 << 20;

#[test]
fn a_huge_body_costs_a_few_times_its_size() {
    let sandbox = counting_model();
    let mut config: serde_json::Value = serde_json::from_str(&sandbox.read("m/config.json")).unwrap();
    config["max_position_embeddings"] = json!(1 << 17);
    sandbox.write("m/config.json", config.to_string());
    let server = Server::start(&sandbox, SMALL);
    let before = server.peak_megabytes();
    let many = |item: &str| format!("[{}{item}]", format!("{item},").repeat(4 * MIB / (item.len() + 1)));
    for (head, body, cause) in [
        (COMPLETE, format!(r#"{{"prompt": {}}}"#, many("1")), "context of 131072"),
        (COMPLETE, format!(r#"{{"prompt": [{}]}}"#, many("1")), "context of 131072"),
        (COMPLETE, format!(r#"{{"prompt": "{}"}}"#, "a.".repeat(2 * MIB)), "context of 131072"),
        (COMPLETE, format!(r#"{{"prompt": {}}}"#, many("[]")), "`prompt` should be"),
        (COMPLETE, format!(r#"{{"prompt": "one", "stop": {}}}"#, many("\"\"")), "`stop` takes the body past"),
        (COMPLETE, format!(r#"{{"prompt": "one", "other": {{"a": {}}}}}"#, many("0")), "`other` takes the body past"),
        ("POST /v1/chat/completions", format!(r#"{{"messages": {}}}"#, many("{}")), "`messages` takes the body past"),
        (COMPLETE, format!(r#"{{"metadata": {}1{}}}"#, "[".repeat(200), "]".repeat(200)), "recursion limit"),
    ] {
        server.ask(head, &body).assert_error(400, cause);
    }
    // As a tree of values, the first body alone takes 150 MB.
    let growth = server.peak_megabytes() - before;
    eprintln!("the peak grew by {growth} MB");
    assert!(growth < 120.0, "it took {growth} MB more");
}

#[test]
fn bodies_in_flight_are_bounded_and_leave_room_for_small_ones() {
    let sandbox = counting_model();
    let server = Server::start(&sandbox, &format!("{SMALL} --context 32"));
    let begin = |announced: usize, sent: usize| {
        let mut stream = TcpStream::connect(server.address()).unwrap();
        write!(stream, "{COMPLETE} HTTP/1.0\r\nContent-Length: {announced}\r\n\r\n").unwrap();
        stream.write_all(&vec![b' '; sent]).unwrap();
        stream
    };
    let too_large = begin(17 * MIB, 0);
    let unfinished: Vec<_> = (0..8).map(|_| begin(16 * MIB, 16 * MIB - 1)).collect();
    server.wait_for("body_bytes", (128 * MIB - 8) as f64);
    let body = json!({ "prompt": "one", "max_tokens": 1, "temperature": 0 }).to_string();
    let large = body.clone() + &" ".repeat(MIB);
    server.ask(COMPLETE, &large).assert_error(429, "128 MiB of request bodies");
    assert_eq!(server.ask(COMPLETE, &body).text(), " two");
    drop(unfinished);
    server.wait_for("body_bytes", 0.0);
    assert_eq!(server.ask(COMPLETE, &large).text(), " two");
    Response::read(too_large).assert_error(413, "16 MiB");
}

#[test]
fn the_limit_of_open_files_is_raised_and_reaching_it_is_reported() {
    let sandbox = counting_model();
    let serve = sandbox.command(&format!("serve --port 0 {SMALL} --context 32"));
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"ulimit -Sn 64 && ulimit -Hn 200 && exec "$@""#, "sh"]);
    limited.arg(serve.get_program()).args(serve.get_args()).current_dir(sandbox.path(""));
    for (name, value) in serve.get_envs() {
        match value {
            Some(value) => limited.env(name, value),
            None => limited.env_remove(name),
        };
    }
    let mut server = Server::spawn(limited).ready();
    let connect = |count| (0..count).map(|_| TcpStream::connect(server.address()).unwrap()).collect::<Vec<_>>();
    let idle = connect(100);
    assert_eq!(server.ask("GET /health", "").status, 200);
    let more = connect(120);
    server.read_until("(`ulimit -n` is 200)");
    drop((idle, more));
    assert_eq!(server.ask("GET /health", "").status, 200);
}

#[test]
fn until_the_model_is_loaded_every_route_answers_503() {
    // Node 0 cannot finish loading before node 1 has come.
    let (sandbox, meet) = (random_model(), TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    let flags =
        format!("--model m --dummy-weights --max-batch 1 --chunk 1 --context 16 --tp 2 --nodes 2 --meet {meet}");
    let node = |node: usize| Server::spawn(sandbox.command(&format!("serve --port 0 {flags} --node {node}")));
    let mut server = node(0);
    server.read_address("answering 503 on ");
    server.ask("GET /health", "").assert_error(503, "loading");
    server.complete(&json!({ "prompt": vec![1; 100_000] })).assert_error(503, "loading");
    let _follower = node(1);
    assert_eq!(server.ready().ask("GET /health", "").status, 200);
}
