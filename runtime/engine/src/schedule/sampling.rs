//! The sampling defaults that a model publishes in `generation_config.json`.

use crate::files::{bad_file, read_object};
use crate::{Error, ModelFiles, Penalties, Request};
use serde_json::{Value, json};

/// The values of the settings that a request omits. `Default` samples from the model's unmodified distribution.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    pub temperature: f64,
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f64,
    pub penalties: Penalties,
    pub max_tokens: Option<usize>,
    /// The file's other keys that would change what transformers generates. vLLM does not apply them either.
    pub unapplied: Vec<&'static str>,
}

impl Default for Sampling {
    fn default() -> Sampling {
        let (penalties, max_tokens, unapplied) = Default::default();
        Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, penalties, max_tokens, unapplied }
    }
}

impl Sampling {
    /// Reads the file if it is on this machine. It is downloaded with the weights.
    pub fn load(files: &ModelFiles) -> Result<Sampling, Error> {
        let usual = Sampling::default();
        let Some(path) = files.present("generation_config.json") else { return Ok(usual) };
        let mut object = read_object(&path)?;
        object.retain(|_, value| !value.is_null());
        let read = |name: &str, what: &str, fits: &dyn Fn(&f64) -> bool| {
            let bad = |value: &Value| bad_file(&path, format!("{name} is {:.200}; expected {what}", value.to_string()));
            object.get(name).map(|value| value.as_f64().filter(fits).ok_or_else(|| bad(value))).transpose()
        };
        let number = |name, usual| read(name, "a number", &|_| true).map(|number| number.unwrap_or(usual));
        let count = |name, least: f64| {
            let what = format!("a whole number from {least} up");
            read(name, &what, &|it| it.fract() == 0.0 && *it >= least).map(|it| it.map(|it| it.max(0.0) as usize))
        };
        let is_set = |(name, neutral): &(&str, Value)| {
            let is_neutral = |it: &Value| it == neutral || (it.is_number() && it.as_f64() == neutral.as_f64());
            object.get(*name).is_some_and(|value| !is_neutral(value))
        };
        let sampling = Sampling {
            temperature: number("temperature", usual.temperature)?,
            top_k: count("top_k", -1.0)?.unwrap_or(usual.top_k),
            top_p: number("top_p", usual.top_p)?,
            min_p: number("min_p", usual.min_p)?,
            penalties: Penalties {
                repetition: number("repetition_penalty", usual.penalties.repetition)?,
                frequency: number("frequency_penalty", usual.penalties.frequency)?,
                presence: number("presence_penalty", usual.penalties.presence)?,
            },
            max_tokens: count("max_new_tokens", 1.0)?,
            unapplied: other_keys().into_iter().filter(is_set).map(|(name, _)| name).collect(),
        };
        let Sampling { temperature, top_p, min_p, penalties, .. } = sampling;
        let request = Request { temperature, top_p, min_p, penalties, ..Request::greedy(vec![0], 1) };
        request.check(1, usize::MAX).map_err(|error| bad_file(&path, error))?;
        Ok(sampling)
    }
}

/// The keys that we do not apply, each with the value at which it has no effect.
fn other_keys() -> [(&'static str, Value); 18] {
    [
        ("do_sample", json!(true)),
        ("num_beams", json!(1)),
        ("penalty_alpha", json!(0)),
        ("guidance_scale", json!(1)),
        ("typical_p", json!(1)),
        ("epsilon_cutoff", json!(0)),
        ("eta_cutoff", json!(0)),
        ("no_repeat_ngram_size", json!(0)),
        ("min_length", json!(0)),
        ("min_new_tokens", json!(0)),
        ("bad_words_ids", json!([])),
        ("sequence_bias", json!([])),
        ("suppress_tokens", json!([])),
        ("begin_suppress_tokens", json!([])),
        ("stop_strings", json!([])),
        ("forced_bos_token_id", Value::Null),
        ("forced_eos_token_id", Value::Null),
        ("exponential_decay_length_penalty", Value::Null),
    ]
}
