//! Reads the body of a request. A field that would change the answer and is not supported is refused by name.

use crate::error::ApiError;
use crate::json::{self, Given};
use crate::messages::Expected;
use crate::neutral::is_neutral;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::ops::RangeInclusive;
use std::sync::Arc;
use tilewright_engine::{Penalties, Request, Sampling};

const MOST_TOP_LOGPROBS: usize = 20;
const MOST_STOPS: usize = 16;
const MOST_STOP_TOKENS: usize = 256;
const LARGEST_BIAS: f32 = 100.0;
const LONGEST_STOP: usize = 256;
/// The limit on the number of prompts times `n`.
pub const MOST_CHOICES: usize = 128;

/// OpenAI's default for `/v1/completions`. A chat may fill the context.
const COMPLETION_TOKENS: usize = 16;

/// The fields by which clients tell their users apart. SGLang's is `extra_key`.
const CACHE_KEYS: [&str; 5] = ["user", "safety_identifier", "prompt_cache_key", "cache_salt", "extra_key"];

/// Up to this value, an `f64` represents every integer exactly.
const LARGEST_EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completions,
}

/// The fields that have not been read yet. Null is the same as absent.
pub struct Body {
    fields: Map<String, Value>,
    pub prompt: Given,
}

/// Everything in a request except its prompts.
pub struct Params {
    /// The engine's request, without its prompt and `max_tokens`.
    pub request: Request,
    pub max_tokens: Option<usize>,
    /// The token limit if `max_tokens` is absent. The context limits the answer too.
    pub default_tokens: usize,
    pub n: usize,
    pub stops: Arc<[String]>,
    pub skips_special: bool,
    pub expected: Expected,
    pub echo: bool,
    pub stream: bool,
    pub stream_usage: bool,
    /// Whether every event of a stream has the usage so far.
    pub running_usage: bool,
}

impl Body {
    pub fn parse(bytes: &[u8], api: Api, context: usize) -> Result<Body, ApiError> {
        json::parse(bytes, api, context).map(|(fields, prompt)| Body { fields, prompt })
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str, what: &str) -> Result<Option<T>, ApiError> {
        serde_json::from_value(self.fields.remove(name).unwrap_or_default()).map_err(|_| expected(name, what))
    }

    fn number<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, ApiError>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        let what = format!("a number from {} to {}", range.start(), range.end());
        // JSON has one type of number, and some clients write 4 as 4.0.
        if let Some(value) = self.fields.get_mut(name)
            && let Some(whole) = value.as_f64().filter(|it| it.fract() == 0.0 && it.abs() < LARGEST_EXACT)
        {
            *value = (whole as i64).into();
        }
        match self.take(name, &what)? {
            Some(number) if !range.contains(&number) => Err(expected(name, &what)),
            number => Ok(number),
        }
    }

    pub fn flag(&mut self, name: &str) -> Result<bool, ApiError> {
        Ok(self.take(name, "true or false")?.unwrap_or(false))
    }

    fn stops(&mut self) -> Result<Arc<[String]>, ApiError> {
        let what = format!("a string of 1 to {LONGEST_STOP} bytes, or a list of at most {MOST_STOPS}");
        let list = match self.take("stop", &what)? {
            Some(Value::String(stop)) => Some(vec![stop]),
            other => other.map_or(Some(Vec::new()), |list| serde_json::from_value::<Vec<String>>(list).ok()),
        };
        let fits = |list: &Vec<String>| {
            list.len() <= MOST_STOPS && list.iter().all(|it| (1..=LONGEST_STOP).contains(&it.len()))
        };
        list.filter(fits).map(Arc::from).ok_or_else(|| expected("stop", &what))
    }

    fn logit_bias(&mut self) -> Result<Vec<(u32, f32)>, ApiError> {
        let what = format!("an object from token ids to numbers from -{LARGEST_BIAS} to {LARGEST_BIAS}");
        let given: BTreeMap<u32, f32> = self.take("logit_bias", &what)?.unwrap_or_default();
        let fits = given.values().all(|bias| bias.abs() <= LARGEST_BIAS);
        fits.then(|| given.into_iter().collect()).ok_or_else(|| expected("logit_bias", &what))
    }

    fn stop_tokens(&mut self) -> Result<Vec<u32>, ApiError> {
        let what = format!("a list of at most {MOST_STOP_TOKENS} token ids");
        let ids: Vec<u32> = self.take("stop_token_ids", &what)?.unwrap_or_default();
        (ids.len() <= MOST_STOP_TOKENS).then_some(ids).ok_or_else(|| expected("stop_token_ids", &what))
    }

    /// A digest of the [`CACHE_KEYS`], encoded so that different sets of values cannot collide by concatenation.
    fn cache_salt(&mut self) -> [u8; 32] {
        let keys: Value = CACHE_KEYS.iter().map(|&name| self.fields.remove(name).unwrap_or_default()).collect();
        Sha256::digest(keys.to_string()).into()
    }

    /// `usual` has the settings that the request leaves out.
    pub fn params(&mut self, api: Api, usual: &Sampling) -> Result<Params, ApiError> {
        let most = i32::MAX as usize;
        let limits = [self.number("max_completion_tokens", 0..=most)?, self.number("max_tokens", 0..=most)?];
        let (logprobs, echo, default_tokens) = match api {
            Api::Chat => match (self.flag("logprobs")?, self.number("top_logprobs", 0..=MOST_TOP_LOGPROBS)?) {
                (false, Some(1..)) => {
                    return Err(ApiError::bad("top_logprobs", "`top_logprobs` needs `logprobs` to be true"));
                }
                (wanted, count) => (wanted.then_some(count.unwrap_or(0)), false, usize::MAX),
            },
            Api::Completions => {
                // A client that uses both routes may send `false`, as for a chat.
                self.fields.retain(|name, value| name != "logprobs" || *value != false);
                (self.number("logprobs", 0..=MOST_TOP_LOGPROBS)?, self.flag("echo")?, COMPLETION_TOKENS)
            }
        };
        let seed = self.number("seed", i128::from(i64::MIN)..=u64::MAX.into())?;
        let Penalties { repetition, frequency, presence } = usual.penalties;
        let request = Request {
            temperature: self.number("temperature", 0.0..=100.0)?.unwrap_or(usual.temperature),
            top_k: self.number("top_k", -1..=i32::MAX)?.map_or(usual.top_k, |count| count.max(0) as usize),
            top_p: self.number("top_p", 0.0..=1.0)?.unwrap_or(usual.top_p),
            min_p: self.number("min_p", 0.0..=1.0)?.unwrap_or(usual.min_p),
            penalties: Penalties {
                repetition: self.number("repetition_penalty", Penalties::REPETITION)?.unwrap_or(repetition),
                frequency: self.number("frequency_penalty", Penalties::SUBTRACTED)?.unwrap_or(frequency),
                presence: self.number("presence_penalty", Penalties::SUBTRACTED)?.unwrap_or(presence),
            },
            logit_bias: self.logit_bias()?,
            min_tokens: self.number("min_tokens", 0..=most)?.unwrap_or(0),
            stop_tokens: self.stop_tokens()?,
            repeatable: seed.is_some(),
            cache_salt: self.cache_salt(),
            seed: seed.map_or_else(|| RandomState::new().hash_one(()), |seed| seed as u64),
            ignore_eos: self.flag("ignore_eos")?,
            logprobs,
            score_prompt: echo && logprobs.is_some(),
            ..Request::greedy(Vec::new(), 0)
        };
        let fields = self.take("stream_options", "an object")?.unwrap_or_default();
        let mut stream_options = Body { fields, prompt: Given::Other };
        let stream_usage = stream_options.flag("include_usage")?;
        Ok(Params {
            request,
            max_tokens: limits[0].or(limits[1]),
            default_tokens: default_tokens.min(usual.max_tokens.unwrap_or(usize::MAX)),
            n: self.number("n", 1..=MOST_CHOICES)?.unwrap_or(1),
            stops: self.stops()?,
            skips_special: self.take("skip_special_tokens", "true or false")?.unwrap_or(true),
            expected: Expected::default(),
            echo,
            stream: self.flag("stream")?,
            stream_usage,
            running_usage: stream_options.flag("continuous_usage_stats")? && stream_usage,
        })
    }

    /// Refuses what has not been read, unless it changes nothing.
    pub fn finish(self, api: Api, n: usize) -> Result<(), ApiError> {
        match self.fields.iter().find(|(name, value)| !is_neutral(name, value, api, n)) {
            Some((name, _)) => {
                Err(ApiError::bad(name, format!("`{name:.100}` is not supported")).with_code("unsupported_parameter"))
            }
            None => Ok(()),
        }
    }
}

pub fn expected(name: &str, what: &str) -> ApiError {
    ApiError::bad(name, format!("`{name}` should be {what}"))
}
