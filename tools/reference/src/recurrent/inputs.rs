//! Inputs for a recurrent layer like those that it gets in a model.

use crate::{Random, drawn, ints, shape};
use rand::RngExt;
use rand::seq::index;
use tilewright_ops::{HostTensors, Op};

/// The rows of a run in a decode that has `runs`: a token, and three that a draft proposes.
const RUN: usize = 4;

/// Replaces the tensors for which normal numbers would not do. The tokens are shared evenly among the sequences, each of
/// which resumes from a slot of its own. Heads remember from about ten tokens to thousands.
pub(crate) fn set_typical(op: &Op, inputs: &mut HostTensors, random: &mut Random) {
    let (tokens, count, pool) = (shape(op, "out")[0], shape(op, "slots")[0], shape(op, "states")[0]);
    let start = |s: usize| (tokens * s / count) as i32;
    let run = if shape(op, "runs").is_empty() { 1 } else { RUN };
    let rows = |s: usize| if s.is_multiple_of(run) { run.min(count - s) as i32 } else { 0 };
    for (name, tensor) in inputs {
        let each = |value: &dyn Fn(usize) -> i32| ints(&[count], (0..count).map(value));
        *tensor = match name.as_str() {
            "a_log" => drawn(&tensor.spec(name), random, |it| it.random_range(-4.0..0.0)),
            "dt_bias" => drawn(&tensor.spec(name), random, |it| it.random_range(-4.0..-1.0)),
            "slots" => {
                let slots = index::sample(random, pool, count.min(pool)).into_vec();
                each(&|s| slots.get(s).filter(|_| rows(s) > 0).map_or(-1, |&slot| slot as i32))
            }
            "lengths" => each(&|s| start(s + 1) - start(s) + 1),
            "runs" => ints(&[count, 2], (0..count).flat_map(|s| [rows(s), rows(s).min(1 + (s / RUN % RUN) as i32)])),
            "query_starts" => each(&start),
            "query_counts" => each(&|s| start(s + 1) - start(s)),
            _ => continue,
        };
    }
}
