//! Request ids, and the request log. No line of it holds any text of a prompt, an answer or an error.

use crate::server::now;
use axum::http::HeaderMap;
use rand::distr::{Alphanumeric, SampleString};
use serde_json::{Map, Value, json};
use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::Instant;
use tilewright_jit::lock;

pub const ID_HEADER: &str = "x-request-id";
const LONGEST_ID: usize = 128;

/// Takes a line of JSON for each request.
pub type RequestLog = Arc<Mutex<dyn Write + Send>>;

/// What is known of a request. It is written to the log when it is dropped, which for a stream is at its end.
pub struct Record {
    pub id: String,
    arrived: Instant,
    fields: Mutex<Map<String, Value>>,
    log: Option<RequestLog>,
}

pub fn random_id(length: usize) -> String {
    Alphanumeric.sample_string(&mut rand::rng(), length)
}

impl Record {
    /// It keeps the client's id, if that is short and printable.
    pub fn new(headers: &HeaderMap, log: Option<RequestLog>) -> Record {
        let is_fit = |id: &&str| (1..=LONGEST_ID).contains(&id.len()) && id.bytes().all(|it| it.is_ascii_graphic());
        let given = headers.get(ID_HEADER).and_then(|value| value.to_str().ok()).filter(is_fit);
        let id = given.map_or_else(|| random_id(24), str::to_owned);
        Record { id, arrived: Instant::now(), fields: Mutex::default(), log }
    }

    pub fn note(&self, name: &str, value: impl Into<Value>) {
        lock(&self.fields).insert(name.into(), value.into());
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let Some(log) = &self.log else { return };
        // 499 is what proxies log for a client that left before its response.
        let mut line =
            json!({ "time": now(), "id": self.id, "status": 499, "seconds": self.arrived.elapsed().as_secs_f64() });
        std::mem::take(&mut *lock(&self.fields)).into_iter().for_each(|(name, value)| line[name] = value);
        // A full disk must not stop the server.
        let _ = log.lock().map(|mut log| log.write_all(format!("{line}\n").as_bytes()));
    }
}
