//! Samples a token on the host, for a request with a penalty, a bias or `min_p`, which the op `sample` does not support.
//!
//! Otherwise it behaves like that op: equal logits are kept or dropped together, and the cumulative distribution runs
//! over the kept tokens in the order of their ids.

use crate::{Penalties, Request};

/// `logits` must have a finite maximum and no NaN. `uniform` is a random number from 0 up to 1.
pub(crate) fn draw(request: &Request, mut logits: Vec<f32>, prompt: &[u32], generated: &[u32], uniform: f32) -> u32 {
    request.logit_bias.iter().for_each(|&(id, bias)| logits[id as usize] += bias);
    penalize(request.penalties, &mut logits, prompt, generated);
    let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let mut kept: Vec<(u32, f32)> = (0..).zip(logits).collect();
    let &Request { temperature, top_k, top_p, min_p, .. } = request;
    if temperature == 0.0 {
        return kept.iter().find(|it| it.1 == top).map_or(0, |it| it.0);
    }
    let exponent = |logit: f32| f64::from(logit - top) / temperature;
    let (weight, least_exponent) = (|logit: f32| exponent(logit).exp(), min_p.ln());
    kept.retain(|it| exponent(it.1) >= least_exponent);
    if (1..kept.len()).contains(&top_k) {
        let mut ranked: Vec<_> = kept.iter().map(|it| it.1).collect();
        let cut = *ranked.select_nth_unstable_by(top_k - 1, |a, b| b.total_cmp(a)).1;
        kept.retain(|it| it.1 >= cut);
    }
    let mut kept: Vec<_> = kept.into_iter().map(|(id, logit)| (id, weight(logit))).filter(|it| it.1 > 0.0).collect();
    let total = |kept: &[(u32, f64)]| kept.iter().map(|it| it.1).sum::<f64>();
    if top_p < 1.0 {
        let total = total(&kept);
        // The weights below this bound sum to less than the mass that top-p drops, so they need no sorting.
        let floor = ((1.0 - top_p) * total / kept.len() as f64).min(1.0);
        let mut ranked: Vec<_> = kept.iter().map(|it| it.1).filter(|&weight| weight >= floor).collect();
        ranked.sort_unstable_by(|a, b| b.total_cmp(a));
        let mut sum = 0.0;
        let cut = ranked.into_iter().find(|weight| {
            sum += weight;
            sum >= top_p * total
        });
        kept.retain(|it| it.1 >= cut.unwrap_or(floor));
    }
    let (point, mut sum) = (f64::from(uniform) * total(&kept), 0.0);
    let drawn = kept.iter().find(|it| {
        sum += it.1;
        sum > point
    });
    drawn.or(kept.last()).map_or(0, |it| it.0)
}

fn penalize(penalties: Penalties, logits: &mut [f32], prompt: &[u32], generated: &[u32]) {
    let [repetition, frequency, presence] =
        [penalties.repetition, penalties.frequency, penalties.presence].map(|penalty| penalty as f32);
    let mut seen = vec![false; logits.len()];
    for &id in prompt.iter().chain(generated).filter(|&&id| !std::mem::replace(&mut seen[id as usize], true)) {
        let logit = &mut logits[id as usize];
        // A token that is ruled out stays so.
        let least = logit.min(f32::MIN);
        *logit = if *logit > 0.0 { *logit / repetition } else { *logit * repetition }.clamp(least, f32::MAX);
    }
    let mut sorted = generated.to_vec();
    sorted.sort_unstable();
    for run in sorted.chunk_by(u32::eq) {
        logits[run[0] as usize] -= presence + frequency * run.len() as f32;
    }
}
