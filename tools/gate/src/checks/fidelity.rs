//! `fidelity`: compares the model's logits with a baseline's, teacher-forced along the baseline's own texts.
//!
//! One mis-scaled expert hardly changes a benchmark score, but it does change these logits. Tokens are decoded as a
//! server decodes them, alone and in a batch. Where the model picks a different token, decoding restarts from the
//! baseline's.

use super::baseline_of;
use super::model::{Loaded, STEPS};
use crate::baseline::{Text, Texts};
use crate::gate::{Finding, Gate, Stop};
use std::collections::HashMap;
use std::ops::RangeInclusive;
use tilewright_engine::{Engine, Event, Request};
use tilewright_jit::lock;

/// The likeliest tokens that a baseline keeps for each step.
const KEPT: usize = 16;
/// How many texts are decoded alone. The rest make one batch.
const ALONE: usize = 2;
/// Unless the profile has a limit, the logits may diverge by this many times the baseline's noise, within these bounds.
const NOISES: f64 = 2.0;
const LIMITS: RangeInclusive<f64> = 0.03..=1.0;

/// How a run differs from a baseline.
struct Drift {
    divergence: f64,
    agreed: usize,
    steps: usize,
}

pub fn check(gate: &Gate, loaded: &mut Loaded) -> Finding {
    if !gate.plan.is_recording {
        let baseline = baseline_of(gate, &gate.plan.baseline.fidelity, &loaded.model.name)?;
        return judge(gate, baseline, &compare(gate, loaded, baseline, ALONE)?);
    }
    let prompts = loaded.prompts()?;
    let room = |prompt: &Vec<u32>| STEPS.min(loaded.engine.limits().context.saturating_sub(prompt.len()));
    let lengths: Vec<_> = prompts.iter().map(room).collect();
    let mut texts: Vec<_> = prompts.iter().map(|prompt| Text { prompt: prompt.clone(), steps: Vec::new() }).collect();
    decode(gate, &mut loaded.engine, (&prompts, &lengths), ALONE, |text, _, drawn, logits| {
        texts[text].steps.push(likeliest(logits, drawn));
        drawn
    })?;
    let mut texts = Texts { of: loaded.model.description.clone(), vocabulary: loaded.vocabulary, noise: 0.0, texts };
    // Replay in a different batch. That changes only the rounding, which is all that a correct toolchain may change.
    let replayed = compare(gate, loaded, &texts, 0)?;
    texts.noise = replayed.divergence;
    let found = judge(gate, &texts, &replayed)?;
    lock(&gate.measured).fidelity.insert(loaded.model.name.clone(), texts);
    Ok(format!("recorded, and replayed in another batch: {found}"))
}

fn judge(gate: &Gate, baseline: &Texts, drift: &Drift) -> Finding {
    let (Texts { of, noise, .. }, &Drift { divergence, agreed, steps }) = (baseline, drift);
    let limits = &gate.plan.profile.fidelity;
    let most = match (limits.divergence, NOISES * noise) {
        (Some(limit), _) => limit.0,
        (None, usual) if usual <= *LIMITS.end() => usual.max(*LIMITS.start()),
        (None, _) if !divergence.is_finite() => *LIMITS.end(),
        (None, _) => return Err(Stop::Skipped(format!("the batch alone moves the logits of {of} by {noise:.3}"))),
    };
    let least = limits.agreement.0;
    let said = format!(
        "against {of}, the logits diverge by {divergence:.4} (the limit is {most:.3}), \
         and the top token agrees in {agreed} of {steps} (the floor is {least})"
    );
    if divergence <= most && agreed as f64 / steps as f64 >= least { Ok(said) } else { Err(Stop::Failed(said)) }
}

fn compare(gate: &Gate, loaded: &mut Loaded, baseline: &Texts, alone: usize) -> Result<Drift, Stop> {
    let Texts { of, vocabulary, texts, .. } = baseline;
    let steps = || texts.iter().flat_map(|text| &text.steps);
    if *vocabulary != loaded.vocabulary {
        return Err(Stop::Failed(format!(
            "the baseline, of {of}, has a vocabulary of {vocabulary}, not {}",
            loaded.vocabulary
        )));
    } else if steps().count() == 0
        || steps().any(|top| top.len() < 2 || top.iter().any(|it| it.0 as usize >= *vocabulary))
    {
        return Err(Stop::Failed("the baseline is damaged: `--record` makes a new one".into()));
    }
    let (prompts, lengths): (Vec<_>, Vec<_>) = texts.iter().map(|it| (it.prompt.clone(), it.steps.len())).unzip();
    let (mut divergences, mut agreed) = (Vec::new(), 0);
    decode(gate, &mut loaded.engine, (&prompts, &lengths), alone, |text, step, drawn, logits| {
        let top = &texts[text].steps[step];
        divergences.push(divergence(top, logits));
        agreed += usize::from(drawn == top[0].0);
        top[0].0
    })?;
    let count = steps().count();
    if divergences.len() < count {
        return Err(Stop::Failed(format!(
            "the context holds only {} of the baseline's {count} tokens",
            divergences.len()
        )));
    }
    Ok(Drift { divergence: divergences.iter().sum::<f64>() / count as f64, agreed, steps: count })
}

/// Decodes `lengths` tokens after each prompt. `next` receives the text's index, the step's index, the sampled token
/// and its logits, and returns the token to continue with.
fn decode(
    gate: &Gate,
    engine: &mut Engine,
    (prompts, lengths): (&[Vec<u32>], &[usize]),
    alone: usize,
    mut next: impl FnMut(usize, usize, u32, &[f32]) -> u32,
) -> Result<(), Stop> {
    let (mut texts, mut running, mut failure) = (prompts.to_vec(), HashMap::new(), None);
    let left = |text: usize, tokens: &[u32]| prompts[text].len() + lengths[text] - tokens.len();
    let request = |text: usize, tokens: &[u32]| Request {
        ignore_eos: true,
        logits: true,
        ..Request::greedy(tokens.into(), left(text, tokens))
    };
    let alone = alone.min(texts.len());
    for batch in (0..alone).map(|text| text..text + 1).chain(std::iter::once(alone..texts.len())) {
        for text in batch {
            running.insert(engine.add(request(text, &texts[text]))?, text);
        }
        while !engine.is_idle() {
            for (ticket, event) in engine.step()? {
                match (running.get(&ticket), event) {
                    (Some(&text), Event::Token { id, logits: Some(logits), .. }) => {
                        let token = next(text, texts[text].len() - prompts[text].len(), id, &logits);
                        texts[text].push(token);
                        if token != id {
                            engine.cancel(ticket);
                            running.remove(&ticket);
                            if left(text, &texts[text]) > 0 {
                                running.insert(engine.add(request(text, &texts[text]))?, text);
                            }
                        }
                    }
                    (Some(_), Event::Failed(why)) => failure = Some(Stop::Failed(why)),
                    _ => {}
                }
            }
            gate.tick();
        }
    }
    failure.map_or(Ok(()), Err)
}

/// The top tokens with their log-probabilities. The sampled token comes first, even in a tie.
fn likeliest(logits: &[f32], drawn: u32) -> Vec<(u32, f32)> {
    let mut others: Vec<_> = (0..logits.len() as u32).filter(|&id| id != drawn).collect();
    let order = |a: &u32, b: &u32| logits[*b as usize].total_cmp(&logits[*a as usize]);
    if others.len() >= KEPT {
        others.select_nth_unstable_by(KEPT - 1, order);
        others.truncate(KEPT - 1);
    }
    others.sort_by(order);
    let largest = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    let total = logits.iter().map(|&logit| (f64::from(logit) - largest).exp()).sum::<f64>().ln() + largest;
    [drawn].into_iter().chain(others).map(|id| (id, (f64::from(logits[id as usize]) - total) as f32)).collect()
}

/// The root mean square of the change in the baseline's top logits, after subtracting their mean change.
fn divergence(top: &[(u32, f32)], logits: &[f32]) -> f64 {
    let moves = || top.iter().map(|&(id, logprob)| f64::from(logits[id as usize]) - f64::from(logprob));
    let shift = moves().sum::<f64>() / top.len() as f64;
    (moves().map(|moved| (moved - shift).powi(2)).sum::<f64>() / top.len() as f64).sqrt()
}
