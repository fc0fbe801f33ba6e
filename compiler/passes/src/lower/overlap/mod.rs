//! Programmatic dependent launch: lets a kernel do useful work while those before it finish.
//!
//! Every partition waits for the previous kernel before it touches memory that may be in use, and no sooner. What it may read before
//! that depends on its neighbours in the stream, so the launcher tells it which tensors are *settled*, and one binary serves anywhere.

mod hoist;
mod preload;

use crate::context::Context;
use crate::edit::ops_within;
use crate::plan::KernelPlan;
use tilewright_ir::{Builder, CompareOp, Inst, Kernel, Op, Partition, Region, Value};

/// The most registers of a thread that hoisted loads may take, in a kernel without pipelines and in one with them.
const HOISTED_REGISTERS: u32 = 96;
const HOISTED_BESIDE_DOTS: u32 = 16;
/// A producer has few to spare.
const HOISTED_BY_PRODUCER: u32 = 2;

pub fn overlap_launch(kernel: &mut Kernel, cx: Context, plan: &KernelPlan, partitions: &[Partition]) {
    for (number, partition) in partitions.iter().enumerate().filter(|_| cx.gpu.overlaps_launches) {
        let spare = plan.registers.limit.saturating_sub(plan.registers.needed);
        let (ahead, registers) = match number {
            0 if kernel.pipelines.is_empty() => (Vec::new(), spare.min(HOISTED_REGISTERS)),
            0 => (Vec::new(), (spare / 2).min(HOISTED_BESIDE_DOTS)),
            _ => (preload::head_start(kernel, partition.body, cx.schedule.prefetch), HOISTED_BY_PRODUCER),
        };
        // Without pipelines, the registers would cost a launch of many waves some of its occupancy.
        let hoists = (cx.schedule.prefetch > 0 || !kernel.pipelines.is_empty()) && !kernel.has_peers();
        wait_late(kernel, partition.body, hoists.then_some(registers));
        kernel.regions[partition.body].insts.splice(0..0, ahead);
    }
}

/// The place of a region's first instruction from `start` on that must come after the wait, or its length.
fn first_to_wait(kernel: &Kernel, region: Region, start: usize) -> usize {
    // All kernels of a stream take their tiles from one counter.
    let waits = |op: &Op| op.view().is_some() || op.has_effect() || matches!(op, Op::Claim { .. });
    let is_free = |inst: &&Inst| !ops_within(kernel, **inst).any(waits);
    start + kernel.regions[region].insts[start..].iter().take_while(is_free).count()
}

/// In a loop over tiles, the first step waits, once it has worked out which tile is its own. A block with no tile waits
/// too, since the next kernel takes this one's end for the end of all before it. `hoisted` is the registers for loads that move up.
fn wait_late(kernel: &mut Kernel, partition: Region, hoisted: Option<u32>) {
    let place_in = |kernel: &mut Kernel, region| {
        let early = hoisted.map_or(0, |registers| hoist::hoist_loads(kernel, region, registers, true));
        first_to_wait(kernel, region, early)
    };
    let place = first_to_wait(kernel, partition, 0);
    match kernel.regions[partition].insts.get(place).map(|&inst| &kernel.insts[inst].op) {
        Some(&Op::For { count, body, .. }) => {
            let (step, inner) = (kernel.regions[body].params[0], place_in(kernel, body));
            insert(kernel, body, inner, |b| wait_unless_positive(b, step));
            insert(kernel, partition, place + 1, |b| wait_unless_positive(b, count));
        }
        _ => {
            let place = place_in(kernel, partition);
            insert(kernel, partition, place, wait);
            let tile = |&inst: &Inst| match kernel.insts[inst].op {
                Op::For { body, .. } | Op::Claim { body, .. } => Some(body),
                _ => None,
            };
            if let Some((body, registers)) = kernel.regions[partition].insts.iter().rev().find_map(tile).zip(hoisted) {
                hoist::hoist_loads(kernel, body, registers, false);
            }
        }
    }
}

fn wait(b: &mut Builder) {
    b.effect(Op::AwaitPrevious);
    b.effect(Op::LaunchDependents);
}

fn wait_unless_positive(b: &mut Builder, value: Value) {
    let zero = b.constant(0);
    let waits = b.compare(CompareOp::Le, value, zero);
    b.when(waits, wait);
}

fn insert(kernel: &mut Kernel, region: Region, place: usize, build: impl FnOnce(&mut Builder)) {
    let rest = kernel.regions[region].insts.split_off(place);
    build(&mut Builder::new(kernel, region));
    kernel.regions[region].insts.extend(rest);
}
