//! Downloads, from a mock hub on loopback.

use crate::assert_refused;
use crate::tiny::Tiny;
use sha2::{Digest, Sha256};
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use tempfile::TempDir;
use tilewright_engine::{Error, Hub, Model, ModelFiles};
use tilewright_ir::Elem;

const COMMIT: &str = "0123456789012345678901234567890123456789";

#[derive(Default)]
struct State {
    /// `METHOD path`, then the first byte asked for, if not 0.
    requests: Vec<String>,
    /// A corruption to apply to the next response body.
    fault: Option<fn(&mut Vec<u8>)>,
    /// Pairs of a request prefix and the status and headers to answer the next such request with. If those are empty,
    /// the mock closes the connection.
    refusals: Vec<(&'static str, &'static str)>,
}

/// Serves a folder as the model `owner/tiny`, renamed from `owner/old`, to clients that have the token.
struct Mock {
    hub: Hub,
    state: Arc<Mutex<State>>,
    cache: TempDir,
}

impl Mock {
    fn new() -> Mock {
        let (listener, cache) = (TcpListener::bind("127.0.0.1:0").unwrap(), TempDir::new().unwrap());
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Hub { endpoint, cache: cache.path().into(), token: Some("secret".into()), offline: false };
        let mock = Mock { hub, state: Arc::default(), cache };
        let (state, saved) = (mock.state.clone(), Tiny::new(Elem::Bf16, true).save_sharded());
        let folder = mock.cache.path().join("served");
        fs::rename(saved.path(), &folder).unwrap();
        std::thread::spawn(move || listener.incoming().for_each(|stream| answer(stream.unwrap(), &folder, &state)));
        mock
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }

    fn load(&self) -> Result<Model, Error> {
        load("owner/tiny", &self.hub)
    }
}

fn load(id: &str, hub: &Hub) -> Result<Model, Error> {
    let files = ModelFiles::locate(id, hub.clone())?;
    Model::open(&files)
}

/// Answers one request. Like the hub, it redirects downloads to a storage server that sends no commit header.
fn answer(mut stream: TcpStream, folder: &Path, state: &Mutex<State>) {
    let lines: Vec<_> = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|l| !l.is_empty()).collect();
    let header = |start: &str| lines.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(start)?.to_owned()));
    let (request, _version) = lines[0].rsplit_once(' ').unwrap();
    let (_, path) = request.split_once(' ').unwrap();
    let name = path.rsplit('/').next().unwrap();
    let from: usize = header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    let mut state = state.lock().unwrap();
    state.requests.push(if from == 0 { request.into() } else { format!("{request} {from}") });

    let refusal = state.refusals.iter().position(|(start, _)| request.starts_with(start));
    let refusal = refusal.map(|index| state.refusals.remove(index).1);
    if refusal == Some("") {
        return;
    }
    let mut body = Vec::new();
    let head = match fs::read(folder.join(name)) {
        _ if refusal.is_some() => refusal.unwrap_or_default().into(),
        Ok(file) if path.starts_with("/store/") => {
            body = file[from..].to_vec();
            format!("{} OK\r\nContent-Length: {}", if from == 0 { 200 } else { 206 }, body.len())
        }
        _ if header("authorization: bearer ").as_deref() != Some("secret") => "401 Unauthorized".into(),
        _ if path.starts_with("/owner/old/") => format!("307 Moved\r\nLocation: {}", path.replace("old", "tiny")),
        Ok(file) if path.starts_with("/owner/tiny/resolve/") => {
            let hash: String = Sha256::digest(&file).iter().map(|byte| format!("{byte:02x}")).collect();
            let linked = format!("X-Linked-Etag: \"{hash}\"\r\nX-Linked-Size: {}", file.len());
            format!("302 Found\r\nLocation: /store/{name}\r\nX-Repo-Commit: {COMMIT}\r\n{linked}")
        }
        _ if path.starts_with("/owner/tiny/") => {
            format!("404 Not Found\r\nX-Error-Code: EntryNotFound\r\nX-Repo-Commit: {COMMIT}")
        }
        _ => "404 Not Found".into(),
    };
    let empty = if body.is_empty() { "\r\nContent-Length: 0" } else { "" };
    if let Some(fault) = state.fault.take_if(|_| name == "part-1.safetensors" && !body.is_empty()) {
        fault(&mut body);
    }
    // In one write: the client hangs up on a redirect as soon as it has read the location.
    let head = format!("HTTP/1.1 {head}{empty}\r\nConnection: close\r\n\r\n");
    stream.write_all(&[head.as_bytes(), &body].concat()).unwrap();
}

#[test]
fn a_model_is_downloaded_once_into_pythons_layout() {
    let mock = Mock::new();
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| mock.load().unwrap());
        }
    });
    let requests = mock.take_requests();
    assert_eq!(requests.iter().filter(|request| request.starts_with("GET /store/")).count(), 4, "{requests:?}");
    assert!(!requests.iter().any(|request| request.contains("/main/part-")), "the commit was not kept: {requests:?}");

    let root = mock.cache.path().join("models--owner--tiny");
    assert_eq!(fs::read_to_string(root.join("refs/main")).unwrap(), COMMIT);
    let shard = root.join("snapshots").join(COMMIT).join("part-0.safetensors");
    assert!(fs::read_link(&shard).unwrap().starts_with("../../blobs"));
    assert!(fs::read(shard).unwrap() == fs::read(mock.cache.path().join("served/part-0.safetensors")).unwrap());

    mock.load().unwrap();
    assert_eq!(mock.take_requests(), [""; 0]);
    load("owner/old", &mock.hub).unwrap();
}

#[test]
fn a_cache_that_lacks_the_stop_tokens_is_completed() {
    let (mock, name) = (Mock::new(), "generation_config.json");
    fs::write(mock.cache.path().join("served").join(name), r#"{"eos_token_id": [5, 6]}"#).unwrap();
    let whole = mock.load().unwrap().config.clone();
    fs::remove_file(mock.cache.path().join("models--owner--tiny/snapshots").join(COMMIT).join(name)).unwrap();
    assert_eq!(mock.load().unwrap().config, whole);
}

#[test]
fn modelopts_own_file_comes_with_the_config() {
    let mock = Mock::new();
    fs::write(
        mock.cache.path().join("served/hf_quant_config.json"),
        r#"{"quantization": {"quant_algo": "W8A16_FP8"}}"#,
    )
    .unwrap();
    let model = Model::dummy(&ModelFiles::locate("owner/tiny", mock.hub.clone()).unwrap()).unwrap();
    assert!(model.notes().any(|note| note.contains("widened")));
}

#[test]
fn a_broken_download_is_never_used() {
    let mock = Mock::new();
    mock.state.lock().unwrap().fault = Some(|body| body[5000] ^= 1);
    let error = mock.load().err().unwrap();
    assert!(
        !error.is_bad_input() && ["part-1.safetensors", "checksum"].iter().all(|it| error.to_string().contains(it))
    );
    mock.state.lock().unwrap().fault = Some(|body| body.truncate(5000));
    mock.load().unwrap();
    assert_eq!(mock.take_requests().last().unwrap(), "GET /store/part-1.safetensors 5000");
}

#[test]
fn a_busy_hub_is_asked_again_but_not_for_ever() {
    let (mock, busy) = (Mock::new(), "503 Service Unavailable\r\nRetry-After: 0");
    let refuse = |refusals: &[_]| mock.state.lock().unwrap().refusals = refusals.into();
    refuse(&[("HEAD", busy); 7]);
    let error = mock.load().err().unwrap();
    assert!(!error.is_bad_input() && error.to_string().contains("503 Service Unavailable, after 5 retries"), "{error}");
    assert_eq!(mock.take_requests().len(), 6);
    refuse(&[("HEAD", "429 Too Many Requests\r\nRateLimit: \"resolvers\";r=0;t=4000")]);
    assert!(mock.load().err().unwrap().to_string().contains("a wait of 4000 s"));

    refuse(&[
        ("HEAD", "429 Too Many Requests\r\nRetry-After: 0"),
        ("HEAD", busy),
        ("GET /owner", "502 Bad Gateway"),
        ("GET /store/part-0", ""),
        ("GET /store/part-1", busy),
    ]);
    mock.load().unwrap();
    assert_eq!(mock.state.lock().unwrap().refusals, []);
}

#[test]
fn only_a_missing_entry_is_marked_as_missing() {
    let (mock, name) = (Mock::new(), "generation_config.json");
    let mark = mock.cache.path().join("models--owner--tiny/.no_exist").join(COMMIT).join(name);
    mock.load().unwrap();
    fs::remove_file(&mark).unwrap();
    for head in [
        "404 Not Found\r\nX-Error-Code: RepoNotFound",
        "404 Not Found\r\nX-Error-Code: RevisionNotFound",
        "404 Not Found",
        "401 Unauthorized",
    ] {
        mock.state.lock().unwrap().refusals = vec![("HEAD", head); 20];
        mock.load().unwrap();
        assert!(!mark.exists(), "after {head}");
    }
    mock.state.lock().unwrap().refusals = vec![("HEAD", "404 Not Found\r\nX-Error-Code: RepoNotFound"); 20];
    assert_refused(load("owner/gone", &mock.hub), &["owner/gone", "no such repository"]);
}

#[test]
fn a_model_that_cannot_be_had_says_why() {
    let mock = Mock::new();
    assert_refused(load("owner/tiny", &Hub { offline: true, ..mock.hub.clone() }), &["config.json", "HF_HUB_OFFLINE"]);
    assert_eq!(mock.take_requests(), [""; 0]);
    assert_refused(load("owner/tiny", &Hub { token: None, ..mock.hub.clone() }), &["owner/tiny", "401", "HF_TOKEN"]);
    assert_refused(load("owner/absent", &mock.hub), &["owner/absent", "no config.json"]);
}

#[test]
fn an_adapter_on_the_hub_and_a_broken_link_in_the_cache_are_refused() {
    let mock = Mock::new();
    mock.load().unwrap();
    let snapshot = mock.cache.path().join("models--owner--tiny/snapshots").join(COMMIT);
    std::os::unix::fs::symlink("../../blobs/gone", snapshot.join("generation_config.json")).unwrap();
    assert_refused(mock.load(), &["generation_config.json", "a link to"]);

    let mock = Mock::new();
    fs::write(mock.cache.path().join("served/adapter_config.json"), "{}").unwrap();
    assert_refused(mock.load(), &["adapter_config.json", "LoRA"]);
}

#[test]
fn an_optional_file_holds_up_a_download_and_never_a_cached_model() {
    let mock = Mock::new();
    mock.state.lock().unwrap().refusals = vec![("HEAD /owner/tiny/resolve/main/adapter_config", "403 Forbidden")];
    assert_refused(mock.load(), &["403"]);
    mock.load().unwrap();

    fs::remove_dir_all(mock.cache.path().join("models--owner--tiny/.no_exist")).unwrap();
    mock.take_requests();
    mock.state.lock().unwrap().refusals = vec![("HEAD", "429 Too Many Requests\r\nRetry-After: 120"); 20];
    mock.load().unwrap();
    assert_eq!(mock.take_requests().len(), 1);
}
