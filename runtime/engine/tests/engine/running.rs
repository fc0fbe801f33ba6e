//! Runs requests to their ends on the CPU.

use crate::tiny::VOCABULARY;
use std::path::Path;
use std::sync::LazyLock;
use tilewright_device::Device;
use tilewright_engine::{Engine, Error, Event, Logprobs, Options, Proposed, Request};
use tilewright_jit::Jit;

/// Shared, so that the tests compile each kernel once.
pub static JIT: LazyLock<Jit> = LazyLock::new(|| jit(None));

pub fn jit(tables: Option<&Path>) -> Jit {
    Jit::new(
        &Device::cpu(),
        tilewright_jit::Options { isolated: true, tables: tables.map(Into::into), ..Default::default() },
    )
}

pub fn tokens(count: usize, stride: usize) -> Vec<u32> {
    (0..count).map(|i| ((i * i + i * stride) % VOCABULARY) as u32).collect()
}

/// For one prompt of this length.
pub fn alone(length: usize) -> Options {
    Options { max_batch: 1, only_prompt: Some(length), ..Options::for_target(&JIT.hardware().target) }
}

/// The RMS of the difference, relative to the RMS of `truth`.
pub fn relative_error(found: &[f32], truth: &[f32]) -> f32 {
    assert_eq!(found.len(), truth.len());
    let squares: f32 = found.iter().zip(truth).map(|(a, b)| (a - b).powi(2)).sum();
    (squares / truth.iter().map(|a| a * a).sum::<f32>()).sqrt()
}

#[derive(Debug, PartialEq)]
pub struct Output {
    pub scores: Vec<Logprobs>,
    pub tokens: Vec<u32>,
    pub logits: Vec<Vec<f32>>,
    pub proposals: Vec<Proposed>,
    pub end: Event,
}

pub fn run(engine: &mut Engine, requests: &[Request]) -> Result<Vec<Output>, Error> {
    let tickets = requests.iter().map(|request| engine.add(request.clone())).collect::<Result<Vec<_>, _>>()?;
    let mut events = Vec::new();
    while !engine.is_idle() {
        events.extend(engine.step()?);
    }
    let output = |ticket| {
        let mut own: Vec<_> = events.iter().filter(|(own, _)| *own == ticket).map(|(_, event)| event.clone()).collect();
        let (scores, tokens, logits, proposals) = Default::default();
        let mut out = Output { scores, tokens, logits, proposals, end: own.pop().unwrap() };
        for event in own {
            match event {
                Event::Scored(logprobs) => out.scores.push(logprobs),
                Event::Proposed(pass) => out.proposals.push(pass),
                Event::Token { id, logits, .. } => {
                    out.tokens.push(id);
                    out.logits.extend(logits);
                }
                end => panic!("{end:?} is not the last event"),
            }
        }
        out
    };
    Ok(tickets.into_iter().map(output).collect())
}
