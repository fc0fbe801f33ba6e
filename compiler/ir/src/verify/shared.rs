//! Roles, buffers and rings, and the instructions that use them. The order of those is the interpreter's to check.

use super::types::{self, expect};
use crate::fault::{Checked, require};
use crate::{Buffer, BufferData, Elem, Engine, Fault, Index, Kernel, MAX_TILE_ELEMENTS, Op, Operand, Ring, Role, Slot};
use crate::{Type, Value, View};
use std::collections::HashMap;

/// More than any target's shared memory has room for.
const MAX_SLOTS: u32 = 1024;

pub(super) fn declarations(kernel: &Kernel) -> Checked {
    for (ring, data) in kernel.rings.iter() {
        require!((1..=MAX_SLOTS).contains(&data.slots), "{ring} has {} slots", data.slots);
    }
    for (buffer, data) in kernel.buffers.iter() {
        let sized = (1..=MAX_TILE_ELEMENTS).contains(&tile(data).elements()) && (1..=MAX_SLOTS).contains(&data.slots);
        require!(sized, "{buffer} is empty or too large");
        let panels = data.swizzle.is_power_of_two()
            && (data.elem.bytes()..=128).contains(&data.swizzle)
            && data.columns.is_multiple_of(data.panel_columns());
        require!(panels, "the rows of {buffer} are not whole panels of a power of two up to 128 bytes");
        require!(
            data.swizzle <= 16 || data.rows.is_multiple_of(8),
            "the panels of {buffer} cut a period of its swizzle"
        );
        let in_step = data.ring.is_none_or(|ring| kernel.rings.get(ring).is_some_and(|ring| ring.slots == data.slots));
        require!(in_step, "{buffer} has not as many slots as its ring");
        let is_aligned = |bytes: u32| bytes.is_multiple_of(data.alignment());
        require!(is_aligned(data.offset) && (data.slots == 1 || is_aligned(data.stride)), "{buffer} is misaligned");
        require!(data.slots == 1 || data.stride >= data.slot_bytes(), "the slots of {buffer} overlap");
    }
    // Buffers that one role both writes and reads may take turns in the same bytes. The interpreter checks that they do.
    for (buffer, data) in kernel.buffers.iter().filter(|(_, data)| data.ring.is_some_and(|it| !kernel.rings[it].local))
    {
        if let Some((other, _)) = kernel.buffers.iter().find(|&(other, it)| other != buffer && it.overlaps(data)) {
            return Err(format!("{buffer} and {other} overlap"));
        }
    }
    Ok(())
}

pub(super) fn roles(roles: &[Role]) -> Checked {
    let mut warps: Vec<_> = roles.iter().map(|role| (role.first_warp, role.warps)).collect();
    warps.sort_unstable();
    require!(!warps.is_empty() && warps.iter().all(|&(_, count)| count > 0), "a role needs warps, and a kernel a role");
    let apart = warps.array_windows().all(|[(first, count), (next, _)]| first.saturating_add(*count) <= *next);
    require!(apart, "two roles share a warp");
    Ok(())
}

/// One role fills a ring and one drains it. Nothing orders two roles' use of a buffer outside rings, so it has one.
pub(super) fn ownership(kernel: &Kernel) -> Result<(), Fault> {
    let mut owners = HashMap::new();
    for role in kernel.ops(kernel.body).next().map(Op::regions).unwrap_or_default() {
        for inst in kernel.walk(role) {
            let of_buffer = |buffer: Buffer, verb| match kernel.buffers[buffer].ring {
                Some(ring) => format!("{verb} {ring}"),
                None => format!("use {buffer}"),
            };
            let jobs = match kernel.insts[inst].op {
                Op::Acquire(ring) | Op::Commit(ring) => vec![format!("fill {ring}")],
                Op::Wait(ring) | Op::Peek(ring) | Op::Release(ring) => vec![format!("drain {ring}")],
                Op::RingBarrier { ring, .. } => vec![format!("fill {ring}"), format!("drain {ring}")],
                Op::Copy { to, .. } | Op::Stash { to, .. } => vec![of_buffer(to.buffer, "fill")],
                Op::BulkStore { staging, .. } => vec![of_buffer(staging, "fill")],
                ref op => op.slots_read().into_iter().map(|slot| of_buffer(slot.buffer, "drain")).collect(),
            };
            if let Some(job) = jobs.into_iter().find(|job| *owners.entry(job.clone()).or_insert(role) != role) {
                return Err(Fault::at(kernel, inst, &format!("two roles {job}")));
            }
        }
    }
    Ok(())
}

pub(super) fn ring(kernel: &Kernel, ring: Ring) -> Checked {
    require!(kernel.rings.is_valid(ring), "the kernel has no such ring");
    Ok(())
}

fn tile(buffer: &BufferData) -> Type {
    Type::tile(buffer.elem, &[buffer.rows, buffer.columns])
}

fn slot(kernel: &Kernel, Slot { buffer, slot }: Slot) -> Checked<&BufferData> {
    let data = kernel.buffers.get(buffer).ok_or("the kernel has no such buffer")?;
    require!(data.ring.is_some() == slot.is_some(), "{buffer} must have a slot number just if it is in a ring");
    slot.map_or(Ok(()), |slot| expect(kernel, slot, &Type::scalar(Elem::I32)))?;
    Ok(data)
}

/// A bulk copy is bounded by the tensor alone.
fn is_box(view: &View) -> Checked {
    let plain = |index: &Index| matches!(index, Index::At(_) | Index::Span { end: None, .. });
    require!(view.index.iter().all(plain), "a bulk copy cannot gather, nor stop at the end of a span");
    require!(view.only_if.is_none(), "a bulk copy takes no condition");
    Ok(())
}

/// The leading axes of a tile are all rows to a buffer, and a tile with fewer than two is a column.
fn fills(ty: &Type, buffer: &BufferData) -> Checked {
    let fits = ty.elements() == tile(buffer).elements()
        && buffer.columns == if let [.., _, last] = ty.shape[..] { last } else { 1 };
    require!(fits && ty.elem == buffer.elem, "{ty} does not fill a slot of {}", tile(buffer));
    Ok(())
}

pub(super) fn copy(kernel: &Kernel, from: &View, to: Slot, engine: Engine) -> Checked {
    let buffer = slot(kernel, to)?;
    let ring = buffer.ring.ok_or("only a ring's buffer can be copied to")?;
    fills(&types::view(kernel, from)?, buffer)?;
    if let Engine::Bulk { multicast } = engine {
        is_box(from)?;
        require!(!multicast || kernel.rings[ring].clustered, "a multicast needs a clustered ring");
        require!(!multicast || buffer.rows.is_multiple_of(kernel.cluster), "the cluster cannot share the rows evenly");
    }
    Ok(())
}

pub(super) fn fetch(kernel: &Kernel, from: Slot, ty: &Type) -> Checked {
    require!(from.slot.is_some(), "only a ring's buffer can be fetched from");
    fills(ty, slot(kernel, from)?)
}

pub(super) fn stash(kernel: &Kernel, value: Value, to: Slot) -> Checked {
    fills(kernel.ty(value), slot(kernel, to)?)
}

pub(super) fn bulk_store(kernel: &Kernel, to: &View, value: Value, buffer: Buffer) -> Checked {
    let (ty, staging) = (types::write(kernel, to, value)?, slot(kernel, Slot { buffer, slot: None })?);
    require!(ty.elem == staging.elem, "{buffer} holds {}", staging.elem);
    let is_alone = kernel.buffers.iter().all(|(other, data)| other == buffer || !data.overlaps(staging));
    require!(is_alone, "TMA may read {buffer} at any time, and another buffer overlaps it");
    require!(!to.index.iter().any(|index| matches!(index, Index::Gather(_))), "a bulk copy cannot scatter");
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
