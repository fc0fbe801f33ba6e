//! Gives each kernel of an op its schedule.
//!
//! Whatever the user or a table states is honoured or is an error. Only the model's guesses fall back, to its next.

use crate::error::Result;
use crate::model::{self, Estimate};
use crate::notes::lock;
use crate::store::Key;
use crate::tables::Entry;
use crate::{Built, Choice, Chosen, Error, Jit, Origin, Report, Work};
use rayon::prelude::*;
use std::collections::{BTreeMap, BTreeSet};
use tilewright_passes::{Quirk, Schedule};

pub(crate) const KIND: &str = "choices";
/// How many times as long a kernel takes whose matrix instructions the assembler has serialised.
const SERIALIZED: f64 = 2.0;
/// However much a kernel spills, those that need this share of the registers less are still tried.
const MOST_EXCESS: f64 = 0.15;

/// Before a small spill is accepted, so many schedules that were passed over for being like one that spilled are built after all.
const RETRIALS: u32 = 3;

/// What is cached of a choice, for each kernel.
pub(crate) type Decision = Vec<(Schedule, Origin)>;

type Fields = Vec<(String, u32)>;

/// A decision, and the kernels that it was checked by building.
type Outcome = (Decision, Vec<Built>);

impl Jit {
    /// Schedules and builds an op's kernels, in order.
    pub fn choose(&self, work: &Work, choice: &Choice) -> Result<Vec<Chosen>> {
        if let Some(bundle) = &self.bundle {
            return bundle.choose(self, work);
        }
        let mut entry = None;
        let (decision, built) = match choice {
            Choice::Exact(schedules) => {
                let canonical = work.kernels.iter().zip(schedules).map(|(kernel, schedule)| kernel.canonical(schedule));
                work.check(schedules)?;
                self.realize(work, canonical.map(|schedule| Ok((schedule?, Origin::Flag))).collect::<Result<_>>()?)?
            }
            Choice::Model => self.recall(work, &[], None)?,
            Choice::Best | Choice::Flag(_) => {
                entry = self.tables().find(work, &self.notes)?;
                self.recall(work, if let Choice::Flag(fields) = choice { fields } else { &[] }, entry)?
            }
        };
        let chosen = work.kernels.iter().zip(decision).zip(built).map(|((kernel, (schedule, origin)), built)| {
            let (name, cache) = (kernel.name.clone(), built.cache);
            let table = entry.filter(|_| origin == Origin::Table).map(|entry| entry.table.clone());
            let quirks = built.plan().quirks.clone();
            let schedule = self.overridden(&name, schedule, choice, &quirks);
            let remarks = built.plan().remarks.clone();
            for remark in remarks.iter().filter(|remark| remark.is_serious && work.key.is_file()) {
                self.notes.add(kernel.remarked(remark));
            }
            Chosen { report: Report { name, schedule, schedule_from: origin, cache, quirks, remarks }, built, table }
        });
        Ok(chosen.collect())
    }

    /// The schedule that a kernel really has. Where a quirk has set a field against the user or a table, a note says so.
    fn overridden(&self, kernel: &str, mut schedule: Schedule, choice: &Choice, quirks: &[Quirk]) -> Schedule {
        for quirk in quirks {
            let mut asked = schedule.clone();
            for (name, value) in if let Choice::Flag(fields) = choice { &fields[..] } else { &[] } {
                // A field that this kernel lacks is another's.
                asked.set(name, *value).ok();
            }
            let mut allowed = asked.clone();
            quirk.constrain(&mut allowed);
            quirk.constrain(&mut schedule);
            for ((name, asked), (_, allowed)) in
                asked.fields().into_iter().zip(allowed.fields()).filter(|(a, b)| a != b)
            {
                self.notes.add(format!(
                    "kernel `{kernel}` has {name}={allowed}, not {asked}, because of the quirk `{quirk}`: {}. \
                     `--no-quirk {quirk}` switches it off",
                    quirk.reason()
                ));
            }
        }
        schedule
    }

    fn realize(&self, work: &Work, decision: Decision) -> Result<Outcome> {
        let schedules: Vec<_> = decision.iter().map(|(schedule, _)| schedule.clone()).collect();
        work.check(&schedules)?;
        let built = self.build_all(&work.kernels.iter().zip(&schedules).collect::<Vec<_>>());
        Ok((decision, built.into_iter().collect::<Result<_>>()?))
    }

    /// [`Jit::decide`], which specialises each kernel many times, through the cache.
    fn recall(&self, work: &Work, flag: &[(String, u32)], entry: Option<&Entry>) -> Result<Outcome> {
        let hardware = self.hardware();
        let kernels: Vec<_> =
            work.kernels.iter().map(|kernel| (kernel.identity(), &kernel.hints, &kernel.pinned)).collect();
        let device = (self.device().is_some_and(|device| device.interprets()), hardware.processors, hardware.l2_bytes);
        let question = (device, kernels, &work.shared, flag, entry.map(|entry| &entry.row.schedules));
        let key = Key::of(&[&self.toolchain, env!("TILEWRIGHT_JIT_SOURCES"), &format!("{question:?}")]);

        let is_placed = work.kernels.iter().any(|kernel| !kernel.bindings.placements.is_empty());
        let remembered = lock(&self.decisions).get(&key).cloned();
        let outcome = match remembered.or_else(|| Some(self.store.as_ref()?.read(KIND, key)?.0)) {
            Some(decision) => self.realize(work, decision)?,
            None => match (self.decide(work, flag, entry), entry) {
                // The row was right for the kernels that it was measured with, and an upgrade must not break a run.
                (Err(error), Some(entry)) if error.is_bad_input() && entry.row.has_other_source(work) && !is_placed => {
                    let outcome = self.recall(work, flag, None)?;
                    self.tables().pass_over_outdated(entry, &self.notes)?;
                    return Ok(outcome);
                }
                // A row serves all alignments and strides, but its schedule may need those that it was measured with.
                (Err(Error::Refused(_)), Some(_))
                    if is_placed || work.kernels.iter().any(|it| !it.bindings.multiples.is_empty()) =>
                {
                    let outcome = self.recall(work, flag, None)?;
                    self.notes.add(format!(
                        "the row for `{}` does not suit this alignment or these strides, so the cost model is used",
                        work.key
                    ));
                    return Ok(outcome);
                }
                (outcome, _) => outcome.inspect(|(decision, _)| self.save(KIND, key, decision, &[]))?,
            },
        };
        lock(&self.decisions).insert(key, outcome.0.clone());
        Ok(outcome)
    }

    fn decide(&self, work: &Work, flag: &[(String, u32)], entry: Option<&Entry>) -> Result<Outcome> {
        let fixed = distribute(work, flag)?;
        let Some(entry) = entry else { return self.complete(work, &fixed, vec![None; fixed.len()]) };
        let blame = |error: Error| if error.is_bad_input() { error.within(entry.place()) } else { error };
        let stated = entry.row.schedules_of(work).map_err(blame)?;

        let mut overridden = stated.clone();
        for (schedule, fields) in
            overridden.iter_mut().zip(&fixed).filter_map(|(it, fields)| Some((it.as_mut()?, fields)))
        {
            let set = fields.iter().try_for_each(|(name, value)| schedule.set(name, *value));
            set.map_err(|refusal| Error::Input(refusal.reason))?;
        }
        match self.complete(work, &fixed, overridden) {
            Err(error) if error.is_bad_input() && !flag.is_empty() => {
                let untouched = stated.into_iter().zip(&fixed).map(|(it, fields)| it.filter(|_| fields.is_empty()));
                self.complete(work, &fixed, untouched.collect())
            }
            outcome => outcome.map_err(blame),
        }
    }

    /// Takes from the model each schedule that is not `stated`: the fastest set that agrees on the shared parameters
    /// and builds.
    fn complete(&self, work: &Work, fixed: &[Fields], stated: Vec<Option<Schedule>>) -> Result<Outcome> {
        let settled: Fields = stated.iter().flatten().flat_map(|schedule| schedule.params.clone()).collect();
        let fields = |index: usize| {
            let shared = work.kernels[index].params().into_iter().filter(|(name, _)| work.shared.contains(name));
            let shared = shared.filter_map(|(name, _)| settled.iter().find(|(settled, _)| *settled == name).cloned());
            fixed[index].iter().cloned().chain(shared).collect::<Fields>()
        };
        let list = |index: usize| {
            let kernel = &work.kernels[index];
            if let Some(schedule) = &stated[index] {
                kernel.check_pins(schedule)?;
                return Ok(vec![Estimate { schedule: schedule.clone(), ..Estimate::default() }]);
            }
            model::rank(self.hardware(), kernel, &fields(index), &work.shared)
        };
        let lists: Vec<_> = (0..stated.len()).into_par_iter().map(list).collect();
        let mut lists = lists.into_iter().collect::<Result<Vec<_>>>()?;

        let (mut refusal, mut missed, mut lossy, mut widened) =
            (None, BTreeMap::new(), BTreeSet::new(), BTreeSet::new());
        // The model's own times for the schedules that are only suspected of spilling, and how many more of them will be tried.
        let (mut suspects, mut retrials, mut appealed) = (BTreeMap::new(), RETRIALS, BTreeSet::new());
        while let Some(picks) = fastest(&lists, &work.shared) {
            let schedules: Vec<_> = lists.iter().zip(&picks).map(|(list, &pick)| list[pick].schedule.clone()).collect();
            let results = self.build_all(&work.kernels.iter().zip(&schedules).collect::<Vec<_>>());
            let mut built = Vec::new();
            for (index, result) in results.into_iter().enumerate() {
                let (list, key) = (&mut lists[index], (index, schedules[index].clone()));
                // The model's time already allows for a spill that it expects.
                let pressure = list[picks[index]].pressure;
                let loss = result.as_ref().ok().filter(|_| stated[index].is_none() && pressure <= 1.0).and_then(loss);
                // What an earlier round compiled is still a miss.
                let result = result.map(|kernel| missed.entry(key.clone()).or_insert(kernel).clone());
                let (slowdown, excess) = match (result, loss) {
                    (Ok(_), Some(loss)) if !lossy.contains(&key) => loss,
                    (Ok(_), Some((_, excess)))
                        if excess < MOST_EXCESS && retrials > 0 && acquit(list, index, &mut suspects, picks[index]) =>
                    {
                        retrials -= 1;
                        continue;
                    }
                    // One schedule's spill can be its own, so the best that was passed over for it gets a chance too.
                    (Ok(_), None) if !appealed.contains(&index) && acquit(list, index, &mut suspects, picks[index]) => {
                        appealed.insert(index);
                        continue;
                    }
                    (Ok(kernel), _) => {
                        built.push(kernel);
                        continue;
                    }
                    (Err(error @ Error::Refused(_)), _) if stated[index].is_none() => {
                        refusal.get_or_insert(error);
                        list.remove(picks[index]);
                        (1.0, 0.0)
                    }
                    (Err(error), _) => return Err(error),
                };
                // Those that need about as many registers would most likely fare the same, so lighter ones get their chance.
                let is_open =
                    |it: &Estimate| it.schedule == key.1 || !missed.contains_key(&(index, it.schedule.clone()));
                if widened.insert(index) {
                    let lighter = model::lighter(self.hardware(), &work.kernels[index], &fields(index), pressure);
                    list.extend(lighter.into_iter().filter(|it| !list.contains(it)).collect::<Vec<_>>());
                }
                // A small spill says little about other numbers of warps, which have other layouts.
                let is_alike = |it: &Estimate| it.schedule.warps == key.1.warps || excess >= MOST_EXCESS;
                for it in list.iter_mut().filter(|it| it.pressure >= pressure - excess && is_alike(it) && is_open(it)) {
                    suspects.entry((index, it.schedule.clone())).or_insert(it.seconds);
                    it.seconds *= slowdown;
                }
                list.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
                suspects.remove(&key);
                lossy.insert(key);
            }
            if built.len() == schedules.len() {
                let origins = fixed.iter().zip(&stated).map(|(fields, stated)| match stated {
                    _ if !fields.is_empty() => Origin::Flag,
                    Some(_) => Origin::Table,
                    None => Origin::Model,
                });
                return Ok((schedules.into_iter().zip(origins).collect(), built));
            }
        }
        let (op, shared) = (&work.key.op, work.shared.join(", "));
        Err(refusal.unwrap_or_else(|| {
            Error::Refused(format!("the kernels of `{op}` must have the same {shared}, and do not"))
        }))
    }
}

/// Gives the best suspect among one kernel's schedules the model's time again, if that beats the one that is `picked`.
fn acquit(
    list: &mut [Estimate],
    kernel: usize,
    suspects: &mut BTreeMap<(usize, Schedule), f64>,
    picked: usize,
) -> bool {
    let limit = list[picked].seconds;
    let hoped = list.iter_mut().filter_map(|it| Some((*suspects.get(&(kernel, it.schedule.clone()))?, it)));
    let Some((seconds, best)) = hoped.filter(|(seconds, _)| *seconds < limit).min_by(|a, b| a.0.total_cmp(&b.0)) else {
        return false;
    };
    suspects.remove(&(kernel, best.schedule.clone()));
    best.seconds = seconds;
    list.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    true
}

/// How many times as long as the model thought a kernel is expected to take, if its assembler gave up speed, and
/// the share of its registers that it is likely to be short of. One value is often spilled in several places.
fn loss(built: &Built) -> Option<(f64, f64)> {
    let resources = built.compiled()?.resources.filter(|resources| resources.loss().is_some())?;
    let serialized = if resources.is_serialized { SERIALIZED } else { 1.0 };
    let excess = f64::from(resources.spill_bytes / 8) / f64::from(resources.registers.max(1));
    Some((serialized * tilewright_cost::spill_slowdown(resources.spill_bytes), excess.min(MOST_EXCESS)))
}

/// The fields of `--schedule` that each kernel takes, spelled as it spells them.
fn distribute(work: &Work, flag: &[(String, u32)]) -> Result<Vec<Fields>> {
    let matrix: Vec<_> = work.kernels.iter().map(|kernel| !flag.is_empty() && kernel.is_matrix()).collect();
    let fields = work.kernels.iter().zip(&matrix).map(|(kernel, &is_matrix)| {
        let knobs = Schedule::KNOBS.into_iter().filter(|_| is_matrix || !matrix.contains(&true)).map(str::to_owned);
        kernel.params().into_iter().map(|(name, _)| name).chain(knobs).collect::<Vec<_>>()
    });
    let fields: Vec<_> = fields.collect();
    let known: BTreeSet<_> = fields.iter().flatten().map(String::as_str).collect();
    if let Some((name, _)) = flag.iter().find(|(name, _)| !known.iter().any(|own| own.eq_ignore_ascii_case(name))) {
        let (op, known) = (&work.key.op, Vec::from_iter(known).join(", "));
        let help = Schedule::knob_meant(name).map_or_else(String::new, |knob| format!("\n = help: write `{knob}`"));
        return Err(Error::Input(format!("the schedules of `{op}` have no field `{name}`; they have {known}{help}")));
    }
    let set =
        |own: &String| flag.iter().find(|(name, _)| name.eq_ignore_ascii_case(own)).map(|field| (own.clone(), field.1));
    Ok(fields.iter().map(|names| names.iter().filter_map(set).collect()).collect())
}

/// An index into each list, for the least time in all among the schedules that agree on the shared parameters.
fn fastest(lists: &[Vec<Estimate>], shared: &[String]) -> Option<Vec<usize>> {
    // For each setting of the shared parameters that the kernels so far allow, the best time and its picks.
    let mut best = BTreeMap::from([(vec![None; shared.len()], (0.0, Vec::new()))]);
    for list in lists {
        let mut next: BTreeMap<_, (f64, Vec<usize>)> = BTreeMap::new();
        for (setting, (seconds, picks)) in &best {
            let mut seen = BTreeSet::new();
            for (pick, estimate) in list.iter().enumerate() {
                let own: Vec<_> = shared.iter().map(|name| estimate.schedule.params.get(name).copied()).collect();
                let agrees = own.iter().zip(setting).all(|(a, b)| a.is_none() || b.is_none() || a == b);
                let joined: Vec<_> = own.iter().zip(setting).map(|(a, b)| a.or(*b)).collect();
                let total = seconds + estimate.seconds;
                // A list's order outranks its times, since the model has its reasons for it.
                if agrees && seen.insert(own) && next.get(&joined).is_none_or(|(other, _)| total < *other) {
                    next.insert(joined, (total, [picks.as_slice(), &[pick]].concat()));
                }
            }
        }
        best = next;
    }
    best.into_values().min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, picks)| picks)
}
