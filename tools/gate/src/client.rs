//! Sends many concurrent requests to an OpenAI-compatible server, with a timeout.
//!
//! Answers are streamed, so that a slow server can be told from one that has stalled.

use crate::baseline::Sampling;
use crate::gate::{Remote, Stop};
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

const LONGEST_REPLY: u64 = 256 << 20;
const REPORTS: usize = 10;

#[derive(Clone)]
pub struct Client {
    pub model: String,
    /// The base URL, including `/v1`.
    url: String,
    api_key: Option<String>,
    /// Whether the model has a chat template.
    is_chat: bool,
    patience: Duration,
}

#[derive(Clone, Default)]
pub struct Answer {
    pub text: String,
    /// Whether it ended at the token limit.
    pub is_cut: bool,
    /// The name and the arguments of each tool call, by its index.
    pub calls: BTreeMap<u64, [String; 2]>,
}

/// A prompt, and the other fields of its request.
pub type Asked = (String, Map<String, Value>);

/// A finished answer with its index, or `None` to signal that more text has arrived.
type News = Option<(usize, Result<Answer, String>)>;

impl Client {
    pub fn new(url: &str, model: &str, is_chat: bool, patience: Duration) -> Client {
        let url = format!("{}/v1", url.trim().trim_end_matches('/').trim_end_matches("/v1"));
        Client { model: model.into(), url, api_key: None, is_chat, patience }
    }

    /// A client for the first model that a server lists. If it lists several, `name` selects one by the last part of
    /// its id.
    pub fn find(remote: &Remote, name: Option<&str>, patience: Duration) -> Result<Client, Stop> {
        let client =
            Client { api_key: remote.api_key.map(String::from), ..Client::new(remote.url, "", true, patience) };
        let failed = |why| Stop::Failed(format!("the server does not list its models: {why}"));
        let list: Value = serde_json::from_reader(client.send("models", None).map_err(failed)?).unwrap_or_default();
        let ids: Vec<_> = list["data"].as_array().into_iter().flatten().filter_map(|it| it["id"].as_str()).collect();
        let model = match (&ids[..], name) {
            ([], _) => return Err(failed("its answer has none".into())),
            ([id], _) | ([id, ..], None) => id,
            (_, Some(name)) => {
                let named = ids.iter().find(|id| id.rsplit('/').next().is_some_and(|it| it.eq_ignore_ascii_case(name)));
                named.ok_or_else(|| Stop::Failed(format!("the server has no {name}, but {:.300}", ids.join(", "))))?
            }
        };
        Ok(Client { model: (*model).into(), ..client })
    }

    fn send(&self, route: &str, body: Option<&Value>) -> Result<impl BufRead, String> {
        // A streamed response gets no timeout here, because `ask` watches its progress.
        let config = ureq::Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let agent = config.timeout_global(body.is_none().then_some(self.patience)).build().new_agent();
        let mut request = ureq::http::Request::builder().uri(format!("{}/{route}", self.url));
        if let Some(key) = &self.api_key {
            request = request.header("Authorization", format!("Bearer {key}"));
        }
        let request =
            request.method(if body.is_some() { "POST" } else { "GET" }).header("Content-Type", "application/json");
        let request =
            request.body(body.map(Value::to_string).unwrap_or_default()).map_err(|error| error.to_string())?;
        let response = agent.run(request).map_err(|error| error.to_string())?;
        let (status, reader) =
            (response.status(), BufReader::new(response.into_body().into_reader().take(LONGEST_REPLY)));
        if status.is_success() {
            return Ok(reader);
        }
        let error: Value = serde_json::from_reader(reader).unwrap_or_default();
        Err(format!("it answers {status}: {:.300}", error["error"]["message"].as_str().unwrap_or("no reason is given")))
    }

    /// Asks all the prompts, with consecutive seeds starting at `seed`. `progress` is called periodically with the
    /// number that are done.
    pub fn ask(
        self,
        prompts: &[Asked],
        sampling: Sampling,
        (seed, streams): (u64, u32),
        progress: impl Fn(usize),
    ) -> Result<Vec<Answer>, Stop> {
        let (all, patience) = (prompts.len(), self.patience);
        let (shared, (sender, news)) =
            (Arc::new((self, prompts.to_vec(), AtomicUsize::new(0))), mpsc::channel::<News>());
        for _ in 0..all.min(streams as usize) {
            let (shared, sender) = (shared.clone(), sender.clone());
            // The thread is not joined, because it may be stuck. It exits when a send finds the channel closed.
            std::thread::Builder::new().spawn(move || {
                let (client, prompts, next) = &*shared;
                while let index = next.fetch_add(1, Relaxed)
                    && let Some(prompt) = prompts.get(index)
                {
                    let answer = client.answer(prompt, sampling, seed.wrapping_add(index as u64), &sender);
                    if sender.send(Some((index, answer))).is_err() {
                        return;
                    }
                }
            })?;
        }
        let (mut answers, mut done) = (vec![Answer::default(); all], 0);
        while done < all {
            let after = format!("after {done} of {all} questions");
            match news.recv_timeout(patience) {
                Ok(None) => {}
                Ok(Some((index, Ok(answer)))) => {
                    (answers[index], done) = (answer, done + 1);
                    if done.is_multiple_of(all.div_ceil(REPORTS)) {
                        progress(done);
                    }
                }
                Ok(Some((_, Err(why)))) => return Err(Stop::Failed(format!("the server failed {after}: {why}"))),
                Err(_) => {
                    return Err(Stop::Failed(format!("the server stalled {after}: no text came for {patience:?}")));
                }
            }
        }
        Ok(answers)
    }

    fn answer(
        &self,
        (prompt, fields): &Asked,
        sampling: Sampling,
        seed: u64,
        news: &mpsc::Sender<News>,
    ) -> Result<Answer, String> {
        let mut body = json!(sampling);
        (body["model"], body["seed"], body["stream"]) = (json!(self.model), json!(seed), json!(true));
        // Set these explicitly. A server would otherwise use the model's defaults, which a baseline does not record.
        (body["repetition_penalty"], body["frequency_penalty"], body["presence_penalty"]) =
            (1.into(), 0.into(), 0.into());
        if sampling.temperature > 0.0 {
            (body["top_k"], body["min_p"]) = (json!(-1), json!(0));
        }
        if self.is_chat {
            body["messages"] = json!([{ "role": "user", "content": prompt }]);
        } else {
            (body["prompt"], body["stop"]) = (json!(format!("Question: {prompt}\nAnswer:")), json!("\nQuestion:"));
        }
        fields.iter().for_each(|(name, value)| body[name] = value.clone());
        let (mut text, mut calls) = (String::new(), BTreeMap::<_, [String; 2]>::new());
        for line in self.send(if self.is_chat { "chat/completions" } else { "completions" }, Some(&body))?.lines() {
            let line = line.map_err(|error| error.to_string())?;
            let event: Value = serde_json::from_str(line.trim_start_matches("data:")).unwrap_or_default();
            if let Some(why) = event["error"]["message"].as_str() {
                return Err(format!("{why:.300}"));
            }
            let (choice, delta) = (&event["choices"][0], &event["choices"][0]["delta"]);
            let piece = delta["content"].as_str().or(choice["text"].as_str()).unwrap_or_default();
            text += piece;
            for part in delta["tool_calls"].as_array().into_iter().flatten() {
                let [name, arguments] = calls.entry(part["index"].as_u64().unwrap_or(0)).or_default();
                *name += part["function"]["name"].as_str().unwrap_or_default();
                *arguments += part["function"]["arguments"].as_str().unwrap_or_default();
            }
            // Some servers return reasoning in a separate field. It counts as progress, but not as the answer.
            let thoughts = ["reasoning_content", "reasoning"].map(|field| delta[field].as_str().unwrap_or_default());
            if !piece.is_empty() || thoughts != [""; 2] || delta["tool_calls"].is_array() {
                news.send(None).map_err(|error| error.to_string())?;
            }
            match choice["finish_reason"].as_str() {
                Some(reason @ ("abort" | "error")) => return Err(format!("an answer ended with `{reason}`")),
                Some(reason) => return Ok(Answer { text, calls, is_cut: reason == "length" }),
                None => {}
            }
        }
        Err("an answer broke off".into())
    }
}
