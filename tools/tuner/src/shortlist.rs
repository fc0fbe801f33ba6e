//! Which schedules of a kernel are worth measuring, and in what order.

use std::collections::{BTreeMap, BTreeSet};
use tilewright_jit::model::Estimate;
use tilewright_passes::Schedule;

/// A schedule moves down the list by this factor for each one ahead of it with the same parameters. The model is surer
/// of the knobs than of the tile sizes, so many sizes are tried before many settings of one.
const SAMENESS: f64 = 1.05;
/// What the model expects to be this much slower than its best is not tried, unless there are only a few.
const HOPELESS: f64 = 2.0;
const FEW: usize = 3;
/// The most neighbours with other tiles, and with another knob.
const NEAR: usize = 6;

/// At most `count` of the `ranked` schedules, in the order to try them.
pub fn diverse<'a>(ranked: impl IntoIterator<Item = &'a Estimate>, count: usize) -> Vec<Schedule> {
    let (mut ahead, mut scored) = (BTreeMap::new(), Vec::new());
    let mut limit = None;
    for Estimate { schedule, seconds } in ranked {
        let same = ahead.entry(&schedule.params).and_modify(|same| *same += 1).or_insert(0);
        if *seconds <= *limit.get_or_insert(seconds * HOPELESS) || scored.len() < FEW {
            scored.push((seconds * SAMENESS.powi(*same), schedule));
        }
    }
    scored.sort_by(|a, b| a.0.total_cmp(&b.0));
    scored.into_iter().take(count).map(|(_, schedule)| schedule.clone()).collect()
}

/// What is close to a winner: other tiles one step away, one knob turned, and the settings that the model never varies.
pub fn neighbours<'a>(best: &Schedule, ranked: impl Iterator<Item = &'a Estimate> + Clone) -> Vec<Schedule> {
    let others = ranked.map(|estimate| &estimate.schedule);
    let mut sizes = BTreeSet::new();
    let resized =
        others.clone().filter(|other| differences(&other.params, &best.params) == 1 && sizes.insert(&other.params));
    // A ring's depth follows from the rest.
    let knobs = |schedule: &Schedule| Schedule { stages: 1, ..schedule.clone() }.fields().into_iter().collect();
    let turned = others.filter(|other| other.params == best.params && differences(&knobs(other), &knobs(best)) == 1);

    let depths =
        [best.stages.saturating_sub(1), best.stages * 2 / 3, best.stages / 2].into_iter().filter(|&stages| stages >= 2);
    let bands = [1, 4, 16].into_iter().filter(|_| best.band > 1);
    let prefetches = [0, best.prefetch / 2, best.prefetch * 2].into_iter().filter(|_| best.prefetch > 0);
    (turned.take(NEAR).chain(resized.take(NEAR)).cloned())
        .chain(depths.map(|stages| Schedule { stages, ..best.clone() }))
        .chain(bands.map(|band| Schedule { band, ..best.clone() }))
        .chain(prefetches.map(|prefetch| Schedule { prefetch, ..best.clone() }))
        .chain((best.stages > 1).then(|| Schedule { stream: (best.stream == 0).into(), ..best.clone() }))
        .chain((best.stages > 1).then(|| Schedule { queue: (best.queue == 0).into(), ..best.clone() }))
        .collect()
}

fn differences(a: &BTreeMap<String, u32>, b: &BTreeMap<String, u32>) -> usize {
    a.iter().filter(|&(name, value)| b.get(name) != Some(value)).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_tiles_overtake_other_knobs_and_the_hopeless_are_left_out() {
        let ranked =
            [(64, 4, 1.0), (64, 8, 1.01), (128, 4, 1.03), (256, 4, 2.5)].map(|(size, warps, seconds)| Estimate {
                schedule: Schedule { params: [("BM".into(), size)].into(), warps, ..Schedule::default() },
                seconds,
            });
        let order: Vec<_> = diverse(&ranked, 9).iter().map(Schedule::to_string).collect();
        assert_eq!(order, ["BM=64", "BM=128", "BM=64,warps=8"]);
    }
}
