//! Keeps memory busy between kernels. Before it waits, the producer runs a cut-down copy of itself.
//!
//! ```text
//! if are_settled w {
//!     for tile { for k { copy w[n, k] to slot[reserve]; break_if stops_reserving }; break_if stops_reserving }
//! } else {
//!     for tile < min(tiles, 1) { for k < min(steps, prefetch) { prefetch w[n, k] } }
//! }
//! await_previous
//! for tile { for k { slot = acquire; copy a[m, k] to slot; if !was_reserved { copy w[n, k] to slot }; commit } }
//! ```
//!
//! Settled weights go straight to their slots. They are paced, since a burst would queue up in front of the loads of the kernels that are
//! still running. A prefetch into the L2 gains less, but is safe whatever those write: at worst an index is stale, and it is wasted.

use super::hoist::stays_in_thread;
use crate::analysis::alignment::is_weight;
use crate::canonicalize::dead_code::remove_dead_code;
use crate::edit::{Renames, copy_region, ops_within, rebuild, rebuild_all};
use std::collections::BTreeSet;
use tilewright_ir::{BinaryOp, Builder, Elem, Engine, Inst, Kernel, Op, Pipeline, Region, Type, Value};

/// What the producer should run first. This also makes the producer skip the copies that are then under way.
pub fn head_start(kernel: &mut Kernel, producer: Region, prefetched_steps: u32) -> Vec<Inst> {
    let prefetching = prefetching_copy(kernel, producer, prefetched_steps);
    let Some((pipeline, preloading)) = preloading_copy(kernel, producer) else {
        return kernel.regions[prefetching].insts.clone();
    };
    skip_preloaded(kernel, producer, pipeline);
    let tensors: BTreeSet<_> = kernel.ops(preloading).filter_map(Op::view).map(|view| view.tensor).collect();
    let ahead = kernel.new_region(&[]);
    let mut b = Builder::new(kernel, ahead);
    let condition = flag(&mut b, Op::AreSettled(tensors.into_iter().collect()));
    b.effect(Op::If { condition, then: preloading, otherwise: prefetching });
    kernel.regions[ahead].insts.clone()
}

fn flag(b: &mut Builder, op: Op) -> Value {
    b.value(op, Type::scalar(Elem::Bool))
}

/// For an asynchronous copy of a weight, its pipeline and its bytes.
fn weight_copy(kernel: &Kernel, op: &Op) -> Option<(Pipeline, u32)> {
    let Op::Copy { from, to, engine } = op else { return None };
    let is_plain = match engine {
        Engine::Tma { .. } => from.ragged_axis().is_none(),
        _ => *engine == Engine::Async,
    };
    let (buffer, is_constant) = (&kernel.buffers[to.buffer], !kernel.tensors[from.tensor].mutable);
    buffer.pipeline.filter(|_| is_plain && is_constant && is_weight(kernel, from)).map(|it| (it, buffer.slot_bytes()))
}

/// A copy of the producer that takes only its first tile from a queue.
fn copy_without_queue(kernel: &mut Kernel, producer: Region) -> Region {
    let copy = copy_region(kernel, producer, &mut Renames::default());
    rebuild(kernel, copy, |b, inst| {
        if let Op::Claim { first, count, body, .. } = b.kernel.insts[inst].op {
            let mut renames = Renames::default();
            renames.add(b.kernel.regions[body].params[0], first);
            renames.apply_within(b.kernel, inst);
            let left = b.binary(BinaryOp::Sub, count, first);
            b.kernel.insts[inst].op = Op::For { count: b.binary_const(BinaryOp::Min, left, 1), init: vec![], body };
        }
        b.append(inst);
    });
    copy
}

/// Whether its warps can go their own ways. They see the previous kernel's progress at different times.
fn needs_no_barrier(kernel: &Kernel, region: Region) -> bool {
    let is_control = |op: &Op| matches!(op, Op::For { .. } | Op::If { .. } | Op::BreakIf(_));
    kernel.ops(region).all(|op| stays_in_thread(op) || is_control(op) || op.view().is_some() || op.has_effect())
}

/// The pipeline that holds the most weights, and the code that fills its slots with them.
fn preloading_copy(kernel: &mut Kernel, producer: Region) -> Option<(Pipeline, Region)> {
    let held = |&(pipeline, bytes): &(Pipeline, u32)| bytes * kernel.pipelines[pipeline].slots;
    let (pipeline, _) = kernel.ops(producer).filter_map(|op| weight_copy(kernel, op)).max_by_key(held)?;
    // The turns that it reserves must be the first that the producer takes, so the code has to stop whole.
    let acquires = kernel.ops(producer).filter(|&op| *op == Op::Acquire(pipeline)).count();
    if acquires != 1 || kernel.has_peers() || kernel.ops(producer).any(|op| matches!(op, Op::BreakIf(_))) {
        return None;
    }
    let copy = copy_without_queue(kernel, producer);
    let bytes_of = |kernel: &Kernel, op: &Op| weight_copy(kernel, op).filter(|it| it.0 == pipeline).map(|it| it.1);
    let bytes = kernel.ops(copy).filter_map(|op| bytes_of(kernel, op)).sum();
    rebuild_all(kernel, copy, |b, inst| match &b.kernel.insts[inst].op {
        op @ Op::Copy { .. } if bytes_of(b.kernel, op).is_none() => {}
        op if *op == Op::Acquire(pipeline) => {
            b.kernel.insts[inst].op = Op::Reserve(pipeline);
            b.append(inst);
        }
        _ => b.append(inst),
    });
    remove_dead_code(kernel, copy, |op| matches!(op, Op::Copy { .. } | Op::Reserve(_)));
    let reserves = |inst: &Inst| ops_within(kernel, *inst).any(|op| matches!(op, Op::Reserve(_)));
    let body = |inst: Inst| if let Op::For { body, .. } = kernel.insts[inst].op { Some(body) } else { None };
    let loops: Vec<_> = kernel.walk(copy).into_iter().filter(reserves).filter_map(body).collect();
    for (depth, &body) in loops.iter().rev().enumerate() {
        let mut b = Builder::new(kernel, body);
        let stops = flag(&mut b, Op::StopsReserving { pipeline, bytes: if depth == 0 { bytes } else { 0 } });
        b.effect(Op::BreakIf(stops));
    }
    let reads_constants = kernel.ops(copy).filter_map(Op::view).all(|view| !kernel.tensors[view.tensor].mutable);
    (reads_constants && needs_no_barrier(kernel, copy)).then_some((pipeline, copy))
}

fn skip_preloaded(kernel: &mut Kernel, producer: Region, pipeline: Pipeline) {
    let mut is_due = None;
    rebuild_all(kernel, producer, |b, inst| {
        let op = b.kernel.insts[inst].op.clone();
        match weight_copy(b.kernel, &op) {
            Some((own, _)) if own == pipeline => b.when(is_due.expect("a slot is acquired first"), |b| b.append(inst)),
            _ => b.append(inst),
        }
        if op == Op::Acquire(pipeline) {
            let was_reserved = flag(b, Op::WasReserved(pipeline));
            is_due = Some(b.binary_const(BinaryOp::Xor, was_reserved, true));
        }
    });
}

/// Prefetches the first `steps` of weights, and of rows that are gathered in runs, as a cache's pages are.
fn prefetching_copy(kernel: &mut Kernel, producer: Region, steps: u32) -> Region {
    if steps == 0 {
        return kernel.new_region(&[]);
    }
    let copy = copy_without_queue(kernel, producer);
    for region in kernel.nested_regions(copy) {
        rebuild(kernel, region, |b, inst| {
            b.kernel.insts[inst].op = match b.kernel.insts[inst].op.clone() {
                Op::Copy { from, to, engine: Engine::Tma { multicast } }
                    if from.mode.run > 1 || (is_weight(b.kernel, &from) && from.ragged_axis().is_none()) =>
                {
                    Op::Prefetch { from, buffer: to.buffer, multicast }
                }
                Op::For { count, init, body } => {
                    let most = if region == copy { 1 } else { steps.cast_signed() };
                    Op::For { count: b.binary_const(BinaryOp::Min, count, most), init, body }
                }
                op => op,
            };
            b.append(inst);
        });
    }
    remove_dead_code(kernel, copy, |op| matches!(op, Op::Prefetch { .. }));
    if needs_no_barrier(kernel, copy) { copy } else { kernel.new_region(&[]) }
}
