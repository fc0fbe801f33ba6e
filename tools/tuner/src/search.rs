//! The search for one row of a table: one op at one token count.
//!
//! A *line* is one value of the parameters that the op's kernels share. Along each promising line the kernels take
//! turns: a batch of one kernel's schedules is compiled in parallel, and each is tried in the whole op with the best
//! so far for the others. Lines that fall behind are given up. At the end the fastest few and the default take turns
//! on the device, so that neither its temperature nor luck picks the winner.

use crate::shortlist::{diverse, neighbours};
use crate::timer::{Timer, median, rounded};
use crate::workload::{WRONG, Workload};
use indicatif::ProgressBar;
use rayon::prelude::*;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};
use tilewright_jit::model::{self, Estimate};
use tilewright_jit::{Choice, Error, Jit, Row, Work};
use tilewright_ops::{Op, Ready};
use tilewright_passes::Schedule;

/// The lines that are followed, and how much slower than the best one may be predicted, or measured, to be.
const LINES: usize = 3;
const PROMISING: f64 = 1.4;
const BEHIND: f64 = 1.1;
/// The schedules of one kernel that are tried along a line, before the winner's neighbours.
const DEPTH: usize = 24;
/// A candidate whose first replay is this much slower than the best gets no other.
const SLOW: f64 = 1.3;
const REPLAYS: usize = 3;
const FINALISTS: usize = 3;
/// The most and the fewest turns of each finalist.
const TURNS: usize = 11;
const FEWEST_TURNS: usize = 3;
/// A smaller gain is noise.
const LEAST_GAIN: f64 = 1.01;

/// One candidate, and what became of it.
#[derive(Clone, Debug, Serialize)]
pub struct Trial {
    /// The kernel whose schedule is new in it. In the first trial of a line, all are.
    pub kernel: Option<String>,
    pub schedules: BTreeMap<String, Schedule>,
    /// For the whole op, as `us` is.
    pub predicted_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed: Option<String>,
}

impl Trial {
    /// Whether it ran and gave a wrong result, which is a fault of the kernel or of the compiler.
    pub fn is_wrong(&self) -> bool {
        self.failed.as_ref().is_some_and(|why| why.starts_with(WRONG))
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub schedules: BTreeMap<String, Schedule>,
    pub default_us: f64,
    pub us: f64,
    /// The winner's worst error against the reference, as a share of its tolerance.
    pub error: f64,
}

struct Contender {
    schedules: Vec<Schedule>,
    us: f64,
    error: f64,
    timer: Timer,
}

/// What is left to try along one line.
struct Line {
    best: Vec<Schedule>,
    us: f64,
    /// For each kernel, the next last.
    queues: Vec<Vec<Schedule>>,
}

pub struct Search<'a> {
    jit: &'a Jit,
    op: &'a Op,
    work: Work,
    workload: Workload,
    deadline: Option<Instant>,
    bar: &'a ProgressBar,
    /// The first is the default.
    contenders: Vec<Contender>,
    seen: BTreeSet<Vec<Schedule>>,
    pub trials: Vec<Trial>,
}

impl<'a> Search<'a> {
    pub fn new(jit: &'a Jit, op: &'a Op, workload: Workload, deadline: Option<Instant>, bar: &'a ProgressBar) -> Self {
        let (contenders, seen, trials) = Default::default();
        Search { jit, op, work: op.work(jit), workload, deadline, bar, contenders, seen, trials }
    }

    /// `default` is the op as the cost model schedules it.
    pub fn run(&mut self, default: &Ready) -> Result<(Finding, Row), Error> {
        self.start(default)?;
        if self.has_time() {
            self.explore()?;
        }
        let (winner, us, default_us) = self.final_round()?;
        let Contender { schedules, error, .. } = &self.contenders[winner];
        let finding = Finding { schedules: self.named(schedules), default_us, us, error: *error };
        Ok((finding, Row::new(&self.work, schedules, us, default_us, *error)))
    }

    /// Measures the default. Where a kernel's result depends on its parameters that may be wrong, and then the
    /// parameters that the reference was worked out with stand in.
    fn start(&mut self, default: &Ready) -> Result<(), Error> {
        let schedules = |ready: &Ready| ready.reports().into_iter().map(|report| report.schedule).collect();
        if self.attempt(None, schedules(default))?.is_none()
            && let Some(params) = self.workload.reference.params().cloned()
            && let Ok(plain) = self.op.compile(self.jit, &Choice::Flag(params.into_iter().collect()))
        {
            self.attempt(None, schedules(&plain))?;
        }
        match self.trials[0].failed.as_ref().filter(|_| self.contenders.is_empty()) {
            Some(why) => Err(Error::Failed(format!("the default schedule failed: {why}"))),
            None => Ok(()),
        }
    }

    fn explore(&mut self) -> Result<(), Error> {
        let hardware = self.jit.hardware();
        let ranked: Vec<_> =
            self.work.kernels.par_iter().map(|kernel| model::candidates(hardware, kernel, &[])).collect();
        // The kernels that take longest go first, in case the time runs out.
        let mut order: Vec<usize> = (0..ranked.len()).collect();
        let seconds = |kernel: usize| ranked[kernel].first().map_or(0.0, |best| best.seconds);
        order.sort_by(|&a, &b| seconds(b).total_cmp(&seconds(a)));
        let batch = rayon::current_num_threads().clamp(2, DEPTH / 2);

        let mut lines = self.lines(&ranked)?;
        for round in 1..=DEPTH.div_ceil(batch) {
            for (number, line) in lines.iter_mut().enumerate() {
                // A kernel that shares no parameter is the same on every line.
                let own = |kernel: &usize| number == 0 || self.shares(&line.best[*kernel]);
                for kernel in order.iter().copied().filter(own).collect::<Vec<_>>() {
                    let queue = &mut line.queues[kernel];
                    let next = queue.split_off(queue.len().saturating_sub(batch));
                    self.vary(line, kernel, next.into_iter().rev().collect())?;
                }
            }
            self.spread_unshared(&mut lines);
            lines.sort_by(|a, b| a.us.total_cmp(&b.us));
            if round * batch >= DEPTH / 4 {
                let limit = lines[0].us * BEHIND;
                lines.retain(|line| line.us <= limit);
            }
        }
        for kernel in order {
            let close = neighbours(&lines[0].best[kernel], &ranked[kernel]);
            self.vary(&mut lines[0], kernel, close)?;
        }
        Ok(())
    }

    /// The default's line, then the others that the model thinks promising.
    fn lines(&mut self, ranked: &[Vec<Estimate>]) -> Result<Vec<Line>, Error> {
        let default = self.contenders[0].schedules.clone();
        let own = self.shared_values(&default);
        let all = ranked.iter().flatten().map(|estimate| self.shared_values(std::slice::from_ref(&estimate.schedule)));
        let values: BTreeSet<_> = all.filter(|fixed| fixed.len() == own.len()).collect();
        let predicted = |fixed: &[(String, u32)]| -> f64 {
            ranked.iter().map(|ranked| along(ranked, fixed).next().map_or(f64::INFINITY, |best| best.seconds)).sum()
        };
        let limit = predicted(&own) * PROMISING;
        let mut others: Vec<_> = values.into_iter().filter(|fixed| *fixed != own && predicted(fixed) < limit).collect();
        others.sort_by(|a, b| predicted(a).total_cmp(&predicted(b)));

        let line = |fixed: Vec<_>, best, us| {
            let queue = |ranked: &Vec<_>| diverse(along(ranked, &fixed), DEPTH).into_iter().rev().collect();
            Line { queues: ranked.iter().map(queue).collect(), best, us }
        };
        let mut lines = vec![line(own, default.clone(), self.contenders[0].us)];
        for fixed in others.into_iter().take(LINES - 1) {
            let mut line = line(fixed, default.clone(), f64::INFINITY);
            let first = |(kernel, schedule): (usize, &Schedule)| match self.shares(schedule) {
                true => line.queues[kernel].iter().rev().find_map(|next| self.build(kernel, next)?.ok()),
                false => Some(schedule.clone()),
            };
            if let Some(start) = default.par_iter().enumerate().map(first).collect::<Option<Vec<_>>>()
                && let Some(us) = self.attempt(None, start.clone())?
            {
                (line.best, line.us) = (start, us);
                lines.push(line);
            }
        }
        Ok(lines)
    }

    /// Tries schedules of one kernel with the line's best for the others.
    fn vary(&mut self, line: &mut Line, kernel: usize, schedules: Vec<Schedule>) -> Result<(), Error> {
        let built: Vec<_> = schedules.par_iter().map(|schedule| self.build(kernel, schedule)).collect();
        for (wanted, built) in schedules.into_iter().zip(built) {
            let Some(built) = built.filter(|_| self.has_time()) else { continue };
            let mut schedules = line.best.clone();
            schedules[kernel] = built.clone().unwrap_or(wanted);
            match built {
                Err(why) => self.record(Some(kernel), &schedules, Err(why)),
                Ok(_) => {
                    if let Some(us) = self.attempt(Some(kernel), schedules.clone())?.filter(|&us| us < line.us) {
                        (line.best, line.us) = (schedules, us);
                    }
                }
            }
        }
        Ok(())
    }

    /// Gives every line what the first has found for the kernels that share no parameter, and what it has yet to try.
    fn spread_unshared(&self, lines: &mut [Line]) {
        let Some((first, others)) = lines.split_first_mut() else { return };
        for kernel in (0..first.best.len()).filter(|&kernel| !self.shares(&first.best[kernel])) {
            for line in &mut *others {
                (line.best[kernel], line.queues[kernel]) = (first.best[kernel].clone(), first.queues[kernel].clone());
            }
        }
    }

    /// Compiles one kernel into the cache, and gives the schedule as it was fitted. `None` if the time is up.
    fn build(&self, kernel: usize, schedule: &Schedule) -> Option<Result<Schedule, String>> {
        let kernel = &self.work.kernels[kernel];
        let fitted = self.has_time().then(|| model::fit(self.jit.hardware(), kernel, schedule, &[]))?;
        Some(
            fitted
                .and_then(|fitted| self.jit.build(kernel, &fitted).map(|_| fitted))
                .map_err(|error| error.to_string()),
        )
    }

    /// Checks a candidate, and times it if it is right and new. An error is the device's, and ends the search.
    fn attempt(&mut self, kernel: Option<usize>, schedules: Vec<Schedule>) -> Result<Option<f64>, Error> {
        if !self.seen.insert(schedules.clone()) {
            return Ok(None);
        }
        let checked = match self.op.compile(self.jit, &Choice::Exact(schedules.clone())) {
            Ok(ready) => self.workload.check(&ready).map(|verdict| verdict.map(|error| (ready, error))),
            Err(error) => Ok(Err(error.to_string())),
        };
        let blame = |error| Error::Failed(format!("{error}\n(while running {})", describe(&self.work, &schedules)));
        let (ready, error) = match checked.map_err(blame)? {
            Ok(right) => right,
            Err(why) => {
                self.record(kernel, &schedules, Err(why));
                return Ok(None);
            }
        };
        let timer = self.workload.timer(&ready)?;
        // A graph's first replay includes its upload.
        let mut us = timer.replay()?;
        if self.has_time() {
            us = us.min(timer.replay()?);
        }
        if self.has_time() && us < self.best_us() * SLOW {
            us = median(&(0..REPLAYS).map(|_| timer.replay()).collect::<Result<Vec<_>, _>>()?);
        }
        self.record(kernel, &schedules, Ok(us));
        self.contenders.push(Contender { schedules, us, error, timer });
        self.contenders[1..].sort_by(|a, b| a.us.total_cmp(&b.us));
        self.contenders.truncate(1 + FINALISTS);
        self.bar.set_message(format!("{} tried, best {:.1} us", self.trials.len(), self.best_us()));
        Ok(Some(us))
    }

    /// The winner's place among the contenders, its time and the default's.
    fn final_round(&mut self) -> Result<(usize, f64, f64), Error> {
        let (default_us, limit) = (self.contenders[0].us, self.best_us() * BEHIND);
        let hopeful = self.contenders[1..].iter().take_while(|contender| contender.us <= limit).count();
        if hopeful == 0 {
            return Ok((0, rounded(default_us), rounded(default_us)));
        }
        let mut times = vec![Vec::new(); 1 + hopeful];
        for turn in 0..TURNS {
            if turn >= FEWEST_TURNS && self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                break;
            }
            for place in (0..times.len()).map(|place| (place + turn) % (1 + hopeful)) {
                times[place].push(self.contenders[place].timer.replay()?);
            }
        }
        let winner = pick(&times);
        let us = median(&times[winner]);
        Ok((winner, rounded(us), rounded(us * gain(&times, winner))))
    }

    /// Whether there is time for one more candidate, and then for the shortest final round.
    fn has_time(&self) -> bool {
        let replay_us = self.contenders.first().map_or(0.0, |default| default.us) * self.workload.calls() as f64;
        let replays = (1 + FINALISTS) * FEWEST_TURNS + REPLAYS;
        let reserve = Duration::from_secs_f64(replay_us * 1e-6 * replays as f64);
        self.deadline.is_none_or(|deadline| Instant::now() + reserve < deadline)
    }

    fn best_us(&self) -> f64 {
        self.contenders.iter().map(|contender| contender.us).fold(f64::INFINITY, f64::min)
    }

    fn shares(&self, schedule: &Schedule) -> bool {
        self.work.shared.iter().any(|name| schedule.params.contains_key(name))
    }

    fn shared_values(&self, schedules: &[Schedule]) -> Vec<(String, u32)> {
        let value = |name: &String| Some((name.clone(), *schedules.iter().find_map(|it| it.params.get(name))?));
        self.work.shared.iter().filter_map(value).collect()
    }

    fn named(&self, schedules: &[Schedule]) -> BTreeMap<String, Schedule> {
        self.work.kernels.iter().map(|kernel| kernel.name.clone()).zip(schedules.iter().cloned()).collect()
    }

    fn record(&mut self, kernel: Option<usize>, schedules: &[Schedule], result: Result<f64, String>) {
        let pairs = self.work.kernels.iter().zip(schedules);
        let seconds: Option<f64> = pairs.map(|(kernel, it)| model::estimate(self.jit.hardware(), kernel, it)).sum();
        self.trials.push(Trial {
            kernel: kernel.map(|kernel| self.work.kernels[kernel].name.clone()),
            schedules: self.named(schedules),
            predicted_us: seconds.map(|seconds| rounded(seconds * 1e6)),
            us: result.clone().ok().map(rounded),
            failed: result.err(),
        });
    }
}

/// The schedules that agree with the shared parameters.
fn along<'a>(ranked: &'a [Estimate], fixed: &[(String, u32)]) -> impl Iterator<Item = &'a Estimate> {
    ranked
        .iter()
        .filter(|it| fixed.iter().all(|(name, value)| it.schedule.params.get(name).is_none_or(|own| own == value)))
}

fn describe(work: &Work, schedules: &[Schedule]) -> String {
    let each = work.kernels.iter().zip(schedules).map(|(kernel, schedule)| format!("{} with {schedule}", kernel.name));
    each.collect::<Vec<_>>().join("; ")
}

/// The default's time over another's, turn by turn: a card that throttles moves both by more than they differ.
fn gain(times: &[Vec<f64>], place: usize) -> f64 {
    median(&times[0].iter().zip(&times[place]).map(|(default, own)| default / own).collect::<Vec<_>>())
}

/// The place of the fastest, given everyone's time in each turn. The default is first, and keeps its place unless the
/// fastest gains enough, and in three turns out of four.
fn pick(times: &[Vec<f64>]) -> usize {
    let fastest = (0..times.len()).max_by(|&a, &b| gain(times, a).total_cmp(&gain(times, b))).unwrap_or(0);
    let wins = times[fastest].iter().zip(&times[0]).filter(|(own, default)| own < default).count();
    let clear = gain(times, fastest) > LEAST_GAIN && 4 * wins >= 3 * times[0].len();
    if clear { fastest } else { 0 }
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
}
