//! Reads the body of a request. A field that would change the answer and is not supported is refused by name.

use crate::error::ApiError;
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};
use std::ops::RangeInclusive;
use std::sync::Arc;
use tilewright_engine::Request;

const MOST_TOP_LOGPROBS: usize = 20;
const MOST_STOPS: usize = 16;
const LONGEST_STOP: usize = 256;
/// Prompts times `n`.
pub const MOST_CHOICES: usize = 128;

/// OpenAI's default for `/v1/completions`. A chat may fill the context.
const COMPLETION_TOKENS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completions,
}

/// The fields that have not been read yet. Null is the same as absent.
pub struct Body(Map<String, Value>);

/// All that a request says but its prompts.
pub struct Params {
    /// With no prompt, and `max_tokens` not set.
    pub request: Request,
    pub max_tokens: Option<usize>,
    pub n: usize,
    pub stops: Arc<[String]>,
    pub skips_special: bool,
    pub echo: bool,
    pub stream: bool,
    pub stream_usage: bool,
}

impl Body {
    pub fn parse(bytes: &[u8]) -> Result<Body, ApiError> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let bad = |error| {
            ApiError::new(
                StatusCode::BAD_REQUEST,
                format!("the body is not a JSON object: {:.200}", format!("{error}")),
            )
        };
        serde_json::from_slice(bytes).map(Body).map_err(bad)
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str, what: &str) -> Result<Option<T>, ApiError> {
        serde_json::from_value(self.0.remove(name).unwrap_or_default()).map_err(|_| expected(name, what))
    }

    fn number<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, ApiError>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        let what = format!("a number from {} to {}", range.start(), range.end());
        match self.take(name, &what)? {
            Some(number) if !range.contains(&number) => Err(expected(name, &what)),
            number => Ok(number),
        }
    }

    fn flag(&mut self, name: &str) -> Result<bool, ApiError> {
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

    pub fn params(&mut self, api: Api) -> Result<Params, ApiError> {
        let most = i32::MAX as usize;
        let limits = [self.number("max_completion_tokens", 0..=most)?, self.number("max_tokens", 0..=most)?];
        let (logprobs, echo, default_tokens) = match api {
            Api::Chat => match (self.flag("logprobs")?, self.number("top_logprobs", 0..=MOST_TOP_LOGPROBS)?) {
                (false, Some(1..)) => {
                    return Err(ApiError::bad("top_logprobs", "`top_logprobs` needs `logprobs` to be true"));
                }
                (wanted, count) => (wanted.then_some(count.unwrap_or(0)), false, None),
            },
            Api::Completions => {
                (self.number("logprobs", 0..=MOST_TOP_LOGPROBS)?, self.flag("echo")?, Some(COMPLETION_TOKENS))
            }
        };
        let seed = self.number("seed", i128::from(i64::MIN)..=u64::MAX.into())?;
        let request = Request {
            temperature: self.number("temperature", 0.0..=100.0)?.unwrap_or(1.0),
            top_k: self.number("top_k", -1..=i32::MAX)?.unwrap_or(0).max(0) as usize,
            top_p: self.number("top_p", 0.0..=1.0)?.unwrap_or(1.0),
            seed: seed.map_or_else(|| RandomState::new().hash_one(()), |seed| seed as u64),
            ignore_eos: self.flag("ignore_eos")?,
            logprobs,
            score_prompt: echo && logprobs.is_some(),
            ..Request::greedy(Vec::new(), 0)
        };
        Ok(Params {
            request,
            max_tokens: limits[0].or(limits[1]).or(default_tokens),
            n: self.number("n", 1..=MOST_CHOICES)?.unwrap_or(1),
            stops: self.stops()?,
            skips_special: self.take("skip_special_tokens", "true or false")?.unwrap_or(true),
            echo,
            stream: self.flag("stream")?,
            stream_usage: Body(self.take("stream_options", "an object")?.unwrap_or_default()).flag("include_usage")?,
        })
    }

    /// Refuses what has not been read, unless it changes nothing.
    pub fn finish(self) -> Result<(), ApiError> {
        let is_idle = |name: &str, value: &Value| match name {
            _ if value.is_null() => true,
            "user" | "metadata" | "safety_identifier" | "prompt_cache_key" | "parallel_tool_calls" => true,
            "frequency_penalty" | "presence_penalty" | "min_p" | "min_tokens" => value.as_f64() == Some(0.0),
            "repetition_penalty" | "best_of" => value.as_f64() == Some(1.0),
            "store" | "echo" => *value == false,
            "logit_bias" => *value == json!({}),
            "tools" => *value == json!([]),
            "tool_choice" => *value == "none",
            "response_format" => *value == json!({ "type": "text" }),
            _ => false,
        };
        match self.0.iter().find(|(name, value)| !is_idle(name, value)) {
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
