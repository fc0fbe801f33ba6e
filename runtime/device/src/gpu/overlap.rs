//! Decides how far the launches of a known sequence may overlap.
//!
//! A kernel lets the next one start either at once, or after its own wait for the previous one. So the kernels that may be running when a
//! launch starts are those since the last that waited first. A tensor that none of them writes is *settled*, and is read before the wait.

use super::{Call, Parameter};
use std::ops::Range;
use tilewright_passes::Overlap;

/// The addresses that matter to a call's neighbours.
pub struct Footprint {
    /// The place of the parameter that says how far it may overlap them.
    pub parameter: usize,
    /// Those of the tensors that it would read early, and of all that it may write.
    pub watched: Vec<Range<usize>>,
    pub written: Vec<Range<usize>>,
    /// Whether other ranks write some of them.
    pub has_peers: bool,
    /// Whether its schedule lets the next kernel start at once.
    pub is_early: bool,
}

/// The kernels that may be running. `None` stands for unknown ones, which may write anything.
type Running<'a> = [Option<&'a Footprint>];

fn is_written(range: &Range<usize>, running: &Running) -> bool {
    let meets = |other: &Range<usize>| other.start.max(range.start) < other.end.min(range.end);
    running.iter().any(|kernel| kernel.is_none_or(|kernel| kernel.has_peers || kernel.written.iter().any(meets)))
}

/// Each call's parameter. `follows_others` says that kernels from before the sequence may still be running at its start.
fn words(calls: &[(Option<&Footprint>, bool)], follows_others: bool) -> Vec<u32> {
    let mut running = if follows_others { vec![None] } else { Vec::new() };
    let word = |(place, &(footprint, is_dependent)): (usize, &(Option<&'_ Footprint>, bool))| {
        if !is_dependent {
            running.clear();
        }
        let watched = footprint.iter().flat_map(|it| &it.watched).enumerate();
        let stale =
            watched.filter(|(_, range)| is_written(range, &running)).fold(0, |all, it| all | Overlap::bit(it.0));
        // Waiting first delays the next kernel's start, but may settle what that reads.
        let next = calls.get(place + 1).and_then(|next| next.0);
        let settles = |range| is_written(range, &running) && !is_written(range, &[calls[place].0]);
        // After unknown kernels that is always so, and the schedule decides.
        let is_told = running.iter().any(Option::is_none) && footprint.is_some_and(|it| it.is_early);
        let is_early = next.is_some_and(|next| !next.has_peers && (is_told || !next.watched.iter().any(settles)));
        let is_early = is_early && footprint.is_some_and(|it| !it.has_peers);
        if !is_early {
            running.clear();
        }
        running.push(calls[place].0);
        stale | if is_early { Overlap::EARLY } else { 0 }
    };
    calls.iter().enumerate().map(word).collect()
}

/// Tells each of the calls, which will start in this order on one stream, what it may assume.
pub fn overlap(calls: &mut [Call], follows_others: bool) {
    let words =
        words(&Vec::from_iter(calls.iter().map(|call| (call.footprint.as_deref(), call.dependent))), follows_others);
    for (call, word) in calls.iter_mut().zip(words) {
        call.footprint.iter().for_each(|it| call.parameters[it.parameter] = Parameter::new(&word.to_le_bytes()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each number stands for a tensor.
    fn kernel(watched: &[usize], written: &[usize]) -> Footprint {
        let ranges = |tensors: &[usize]| tensors.iter().map(|tensor| 64 * tensor..64 * tensor + 64).collect();
        Footprint {
            parameter: 0,
            watched: ranges(watched),
            written: ranges(written),
            has_peers: false,
            is_early: false,
        }
    }

    fn chain(kernels: &[Footprint], follows_others: bool) -> Vec<u32> {
        words(&Vec::from_iter(kernels.iter().map(|it| (Some(it), true))), follows_others)
    }

    #[test]
    fn a_tensor_is_settled_unless_a_kernel_that_may_be_running_writes_it() {
        let kernels = [kernel(&[0], &[1]), kernel(&[0, 1], &[2]), kernel(&[0, 2], &[3])];
        assert_eq!(chain(&kernels, false), [Overlap::EARLY, Overlap::EARLY | 0b10, 0b10]);
        assert_eq!(chain(&kernels, true), [0b1, Overlap::EARLY | 0b10, 0b10]);
    }

    #[test]
    fn a_kernel_waits_first_where_that_settles_what_the_next_reads() {
        let kernels = [kernel(&[], &[1]), kernel(&[], &[2]), kernel(&[1], &[3])];
        assert_eq!(chain(&kernels, false), [Overlap::EARLY, 0, 0]);
    }

    #[test]
    fn after_unknown_kernels_a_schedule_may_start_the_next_at_once_with_nothing_settled() {
        let kernels = [Footprint { is_early: true, ..kernel(&[], &[1]) }, kernel(&[0], &[2])];
        assert_eq!(chain(&kernels, true), [Overlap::EARLY, 0b1]);
    }

    #[test]
    fn nothing_is_settled_after_an_unknown_kernel_or_one_with_peers() {
        let (reader, shared) = (kernel(&[0], &[1]), Footprint { has_peers: true, ..kernel(&[], &[]) });
        for before in [None, Some(&shared)] {
            assert_eq!(words(&[(before, true), (Some(&reader), true)], false), [0, 0b1]);
            assert_eq!(words(&[(before, true), (Some(&reader), false)], false), [0, 0]);
        }
    }
}
