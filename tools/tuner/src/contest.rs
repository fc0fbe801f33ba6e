//! The contest for one row of a table: one op at one token count.
//!
//! The default enters first, then whatever [`Search`] proposes. An entry is timed only if its result is right. At the
//! end the fastest few and the default take turns on the device, so that neither heat nor luck picks the winner.

use crate::search::Search;
use crate::timer::{Timer, median, rounded};
use crate::workload::{WRONG, Workload};
use indicatif::ProgressBar;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};
use tilewright_jit::{Choice, Error, Jit, Row, Work, model};
use tilewright_ops::{Op, Ready};
use tilewright_passes::Schedule;

/// What is this much slower than the best is out of the running.
pub const BEHIND: f64 = 1.1;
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

pub struct Contest<'a> {
    pub jit: &'a Jit,
    op: &'a Op,
    pub work: Work,
    workload: Workload,
    deadline: Option<Instant>,
    bar: &'a ProgressBar,
    /// The first is the default.
    contenders: Vec<Contender>,
    seen: BTreeSet<Vec<Schedule>>,
    pub trials: Vec<Trial>,
}

impl<'a> Contest<'a> {
    pub fn new(jit: &'a Jit, op: &'a Op, workload: Workload, deadline: Option<Instant>, bar: &'a ProgressBar) -> Self {
        let (contenders, seen, trials) = Default::default();
        Contest { jit, op, work: op.work(jit), workload, deadline, bar, contenders, seen, trials }
    }

    /// `default` is the op as the cost model schedules it.
    pub fn run(&mut self, default: &Ready) -> Result<(Finding, Row), Error> {
        self.start(default)?;
        if self.has_time() {
            Search { contest: self }.explore()?;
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

    /// Checks a candidate, and times it if it is right and new. An error is the device's, and ends the contest.
    pub fn attempt(&mut self, kernel: Option<usize>, schedules: Vec<Schedule>) -> Result<Option<f64>, Error> {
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
    pub fn has_time(&self) -> bool {
        let replay_us = self.contenders.first().map_or(0.0, |default| default.us) * self.workload.calls() as f64;
        let replays = (1 + FINALISTS) * FEWEST_TURNS + REPLAYS;
        let reserve = Duration::from_secs_f64(replay_us * 1e-6 * replays as f64);
        self.deadline.is_none_or(|deadline| Instant::now() + reserve < deadline)
    }

    /// The default's schedules and its time.
    pub fn baseline(&self) -> (Vec<Schedule>, f64) {
        (self.contenders[0].schedules.clone(), self.contenders[0].us)
    }

    fn best_us(&self) -> f64 {
        self.contenders.iter().map(|contender| contender.us).fold(f64::INFINITY, f64::min)
    }

    fn named(&self, schedules: &[Schedule]) -> BTreeMap<String, Schedule> {
        self.work.kernels.iter().map(|kernel| kernel.name.clone()).zip(schedules.iter().cloned()).collect()
    }

    pub fn record(&mut self, kernel: Option<usize>, schedules: &[Schedule], result: Result<f64, String>) {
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
