//! Gives the pipelines their depths and the buffers their places. Buffers that are never in use together share their bytes.

use super::tensor_memory::PRODUCTS_IN_FLIGHT;
use super::{Budget, KernelPlan, Place};
use crate::Refusal;
use crate::analysis::outline::Outline;
use crate::context::Context;
use cranelift_entity::{EntityRef, PrimaryMap};
use std::ops::Range;
use tilewright_ir::{Buffer, BufferData, Engine, Few};

/// A pipeline between partitions has two barriers for each slot: full and empty.
pub const BARRIER_BYTES: u32 = 8;

/// How many tiles the producer can be ahead.
pub const MAILBOX_SLOTS: u32 = 8;

/// The lifetime of a buffer that other warps or TMA may use at any time.
pub const ALWAYS: Range<u32> = 0..u32::MAX;

/// A pipeline outside the innermost loop turns once per pass of that loop: one slot ahead hides its latency.
const OUTER_SLOTS: u32 = 2;

impl KernelPlan {
    pub(super) fn add_buffer(&mut self, data: BufferData, lifetime: Range<u32>) -> Buffer {
        self.lifetimes.push(lifetime);
        self.buffers.push(data)
    }
}

/// The shared memory that each block may have.
pub fn limit(cx: Context) -> u32 {
    let share = cx.gpu.processor_shared_bytes / cx.schedule.resident - cx.gpu.reserved_shared_bytes;
    share.min(cx.gpu.shared_bytes)
}

pub fn check(bytes: u32, limit: u32) -> Result<(), Refusal> {
    if bytes <= limit {
        return Ok(());
    }
    Err(Refusal::new(format!(
        "the schedule needs {bytes} bytes of shared memory, and a block may have {limit}: use fewer `stages` or a \
         smaller tile"
    )))
}

/// Puts each buffer above those that are in use with it, the most aligned first. Gives the end of the highest.
pub fn place(buffers: &mut PrimaryMap<Buffer, BufferData>, lifetimes: &[Range<u32>]) -> u32 {
    let mut order: Vec<(Buffer, u32)> = buffers.keys().map(|buffer| (buffer, 0)).collect();
    order.sort_by_key(|&(buffer, _)| std::cmp::Reverse(buffers[buffer].alignment()));
    for next in 0..order.len() {
        let (data, own) = (&mut buffers[order[next].0], &lifetimes[order[next].0.index()]);
        let meets = |other: &Range<u32>| other.start < own.end && own.start < other.end;
        let below =
            order[..next].iter().filter(|(other, _)| meets(&lifetimes[other.index()])).map(|&(_, end)| end).max();
        data.stride = data.slot_bytes().next_multiple_of(data.alignment());
        data.offset = below.unwrap_or(0).checked_next_multiple_of(data.alignment()).unwrap_or(u32::MAX);
        order[next].1 = data.offset.saturating_add(data.stride.saturating_mul(data.slots));
    }
    order.into_iter().map(|(_, end)| end).max().unwrap_or(0)
}

/// With `trims`, `stages` is lowered until the buffers fit.
pub fn fit_stages(plan: &mut KernelPlan, outline: &Outline, cx: Context, trims: bool) {
    let (limit, scratch) = (limit(cx), likely_scratch(plan, outline).max(4 * u32::from(plan.has_workspace)));
    if trims {
        let slot =
            |loads: &Few<usize>| loads.iter().map(|&it| plan.buffers[plan.staged(it).buffer].slot_bytes()).sum::<u32>();
        let widest = plan.groups.iter().filter(|group| group.is_deep).map(|group| slot(&group.loads)).max();
        let in_registers = if plan.pipelines.is_empty() && outline.has_streams() { 2 } else { 1 };
        plan.schedule.stages = plan.schedule.stages.min(widest.map_or(in_registers, |widest| limit / widest + 1));
    }
    loop {
        set_depths(plan, cx);
        place(&mut plan.buffers, &plan.lifetimes);
        plan.shared = Budget { needed: certain_bytes(plan).saturating_add(scratch), limit };
        if !trims || plan.shared.excess() == 0 || plan.schedule.stages <= 1 + cx.schedule.lag {
            return;
        }
        plan.schedule.stages -= 1;
    }
}

fn set_depths(plan: &mut KernelPlan, cx: Context) {
    let stages = plan.schedule.stages;
    for group in &plan.groups {
        let by_threads = group.loads.iter().all(|&load| plan.staged(load).engine == Engine::Threads);
        plan.pipelines[group.pipeline].slots = match (group.is_deep, cx.gpu.specializes_warps) {
            // The registers that the loads wait in are a stage too.
            (true, false) if by_threads => (stages - 1).max(1),
            (true, _) => stages,
            (false, false) => 1,
            (false, true) if plan.is_tight => 1,
            (false, true) => stages.min(OUTER_SLOTS),
        };
    }
    for buffer in plan.buffers.values_mut() {
        buffer.slots = buffer.pipeline.map_or(buffer.slots, |pipeline| plan.pipelines[pipeline].slots);
    }
}

/// The bytes that the kernel needs whatever its layouts: buffers, barriers and the flag beside them, and the sums that split-K sends.
pub fn certain_bytes(plan: &KernelPlan) -> u32 {
    let end = |data: &BufferData| u64::from(data.offset) + u64::from(data.stride) * u64::from(data.slots);
    let slots: u32 =
        plan.pipelines.values().filter(|pipeline| !pipeline.local).map(|pipeline| 2 * pipeline.slots).sum();
    let products = u32::from(plan.uses_tensor_memory()) * (2 * PRODUCTS_IN_FLIGHT + 1);
    let barriers = (slots + slots.min(1) + products + plan.schedule.queue * 3 * MAILBOX_SLOTS) * BARRIER_BYTES;
    let inbox = if plan.has_workspace { 0 } else { plan.sent_bytes };
    u32::try_from(plan.buffers.values().map(end).max().unwrap_or(0) + u64::from(barriers) + u64::from(inbox))
        .unwrap_or(u32::MAX)
}

/// An operand that comes from another dot's accumulator changes layout through scratch, if several warps share its rows. So
/// does one that is decoded along its rows, on its way to a warp-level instruction.
fn likely_scratch(plan: &KernelPlan, outline: &Outline) -> u32 {
    let converted = plan.dots.iter().zip(&outline.dots).filter_map(|(dot, site)| {
        let tiling =
            dot.tiling.as_ref().ok().filter(|tiling| tiling.groups[tiling.operand_on(1)] > 1 && site.reduces)?;
        (dot.operands[0] == Place::Registers && tiling.groups_along_depth() == 1)
            .then(|| tiling.shape[tiling.operand_on(0)] * site.depth * site.elem.bytes())
    });
    let turned = plan.dots.iter().zip(&outline.dots).flat_map(|(dot, site)| {
        let is_turned = |&side: &usize| dot.operands[side] == Place::Registers && site.is_decoded_across[side];
        (0..2).filter(is_turned).map(|side| site.shape[side] * site.depth * site.elem.bytes())
    });
    let is_async = plan.dots.iter().flat_map(|dot| &dot.tiling).any(|tiling| tiling.mma.is_async());
    converted.chain(turned.filter(|_| !is_async)).max().unwrap_or(0)
}
