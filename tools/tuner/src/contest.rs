//! Picks the fastest correct candidate for one row of a table: one op at one token count.
//!
//! The default is measured first, then whatever [`Search`] proposes. A candidate is timed only if its result is
//! correct; that first check and timing is its *heat*. In the *final*, the fastest few and the default are timed in
//! interleaved turns, so that neither throttling nor noise picks the winner. The winner must also be correct at ragged
//! sizes in the range that the row serves.

use crate::search::Search;
use crate::seeds::Seed;
use crate::session::Session;
use crate::timer::{median, rounded};
use crate::worker::{Candidate, Heat, Setback};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Instant;
use tilewright_jit::{Error, Row, model};
use tilewright_passes::Schedule;

/// A candidate that is slower than the best by more than this factor is not a leader.
const BEHIND: f64 = 1.15;
const LEADERS: usize = 10;
const FINALISTS: usize = 4;
/// A smaller gain is noise.
pub const LEAST_GAIN: f64 = 1.01;
/// The time reserved for the shortest final, as a multiple of one heat's duration. Few contenders need less.
const FINAL_HEATS: u32 = 8;
/// The most failures that a row lists, and the most characters of each reason.
const MOST_DROPPED: usize = 8;
const LONGEST_REASON: usize = 160;

/// One candidate and its result.
#[derive(Clone, Debug, Serialize)]
pub struct Trial {
    /// The kernel whose schedule this trial changes. It is `None` in the first trial of a search line, where all are
    /// new.
    pub kernel: Option<String>,
    pub schedules: BTreeMap<String, Schedule>,
    /// The cost model's prediction for the whole op, like `us`.
    pub predicted_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed: Option<String>,
    /// Whether it crashed, hung, faulted or was wrong, and was not merely refused.
    #[serde(skip)]
    pub is_alarming: bool,
}

impl Trial {
    /// The schedules that this trial changed, such as `gemm: BK=64,BM=16`.
    pub fn describe(&self) -> String {
        let new = self.schedules.iter().filter(|(name, _)| self.kernel.as_ref().is_none_or(|new| new == *name));
        new.map(|(name, schedule)| format!("{name}: {schedule}")).collect::<Vec<_>>().join("; ")
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub schedules: BTreeMap<String, Schedule>,
    pub default_us: f64,
    pub us: f64,
    /// The winner's worst error against the reference, as a share of its tolerance.
    pub error: f64,
    /// After an exhaustive search, the time of the usual search's winner in the same final.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usual_us: Option<f64>,
    /// Whether the budget ended the search.
    pub cut_short: bool,
}

pub struct Contest<'a> {
    pub session: Session<'a>,
    pub trials: Vec<Trial>,
    /// The correct candidates. The first is the default, or its substitute if the default is wrong.
    contenders: Vec<(Candidate, Heat)>,
    times: BTreeMap<Candidate, Option<f64>>,
    /// The tuning parameter values that also passed at ragged sizes.
    sound_params: BTreeSet<Vec<BTreeMap<String, u32>>>,
    estimates: HashMap<(usize, Schedule), Option<f64>>,
}

impl<'a> Contest<'a> {
    pub fn new(session: Session<'a>) -> Contest<'a> {
        let (trials, contenders, times, sound_params, estimates) = Default::default();
        Contest { session, trials, contenders, times, sound_params, estimates }
    }

    pub fn run(&mut self, seeds: &[Seed], exhaustive: bool) -> Result<(Finding, Row), Setback> {
        let start = self.start()?;
        let mut usual = None;
        let searched = Search::new(self, start).and_then(|mut search| {
            search.explore(seeds)?;
            if exhaustive {
                usual = search.contest.final_round(None).map(|(winner, ..)| winner);
                search.exhaust()?;
            }
            Ok(())
        });
        let mut cut_short = matches!(searched, Err(Setback::OutOfTime));
        if self.contenders.is_empty() {
            return Err(self.none_right().into());
        }
        if !cut_short {
            searched?;
        }
        let (winner, [us, default_us], usual_us) = loop {
            let (winner, times, usual_us) = self.final_round(usual).ok_or_else(|| self.none_right())?;
            let candidate = self.contenders[winner].0.clone();
            // The first contender was already checked at ragged sizes.
            match if winner == 0 { Ok(Ok(())) } else { self.session.check_ragged(&candidate) } {
                Ok(Ok(())) => break (winner, times, usual_us),
                Ok(Err(setback)) => self.disqualify(winner, &setback),
                Err(Setback::OutOfTime) => {
                    cut_short = true;
                    break (0, [times[1]; 2], None);
                }
                Err(setback) => return Err(setback),
            }
        };
        let (candidate, Heat { error, .. }) = &self.contenders[winner];
        let dropped = self.trials.iter().filter(|trial| trial.is_alarming).take(MOST_DROPPED).map(|trial| {
            let why = trial.failed.iter().flat_map(|why| why.lines().take(1)).flat_map(str::chars).take(LONGEST_REASON);
            format!("{}: {}", trial.describe(), why.collect::<String>())
        });
        let (task, row) = (self.session.task, Row::new(&self.session.work, candidate, us, default_us, *error));
        let row =
            Row { tokens: task.op.tokens(), setup: task.setup.clone(), dropped: dropped.collect(), cut_short, ..row };
        Ok((Finding { schedules: row.schedules.clone(), default_us, us, error: *error, usual_us, cut_short }, row))
    }

    fn none_right(&self) -> Error {
        let (why, task) = (self.trials[0].failed.clone().unwrap_or_default(), self.session.task);
        let advice = match task.op.definition().source().is_some() && task.setup.check.is_none() {
            true => {
                "\nIf several results are right, as where atomics decide an order, say what they share with --check"
            }
            false => "",
        };
        Error::Failed(format!("no candidate was right; the default: {why}{advice}"))
    }

    /// Takes a contender out of the running, and marks its trial as failed.
    fn disqualify(&mut self, place: usize, setback: &Setback) {
        let (candidate, heat) = &mut self.contenders[place];
        heat.us = f64::INFINITY;
        let names = self.session.work.kernels.iter().map(|kernel| kernel.name.clone());
        let schedules: BTreeMap<_, _> = names.zip(candidate.iter().cloned()).collect();
        for trial in self.trials.iter_mut().filter(|trial| trial.schedules == schedules) {
            (trial.us, trial.failed, trial.is_alarming) = (None, Some(setback.to_string()), true);
        }
    }

    /// Checks a candidate at ragged sizes in two cases. The first contender is checked because it is the row's
    /// fallback. A new leader with new values of a file's parameters is checked so that the search does not continue
    /// around a wrong candidate.
    fn screen(&mut self, candidate: &Candidate, heat: Heat) -> Result<Result<Heat, Setback>, Setback> {
        let params: Vec<_> = candidate.iter().map(|schedule| schedule.params.clone()).collect();
        let is_new = self.session.task.op.source().is_some() && !self.sound_params.contains(&params);
        if self.best_us().is_some_and(|best| !is_new || heat.us >= best) {
            return Ok(Ok(heat));
        }
        let verdict = self.session.check_ragged(candidate)?;
        self.sound_params.extend(verdict.is_ok().then_some(params));
        Ok(verdict.map(|()| heat))
    }

    /// Measures the default, and returns the search's starting point. If a kernel's result depends on its parameters,
    /// the default may be wrong; the reference's own parameters are then used instead.
    fn start(&mut self) -> Result<Candidate, Setback> {
        let default = self.session.begin()?;
        if self.attempt(None, &default)?.is_none()
            && let Some(plain) = self.session.plain()
            && self.attempt(None, &plain)?.is_some()
        {
            return Ok(plain);
        }
        Ok(default)
    }

    /// Checks a compiled candidate, and returns its time if it is correct. An `Err` ends the search.
    pub fn attempt(&mut self, kernel: Option<usize>, candidate: &Candidate) -> Result<Option<f64>, Setback> {
        if let Some(&known) = self.times.get(candidate) {
            return Ok(known);
        }
        let heat = match self.session.heat(candidate, self.best_us())? {
            // Bad input, such as a scalar with no value, would fail every candidate.
            Err(Setback::Error(error)) if self.trials.is_empty() && error.is_bad_input() => return Err(error.into()),
            Ok(heat) => self.screen(candidate, heat)?,
            failed => failed,
        };
        let us = heat.as_ref().ok().map(|heat| heat.us);
        self.times.insert(candidate.clone(), us);
        self.contenders.extend(heat.iter().map(|&heat| (candidate.clone(), heat)));
        self.record(kernel, candidate, heat.map(|heat| heat.us));
        Ok(us)
    }

    /// The indices of the fastest contenders, in order. Their heats ran at different times and are noisy, so they are
    /// ranked by interleaved timings if the budget allows.
    fn leaders(&mut self) -> Vec<usize> {
        let (limit, us) = (self.best_us().unwrap_or_default() * BEHIND, |place: usize| self.contenders[place].1.us);
        let mut places: Vec<_> = (0..self.contenders.len()).filter(|&place| us(place) <= limit).collect();
        places.sort_by(|&a, &b| us(a).total_cmp(&us(b)));
        places.truncate(LEADERS);
        let candidates = places.iter().map(|&place| self.contenders[place].0.clone()).collect();
        let is_open = places.len() > 1 && self.check_time().is_ok();
        let Some(Ok(times)) = is_open.then(|| self.session.alternate(candidates, false)) else { return places };
        let mut ranked: Vec<_> = times.iter().map(|own| ratio(own, &times[0])).zip(places).collect();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        ranked.into_iter().map(|(_, place)| place).collect()
    }

    /// The fastest so far, and the time of its heat.
    pub fn leader(&mut self) -> Option<(Candidate, f64)> {
        let place = *self.leaders().first()?;
        let (candidate, heat) = &self.contenders[place];
        Some((candidate.clone(), heat.us))
    }

    /// Runs the final. Returns the winner's index, its time and the default's, and the time of the extra finalist
    /// `guest`.
    fn final_round(&mut self, guest: Option<usize>) -> Option<(usize, [f64; 2], Option<f64>)> {
        let first = self.contenders.first()?.1.us;
        let mut places = self.leaders();
        places.retain(|&place| place > 0);
        places.truncate(FINALISTS);
        places.insert(0, 0);
        places.extend(guest.filter(|guest| !places.contains(guest)));

        let finalists: Vec<_> = places.iter().map(|&place| self.contenders[place].0.clone()).collect();
        let times =
            self.session.alternate(finalists.clone(), true).or_else(|_| self.session.alternate(finalists, true));
        // If the final fails, keep the default: an unconfirmed gain does not count.
        let Ok(times) = times else { return Some((0, [rounded(first); 2], None)) };
        let winner = pick(&times);
        let relative = |other: usize| rounded(median(&times[winner]) * ratio(&times[other], &times[winner]));
        let guest = places.iter().position(|&place| Some(place) == guest);
        Some((places[winner], [winner, 0].map(relative), guest.map(relative)))
    }

    /// When the search must end, to leave time for the final.
    pub fn until(&self) -> Option<Instant> {
        let reserve = self.session.pace * FINAL_HEATS.min(2 + 2 * self.contenders.len() as u32);
        self.session.until.map(|until| until.checked_sub(reserve).unwrap_or_else(Instant::now))
    }

    pub fn check_time(&self) -> Result<(), Setback> {
        if self.until().is_some_and(|until| Instant::now() >= until) { Err(Setback::OutOfTime) } else { Ok(()) }
    }

    fn best_us(&self) -> Option<f64> {
        self.contenders.iter().map(|(_, heat)| heat.us).min_by(f64::total_cmp)
    }

    pub fn record(&mut self, kernel: Option<usize>, candidate: &Candidate, result: Result<f64, Setback>) {
        let (pool, kernels) = (self.session.pool, &self.session.work.kernels);
        let estimate = |(place, schedule): (usize, &Schedule)| {
            let known = self.estimates.entry((place, schedule.clone()));
            *known.or_insert_with(|| model::estimate(pool.jit.hardware(), &kernels[place], schedule))
        };
        let seconds: Option<f64> = candidate.iter().enumerate().map(estimate).sum();
        self.trials.push(Trial {
            kernel: kernel.map(|kernel| kernels[kernel].name.clone()),
            schedules: kernels.iter().map(|kernel| kernel.name.clone()).zip(candidate.iter().cloned()).collect(),
            predicted_us: seconds.map(|seconds| rounded(seconds * 1e6)),
            us: result.as_ref().ok().copied().map(rounded),
            is_alarming: result.as_ref().is_err_and(Setback::is_alarming),
            failed: result.err().map(|setback| setback.to_string()),
        });
        let (op, tried, best) = (&self.session.task.op, self.trials.len(), self.best_us().unwrap_or(f64::NAN));
        pool.bar.set_message(format!("{op:?}: {tried} tried, best {best:.1} us"));
    }
}

/// The median ratio of paired timings. Pairing matters, because throttling moves both times by more than they differ.
pub fn ratio(times: &[f64], others: &[f64]) -> f64 {
    median(&times.iter().zip(others).map(|(own, other)| own / other).collect::<Vec<_>>())
}

/// Whether `times` beats `others` by the factor `gain`, and in at least three turns out of four.
pub fn beats(times: &[f64], others: &[f64], gain: f64) -> bool {
    let wins = times.iter().zip(others).filter(|(own, other)| own < other).count();
    ratio(others, times) > gain && 4 * wins >= 3 * times.len()
}

/// The index of the fastest finalist that beats the default, given each one's time in each turn. The default is index
/// 0.
fn pick(times: &[Vec<f64>]) -> usize {
    let gain = |place: usize| ratio(&times[0], &times[place]);
    let clear = (1..times.len()).filter(|&place| beats(&times[place], &times[0], LEAST_GAIN));
    clear.max_by(|&a, &b| gain(a).total_cmp(&gain(b))).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::pick;

    #[test]
    fn the_default_yields_only_to_a_clear_and_steady_gain() {
        let default = vec![100.0, 101.0, 99.0, 100.0, 100.0];
        assert_eq!(pick(&[default.clone(), vec![98.0; 5], vec![95.0; 5]]), 2);
        assert_eq!(pick(&[default.clone(), vec![99.5; 5]]), 0);
        assert_eq!(pick(&[default, vec![90.0, 120.0, 90.0, 130.0, 90.0]]), 0);
    }

    #[test]
    fn throttling_picks_no_winner() {
        // The card slows by a third in the middle of the third turn, after the second finalist has had its own.
        assert_eq!(pick(&[vec![100.0, 100.0, 133.0, 133.0, 133.0], vec![100.0, 100.0, 100.0, 133.0, 133.0]]), 0);
    }
}
