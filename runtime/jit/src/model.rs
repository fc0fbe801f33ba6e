//! Puts the cost model's guesses for a kernel to the passes, which have the last word.

use crate::{Error, Hardware, KernelSpec};
use std::collections::BTreeMap;
use tilewright_cost::{Params, Profile, Space, Subject};
use tilewright_ir::{Elem, Few};
use tilewright_passes::{Context, Prepared, Refusal, Schedule, most_stages, prepare, simplified};

pub use tilewright_cost::Estimate;

/// The choices of parameters that are scanned for a default, and for tuning.
const QUICK_SCAN: usize = 330;
const FULL_SCAN: usize = 1024;
/// How many of the best choices are improved on, and how many schedules are given.
const SHORTLIST: usize = 3;
/// The same for each value of the shared parameters, if there are any.
const SHARED_SHORTLIST: usize = 2;
/// A lighter schedule needs at most this share of the registers of the one before it. So many of those are given.
const LIGHTER: f64 = 0.94;
const LIGHTER_STEPS: usize = 8;
/// How often the passes may refuse one choice of parameters and warps.
const MOST_REFUSALS: usize = 2;

type Fixed = [(String, u32)];

fn space<'a>(hardware: &'a Hardware, kernel: &'a KernelSpec, fixed: &'a Fixed) -> Space<'a> {
    let specialize = Box::new(|params: &Params| kernel.specialize(params).ok().map(simplified));
    Space::new(hardware.chip(), Subject { params: kernel.params(), hints: &kernel.hints, specialize }, fixed)
}

fn with_fixed(mut schedule: Schedule, fixed: &Fixed) -> Result<Schedule, Error> {
    let set = fixed.iter().try_for_each(|(name, value)| schedule.set(name, *value));
    set.map(|()| schedule).map_err(|refusal| Error::Refused(refusal.reason))
}

/// The passes' verdicts on one kernel's guesses. They refuse little that has a plan: tiles or code too large for a thread, and
/// scratch memory. Other knobs seldom mend that, so the search soon goes on to other parameters or warps.
struct Judge<'a> {
    hardware: &'a Hardware,
    kernel: &'a KernelSpec,
    fixed: &'a Fixed,
    refusals: BTreeMap<(Params, [u32; 4]), usize>,
    first_refusal: Option<Error>,
}

impl<'a> Judge<'a> {
    fn new(hardware: &'a Hardware, kernel: &'a KernelSpec, fixed: &'a Fixed) -> Judge<'a> {
        Judge { hardware, kernel, fixed, refusals: BTreeMap::new(), first_refusal: None }
    }

    fn accept(&mut self, guess: Estimate) -> Option<Estimate> {
        let Schedule { ref params, warps, across, mma_sync, resident, .. } = guess.schedule;
        let refusals = self.refusals.entry((params.clone(), [warps, across, mma_sync, resident])).or_default();
        match (*refusals < MOST_REFUSALS).then(|| fit(self.hardware, self.kernel, &guess.schedule, self.fixed))? {
            Ok(schedule) => return Some(Estimate { schedule, ..guess }),
            Err(error) => self.first_refusal.get_or_insert(error),
        };
        *refusals += 1;
        None
    }
}

/// A few schedules that the passes accept, the best first, each with the `fixed` fields. Among them is the best for
/// every value of the `shared` parameters that has one. If there is none, the error is why the best guess failed.
pub fn rank(
    hardware: &Hardware,
    kernel: &KernelSpec,
    fixed: &Fixed,
    shared: &[String],
) -> Result<Vec<Estimate>, Error> {
    let fixed = &[&kernel.pinned, fixed].concat();
    let mut space = space(hardware, kernel, fixed);
    let plain = with_fixed(Schedule { params: space.natural(), ..Schedule::default() }, fixed)?;
    if let Some(gpu) = hardware.target.gpu() {
        // No search can mend a knob that is out of range.
        Context::new(&gpu.under(&plain), &plain).map_err(|refusal| kernel.refused(&plain, &refusal))?;
    }
    let group = |params: &Params| shared.iter().filter_map(|name| params.get(name).copied()).collect::<Few<_>>();
    let wanted = if group(&plain.params).is_empty() { SHORTLIST } else { SHARED_SHORTLIST };

    space.trim(shared);
    space.scan(QUICK_SCAN);
    if space.has_few_waves() {
        space.refine();
    }
    let mut started = BTreeMap::new();
    for params in space.choices().into_iter().chain([plain.params.clone()]) {
        let count = started.entry(group(&params)).or_insert(0);
        *count += 1;
        if *count <= wanted {
            space.descend(&params, shared);
        }
    }

    let (mut judge, mut found) = (Judge::new(hardware, kernel, fixed), Vec::<Estimate>::new());
    for is_last in [false, true] {
        let mut accepted = BTreeMap::new();
        for (params, guess) in space.ranked() {
            let count = accepted.entry(group(params)).or_insert(0);
            if *count < wanted && found.iter().all(|it| it.schedule.params != *params) {
                let before = found.len();
                found.extend(judge.accept(guess.estimate(params)));
                *count += found.len() - before;
            }
        }
        if is_last || found.first().is_some_and(|best| best.pressure <= 1.0) {
            break;
        }
        found.clear();
        space.widen();
    }
    if !found.is_empty() {
        return Ok(found);
    }
    // The model passes over what is never worth having. Of a schedule that is sound but for the fixed knobs, the passes can also
    // say best why it will not do.
    let params: Vec<_> = fixed.iter().filter(|(name, _)| plain.params.contains_key(name)).cloned().collect();
    let sound = candidates(hardware, kernel, &params)
        .into_iter()
        .next()
        .map_or(Ok(plain), |it| with_fixed(Schedule { queue: 0, ..it.schedule }, fixed))?;
    let schedule = fit(hardware, kernel, &sound, fixed).map_err(|error| judge.first_refusal.unwrap_or(error))?;
    Ok(vec![Estimate { seconds: estimate(hardware, kernel, &schedule).unwrap_or(1.0), schedule, pressure: 1.0 }])
}

/// Schedules for when the assembler finds that one of that `pressure` has too few registers. Each needs fewer than the one
/// before it, and is the best that does.
pub fn lighter(hardware: &Hardware, kernel: &KernelSpec, fixed: &Fixed, mut pressure: f64) -> Vec<Estimate> {
    let fixed = &[&kernel.pinned, fixed].concat();
    let (mut space, mut judge) = (space(hardware, kernel, fixed), Judge::new(hardware, kernel, fixed));
    space.scan(QUICK_SCAN);
    let mut found = Vec::new();
    for is_last in [false, true] {
        for (params, guess) in space.ranked() {
            if found.len() < LIGHTER_STEPS && guess.pressure < LIGHTER * pressure {
                found.extend(judge.accept(guess.estimate(params)).inspect(|it| pressure = it.pressure));
            }
        }
        if is_last || !found.is_empty() {
            break;
        }
        space.widen();
    }
    found
}

/// Every schedule that has a plan, the best first. Those that are expected to spill are left out, unless the best is. Each must
/// still go through [`fit`].
pub fn candidates(hardware: &Hardware, kernel: &KernelSpec, fixed: &Fixed) -> Vec<Estimate> {
    let fixed = &[&kernel.pinned, fixed].concat();
    let mut space = space(hardware, kernel, fixed);
    space.scan(FULL_SCAN);
    space.refine();
    space.scan(FULL_SCAN);
    if space.ranked().first().is_none_or(|(_, best)| best.pressure > 1.0) {
        space.widen();
    }
    if let Some(best) = space.choices().first() {
        space.descend(best, &[]);
    }
    let ranked = space.ranked();
    let all_spill = ranked.first().is_some_and(|(_, best)| best.pressure > 1.0);
    ranked
        .into_iter()
        .filter(|(_, it)| all_spill || it.pressure <= 1.0)
        .map(|(params, guess)| guess.estimate(params))
        .collect()
}

/// Puts a schedule to the passes. Unless they are fixed, `stages` is first cut down to what fits, and `stream` is
/// dropped where there is no TMA copy to take it.
pub fn fit(hardware: &Hardware, kernel: &KernelSpec, schedule: &Schedule, fixed: &Fixed) -> Result<Schedule, Error> {
    kernel.check_pins(schedule)?;
    let refused = |refusal: Refusal| kernel.refused(schedule, &refusal);
    let is_free = |field: &&str| !fixed.iter().any(|(name, _)| name.eq_ignore_ascii_case(field));
    let mut prepared = prepare(kernel.specialize(&schedule.params)?, &hardware.target, schedule).map_err(refused)?;
    let Some(gpu) = hardware.target.gpu() else { return Ok(prepared.schedule) };
    let stages = |prepared: &Prepared| match is_free(&"stages") {
        true => most_stages(prepared, gpu),
        false => tilewright_passes::schedule(prepared, gpu).map(|_| prepared.schedule.stages),
    };
    let mut outcome = stages(&prepared);
    if outcome.as_ref().is_err_and(|it| it.fields == Refusal::CACHE_HINTS && it.fields.iter().all(is_free)) {
        prepared.schedule.stream = 0;
        outcome = stages(&prepared);
    }
    Ok(Schedule { stages: outcome.map_err(refused)?, ..prepared.schedule })
}

/// The seconds that one schedule is expected to take, if the model covers it.
pub fn estimate(hardware: &Hardware, kernel: &KernelSpec, schedule: &Schedule) -> Option<f64> {
    let ir = simplified(kernel.specialize(&schedule.params).ok()?);
    Some(tilewright_cost::estimate(hardware.chip(), ir, &kernel.hints, schedule)?.seconds)
}

/// The seconds that no schedule can beat, for `flops` of matrix products whose operands are `operand`.
pub fn floor(hardware: &Hardware, flops: f64, operand: Elem, bytes: f64) -> f64 {
    tilewright_cost::floor(hardware.chip(), flops, operand, bytes)
}

/// How many tiles a kernel has with these parameters, and about how many operations each takes on one core.
pub fn workload(kernel: &KernelSpec, params: &Params) -> Result<(f64, f64), Error> {
    let profile = Profile::of(&simplified(kernel.specialize(params)?), &kernel.hints, params);
    let bytes: f64 = profile.accesses.iter().map(|access| access.bytes * access.runs).sum();
    Ok((profile.tiles(), 1.0 + profile.products() / 4.0 + profile.looped_work + profile.straight_work + bytes))
}
