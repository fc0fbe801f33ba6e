//! The search space and the cost model: a good schedule for any kernel, with no measurement.
//!
//! A kernel is specialised for candidate parameters, and a [profile](profile::Profile) of its work is read off the
//! IR. `staged`, `skewed`, `gpu` and `cpu` turn a profile and a setting of the knobs into a time. The passes then judge
//! the fastest guesses, in order, so the model needs to know only roughly what they refuse. The same question always
//! gets the same answer.

mod cpu;
mod floor;
mod gpu;
mod profile;
pub(crate) mod rates;
mod skewed;
mod space;
mod staged;
#[cfg(test)]
mod tests;
mod traffic;

pub use floor::floor;

use crate::{Error, Hardware, KernelSpec};
use profile::Profile;
use space::Space;
use std::collections::BTreeMap;
use tilewright_ir::Few;
use tilewright_passes::decisions::Context;
use tilewright_passes::{Refusal, Schedule};

type Params = BTreeMap<String, u32>;

/// The choices of parameters that are scanned for a default, and for tuning.
const QUICK_SCAN: usize = 330;
const FULL_SCAN: usize = 1024;
/// How many of the best choices are improved on, and how many schedules are given, in case one fails to assemble.
const SHORTLIST: usize = 3;
/// The same for each value of the shared parameters, if there are any.
const SHARED_SHORTLIST: usize = 2;
/// The same for a kernel with only one choice.
const LONE_SHORTLIST: usize = 6;
const MANY_WARPS: u32 = 16;
/// The most schedules that are put to the passes for one value of the shared parameters.
const MOST_TRIALS: usize = 48;

#[derive(Clone, Debug, PartialEq)]
pub struct Estimate {
    pub schedule: Schedule,
    pub seconds: f64,
}

/// A few schedules that the passes accept, the best first, each with the `fixed` fields. Among them is the best for
/// every value of the `shared` parameters that has one. If there is none, the error is why the best guess failed.
pub fn rank(
    hardware: &Hardware,
    kernel: &KernelSpec,
    fixed: &[(String, u32)],
    shared: &[String],
) -> Result<Vec<Estimate>, Error> {
    let fixed = &[&kernel.pinned, fixed].concat();
    let mut space = Space::new(hardware, kernel, fixed);
    let plain = space.with_fixed(Schedule { params: space.natural(), ..Schedule::default() })?;
    if let Some(gpu) = hardware.target.gpu() {
        // No search can mend a knob that is out of range.
        Context::new(&gpu.under(&plain), &plain).map_err(|refusal| kernel.refused(&plain, &refusal))?;
    }
    let group = |params: &Params| shared.iter().filter_map(|name| params.get(name).copied()).collect::<Few<_>>();
    let wanted = if group(&plain.params).is_empty() { SHORTLIST } else { SHARED_SHORTLIST };

    space.scan(QUICK_SCAN);
    let mut starts = space.choices();
    starts.push(plain.params.clone());
    let has_one_tiling = starts.iter().all(|params| *params == plain.params);
    let mut started = BTreeMap::new();
    for params in starts {
        let count = started.entry(group(&params)).or_insert(0);
        *count += 1;
        if *count <= wanted {
            space.descend(&params, shared);
        }
    }

    let (mut found, mut refusal) = (Vec::<Estimate>::new(), None);
    let (mut tallies, mut blamed) = (BTreeMap::new(), Vec::<(Schedule, &[&str])>::new());
    for (params, guess) in space.ranked() {
        let (accepted, tried) = tallies.entry(group(params)).or_insert((0, 0));
        // A fall-back with the same tiles would most likely fail in the same way. If there are no others, warps may help.
        let is_alike = |other: &Schedule| other.params == *params && (!has_one_tiling || guess.has_warps_of(other));
        let wanted = if has_one_tiling { LONE_SHORTLIST } else { wanted };
        if *accepted == wanted || *tried == MOST_TRIALS || found.iter().any(|it| is_alike(&it.schedule)) {
            continue;
        }
        let Estimate { schedule, seconds } = guess.estimate(params);
        let agrees = |other: &Schedule, fields: &[&str]| fields.iter().all(|it| other.get(it) == schedule.get(it));
        if blamed.iter().any(|(other, fields)| other.params == *params && agrees(other, fields)) {
            continue;
        }
        match fit_or_blame(hardware, kernel, &schedule, fixed) {
            Ok(schedule) => {
                *accepted += 1;
                found.push(Estimate { schedule, seconds });
            }
            Err((error, fields)) => {
                refusal = refusal.or(Some(error));
                if fields.iter().any(|field| is_free(fixed, field)) {
                    blamed.push((schedule, fields));
                } else {
                    *tried += 1;
                }
            }
        }
    }
    if found.is_empty() {
        // The passes have the last word. Of a schedule that is sound but for the fixed knobs, they can say best why not.
        let params: Vec<_> = fixed.iter().filter(|(name, _)| plain.params.contains_key(name)).cloned().collect();
        let sound = candidates(hardware, kernel, &params).into_iter().next();
        let is_guessed = sound.is_some();
        let sound = sound.map_or_else(|| Ok(plain.clone()), |sound| space.with_fixed(sound.schedule))?;
        let fitted = fit(hardware, kernel, &sound, fixed);
        found.extend(fitted.iter().filter(|_| is_guessed).map(|schedule| priced(hardware, kernel, schedule.clone())));
        if found.is_empty() {
            found = lighter(hardware, kernel, fixed, None);
        }
        return if found.is_empty() { Err(refusal.or(fitted.err()).expect("it was refused")) } else { Ok(found) };
    }
    // The best guesses are alike, and the assembler may refuse them all. Many warps need the fewest registers each.
    let thin = space.with_fixed(Schedule { warps: MANY_WARPS, ..plain.clone() })?;
    // A deep ring costs registers, most of all in a skewed loop.
    let deep = found.iter().filter(|it| it.schedule.stages > 1);
    let unstaged = deep.map(|it| space.with_fixed(Schedule { stages: 1, lag: 0, ..it.schedule.clone() }));
    let unstaged = unstaged.collect::<Result<Vec<_>, _>>()?;
    for last_resort in unstaged.into_iter().chain([plain]).chain(has_one_tiling.then_some(thin)) {
        let Ok(schedule) = fit(hardware, kernel, &last_resort, fixed) else { continue };
        let slowest = found.iter().map(|it| it.seconds).fold(0.0, f64::max);
        found.push(Estimate { seconds: estimate(hardware, kernel, &schedule).unwrap_or(1.0).max(slowest), schedule });
    }
    Ok(found)
}

/// Schedules for when the best guesses need too many registers, or are all refused. Each gives a warp about half as much
/// of a tile as the one before it, from below what `heavy` does, and is the best that does. Where the model has no
/// guess that the passes accept, they are the first of a plain sweep that they do.
pub fn lighter(
    hardware: &Hardware,
    kernel: &KernelSpec,
    fixed: &[(String, u32)],
    heavy: Option<&Schedule>,
) -> Vec<Estimate> {
    let weight = |schedule: &Schedule| {
        let tile: f64 = schedule.params.values().map(|&size| f64::from(size.max(1))).product();
        (tile / f64::from(schedule.warps)).log2().floor() as i32
    };
    let mut guesses = candidates(hardware, kernel, fixed);
    let fixed = &[&kernel.pinned, fixed].concat();
    let has_warp_mma = hardware.target.gpu().is_some_and(|gpu| !gpu.warp_mma.is_empty()) && kernel.is_matrix();
    if has_warp_mma && is_free(fixed, "mma_sync") && guesses.iter().all(|it| it.schedule.mma_sync == 0) {
        guesses.extend(candidates(hardware, kernel, &[&fixed[..], &[("mma_sync".to_owned(), 1)]].concat()));
        guesses.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    }
    let mut levels = BTreeMap::<_, Vec<_>>::new();
    for guess in guesses.into_iter().filter(|it| heavy.is_none_or(|heavy| weight(&it.schedule) < weight(heavy))) {
        levels.entry(weight(&guess.schedule)).or_default().push(guess);
    }
    let accepted = |Estimate { schedule, seconds }| {
        Some(Estimate { schedule: fit(hardware, kernel, &schedule, fixed).ok()?, seconds })
    };
    let mut found: Vec<_> =
        levels.into_values().filter_map(|level| level.into_iter().take(MOST_TRIALS).find_map(accepted)).collect();
    found.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    if found.is_empty() && heavy.is_none() {
        let sweep = Space::new(hardware, kernel, fixed).sweep(has_warp_mma).into_iter();
        let fitting = sweep.filter_map(|schedule| fit(hardware, kernel, &schedule, fixed).ok());
        found.extend(fitting.take(LONE_SHORTLIST).map(|schedule| priced(hardware, kernel, schedule)));
    }
    found
}

/// A schedule that the model does not cover is taken to be slow.
fn priced(hardware: &Hardware, kernel: &KernelSpec, schedule: Schedule) -> Estimate {
    Estimate { seconds: estimate(hardware, kernel, &schedule).unwrap_or(1.0), schedule }
}

fn is_free(fixed: &[(String, u32)], field: &str) -> bool {
    !fixed.iter().any(|(name, _)| name.eq_ignore_ascii_case(field))
}

/// Every schedule that the model thinks possible, the best first. Each must still go through [`fit`].
pub fn candidates(hardware: &Hardware, kernel: &KernelSpec, fixed: &[(String, u32)]) -> Vec<Estimate> {
    let fixed = &[&kernel.pinned, fixed].concat();
    let mut space = Space::new(hardware, kernel, fixed);
    space.scan(FULL_SCAN);
    if let Some(best) = space.choices().first() {
        space.descend(best, &[]);
    }
    space.ranked().into_iter().map(|(params, guess)| guess.estimate(params)).collect()
}

/// Puts a schedule to the passes. Unless `stages` is fixed, a ring is first cut down to what fits, and
/// hints for the cache are dropped where there turns out to be no bulk copy to take them.
pub fn fit(
    hardware: &Hardware,
    kernel: &KernelSpec,
    schedule: &Schedule,
    fixed: &[(String, u32)],
) -> Result<Schedule, Error> {
    fit_or_blame(hardware, kernel, schedule, fixed).map_err(|(error, _)| error)
}

/// An error comes with the fields that are to blame, if any are.
fn fit_or_blame(
    hardware: &Hardware,
    kernel: &KernelSpec,
    schedule: &Schedule,
    fixed: &[(String, u32)],
) -> Result<Schedule, (Error, &'static [&'static str])> {
    let ir =
        kernel.check_pins(schedule).and_then(|()| kernel.specialize(&schedule.params)).map_err(|it| (it, &[][..]))?;
    let refused = |refusal: Refusal| (kernel.refused(schedule, &refusal), refusal.fields);
    let prepared = tilewright_passes::prepare(ir, &hardware.target, schedule);
    let mut prepared = prepared.map_err(refused)?;
    if let Some(gpu) = hardware.target.gpu() {
        let is_free = |field: &str| is_free(fixed, field);
        let mut most = tilewright_passes::most_stages(&prepared, gpu);
        if most.is_err() && is_free("prefetch") && is_free("stream") && schedule.prefetch + schedule.stream > 0 {
            (prepared.schedule.prefetch, prepared.schedule.stream) = (0, 0);
            most = tilewright_passes::most_stages(&prepared, gpu);
        }
        if schedule.stages > 1 && is_free("stages") {
            prepared.schedule.stages = prepared.schedule.stages.min(most.map_err(refused)?);
        }
        tilewright_passes::schedule(&prepared, gpu).map_err(refused)?;
    }
    Ok(prepared.schedule)
}

/// The seconds that one schedule is expected to take, if the model covers it.
pub fn estimate(hardware: &Hardware, kernel: &KernelSpec, schedule: &Schedule) -> Option<f64> {
    let profile = Profile::of(kernel.specialize(&schedule.params).ok()?, &kernel.hints, &schedule.params);
    space::seconds(hardware, &profile, schedule)
}

/// How many tiles a kernel has with these parameters, and about how many operations each takes on one core.
pub fn workload(kernel: &KernelSpec, params: &BTreeMap<String, u32>) -> Result<(f64, f64), Error> {
    let profile = Profile::of(kernel.specialize(params)?, &kernel.hints, params);
    let profile = profile.as_written();
    let bytes: f64 = profile.accesses.iter().map(|access| access.bytes * access.runs).sum();
    Ok((profile.tiles(), 1.0 + profile.products() / 4.0 + profile.looped_work + profile.straight_work + bytes))
}
