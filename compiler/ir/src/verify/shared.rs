//! Checks partitions, buffers, pipelines and the instructions that use them. The interpreter checks their ordering.

use super::types::{self, expect};
use crate::fault::{Checked, require};
use crate::{
    Buffer, BufferData, Elem, Engine, Fault, Index, Kernel, MAX_TILE_ELEMENTS, Op, Operand, Partition, Pipeline, Slot,
};
use crate::{Region, TmemOp, Type, Value, View};
use std::collections::HashMap;

/// More than any target's shared memory has room for.
const MAX_SLOTS: u32 = 1024;

pub(super) fn declarations(kernel: &Kernel) -> Checked {
    for (pipeline, data) in kernel.pipelines.iter() {
        require!((1..=MAX_SLOTS).contains(&data.slots), "{pipeline} has {} slots", data.slots);
    }
    for (buffer, data) in kernel.buffers.iter() {
        let sized = (1..=MAX_TILE_ELEMENTS).contains(&tile(data).elements()) && (1..=MAX_SLOTS).contains(&data.slots);
        require!(sized, "{buffer} is empty or too large");
        let panels = data.swizzle.is_power_of_two()
            && (data.elem.bytes()..=128).contains(&data.swizzle)
            && data.columns.is_multiple_of(data.panel_columns());
        require!(
            data.pad <= 128 && data.pad.is_multiple_of(16),
            "the padding of {buffer} is not 0 to 8 units of 16 bytes"
        );
        require!(panels, "the rows of {buffer} are not whole panels of a power of two up to 128 bytes");
        require!(
            data.swizzle <= 16 || data.rows.is_multiple_of(8),
            "the panels of {buffer} cut a period of its swizzle"
        );
        let in_step = data
            .pipeline
            .is_none_or(|pipeline| kernel.pipelines.get(pipeline).is_some_and(|pipeline| pipeline.slots == data.slots));
        require!(in_step, "{buffer} has not as many slots as its pipeline");
        let is_aligned = |bytes: u32| bytes.is_multiple_of(data.alignment());
        require!(is_aligned(data.offset) && (data.slots == 1 || is_aligned(data.stride)), "{buffer} is misaligned");
        require!(data.slots == 1 || data.stride >= data.slot_bytes(), "the slots of {buffer} overlap");
    }
    // Buffers that one partition both writes and reads may alias. The interpreter checks that their uses do not overlap
    // in time.
    for (buffer, data) in
        kernel.buffers.iter().filter(|(_, data)| data.pipeline.is_some_and(|it| !kernel.pipelines[it].local))
    {
        if let Some((other, _)) = kernel.buffers.iter().find(|&(other, it)| other != buffer && it.overlaps(data)) {
            return Err(format!("{buffer} and {other} overlap"));
        }
    }
    Ok(())
}

pub(super) fn partitions(partitions: &[Partition]) -> Checked {
    let mut warps: Vec<_> = partitions.iter().map(|partition| (partition.first_warp, partition.warps)).collect();
    warps.sort_unstable();
    require!(
        !warps.is_empty() && warps.iter().all(|&(_, count)| count > 0),
        "a partition needs warps, and a kernel a partition"
    );
    let apart = warps.array_windows().all(|[(first, count), (next, _)]| first.saturating_add(*count) <= *next);
    require!(apart, "two partitions share a warp");
    Ok(())
}

/// A pipeline has one producer and one consumer partition. A buffer outside pipelines belongs to one partition, because
/// nothing would order the accesses of two.
pub(super) fn ownership(kernel: &Kernel) -> Result<(), Fault> {
    let mut owners = HashMap::new();
    for partition in kernel.ops(kernel.body).next().map(Op::regions).unwrap_or_default() {
        for inst in kernel.walk(partition) {
            let of_buffer = |buffer: Buffer, verb| match kernel.buffers[buffer].pipeline {
                Some(pipeline) => format!("{verb} {pipeline}"),
                None => format!("use {buffer}"),
            };
            let jobs = match kernel.insts[inst].op {
                Op::Acquire(pipeline) | Op::Reserve(pipeline) | Op::Commit(pipeline) => {
                    vec![format!("fill {pipeline}")]
                }
                Op::Wait(pipeline) | Op::Peek(pipeline) | Op::Release(pipeline) => vec![format!("drain {pipeline}")],
                Op::PipelineBarrier { pipeline, .. } => vec![format!("fill {pipeline}"), format!("drain {pipeline}")],
                Op::Copy { to, .. } | Op::SharedStore { to, .. } => vec![of_buffer(to.buffer, "fill")],
                Op::TmaStore { staging, .. } => vec![of_buffer(staging, "fill")],
                Op::Tmem(TmemOp::Allocate(_) | TmemOp::Free | TmemOp::Store { .. } | TmemOp::Load { .. }) => {
                    vec!["use tensor memory".into()]
                }
                ref op => op.slots_read().into_iter().map(|slot| of_buffer(slot.buffer, "drain")).collect(),
            };
            if let Some(job) = jobs.into_iter().find(|job| *owners.entry(job.clone()).or_insert(partition) != partition)
            {
                return Err(Fault::at(kernel, inst, &format!("two partitions {job}")));
            }
        }
    }
    Ok(())
}

/// A turn ends in the region that takes it, and holds nothing that may need a barrier.
pub(super) fn turns(kernel: &Kernel, region: Region) -> Result<(), Fault> {
    let mut taken = None;
    for &inst in &kernel.regions[region].insts {
        match (&kernel.insts[inst].op, taken) {
            (Op::TakeTurn, None) => taken = Some(inst),
            (Op::PassTurn, Some(_)) => taken = None,
            (Op::PassTurn, None) => return Err(Fault::at(kernel, inst, "no turn has been taken")),
            (op, Some(_)) if !op.suits_turn() => return Err(Fault::at(kernel, inst, "this cannot be part of a turn")),
            _ => {}
        }
    }
    taken.map_or(Ok(()), |inst| Err(Fault::at(kernel, inst, "the turn is never passed on")))
}

pub(super) fn pipeline(kernel: &Kernel, pipeline: Pipeline) -> Checked {
    require!(kernel.pipelines.is_valid(pipeline), "the kernel has no such pipeline");
    Ok(())
}

fn tile(buffer: &BufferData) -> Type {
    Type::tile(buffer.elem, &[buffer.rows, buffer.columns])
}

fn slot(kernel: &Kernel, Slot { buffer, slot }: Slot) -> Checked<&BufferData> {
    let data = kernel.buffers.get(buffer).ok_or("the kernel has no such buffer")?;
    require!(data.pipeline.is_some() == slot.is_some(), "{buffer} must have a slot number just if it is in a pipeline");
    slot.map_or(Ok(()), |slot| expect(kernel, slot, &Type::scalar(Elem::I32)))?;
    Ok(data)
}

/// A TMA copy takes whole spans. Without `multicast`, the rows of a matrix may instead have an end, or be gathered in runs.
fn suits_tma(kernel: &Kernel, view: &View, multicast: bool) -> Checked {
    let is_matrix = kernel.view_type(view).shape.len() == 2;
    let axes = view.index.iter().filter(|index| !matches!(index, Index::At(_))).enumerate();
    for (place, index) in axes.filter(|(_, index)| !matches!(index, Index::Span { end: None, .. })) {
        require!(place == 0 && is_matrix && !multicast, "this TMA copy cannot gather, nor stop at the end of a span");
        require!(view.mode.run > 1 || !matches!(index, Index::Gather(_)), "a TMA copy gathers only in runs");
    }
    require!(view.only_if.is_none(), "a TMA copy takes no condition");
    Ok(())
}

/// A tile's leading axes are flattened into the buffer's rows. A tile with fewer than two axes is one column.
fn fills(ty: &Type, buffer: &BufferData) -> Checked {
    let fits = ty.elements() == tile(buffer).elements()
        && buffer.columns == if let [.., _, last] = ty.shape[..] { last } else { 1 };
    require!(fits && ty.elem == buffer.elem, "{ty} does not fill a slot of {}", tile(buffer));
    Ok(())
}

pub(super) fn copy(kernel: &Kernel, from: &View, to: Slot, engine: Engine) -> Checked {
    let buffer = slot(kernel, to)?;
    let pipeline = buffer.pipeline.ok_or("only a pipeline's buffer can be copied to")?;
    fills(&types::view(kernel, from)?, buffer)?;
    if let Engine::Tma { multicast } = engine {
        suits_tma(kernel, from, multicast)?;
        require!(!multicast || kernel.pipelines[pipeline].clustered, "a multicast needs a clustered pipeline");
        require!(!multicast || buffer.rows.is_multiple_of(kernel.cluster), "the cluster cannot share the rows evenly");
    }
    Ok(())
}

pub(super) fn shared_load(kernel: &Kernel, from: Slot, ty: &Type) -> Checked {
    require!(from.slot.is_some(), "only a pipeline's buffer can be loaded from");
    fills(ty, slot(kernel, from)?)
}

pub(super) fn shared_store(kernel: &Kernel, value: Value, to: Slot) -> Checked {
    fills(kernel.ty(value), slot(kernel, to)?)
}

pub(super) fn tma_store(kernel: &Kernel, to: &View, value: Value, buffer: Buffer) -> Checked {
    let (ty, staging) = (types::view(kernel, to)?, slot(kernel, Slot { buffer, slot: None })?);
    require!(kernel.tensors[to.tensor].mutable, "`{}` is not mutable", kernel.tensors[to.tensor].name);
    let (columns, rows) = ty.shape.split_last().ok_or("a TMA store takes a matrix")?;
    expect(kernel, value, &Type::tile(ty.elem, &[rows.iter().product(), *columns]))?;
    require!(ty.elem == staging.elem, "{buffer} holds {}", staging.elem);
    let is_alone = kernel.buffers.iter().all(|(other, data)| other == buffer || !data.overlaps(staging));
    require!(is_alone, "TMA may read {buffer} at any time, and another buffer overlaps it");
    require!(!to.index.iter().any(|index| matches!(index, Index::Gather(_))), "a TMA copy cannot scatter");
    Ok(())
}

/// An operand's type, seen as `[rows, K]`.
pub(super) fn operand(kernel: &Kernel, operand: Operand) -> Checked<Type> {
    match operand {
        Operand::Registers(value) => Ok(kernel.ty(value).clone()),
        Operand::Shared { slot: from, transposed } => {
            let mut ty = tile(slot(kernel, from)?);
            ty.shape.rotate_left(transposed.into());
            Ok(ty)
        }
    }
}
