//! Continues one prompt, a token at a time.

use crate::batch::{Step, check_tokens};
use crate::config::generation_stop_tokens;
use crate::{Config, Decoder, Error, Limits, ModelFiles, Sequence, Weights};
use rand::SeedableRng;
use rand::distr::Distribution;
use rand::distr::weighted::WeightedIndex;
use rand::rngs::Xoshiro256PlusPlus;
use serde::Serialize;
use tilewright_jit::{Chosen, Jit};

/// A prompt is read this many tokens at a time, which bounds the memory of its activations.
const CHUNK: usize = 512;

#[derive(Clone, Debug)]
pub struct Request {
    pub prompt: Vec<u32>,
    pub max_tokens: usize,
    /// Zero takes the likeliest token.
    pub temperature: f64,
    pub seed: u64,
    /// Gives a position the same logits whether it is read in a prompt or generated.
    pub batch_invariant: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Finish {
    /// The last token is one that ends a text.
    Stop,
    /// `max_tokens` were made.
    Length,
    /// The model's context is full.
    Context,
}

pub struct Generation<'a> {
    decoder: Decoder<'a>,
    kernels: Vec<Chosen>,
    pages: Vec<u32>,
    /// The prompt, and then what was generated.
    tokens: Vec<u32>,
    /// How many of them the decoder has read.
    past: usize,
    /// The length at which to end, and why.
    end: (usize, Finish),
    stop_tokens: Vec<u32>,
    finish: Option<Finish>,
    temperature: f64,
    /// Named, since `StdRng` may give other numbers for a seed in its next version.
    random: Xoshiro256PlusPlus,
}

impl<'a> Generation<'a> {
    /// Checks the request, loads the weights and compiles every kernel that will run.
    pub fn new(jit: &'a Jit, files: &ModelFiles, config: &Config, request: Request) -> Result<Generation<'a>, Error> {
        let Request { prompt, max_tokens, temperature, seed, batch_invariant } = request;
        if !(temperature.is_finite() && temperature >= 0.0) {
            return Err(Error::Input(format!("the temperature is {temperature}; expected zero or a positive number")));
        }
        if prompt.is_empty() {
            return Err(Error::Input("the prompt has no tokens".into()));
        }
        if prompt.len() >= config.context {
            return Err(Error::Input(format!(
                "the prompt has {} tokens, which leaves no room in the model's context of {} (max_position_embeddings)",
                prompt.len(),
                config.context
            )));
        }
        check_tokens(&prompt, config.vocabulary)?;
        let end = match prompt.len().saturating_add(max_tokens) {
            length if length <= config.context => (length, Finish::Length),
            _ => (config.context, Finish::Context),
        };

        let weights = Weights::open(files, config)?;
        let named = files.present("generation_config.json").map(|path| generation_stop_tokens(&path)).transpose()?;
        let limits = Limits::single(prompt.len().min(CHUNK), end.0);
        let mut decoder = Decoder::new(jit, config, &weights, limits)?.with_batch_invariance(batch_invariant);
        let mut steps: Vec<Step> = prompt.chunks(CHUNK).map(<[u32]>::len).chain([1]).map(Step::single).collect();
        steps.dedup();
        Ok(Generation {
            kernels: decoder.prepare(&steps)?,
            decoder,
            pages: (0..limits.pages as u32).collect(),
            tokens: prompt,
            past: 0,
            end,
            stop_tokens: named.flatten().unwrap_or_else(|| config.stop_tokens.clone()),
            finish: (max_tokens == 0).then_some(Finish::Length),
            temperature,
            random: Xoshiro256PlusPlus::seed_from_u64(seed),
        })
    }

    pub fn kernels(&self) -> &[Chosen] {
        &self.kernels
    }

    /// The next token, the one that ends the text included. The first call reads the prompt.
    pub fn next_token(&mut self) -> Result<Option<u32>, Error> {
        if self.finish.is_some() {
            return Ok(None);
        }
        for tokens in self.tokens[self.past..].chunks(CHUNK) {
            self.decoder.step(&[Sequence { past: self.past, tokens, pages: &self.pages }])?;
            self.past += tokens.len();
        }
        let token = if self.temperature == 0.0 { self.decoder.best_tokens()?[0] } else { self.sample()? };
        self.tokens.push(token);
        if self.stop_tokens.contains(&token) {
            self.finish = Some(Finish::Stop);
        } else if self.tokens.len() == self.end.0 {
            self.finish = Some(self.end.1);
        }
        Ok(Some(token))
    }

    /// The logits from which the last token was chosen.
    pub fn logits(&self) -> Result<Vec<f32>, Error> {
        self.decoder.logits()
    }

    /// Why there are no more tokens, once there are none.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    fn sample(&mut self) -> Result<u32, Error> {
        let logits = self.decoder.logits()?;
        let top = logits.iter().copied().fold(f32::MIN, f32::max);
        let weights = logits.iter().map(|&logit| (f64::from(logit - top) / self.temperature).exp());
        let softmax = WeightedIndex::new(weights).map_err(|error| Error::Failed(format!("cannot sample: {error}")))?;
        Ok(softmax.sample(&mut self.random) as u32)
    }
}
