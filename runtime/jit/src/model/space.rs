//! The schedules of one kernel: the values of its parameters, and for each choice of those the settings of the knobs.

use super::profile::Profile;
use super::{Estimate, Params, cpu, gpu, skewed, staged};
use crate::{Error, Hardware, KernelSpec};
use rayon::prelude::*;
use std::collections::BTreeMap;
use tilewright_passes::{Gpu, Machine, Schedule};

/// A schedule must gain this share for each knob that it moves from its plainest value. Token counts that are near
/// each other then mostly get one schedule, and so share a binary.
const RELUCTANCE: f64 = 0.004;
/// The size that is tried first, to see what kind of kernel this is.
const PROBE: u32 = 64;

/// A schedule that has not been put to the passes. Its ring may be deeper than fits.
pub struct Guess {
    /// With no parameters: a search makes thousands of guesses and takes a few, and copying them costs more than a guess.
    knobs: Schedule,
    seconds: f64,
    /// What it is ranked by.
    score: f64,
}

impl Guess {
    pub fn estimate(&self, params: &Params) -> Estimate {
        Estimate { schedule: Schedule { params: params.clone(), ..self.knobs.clone() }, seconds: self.seconds }
    }

    pub fn has_warps_of(&self, other: &Schedule) -> bool {
        [other.warps, other.across] == [self.knobs.warps, self.knobs.across]
    }
}

pub struct Space<'a> {
    hardware: &'a Hardware,
    kernel: &'a KernelSpec,
    fixed: &'a [(String, u32)],
    /// Each parameter with its values, the most natural first.
    params: Vec<(String, Vec<u32>)>,
    /// The guesses for each choice of parameters that has been looked at, the best first.
    seen: BTreeMap<Params, Vec<Guess>>,
    /// The target as `mma_sync=1` uses it, if such schedules are guessed too. They are where `wgmma` suits the kernel badly.
    warp_level: Option<Gpu>,
}

impl<'a> Space<'a> {
    pub fn new(hardware: &'a Hardware, kernel: &'a KernelSpec, fixed: &'a [(String, u32)]) -> Space<'a> {
        let params = kernel.params();
        let mut space = Space { hardware, kernel, fixed, params, seen: BTreeMap::new(), warp_level: None };
        let mut first = space.natural();
        first.iter_mut().for_each(|(name, value)| *value = pinned(fixed, name, &[*value])[0]);
        let probe = space.profile(&first).or_else(|_| space.profile(&space.natural())).ok();
        if let Some(gpu) = hardware.target.gpu().filter(|gpu| !gpu.warp_mma.is_empty()) {
            let is_ill_suited = |probe: &Profile| {
                !probe.dots.is_empty()
                    && (probe.computes_many_operands() || space.specialized_guesses(gpu, &first, probe).is_empty())
            };
            let is_wanted = pinned(fixed, "mma_sync", &[probe.as_ref().is_some_and(is_ill_suited).into()]) == [1];
            space.warp_level =
                is_wanted.then(|| gpu.under(&Schedule { mma_sync: 1, ..Schedule::default() }).into_owned());
        }
        let gpu = space.warp_level.as_ref().or(hardware.target.gpu());
        for (name, values) in &mut space.params {
            *values =
                pinned(fixed, name, if values.is_empty() { tile_sizes(gpu, probe.as_ref(), name) } else { values });
        }
        space
    }

    /// The first value of each parameter.
    pub fn natural(&self) -> Params {
        let first = |(name, values): &(String, Vec<u32>)| (name.clone(), values.first().copied().unwrap_or(PROBE));
        self.params.iter().map(first).collect()
    }

    pub fn with_fixed(&self, mut schedule: Schedule) -> Result<Schedule, Error> {
        for (name, value) in self.fixed {
            schedule.set(name, *value).map_err(|refusal| Error::Refused(refusal.reason))?;
        }
        Ok(schedule)
    }

    fn profile(&self, params: &Params) -> Result<Profile, Error> {
        Ok(Profile::of(self.kernel.specialize(params)?, &self.kernel.hints, params))
    }

    /// Looks at those choices of parameters that are new, on all cores.
    fn visit(&mut self, choices: &[Params]) {
        let new = choices.par_iter().filter(|params| !self.seen.contains_key(*params));
        let look = |params: &Params| self.profile(params).map(|profile| self.guesses(params, &profile));
        let found: Vec<_> = new.map(|params| (params.clone(), look(params).unwrap_or_default())).collect();
        self.seen.extend(found);
    }

    /// The score of the best guess for a choice that has been visited.
    fn score(&self, params: &Params) -> f64 {
        self.seen[params].first().map_or(f64::INFINITY, |guess| guess.score)
    }

    /// Looks at every choice of as many parameters as give at most `limit` choices, those with most values first.
    /// The others keep their first value.
    pub fn scan(&mut self, limit: usize) {
        let mut params = self.params.clone();
        params.sort_by_key(|(_, values)| std::cmp::Reverse(values.len()));
        let mut choices = vec![self.natural()];
        for (name, values) in &params {
            let values = if choices.len() == 1 { &values[..values.len().min(limit)] } else { values };
            if choices.len() * values.len() <= limit {
                choices =
                    choices.iter().flat_map(|choice| values.iter().map(|&value| with(choice, name, value))).collect();
            }
        }
        self.visit(&choices);
    }

    /// Improves on `start` one parameter at a time, leaving those in `held` alone.
    pub fn descend(&mut self, start: &Params, held: &[String]) {
        let mut best = start.clone();
        self.visit(std::slice::from_ref(start));
        for (name, values) in self.params.clone().into_iter().filter(|(name, _)| !held.contains(name)) {
            let choices: Vec<_> = values.iter().map(|&value| with(&best, &name, value)).collect();
            self.visit(&choices);
            for next in choices {
                if self.score(&next) < self.score(&best) {
                    best = next;
                }
            }
        }
    }

    /// Schedules with no pipeline, for a kernel that the model has no guess for: the first value of each parameter, then
    /// the least, with every number of warps.
    pub fn sweep(&self, has_warp_mma: bool) -> Vec<Schedule> {
        let least = self.params.iter().filter_map(|(name, values)| Some((name.clone(), *values.iter().min()?)));
        let mut all = Vec::new();
        for params in [self.natural(), least.collect()] {
            for mma_sync in (0..=u32::from(has_warp_mma)).rev() {
                let counts = if self.hardware.target.gpu().is_some() { &[8, 16, 32, 4, 2, 1][..] } else { &[4] };
                let plain = |&warps| Schedule { params: params.clone(), warps, mma_sync, ..Schedule::default() };
                all.extend(counts.iter().filter_map(|warps| self.with_fixed(plain(warps)).ok()));
            }
        }
        all.into_iter().fold(Vec::new(), |mut distinct, schedule| {
            distinct.extend((!distinct.contains(&schedule)).then_some(schedule));
            distinct
        })
    }

    /// All guesses so far, the best first.
    pub fn ranked(&self) -> Vec<(&Params, &Guess)> {
        let all = self.seen.iter().flat_map(|(params, guesses)| guesses.iter().map(move |guess| (params, guess)));
        let mut all: Vec<_> = all.collect();
        all.sort_by(|a, b| a.1.score.total_cmp(&b.1.score));
        all
    }

    /// The choices so far that have a guess, the best first.
    pub fn choices(&self) -> Vec<Params> {
        let mut all: Vec<_> =
            self.seen.iter().filter_map(|(params, guesses)| Some((params, guesses.first()?))).collect();
        all.sort_by(|a, b| a.1.score.total_cmp(&b.1.score));
        all.into_iter().map(|(params, _)| params.clone()).collect()
    }

    fn guesses(&self, params: &Params, profile: &Profile) -> Vec<Guess> {
        let Some(gpu) = self.hardware.target.gpu() else {
            return self.settings(params, profile, cpu::knobs(profile.as_written()));
        };
        let mut guesses = self.specialized_guesses(gpu, params, profile);
        let pipelined = if gpu.specializes_warps { self.warp_level.as_ref() } else { Some(gpu) };
        if let Some(gpu) = pipelined.filter(|gpu| skewed::suits(gpu, profile)) {
            guesses.extend(self.settings(params, profile, skewed::knobs(gpu, profile)));
            guesses.sort_by(|a, b| a.score.total_cmp(&b.score));
        }
        if guesses.is_empty() { self.settings(params, profile, gpu::knobs(gpu)) } else { guesses }
    }

    /// Those with producer warps.
    fn specialized_guesses(&self, gpu: &Gpu, params: &Params, profile: &Profile) -> Vec<Guess> {
        let mma =
            staged::mma(gpu, profile).filter(|_| gpu.specializes_warps && pinned(self.fixed, "mma_sync", &[0]) == [0]);
        mma.map_or(Vec::new(), |mma| self.settings(params, profile, staged::knobs(self.hardware, gpu, mma, profile)))
    }

    /// A guess for each possible setting of the knobs, the best first.
    fn settings(&self, params: &Params, profile: &Profile, knobs: Vec<(&str, Vec<u32>)>) -> Vec<Guess> {
        let knobs: Vec<_> = knobs.into_iter().map(|(name, values)| (name, pinned(self.fixed, name, &values))).collect();
        let moved = self
            .params
            .iter()
            .filter(|(name, values)| values.first().is_some_and(|first| params[name] != *first))
            .count();
        let plain = Schedule { params: params.clone(), ..Schedule::default() };
        let Ok(mut schedule) = self.with_fixed(plain) else { return Vec::new() };
        schedule.params.clear();
        let mut guesses = Vec::new();
        for mut setting in 0..knobs.iter().map(|(_, values)| values.len()).product() {
            // As on an odometer, a knob turns only when all before it have come round.
            let (mut moved, mut turns) = (moved, true);
            for (name, values) in &knobs {
                let pick = setting % values.len();
                (setting, moved) = (setting / values.len(), moved + usize::from(pick > 0));
                if turns {
                    schedule.set(name, values[pick]).expect("the models name only knobs");
                }
                turns &= pick == 0;
            }
            if let Some(seconds) = seconds(self.hardware, profile, &schedule) {
                let score = seconds * (1.0 + RELUCTANCE * moved as f64);
                guesses.push(Guess { knobs: schedule.clone(), seconds, score });
            }
        }
        guesses.sort_by(|a, b| a.score.total_cmp(&b.score));
        guesses
    }
}

/// The estimated time, or `None` for a schedule that is not worth putting to the passes.
pub fn seconds(hardware: &Hardware, profile: &Profile, schedule: &Schedule) -> Option<f64> {
    let nanoseconds = match &hardware.target.machine {
        Machine::Cpu(cpu) => cpu::time(hardware, cpu, profile.as_written(), schedule),
        Machine::Gpu(gpu) => {
            let gpu = &*gpu.under(schedule);
            let staged = match gpu.specializes_warps {
                true => staged::mma(gpu, profile).and_then(|mma| staged::time(hardware, gpu, mma, profile, schedule)),
                false if profile.dots.is_empty() => None,
                false => skewed::time(hardware, gpu, profile, schedule),
            };
            staged.or_else(|| gpu::time(hardware, gpu, profile.as_written(), schedule))?
        }
    };
    Some(nanoseconds * 1e-9).filter(|seconds| seconds.is_finite())
}

/// The values of a tile size that the kernel declares none for.
fn tile_sizes(gpu: Option<&Gpu>, probe: Option<&Profile>, name: &str) -> &'static [u32] {
    let has_dot = probe.is_none_or(|probe| !probe.dots.is_empty());
    let suits =
        |gpu: &Gpu, probe| if gpu.specializes_warps { staged::suits(gpu, probe) } else { skewed::suits(gpu, probe) };
    match (gpu, has_dot, name) {
        (Some(gpu), true, _) if probe.is_some_and(|probe| !suits(gpu, probe)) => &[16, 8, 32, 64],
        (Some(gpu), true, "BM" | "BN") if !gpu.specializes_warps => &[64, 128, 16, 32, 256],
        (Some(gpu), true, _) if !gpu.specializes_warps && probe.is_some_and(Profile::computes_many_operands) => {
            &[32, 16, 64, 128]
        }
        (Some(gpu), true, _) if !gpu.specializes_warps => &[64, 32, 128, 256],
        (Some(_), true, "BM") => &[64, 128, 16, 8, 32, 48, 80, 96, 144, 192, 256],
        (Some(_), true, "BN") => &[64, 128, 256, 16, 32, 48, 96, 112, 160, 192],
        (Some(_), true, _) => &[128, 64, 256],
        (None, true, "BM") => &[64, 1, 2, 4, 8, 16, 32, 128, 256],
        (None, true, "BN") => &[64, 32, 128, 256],
        (None, true, _) => &[512, 64, 128, 256, 768, 1024, 2048, 4096],
        (_, false, "BM") => &[1, 4, 16, 64],
        (_, false, _) => &[256, 16, 64, 1024, 4096],
    }
}

/// `values`, or the one that the field is fixed at.
fn pinned(fixed: &[(String, u32)], name: &str, values: &[u32]) -> Vec<u32> {
    let pin = fixed.iter().rev().find(|(field, _)| field.eq_ignore_ascii_case(name));
    pin.map_or_else(|| values.to_vec(), |&(_, value)| vec![value])
}

fn with(params: &Params, name: &str, value: u32) -> Params {
    let mut params = params.clone();
    params.insert(name.to_owned(), value);
    params
}
