//! The load benchmark: streams that start together, each with a random prompt, over HTTP.

use crate::Server;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use serde::Serialize;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader};
use std::time::Instant;
use tilewright_engine::Error;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Load {
    pub streams: usize,
    pub prompt_tokens: usize,
    pub output_tokens: usize,
    pub temperature: f64,
    pub top_p: f64,
}

/// The results of one load. The `step_` fields come from the engine's sample of decode steps, and are absent if there
/// were too few.
#[derive(Debug, Serialize)]
pub struct Measured {
    #[serde(flatten)]
    pub load: Load,
    /// The median over the streams, and the longest.
    pub first_token_seconds: f64,
    pub longest_first_token_seconds: f64,
    /// All the prompts' tokens, over the longest time to a first token.
    pub prefill_tokens_per_second: f64,
    /// The median rate of one stream, after its first token.
    pub stream_tokens_per_second: Option<f64>,
    /// The rate of all streams together, from the start to the end.
    pub output_tokens_per_second: f64,
    pub step_seconds: Option<f64>,
    pub step_sequences: Option<f64>,
    /// Distinct experts in an average layer.
    pub step_experts: Option<f64>,
    /// The weights and the keys and values that a step must read.
    pub step_bytes: Option<f64>,
}

impl Load {
    /// Runs the load. The server must have no tokenizer, so that each token is one event. Another `seed` gives other
    /// prompts, which miss the prefix cache.
    pub fn run(self, server: &Server, vocabulary: usize, seed: u64) -> Result<Measured, Error> {
        let (mut random, url) =
            (Xoshiro256PlusPlus::seed_from_u64(seed), format!("http://{}/v1/completions", server.address()));
        let mut body = || {
            let prompt: Vec<_> = (0..self.prompt_tokens).map(|_| random.random_range(0..vocabulary)).collect();
            let body = json!({
                "prompt": prompt, "max_tokens": self.output_tokens, "temperature": self.temperature, "top_p": self.top_p,
                "ignore_eos": true, "stream": true,
            });
            body.to_string()
        };
        let bodies: Vec<_> = (0..self.streams).map(|_| body()).collect();
        let (before, start) = (server.stats(), Instant::now());
        let times = std::thread::scope(|scope| {
            let threads: Vec<_> = bodies.iter().map(|body| scope.spawn(|| self.stream(&url, body, start))).collect();
            threads
                .into_iter()
                .map(|it| it.join().unwrap_or_else(|bug| std::panic::resume_unwind(bug)))
                .collect::<Result<Vec<_>, _>>()
        });
        let (times, after) = (times.map_err(|why| Error::Failed(format!("a stream failed: {why}")))?, server.stats());

        let sorted = |value: &dyn Fn([f64; 2]) -> f64| {
            let mut values: Vec<_> = times.iter().copied().map(value).collect();
            values.sort_by(f64::total_cmp);
            [values[values.len() / 2], values[values.len() - 1]]
        };
        let ([first, longest], [_, end]) = (sorted(&|[first, _]| first), sorted(&|[_, last]| last));
        let [pace, _] = sorted(&|[first, last]| (self.output_tokens - 1) as f64 / (last - first));
        let steps = (after.sampled_steps - before.sampled_steps) as f64;
        let mean = |total: f64| (steps > 0.0).then(|| total / steps);
        Ok(Measured {
            load: self,
            first_token_seconds: first,
            longest_first_token_seconds: longest,
            prefill_tokens_per_second: (self.streams * self.prompt_tokens) as f64 / longest,
            stream_tokens_per_second: (self.output_tokens > 1).then_some(pace),
            output_tokens_per_second: (self.streams * self.output_tokens) as f64 / end,
            step_seconds: mean(after.sampled_seconds - before.sampled_seconds),
            step_sequences: mean((after.sampled_sequences - before.sampled_sequences) as f64),
            step_experts: mean(after.sampled_experts - before.sampled_experts),
            step_bytes: mean((after.sampled_bytes - before.sampled_bytes) as f64),
        })
    }

    /// When its first and its last token came, in seconds from `start`.
    fn stream(self, url: &str, body: &str, start: Instant) -> Result<[f64; 2], String> {
        let agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent();
        let response = agent.post(url).send(body).map_err(|error| error.to_string())?;
        let mut times = Vec::new();
        for line in BufReader::new(response.into_body().into_reader()).lines() {
            let line = line.map_err(|error| error.to_string())?;
            let event: Value = serde_json::from_str(line.trim_start_matches("data: ")).unwrap_or_default();
            if let Some(why) = event["error"]["message"].as_str() {
                return Err(why.into());
            }
            if event["choices"][0]["text"].as_str().is_some_and(|text| !text.is_empty()) {
                times.push(start.elapsed().as_secs_f64());
            }
        }
        match times.len() {
            count if count == self.output_tokens => Ok([times[0], times[count - 1]]),
            count => Err(format!("it had {count} tokens, not {}", self.output_tokens)),
        }
    }
}
