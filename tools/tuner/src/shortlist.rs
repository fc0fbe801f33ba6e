//! Which schedules of a kernel are worth measuring, and in what order.

use std::collections::{BTreeMap, BTreeSet};
use tilewright_jit::model::Estimate;
use tilewright_passes::Schedule;

/// A schedule is penalised by this factor for each better one with the same tile sizes. The cost model predicts the
/// other fields better than tile sizes, so many sizes are tried before many variants of one.
const SAMENESS: f64 = 1.05;
/// Schedules that are predicted to be this factor slower than the best are not tried, unless there are only a few.
const HOPELESS: f64 = 2.0;
const FEW: usize = 3;
/// The most neighbours with other tiles.
const NEAR: usize = 6;

/// At most `count` of the `ranked` schedules, in the order to try them.
pub fn diverse<'a>(ranked: impl IntoIterator<Item = &'a Estimate>, count: usize) -> Vec<Schedule> {
    let (mut ahead, mut scored) = (BTreeMap::new(), Vec::new());
    let mut limit = None;
    for Estimate { schedule, seconds, .. } in ranked {
        let same = ahead.entry(&schedule.params).and_modify(|same| *same += 1).or_insert(0);
        if *seconds <= *limit.get_or_insert(seconds * HOPELESS) || scored.len() < FEW {
            scored.push((seconds * SAMENESS.powi(*same), schedule));
        }
    }
    scored.sort_by(|a, b| a.0.total_cmp(&b.0));
    scored.into_iter().take(count).map(|(_, schedule)| schedule.clone()).collect()
}

/// A winner's neighbours: one tile size changed, one other field changed, or a field that the cost model never varies.
pub fn neighbours<'a>(best: &Schedule, ranked: impl Iterator<Item = &'a Estimate> + Clone) -> Vec<Schedule> {
    let others = ranked.map(|estimate| &estimate.schedule);
    let mut sizes = BTreeSet::new();
    let resized =
        others.clone().filter(|other| differences(&other.params, &best.params) == 1 && sizes.insert(&other.params));
    // The model holds these fixed, or they follow from the rest. A cluster's size and axis are one choice.
    let knobs = |it: &Schedule| {
        let cluster = it.cluster + it.cluster_axis;
        let plain = Schedule {
            stages: if it.early == 1 { it.stages } else { 1 },
            band: 1,
            prefetch: 0,
            stream: 0,
            queue: 0,
            early: 0,
            cluster,
            cluster_axis: 0,
            ..it.clone()
        };
        plain.fields().into_iter().collect::<BTreeMap<_, _>>()
    };
    let (own, mut settings) = (knobs(best), BTreeSet::new());
    // The model starts early only the kernels that stage no loads.
    let has_early = others.clone().any(|other| other.early == 1 && other.params == best.params);
    let is_staged = best.stages > 1 && !has_early;
    let turned = others.filter(|other| {
        other.params == best.params && differences(&knobs(other), &own) == 1 && settings.insert(knobs(other))
    });

    let depths =
        [best.stages.saturating_sub(1), best.stages * 2 / 3, best.stages / 2].into_iter().filter(|&stages| stages >= 2);
    let bands = [1, 4, 16].into_iter().filter(|_| best.band > 1);
    let prefetches = [0, best.prefetch / 2, best.prefetch * 2].into_iter().filter(|_| best.prefetch > 0);
    (has_early.then(|| Schedule { early: (best.early == 0).into(), ..best.clone() }).into_iter())
        .chain(turned.chain(resized.take(NEAR)).cloned())
        .chain(depths.map(|stages| Schedule { stages, ..best.clone() }))
        .chain(bands.map(|band| Schedule { band, ..best.clone() }))
        .chain(prefetches.map(|prefetch| Schedule { prefetch, ..best.clone() }))
        .chain(is_staged.then(|| Schedule { stream: (best.stream == 0).into(), ..best.clone() }))
        .chain(is_staged.then(|| Schedule { queue: (best.queue == 0).into(), ..best.clone() }))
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
                pressure: 0.0,
            });
        let order: Vec<_> = diverse(&ranked, 9).iter().map(Schedule::to_string).collect();
        assert_eq!(order, ["BM=64", "BM=128", "BM=64,warps=8"]);
    }

    #[test]
    fn no_cluster_is_a_neighbour_of_one_along_either_axis_whatever_the_model_thinks() {
        let with = |cluster, cluster_axis| Schedule { cluster, cluster_axis, ..Schedule::default() };
        let ranked = [(2, 1, 1.0), (2, 0, 1.1), (1, 0, 9.0)].map(|(size, axis, seconds)| Estimate {
            schedule: with(size, axis),
            seconds,
            pressure: 0.0,
        });
        assert_eq!(neighbours(&with(2, 1), ranked.iter()), [with(2, 0), with(1, 0)]);
    }
}
