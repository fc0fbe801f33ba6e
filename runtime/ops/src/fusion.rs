//! Rewrites a sequence of launches, of one op or of several, so that fewer do the same work.
//!
//! The rewrite is planned from names alone, so that a bundle can hold its kernels. It is checked against real addresses when it is applied.

use crate::{Ready, Result};
use std::collections::BTreeMap;
use tilewright_device::{Launch, Tensor};
use tilewright_jit::{Choice, Chosen, Follower, Freedom, Jit, KernelSpec, OpKey, Work};
use tilewright_passes::Schedule;

/// A kernel moves up past at most this many others to join an earlier one.
const MOST_PASSED: usize = 2;

/// One launch of a sequence, before it is bound.
pub struct Step {
    kernel: (KernelSpec, Schedule),
    tensors: Vec<Use>,
}

/// A kernel's tensor. Tensors with one name for their `memory` are the same, and no others overlap.
#[derive(Clone)]
struct Use {
    name: String,
    memory: String,
    is_written: bool,
}

/// Launches that run as one, in the place of the first.
#[derive(Clone, Debug)]
pub struct Fusion {
    /// Their places in the sequence.
    pub members: Vec<usize>,
    pub work: Work,
    pub chosen: Chosen,
}

impl Ready {
    /// Its launches as steps, given a name for the memory of each of its tensors and scratch tensors. An op that runs in rounds has none.
    pub fn steps(&self, work: &Work, memory: impl Fn(&str) -> String) -> Option<Vec<Step>> {
        let each = work.kernels.iter().zip(self.kernels()).zip(self.views()).map(|((kernel, chosen), views)| {
            let tensors = chosen.built.plan().tensors.iter().filter_map(|data| {
                let (_, whole) = views.iter().find(|(spec, _)| spec.name == data.name)?;
                Some(Use { name: data.name.clone(), memory: memory(whole), is_written: data.mutable })
            });
            Step { kernel: (kernel.clone(), chosen.report.schedule.clone()), tensors: tensors.collect() }
        });
        (!self.op().recipe().runs_in_rounds).then(|| each.collect())
    }
}

fn conflict(a: &[Use], b: &[Use]) -> bool {
    a.iter().any(|a| b.iter().any(|b| a.memory == b.memory && (a.is_written || b.is_written)))
}

/// The fusions that are expected to gain, compiled. Nothing is fused across a `None`, which stands for a launch of unknown effects.
pub fn fuse(jit: &Jit, steps: &[Option<Step>], freedom: Freedom) -> Result<Vec<Fusion>> {
    let mut fusions: Vec<Fusion> = Vec::new();
    let mut is_taken = vec![false; steps.len()];
    for (first, step) in steps.iter().enumerate() {
        let Some(step) = step.as_ref().filter(|_| !is_taken[first]) else { continue };
        let (mut kernel, mut tensors, mut members) = (step.kernel.clone(), step.tensors.clone(), vec![first]);
        let mut passed: Vec<&Step> = Vec::new();
        for (place, next) in steps.iter().enumerate().skip(first + 1).filter(|(place, _)| !is_taken[*place]) {
            let Some(next) = next.as_ref().filter(|_| passed.len() <= MOST_PASSED) else { break };
            // What two members only read keeps both its names, and a write could be checked against only one.
            let has_one_name = |own: &Use| tensors.iter().filter(|it| it.memory == own.memory).count() <= 1;
            let may_join = conflict(&tensors, &next.tensors)
                && next.tensors.iter().filter(|it| it.is_written).all(has_one_name)
                && passed.iter().all(|it| !conflict(&it.tensors, &next.tensors));
            let same = shared_tensors(&tensors, &next.tensors);
            let Some(joined) = may_join.then(|| jit.join(&kernel, &next.kernel, &same, freedom)).flatten() else {
                passed.push(next);
                continue;
            };
            let prefix = Follower::prefix(members.len());
            for own in &next.tensors {
                match tensors.iter_mut().find(|it| it.memory == own.memory && (it.is_written || own.is_written)) {
                    Some(known) => known.is_written = true,
                    None => tensors.push(Use { name: format!("{prefix}{}", own.name), ..own.clone() }),
                }
            }
            kernel = joined;
            members.push(place);
        }
        if members.len() > 1
            && let Some((work, chosen)) = compile(jit, kernel)?
        {
            members.iter().for_each(|&member| is_taken[member] = true);
            fusions.push(Fusion { members, work, chosen });
        }
    }
    Ok(fusions)
}

/// Each of `next` that is among `earlier`, with its name there. A tensor that is written goes by the name of its first use.
fn shared_tensors(earlier: &[Use], next: &[Use]) -> Vec<(String, String)> {
    let first = |own: &Use| earlier.iter().find(|it| it.memory == own.memory);
    next.iter().filter_map(|own| Some((own.name.clone(), first(own)?.name.clone()))).collect()
}

/// `None` if the kernel is refused or spills, or if the bundle has none.
fn compile(jit: &Jit, (kernel, schedule): (KernelSpec, Schedule)) -> Result<Option<(Work, Chosen)>> {
    let key = OpKey {
        op: "fusion".into(),
        shape: BTreeMap::from([("schedule".into(), format!("{schedule} {:?}", schedule.params))]),
    };
    let work = Work { key, tokens: 1, kernels: vec![kernel], shared: Vec::new() };
    let is_lossless = |it: &Chosen| it.built.compiled().and_then(|it| it.resources?.loss()).is_none();
    match jit.choose(&work, &Choice::Exact(vec![schedule])) {
        Ok(mut chosen) => Ok(chosen.pop().filter(is_lossless).map(|chosen| (work, chosen))),
        Err(error) if error.is_bad_input() => Ok(None),
        Err(error) => Err(error),
    }
}

impl Fusion {
    /// The name of its kernel, which has those of its members.
    pub fn name(&self) -> &str {
        &self.chosen.built.plan().kernel
    }

    /// Takes its members out of the sequence, and puts one launch in the first's place. It does nothing if the tensors do not lie as planned.
    pub fn apply(&self, launches: &mut [Option<Launch>]) -> Result<()> {
        let Some(members) = self.members.iter().map(|&it| launches[it].as_ref()).collect::<Option<Vec<_>>>() else {
            return Ok(());
        };
        let may_move_up = |&member: &usize| {
            let passed = (self.members[0]..member).filter(|place| !self.members.contains(place));
            passed
                .flat_map(|place| &launches[place])
                .all(|other| launches[member].iter().all(|it| !it.conflicts_with(other)))
        };
        let (mut tensors, mut scalars) = (BTreeMap::<String, &Tensor>::new(), BTreeMap::new());
        for (place, launch) in members.iter().enumerate() {
            let prefix = Follower::prefix(place);
            tensors.extend(launch.tensors().map(|(name, tensor)| (format!("{prefix}{name}"), tensor)));
            scalars.extend(launch.scalars().map(|(name, scalar)| (format!("{prefix}{name}"), scalar)));
        }
        let range = |name: &str| tensors.get(name).map(|it| (it.buffer().address(), it.buffer().len()));
        let lies_as_planned = |(place, follower): (usize, &Follower)| {
            follower.same.iter().all(|(own, other)| range(&format!("{}{own}", Follower::prefix(place))) == range(other))
        };
        if !self.members.iter().all(may_move_up) || !(1..).zip(&self.work.kernels[0].followers).all(lies_as_planned) {
            return Ok(());
        }
        let plan = self.chosen.built.plan();
        let named: Vec<_> = plan.tensors.iter().map(|it| (it.name.as_str(), tensors[&it.name])).collect();
        let scalars: Vec<_> = plan.args.iter().map(|it| (it.name.as_str(), scalars[&it.name])).collect();
        // Binding refuses tensors that overlap where none were expected to.
        let launch = match self.chosen.built.program()?.bind(&named, &scalars) {
            Err(tilewright_device::Error::Input(_)) => return Ok(()),
            launch => launch?,
        };
        self.members.iter().for_each(|&member| launches[member] = None);
        launches[self.members[0]] = Some(launch);
        Ok(())
    }
}
