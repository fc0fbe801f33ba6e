//! The other sizes at which a winner is checked.
//!
//! A row serves a range of token counts, but is measured at one, which is usually a multiple of every tile size. So a
//! schedule that misses a last, partial tile would pass there.

use crate::interpreted::Program;
use crate::roles::Roles;
use tilewright_jit::{Error, Jit, bucket, bucket_range, served_range};
use tilewright_ops::Op;

/// The op at odd sizes within its row's range. A library op gets only one, because the conformance suite already covers
/// many sizes. So does a file in its place, which has its [probes](crate::probe) too.
pub fn ragged_ops(jit: &Jit, op: &Op) -> Result<Vec<Op>, Error> {
    let (tokens, served) = (op.tokens(), served_range(op.tokens()));
    let nearby = op.with_tokens(odd_up_to(tokens - 1).max(1));
    let mut ops = vec![nearby];
    if op.definition().source().is_some() {
        let roles = Roles::of(&Program::of(jit, op)?.kernels);
        let others = |pick: &dyn Fn(u32) -> u32| op.with_other_sizes(|size| if size == 0 { 0 } else { pick(size) });
        // Given tensors grow by repetition, so at a larger size a scatter would write one element twice.
        if roles.scattering.is_empty() {
            let larger = others(&|size| odd_up_to(bucket(size)));
            ops = vec![larger.and_then(|op| op.with_tokens(odd_up_to(*served.end())))];
        }
        ops.push(others(&|size| *bucket_range(size).start()).and_then(|op| op.with_tokens(*served.start())));
        let fewer = |op: Op, name: &String| match op.setting(name).and_then(|count| count.parse::<u32>().ok()) {
            Some(count @ 2..) => op.with_argument(name, odd_up_to(count - 1)),
            _ => Ok(op),
        };
        ops.push(roles.counts.iter().try_fold(op.clone(), fewer));
    }
    let is_other = |other: &Op| sizes(other) != sizes(op) || other.arguments() != op.arguments();
    // Drop sizes that exceed a tensor's limits, because they can never be requested.
    Ok(ops.into_iter().flatten().filter(is_other).collect())
}

fn odd_up_to(size: u32) -> u32 {
    if size > 2 { (size - 1) | 1 } else { size }
}

fn sizes(op: &Op) -> Vec<Vec<usize>> {
    op.inputs().iter().chain(op.outputs()).map(|spec| spec.shape.clone()).collect()
}
