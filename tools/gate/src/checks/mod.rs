//! The checks, in the order that they run.

mod accuracy;
mod draft;
mod fidelity;
mod model;
mod own;
mod prompts;
mod rows;
mod speed;

use crate::Progress;
use crate::gate::{Gate, Stop};
use std::collections::BTreeMap;
use tilewright_conformance::Options;
use tilewright_jit::Error;

pub(crate) fn all(gate: &Gate) -> Result<(), Error> {
    let (own, questions) = (own::read(gate)?, accuracy::read(gate)?);
    model::inspect(gate)?;

    conformance(gate);
    own.iter().for_each(|own| own.check(gate));
    rows::check(gate);
    model::check(gate, questions);
    Ok(())
}

fn conformance(gate: &Gate) {
    let profile = gate.plan.profile;
    let small = profile.small || profile.is_simulated();
    let programs = profile.programs.map(|count| count.0 as usize);
    let options =
        Options { seed: profile.seed, guards: profile.guards, small, programs, accumulate: profile.accumulate };
    gate.watch("compiler");
    tilewright_conformance::run(gate.plan.jit, &options, &|name| gate.admits(name), &|progress| match progress {
        Progress::Finished(outcome) => gate.add(outcome.clone()),
        Progress::Launching(name) => {
            gate.watch(name);
            (gate.plan.progress)(progress);
        }
    });
    gate.look_away();
}

/// The entry of a baseline that a model is to be compared with.
fn baseline_of<'a, T>(gate: &Gate, entries: &'a BTreeMap<String, T>, model: &str) -> Result<&'a T, Stop> {
    let name = gate.plan.profile.against.as_deref().unwrap_or(model);
    entries.get(name).ok_or_else(|| {
        let others = entries.keys().map(|name| format!("`--set against={name}`")).collect::<Vec<_>>().join(" or ");
        let choice = if others.is_empty() { others } else { format!(", and {others} takes another's") };
        Stop::Skipped(format!("there is no baseline for {name}: `--record` makes one{choice}"))
    })
}
