//! Plans and prices every setting of the knobs, for one choice of a kernel's parameters.

use crate::knobs::{self, Family, Knobs};
use crate::price::{Planned, cpu};
use crate::{Chip, Estimate, Hints, Params, Profile};
use rustc_hash::FxHashSet;
use tilewright_ir::{Few, Kernel, Op};
use tilewright_passes::plan::Place;
use tilewright_passes::{Gpu, KernelPlan, Machine, Planner, Quirk, Schedule, legalize};

/// A schedule must gain this share for each knob that it moves from its plainest value. Token counts that are near
/// each other then mostly get one schedule, and so share a binary.
const RELUCTANCE: f64 = 0.004;

/// A schedule that has a plan, and has not been put to the passes.
pub struct Guess {
    /// With no parameters: a search makes thousands of guesses and takes a few, and copying them costs more than a guess.
    knobs: Schedule,
    seconds: f64,
    pub pressure: f64,
    /// What it is ranked by.
    pub(crate) score: f64,
    pub(crate) family: Family,
    /// The operands that are stored to shared memory, and the loads that find no room there.
    detours: usize,
    /// Whether more than two dots compute both their operands, or one has 32-bit operands. Either needs a short K.
    pub(crate) is_heavy: bool,
    /// Whether a chain of dots has mostly padding in an operand, as attention has with few queries. Swapping the operands avoids
    /// that, and may be worth a detour.
    pub(crate) is_padded_chain: bool,
}

impl Guess {
    pub fn estimate(&self, params: &Params) -> Estimate {
        let schedule = Schedule { params: params.clone(), ..self.knobs.clone() };
        Estimate { schedule, seconds: self.seconds, pressure: self.pressure }
    }

    /// Whether it has matrix instructions, and no operand makes a detour and nothing spills.
    pub(crate) fn is_smooth(&self) -> bool {
        self.family != Family::Plain && self.detours == 0 && self.pressure <= 1.0
    }

    fn of(planned @ Planned { plan, profile, .. }: Planned, family: Family) -> Option<Guess> {
        let seconds = planned.time().map(|time| time * 1e-9).filter(|seconds| seconds.is_finite())?;
        let is_computed = |place: &Place| !matches!(place, Place::Staged { .. });
        Some(Guess {
            knobs: plan.schedule.clone(),
            seconds,
            pressure: f64::from(plan.registers.needed) / f64::from(plan.registers.limit),
            score: seconds,
            family,
            detours: detours(plan),
            is_heavy: plan.dots.iter().filter(|dot| dot.operands.iter().all(is_computed)).count() > 2
                || plan.dots.iter().flat_map(|dot| &dot.tiling).any(|tiling| tiling.mma.operand.bits() == 32),
            is_padded_chain: planned.is_chained() && profile.loads().any(|load| load.feeds_dot && load.filled <= 0.25),
        })
    }
}

fn detours(plan: &KernelPlan) -> usize {
    plan.unstaged
        + plan.dots.iter().flat_map(|dot| dot.operands).filter(|it| matches!(it, Place::Stored { .. })).count()
}

/// What one schedule of a simplified kernel is expected to take, if it has a plan that is worth having.
pub fn estimate(chip: Chip, mut kernel: Kernel, hints: &Hints, schedule: &Schedule) -> Option<Estimate> {
    let gpu = match &chip.target.machine {
        Machine::Gpu(gpu) => &*gpu.under(schedule),
        Machine::Cpu(machine) => {
            let seconds = cpu::time(chip, machine, &Profile::of(&kernel, hints, &schedule.params), schedule) * 1e-9;
            return Some(Estimate { schedule: schedule.clone(), seconds, pressure: 0.0 });
        }
    };
    let mut allowed = schedule.clone();
    Quirk::triggered(&kernel, gpu).iter().for_each(|quirk| quirk.constrain(&mut allowed));
    tilewright_passes::Context::new(gpu, &allowed).ok()?;
    legalize(&mut kernel, gpu, std::slice::from_ref(&allowed), &mut |_, _| {});
    let (profile, plan) =
        (&Profile::of(&kernel, hints, &schedule.params), &Planner::new(&kernel, gpu).plan_deepest(&allowed).ok()?);
    Some(Guess::of(Planned { chip, gpu, profile, plan }, Family::Plain)?.estimate(&schedule.params))
}

pub struct Guesser<'a> {
    pub chip: Chip<'a>,
    pub hints: &'a Hints,
    pub fixed: &'a [(String, u32)],
    /// The ways to run dots that are tried.
    pub families: Few<Family>,
    /// Whether plans are kept in which operands make detours, or that give no dot a matrix instruction.
    pub is_lenient: bool,
}

impl<'a> Guesser<'a> {
    pub fn new(chip: Chip<'a>, hints: &'a Hints, fixed: &'a [(String, u32)]) -> Guesser<'a> {
        let family = |gpu: &Gpu| match gpu.specializes_warps && pinned(fixed, "mma_sync", &[0]) == [0] {
            true if gpu.has_async_mma() => Family::Specialized,
            true => Family::Fed,
            false => Family::Pipelined,
        };
        Guesser { chip, hints, fixed, families: chip.target.gpu().map(family).into_iter().collect(), is_lenient: true }
    }

    /// Adds the software pipeline of a target that also has a producer, and makes it lenient. Says whether
    /// either is new.
    pub fn widen(&mut self) -> bool {
        let is_new = matches!(self.families[..], [Family::Specialized | Family::Fed])
            && pinned(self.fixed, "mma_sync", &[1]) == [1];
        self.families.extend(is_new.then_some(Family::Pipelined));
        !std::mem::replace(&mut self.is_lenient, true) || is_new
    }

    /// The best first. `moved` of the parameters are not at their first value.
    pub fn guesses(&self, kernel: &Kernel, params: &Params, moved: usize) -> Vec<Guess> {
        let mut guesses = Vec::new();
        match &self.chip.target.machine {
            Machine::Cpu(machine) => {
                let profile = Profile::of(kernel, self.hints, params);
                self.settings(knobs::for_cpu(&profile), moved, &mut guesses, |knobs| {
                    let (seconds, family) = (cpu::time(self.chip, machine, &profile, knobs) * 1e-9, Family::Plain);
                    Ok(Guess {
                        knobs: knobs.clone(),
                        seconds,
                        pressure: 0.0,
                        score: seconds,
                        family,
                        detours: 0,
                        is_heavy: false,
                        is_padded_chain: false,
                    })
                });
            }
            Machine::Gpu(gpu) => {
                let has_dot = kernel.ops(kernel.body).any(|op| matches!(op, Op::Dot { .. }));
                for &family in self.families.iter().filter(|_| has_dot) {
                    guesses.extend(self.on_gpu(kernel.clone(), gpu, family, params, moved));
                }
                if guesses.is_empty() && (self.is_lenient || !has_dot) {
                    guesses = self.on_gpu(kernel.clone(), gpu, Family::Plain, params, moved);
                }
            }
        }
        guesses.sort_by(|a, b| a.score.total_cmp(&b.score));
        guesses
    }

    fn on_gpu(&self, mut kernel: Kernel, gpu: &Gpu, family: Family, params: &Params, moved: usize) -> Vec<Guess> {
        let gpu = &*gpu.under(&Schedule { mma_sync: (family == Family::Pipelined).into(), ..Schedule::default() });
        let (quirks, mut guesses) = (Quirk::triggered(&kernel, gpu), Vec::new());
        let plainest = [0, 1].map(|swap| Schedule { warps: gpu.mma[0].warps, swap, ..Schedule::default() });
        legalize(&mut kernel, gpu, if family == Family::Plain { &[] } else { &plainest }, &mut |_, _| {});
        let (profile, planner) = (&Profile::of(&kernel, self.hints, params), Planner::new(&kernel, gpu));
        let mut seen = FxHashSet::default();
        self.settings(family.knobs(self.chip, gpu, profile), moved, &mut guesses, |knobs| {
            let mut knobs = knobs.clone();
            quirks.iter().for_each(|quirk| quirk.constrain(&mut knobs));
            let plan = if self.is_free("stages") { planner.plan_deepest(&knobs) } else { planner.plan(&knobs) };
            let mut plan = plan.map_err(|refusal| refusal.fields)?;
            if family != Family::Plain && plan.dots.iter().all(|dot| dot.tiling.is_err()) {
                return Err(&["warps", "swap", "across"][..]);
            } else if !self.is_lenient && detours(&plan) > 0 {
                return Err(if plan.unstaged > 0 { &[] } else { &["warps", "swap", "across"] });
            } else if !self.is_sensible(&plan) || !seen.insert(plan.schedule.clone()) {
                return Err(&[]);
            }
            for (name, value) in knobs::following(Planned { chip: self.chip, gpu, profile, plan: &plan }) {
                if value > 0 && self.is_free(name) {
                    plan.schedule.set(name, value).expect("it is a knob");
                }
            }
            Guess::of(Planned { chip: self.chip, gpu, profile, plan: &plan }, family).ok_or(&[])
        });
        // The other `swap` does all the same, and spares an operand its trip through shared memory.
        let fewest = guesses.iter().map(|guess| guess.detours).min();
        guesses.retain(|guess| Some(guess.detours) == fewest);
        guesses
    }

    /// An instruction that reads registers which the next step decodes into cannot be left running.
    fn is_sensible(&self, plan: &KernelPlan) -> bool {
        let computes = plan
            .dots
            .iter()
            .any(|dot| !dot.is_late && dot.operands.iter().any(|it| !matches!(it, Place::Staged { .. })));
        plan.schedule.lag == 0 || !computes || !self.is_free("lag")
    }

    fn is_free(&self, field: &str) -> bool {
        !self.fixed.iter().any(|(name, _)| name.eq_ignore_ascii_case(field))
    }

    /// Adds a guess for each setting of the knobs that has one. `guess` may blame some fields, whose values are then tried no more.
    fn settings(
        &self,
        knobs: Knobs,
        moved: usize,
        guesses: &mut Vec<Guess>,
        mut guess: impl FnMut(&Schedule) -> Result<Guess, Fields>,
    ) {
        let knobs: Knobs = knobs.into_iter().map(|(name, values)| (name, pinned(self.fixed, name, &values))).collect();
        let mut schedule = Schedule::default();
        // A fixed field that this schedule lacks is a parameter.
        self.fixed.iter().for_each(|(name, value)| _ = schedule.set(name, *value));
        // A setting has a byte for each knob, with the place of its value.
        let mut blamed = Vec::<[u128; 2]>::new();
        let mut current = u128::MAX;
        for mut number in 0..knobs.iter().map(|(_, values)| values.len()).product() {
            let mut picks = [0; 16];
            for (pick, (_, values)) in picks.iter_mut().zip(&knobs) {
                (*pick, number) = ((number % values.len()) as u8, number / values.len());
            }
            let setting = u128::from_le_bytes(picks);
            if blamed.iter().any(|&[mask, values]| setting & mask == values) {
                continue;
            }
            for (((name, values), pick), before) in knobs.iter().zip(picks).zip(current.to_le_bytes()) {
                if pick != before {
                    schedule.set(name, values[usize::from(pick)]).expect("it is a knob");
                }
            }
            current = setting;
            if schedule.cluster == 1 && schedule.cluster_axis > 0 && self.is_free("cluster_axis") {
                continue;
            }
            match guess(&schedule) {
                Ok(guess) => {
                    let moved = moved + picks.iter().filter(|&&pick| pick > 0).count();
                    guesses.push(Guess { score: guess.seconds * (1.0 + RELUCTANCE * moved as f64), ..guess });
                }
                Err([]) => {}
                Err(fields) => {
                    let bytes = (0..).zip(&knobs).filter(|(_, (name, _))| fields.contains(name));
                    let mask = bytes.fold(0, |mask, (place, _)| mask | 0xff << (8 * place));
                    blamed.push([mask, setting & mask]);
                }
            }
        }
    }
}

type Fields = &'static [&'static str];

/// `values`, or the one that the field is fixed at.
pub fn pinned(fixed: &[(String, u32)], name: &str, values: &[u32]) -> Vec<u32> {
    let pin = fixed.iter().rev().find(|(field, _)| field.eq_ignore_ascii_case(name));
    pin.map_or_else(|| values.to_vec(), |&(_, value)| vec![value])
}
