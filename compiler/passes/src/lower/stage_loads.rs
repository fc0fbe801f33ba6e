//! Turns dots into matrix instructions, and gives each load and store the route that the plan has for it.
//!
//! ```text
//! a = load x[rows, k]              p = acquire pipeline; c = wait pipeline
//! b = load w[n, k]           =>    copy x[rows, k] to buffer0[p]; copy w[n, k] to buffer1[p]; commit pipeline
//! acc = dot(a, b.T, acc)           acc = mma(buffer0[c], buffer1[c], acc); release pipeline
//! ```
//!
//! The result holds both ends of each pipeline, and treats matrix instructions as if they completed at once. The pipeliner and
//! `specialize_warps` give it meaning again.

use crate::Numbers;
use crate::analysis::outline::stored_matrix;
use crate::context::Context;
use crate::edit::{define, rebuild};
use crate::plan::tiling::Tiling;
use crate::plan::{DotPlan, Group, KernelPlan, Place, Route, Staged};
use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_ir::{Builder, Elem, Engine, Few, Inst, Kernel, Op, Operand, Pipeline, Slot, Type, Value, View};

pub fn stage_loads(kernel: &mut Kernel, cx: Context, plan: &KernelPlan) {
    (kernel.buffers, kernel.pipelines) = (plan.buffers.clone(), plan.pipelines.clone());
    let mut stager = Stager { cx, plan, slots: FxHashMap::default(), band: None };
    let (mut loads, mut releases) = (FxHashMap::default(), FxHashMap::<Inst, Few<Pipeline>>::default());
    for group in &plan.groups {
        loads.extend(group.loads.iter().map(|&load| (plan.accesses[load].inst, (load, group))));
        releases.entry(group.last_reader).or_default().push(group.pipeline);
    }
    for access in &plan.accesses {
        kernel.insts[access.inst].op.view_mut().expect("an access has a view").mode = access.mode;
        if let (Route::Tma { staging, plan }, Op::Store(to, value)) = (access.route, &kernel.insts[access.inst].op) {
            let value = stored_matrix(kernel, *value);
            kernel.insts[access.inst].op = Op::TmaStore { to: to.clone(), value, staging, plan };
        }
    }
    let tiled = plan.dots.iter().filter(|dot| dot.tiling.is_ok());
    let dots: FxHashMap<Inst, &DotPlan> = tiled.map(|dot| (dot.scaling.map_or(dot.inst, |it| it.user), dot)).collect();
    // A scaled dot runs in the place of its user, and a conversion is done as its load is staged.
    let moved = dots.values().filter(|dot| dot.scaling.is_some()).map(|dot| kernel.insts[dot.inst].results[0]);
    let unread = plan.accesses.iter().filter_map(|it| it.staged()).filter(|it| !it.is_read_back);
    let in_buffers: FxHashSet<Value> = unread.map(|it| it.tile).collect();
    let dropped: FxHashSet<Value> = moved.chain(in_buffers.iter().copied()).collect();
    let mut hoisted = FxHashMap::<Inst, Few<_>>::default();
    for (dot, side) in plan.dots.iter().flat_map(|dot| [(dot, 0), (dot, 1)]) {
        if let Place::Stored { before: Some(inst), .. } = dot.operands[side] {
            hoisted.entry(inst).or_default().push((
                kernel.insts[dot.inst].op.operands()[side],
                side,
                dot.operands[side],
            ));
        }
    }
    for region in kernel.nested_regions(kernel.body) {
        stager.band = None;
        rebuild(kernel, region, |b, inst| {
            hoisted.get(&inst).into_iter().flatten().for_each(|&(value, side, place)| store(b, value, side, place));
            if let Some(&(load, group)) = loads.get(&inst) {
                stager.load(b, load, group);
            } else if let Some(dot) = dots.get(&inst) {
                stager.dot(b, inst, dot);
            } else if !b.kernel.insts[inst].results.iter().any(|result| dropped.contains(result)) {
                b.append(inst);
            }
            releases.get(&inst).into_iter().flatten().for_each(|&pipeline| b.effect(Op::Release(pipeline)));
        });
    }
    // The transposes of staged tiles are left with no operands and no users.
    let is_stale = |op: &Op| matches!(op, Op::Transpose { value, .. } if in_buffers.contains(value));
    for region in kernel.nested_regions(kernel.body) {
        kernel.regions[region].insts.retain(|&inst| !is_stale(&kernel.insts[inst].op));
    }
}

struct Stager<'a> {
    cx: Context<'a>,
    plan: &'a KernelPlan,
    /// For each staged load, the numbers of the slot that it fills and of the one that is read.
    slots: FxHashMap<usize, [Value; 2]>,
    /// The band of a slot that was last read into registers.
    band: Option<((Slot, u32), Value)>,
}

impl Stager<'_> {
    fn full_slot(&self, load: usize) -> Slot {
        Slot { buffer: self.plan.staged(load).buffer, slot: Some(self.slots[&load][1]) }
    }

    fn load(&mut self, b: &mut Builder, load: usize, group: &Group) {
        if group.loads[0] == load {
            let numbers =
                [Op::Acquire(group.pipeline), Op::Wait(group.pipeline)].map(|op| b.value(op, Type::scalar(Elem::I32)));
            self.slots.extend(group.loads.iter().map(|&load| (load, numbers)));
        }
        let (inst, staged) = (self.plan.accesses[load].inst, self.plan.staged(load));
        let from = b.kernel.insts[inst].op.view().expect("a load has a view").clone();
        let to = Slot { buffer: staged.buffer, slot: Some(self.slots[&load][0]) };
        if !self.cx.gpu.specializes_warps && staged.engine == Engine::Threads {
            let value = through_registers(b, from, staged);
            b.effect(Op::SharedStore { value, to });
        } else {
            b.effect(Op::Copy { from, to, engine: staged.engine });
        }
        if staged.is_read_back {
            b.kernel.insts[inst].op = Op::SharedLoad(self.full_slot(load));
            b.append(inst);
        }
        if group.loads.last() == Some(&load) {
            b.effect(Op::Commit(group.pipeline));
        }
    }

    /// `inst` is the dot, or the instruction that scales and adds its result.
    fn dot(&mut self, b: &mut Builder, inst: Inst, dot: &DotPlan) {
        let (Op::Dot { a: left, b: right, acc }, Ok(tiling)) = (b.kernel.insts[dot.inst].op.clone(), &dot.tiling)
        else {
            unreachable!("the other dots have been expanded")
        };
        let operands = [(left, 0), (right, 1)].map(|(value, side)| self.operand(b, value, side, dot.operands[side]));
        let (plan, shape) = (tiling.plan, b.ty(acc).shape);
        if matches!(tiling.mma.operand, Numbers::Mx(_)) {
            return block_scaled(b, inst, operands, acc, dot);
        }
        let scaling =
            dot.is_scaled.then(|| dot.scaling.map_or_else(|| [b.splat(1f32, &shape), acc], |it| [it.scale, it.acc]));
        b.kernel.insts[inst].op = match scaling {
            Some(scaling) if tiling.mma.is_async() => return self.strips(b, inst, operands, scaling, tiling),
            Some([scale, acc]) => Op::ScaledMma { a: operands[0], b: operands[1], scale, acc, plan },
            None => Op::Mma { a: operands[0], b: operands[1], acc, plan },
        };
        b.append(inst);
    }

    /// The left (side 0) or right operand as the instruction takes it, which is `[rows, K]`.
    fn operand(&self, b: &mut Builder, value: Value, side: usize, place: Place) -> Operand {
        match place {
            Place::Staged { access, transposed } => Operand::Shared { slot: self.full_slot(access), transposed },
            Place::Registers => Operand::Registers(turned(b, value, side == 1)),
            Place::Stored { buffer, transposed, before } => {
                if before.is_none() {
                    store(b, value, side, place);
                }
                Operand::Shared { slot: Slot { buffer, slot: None }, transposed }
            }
        }
    }

    /// A scaled product is taken and added strip by strip, so that it never needs all its registers at once.
    fn strips(
        &mut self,
        b: &mut Builder,
        inst: Inst,
        operands: [Operand; 2],
        [scale, mut acc]: [Value; 2],
        tiling: &Tiling,
    ) {
        let (plan, result, down) = (tiling.plan, b.kernel.insts[inst].results[0], tiling.operand_on(0));
        // Narrow strips would each read the same rows from shared memory, and wait for it, so those are read once.
        let shares_bands = self.cx.schedule.lag == 1 && plan.columns < plan.group_columns();
        let mut strips = plan.strips().peekable();
        while let Some(strip) = strips.next() {
            let mut own = operands;
            if let (Operand::Shared { slot: from, transposed: false }, true) = (operands[down], shares_bands) {
                // A buffer outside pipelines is written again for each dot.
                let is_same = |place| place == (from, strip.band) && (from.slot.is_some() || strip.column > 0);
                let ty = Type::tile(b.kernel.buffers[from.buffer].elem, &[plan.band_rows(), plan.depth]);
                let known = self.band.filter(|&(place, _)| is_same(place)).map(|(_, rows)| rows);
                let rows = known.unwrap_or_else(|| b.value(Op::LoadBand { from, band: strip.band, plan }, ty));
                (self.band, own[down]) = (Some(((from, strip.band), rows)), Operand::Registers(rows));
            }
            let products = b.value(Op::StripMma { a: own[0], b: own[1], strip, plan }, plan.strip_type());
            let add = Op::AddStrip { products, scale, acc, strip, plan };
            if strips.peek().is_none() {
                return define(b, result, add);
            }
            acc = b.value(add, b.ty(acc));
        }
    }
}

/// A dot of two decoded tiles, by instructions that take their codes and scales.
fn block_scaled(b: &mut Builder, inst: Inst, operands: [Operand; 2], acc: Value, dot: &DotPlan) {
    let parts = operands.map(|operand| match operand {
        Operand::Registers(tile) if let Some(&Op::Dequantize { codes, scales, .. }) = b.kernel.op_of(tile) => {
            (codes, scales)
        }
        _ => unreachable!("both operands are decoded"),
    });
    let plan = dot.tiling.as_ref().expect("the dot has an instruction").plan;
    let op = Op::BlockScaledMma { codes: parts.map(|it| it.0), scales: parts.map(|it| it.1), acc, plan };
    b.kernel.insts[inst].op = match dot.scaling {
        Some(scaling) => Op::Fma(b.value(op, b.ty(acc)), scaling.scale, scaling.acc),
        None => op,
    };
    b.append(inst);
}

/// The tile, transposed if `turns`.
fn turned(b: &mut Builder, value: Value, turns: bool) -> Value {
    match b.kernel.op_of(value) {
        _ if !turns => value,
        Some(&Op::Transpose { value, .. }) => value,
        _ => b.transpose(value, &[1, 0]),
    }
}

/// Writes the left (side 0) or right operand of a dot to its buffer.
fn store(b: &mut Builder, value: Value, side: usize, place: Place) {
    let Place::Stored { buffer, transposed, .. } = place else { unreachable!("only a stored operand has a buffer") };
    let (value, to) = (turned(b, value, (side == 1) != transposed), Slot { buffer, slot: None });
    for op in [Op::Barrier, Op::SharedStore { value, to }, Op::Barrier] {
        b.effect(op);
    }
}

/// Loads a view, and makes of it what its buffer holds.
fn through_registers(b: &mut Builder, from: View, Staged { tile, is_transposed, .. }: Staged) -> Value {
    let loaded = b.load(from);
    let value = match b.kernel.op_of(tile) {
        Some(Op::Halve(_)) => b.value(Op::Halve(loaded), b.ty(tile)),
        _ => b.cast(loaded, b.ty(tile).elem),
    };
    if is_transposed { b.transpose(value, &[1, 0]) } else { value }
}
