//! A running `tilewright serve`, and a raw HTTP client that can also send malformed requests.

use crate::sandbox::Sandbox;
use serde_json::Value;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(300);

pub struct Server {
    child: Child,
    address: String,
    stderr: BufReader<ChildStderr>,
    /// What it said before it was ready.
    pub log: String,
}

pub struct Response {
    pub status: u16,
    pub body: String,
}

pub fn terminate(child: &Child) {
    assert!(Command::new("sh").args(["-c", &format!("kill -TERM {}", child.id())]).status().unwrap().success());
}

impl Server {
    pub fn start(sandbox: &Sandbox, flags: &str) -> Server {
        Server::spawn(sandbox.command(&format!("serve --port 0 {flags}"))).ready()
    }

    pub fn spawn(mut command: Command) -> Server {
        // With models this small, a second thread would only spin and compete with the clients.
        let mut child =
            command.env("RAYON_NUM_THREADS", "1").stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        Server { child, stderr, address: String::new(), log: String::new() }
    }

    pub fn ready(mut self) -> Server {
        self.read_address("ready at http://");
        self
    }

    /// Reads the server's address, which is the word after `text` in its log.
    pub fn read_address(&mut self, text: &str) {
        self.read_until(text);
        self.address = self.log.split_once(text).unwrap().1.split_whitespace().next().unwrap().to_owned();
    }

    pub fn read_until(&mut self, text: &str) {
        while !self.log.contains(text) {
            assert_ne!(self.stderr.read_line(&mut self.log).unwrap(), 0, "it ended without {text:?}:\n{}", self.log);
        }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Sends a request. `head` is the method and the path, then a newline and any headers. It uses HTTP/1.0, so that
    /// the response is not chunked.
    pub fn send(&self, head: &str, body: &str) -> TcpStream {
        let (line, headers) =
            head.split_once('\n').map_or((head, String::new()), |(line, rest)| (line, format!("{rest}\r\n")));
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream
            .write_all(format!("{line} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
            .unwrap();
        stream
    }

    pub fn ask(&self, head: &str, body: &str) -> Response {
        Response::read(self.send(head, body))
    }

    pub fn complete(&self, body: &Value) -> Response {
        self.ask("POST /v1/completions", &body.to_string())
    }

    pub fn metric(&self, name: &str) -> f64 {
        let (text, prefix) = (self.ask("GET /metrics", "").body, format!("tilewright_{name} "));
        text.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap_or_else(|| panic!("{text}")).parse().unwrap()
    }

    #[track_caller]
    pub fn wait_for(&self, name: &str, value: f64) {
        let start = Instant::now();
        while self.metric(name) != value {
            assert!(start.elapsed() < PATIENCE, "{name} stays at {}", self.metric(name));
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// The resident memory, without file-backed pages such as the program's own.
    pub fn resident_megabytes(&self) -> f64 {
        self.megabytes("RssAnon:")
    }

    /// The most that has been resident at once.
    pub fn peak_megabytes(&self) -> f64 {
        self.megabytes("VmHWM:")
    }

    fn megabytes(&self, field: &str) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1e3
    }

    pub fn terminate(&self) {
        terminate(&self.child);
    }

    pub fn exit_status(&mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

impl Response {
    pub fn read(mut stream: TcpStream) -> Response {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap_or_else(|| panic!("no response: {text:?}"));
        Response { status: head.split(' ').nth(1).unwrap().parse().unwrap(), body: body.to_owned() }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    /// The events of a stream, which must end with `[DONE]` as OpenAI's do.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        let events = self.body.strip_suffix("data: [DONE]\n\n").unwrap_or_else(|| panic!("{}", self.body));
        events
            .split_terminator("\n\n")
            .map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap())
            .collect()
    }

    /// The text of a completion's first choice, streamed or not.
    #[track_caller]
    pub fn text(&self) -> String {
        let objects = if self.body.starts_with("data: ") { self.events() } else { vec![self.json()] };
        objects.iter().map(|object| object["choices"][0]["text"].as_str().unwrap()).collect()
    }

    #[track_caller]
    pub fn assert_error(&self, status: u16, cause: &str) {
        let error = &serde_json::from_str::<Value>(&self.body).unwrap()["error"];
        let is_named =
            error["message"].as_str().is_some_and(|message| message.contains(cause)) && error["type"].is_string();
        assert!(
            self.status == status && is_named,
            "expected {status} and {cause:?}: {} {:.300}",
            self.status,
            self.body
        );
    }
}
