//! An engine's counters.

use crate::Error;
use crate::batch::{Phase, Sequence};
use crate::runner::{Decoder, StepTraffic};
use std::time::Duration;

/// One decode-only step in this many has its experts counted, which costs a copy from the device.
const SAMPLING_PERIOD: u64 = 16;

/// The present load, and then totals since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stats {
    pub running: usize,
    pub waiting: usize,
    /// Pages that a request holds.
    pub pages_used: usize,
    /// Tokens of prompts that were computed, and that were found in the cache. Both count again after a pre-emption.
    pub prefill_tokens: u64,
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    pub preemptions: u64,
    /// How often a step verified proposals for a sequence, the total of proposed tokens, and how many were accepted.
    pub drafts: u64,
    pub proposed_tokens: u64,
    pub accepted_tokens: u64,
    /// The total time of the steps that had a prefill.
    pub prefill_seconds: f64,
    pub decode_steps: u64,
    /// Totals over a sample of the decode steps: their number, sequences, seconds, minimum bytes read, and distinct
    /// experts in an average layer.
    pub sampled_steps: u64,
    pub sampled_sequences: u64,
    pub sampled_seconds: f64,
    pub sampled_bytes: u64,
    pub sampled_experts: f64,
}

impl Stats {
    /// The tokens that a sequence gets from a step that verifies proposals, the model's own included. It is 1 until
    /// there has been such a step.
    pub fn accept_length(&self) -> f64 {
        1.0 + self.accepted_tokens as f64 / self.drafts.max(1) as f64
    }

    pub(crate) fn record(&mut self, decoder: &Decoder, batch: &[Sequence], time: Duration) -> Result<(), Error> {
        if batch.iter().any(|sequence| sequence.phase == Phase::Prefill) {
            self.prefill_seconds += time.as_secs_f64();
            return Ok(());
        }
        self.record_decoding(batch.len(), self.samples().then(|| decoder.traffic(batch)).transpose()?, time);
        Ok(())
    }

    /// Whether the experts are counted in the decode step that is recorded next.
    pub(crate) fn samples(&self) -> bool {
        (self.decode_steps + 1).is_multiple_of(SAMPLING_PERIOD)
    }

    pub(crate) fn record_decoding(&mut self, sequences: usize, traffic: Option<StepTraffic>, time: Duration) {
        self.decode_steps += 1;
        if let Some(traffic) = traffic {
            self.sampled_steps += 1;
            self.sampled_sequences += sequences as u64;
            self.sampled_seconds += time.as_secs_f64();
            self.sampled_bytes += traffic.bytes as u64;
            self.sampled_experts += traffic.experts;
        }
    }
}
