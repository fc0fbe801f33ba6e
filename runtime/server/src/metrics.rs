//! `/metrics`, in the OpenMetrics text format that Prometheus reads.

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use std::time::Duration;
use tilewright_engine::{Limits, Stats};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

const FIRST_TOKEN_BOUNDS: [f64; 10] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0];
const TOKEN_GAP_BOUNDS: [f64; 12] = [0.001, 0.002, 0.004, 0.007, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 1.0, 10.0];

pub struct Metrics {
    responses: Family<[(&'static str, u16); 1], Counter>,
    first_tokens: Histogram,
    waits: Histogram,
    token_gaps: Histogram,
}

impl Default for Metrics {
    fn default() -> Metrics {
        Metrics {
            responses: Family::default(),
            first_tokens: Histogram::new(FIRST_TOKEN_BOUNDS),
            waits: Histogram::new([0.001].into_iter().chain(FIRST_TOKEN_BOUNDS)),
            token_gaps: Histogram::new(TOKEN_GAP_BOUNDS),
        }
    }
}

impl Metrics {
    pub fn response(&self, status: u16) {
        self.responses.get_or_create(&[("status", status)]).inc();
    }

    pub fn first_token(&self, after: Duration) {
        self.first_tokens.observe(after.as_secs_f64());
    }

    pub fn waited(&self, time: Duration) {
        self.waits.observe(time.as_secs_f64());
    }

    pub fn next_token(&self, after: Duration) {
        self.token_gaps.observe(after.as_secs_f64());
    }

    /// A counter's name gets the suffix `_total`.
    pub fn render(&self, stats: Stats, limits: Limits, is_healthy: bool, body_bytes: usize) -> String {
        let mut registry = Registry::with_prefix("tilewright");
        for (name, help, value) in [
            ("healthy", "1 until a step fails or hangs, or a rank dies", i64::from(is_healthy)),
            ("sequences_running", "Sequences in the batch", stats.running as i64),
            ("sequences_waiting", "Sequences in the queue", stats.waiting as i64),
            ("body_bytes", "Bytes of request bodies that are being received or parsed", body_bytes as i64),
            ("kv_pages", "Pages in the KV cache", limits.pages as i64),
            ("kv_pages_used", "Pages that a sequence holds", stats.pages_used as i64),
        ] {
            registry.register(name, help, ConstGauge::new(value));
        }
        for (name, help, value) in [
            ("prefill_tokens", "Prompt tokens that were computed", stats.prefill_tokens),
            ("cached_tokens", "Prompt tokens that were found in the KV cache", stats.cached_tokens),
            ("generated_tokens", "Tokens generated", stats.generated_tokens),
            ("preemptions", "Sequences that gave up their pages", stats.preemptions),
            ("drafts", "Drafts that were verified", stats.drafts),
            ("proposed_tokens", "Draft tokens that were proposed", stats.proposed_tokens),
            ("accepted_tokens", "Draft tokens that were accepted", stats.accepted_tokens),
            ("decode_steps", "Steps that only decoded", stats.decode_steps),
            ("sampled_steps", "Decode steps that were sampled for the figures below", stats.sampled_steps),
            ("sampled_sequences", "Sequences in the sampled steps", stats.sampled_sequences),
            ("sampled_bytes", "The fewest bytes that the sampled steps had to read", stats.sampled_bytes),
        ] {
            registry.register(name, help, ConstCounter::new(value));
        }
        for (name, help, value) in [
            ("prefill_seconds", "Time in steps that prefill", stats.prefill_seconds),
            ("sampled_seconds", "Time in the sampled steps", stats.sampled_seconds),
            ("sampled_experts", "Distinct experts of an average layer in the sampled steps", stats.sampled_experts),
        ] {
            registry.register(name, help, ConstCounter::new(value));
        }
        let help = "Tokens gained by each verified draft, with the model's own token";
        registry.register("accept_length", help, ConstGauge::new(stats.accept_length()));
        registry.register("responses", "Responses of the API", self.responses.clone());
        registry.register("first_token_seconds", "Time from a request to its first token", self.first_tokens.clone());
        registry.register("queue_seconds", "Time that a sequence waited to join the batch", self.waits.clone());
        registry.register("inter_token_seconds", "Time between two tokens of a sequence", self.token_gaps.clone());
        let mut text = String::new();
        encode(&mut text, &registry).expect("a string takes any text");
        text
    }
}
