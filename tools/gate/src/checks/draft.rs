//! `draft`: the accept length. A broken draft leaves every text right, so no other check sees it.

use super::baseline_of;
use super::model::{Loaded, STEPS};
use crate::gate::{Finding, Gate, Stop};
use tilewright_engine::{Request, Stats};
use tilewright_jit::lock;

pub fn check(gate: &Gate, loaded: &mut Loaded) -> Finding {
    let (length, limits) = (measure(gate, loaded)?, &gate.plan.profile.draft);
    let said = format!("the accept length is {length:.2} (the floor is {})", limits.accept_length.0);
    if length < limits.accept_length.0 {
        return Err(Stop::Failed(said));
    } else if gate.plan.is_recording {
        lock(&gate.measured).accept_length.insert(loaded.model.name.clone(), length);
        return Ok(format!("recorded: {said}"));
    }
    let baseline = baseline_of(gate, &gate.plan.baseline.accept_length, &loaded.model.name)?;
    let said = format!("{said}, against the baseline's {baseline:.2} (the least share is {})", limits.share.0);
    if length >= limits.share.0 * baseline { Ok(said) } else { Err(Stop::Failed(said)) }
}

/// Measures the accept length with every proposal verified, because the adaptive depth depends on the machine's load.
fn measure(gate: &Gate, loaded: &mut Loaded) -> Result<f64, Stop> {
    let requests = loaded.prompts()?.into_iter().chain(loaded.own_prompts(gate)?).map(|it| Request::greedy(it, STEPS));
    let before = loaded.engine.stats();
    loaded.engine.verify_every_proposal(true);
    let failure = loaded.finish(gate, requests);
    loaded.engine.verify_every_proposal(false);
    let after = loaded.engine.stats();
    let (drafts, accepted_tokens) = (after.drafts - before.drafts, after.accepted_tokens - before.accepted_tokens);
    match failure? {
        Some(why) => Err(Stop::Failed(why)),
        None if drafts == 0 => Err(Stop::Failed("the draft proposed nothing".into())),
        None => Ok(Stats { drafts, accepted_tokens, ..Stats::default() }.accept_length()),
    }
}
