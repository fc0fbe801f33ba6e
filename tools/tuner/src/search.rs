//! Which candidates enter the contest for a row.
//!
//! A *line* is one value of the parameters that the op's kernels share. Along each promising line the kernels take
//! turns: a batch of one kernel's schedules is compiled in parallel, and each is tried in the whole op with the best
//! so far for the others. Lines that fall behind are given up.

use crate::contest::{BEHIND, Contest};
use crate::shortlist::{diverse, neighbours};
use rayon::prelude::*;
use std::collections::BTreeSet;
use tilewright_jit::Error;
use tilewright_jit::model::{self, Estimate};
use tilewright_passes::Schedule;

/// The lines that are followed, and how much slower than the default's one may be predicted to be.
const LINES: usize = 3;
const PROMISING: f64 = 1.4;
/// The schedules of one kernel that are tried along a line, before the winner's neighbours.
const DEPTH: usize = 24;

/// What is left to try along one line.
struct Line {
    best: Vec<Schedule>,
    us: f64,
    /// For each kernel, the next last.
    queues: Vec<Vec<Schedule>>,
}

pub struct Search<'s, 'c> {
    pub contest: &'s mut Contest<'c>,
}

impl Search<'_, '_> {
    pub fn explore(&mut self) -> Result<(), Error> {
        let hardware = self.contest.jit.hardware();
        let ranked: Vec<_> =
            self.contest.work.kernels.par_iter().map(|kernel| model::candidates(hardware, kernel, &[])).collect();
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
        let (default, default_us) = self.contest.baseline();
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
        let mut lines = vec![line(own, default.clone(), default_us)];
        for fixed in others.into_iter().take(LINES - 1) {
            let mut line = line(fixed, default.clone(), f64::INFINITY);
            let first = |(kernel, schedule): (usize, &Schedule)| match self.shares(schedule) {
                true => line.queues[kernel].iter().rev().find_map(|next| self.build(kernel, next)?.ok()),
                false => Some(schedule.clone()),
            };
            if let Some(start) = default.par_iter().enumerate().map(first).collect::<Option<Vec<_>>>()
                && let Some(us) = self.contest.attempt(None, start.clone())?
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
            let Some(built) = built.filter(|_| self.contest.has_time()) else { continue };
            let mut schedules = line.best.clone();
            schedules[kernel] = built.clone().unwrap_or(wanted);
            match built {
                Err(why) => self.contest.record(Some(kernel), &schedules, Err(why)),
                Ok(_) => {
                    if let Some(us) = self.contest.attempt(Some(kernel), schedules.clone())?.filter(|&us| us < line.us)
                    {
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
        let kernel = &self.contest.work.kernels[kernel];
        let fitted = self.contest.has_time().then(|| model::fit(self.contest.jit.hardware(), kernel, schedule, &[]))?;
        Some(
            fitted
                .and_then(|fitted| self.contest.jit.build(kernel, &fitted).map(|_| fitted))
                .map_err(|error| error.to_string()),
        )
    }

    fn shares(&self, schedule: &Schedule) -> bool {
        self.contest.work.shared.iter().any(|name| schedule.params.contains_key(name))
    }

    fn shared_values(&self, schedules: &[Schedule]) -> Vec<(String, u32)> {
        let value = |name: &String| Some((name.clone(), *schedules.iter().find_map(|it| it.params.get(name))?));
        self.contest.work.shared.iter().filter_map(value).collect()
    }
}

/// The schedules that agree with the shared parameters.
fn along<'a>(ranked: &'a [Estimate], fixed: &[(String, u32)]) -> impl Iterator<Item = &'a Estimate> {
    ranked
        .iter()
        .filter(|it| fixed.iter().all(|(name, value)| it.schedule.params.get(name).is_none_or(|own| own == value)))
}
