//! Learns from a row's measurements where the cost model is wrong, and proposes what to measure next.
//!
//! The logarithm of a kernel's measured time over its predicted time is modelled as a Gaussian process, whose
//! covariance is the similarity of two schedules' fields. The next schedule is the one with the lowest confidence bound
//! on its time.

use tilewright_jit::model::Estimate;
use tilewright_passes::Schedule;

// The standard deviations of the cost model's log error. The terms are: common to all schedules, for one field's value,
// for a combination of values, proportional to the prediction, and measurement noise.
const COMMON: f64 = 0.5;
const EACH_FIELD: f64 = 0.05;
const TOGETHER: f64 = 0.1;
const SLOPE: f64 = 0.3;
const NOISE: f64 = 0.02;
/// The similarity of two values of a field that differ by a factor of two.
const PER_DOUBLING: f64 = 0.65;
/// How many standard deviations faster than expected a schedule may turn out.
const OPTIMISM: f64 = 2.0;
/// Only this many of the cost model's best schedules are considered.
const MOST: usize = 3000;

/// A schedule, and the posterior of its time.
struct Point<'a> {
    schedule: &'a Schedule,
    /// The logarithms of its fields, and of its prediction over the best.
    fields: Vec<f64>,
    predicted: f64,
    /// The mean and variance of the logarithm of its time.
    mean: f64,
    variance: f64,
    /// Its row of the covariance's Cholesky factor, which has a column for each observation.
    factor: Vec<f64>,
    is_tried: bool,
}

impl Point<'_> {
    fn covariance(&self, other: &Point) -> f64 {
        let likeness = |(a, b): (&f64, &f64)| if a == b { 1.0 } else { PER_DOUBLING.powf((a - b).abs()) };
        let likenesses = self.fields.iter().zip(&other.fields).map(likeness);
        let (sum, product) = likenesses.fold((0.0, 1.0), |(sum, product), it| (sum + it, product * it));
        COMMON.powi(2)
            + EACH_FIELD.powi(2) * sum
            + TOGETHER.powi(2) * product
            + SLOPE.powi(2) * self.predicted * other.predicted
    }

    fn hope(&self) -> f64 {
        self.mean - OPTIMISM * self.variance.max(0.0).sqrt()
    }
}

/// At most `count` of the `ranked` schedules that could take less than `goal` seconds. `measured` has the seconds of
/// those that were tried, or `None` for those that failed.
pub fn promising<'a>(
    ranked: impl Iterator<Item = &'a Estimate>,
    measured: impl Fn(&Schedule) -> Option<Option<f64>>,
    goal: f64,
    count: usize,
) -> Vec<Schedule> {
    let mut best = None;
    let point = |Estimate { schedule, seconds, .. }: &'a Estimate| {
        let fields = schedule.fields().into_iter().map(|(_, value)| f64::from(value).max(0.5).log2()).collect();
        let (predicted, mean) = ((seconds / *best.get_or_insert(*seconds)).ln(), seconds.ln());
        let point = Point { schedule, fields, predicted, mean, variance: 0.0, factor: Vec::new(), is_tried: false };
        Point { variance: point.covariance(&point), ..point }
    };
    let mut points: Vec<_> = ranked.take(MOST).map(point).collect();
    let mut tried: Vec<_> =
        (0..points.len()).filter_map(|place| Some((place, measured(points[place].schedule)?))).collect();
    tried.sort_by_key(|(_, seconds)| seconds.is_none());
    for (place, seconds) in tried {
        observe(&mut points, place, seconds);
    }
    let next = |_| {
        let open = (0..points.len()).filter(|&place| !points[place].is_tried && points[place].hope() < goal.ln());
        let place = open.min_by(|&a, &b| points[a].hope().total_cmp(&points[b].hope()))?;
        observe(&mut points, place, None);
        Some(points[place].schedule.clone())
    };
    (0..count).map_while(next).collect()
}

/// Updates the posterior with one observation. With no `seconds`, the expected time is assumed, which only reduces the
/// variance of similar schedules and so makes them less attractive.
fn observe(points: &mut [Point], place: usize, seconds: Option<f64>) {
    points[place].is_tried = true;
    let seen = &points[place];
    let deviation = (seen.variance.max(0.0) + NOISE.powi(2)).sqrt();
    let surprise = seconds.map_or(0.0, |seconds| (seconds.ln() - seen.mean) / deviation);
    let explained = |point: &Point| point.factor.iter().zip(&seen.factor).map(|(a, b)| a * b).sum::<f64>();
    let column: Vec<_> = points.iter().map(|point| (point.covariance(seen) - explained(point)) / deviation).collect();
    for (point, entry) in points.iter_mut().zip(column) {
        point.mean += entry * surprise;
        point.variance -= entry * entry;
        point.factor.push(entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;

    #[test]
    fn a_knob_that_the_model_underrates_is_found_in_a_few_rounds_and_then_the_search_ends() {
        let (mut ranked, mut truth) = (Vec::new(), BTreeMap::new());
        for number in 0..6 * 6 * 4 * 2 {
            let (rows, columns, split, swap) = (number % 6, number / 6 % 6, number / 36 % 4, number / 144);
            let params = [("BM".into(), 8 << rows), ("BN".into(), 8 << columns)].into();
            let schedule = Schedule { params, split: 1 << split, swap, ..Schedule::default() };
            let seconds = 1.0 + 0.04 * f64::from(rows.abs_diff(3) + columns.abs_diff(2) + split + swap);
            truth.insert(
                schedule.clone(),
                2.0 * seconds * [1.0, 0.95, 0.85, 0.9][split as usize] * [1.0, 0.9][swap as usize],
            );
            ranked.push(Estimate { schedule, seconds, pressure: 0.0 });
        }
        ranked.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        let least = |times: &BTreeMap<Schedule, f64>| times.values().copied().fold(f64::INFINITY, f64::min);
        let mut tried: BTreeMap<_, _> =
            ranked[..8].iter().map(|it| (it.schedule.clone(), truth[&it.schedule])).collect();
        while let next = promising(ranked.iter(), |it| tried.get(it).copied().map(Some), least(&tried), 8)
            && !next.is_empty()
        {
            tried.extend(next.into_iter().map(|it| (it.clone(), truth[&it])));
        }
        assert_eq!(least(&tried), least(&truth));
        assert!(tried.len() < truth.len() / 3, "{} of {}", tried.len(), truth.len());
    }
}
