//! The other sizes at which a winner is checked.
//!
//! A row serves a range of token counts, but is measured at one, which is usually a multiple of every tile size. So a
//! schedule that misses a last, partial tile would pass there.

use tilewright_jit::{bucket, bucket_range, served_range};
use tilewright_ops::Op;

/// The op at odd sizes within the range of its row. Index tensors can be cut short but not made up, so an op that has
/// them only gets fewer tokens. A library op is checked at all sorts of sizes by the conformance suite, and gets one.
pub fn ragged_ops(op: &Op, has_indices: bool) -> Vec<Op> {
    let (tokens, served) = (op.tokens(), served_range(op.tokens()));
    let odd_up_to = |size: u32| if size > 2 { (size - 1) | 1 } else { size };
    let nearby = op.with_tokens(odd_up_to(tokens - 1).max(1));
    let others = |pick: &dyn Fn(u32) -> u32| op.with_other_sizes(|size| if size == 0 { 0 } else { pick(size) });
    let ops = match op.source() {
        None => vec![nearby],
        Some(_) if has_indices => vec![nearby, op.with_tokens(*served.start())],
        Some(_) => vec![
            others(&|size| *bucket_range(size).start()).and_then(|op| op.with_tokens(*served.start())),
            others(&|size| odd_up_to(bucket(size))).and_then(|op| op.with_tokens(odd_up_to(*served.end()))),
        ],
    };
    // A size past a tensor's limits can never be asked for.
    let mut ops: Vec<_> = ops.into_iter().flatten().filter(|other| sizes(other) != sizes(op)).collect();
    ops.dedup_by_key(|op| sizes(op));
    ops
}

fn sizes(op: &Op) -> Vec<Vec<usize>> {
    op.inputs().iter().chain(op.outputs()).map(|spec| spec.shape.clone()).collect()
}
