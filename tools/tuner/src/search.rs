//! The search for a row's candidates.
//!
//! A *line* is one assignment of the parameters that the op's kernels share. On each promising line the search is a
//! coordinate descent: it tries several schedules of one kernel, with the other kernels at their best so far, and times
//! the whole op. The first schedules come from the cost model, and later ones from the surrogate ([`promising`]). Lines
//! that fall behind are dropped, and the search ends by hill climbing from the best candidate.

use crate::contest::{Contest, LEAST_GAIN};
use crate::seeds::Seed;
use crate::shortlist::{diverse, neighbours};
use crate::surrogate::promising;
use crate::worker::{Candidate, Setback};
use rayon::prelude::*;
use std::collections::{BTreeMap, BTreeSet};
use tilewright_jit::model::{self, Estimate};
use tilewright_passes::Schedule;

/// How many lines the cost model opens, and how much slower than the default's line their predictions may be.
const LINES: usize = 3;
const PROMISING: f64 = 1.4;
/// After each round, a line that is slower than the best by this factor is dropped.
const ROUNDS: [f64; 3] = [1.08, 1.03, 1.03];
/// How many schedules of one kernel a round tries on the leading line. Other lines get half.
const BATCH: usize = 8;
/// A kernel with less than this share of the predicted time gets half too, and only one round.
const MINOR: f64 = 0.03;
/// On a GPU, the leading line then gets more rounds of `LATE_BATCH`, until the row has had `ENOUGH` candidates.
const LATE_BATCH: usize = 16;
const ENOUGH: usize = 56;
const CLIMBS: usize = 4;
/// How many schedules of a kernel are tried when opening a line, in case the first are refused.
const OPENINGS: usize = 3;
/// The most compiles that are queued ahead of a GPU's measurements.
const AHEAD: usize = 128;

/// The values of the shared parameters.
type Shared = Vec<(String, u32)>;

struct Line {
    shared: Shared,
    best: Candidate,
    us: f64,
    /// Maps each kernel index and tried schedule to how many µs slower it was than that kernel's best.
    tried: BTreeMap<(usize, Schedule), Option<f64>>,
}

impl Line {
    /// Records the time of a `candidate` that differs from the best in one kernel, for which `wanted` was requested.
    fn note(&mut self, kernel: usize, wanted: Schedule, candidate: Candidate, us: Option<f64>) {
        if let Some(us) = us.filter(|&us| us < self.us) {
            let own = self.tried.iter_mut().filter(|((other, _), _)| *other == kernel);
            own.filter_map(|(_, behind)| behind.as_mut()).for_each(|behind| *behind += self.us - us);
            (self.best, self.us) = (candidate, us);
        }
        self.tried.insert((kernel, wanted), us.map(|us| us - self.us));
    }
}

/// A line's index, a kernel's index, and a schedule to try there.
type Move = (usize, usize, Schedule);

pub struct Search<'s, 'c> {
    pub contest: &'s mut Contest<'c>,
    /// For each kernel, all schedules that the cost model considers feasible, the best first.
    ranked: Vec<Vec<Estimate>>,
    /// The kernels' indices, slowest first, in case the time runs out.
    order: Vec<usize>,
    lines: Vec<Line>,
}

impl<'s, 'c> Search<'s, 'c> {
    pub fn new(contest: &'s mut Contest<'c>, start: Candidate) -> Result<Self, Setback> {
        contest.check_time()?;
        let (hardware, kernels) = (contest.session.pool.jit.hardware(), &contest.session.work.kernels);
        let ranked: Vec<_> = kernels.par_iter().map(|kernel| model::candidates(hardware, kernel, &[])).collect();
        let mut order: Vec<usize> = (0..ranked.len()).collect();
        order.sort_by(|&a, &b| seconds(&ranked[b]).total_cmp(&seconds(&ranked[a])));
        let mut search = Search { contest, ranked, order, lines: Vec::new() };
        search.enter(start)?;
        Ok(search)
    }

    pub fn explore(&mut self, seeds: &[Seed]) -> Result<(), Setback> {
        let (hardware, kernels) = (self.contest.session.pool.jit.hardware(), self.contest.session.work.kernels.clone());
        for seed in seeds {
            self.open(
                kernels.iter().enumerate().map(|(place, it)| seed.schedules(hardware, place, it)).collect(),
                None,
            )?;
        }
        let limit = self.predicted(&self.lines[0].shared) * PROMISING;
        for shared in self.all_shared().into_iter().take(LINES) {
            if self.predicted(&shared) < limit {
                self.open_line(shared)?;
            }
        }
        for (round, behind) in ROUNDS.into_iter().enumerate() {
            let before = self.rank_lines(f64::INFINITY)?;
            self.make(self.moves(|line, kernel| {
                let count = if self.is_minor(kernel) || line > 0 { BATCH / 2 } else { BATCH };
                if round > 0 {
                    return self.promising(line, kernel, count);
                }
                let shortlist = diverse(self.along(kernel, &self.lines[line].shared), 2 * BATCH);
                shortlist.into_iter().filter(|it| self.is_new(line, kernel, it)).take(count).collect()
            }))?;
            if self.rank_lines(behind)? * LEAST_GAIN > before && round > 0 {
                break;
            }
        }
        self.lines.truncate(1);
        while self.contest.session.pool.workers.are_gpus
            && self.lines[0].tried.len().max(self.contest.trials.len()) < ENOUGH
            && let moves = self.moves(|line, kernel| self.promising(line, kernel, LATE_BATCH))
            && !moves.is_empty()
        {
            self.make(moves)?;
        }
        self.climb()
    }

    /// Asks the surrogate for schedules. Only the whole op is timed, so the kernel's best time is estimated as its
    /// predicted share of the line's time.
    fn promising(&self, line: usize, kernel: usize, count: usize) -> Vec<Schedule> {
        let Line { shared, us, tried, .. } = &self.lines[line];
        let Some(first) = self.along(kernel, shared).next().filter(|_| !self.is_minor(kernel)) else {
            return Vec::new();
        };
        let own = us * first.seconds / self.predicted(shared);
        if !own.is_normal() {
            let shortlist = diverse(self.along(kernel, shared), ROUNDS.len() * BATCH).into_iter();
            return shortlist.filter(|it| self.is_new(line, kernel, it)).take(count).collect();
        }
        let measured = |it: &Schedule| Some(tried.get(&(kernel, it.clone()))?.map(|behind| (own + behind) * 1e-6));
        promising(self.along(kernel, shared), measured, (own - us * (LEAST_GAIN - 1.0)) * 1e-6, count)
    }

    /// Tries every schedule of each kernel, on every line.
    pub fn exhaust(&mut self) -> Result<(), Setback> {
        self.all_shared().into_iter().try_for_each(|shared| self.open_line(shared))?;
        self.make(self.moves(|line, kernel| {
            self.along(kernel, &self.lines[line].shared).map(|it| it.schedule.clone()).collect()
        }))?;
        self.rank_lines(f64::INFINITY)?;
        self.climb()
    }

    fn climb(&mut self) -> Result<(), Setback> {
        if let Some((best, us)) = self.contest.leader() {
            let shared = self.shared_of(&best);
            let tried = self.lines.drain(..).find(|line| line.shared == shared).map(|line| line.tried);
            self.lines.push(Line { shared, best, us, tried: tried.unwrap_or_default() });
        }
        self.lines.truncate(1);
        for _ in 0..CLIMBS {
            let before = self.lines[0].us;
            self.make(self.moves(|line, kernel| {
                let Line { best, shared, .. } = &self.lines[line];
                let near = neighbours(&best[kernel], self.along(kernel, shared));
                near.into_iter().take(if self.is_minor(kernel) { BATCH / 2 } else { usize::MAX }).collect()
            }))?;
            if self.lines[0].us * LEAST_GAIN > before {
                break;
            }
        }
        Ok(())
    }

    /// The untried `schedules` for each line and kernel. A kernel that shares no parameter is the same on every line,
    /// and is searched only on the first.
    fn moves(&self, schedules: impl Fn(usize, usize) -> Vec<Schedule>) -> Vec<Move> {
        let pairs = (0..self.lines.len()).flat_map(|line| self.order.iter().map(move |&kernel| (line, kernel)));
        let pairs = pairs.filter(|&(line, kernel)| line == 0 || self.shares(kernel));
        let moves =
            pairs.flat_map(|(line, kernel)| schedules(line, kernel).into_iter().map(move |it| (line, kernel, it)));
        moves.filter(|(line, kernel, schedule)| self.is_new(*line, *kernel, schedule)).collect()
    }

    /// Measures each move as soon as it is compiled, while later ones still compile. On a CPU the two must not overlap.
    fn make(&mut self, moves: Vec<Move>) -> Result<(), Setback> {
        let pool = self.contest.session.pool;
        for batch in moves.chunks(if pool.workers.are_gpus { AHEAD } else { pool.builder.threads() }) {
            self.contest.check_time()?;
            let (session, until) = (&self.contest.session, self.contest.until());
            let pending: Vec<_> = batch.iter().map(|(_, kernel, it)| session.compile(*kernel, it, true)).collect();
            let mut built = pending.into_iter().map(|pending| pending.wait(until));
            let awaited: Vec<_> = built.by_ref().take(if pool.workers.are_gpus { 0 } else { batch.len() }).collect();
            for ((line, kernel, wanted), built) in batch.iter().cloned().zip(awaited.into_iter().chain(built)) {
                self.contest.check_time()?;
                let line = &mut self.lines[line];
                let mut candidate = line.best.clone();
                candidate[kernel] = built.clone().unwrap_or(wanted.clone());
                let us = match built {
                    Ok(_) => self.contest.attempt(Some(kernel), &candidate)?,
                    Err(setback) => {
                        self.contest.record(Some(kernel), &candidate, Err(setback));
                        None
                    }
                };
                line.note(kernel, wanted, candidate, us);
            }
        }
        Ok(())
    }

    /// Copies the first line's best schedules to the other lines, for the kernels that share no parameter. Then sorts
    /// the lines by time, drops those that are slower than the best by the factor `behind`, and returns the best time.
    fn rank_lines(&mut self, behind: f64) -> Result<f64, Setback> {
        for line in 1..self.lines.len() {
            let kernels =
                (0..self.ranked.len()).map(|it| self.lines[if self.shares(it) { line } else { 0 }].best[it].clone());
            self.enter(kernels.collect())?;
        }
        self.lines.sort_by(|a, b| a.us.total_cmp(&b.us));
        let best = self.lines[0].us;
        self.lines.retain(|line| line.us <= best * behind);
        Ok(best)
    }

    fn open_line(&mut self, shared: Shared) -> Result<(), Setback> {
        let is_open = self.lines.iter().any(|line| line.shared == shared);
        if is_open { Ok(()) } else { self.open(vec![Vec::new(); self.ranked.len()], Some(shared)) }
    }

    /// Measures a candidate made of the first of each kernel's `options` that compiles. A kernel with no options keeps
    /// its schedule if that agrees with the shared parameters, and otherwise takes the cost model's.
    fn open(&mut self, mut options: Vec<Vec<Schedule>>, shared: Option<Shared>) -> Result<(), Setback> {
        self.contest.check_time()?;
        let mut candidate = self.lines[0].best.clone();
        let shared = shared.unwrap_or_else(|| self.shared_of(options.iter().flatten().chain(&candidate)));
        for (kernel, options) in options.iter_mut().enumerate() {
            if options.is_empty() && !agrees(&candidate[kernel], &shared) {
                *options = diverse(self.along(kernel, &shared), OPENINGS);
            }
        }
        for rank in 0..OPENINGS {
            let (session, until) = (&self.contest.session, self.contest.until());
            let start =
                |(kernel, options): (usize, &Vec<_>)| Some((kernel, session.compile(kernel, options.get(rank)?, true)));
            for (kernel, pending) in options.iter().enumerate().filter_map(start).collect::<Vec<_>>() {
                match pending.wait(until) {
                    Ok(schedule) => (candidate[kernel], options[kernel]) = (schedule, Vec::new()),
                    Err(Setback::OutOfTime) => return Err(Setback::OutOfTime),
                    Err(setback) => {
                        let mut wanted = candidate.clone();
                        wanted[kernel] = options[kernel][rank].clone();
                        self.contest.record(Some(kernel), &wanted, Err(setback));
                    }
                }
            }
        }
        if candidate.iter().all(|schedule| agrees(schedule, &shared)) { self.enter(candidate) } else { Ok(()) }
    }

    /// Measures a candidate, which opens its line or may become the best there.
    fn enter(&mut self, candidate: Candidate) -> Result<(), Setback> {
        let (shared, us) =
            (self.shared_of(&candidate), self.contest.attempt(None, &candidate)?.unwrap_or(f64::INFINITY));
        match self.lines.iter_mut().find(|line| line.shared == shared) {
            Some(line) if us < line.us => (line.best, line.us) = (candidate, us),
            Some(_) => {}
            None => self.lines.push(Line { shared, best: candidate, us, tried: BTreeMap::new() }),
        }
        Ok(())
    }

    /// Each value of the shared parameters that all kernels allow, the most promising first.
    fn all_shared(&self) -> Vec<Shared> {
        let values: BTreeSet<_> = self.ranked.iter().flatten().map(|it| self.shared_of([&it.schedule])).collect();
        let whole = values.into_iter().filter(|shared| shared.len() == self.lines[0].shared.len());
        let mut timed: Vec<_> = whole.map(|it| (self.predicted(&it), it)).filter(|it| it.0.is_finite()).collect();
        timed.sort_by(|a, b| a.0.total_cmp(&b.0));
        timed.into_iter().map(|(_, shared)| shared).collect()
    }

    fn predicted(&self, shared: &Shared) -> f64 {
        let best = |kernel| self.along(kernel, shared).next().map_or(f64::INFINITY, |best| best.seconds);
        (0..self.ranked.len()).map(best).sum()
    }

    fn along<'a>(&'a self, kernel: usize, shared: &'a Shared) -> impl Iterator<Item = &'a Estimate> + Clone {
        self.ranked[kernel].iter().filter(|estimate| agrees(&estimate.schedule, shared))
    }

    fn shared_of<'a>(&self, schedules: impl IntoIterator<Item = &'a Schedule> + Clone) -> Shared {
        let value =
            |name: &String| Some((name.clone(), *schedules.clone().into_iter().find_map(|it| it.params.get(name))?));
        self.contest.session.work.shared.iter().filter_map(value).collect()
    }

    fn shares(&self, kernel: usize) -> bool {
        !self.shared_of([&self.lines[0].best[kernel]]).is_empty()
    }

    fn is_minor(&self, kernel: usize) -> bool {
        seconds(&self.ranked[kernel]) < MINOR * self.ranked.iter().map(|ranked| seconds(ranked)).sum::<f64>()
    }

    fn is_new(&self, line: usize, kernel: usize, schedule: &Schedule) -> bool {
        !self.lines[line].tried.contains_key(&(kernel, schedule.clone()))
    }
}

fn seconds(ranked: &[Estimate]) -> f64 {
    ranked.first().map_or(0.0, |best| best.seconds)
}

fn agrees(schedule: &Schedule, shared: &Shared) -> bool {
    shared.iter().all(|(name, value)| schedule.params.get(name).is_none_or(|own| own == value))
}
