//! Lets a kernel start while the one before it finishes.
//!
//! Every role waits for that kernel before it touches memory. Memory would then stand idle until the first loads are
//! under way, so with `prefetch` the producer first runs a cut-down copy of itself, which only warms the cache:
//!
//! ```text
//! for tile < min(tiles, 1) { for k < min(steps, prefetch) { prefetch w[n, k] } }
//! await_previous
//! ```
//!
//! That is safe whatever the other kernel is still writing: at worst, an index is stale and the prefetch wasted.

use crate::Refusal;
use crate::context::Context;
use crate::copies::is_weight;
use crate::dead_code::remove_dead_code;
use crate::edit::{Renames, copy_region, rebuild};
use tilewright_ir::{BinaryOp, Builder, Engine, Kernel, Op, Region, Role};

pub fn overlap_launch(kernel: &mut Kernel, cx: Context, roles: &[Role]) -> Result<(), Refusal> {
    let copies_weight =
        |op: &Op| matches!(op, Op::Copy { from, engine: Engine::Bulk { .. }, .. } if is_weight(kernel, from));
    if cx.schedule.prefetch + cx.schedule.stream > 0 && !kernel.ops(kernel.body).any(copies_weight) {
        return Err(Refusal::new("`prefetch` and `stream` need a bulk copy from a tensor with no dynamic dimension"));
    }
    for (number, role) in roles.iter().enumerate().filter(|_| cx.gpu.overlaps_launches) {
        let early = match (number, cx.schedule.prefetch) {
            (0, _) | (_, 0) => kernel.new_region(&[]),
            (_, steps) => prefetching_copy(kernel, role.body, steps),
        };
        Builder::new(kernel, early).effect(Op::AwaitPrevious);
        let early = kernel.regions[early].insts.clone();
        kernel.regions[role.body].insts.splice(0..0, early);
    }
    Ok(())
}

fn prefetching_copy(kernel: &mut Kernel, producer: Region, steps: u32) -> Region {
    let copy = copy_region(kernel, producer, &mut Renames::default());
    for region in kernel.nested_regions(copy) {
        rebuild(kernel, region, |b, inst| {
            b.kernel.insts[inst].op = match b.kernel.insts[inst].op.clone() {
                Op::Copy { from, to, engine: Engine::Bulk { multicast } } if is_weight(b.kernel, &from) => {
                    Op::Prefetch { from, buffer: to.buffer, multicast }
                }
                Op::For { count, init, body } => {
                    let most = if region == copy { 1 } else { steps.cast_signed() };
                    Op::For { count: b.binary_const(BinaryOp::Min, count, most), init, body }
                }
                Op::Claim { first, count, body, .. } => {
                    let mut renames = Renames::default();
                    renames.add(b.kernel.regions[body].params[0], first);
                    renames.apply_within(b.kernel, inst);
                    let left = b.binary(BinaryOp::Sub, count, first);
                    Op::For { count: b.binary_const(BinaryOp::Min, left, 1), init: vec![], body }
                }
                op => op,
            };
            b.append(inst);
        });
    }
    remove_dead_code(kernel, copy, |op| matches!(op, Op::Prefetch { .. }));
    copy
}
