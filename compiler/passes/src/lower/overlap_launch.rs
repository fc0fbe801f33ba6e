//! Lets a kernel start while the one before it finishes.
//!
//! Every partition waits for that kernel before it touches memory, and no sooner. Memory would then stand idle until the first loads are
//! under way, so with `prefetch` the producer first runs a cut-down copy of itself, which only warms the cache:
//!
//! ```text
//! for tile < min(tiles, 1) { for k < min(steps, prefetch) { prefetch w[n, k] } }
//! await_previous
//! ```
//!
//! That is safe whatever the other kernel is still writing: at worst, an index is stale and the prefetch wasted.

use crate::analysis::alignment::is_weight;
use crate::canonicalize::dead_code::remove_dead_code;
use crate::context::Context;
use crate::edit::{Renames, copy_region, ops_within, rebuild};
use tilewright_ir::{BinaryOp, Builder, CompareOp, Engine, Kernel, Op, Partition, Region, Value};

pub fn overlap_launch(kernel: &mut Kernel, cx: Context, partitions: &[Partition]) {
    // With `early`, the next kernel has been let start already.
    let wait: &[Op] =
        if cx.schedule.early == 1 { &[Op::AwaitPrevious] } else { &[Op::AwaitPrevious, Op::LaunchDependents] };
    for (number, partition) in partitions.iter().enumerate().filter(|_| cx.gpu.overlaps_launches) {
        let early = match (number, cx.schedule.prefetch) {
            (0, _) | (_, 0) => kernel.new_region(&[]),
            (_, steps) => prefetching_copy(kernel, partition.body, steps),
        };
        wait_late(kernel, partition.body, wait);
        let early = kernel.regions[early].insts.clone();
        kernel.regions[partition.body].insts.splice(0..0, early);
    }
}

/// The place of a region's first instruction that must come after the wait, or its length.
fn first_to_wait(kernel: &Kernel, region: Region) -> usize {
    // All kernels of a stream take their tiles from one counter.
    let waits = |op: &Op| op.view().is_some() || op.has_effect() || matches!(op, Op::Claim { .. });
    kernel.regions[region].insts.iter().take_while(|&&inst| !ops_within(kernel, inst).any(waits)).count()
}

/// In a loop over tiles, the first step waits, once it has worked out which tile is its own. A block with no tile waits
/// too, since the next kernel takes this one's end for the end of all before it.
fn wait_late(kernel: &mut Kernel, partition: Region, wait: &[Op]) {
    let place = first_to_wait(kernel, partition);
    match kernel.regions[partition].insts.get(place).map(|&inst| &kernel.insts[inst].op) {
        Some(&Op::For { count, body, .. }) => {
            let step = kernel.regions[body].params[0];
            insert(kernel, body, first_to_wait(kernel, body), |b| wait_unless_positive(b, step, wait));
            insert(kernel, partition, place, |b| wait_unless_positive(b, count, wait));
        }
        _ => insert(kernel, partition, place, |b| wait.iter().for_each(|op| b.effect(op.clone()))),
    }
}

fn wait_unless_positive(b: &mut Builder, value: Value, wait: &[Op]) {
    let zero = b.constant(0);
    let waits = b.compare(CompareOp::Le, value, zero);
    b.when(waits, |b| wait.iter().for_each(|op| b.effect(op.clone())));
}

fn insert(kernel: &mut Kernel, region: Region, place: usize, build: impl FnOnce(&mut Builder)) {
    let rest = kernel.regions[region].insts.split_off(place);
    build(&mut Builder::new(kernel, region));
    kernel.regions[region].insts.extend(rest);
}

fn prefetching_copy(kernel: &mut Kernel, producer: Region, steps: u32) -> Region {
    let copy = copy_region(kernel, producer, &mut Renames::default());
    for region in kernel.nested_regions(copy) {
        rebuild(kernel, region, |b, inst| {
            b.kernel.insts[inst].op = match b.kernel.insts[inst].op.clone() {
                Op::Copy { from, to, engine: Engine::Tma { multicast } }
                    if is_weight(b.kernel, &from) && from.ragged_axis().is_none() =>
                {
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
