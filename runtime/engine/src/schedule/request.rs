//! Requests to an engine, and the events that answer them.

use crate::{Error, Grammar};
use serde::Serialize;
use std::ops::RangeInclusive;

#[derive(Clone, Debug)]
pub struct Request {
    pub prompt: Vec<u32>,
    pub max_tokens: usize,
    /// Zero takes the likeliest token.
    pub temperature: f64,
    /// Keeps this many of the likeliest tokens, or with 0 all.
    pub top_k: usize,
    /// Of those, keeps the likeliest that make up this share of the probability.
    pub top_p: f64,
    /// Before both, drops the tokens whose probability is below this share of the likeliest's.
    pub min_p: f64,
    pub penalties: Penalties,
    /// Added to the logits of these tokens, before the penalties.
    pub logit_bias: Vec<(u32, f32)>,
    /// No stop token is drawn until this many tokens have been made.
    pub min_tokens: usize,
    /// They end the answer as the model's own stop tokens do, even with `ignore_eos`.
    pub stop_tokens: Vec<u32>,
    /// Only tokens that keep the answer within it are drawn. It must be for this model's vocabulary.
    pub grammar: Option<Grammar>,
    pub seed: u64,
    /// Makes the output on an idle engine independent of earlier requests. A step's size affects the last bits of the
    /// logits, which can change a sampled token. So the request reuses no pages that other requests computed, unless
    /// the engine is batch-invariant, and a draft's depth does not depend on timings.
    pub repeatable: bool,
    /// Requests share pages of the KV cache only if they have the same salt.
    pub cache_salt: [u8; 32],
    /// Keeps generating after a stop token.
    pub ignore_eos: bool,
    /// Returns each token's log-probability, and those of this many top tokens.
    pub logprobs: Option<usize>,
    /// Also returns log-probabilities for the prompt, from its second token on.
    pub score_prompt: bool,
    /// Returns the logits that each token was sampled from.
    pub logits: bool,
    /// Returns what each pass of a draft network proposed, with its logits.
    pub proposals: bool,
}

/// Penalties on the logits of repeated tokens. A request with a penalty, a bias, `min_p` or `min_tokens` is sampled on
/// the host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalties {
    /// Divides a positive logit, and multiplies a negative one, if the token is in the prompt or was generated.
    pub repetition: f64,
    /// Is then subtracted for each time that the token was generated.
    pub frequency: f64,
    /// Is subtracted once if it was generated at all.
    pub presence: f64,
}

impl Default for Penalties {
    fn default() -> Penalties {
        Penalties { repetition: 1.0, frequency: 0.0, presence: 0.0 }
    }
}

impl Penalties {
    pub const REPETITION: RangeInclusive<f64> = 0.01..=100.0;
    /// The valid range of the frequency and presence penalties.
    pub const SUBTRACTED: RangeInclusive<f64> = -2.0..=2.0;
}

impl Request {
    /// A request for plain greedy decoding.
    pub fn greedy(prompt: Vec<u32>, max_tokens: usize) -> Request {
        Request {
            prompt,
            max_tokens,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            penalties: Penalties::default(),
            logit_bias: Vec::new(),
            min_tokens: 0,
            stop_tokens: Vec::new(),
            grammar: None,
            seed: 0,
            repeatable: false,
            cache_salt: [0; 32],
            ignore_eos: false,
            logprobs: None,
            score_prompt: false,
            logits: false,
            proposals: false,
        }
    }

    /// The tokens that end the answer, given the model's.
    pub(crate) fn ends<'a>(&'a self, usual: &'a [u32]) -> impl Iterator<Item = u32> + 'a {
        usual.iter().filter(|_| !self.ignore_eos).chain(&self.stop_tokens).copied()
    }

    /// Refuses what a model of this vocabulary and context cannot answer.
    pub fn check(&self, vocabulary: usize, context: usize) -> Result<(), Error> {
        let Request { prompt, temperature, penalties, .. } = self;
        let ranges = [
            ("top_p", self.top_p, 0.0..=1.0),
            ("min_p", self.min_p, 0.0..=1.0),
            ("repetition_penalty", penalties.repetition, Penalties::REPETITION),
            ("frequency_penalty", penalties.frequency, Penalties::SUBTRACTED),
            ("presence_penalty", penalties.presence, Penalties::SUBTRACTED),
        ];
        Err(Error::Input(if !(temperature.is_finite() && *temperature >= 0.0) {
            format!("the temperature is {temperature}; expected zero or a positive number")
        } else if let Some((name, value, range)) = ranges.iter().find(|(_, value, range)| !range.contains(value)) {
            format!("{name} is {value}; expected a number from {} to {}", range.start(), range.end())
        } else if prompt.is_empty() {
            "the prompt has no tokens".into()
        } else if prompt.len() >= context {
            format!("the prompt has {} tokens, which leaves no room in the context of {context}", prompt.len())
        } else if let Some(id) = prompt.iter().find(|&&id| id as usize >= vocabulary) {
            format!("token id {id} is outside the model's vocabulary of {vocabulary}")
        } else if let Some((id, bias)) =
            self.logit_bias.iter().find(|(id, bias)| *id as usize >= vocabulary || !bias.is_finite())
        {
            format!("`logit_bias` gives {bias} to the token {id}; expected a number, and an id below {vocabulary}")
        } else if let Some(id) = self.stop_tokens.iter().find(|&&id| id as usize >= vocabulary) {
            format!("`stop_token_ids` has {id}, which is outside the model's vocabulary of {vocabulary}")
        } else if self.grammar.is_some() && (self.ignore_eos || self.min_tokens > 0) {
            "a grammar must be able to end the answer, which `ignore_eos` and `min_tokens` prevent".into()
        } else if self.min_tokens > self.max_tokens {
            format!("`min_tokens` is {}, and the answer may have only {} tokens", self.min_tokens, self.max_tokens)
        } else {
            return Ok(());
        }))
    }
}

/// A request's events are any `Scored`, then its tokens, and last `Finished` or `Failed`.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The log-probabilities of the next token of the prompt.
    Scored(Logprobs),
    Token {
        id: u32,
        /// Whether it is a stop token, which is not part of the text.
        is_stop: bool,
        logprobs: Option<Logprobs>,
        logits: Option<Vec<f32>>,
    },
    /// What a draft network proposed after the latest token.
    Proposed(Proposed),
    Finished(Finish),
    Failed(String),
}

/// The output of one draft pass, of which a step may verify only a part. Tests need it, because rejection hides a
/// broken draft from any test of the text.
#[derive(Clone, Debug, PartialEq)]
pub struct Proposed {
    /// The position of the token before the proposals.
    pub anchor: usize,
    pub tokens: Vec<u32>,
    /// For each token, with the Markov head's bias.
    pub logits: Vec<Vec<f32>>,
    /// For each token, if there is a confidence head.
    pub confidence: Option<Vec<f32>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Finish {
    /// The last token is a stop token.
    Stop,
    /// `max_tokens` were made.
    Length,
    /// The context is full.
    Context,
}

/// The model's raw log-probabilities, before any temperature or filter.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub chosen: f32,
    /// The likeliest tokens, in order.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    pub(crate) fn new(logits: &[f32], chosen: u32, count: usize) -> Logprobs {
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
        let logprob = |logit: f32| logit - largest - total.ln() as f32;
        let mut top: Vec<(u32, f32)> = Vec::new();
        for (id, &logit) in (0..).zip(logits).filter(|_| count > 0) {
            if top.len() < count || logit > top[count - 1].1 {
                top.insert(top.partition_point(|other| other.1 >= logit), (id, logit));
                top.truncate(count);
            }
        }
        let top = top.into_iter().map(|(id, logit)| (id, logprob(logit))).collect();
        Logprobs { chosen: logprob(logits[chosen as usize]), top }
    }
}
