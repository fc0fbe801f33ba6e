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

use crate::analysis::outline::{signed_scales, stored_matrix};
use crate::context::Context;
use crate::edit::{define, rebuild};
use crate::plan::tiling::Tiling;
use crate::plan::{DotPlan, Group, KernelPlan, Place, Route, Staged};
use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_ir::{
    BinaryOp, Builder, Elem, Engine, Few, Index, Inst, Kernel, Op, Operand, Pipeline, Slot, Type, Value, View,
};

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
            hoisted.entry(inst).or_default().push((dot, side));
        }
    }
    for region in kernel.nested_regions(kernel.body) {
        stager.band = None;
        rebuild(kernel, region, |b, inst| {
            hoisted.get(&inst).into_iter().flatten().for_each(|&(dot, side)| store(b, dot, side));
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
    // What decodes or transposes a staged tile is left with no operands and no users.
    let is_decoded = |op: &Op| matches!(op, Op::Dequantize { codes, .. } if in_buffers.contains(codes));
    let is_stale = |kernel: &Kernel, op: &Op| match *op {
        Op::Transpose { value, .. } => in_buffers.contains(&value) || kernel.op_of(value).is_some_and(is_decoded),
        _ => is_decoded(op),
    };
    for region in kernel.nested_regions(kernel.body) {
        let insts = kernel.regions[region].insts.iter().copied();
        kernel.regions[region].insts = insts.filter(|&inst| !is_stale(kernel, &kernel.insts[inst].op)).collect();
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
        let mut from = b.kernel.insts[inst].op.view().expect("a load has a view").clone();
        if staged.is_halved {
            take_own_half(b, &mut from);
        }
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
        let (&Op::Dot { acc, .. }, Ok(tiling)) = (&b.kernel.insts[dot.inst].op, &dot.tiling) else {
            unreachable!("the other dots have been expanded")
        };
        let [left, right] = [0, 1].map(|side| self.operand(b, dot, side));
        let (plan, shape) = (tiling.plan, b.ty(acc).shape);
        let coded = tiling.mma.operand.blocks().map(|_| [0, 1].map(|side| codes_and_scales(b.kernel, dot, side)));
        let scales = coded.map(|both| both.map(|(_, scales)| scales));
        let product = match coded.zip(scales) {
            Some((both, scales)) if !tiling.mma.is_async() => {
                Op::BlockScaledMma { codes: both.map(|it| it.0), scales, acc, plan }
            }
            _ => Op::Mma { a: left, b: right, scales, acc, plan },
        };
        let scaling =
            dot.is_scaled.then(|| dot.scaling.map_or_else(|| [b.splat(1f32, &shape), acc], |it| [it.scale, it.acc]));
        b.kernel.insts[inst].op = match scaling {
            None => product,
            Some([scale, sums]) if coded.is_some() || tiling.mma.uses_tensor_memory => {
                Op::Fma(b.value(product, b.ty(acc)), scale, sums)
            }
            Some(scaling) if tiling.mma.is_async() => return self.strips(b, inst, [left, right], scaling, tiling),
            Some([scale, acc]) => Op::ScaledMma { a: left, b: right, scale, acc, plan },
        };
        b.append(inst);
    }

    /// The left (side 0) or right operand as the instruction takes it, which is `[rows, K]`.
    fn operand(&self, b: &mut Builder, dot: &DotPlan, side: usize) -> Operand {
        match dot.operands[side] {
            Place::Staged { access, transposed } => Operand::Shared { slot: self.full_slot(access), transposed },
            Place::Registers => Operand::Registers(turned(b, b.kernel.insts[dot.inst].op.operands()[side], side == 1)),
            Place::Stored { buffer, transposed, before } => {
                if before.is_none() {
                    store(b, dot, side);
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

/// What the left (side 0) or right operand of a block-scaled dot is decoded from. The instruction drops the scales' signs itself.
fn codes_and_scales(kernel: &Kernel, dot: &DotPlan, side: usize) -> (Value, Value) {
    let operand = kernel.insts[dot.inst].op.operands()[side];
    let tile = if let Some(&Op::Transpose { value, .. }) = kernel.op_of(operand) { value } else { operand };
    let Some(&Op::Dequantize { codes, scales, .. }) = kernel.op_of(tile) else {
        unreachable!("both operands are decoded")
    };
    (codes, signed_scales(kernel, scales).unwrap_or(scales))
}

/// Narrows the rows of a view to those that this block of a pair holds.
fn take_own_half(b: &mut Builder, view: &mut View) {
    let Some(Index::Span { start, len, .. }) = view.index.iter_mut().find(|index| !matches!(index, Index::At(_)))
    else {
        unreachable!("only a span of rows is halved")
    };
    *len /= 2;
    let block = b.value(Op::BlockId, Type::scalar(Elem::I32));
    let rank = b.binary_const(BinaryOp::URem, block, 2);
    let offset = b.binary_const(BinaryOp::Mul, rank, len.cast_signed());
    *start = b.binary(BinaryOp::Add, *start, offset);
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
fn store(b: &mut Builder, dot: &DotPlan, side: usize) {
    let Place::Stored { buffer, transposed, .. } = dot.operands[side] else {
        unreachable!("only a stored operand has a buffer")
    };
    let value = match dot.tiling.as_ref().is_ok_and(Tiling::reads_codes) {
        true => codes_and_scales(b.kernel, dot, side).0,
        false => turned(b, b.kernel.insts[dot.inst].op.operands()[side], (side == 1) != transposed),
    };
    let to = Slot { buffer, slot: None };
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
