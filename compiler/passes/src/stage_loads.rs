//! Turns dots into matrix instructions, and the loads that feed them into rings of shared memory.
//!
//! ```text
//! a = load x[rows, k]              p = acquire ring; c = wait ring
//! b = load w[n, k]           =>    copy x[rows, k] to buffer0[p]; copy w[n, k] to buffer1[p]; commit ring
//! acc = dot(a, b.T, acc)           acc = mma(buffer0[c], buffer1[c], acc)
//! ```
//!
//! The result holds both ends of each ring, and has meaning again once the roles are split. A load is staged when
//! only dots use it and another role can work out its address: neither that nor the loops around it depend on a
//! dot or on what the kernel writes. Any other operand comes from registers, or is stashed for the instruction.

use crate::Refusal;
use crate::context::Context;
use crate::copies::{buffer, engine_for, swizzle_for};
use crate::dependence::Dependents;
use crate::edit::{rebuild, tiles, uses, written_tensors};
use crate::expand_dots::tiling_of;
use cranelift_entity::SecondaryMap;
use std::collections::HashMap;
use tilewright_ir::{
    Buffer, Builder, Elem, Engine, Facts, Inst, Kernel, Op, Operand, Region, Ring, RingData, Slot, Type, Value,
};

/// A ring outside the innermost loop turns once per pass of that loop: one slot ahead hides its latency.
const OUTER_SLOTS: u32 = 2;

struct Staged {
    buffer: Buffer,
    engine: Engine,
}

/// Returns the rings that have `stages` slots.
pub fn stage_loads(kernel: &mut Kernel, cx: Context) -> Result<Vec<Ring>, Refusal> {
    let mut staged = choose_loads(kernel, cx);
    let mut inner_rings = Vec::new();
    let mut groups = Vec::new();
    let across_cluster = differences_across_cluster(kernel, cx)?;
    for region in kernel.nested_regions(kernel.body) {
        let (runs, innermost) = runs_of_loads(kernel, region, &staged);
        for loads in runs {
            let slots = if innermost { cx.schedule.stages } else { cx.schedule.stages.min(OUTER_SLOTS) };
            let ring = kernel.rings.push(RingData { slots, clustered: false });
            for load in &loads {
                let Some(Staged { buffer, engine }) = staged.get_mut(load) else { continue };
                let same = across_cluster.as_ref().is_some_and(|differences| !differences.reach(kernel, *load));
                let buffer = &mut kernel.buffers[*buffer];
                (buffer.ring, buffer.slots) = (Some(ring), slots);
                // Each block's share must be whole periods of the swizzle.
                if same && matches!(engine, Engine::Bulk { .. }) && buffer.rows.is_multiple_of(8 * cx.schedule.cluster)
                {
                    *engine = Engine::Bulk { multicast: true };
                    kernel.rings[ring].clustered = true;
                }
            }
            inner_rings.extend(innermost.then_some(ring));
            groups.push((ring, loads));
        }
    }
    check_knobs(kernel, cx)?;
    let mut full_slots = HashMap::new();
    for region in kernel.nested_regions(kernel.body) {
        let mut slots = None;
        rebuild(kernel, region, |b, inst| match b.kernel.insts[inst].op.clone() {
            Op::Load(from) if let Some((ring, loads)) = groups.iter().find(|(_, loads)| loads.contains(&inst)) => {
                let mut next = |op| Some(b.value(op, Type::scalar(Elem::I32)));
                let (free, full) = *slots.get_or_insert_with(|| (next(Op::Acquire(*ring)), next(Op::Wait(*ring))));
                let Staged { buffer, engine } = staged[&inst];
                b.effect(Op::Copy { from, to: Slot { buffer, slot: free }, engine });
                full_slots.insert(b.kernel.insts[inst].results[0], Slot { buffer, slot: full });
                if loads.last() == Some(&inst) {
                    b.effect(Op::Commit(*ring));
                    slots = None;
                }
            }
            Op::Dot { a, b: other, acc } => {
                let swap = cx.schedule.swap == 1;
                let (a, other) = (operand(b, a, false, !swap, &full_slots), operand(b, other, true, swap, &full_slots));
                b.kernel.insts[inst].op = Op::Mma { a, b: other, acc };
                b.append(inst);
            }
            _ => b.append(inst),
        });
    }
    Ok(inner_rings)
}

/// The value under a transpose, and whether there was one.
fn untransposed(kernel: &Kernel, value: Value) -> (Value, bool) {
    match kernel.op_of(value) {
        Some(Op::Transpose { value, .. }) => (*value, true),
        _ => (value, false),
    }
}

/// A dot's operand as the instruction takes it. `depth_first` says that `value` is `[K, rows]`.
fn operand(
    b: &mut Builder,
    value: Value,
    depth_first: bool,
    in_registers: bool,
    full: &HashMap<Value, Slot>,
) -> Operand {
    let (source, flipped) = untransposed(b.kernel, value);
    let transposed = flipped != depth_first;
    if let Some(&slot) = full.get(&source) {
        return Operand::Shared { slot, transposed };
    }
    let value = if transposed { b.transpose(source, &[1, 0]) } else { source };
    if in_registers {
        return Operand::Registers(value);
    }
    let Type { elem, shape } = b.ty(value);
    let swizzle = swizzle_for(elem, shape[1]).expect("an instruction's depth is whole panels");
    let to = b.kernel.buffers.push(buffer(elem, shape[0], shape[1], swizzle));
    for op in [Op::Barrier, Op::Stash { value, to }, Op::Barrier] {
        b.effect(op);
    }
    Operand::Shared { slot: Slot { buffer: to, slot: None }, transposed: false }
}

fn choose_loads(kernel: &mut Kernel, cx: Context) -> HashMap<Inst, Staged> {
    let (facts, uses, written) = (Facts::of(kernel), uses(kernel, kernel.body), written_tensors(kernel));
    let insts = kernel.walk(kernel.body);
    let touches_written = |op: &Op| op.view().is_some_and(|view| written.contains(&view.tensor));
    let sources = insts.iter().map(|&inst| &kernel.insts[inst]);
    let sources = sources.filter(|data| matches!(data.op, Op::Dot { .. }) || touches_written(&data.op));
    let computed = Dependents::of(kernel, sources.flat_map(|data| data.results.clone()));
    let mut staged = HashMap::new();
    for &inst in &insts {
        let data = &kernel.insts[inst];
        let Op::Load(view) = &data.op else { continue };
        let Type { elem, shape } = kernel.ty(data.results[0]);
        if shape.len() == 2
            && !touches_written(&data.op)
            && !computed.reach(kernel, inst)
            && let Some(swizzle) = swizzle_for_dots(kernel, cx, &uses, data.results[0], false)
        {
            let engine = engine_for(kernel, &facts, cx.gpu, view);
            let data = buffer(*elem, shape[0], shape[1], swizzle);
            staged.insert(inst, Staged { buffer: kernel.buffers.push(data), engine });
        }
    }
    staged
}

/// The widest swizzle that suits every use of a loaded tile, if all are dots that can read it from shared memory.
fn swizzle_for_dots(
    kernel: &Kernel,
    cx: Context,
    uses: &SecondaryMap<Value, Vec<Option<Inst>>>,
    value: Value,
    flipped: bool,
) -> Option<u32> {
    let for_use = |user: &Option<Inst>| match kernel.insts[(*user)?].op {
        Op::Transpose { .. } if !flipped => swizzle_for_dots(kernel, cx, uses, kernel.insts[(*user)?].results[0], true),
        Op::Dot { a, b, acc } if acc != value => {
            let tiling = tiling_of(kernel, cx, a, acc).ok()?;
            // No instruction may start in the middle of a panel that runs along its rows or columns.
            let for_side = |second: bool| match (second != flipped, second != tiling.swap) {
                (false, _) => swizzle_for(tiling.mma.operand, kernel.ty(a).shape[1]),
                (true, false) => swizzle_for(tiling.mma.operand, tiling.mma.rows),
                (true, true) => swizzle_for(tiling.mma.operand, tiling.instruction_columns()),
            };
            [(a, false), (b, true)].iter().filter(|side| side.0 == value).map(|side| for_side(side.1)).min()?
        }
        _ => None,
    };
    uses[value].iter().map(for_use).min()?
}

/// A region's staged loads, cut wherever it nests others: a slot that waited for a later load could never be
/// committed while the nested ring was full. Also says whether it nests none.
fn runs_of_loads(kernel: &Kernel, region: Region, staged: &HashMap<Inst, Staged>) -> (Vec<Vec<Inst>>, bool) {
    let nests = |inst: &Inst| {
        let inside = kernel.insts[*inst].op.regions().into_iter().flat_map(|inner| kernel.walk(inner));
        inside.into_iter().any(|inner| staged.contains_key(&inner))
    };
    let pieces: Vec<Vec<Inst>> = (kernel.regions[region].insts.split(nests))
        .map(|piece| piece.iter().copied().filter(|inst| staged.contains_key(inst)).collect())
        .collect();
    let innermost = pieces.len() == 1;
    (pieces.into_iter().filter(|loads| !loads.is_empty()).collect(), innermost)
}

/// What differs between the blocks of a cluster, if there are clusters.
fn differences_across_cluster(kernel: &Kernel, cx: Context) -> Result<Option<Dependents>, Refusal> {
    let indices = tiles(kernel).map_or(&[][..], |(.., body)| &kernel.regions[body].params);
    let axis = cx.schedule.cluster_axis;
    let Some(&index) = indices.get(axis as usize) else {
        return Err(Refusal::new(format!("`cluster_axis` is {axis}, but `tiles` has {} axes", indices.len())));
    };
    Ok((cx.schedule.cluster > 1).then(|| Dependents::of(kernel, [index])))
}

/// Refuses a knob that this kernel gives nothing to act on.
fn check_knobs(kernel: &Kernel, cx: Context) -> Result<(), Refusal> {
    let schedule = cx.schedule;
    let has_mma = kernel.ops(kernel.body).any(|op| matches!(op, Op::Dot { .. }));
    let reason = if schedule.swap == 1 && !has_mma {
        "`swap` needs a dot that fits a matrix instruction".to_owned()
    } else if schedule.stages > 1 && kernel.rings.is_empty() {
        "`stages` must be 1: no load goes straight to a matrix instruction, so there is nothing to stage".to_owned()
    } else if schedule.resident > 1 && kernel.rings.is_empty() {
        "`resident` must be 1: without staged loads, as many blocks run at once as fit".to_owned()
    } else if schedule.cluster > 1 && !kernel.rings.values().any(|ring| ring.clustered) {
        format!(
            "`cluster` is {}, but neighbours along axis {} of `tiles` have no bulk copy in common whose rows are a \
             multiple of {}",
            schedule.cluster,
            schedule.cluster_axis,
            8 * schedule.cluster
        )
    } else {
        return Ok(());
    };
    Err(Refusal::new(reason))
}
