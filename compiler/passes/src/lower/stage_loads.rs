//! Turns dots into matrix instructions, and the loads that feed them into rings of shared memory.
//!
//! ```text
//! a = load x[rows, k]              p = acquire ring; c = wait ring
//! b = load w[n, k]           =>    copy x[rows, k] to buffer0[p]; copy w[n, k] to buffer1[p]; commit ring
//! acc = dot(a, b.T, acc)           acc = mma(buffer0[c], buffer1[c], acc)
//! ```
//!
//! The result holds both ends of each ring, and has meaning again once the roles are split or the loops skewed. An
//! operand that is not in a ring comes from registers, or is stashed for the instruction. A dot that is scaled and
//! then added becomes one `ScaledMma`.

use crate::Refusal;
use crate::context::Context;
use crate::edit::{Uses, rebuild, tiles, uses};
use crate::lower::share_lookups::ClusterAxis;
use crate::plan::choose_loads::{Staged, choose_loads};
use crate::plan::copies::{buffer, swizzle_for};
use crate::plan::tiling::dot_tiling;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use tilewright_ir::{
    Builder, Elem, Engine, Inst, Kernel, Op, Operand, Region, Ring, RingData, Scalar, Slot, Type, Value, View,
};

/// A ring outside the innermost loop turns once per pass of that loop: one slot ahead hides its latency.
const OUTER_SLOTS: u32 = 2;

/// Returns the rings that have `stages` slots.
pub fn stage_loads(kernel: &mut Kernel, cx: Context) -> Result<Vec<Ring>, Refusal> {
    let mut staged = choose_loads(kernel, cx);
    let mut inner_rings = Vec::new();
    let mut groups = Vec::new();
    let across_cluster = cluster_axis(kernel, cx)?;
    let (stages, local) = (cx.schedule.stages, !cx.gpu.specializes_warps);
    let body_of = |op: &Op| if let Op::For { body, .. } = op { Some(*body) } else { None };
    let loops: Vec<Region> = kernel.ops(kernel.body).filter_map(body_of).collect();
    for region in kernel.nested_regions(kernel.body) {
        let (runs, innermost) = runs_of_loads(kernel, region, &staged);
        let innermost = innermost && (!local || loops.contains(&region));
        for loads in runs {
            let by_threads = loads.iter().all(|load| staged[load].engine == Engine::Threads);
            let slots = match (innermost, local) {
                // The registers that the loads wait in are a stage too.
                (true, true) if by_threads => (stages - 1).max(1),
                (true, _) => stages,
                (false, true) => 1,
                (false, false) => stages.min(OUTER_SLOTS),
            };
            let ring = kernel.rings.push(RingData { slots, clustered: false, local });
            for load in &loads {
                let Some(Staged { buffer, engine, .. }) = staged.get_mut(load) else { continue };
                let same = across_cluster.as_ref().zip(kernel.insts[*load].op.view());
                let same = same.is_some_and(|(axis, view)| axis.may_share(kernel, *load, view));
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
    check_knobs(kernel, cx, &inner_rings)?;
    let mut full_slots = FxHashMap::default();
    let uses = uses(kernel, kernel.body);
    for region in kernel.nested_regions(kernel.body) {
        let mut slots = None;
        let mut scaled = FxHashMap::default();
        for &inst in &kernel.regions[region].insts {
            scaled.extend(scaled_use(kernel, &uses, region, inst).map(|found| (found.user, (inst, found))));
        }
        rebuild(kernel, region, |b, inst| match b.kernel.insts[inst].op.clone() {
            Op::Load(from) if let Some((ring, loads)) = groups.iter().find(|(_, loads)| loads.contains(&inst)) => {
                let mut next = |op| Some(b.value(op, Type::scalar(Elem::I32)));
                let (free, full) = *slots.get_or_insert_with(|| (next(Op::Acquire(*ring)), next(Op::Wait(*ring))));
                let Staged { buffer, engine, fetched, tile, turned } = staged[&inst];
                let to = Slot { buffer, slot: free };
                if local && engine == Engine::Threads {
                    let value = through_registers(b, from, tile, turned);
                    b.effect(Op::Stash { value, to });
                } else {
                    b.effect(Op::Copy { from, to, engine });
                }
                if fetched {
                    b.kernel.insts[inst].op = Op::Fetch(Slot { buffer, slot: full });
                    b.append(inst);
                } else {
                    full_slots.insert(tile, (Slot { buffer, slot: full }, turned));
                }
                if loads.last() == Some(&inst) {
                    b.effect(Op::Commit(*ring));
                    slots = None;
                }
            }
            Op::Cast(_) | Op::Halve(_) if full_slots.contains_key(&b.kernel.insts[inst].results[0]) => {}
            Op::Dot { .. } if scaled.values().any(|(dot, _)| *dot == inst) => {}
            op => {
                let (dot, scaling) =
                    scaled.get(&inst).map_or((op, None), |(dot, found)| (b.kernel.insts[*dot].op.clone(), Some(found)));
                if let Op::Dot { a, b: other, acc } = dot {
                    b.kernel.insts[inst].op = instruction(b, cx, [a, other], acc, scaling, &full_slots);
                }
                b.append(inst);
            }
        });
    }
    Ok(inner_rings)
}

/// Loads a view, and makes of it what `tile` is of the load that it replaces.
fn through_registers(b: &mut Builder, from: View, tile: Value, turned: bool) -> Value {
    let loaded = b.load(from);
    let value = match b.kernel.op_of(tile) {
        Some(Op::Halve(_)) => b.value(Op::Halve(loaded), b.ty(tile)),
        _ => b.cast(loaded, b.ty(tile).elem),
    };
    if turned { b.transpose(value, &[1, 0]) } else { value }
}

/// The slot that holds each staged tile, and whether it does so transposed.
type FullSlots = FxHashMap<Value, (Slot, bool)>;

/// The only use of a dot from zero: `user` is `dot * scale + acc`.
pub struct Scaled {
    pub user: Inst,
    pub scale: Value,
    pub acc: Value,
}

pub fn scaled_use(kernel: &Kernel, uses: &Uses, region: Region, dot: Inst) -> Option<Scaled> {
    let Op::Dot { acc: start, .. } = kernel.insts[dot].op else { return None };
    let product = kernel.insts[dot].results[0];
    let [Some(user)] = uses[product][..] else { return None };
    let Op::Fma(x, y, acc) = kernel.insts[user].op else { return None };
    // Of two dots multiplied together, the first is the one that is scaled.
    let scale = if x == product {
        y
    } else {
        Some(x).filter(|&x| y == product && !matches!(kernel.op_of(x), Some(Op::Dot { .. })))?
    };
    let fits = kernel.constant(start) == Some(Scalar::zero(Elem::F32)) && kernel.regions[region].insts.contains(&user);
    fits.then_some(Scaled { user, scale, acc })
}

fn instruction(
    b: &mut Builder,
    cx: Context,
    [x, y]: [Value; 2],
    acc: Value,
    scaled: Option<&Scaled>,
    full: &FullSlots,
) -> Op {
    let tiling = dot_tiling(b.kernel, cx, [x, y], acc).expect("the other dots have been expanded");
    let [x, y] = [(x, false), (y, true)].map(|(value, is_second)| {
        let in_registers = tiling.mma.fragments.is_some() || (tiling.mma.flexible && is_second == tiling.swap);
        operand(b, value, is_second, in_registers, full)
    });
    let plan = tiling.plan;
    match scaled {
        Some(&Scaled { scale, acc, .. }) => Op::ScaledMma { a: x, b: y, scale, acc, plan },
        None if tiling.mma.short_sums => {
            Op::ScaledMma { a: x, b: y, scale: b.splat(1f32, &b.ty(acc).shape), acc, plan }
        }
        None => Op::Mma { a: x, b: y, acc, plan },
    }
}

/// The value under a transpose, and whether there was one.
fn untransposed(kernel: &Kernel, value: Value) -> (Value, bool) {
    match kernel.op_of(value) {
        Some(Op::Transpose { value, .. }) => (*value, true),
        _ => (value, false),
    }
}

/// A dot's operand as the instruction takes it. `depth_first` says that `value` is `[K, rows]`.
fn operand(b: &mut Builder, value: Value, depth_first: bool, in_registers: bool, full: &FullSlots) -> Operand {
    let (source, flipped) = untransposed(b.kernel, value);
    let transposed = flipped != depth_first;
    if let Some(&(slot, turned)) = full.get(&source) {
        return Operand::Shared { slot, transposed: transposed != turned };
    }
    let value = if transposed { b.transpose(source, &[1, 0]) } else { source };
    if in_registers {
        return Operand::Registers(value);
    }
    let Type { elem, shape } = b.ty(value);
    let swizzle = swizzle_for(elem, shape[1]).expect("an instruction's depth is whole panels");
    let to = Slot { buffer: b.kernel.buffers.push(buffer(elem, shape[0], shape[1], swizzle)), slot: None };
    for op in [Op::Barrier, Op::Stash { value, to }, Op::Barrier] {
        b.effect(op);
    }
    Operand::Shared { slot: to, transposed: false }
}

/// A region's staged loads, cut wherever it nests others: a slot that waited for a later load could never be
/// committed while the nested ring was full. Also says whether it nests none.
fn runs_of_loads(kernel: &Kernel, region: Region, staged: &BTreeMap<Inst, Staged>) -> (Vec<Vec<Inst>>, bool) {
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

fn cluster_axis(kernel: &Kernel, cx: Context) -> Result<Option<ClusterAxis>, Refusal> {
    let (axis, axes) = (cx.schedule.cluster_axis, tiles(kernel).map_or(0, |(_, counts, _)| counts.len()));
    if axis as usize >= axes {
        return Err(Refusal::new(format!("`cluster_axis` is {axis}, but `tiles` has {axes} axes")));
    }
    Ok(ClusterAxis::of(kernel, cx))
}

/// Refuses a knob that this kernel gives nothing to act on.
fn check_knobs(kernel: &Kernel, cx: Context, inner_rings: &[Ring]) -> Result<(), Refusal> {
    let schedule = cx.schedule;
    let has_mma = kernel.ops(kernel.body).any(|op| matches!(op, Op::Dot { .. }));
    let reason = if (schedule.swap == 1 || schedule.across > 1) && !has_mma {
        format!("`{}` needs a dot that fits a matrix instruction", if schedule.swap == 1 { "swap" } else { "across" })
    } else if schedule.stages > 1 && kernel.rings.is_empty() {
        "`stages` must be 1: no load goes straight to a matrix instruction, so there is nothing to stage".to_owned()
    } else if schedule.stages > 1 && inner_rings.is_empty() {
        "`stages` must be 1: no staged load is in a loop, so there is no later step to load for".to_owned()
    } else if (schedule.resident > 1 || schedule.queue == 1) && kernel.rings.is_empty() {
        "`resident` must be 1 and `queue` 0: without staged loads, as many blocks run at once as fit".to_owned()
    } else if schedule.cluster > 1 && !kernel.rings.values().any(|ring| ring.clustered) {
        let reason = format!(
            "`cluster` is {}, but neighbours along axis {} of `tiles` have no bulk copy in common whose rows are a \
             multiple of {}",
            schedule.cluster,
            schedule.cluster_axis,
            8 * schedule.cluster
        );
        return Err(Refusal::of_fields(&["cluster", "cluster_axis"], reason));
    } else {
        return Ok(());
    };
    Err(Refusal::new(reason))
}
