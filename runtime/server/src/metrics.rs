//! `/metrics`, in Prometheus's text format.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;
use tilewright_engine::{Limits, Stats};
use tilewright_jit::lock;

const FIRST_TOKEN_BOUNDS: [f64; 11] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, f64::INFINITY];

#[derive(Default)]
pub struct Metrics {
    /// By status.
    responses: Mutex<BTreeMap<u16, u64>>,
    /// How many were within each bound, and the sum of all.
    first_tokens: Mutex<([u64; FIRST_TOKEN_BOUNDS.len()], f64)>,
}

impl Metrics {
    pub fn response(&self, status: u16) {
        *lock(&self.responses).entry(status).or_default() += 1;
    }

    pub fn first_token(&self, after: Duration) {
        let ((counts, sum), seconds) = (&mut *lock(&self.first_tokens), after.as_secs_f64());
        counts.iter_mut().zip(FIRST_TOKEN_BOUNDS).for_each(|(count, bound)| *count += u64::from(seconds <= bound));
        *sum += seconds;
    }

    pub fn render(&self, stats: Stats, limits: Limits, is_healthy: bool, body_bytes: usize) -> String {
        let mut text = String::new();
        let mut add = |name: &str, kind: &str, help: &str, samples: Vec<(String, f64)>| {
            text += &format!("# HELP tilewright_{name} {help}\n# TYPE tilewright_{name} {kind}\n");
            text.extend(samples.iter().map(|(suffix, value)| format!("tilewright_{name}{suffix} {value}\n")));
        };
        for (name, help, value) in [
            ("healthy", "1 until a step fails or hangs, or a rank dies.", f64::from(u8::from(is_healthy))),
            ("sequences_running", "Sequences in the batch.", stats.running as f64),
            ("sequences_waiting", "Sequences in the queue.", stats.waiting as f64),
            ("body_bytes", "Bytes of request bodies that are being received or parsed.", body_bytes as f64),
            ("kv_pages", "Pages in the KV cache.", limits.pages as f64),
            ("kv_pages_used", "Pages that a sequence holds.", stats.pages_used as f64),
            ("prefill_tokens_total", "Tokens of prompts that were computed.", stats.prefill_tokens as f64),
            ("cached_tokens_total", "Tokens that were found in the KV cache.", stats.cached_tokens as f64),
            ("generated_tokens_total", "Tokens generated.", stats.generated_tokens as f64),
            ("preemptions_total", "Sequences that gave up their pages.", stats.preemptions as f64),
            ("drafts_total", "Times that a step verified a sequence's proposals.", stats.drafts as f64),
            ("proposed_tokens_total", "Those proposals.", stats.proposed_tokens as f64),
            ("accepted_tokens_total", "Those of them that stood.", stats.accepted_tokens as f64),
            ("accept_length", "Tokens from each of those times, with the model's own.", stats.accept_length()),
            ("prefill_seconds_total", "Time in steps that read a prompt.", stats.prefill_seconds),
            ("decode_steps_total", "Steps that only decoded.", stats.decode_steps as f64),
            ("sampled_steps_total", "Decode steps that were sampled.", stats.sampled_steps as f64),
            ("sampled_sequences_total", "Their sequences.", stats.sampled_sequences as f64),
            ("sampled_seconds_total", "Their time.", stats.sampled_seconds),
            ("sampled_bytes_total", "The least that they had to read.", stats.sampled_bytes as f64),
            ("sampled_experts_total", "Their distinct experts in an average layer.", stats.sampled_experts),
        ] {
            add(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help, vec![(String::new(), value)]);
        }
        let by_status = |(status, &count): (&u16, &u64)| (format!("{{status=\"{status}\"}}"), count as f64);
        add(
            "responses_total",
            "counter",
            "Responses under /v1.",
            lock(&self.responses).iter().map(by_status).collect(),
        );

        let (counts, sum) = *lock(&self.first_tokens);
        let label = |bound: f64| format!("_bucket{{le=\"{bound}\"}}").replace("inf", "+Inf");
        let buckets = FIRST_TOKEN_BOUNDS.into_iter().zip(counts).map(|(bound, count)| (label(bound), count as f64));
        let totals = [("_sum".into(), sum), ("_count".into(), counts[counts.len() - 1] as f64)];
        add("first_token_seconds", "histogram", "From a request to its first token.", buckets.chain(totals).collect());
        text
    }
}
